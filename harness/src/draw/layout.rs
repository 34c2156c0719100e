//! Decides where each switch, port and cable of a picture goes.

use std::collections::{BTreeMap, VecDeque};

use fabric::topology::{Cable, End, NodeId, PortId, PortState, SwitchId, Topology};
use rustc_hash::FxHashMap;

/// Around a label, and between blocks. Lengths are in pixels.
pub const PADDING: usize = 6;
const LETTER: usize = 8;
const BLOCK_HEIGHT: usize = 20;
const ROW: usize = BLOCK_HEIGHT + PADDING;
const MARGIN: usize = 16;
/// Between two columns of switches.
const TRUNK_SPAN: usize = 260;
/// The widest row of hosts.
const HOSTS_WIDTH: usize = 900;
const MOST_LISTED: usize = 40;

/// Worse is greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Sound,
    Impaired,
    Dead,
}

/// A labelled rectangle.
pub struct Block {
    pub x: usize,
    pub y: usize,
    pub width: usize,
    pub height: usize,
    /// Its class in the style sheet.
    pub kind: &'static str,
    pub label: String,
    pub tip: String,
    pub health: Health,
}

/// A curve that leaves both its ends in the direction of `towards`.
pub struct Line {
    pub from: (usize, usize),
    pub to: (usize, usize),
    pub towards: (usize, usize),
    pub tip: String,
    pub health: Health,
}

#[derive(Default)]
pub struct Layout {
    pub width: usize,
    pub height: usize,
    pub blocks: Vec<Block>,
    pub lines: Vec<Line>,
}

/// What a group of hosts hangs on.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Hub {
    Switch(SwitchId),
    /// A cable between two hosts.
    Cable(usize),
    /// One without switches, such as Ethernet.
    Network(String),
    NoCable,
    NoPort,
}

impl Block {
    fn new(kind: &'static str, label: String, tip: String, health: Health) -> Self {
        Self { x: 0, y: 0, width: label.len() * LETTER + 2 * PADDING, height: BLOCK_HEIGHT, kind, label, tip, health }
    }

    fn left(&self) -> (usize, usize) {
        (self.x, self.y + self.height / 2)
    }

    fn right(&self) -> (usize, usize) {
        (self.x + self.width, self.y + self.height / 2)
    }
}

impl Line {
    fn straight(from: (usize, usize), to: (usize, usize)) -> Self {
        let towards = (from.0.midpoint(to.0), from.1.midpoint(to.1));
        Self { from, to, towards, tip: String::new(), health: Health::Sound }
    }
}

fn describe_cable(topology: &Topology, cable: &Cable) -> (String, Health) {
    let [from, to] = cable.ends.map(|end| topology.end_name(end));
    let (state, health) = match cable.active {
        None => ("down".to_owned(), Health::Dead),
        Some(rate) if rate == cable.rate => (rate.short_name(), Health::Sound),
        Some(rate) => (format!("{} instead of {}", rate.short_name(), cable.rate.short_name()), Health::Impaired),
    };
    (format!("{from} to {to}: {state}"), health)
}

fn port_block(topology: &Topology, id: PortId, cable: Option<&Cable>) -> Block {
    let (node, device, port) = (topology.node(id.device.node), topology.device(id.device), topology.port(id));
    let label = match (node.devices.len(), device.ports.len()) {
        (1, 1) => node.name.clone(),
        (_, 1) => topology.device_name(id.device),
        _ => topology.port_name(id),
    };
    let name = topology.port_name(id);
    let (tip, health) = match (port.state, cable.map(|cable| describe_cable(topology, cable))) {
        _ if !device.present => (format!("{name}: removed"), Health::Dead),
        (_, Some(dead @ (_, Health::Dead))) => dead,
        (PortState::Down, _) => (format!("{name}: down"), Health::Dead),
        (PortState::Active, Some(link)) => link,
        (PortState::Active, None) => (format!("{name}: {}", port.rate()), Health::Sound),
        _ => (format!("{name}: not active"), Health::Impaired),
    };
    Block::new("host", label, tip, health)
}

