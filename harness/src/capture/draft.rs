//! A topology file in the making. The parser is its only judge: a key that it refuses turns into a note.

use std::fmt::Display;

use fabric::topology::Topology;
use fabric::topology_file;

use super::Capture;

/// A TOML string that holds exactly `text`.
pub fn string(text: impl Display) -> String {
    toml::Value::String(text.to_string()).to_string()
}

/// A name for a key that would read `{n}` in it as the node's number.
pub fn name(text: &str) -> String {
    string(text.replace('{', "("))
}

/// A TOML array, of values that are TOML already.
pub fn array(values: impl IntoIterator<Item = String>) -> String {
    let values: Vec<_> = values.into_iter().collect();
    if values.iter().map(|value| value.len() + 2).sum::<usize>() <= 100 {
        return format!("[{}]", values.join(", "));
    }
    format!("[\n    {},\n]", values.join(",\n    "))
}

enum Item {
    Key { name: String, value: String },
    Note(String),
}

/// One `[[table]]`.
pub struct Section {
    header: &'static str,
    /// What its notes are about.
    subject: String,
    items: Vec<Item>,
    defaulted: Vec<&'static str>,
}

impl Section {
    pub fn new(header: &'static str, subject: String) -> Self {
        Self { header, subject, items: Vec::new(), defaulted: Vec::new() }
    }

    /// Adds a key, whose value is TOML already.
    pub fn key(&mut self, name: impl Display, value: impl Display) {
        self.items.push(Item::Key { name: name.to_string(), value: value.to_string() });
    }

    /// Adds a key that most hosts lack.
    pub fn optional(&mut self, name: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.key(name, value);
        }
    }

    /// Adds a key, or a note that its value is unknown.
    pub fn expected(&mut self, name: &'static str, value: Option<impl Display>) {
        match value {
            Some(value) => self.key(name, value),
            None => self.defaulted.push(name),
        }
    }

    pub fn note(&mut self, text: impl Display) {
        self.items.push(Item::Note(text.to_string()));
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let defaulted = (!self.defaulted.is_empty()).then(|| format!("defaulted: {}", self.defaulted.join(", ")));
        let notes = self.items.iter().filter_map(|item| match item {
            Item::Note(text) => Some(text.clone()),
            Item::Key { .. } => None,
        });
        defaulted.into_iter().chain(notes).map(|note| printable(&note))
    }
}

/// A note quotes the tree, which must not be able to end the comment or to drive a terminal.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The sections of a file, in order.
pub struct Draft(pub Vec<Section>);

impl Draft {
    /// The file, and for each of its lines the section and item that it is a key of.
    fn text(&self) -> (String, Vec<Option<(usize, usize)>>) {
        let (mut text, mut owners) = (String::new(), Vec::new());
        let mut add = |lines: String, owner| {
            owners.extend(lines.split('\n').map(|_| owner));
            text += &lines;
            text.push('\n');
        };
        add("# A captured host. Replay it with: fakeverbs run -f FILE -- COMMAND\nversion = 1".to_owned(), None);
        for (at, section) in self.0.iter().enumerate() {
            add(format!("\n[[{}]]", section.header), None);
            section.notes().for_each(|note| add(format!("# {note}"), None));
            for (index, item) in section.items.iter().enumerate() {
                if let Item::Key { name, value } = item {
                    add(format!("{name} = {value}"), Some((at, index)));
                }
            }
        }
        (text, owners)
    }

    /// Leaves out keys until the file is valid, and returns what it then describes.
    pub fn settle(&mut self) -> Result<Topology, String> {
        loop {
            let (text, owners) = self.text();
            let (line, cause) = match topology_file::parse(&text, "") {
                Ok(topology) => return Ok(topology),
                Err(topology_file::Error::Invalid { line, cause, .. }) => (line, cause),
                Err(other) => return Err(other.to_string()),
            };
            let Some(&Some((section, index))) = owners.get(line - 1) else { return Err(cause) };
            let item = &mut self.0[section].items[index];
            if let Item::Key { name, .. } = item {
                *item = Item::Note(format!("left out {name}: {cause}"));
            }
        }
    }

    pub fn finish(mut self) -> Result<Capture, String> {
        self.settle()?;
        let notes = self
            .0
            .iter()
            .flat_map(|section| section.notes().map(|note| format!("{}: {note}", printable(&section.subject))));
        Ok(Capture { topology: self.text().0, notes: notes.collect() })
    }
}
