//! What a program needs in order to start, and the host lacks.

use std::env;
use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::elf::Object;
use super::loader::{Dependency, Loader};
use super::{Fault, Kind};

/// The RDMA libraries, by name, with the Debian and the Fedora package of each.
const LIBRARIES: [(&str, &str, &str); 15] = [
    ("libibverbs", "libibverbs1", "libibverbs"),
    ("librdmacm", "librdmacm1", "librdmacm"),
    ("libibumad", "libibumad3", "libibumad"),
    ("libibmad", "libibmad5", "infiniband-diags"),
    ("libefa", "ibverbs-providers", "libibverbs"),
    ("libhns", "ibverbs-providers", "libibverbs"),
    ("libionic", "ibverbs-providers", "libibverbs"),
    ("libmana", "ibverbs-providers", "libibverbs"),
    ("libmlx4", "ibverbs-providers", "libibverbs"),
    ("libmlx5", "ibverbs-providers", "libibverbs"),
    ("libfabric", "libfabric1", "libfabric"),
    ("libpsm2", "libpsm2-2", "libpsm2"),
    ("libucp", "libucx0", "ucx"),
    ("libucs", "libucx0", "ucx"),
    ("libuct", "libucx0", "ucx"),
];

/// A program's links.
#[derive(Clone, Debug, Serialize)]
pub struct Program {
    pub path: PathBuf,
    /// Whether it links no shared library at all.
    pub is_static: bool,
    /// The RDMA libraries that it links, directly or not, and any other that the host can't supply.
    pub libraries: Vec<Dependency>,
}

fn packages(library: &str) -> Option<(&'static str, &'static str)> {
    // auditwheel gives a wheel's copy a name like `libibverbs-1a2b3c4d.so.1.14.44.0`.
    let name = library.split(['.', '-']).next()?;
    LIBRARIES.iter().find(|(known, ..)| name == *known).map(|&(_, debian, fedora)| (debian, fedora))
}

/// Reads a program or a library. A bare name is looked up in `PATH` first, as a shell would.
pub fn examine(name: &Path, loader: &Loader) -> io::Result<Program> {
    let is_bare = !name.to_string_lossy().contains('/');
    let directories = env::var_os("PATH").filter(|_| is_bare);
    let in_path = directories.iter().flat_map(env::split_paths).map(|dir| dir.join(name)).find(|path| path.is_file());
    // `$ORIGIN` of a program is where its file really is.
    let object = Object::read(&in_path.as_deref().unwrap_or(name).canonicalize()?)?;
    let mut libraries = loader.dependencies(&object, &[]);
    libraries.retain(|library| packages(&library.name).is_some() || library.lack().is_some());
    Ok(Program { is_static: object.needed.is_empty(), path: object.path, libraries })
}

impl Program {
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        self.libraries.iter().filter_map(|library| {
            let cause = format!("it can't start: it needs {}", library.lack()?);
            let package = packages(&library.name)
                .map(|(debian, fedora)| format!(" ({debian} on Debian and Ubuntu, {fedora} on Fedora and RHEL)"))
                .unwrap_or_default();
            let (name, subject) = (&library.name, self.path.display());
            Some(if library.path.is_none() {
                let by = Some(&library.needed_by).filter(|&by| *by != self.path);
                let through = by.map(|by| format!(" ({} links it)", by.display())).unwrap_or_default();
                let cure = format!("install {name}{package}, or add its directory to LD_LIBRARY_PATH");
                Fault::new(Kind::MissingLibrary, subject, cause + &through, cure)
            } else {
                let cure = format!("install a {name} that has it{package}, or rebuild against the installed one");
                Fault::new(Kind::MissingSymbolVersion, subject, cause, cure)
            })
        })
    }
}