/// Every port of every host, with its hub.
fn host_groups(topology: &Topology) -> BTreeMap<Hub, Vec<Block>> {
    let mut plugs = FxHashMap::default();
    for (index, cable) in topology.wiring.cables.iter().enumerate() {
        let [a, b] = cable.ends;
        plugs.extend([(a, (index, b)), (b, (index, a))]);
    }
    let mut groups: BTreeMap<Hub, Vec<Block>> = BTreeMap::new();
    for (index, node) in topology.nodes.iter().enumerate() {
        if node.devices.is_empty() {
            let block = Block::new("host", node.name.clone(), String::new(), Health::Sound);
            groups.entry(Hub::NoPort).or_default().push(block);
        }
        for id in node.port_ids(NodeId(index)) {
            let (plug, port) = (plugs.get(&End::Host(id)), topology.port(id));
            let hub = match plug {
                Some((_, End::Switch(switch, _))) => Hub::Switch(*switch),
                Some((cable, _)) => Hub::Cable(*cable),
                None if topology.device(id.device).is_managed(port) => Hub::NoCable,
                None => Hub::Network(port.network.clone()),
            };
            let mut block = port_block(topology, id, plug.map(|(cable, _)| &topology.wiring.cables[*cable]));
            if hub == Hub::NoCable {
                block.health = Health::Sound;
            }
            groups.entry(hub).or_default().push(block);
        }
    }
    groups
}

fn hub_block(topology: &Topology, hub: &Hub) -> Block {
    let caption = |label: &str| Block::new("caption", label.to_owned(), String::new(), Health::Sound);
    match hub {
        Hub::Switch(id) => {
            let switch = topology.switch(*id);
            let (tip, health) = match switch.powered {
                true => (format!("{}: {} ports, GUID {}", switch.name, switch.ports, switch.guid), Health::Sound),
                false => (format!("{}: off", switch.name), Health::Dead),
            };
            Block::new("switch", switch.name.clone(), tip, health)
        }
        Hub::Network(name) => Block::new("switch", format!("network {name}"), String::new(), Health::Sound),
        Hub::Cable(_) => caption("back to back"),
        Hub::NoCable => caption("no cable"),
        Hub::NoPort => caption("no RDMA"),
    }
}

fn trunks(topology: &Topology) -> impl Iterator<Item = ([SwitchId; 2], &Cable)> {
    topology.wiring.cables.iter().filter_map(|cable| match cable.ends {
        [End::Switch(a, _), End::Switch(b, _)] => Some(([a, b], cable)),
        _ => None,
    })
}

/// The switches without hosts, by how many cables lie between them and the nearest switch that has some.
fn upper_levels(topology: &Topology, groups: &BTreeMap<Hub, Vec<Block>>) -> Vec<Vec<SwitchId>> {
    let ids = (0..topology.wiring.switches.len()).map(SwitchId);
    let mut neighbours = vec![Vec::new(); ids.len()];
    for ([a, b], _) in trunks(topology) {
        neighbours[a.0].push(b);
        neighbours[b.0].push(a);
    }
    let mut heights: Vec<_> = ids.clone().map(|id| groups.contains_key(&Hub::Switch(id)).then_some(0)).collect();
    let mut queue: VecDeque<_> = ids.clone().filter(|id| heights[id.0].is_some()).collect();
    while let Some(id) = queue.pop_front() {
        for next in &neighbours[id.0] {
            if heights[next.0].is_none() {
                heights[next.0] = heights[id.0].map(|height| height + 1);
                queue.push_back(*next);
            }
        }
    }
    let mut levels = Vec::new();
    for (id, height) in ids.map(|id| (id, heights[id.0].unwrap_or(1))).filter(|(_, height)| *height != 0) {
        levels.resize(levels.len().max(height), Vec::new());
        levels[height - 1].push(id);
    }
    levels
}

/// Gives blocks the width of the widest, and returns that.
fn widen(blocks: &mut [Block]) -> usize {
    let width = blocks.iter().map(|block| block.width).max().unwrap_or(0);
    blocks.iter_mut().for_each(|block| block.width = width);
    width
}

impl Layout {
    pub fn of(topology: &Topology) -> Self {
        let groups = host_groups(topology);
        let mut columns: Vec<Vec<Hub>> = (upper_levels(topology, &groups).into_iter().rev())
            .map(|level| level.into_iter().map(Hub::Switch).collect())
            .collect();
        let (hubs, hosts): (Vec<_>, Vec<_>) = groups.into_iter().unzip();
        columns.push(hubs);
        let blocks_of = |column: &Vec<Hub>| column.iter().map(|hub| hub_block(topology, hub)).collect();
        let mut blocks: Vec<Vec<Block>> = columns.iter().map(blocks_of).collect();

        // Cables within a column bulge to its left.
        let mut x = MARGIN + if trunks(topology).next().is_some() { TRUNK_SPAN / 4 } else { 0 };
        for column in &mut blocks {
            column.iter_mut().for_each(|block| block.x = x);
            x += widen(column) + TRUNK_SPAN;
        }
        let (mut layout, top) = (Self::default(), MARGIN + 2 * ROW);
        let mut bottom = top;
        if let Some((lowest, upper)) = blocks.split_last_mut() {
            for (hub, hosts) in lowest.iter_mut().zip(hosts) {
                bottom = layout.place_group(hub, hosts, bottom);
            }
            bottom = bottom.max(top + upper.iter().map(Vec::len).max().unwrap_or(0) * ROW);
            for column in upper {
                let count = column.len();
                for (row, block) in column.iter_mut().enumerate() {
                    block.y = top + (bottom - top) * (2 * row + 1) / (2 * count) - ROW / 2;
                }
            }
        }
        let hubs: BTreeMap<Hub, Block> = columns.into_iter().flatten().zip(blocks.into_iter().flatten()).collect();
        layout.place_trunks(topology, &hubs);
        layout.blocks.splice(..0, hubs.into_values());
        layout.place_captions(topology, bottom);
        layout.width = layout.blocks.iter().map(|block| block.x + block.width).max().unwrap_or(0) + MARGIN;
        layout.height = layout.blocks.iter().map(|block| block.y + block.height).max().unwrap_or(0) + MARGIN;
        layout
    }

