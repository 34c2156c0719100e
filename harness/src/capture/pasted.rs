//! Finds the output of `ibv_devinfo` in a text, as people paste it: without its indentation, on one line, behind
//! prompts and log prefixes, or in Markdown.

use std::collections::BTreeMap;

/// The labelled values of one device or port. A label that stands twice keeps its first value.
#[derive(Clone, Debug, Default)]
pub struct Attributes(BTreeMap<String, Vec<String>>);

impl Attributes {
    /// The first word after a label.
    pub fn word(&self, label: &str) -> Option<&str> {
        self.words(label).first().map(String::as_str)
    }

    pub fn words(&self, label: &str) -> &[String] {
        self.0.get(label).map_or(&[], Vec::as_slice)
    }

    /// The number in a value such as `PORT_ACTIVE (4)`.
    pub fn code(&self, label: &str) -> Option<u8> {
        self.words(label).iter().find_map(|word| word.strip_prefix('(')?.strip_suffix(')')?.parse().ok())
    }

    /// Whether a capability's name stands among the values.
    pub fn has_flag(&self, name: &str) -> bool {
        self.0.values().flatten().any(|word| word == name)
    }

    /// The labels that have a value.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(label, words)| !label.is_empty() && !words.is_empty()).map(|(label, _)| label.as_str())
    }
}

/// What the text says about one device.
#[derive(Clone, Debug, Default)]
pub struct Section {
    /// Empty if the text starts after the line that has it.
    pub name: String,
    /// Where it starts, counted from 1.
    pub line: usize,
    pub attributes: Attributes,
    pub ports: BTreeMap<u8, Attributes>,
}

/// The labels that can open a device whose `hca_id` was cut off.
const OPENING: [&str; 3] = ["transport", "fw_ver", "node_guid"];

/// The sections of `text`, in order.
pub fn sections(text: &str) -> Vec<Section> {
    let (mut sections, mut port) = (Vec::<Section>::new(), None);
    for (line, number) in text.split(['\n']).zip(1..) {
        for (label, words) in fields(line) {
            let first = words.first().map(String::as_str);
            if (label == "hca_id" && first.is_some()) || (sections.is_empty() && OPENING.contains(&label.as_str())) {
                let name = first.filter(|_| label == "hca_id").unwrap_or_default().to_owned();
                sections.push(Section { name, line: number, ..Section::default() });
                port = None;
            }
            if label == "port" {
                port = first.and_then(|word| word.parse::<u8>().ok()).or(port);
            }
            let Some(section) = sections.last_mut() else { continue };
            let Attributes(attributes) = match port {
                None => &mut section.attributes,
                Some(number) => section.ports.entry(number).or_default(),
            };
            // A label that comes again may be the prefix of every line, and so stand before a flag.
            let is_taken = attributes.get(&label).is_some_and(|value| !value.is_empty());
            attributes.entry(if is_taken { String::new() } else { label }).or_default().extend(words);
        }
    }
    sections
}

/// Each label of a line with the words after it. Those before the first have the empty label.
fn fields(line: &str) -> Vec<(String, Vec<String>)> {
    let mut fields = vec![(String::new(), Vec::new())];
    for word in plain(line).split_whitespace() {
        let value = match word.split_once(':').filter(|(label, rest)| is_label(label, rest)) {
            Some((label, rest)) => {
                fields.push((label.to_owned(), Vec::new()));
                rest
            }
            None => word,
        };
        if let Some((_, words)) = fields.last_mut().filter(|_| !value.is_empty()) {
            words.push(value.trim_end_matches(',').to_owned());
        }
    }
    fields
}

/// Whether what stands before a colon is a label, and not the start of a GUID or a GID.
fn is_label(label: &str, rest: &str) -> bool {
    let is_name = label.starts_with(|c: char| c.is_ascii_alphabetic())
        && label.chars().all(|c| c.is_ascii_alphanumeric() || "_[]".contains(c));
    is_name && (rest.is_empty() || !label.chars().all(|c| c.is_ascii_hexdigit()))
}

/// A line without the marks of Markdown, HTML and terminals, and with `GID[  3]` as one word.
fn plain(line: &str) -> String {
    let mut pieces = line.split("\u{1b}[");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    pieces.for_each(|piece| text.extend(piece.split_once(|c: char| c.is_ascii_alphabetic()).map(|(_, rest)| rest)));
    for mark in ["&nbsp;", "<br>", "<br/>", "<br />", "<pre>", "</pre>", "<code>", "</code>", "\\n", "\\t"] {
        text = text.replace(mark, " ");
    }
    let text = text.replace(['\\', '*', '\u{feff}', '\u{200b}'], "").replace(['`', '>', '|', '"'], " ");
    text.split("GID[").map(str::trim_start).collect::<Vec<_>>().join(" GID[")
}
