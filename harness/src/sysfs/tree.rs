//! A tree of files held in memory, and how it gets onto disk: whole, or as a change to an earlier one.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

#[derive(PartialEq, Eq, Hash)]
enum Entry {
    Directory,
    File(Vec<u8>),
    Link(String),
}

/// Entries by their relative paths. In that order a directory comes before its contents.
#[derive(Default)]
pub struct Tree(BTreeMap<String, Entry>);

/// A directory of a [`Tree`], to add entries to.
pub struct Directory<'a> {
    tree: &'a mut Tree,
    path: String,
}

impl Tree {
    /// The directory at `path`, made with its parents if need be.
    pub fn at(&mut self, path: impl Display) -> Directory<'_> {
        let path = path.to_string();
        let mut missing = path.as_str();
        while !missing.is_empty() && self.0.insert(missing.to_owned(), Entry::Directory).is_none() {
            missing = missing.rsplit_once('/').map_or("", |(parent, _)| parent);
        }
        Directory { tree: self, path }
    }

    /// Creates the tree in `root`.
    pub fn write(&self, root: &Path) -> io::Result<()> {
        fs::create_dir_all(root).map_err(|error| naming(root, error))?;
        self.write_over(&Self::default(), root)
    }

    /// What is in `root` at the paths of `trees`, however far the writing of each came.
    pub fn found(trees: impl Iterator<Item = Self>, root: &Path) -> io::Result<Self> {
        let mut found = Self::default();
        for (name, kind) in trees.flat_map(|tree| tree.0) {
            let path = root.join(&name);
            let entry = match kind {
                Entry::Directory => path.symlink_metadata().map(|_| Entry::Directory),
                Entry::File(_) => fs::read(&path).map(Entry::File),
                Entry::Link(_) => fs::read_link(&path).map(|target| Entry::Link(target.to_string_lossy().into())),
            };
            match entry {
                Ok(entry) => drop(found.0.insert(name, entry)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(naming(&path, error)),
            }
        }
        Ok(found)
    }

    /// Turns `old`, which is in `root`, into this tree.
    pub fn write_over(&self, old: &Self, root: &Path) -> io::Result<()> {
        // Programs come in through `class`, so its links are the first to go and the last to appear.
        let gone = || old.0.iter().filter(|(path, _)| !self.0.contains_key(*path));
        for (path, _) in gone().filter(|(_, entry)| **entry != Entry::Directory) {
            fs::remove_file(root.join(path)).map_err(|error| naming(&root.join(path), error))?;
        }
        for (path, _) in gone().rev().filter(|(_, entry)| **entry == Entry::Directory) {
            fs::remove_dir_all(root.join(path)).map_err(|error| naming(&root.join(path), error))?;
        }

        let (entrances, rest): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|(path, entry)| path.starts_with("class/") && matches!(entry, Entry::Link(_)));
        // Most entries are alike, such as empty slots and idle counters, and a hard link costs less than a new inode.
        let mut originals = HashMap::new();
        for (name, entry) in rest.into_iter().chain(entrances) {
            let path = root.join(name);
            match old.0.get(name) {
                Some(before) if before == entry => {}
                Some(_) => replace(&path, entry)?,
                None if originals.get(entry).is_some_and(|original| fs::hard_link(original, &path).is_ok()) => {}
                None => {
                    create(&path, entry).map_err(|error| naming(&path, error))?;
                    if *entry != Entry::Directory {
                        originals.insert(entry, path);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Directory<'_> {
    fn add(&mut self, name: impl Display, entry: Entry) -> &mut Self {
        self.tree.0.insert(format!("{}/{name}", self.path), entry);
        self
    }

    /// Adds an attribute: its value and a newline.
    pub fn text(&mut self, name: impl Display, value: impl Display) -> &mut Self {
        self.bytes(name, format!("{value}\n").into_bytes())
    }

    pub fn bytes(&mut self, name: impl Display, content: Vec<u8>) -> &mut Self {
        self.add(name, Entry::File(content))
    }

    /// Adds a link to a path of the tree. Like the kernel's, it is relative and ends in the target's own name.
    pub fn link(&mut self, name: impl Display, target: &str) -> &mut Self {
        let target: Vec<&str> = target.split('/').collect();
        let shared = self.path.split('/').zip(&target[..target.len() - 1]).take_while(|(a, b)| a == *b).count();
        let up = "../".repeat(self.path.split('/').count() - shared);
        self.add(name, Entry::Link(up + &target[shared..].join("/")))
    }

    /// Adds a link to a path outside the tree.
    pub fn foreign_link(&mut self, name: impl Display, target: &str) -> &mut Self {
        self.add(name, Entry::Link(target.to_owned()))
    }

    /// Makes this directory a member of a class: each links to the other.
    pub fn join_class(&mut self, class: &str) -> &mut Self {
        let class = format!("class/{class}");
        let name = self.path.rsplit('/').next().unwrap_or_default();
        self.tree.at(&class).link(name, &self.path);
        self.link("subsystem", &class)
    }
}

/// Gives the file at `path` this content, unless it has it.
pub fn refresh(path: &Path, content: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|current| current == content) {
        return Ok(());
    }
    replace(path, &Entry::File(content.to_vec()))
}

/// A rename is atomic for readers, and leaves alone the other names of the old file.
fn replace(path: &Path, entry: &Entry) -> io::Result<()> {
    let draft: PathBuf = path.with_file_name(".new");
    let result = create(&draft, entry).and_then(|()| fs::rename(&draft, path));
    result.map_err(|error| {
        let _ = fs::remove_file(&draft);
        naming(path, error)
    })
}

fn create(path: &Path, entry: &Entry) -> io::Result<()> {
    match entry {
        Entry::Directory => fs::create_dir(path),
        Entry::File(content) => {
            OpenOptions::new().write(true).create_new(true).mode(0o444).open(path)?.write_all(content)
        }
        Entry::Link(target) => symlink(target, path),
    }
}

fn naming(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("can't write {}: {error}", path.display()))
}
