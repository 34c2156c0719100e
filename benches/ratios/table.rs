//! Interleaves samples, and prints their medians against the targets.

/// The bound that a figure should keep.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The figure is only reported.
    None,
}

pub struct Table {
    words: Vec<String>,
    rounds: usize,
}

impl Table {
    pub fn start(words: Vec<String>, rounds: usize) -> Self {
        println!("| Measure | Figures | Result | Target | Met |\n|---|---|---|---|---|");
        Self { words, rounds }
    }

    /// For a measure whose rounds are long.
    pub fn at_most(&self, rounds: usize) -> Self {
        Self { words: self.words.clone(), rounds: self.rounds.min(rounds) }
    }

    pub fn wants(&self, name: &str) -> bool {
        self.words.is_empty() || self.words.iter().any(|word| name.contains(word))
    }

    /// The median of each of the figures that one round gives.
    pub fn medians<const N: usize>(&self, mut round: impl FnMut() -> [f64; N]) -> [f64; N] {
        let samples: Vec<[f64; N]> = (0..self.rounds).map(|_| round()).collect();
        std::array::from_fn(|index| {
            let mut column: Vec<f64> = samples.iter().map(|sample| sample[index]).collect();
            column.sort_by(f64::total_cmp);
            column[column.len() / 2]
        })
    }

    /// Measures two things in turn, and prints the round with the median ratio. A virtual machine's cores move nearer
    /// and farther from one second to the next, so two separate medians could come from different distances.
    pub fn compare(&self, name: &str, unit: &str, target: Target, mut round: impl FnMut() -> [f64; 2]) {
        if self.wants(name) {
            let mut rounds: Vec<[f64; 2]> = (0..self.rounds).map(|_| round()).collect();
            rounds.sort_by(|[a, b], [c, d]| (a / b).total_cmp(&(c / d)));
            ratio(name, unit, rounds[rounds.len() / 2], target);
        }
    }
}

pub fn ratio(name: &str, unit: &str, [first, second]: [f64; 2], target: Target) {
    row(name, &format!("{} / {} {unit}", rounded(first), rounded(second)), first / second, "x", target);
}

pub fn figure(name: &str, unit: &str, value: f64, target: Target) {
    row(name, "", value, &format!(" {unit}"), target);
}

fn row(name: &str, medians: &str, result: f64, unit: &str, target: Target) {
    let (sign, bound, met) = match target {
        Target::AtMost(bound) => ("≤", bound, result <= bound),
        Target::AtLeast(bound) => ("≥", bound, result >= bound),
        Target::None => return println!("| {name} | {medians} | {}{unit} | | |", rounded(result)),
    };
    println!(
        "| {name} | {medians} | {}{unit} | {sign} {bound}{unit} | {} |",
        rounded(result),
        if met { "yes" } else { "no" }
    );
}

/// With three significant digits.
fn rounded(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) };
    format!("{value:.*}", decimals as usize)
}

/// The number in column `column` of the last line of `text` that starts with `start`.
#[track_caller]
pub fn number(text: &str, start: &str, column: usize) -> f64 {
    let line = text.lines().rev().find(|line| line.split_whitespace().next() == Some(start));
    let word = line.and_then(|line| line.split_whitespace().nth(column));
    word.and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no figure after \"{start}\" in:\n{text}"))
}
