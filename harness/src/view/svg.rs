//! Draws the page's first picture, which needs no script. `draw` in `page.js` gives the same elements for later ones.

use std::io::{self, Write};

use quick_xml::escape::escape;
use serde::Serialize;

use super::chart::Row;
use super::trace::Trace;

/// The chart's measures, in pixels. The page's script gets them too.
#[derive(Serialize)]
pub(super) struct Geometry {
    /// The rows of one picture.
    pub rows: usize,
    /// The first node's line, and the distance to each next one.
    left: usize,
    lane: usize,
    /// The band with the nodes' names.
    head: usize,
    line: usize,
    /// A character's width, at least.
    letter: usize,
}

pub(super) const GEOMETRY: Geometry = Geometry { rows: 200, left: 130, lane: 400, head: 34, line: 22, letter: 8 };

/// Draws `rows`, each with its number among all of the chart's. `lanes` has every node, in the order to draw them.
pub(super) fn draw(out: &mut impl Write, trace: &Trace, lanes: &[usize], rows: &[(usize, &Row<'_>)]) -> io::Result<()> {
    let Geometry { left, lane, head, line, letter, .. } = GEOMETRY;
    let node = |end: Option<usize>| end.map(|end| trace.ends[end].node);
    let is_used = |&it: &usize| rows.iter().any(|(_, row)| [node(row.from), node(row.to)].contains(&Some(it)));
    let lanes: Vec<usize> = lanes.iter().copied().filter(is_used).collect();
    let place = |end| Some(left + lane * lanes.iter().position(|&it| Some(it) == node(end))?);

    let mut width = left + lane * lanes.len();
    let mut top = head;
    let mut body = Vec::new();
    for (number, row) in rows {
        let from = place(row.from).unwrap_or(left);
        let to = place(row.to).unwrap_or(from);
        let height = line * (1 + usize::from(row.cause().is_some()));
        write!(body, r#"<g class="{}" data-row="{number}" transform="translate(0 {top})">"#, row.class.name())?;
        write!(body, r#"<rect width="100%" height="{height}"/>"#)?;
        write!(body, r#"<text class="time" x="{}" y="17">{}</text>"#, left - 24, seconds(row.ns))?;
        if from == to {
            write!(body, r#"<circle cx="{from}" cy="13" r="4"/>"#)?;
        } else {
            let barb = if from < to { -9 } else { 9 };
            write!(body, r#"<path d="M{from} 18H{to}l{barb} -4v8L{to} 18"/>"#)?;
        }
        let label = row.label().collect::<Vec<_>>().join(" ");
        let baseline = if from == to { 17 } else { 14 };
        let x = from.min(to) + 12;
        for (text, y) in [(Some(&*label), baseline), (row.cause(), line + 14)] {
            let Some(text) = text else { continue };
            write!(body, r#"<text x="{x}" y="{y}">{}</text>"#, escape(text))?;
            width = width.max(x + letter * text.chars().count());
        }
        writeln!(body, "</g>")?;
        top += height;
    }

    writeln!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{}">"#, top + line)?;
    let places = || lanes.iter().enumerate().map(|(index, &node)| (left + lane * index, &trace.nodes[node]));
    for (x, _) in places() {
        writeln!(out, r#"<path class="lane" d="M{x} 0V{}"/>"#, top + line)?;
    }
    out.write_all(&body)?;
    write!(out, r#"<g class="head"><rect width="100%" height="{}"/>"#, head - 6)?;
    for (x, name) in places() {
        write!(out, r#"<text x="{x}" y="19">{}</text>"#, escape(name))?;
    }
    writeln!(out, "</g></svg>")
}

/// A time, to the microsecond.
pub(super) fn seconds(ns: u64) -> String {
    format!("{}.{:06} s", ns / 1_000_000_000, ns / 1000 % 1_000_000)
}
