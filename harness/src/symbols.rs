//! Turns the call sites in the text of a finding into functions and lines.

use std::collections::HashMap;
use std::path::Path;

use addr2line::Loader;
use fabric::site::{self, Frame};

/// The frames that a finding shows.
const SHOWN: usize = 3;
/// The RDMA headers' inline functions are compiled into the program, and Rust's runtime is linked into it.
const PLUMBING: [&str; 4] = ["/infiniband/verbs.h", "/rdma/rdma_cma.h", "/rdma/rdma_verbs.h", "/rustc/"];
/// Sources that have lines, and are not the user's.
const DEPENDENCIES: [&str; 2] = ["/registry/src/", "/include/c++/"];

/// One function of a stack, which may have been inlined.
struct Place {
    function: Option<String>,
    line: Option<(String, u32)>,
    /// The frame, as `addr2line` would want it.
    offset: String,
}

impl Place {
    fn is_from(&self, sources: &[&str]) -> bool {
        self.line.as_ref().is_some_and(|(file, _)| sources.iter().any(|source| file.contains(source)))
    }

    fn is_plumbing(&self) -> bool {
        let name = self.function.as_deref().unwrap_or_default().trim_start_matches('_');
        self.is_from(&PLUMBING) || self.line.is_none() && (name.starts_with("ibv_") || name == "start")
    }

    fn is_users(&self) -> bool {
        self.line.is_some() && !self.is_from(&DEPENDENCIES)
    }

    fn describe(&self) -> String {
        let line = self.line.as_ref().map(|(file, line)| format!("{}:{line}", file_name(file)));
        let position = line.unwrap_or_else(|| self.offset.clone());
        self.function.as_ref().map_or_else(|| position.clone(), |function| format!("{function} ({position})"))
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn offset(frame: &Frame<'_>) -> String {
    format!("{}+{:#x}", file_name(frame.file), frame.address)
}

fn phrase(places: impl Iterator<Item = String>) -> String {
    let places: Vec<_> = places.take(SHOWN).collect();
    if places.is_empty() { "at an unknown place".into() } else { format!("in {}", places.join(", from ")) }
}

/// `text` with each call site as files and offsets. It reads no file, so the supervisor's own thread can call it.
pub fn without_symbols(text: &str) -> String {
    site::expand(text, |frames| phrase(frames.iter().map(offset)))
}

/// The debugging information of the files met so far. Reading it can take seconds.
#[derive(Default)]
pub struct Symbols {
    files: HashMap<String, Option<Loader>>,
}

impl Symbols {
    /// `text` with each call site in words, such as `in post (app.c:28), from main (app.c:50)`.
    pub fn expand(&mut self, text: &str) -> String {
        site::expand(text, |frames| phrase(self.users_places(frames).iter().map(Place::describe)))
    }

    /// Only the call sites of `text`, each as its innermost place, which is the same for all who call that place.
    pub fn innermost(&mut self, text: &str) -> String {
        let mut places = Vec::new();
        site::expand(text, |frames| {
            places.push(phrase(self.users_places(frames).iter().take(1).map(Place::describe)));
            String::new()
        });
        places.join(" and ")
    }

    /// The place of the call, and then the user's own frames if any has a line.
    fn users_places(&mut self, frames: &[Frame<'_>]) -> Vec<Place> {
        let mut places: Vec<_> = frames.iter().flat_map(|frame| self.places(frame)).collect();
        places.retain(|place| !place.is_plumbing());
        if places.iter().any(Place::is_users) {
            let callers = places.split_off(1);
            places.extend(callers.into_iter().filter(Place::is_users));
        }
        places
    }

    fn places(&mut self, frame: &Frame<'_>) -> Vec<Place> {
        let open = || Path::new(frame.file).is_file().then(|| Loader::new(frame.file).ok()).flatten();
        let loader = self.files.entry(frame.file.into()).or_insert_with(open).as_ref();
        let mut places = Vec::new();
        if let Some(mut inlined) = loader.and_then(|loader| loader.find_frames(frame.address).ok()) {
            while let Ok(Some(found)) = inlined.next() {
                places.push(Place {
                    function: found.function.and_then(|function| Some(function.demangle().ok()?.into_owned())),
                    line: found.location.and_then(|location| Some((location.file?.into(), location.line?))),
                    offset: offset(frame),
                });
            }
        }
        if places.is_empty() {
            // A stripped file names only what it exports, and the nearest of those names is usually wrong.
            let unstripped = loader.filter(|loader| loader.get_section_range(b".symtab").is_some());
            let name = unstripped.and_then(|loader| loader.find_symbol(frame.address));
            let function = name.map(|name| addr2line::demangle_auto(name.into(), None).into_owned());
            places.push(Place { function, line: None, offset: offset(frame) });
        }
        places
    }
}

#[cfg(test)]
mod tests {
    use fabric::site::CallSite;

    use super::*;

    #[test]
    fn a_site_names_its_function() {
        let site = CallSite::here().to_string();
        let places = site::expand(&site, |frames| {
            Symbols::default().users_places(frames).iter().map(Place::describe).collect::<Vec<_>>().join(" ")
        });
        assert!(places.contains("tests::a_site_names_its_function"), "{places}");
    }

    #[test]
    fn a_file_that_is_gone_leaves_its_offset() {
        let text = "posted \u{2}/no/such/app+1f\u{1f}\u{3}.";
        assert_eq!(Symbols::default().expand(text), "posted in app+0x1f.");
        assert_eq!(without_symbols(text), "posted in app+0x1f.");
    }
}