    /// Puts hosts in a frame to the right of their hub, from `top` down, and gives where the next group starts.
    fn place_group(&mut self, hub: &mut Block, mut hosts: Vec<Block>, top: usize) -> usize {
        let step = widen(&mut hosts) + PADDING;
        let rows = hosts.len().div_ceil((HOSTS_WIDTH / step).max(1));
        let per_row = hosts.len().div_ceil(rows);
        let frame = Block {
            x: hub.x + hub.width + 2 * MARGIN,
            y: top,
            width: per_row * step + PADDING,
            height: rows * ROW + PADDING,
            ..Block::new("frame", String::new(), String::new(), Health::Sound)
        };
        for (index, host) in hosts.iter_mut().enumerate() {
            host.x = frame.x + PADDING + index % per_row * step;
            host.y = frame.y + PADDING + index / per_row * ROW;
        }
        hub.y = frame.left().1 - hub.height / 2;
        if hub.kind == "switch" {
            self.lines.push(Line::straight(hub.right(), frame.left()));
        }
        let bottom = frame.y + frame.height + PADDING;
        self.blocks.push(frame);
        self.blocks.extend(hosts);
        bottom
    }

    fn place_trunks(&mut self, topology: &Topology, hubs: &BTreeMap<Hub, Block>) {
        let mut laid: FxHashMap<[SwitchId; 2], usize> = FxHashMap::default();
        for (mut ids, cable) in trunks(topology) {
            ids.sort_by_key(|id| (hubs[&Hub::Switch(*id)].x, *id));
            let [left, right] = ids.map(|id| &hubs[&Hub::Switch(id)]);
            // Parallel cables fan out, so that a dead one hides none of the others.
            let parallel = laid.entry(ids).and_modify(|count| *count += 1).or_default();
            let spread = *parallel % 8 * PADDING;
            let mut line = Line::straight(if left.x == right.x { left.left() } else { left.right() }, right.left());
            if left.x == right.x {
                line.towards.0 -= (ROW + left.y.abs_diff(right.y) / 8).min(TRUNK_SPAN / 8) + spread;
            } else {
                line.towards.1 += spread;
            }
            let (tip, health) = describe_cable(topology, cable);
            self.lines.push(Line { tip, health, ..line });
        }
    }

    /// A summary above the picture, and below it what is amiss.
    fn place_captions(&mut self, topology: &Topology, bottom: usize) {
        let marked = self.blocks.iter().map(|block| (&block.tip, block.health));
        let marked = marked.chain(self.lines.iter().map(|line| (&line.tip, line.health)));
        let mut troubles: Vec<_> = marked.filter(|(_, health)| *health != Health::Sound).collect();
        troubles.sort_by_key(|(_, health)| std::cmp::Reverse(*health));
        troubles.dedup();
        let count = |wanted| troubles.iter().filter(|(_, health)| *health == wanted).count();
        let summary = format!(
            "hosts: {}, switches: {}, down: {}, impaired: {}",
            topology.nodes.len(),
            topology.wiring.switches.len(),
            count(Health::Dead),
            count(Health::Impaired)
        );
        let caption = |text, y| Block { x: MARGIN, y, ..Block::new("caption", text, String::new(), Health::Sound) };
        let listed = troubles.iter().take(MOST_LISTED).map(|(tip, _)| (*tip).clone());
        let rest = (troubles.len() > MOST_LISTED).then(|| format!("and {} more", troubles.len() - MOST_LISTED));
        let list = listed.chain(rest).zip(1..).map(|(text, row)| caption(text, bottom + row * BLOCK_HEIGHT));
        let captions: Vec<_> = list.chain([caption(summary, MARGIN)]).collect();
        self.blocks.extend(captions);
    }
}
