//! Typed access to a TOML document, where every value knows its key and its place for the sake of errors.

use std::borrow::Cow;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{hostlist, spelling};

/// What is wrong, and at which byte of the text.
#[derive(Debug)]
pub struct Problem {
    pub at: usize,
    pub cause: String,
}

pub type Result<T> = std::result::Result<T, Problem>;

/// Parses `text` and hands its top-level table to `reader`.
pub fn read<T>(text: &str, reader: impl FnOnce(Table) -> Result<T>) -> Result<T> {
    let root = DeTable::parse(text).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start.min(text.len()));
        let start = text.as_bytes()[..at].iter().rposition(|byte| *byte == b'\n').map_or(0, |newline| newline + 1);
        // The quotation shows what an editor may not, such as a no-break space.
        let line = text[start..].lines().next().unwrap_or_default().trim_ascii();
        Problem { at, cause: format!("{}, in {}", error.message(), quoted(line)) }
    })?;
    reader(Table { entries: root.get_ref(), at: 0, n: None })
}

/// `text` in quotes, cut short if it would flood a message.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Says that `word` is no valid `what`, with the likely meaning if there is one and with the choices.
pub fn unknown(what: &str, word: &str, choices: &[&str]) -> String {
    let typed: String = word.chars().take(80).collect::<String>().to_lowercase();
    let scored = choices.iter().map(|choice| (strsim::jaro_winkler(&typed, choice), choice));
    let guess = match scored.filter(|(score, _)| *score > 0.8).min_by(|a, b| b.0.total_cmp(&a.0)) {
        Some((_, choice)) => format!("did you mean {choice:?}? The"),
        None => "the".to_owned(),
    };
    format!("unknown {what} {}; {guess} choices are {}", quoted(word), choices.join(", "))
}

/// A table of the document.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    entries: &'a DeTable<'a>,
    pub at: usize,
    /// What `{n}` stands for.
    n: Option<u32>,
}

impl<'a> Table<'a> {
    /// The same table, as the node with number `n` sees it.
    pub fn numbered(self, n: u32) -> Self {
        Self { n: Some(n), ..self }
    }

    /// A table with no keys, in the place of this one.
    pub fn emptied(self) -> Self {
        static EMPTY: LazyLock<DeTable> = LazyLock::new(DeTable::new);
        Self { entries: &EMPTY, ..self }
    }

    /// Refuses the first key that is in none of the `known` lists.
    pub fn allow(self, what: &str, known: &[&[&str]]) -> Result<Self> {
        let is_known = |key: &str| known.iter().any(|keys| keys.contains(&key));
        match self.entries.keys().filter(|key| !is_known(key.get_ref())).min_by_key(|key| key.span().start) {
            // TOML files a key under the last table header, so one that is added at the end of a file goes astray.
            Some(key) if ["faults", "subnet_manager", "version"].contains(&key.get_ref().as_ref()) => {
                let cause = format!("{} belongs to the top level: put it before the first [[node]]", key.get_ref());
                Err(Problem { at: key.span().start, cause })
            }
            Some(key) => Err(Problem { at: key.span().start, cause: unknown(what, key.get_ref(), &known.concat()) }),
            None => Ok(self),
        }
    }

    pub fn get(self, key: &str) -> Option<Value<'a>> {
        let (key, value) = self.entries.get_key_value(key)?;
        Some(Value { key: key.get_ref(), value, n: self.n })
    }

    /// Where `key` is, or the table itself if the key was left to its default.
    pub fn place_of(self, key: &str) -> usize {
        self.get(key).map_or(self.at, Value::at)
    }

    /// Converts the value of `key`, if there is one.
    pub fn read<T>(self, key: &str, convert: impl FnOnce(Value<'a>) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(convert).transpose()
    }

    /// Replaces the default in `field` if the table has `key`.
    pub fn set<T>(self, key: &str, field: &mut T, convert: impl FnOnce(Value<'a>) -> Result<T>) -> Result<()> {
        if let Some(value) = self.read(key, convert)? {
            *field = value;
        }
        Ok(())
    }

    /// The tables of `[[key]]`, at most `most` of them.
    pub fn tables(self, key: &str, most: usize) -> Result<Vec<Self>> {
        Ok(self.read(key, |value| value.list(most, Value::table))?.unwrap_or_default())
    }

    /// An error about `key`, whether it was given or defaulted.
    pub fn refuse<T>(self, key: &str, cause: impl Display) -> Result<T> {
        Err(Problem { at: self.place_of(key), cause: cause.to_string() })
    }
}

/// A value of the document.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
    n: Option<u32>,
}

