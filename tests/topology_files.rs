//! The commands that start no fabric: `check`, `fixtures` and `render`; and that the manual's topologies are valid.

mod support;

use support::Fabric;

#[test]
fn wrong_topology_is_refused_with_file_line_and_cause_before_anything_starts() {
    let lab = Fabric::new("ib-pair").file("lab.toml", "[[node]]\nname = 'a'\n\n[[node.device]]\nmodel = 'conectx-6'\n");
    for command in ["check lab.toml", "run -f lab.toml -- touch made", "render -f lab.toml -o made"] {
        lab.outside(&format!("fakeverbs {command}"))
            .assert_failure()
            .assert_printed("lab.toml:5: unknown model \"conectx-6\"; did you mean \"connectx-6\"?");
        assert!(!lab.directory().join("made").exists());
    }
}

#[test]
fn printed_fixture_is_a_valid_file() {
    Fabric::new("ib-pair")
        .outside("fakeverbs fixtures vpi >mine.toml; fakeverbs check mine.toml")
        .assert_stdout("mine.toml: ok: 2 nodes, 2 devices, 4 ports\n");
}

#[test]
fn unknown_fixture_lists_the_valid_ones() {
    Fabric::new("ib-pair").outside("fakeverbs fixtures ib-pear").assert_failure().assert_printed("ib-pair, roce-pair");
}

#[test]
fn rendered_tree_is_found_through_sysfs_path() {
    Fabric::new("ib-pair")
        .outside(
            "fakeverbs render -f mixed-nic --node node2 -o tree
            cat tree/class/infiniband/fake0/node_desc
            FAKEVERBS_QUIET=none SYSFS_PATH=$PWD/tree fakeverbs doctor || true",
        )
        .assert_printed("node2 fake0\n")
        .assert_printed("usnic_1");
}

#[test]
fn render_leaves_a_directory_in_use_alone() {
    let lab = Fabric::new("ib-pair").file("tree/notes", "mine");
    lab.outside("fakeverbs render -o tree").assert_failure().assert_printed("tree is not empty");
    lab.outside("ls tree; cat tree/notes").assert_stdout("notes\nmine");
}

#[test]
fn manual_names_every_fixture_and_model_and_its_topologies_are_valid() {
    let read = |page| std::fs::read_to_string(support::source(page)).unwrap();
    let (reference, list) = (read("docs/topology.md"), read("docs/fixtures.md"));
    for builtin in fabric::topology_file::FIXTURES.iter().chain(fabric::topology_file::MODELS) {
        assert!(list.contains(&format!("| `{}` |", builtin.name)), "docs/fixtures.md lacks {}", builtin.name);
    }
    let examples: Vec<_> = reference.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        fabric::topology_file::parse(example, "docs/topology.md").unwrap();
    }
}
