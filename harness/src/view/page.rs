//! Writes the page: one file with its style, its script, its first picture and every event.

use std::io::{self, Write};

use indexmap::IndexMap;
use quick_xml::escape::escape;
use serde_json::json;

use super::chart::{self, Class, Row};
use super::svg::{self, GEOMETRY, seconds};
use super::trace::{Table, Trace};

/// The distinct failures that the list above the chart holds.
const FAILURES_LISTED: usize = 100;

/// The page loads nothing, whatever its text holds.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// Writes `trace` as a self-contained HTML page.
///
/// # Errors
///
/// Those of `out`.
pub fn write_page(out: &mut impl Write, trace: &Trace, title: &str) -> io::Result<()> {
    let rows = chart::rows(trace);
    let mut lanes: Vec<usize> = (0..trace.nodes.len()).collect();
    // Shorter names first, so that node2 comes before node10.
    lanes.sort_by_key(|&node| (trace.nodes[node].len(), &trace.nodes[node]));

    let title = escape(title);
    writeln!(out, r#"<!doctype html><html lang="en"><meta charset="utf-8"><title>{title} - fakeverbs</title>"#)?;
    writeln!(out, r#"<meta http-equiv="Content-Security-Policy" content="{POLICY}">"#)?;
    writeln!(out, "<style>\n{}</style>", include_str!("page.css"))?;
    writeln!(out, "<header><h1>{title}</h1><p>{}</p>", summary(trace))?;
    write_failures(out, trace, &rows)?;
    // A program that failed before it connected has nothing to show but its calls.
    let hides_calls = rows.iter().any(|row| !matches!(row.class, Class::Call | Class::Failure));
    let is_shown = |class| class != Class::Call || !hides_calls;
    write_filters(out, is_shown)?;
    writeln!(out, r#"</header><main id="chart" tabindex="0">"#)?;
    let first: Vec<_> = rows.iter().enumerate().filter(|(_, row)| is_shown(row.class)).take(GEOMETRY.rows).collect();
    svg::draw(out, trace, &lanes, &first)?;
    writeln!(out, r#"</main><footer id="details">Click a row for its arguments.</footer>"#)?;
    write_data(out, trace, &lanes, &rows)?;
    writeln!(out, "<script>\n{}</script></html>", include_str!("page.js"))
}

fn summary(trace: &Trace) -> String {
    let length = seconds(trace.events.last().map_or(0, |event| event.ns));
    let seed = trace.seed.map(|seed| format!(", seed {seed}")).unwrap_or_default();
    let ending = if trace.cut_off { " <strong>The trace is cut off in the middle of a line.</strong>" } else { "" };
    format!("{} events in {length}{seed}.{ending}", trace.events.len())
}

fn write_failures(out: &mut impl Write, trace: &Trace, rows: &[Row<'_>]) -> io::Result<()> {
    // For each distinct failure, its first row and how often it came.
    let mut failures: IndexMap<usize, (usize, usize)> = IndexMap::new();
    for (number, row) in rows.iter().enumerate().filter(|(_, row)| row.class == Class::Failure) {
        failures.entry(row.event.facts).or_insert((number, 0)).1 += 1;
    }
    if failures.is_empty() {
        return Ok(());
    }
    writeln!(out, r#"<ol id="failures">"#)?;
    for &(number, count) in failures.values().take(FAILURES_LISTED) {
        let row = &rows[number];
        let node = row.facts.end.map_or("", |end| &trace.nodes[trace.ends[end].node]);
        let what = row.label().next().unwrap_or_default();
        let cause = row.cause().map(|cause| format!(": {cause}")).unwrap_or_default();
        let repeats = if count > 1 { format!(" ({count} times)") } else { String::new() };
        let text = format!("{} {node} {what}{cause}{repeats}", seconds(row.ns));
        writeln!(out, r#"<li><button data-row="{number}">{}</button></li>"#, escape(text))?;
    }
    if failures.len() > FAILURES_LISTED {
        writeln!(out, "<li>and {} more</li>", failures.len() - FAILURES_LISTED)?;
    }
    writeln!(out, "</ol>")
}

fn write_filters(out: &mut impl Write, is_shown: impl Fn(Class) -> bool) -> io::Result<()> {
    write!(out, r#"<form id="filters" autocomplete="off">{}<div>"#, include_str!("filters.html"))?;
    for (class, name, caption) in Class::ALL {
        let checked = if is_shown(class) { " checked" } else { "" };
        writeln!(out, r#"<label class="{name}"><input type="checkbox" name="{name}"{checked}>{caption}</label>"#)?;
    }
    writeln!(out, "</div></form>")
}

/// Stores every row for the script, as one list of integers: a browser reads that far faster than a million objects.
///
/// A row is its microseconds since the row before, its class, its two ends, its cause, the number of pieces in its
/// label and in its details, and those pieces. Texts are indices into `texts`, and -1 is none.
fn write_data(out: &mut impl Write, trace: &Trace, lanes: &[usize], rows: &[Row<'_>]) -> io::Result<()> {
    // The arguments come first, so that they keep their numbers.
    let arguments = trace.arguments.len();
    let mut texts = Table::<String>::default();
    let mut text = |text: String| arguments + texts.insert_full(text).0;
    let index = |index: Option<usize>| index.map_or(-1, |index| index as i64);
    let mut before = 0;
    write!(out, r#"<script id="rows" type="application/json">["#)?;
    for (number, row) in rows.iter().enumerate() {
        let microseconds = (row.ns / 1000) as i64;
        let cause = index(row.cause().map(|cause| text(cause.into())));
        let label: Vec<_> = row.label().map(&mut text).collect();
        let flush = row.facts.cause.clone().filter(|_| row.cause().is_none());
        let more = [flush, row.facts.pid.map(|pid| format!("pid {pid}"))].into_iter().flatten().map(&mut text);
        let details: Vec<_> = row.event.arguments.iter().copied().chain(more).collect();
        let separator = if number == 0 { "" } else { ",\n" };
        write!(out, "{separator}{},{},{},{}", microseconds - before, row.class as u8, index(row.from), index(row.to))?;
        write!(out, ",{cause},{},{}", label.len(), details.len())?;
        label.iter().chain(&details).try_for_each(|piece| write!(out, ",{piece}"))?;
        before = microseconds;
    }
    writeln!(out, "]</script>")?;

    let tables = json!({
        "geometry": GEOMETRY,
        "classes": Class::ALL.map(|(_, name, _)| name),
        "nodes": Vec::from_iter(&trace.nodes),
        "lanes": lanes,
        "ends": Vec::from_iter(trace.ends.iter().map(|end| json!({"node": end.node, "qp": end.qp}))),
        "texts": Vec::from_iter(trace.arguments.iter().map(chart::describe).chain(texts)),
    });
    // Only a `<` can end the element or start a comment in it.
    writeln!(
        out,
        r#"<script id="tables" type="application/json">{}</script>"#,
        tables.to_string().replace('<', r"\u003c")
    )
}
