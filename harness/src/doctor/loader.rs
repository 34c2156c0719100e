//! Finds shared libraries where glibc's dynamic loader would, and tells what it would miss.

use std::collections::VecDeque;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Serialize;

use super::elf::Object;

/// The places that don't depend on who asks.
pub struct Loader {
    library_path: Vec<PathBuf>,
    /// The files in `ld.so.cache`.
    cache: Vec<PathBuf>,
}

/// A library that an object links, directly or not.
#[derive(Clone, Debug, Serialize)]
pub struct Dependency {
    pub name: String,
    /// Absent if the loader would not find it.
    pub path: Option<PathBuf>,
    /// The first object that links it.
    pub needed_by: PathBuf,
    /// The symbol versions that are asked of it and that it lacks.
    pub missing_versions: Vec<String>,
}

impl Dependency {
    /// What is wrong with it, in words that follow "needs".
    pub fn lack(&self) -> Option<String> {
        match &self.path {
            None => Some(format!("{}, which is not installed", self.name)),
            Some(_) if self.missing_versions.is_empty() => None,
            Some(path) => Some(format!("{}, which {} lacks", self.missing_versions.join(" and "), path.display())),
        }
    }
}

impl Loader {
    /// The loader of a program started from this process.
    pub fn of_this_process() -> Self {
        let listed = ["/sbin/ldconfig", "ldconfig"].iter().find_map(|tool| Command::new(tool).arg("-p").output().ok());
        let listing = String::from_utf8_lossy(listed.as_ref().map_or(&[], |output| &output.stdout));
        let library_path = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
        Self {
            library_path: library_path.iter().flat_map(env::split_paths).collect(),
            cache: listing.lines().filter_map(|line| Some(line.split_once(" => ")?.1.into())).collect(),
        }
    }

    /// The directories after the cache.
    fn system_directories() -> impl Iterator<Item = PathBuf> {
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let names = [multiarch, "lib64".into(), "lib".into()];
        names.into_iter().flat_map(|name| [Path::new("/").join(&name), Path::new("/usr").join(&name)])
    }

    /// The directories in which a library can be found by its name alone.
    pub fn directories(&self) -> impl Iterator<Item = PathBuf> {
        self.library_path.iter().cloned().chain(Self::system_directories())
    }

    /// The library that the first of `chain` gets for `name`. Each of the others links the one before it.
    pub fn find(&self, name: &str, chain: &[&Object]) -> Option<Object> {
        let suits = |path: PathBuf| {
            let library = Object::read(&path).ok()?;
            chain.first().is_none_or(|asker| asker.architecture == library.architecture).then_some(library)
        };
        if name.contains('/') {
            return suits(name.into());
        }
        let runpath = chain.first().and_then(|asker| Some(expand(asker.runpath.as_ref()?, asker)));
        // DT_RPATH is inherited, and void wherever there is a DT_RUNPATH.
        let with_rpath = chain.iter().filter(|object| runpath.is_none() && object.runpath.is_none());
        let rpath: Vec<_> = with_rpath.filter_map(|object| Some(expand(object.rpath.as_ref()?, object))).collect();
        let early = rpath.into_iter().flatten().chain(self.library_path.clone()).chain(runpath.into_iter().flatten());
        let cached = self.cache.iter().filter(|path| path.ends_with(name)).cloned();
        let late = Self::system_directories().map(|directory| directory.join(name));
        early.map(|directory| directory.join(name)).chain(cached).chain(late).find_map(suits)
    }

    /// Everything that `root` links, in the order of loading. `present` are loaded already, each under its name.
    pub fn dependencies(&self, root: &Object, present: &[(&str, &Object)]) -> Vec<Dependency> {
        let mut dependencies = Vec::<Dependency>::new();
        // For each dependency, the versions that it defines.
        let mut defined = Vec::<Vec<String>>::new();
        let mut chains = VecDeque::from([vec![root.clone()]]);
        while let Some(chain) = chains.pop_front() {
            let asker = &chain[0];
            for name in &asker.needed {
                let index = dependencies.iter().position(|known| known.name == *name).unwrap_or_else(|| {
                    let loaded = present.iter().find(|(known, _)| known == name).map(|&(_, object)| object.clone());
                    let library = loaded.or_else(|| self.find(name, &chain.iter().collect::<Vec<_>>()));
                    dependencies.push(Dependency {
                        name: name.clone(),
                        path: library.as_ref().map(|library| library.path.clone()),
                        needed_by: asker.path.clone(),
                        missing_versions: Vec::new(),
                    });
                    defined.push(library.iter().flat_map(|library| library.defined_versions.clone()).collect());
                    chains.extend(library.map(|library| [vec![library], chain.clone()].concat()));
                    dependencies.len() - 1
                });
                let (defined, missing) = (&defined[index], &mut dependencies[index].missing_versions);
                for (_, version) in asker.needed_versions.iter().filter(|(library, _)| library == name) {
                    // A library without any versions satisfies the loader.
                    if !defined.is_empty() && !defined.contains(version) && !missing.contains(version) {
                        missing.push(version.clone());
                    }
                }
            }
        }
        dependencies
    }
}

/// The directories of a search path in `owner`.
fn expand(list: &str, owner: &Object) -> Vec<PathBuf> {
    let origin = owner.path.parent().unwrap_or(Path::new(".")).to_string_lossy();
    list.split(':').map(|entry| entry.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin).into()).collect()
}
