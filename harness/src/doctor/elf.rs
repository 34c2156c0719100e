//! Reads what an ELF file asks of the dynamic loader, and what it offers, without running it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, FileHeader32, FileHeader64, VER_FLG_WEAK};
use object::read::elf::{Dyn, FileHeader};
use object::{Endianness, FileKind, ReadCache, ReadRef};

/// A program or a shared library.
#[derive(Clone, Debug, Default)]
pub struct Object {
    pub path: PathBuf,
    /// The machine and whether it has 64 bits. The loader passes over a library that differs in either.
    pub architecture: (u16, bool),
    /// The names of the libraries that it links.
    pub needed: Vec<String>,
    pub rpath: Option<String>,
    pub runpath: Option<String>,
    /// The symbol versions that it can't do without, each after its library's name.
    pub needed_versions: Vec<(String, String)>,
    pub defined_versions: Vec<String>,
}

impl Object {
    /// Reads a file. One that isn't ELF, or is damaged, is invalid data.
    pub fn read(path: &Path) -> io::Result<Self> {
        let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
        // Opening a named pipe would block.
        if !path.metadata()?.is_file() {
            return Err(invalid("not a regular file".into()));
        }
        let data = &ReadCache::new(File::open(path)?);
        let parsed = match FileKind::parse(data) {
            Ok(FileKind::Elf32) => parse::<FileHeader32<Endianness>>(data),
            Ok(FileKind::Elf64) => parse::<FileHeader64<Endianness>>(data),
            _ if data.read_bytes_at(0, 2) == Ok(b"#!") => {
                return Err(invalid("a script; name the program or the library that it runs".into()));
            }
            _ => return Err(invalid("not an ELF program or library".into())),
        };
        let object = parsed.map_err(|error| invalid(format!("a damaged ELF file: {error}")))?;
        Ok(Self { path: path.to_owned(), ..object })
    }
}

fn parse<Header: FileHeader<Endian = Endianness>>(data: &ReadCache<File>) -> object::Result<Object> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let header = Header::parse(data)?;
    let endian = header.endian()?;
    let sections = header.sections(endian, data)?;
    let mut object = Object { architecture: (header.e_machine(endian), header.is_type_64()), ..Object::default() };

    if let Some((entries, link)) = sections.dynamic(endian, data)? {
        let strings = sections.strings(endian, data, link)?;
        for entry in entries {
            let value = || entry.val32(endian).and_then(|at| strings.get(at).ok()).map(text);
            match entry.tag32(endian) {
                Some(DT_NEEDED) => object.needed.extend(value()),
                Some(DT_RPATH) => object.rpath = value(),
                Some(DT_RUNPATH) => object.runpath = value(),
                _ => {}
            }
        }
    }
    if let Some((mut libraries, link)) = sections.gnu_verneed(endian, data)? {
        let strings = sections.strings(endian, data, link)?;
        while let Some((library, mut versions)) = libraries.next()? {
            while let Some(version) = versions.next()? {
                if version.vna_flags.get(endian) & VER_FLG_WEAK == 0 {
                    let names = (library.file(endian, strings)?, version.name(endian, strings)?);
                    object.needed_versions.push((text(names.0), text(names.1)));
                }
            }
        }
    }
    if let Some((mut definitions, link)) = sections.gnu_verdef(endian, data)? {
        let strings = sections.strings(endian, data, link)?;
        while let Some((_, mut names)) = definitions.next()? {
            // The names after the first are those of its parents.
            if let Some(name) = names.next()? {
                object.defined_versions.push(text(name.name(endian, strings)?));
            }
        }
    }
    Ok(object)
}
