//! What a picture shows, and that it stays readable.

use fabric::topology::{Rate, Topology};
use fabric::topology_file::{FIXTURES, load, parse};

use super::layout::{Block, Health, Layout};

fn assert_readable(topology: &Topology) -> Layout {
    let layout = Layout::of(topology);
    let labelled: Vec<&Block> = layout.blocks.iter().filter(|block| !block.label.is_empty()).collect();
    for (index, a) in labelled.iter().enumerate() {
        for b in &labelled[..index] {
            let apart = a.x + a.width <= b.x || b.x + b.width <= a.x || a.y + a.height <= b.y || b.y + b.height <= a.y;
            assert!(apart, "{} covers {}", a.label, b.label);
        }
    }
    let names = topology.nodes.iter().map(|node| &node.name).chain(topology.wiring.switches.iter().map(|it| &it.name));
    for name in names {
        assert!(labelled.iter().any(|block| block.label.split('/').next() == Some(name)), "{name} is missing");
    }
    layout
}

#[test]
fn every_fixture_shows_each_name_apart_from_the_others() {
    FIXTURES.iter().for_each(|fixture| drop(assert_readable(&load(fixture.name).unwrap())));
}

#[test]
fn a_tree_of_648_hosts_is_as_wide_as_a_screen() {
    let text = "
        node = { name = 'node[1-648]', device = {} }
        switch = [{ name = 'leaf[1-36]' }, { name = 'spine[1-18]' }]
        cable = [{ from = 'node[1-648]', to = 'leaf[1-36]' }, { from = 'leaf[1-36]', to_each = 'spine[1-18]' }]";
    let layout = assert_readable(&parse(text, "").unwrap());
    assert!(layout.width <= 1400 && layout.height <= 2500, "{} by {}", layout.width, layout.height);
    assert_eq!(layout.lines.iter().filter(|line| line.tip.contains("spine")).count(), 648);
}

#[test]
fn rings_loops_and_lone_switches_find_a_place() {
    let text = "
        node = [{ name = 'n[1-3]', device = {} }, { name = 'login' }]
        switch = [{ name = 's[1-3]' }, { name = 'spare' }]
        cable = [{ from = 'n[1-2]', to = 's[1-2]' }, { from = 's[1-3]', to_each = 's[1-3]', count = 9 }]";
    assert_readable(&parse(text, "").unwrap());
}

#[test]
fn dead_and_slow_links_are_marked_and_listed() {
    let mut topology = load("fat-tree").unwrap();
    topology.wiring.cables[0].active = Rate::parse("1X SDR");
    topology.wiring.cables[8].active = None;
    let layout = assert_readable(&topology);
    let dead: Vec<_> = layout.lines.iter().filter(|line| line.health == Health::Dead).map(|line| &line.tip).collect();
    assert_eq!(dead, ["leaf1/3 to spine1/1: down"]);
    let slow = layout.blocks.iter().filter(|block| block.health == Health::Impaired);
    assert_eq!(slow.map(|block| &block.label).collect::<Vec<_>>(), ["node1"]);
    let text = String::from_utf8(super::svg(&topology).unwrap()).unwrap();
    assert!(text.contains(">node1/mlx5_0/1 to leaf1/1: 1xSDR instead of 4xHDR</text>"), "{text}");
}