impl<'a> Value<'a> {
    pub fn at(self) -> usize {
        self.value.span().start
    }

    /// An error about this value.
    pub fn refuse<T>(self, cause: impl Display) -> Result<T> {
        Err(Problem { at: self.at(), cause: cause.to_string() })
    }

    fn expected<T>(self, what: impl Display) -> Result<T> {
        let found = match self.value.get_ref() {
            DeValue::String(text) => quoted(&hostlist::substitute(text, self.n).unwrap_or(Cow::Borrowed(text))),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(flag) => flag.to_string(),
            DeValue::Datetime(time) => time.to_string(),
            DeValue::Array(_) => "a list".to_owned(),
            DeValue::Table(_) => "a table".to_owned(),
        };
        self.refuse(format!("{} must be {what}, not {found}", self.key))
    }

    pub fn is_table(self) -> bool {
        self.value.get_ref().is_table()
    }

    pub fn is_integer(self) -> bool {
        self.value.get_ref().is_integer()
    }

    pub fn table(self) -> Result<Table<'a>> {
        match self.value.get_ref() {
            DeValue::Table(entries) => Ok(Table { entries, at: self.at(), n: self.n }),
            _ => self.expected("a table"),
        }
    }

    /// Converts each item of a list. A lone value counts as a list of one.
    pub fn list<T>(self, most: usize, convert: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.value.get_ref().as_array().map_or(std::slice::from_ref(self.value), |items| &items[..]);
        if let Some(excess) = items.get(most) {
            let cause = format!("{} has {} entries; at most {most} are supported", self.key, items.len());
            return Self { value: excess, ..self }.refuse(cause);
        }
        items.iter().map(|value| Self { value, ..self }).map(convert).collect()
    }

    /// A string exactly as written, of at most `most` bytes.
    pub fn verbatim(self, most: usize) -> Result<String> {
        match self.value.get_ref().as_str() {
            Some(text) if text.len() <= most && !text.contains('\0') => Ok(text.to_owned()),
            _ => self.expected(format_args!("a quoted text of at most {most} bytes, without NUL")),
        }
    }

    /// Reads a string, with `{n}` replaced, or a number or a boolean as if it were in quotes.
    pub fn spelled<T>(self, what: impl Display, read: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        const LONGEST: usize = 256;
        let text = match self.value.get_ref() {
            DeValue::String(text) if text.len() <= LONGEST => {
                hostlist::substitute(text.trim(), self.n).or_else(|cause| self.refuse(cause))?
            }
            DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix()) {
                Ok(number) => Cow::Owned(number.to_string()),
                Err(_) => return self.expected(what),
            },
            DeValue::Float(number) => Cow::Borrowed(number.as_str()),
            DeValue::Boolean(flag) => Cow::Owned(flag.to_string()),
            _ => return self.expected(what),
        };
        read(&text).map_or_else(|| self.expected(what), Ok)
    }

    /// A whole number, or a size, within `range`.
    pub fn within<T: TryFrom<u64> + PartialOrd + Display>(self, range: RangeInclusive<T>) -> Result<T> {
        self.spelled(format_args!("a number from {} to {}", range.start(), range.end()), |text| {
            T::try_from(spelling::size(text)?).ok().filter(|number| range.contains(number))
        })
    }

    pub fn flag(self) -> Result<bool> {
        self.spelled("true or false", spelling::flag)
    }

    /// One of `choices`, in any letter case and with any punctuation.
    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T> {
        let word = self.spelled("a word", |text| Some(text.to_owned()))?;
        match choices.iter().find(|(name, _)| spelling::same_word(name, &word)) {
            Some((_, choice)) => Ok(*choice),
            None => self.refuse(unknown(self.key, &word, &choices.iter().map(|(name, _)| *name).collect::<Vec<_>>())),
        }
    }

    /// A name that is safe as a file name and as a command's argument.
    pub fn name(self, most: usize) -> Result<String> {
        self.spelled(
            format_args!(
                "a name of 1 to {most} letters, digits, '_', '-' and '.' that starts with neither '-' nor '.'"
            ),
            |text| spelling::is_name(text, most).then(|| text.to_owned()),
        )
    }
}
