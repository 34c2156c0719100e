//! The benchmark: stock tools through fakeverbs, interleaved with their references, as median ratios.
//!
//! `cargo bench [-- WORD...]` runs the measures whose names contain a word, and prints a Markdown table.

mod cliffs;
mod costs;
mod footprint;
mod subnets;
#[path = "../../tests/support/mod.rs"]
mod support;
mod table;
mod transfers;
mod view;

use table::Table;

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let rounds = std::env::var("FAKEVERBS_BENCH_ROUNDS").ok().and_then(|rounds| rounds.parse().ok()).unwrap_or(21);
    let table = Table::start(words, rounds);
    transfers::measure(&table);
    cliffs::measure(&table);
    footprint::measure(&table);
    costs::measure(&table);
    subnets::measure(&table);
    view::measure(&table);
}
