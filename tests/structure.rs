//! The modules of each crate, and the parts of the emulator, import one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

type Imports = BTreeMap<String, BTreeSet<String>>;

/// The source files at or under `path`, without the tests.
fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|stem| stem == "tests") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => path.extension().filter(|extension| *extension == "rs").map(|_| path.into()).into_iter().collect(),
    }
}

/// The words that follow `prefix` in a path, or in a list in braces.
fn named_after<'a>(code: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let heads = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    heads.filter_map(|head| head.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

/// What each module in `directory`, whose own path is `parent`, names of its siblings.
fn imports(directory: &str, parent: &str) -> Imports {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(directory);
    let mut imports = Imports::new();
    for file in sources(&root) {
        let within = file.strip_prefix(&root).unwrap().with_extension("");
        let depth = within.iter().filter(|part| *part != "mod").count();
        let text = fs::read_to_string(&file).unwrap();
        let lines =
            text.lines().take_while(|line| *line != "mod tests {").filter(|line| !line.trim().starts_with("//"));
        let (code, upward) = (String::from_iter(lines), "super::".repeat(depth.max(1)));
        let module = within.iter().next().unwrap().to_str().unwrap();
        let named = named_after(&code, parent).chain(named_after(&code, &upward)).filter(|name| *name != module);
        imports.entry(module.into()).or_default().extend(named.map(String::from));
    }
    imports
}

/// The modules that remain once all that import nothing, or that nothing imports, are taken away in turn.
fn in_cycles(mut imports: Imports) -> Vec<String> {
    let is_between = |name: &String, imports: &Imports| {
        imports[name].iter().any(|other| imports.contains_key(other)) && imports.values().any(|of| of.contains(name))
    };
    while let Some(name) = imports.keys().find(|name| !is_between(name, &imports)).cloned() {
        imports.remove(&name);
    }
    imports.into_keys().collect()
}

#[test]
fn no_module_imports_in_a_cycle() {
    let crates = ["src", "fabric/src", "harness/src", "provider/src"].map(|directory| (directory, "crate::"));
    for (directory, parent) in crates.into_iter().chain([("fabric/src/emulator", "crate::emulator::")]) {
        assert_eq!(in_cycles(imports(directory, parent)), [""; 0], "in {directory}");
    }
}

#[test]
fn a_cycle_would_be_found() {
    let mut imports = imports("fabric/src", "crate::");
    imports.get_mut("address").unwrap().insert("topology".into());
    assert!(in_cycles(imports).contains(&"topology".into()));
}
