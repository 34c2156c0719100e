//! Node ranges such as `node[01-16,20]`, and the `{n}` that stands for a node's number.

use std::borrow::Cow;

/// A node's name, or a pattern for several.
pub struct Hostlist {
    prefix: String,
    /// Empty for a plain name.
    runs: Vec<Run>,
    suffix: String,
}

struct Run {
    first: u32,
    last: u32,
    /// Shorter numbers get leading zeros.
    digits: usize,
}

impl Run {
    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let number = |digits: &str| {
            digits.trim().parse().map_err(|_| format!("{text:?} is not a number or a range of numbers, such as 1-4"))
        };
        let run = Self { first: number(first)?, last: number(last)?, digits: first.trim().len() };
        if run.first > run.last {
            return Err(format!("the range {text:?} runs backwards"));
        }
        Ok(run)
    }
}

impl Hostlist {
    pub fn parse(text: &str) -> Result<Self, String> {
        let Some((prefix, rest)) = text.split_once('[') else {
            return Ok(Self { prefix: text.to_owned(), runs: Vec::new(), suffix: String::new() });
        };
        let (runs, suffix) = rest.split_once(']').ok_or_else(|| format!("the range in {text:?} lacks its ']'"))?;
        if suffix.contains('[') {
            return Err(format!("{text:?} has two ranges; a name may have one"));
        }
        let runs = runs.split(',').map(Run::parse).collect::<Result<_, _>>()?;
        Ok(Self { prefix: prefix.to_owned(), runs, suffix: suffix.to_owned() })
    }

    /// How many names there are, without making them.
    pub fn count(&self) -> u64 {
        self.runs.iter().map(|run| u64::from(run.last - run.first) + 1).sum::<u64>().max(1)
    }

    /// Each name with its number. A plain name's number is the digits that it ends in, if any.
    pub fn names(&self) -> Vec<(String, Option<u32>)> {
        let Self { prefix, runs, suffix } = self;
        if runs.is_empty() {
            let stem = prefix.trim_end_matches(|c: char| c.is_ascii_digit());
            return vec![(prefix.clone(), prefix[stem.len()..].parse().ok())];
        }
        let numbers = runs.iter().flat_map(|run| (run.first..=run.last).map(|n| (n, run.digits)));
        numbers.map(|(n, digits)| (format!("{prefix}{n:0digits$}{suffix}"), Some(n))).collect()
    }
}

/// Replaces each `{n}`, `{n+K}`, `{n-K}`, `{n*K}`, `{n/K}` and `{n%K}` in `text`.
pub fn substitute(text: &str, n: Option<u32>) -> Result<Cow<'_, str>, String> {
    let Some(n) = n.filter(|_| text.contains('{')) else { return Ok(Cow::Borrowed(text)) };
    let mut pieces = text.split('{');
    let mut result = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (value, rest) = (piece.split_once('}'))
            .and_then(|(formula, rest)| Some((evaluate(&formula.replace(' ', ""), n.into())?, rest)))
            .ok_or_else(|| format!("can't work out {text:?} for n = {n}; braces hold n, n+K, n-K, n*K, n/K or n%K"))?;
        result += &value.to_string();
        result += rest;
    }
    Ok(Cow::Owned(result))
}

fn evaluate(formula: &str, n: u64) -> Option<u64> {
    let mut rest = formula.strip_prefix(['n', 'N'])?.chars();
    let operation = match rest.next() {
        None => return Some(n),
        Some('+') => u64::checked_add,
        Some('-') => u64::checked_sub,
        Some('*') => u64::checked_mul,
        Some('/') => u64::checked_div,
        Some('%') => u64::checked_rem,
        Some(_) => return None,
    };
    operation(n, rest.as_str().parse().ok()?)
}
