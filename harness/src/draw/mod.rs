//! Draws a topology as an SVG picture.
//!
//! Switches stand in columns, with the top of a tree at the left. Each switch's hosts fill the space to its right, so
//! a large cluster grows downwards like a page, and only the cables between switches need lines.

mod layout;
#[cfg(test)]
mod tests;

use std::io;

use fabric::topology::Topology;
use layout::{Block, Health, Layout, Line};
use quick_xml::Writer;
use quick_xml::events::BytesText;

const STYLE: &str = "
    text { font: 12px monospace; fill: #1b1f24 }
    rect { stroke: #6b7785; fill: #f3f5f7 }
    path { stroke: #6b7785; fill: none }
    .page { stroke: none; fill: white }
    .frame rect { stroke: #c9d0d8; fill: none }
    .caption rect { stroke: none; fill: none }
    .switch rect { stroke: #2b5d9b; fill: #dbe9fb }
    .switch text { font-weight: bold }
    .dense { stroke-opacity: 0.25 }
    path:hover { stroke: black; stroke-opacity: 1; stroke-width: 3 }
    .impaired rect, path.impaired { stroke: #a86400; stroke-width: 2; stroke-opacity: 1; stroke-dasharray: 2 2 }
    .impaired rect { fill: #fff1cf }
    .dead rect, path.dead { stroke: #c4161c; stroke-width: 2; stroke-opacity: 1; stroke-dasharray: 6 3 }
    .dead rect { fill: #fde0e0 }
";

/// With more lines than this, the healthy ones are faint so that the others stand out.
const DENSE: usize = 200;

type Svg = Writer<Vec<u8>>;

/// The picture of a topology, with what is down or impaired marked and listed.
///
/// # Errors
/// Only those of writing to memory.
pub fn svg(topology: &Topology) -> io::Result<Vec<u8>> {
    let Layout { width, height, blocks, mut lines } = Layout::of(topology);
    lines.sort_by_key(|line| line.health);
    let mut svg = Writer::new_with_indent(Vec::new(), b' ', 0);
    svg.create_element("svg")
        .with_attribute(("xmlns", "http://www.w3.org/2000/svg"))
        .with_attribute(("viewBox", &*format!("0 0 {width} {height}")))
        .with_attributes([("width", &*width.to_string()), ("height", &*height.to_string())])
        .write_inner_content(|svg| {
            svg.create_element("style").write_text_content(BytesText::new(STYLE))?;
            let page = [("class", "page"), ("width", "100%"), ("height", "100%")];
            svg.create_element("rect").with_attributes(page).write_empty()?;
            lines.iter().try_for_each(|line| write_line(svg, line, lines.len() > DENSE))?;
            blocks.iter().try_for_each(|block| write_block(svg, block))
        })?;
    Ok([svg.into_inner(), vec![b'\n']].concat())
}

fn class(health: Health) -> &'static str {
    match health {
        Health::Sound => "sound",
        Health::Impaired => "impaired",
        Health::Dead => "dead",
    }
}

/// What a browser shows under the pointer.
fn write_tip(svg: &mut Svg, tip: &str) -> io::Result<()> {
    if !tip.is_empty() {
        svg.create_element("title").write_text_content(BytesText::new(tip))?;
    }
    Ok(())
}

fn write_line(svg: &mut Svg, line: &Line, is_dense: bool) -> io::Result<()> {
    let [(x1, y1), (x2, y2)] = [line.from, line.to];
    let (x, y) = line.towards;
    svg.create_element("path")
        .with_attribute(("class", if is_dense && line.health == Health::Sound { "dense" } else { class(line.health) }))
        .with_attribute(("d", &*format!("M{x1} {y1}Q{x} {y} {x2} {y2}")))
        .write_inner_content(|svg| write_tip(svg, &line.tip))
        .map(drop)
}

fn write_block(svg: &mut Svg, block: &Block) -> io::Result<()> {
    let Block { x, y, width, height, .. } = *block;
    svg.create_element("g")
        .with_attribute(("class", &*format!("{} {}", block.kind, class(block.health))))
        .with_attribute(("transform", &*format!("translate({x} {y})")))
        .write_inner_content(|svg| {
            write_tip(svg, &block.tip)?;
            let size = [("width", &*width.to_string()), ("height", &*height.to_string()), ("rx", "3")];
            svg.create_element("rect").with_attributes(size).write_empty()?;
            if !block.label.is_empty() {
                let place = [("x", &*layout::PADDING.to_string()), ("y", &*(height / 2 + 4).to_string())];
                svg.create_element("text").with_attributes(place).write_text_content(BytesText::new(&block.label))?;
            }
            Ok(())
        })
        .map(drop)
}
