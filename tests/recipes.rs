//! Runs the blocks of `docs/recipes.md` as they stand, and the variations that the page mentions.

mod support;

use support::{Fabric, Listening};

/// One block: the fixtures that its first line names, and its text.
struct Recipe {
    fixtures: Vec<String>,
    script: String,
}

/// The page's sections, each with its heading and its shell blocks.
fn sections() -> Vec<(String, Vec<Recipe>)> {
    let page = std::fs::read_to_string(support::source("docs/recipes.md")).unwrap();
    let recipe = |rest: &str| {
        let script = rest.split("```").next().unwrap().to_owned();
        let fixtures = script.lines().next().and_then(|line| line.strip_prefix("# ")).expect("a block names fixtures");
        Recipe { fixtures: fixtures.split(' ').map(Into::into).collect(), script }
    };
    let section =
        |text: &str| (text.lines().next().unwrap().into(), text.split("```sh\n").skip(1).map(recipe).collect());
    page.split("\n## ").map(section).collect()
}

/// Runs each block of a section on each of its fixtures. Data must have crossed the devices.
fn run(heading: &str, prepare: impl Fn(Fabric) -> Fabric) {
    let (_, recipes) = sections().into_iter().find(|(found, _)| found == heading).expect("the page has the section");
    assert!(!recipes.is_empty());
    for Recipe { fixtures, script } in recipes {
        for fixture in fixtures {
            let outcome = prepare(Fabric::new(&fixture)).script(&format!(": on {fixture}\n{script}"));
            outcome.assert_success().assert_bytes_crossed("node2", "node1", 512);
        }
    }
}

macro_rules! section_tests {
    ($($test:ident: $heading:literal, $prepare:expr;)+) => {
        $(#[test]
        fn $test() {
            run($heading, $prepare);
        })+

        #[test]
        fn every_section_with_a_block_has_a_test() {
            let with_blocks = sections().into_iter().filter(|(_, recipes)| !recipes.is_empty());
            assert_eq!(with_blocks.map(|(heading, _)| heading).collect::<Vec<_>>(), [$($heading),+]);
        }
    };
}

section_tests! {
    the_verbs_recipe_uses_rdma: "Verbs", |fabric| fabric;
    the_librdmacm_recipe_uses_rdma: "librdmacm", |fabric| fabric;
    the_perftest_recipe_uses_rdma: "perftest", |fabric| fabric;
    the_ucx_recipes_use_rdma: "UCX", |fabric| fabric;
    the_libfabric_recipes_use_rdma: "libfabric", |fabric| fabric;
    the_open_mpi_recipes_use_rdma: "Open MPI", |fabric| with_app(fabric, "mpicc.openmpi");
    the_mpich_recipe_uses_rdma: "MPICH", |fabric| with_app(fabric, "mpicc.mpich");
}

/// Makes `./app` a program that checks the results of collectives.
fn with_app(fabric: Fabric, compiler: &str) -> Fabric {
    let fabric = fabric.client_with("mpi_collectives", compiler, &["-O2"]);
    std::os::unix::fs::symlink("bin/mpi_collectives", fabric.directory().join("app")).unwrap();
    fabric
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn the_ucx_recipes_use_rdma_with_the_newest_ucx() {
    run("UCX", |fabric| fabric.conda("newest"));
}

/// UCX's two verbs transports by themselves, and `ud_verbs` under its protocols.
fn ucx_transports_move_data(prepare: impl Fn(Fabric) -> Fabric) {
    for fabric in ["ib-pair", "roce-pair"].map(Fabric::new).map(prepare) {
        for (environment, test) in [
            ("", "-d fake0:1 -x rc_verbs -t put_lat -s 32"),
            ("", "-d fake0:1 -x ud_verbs -t am_lat -s 32"),
            ("UCX_TLS=ud_v UCX_NET_DEVICES=fake0:1", "-t tag_bw -s 65536"),
        ] {
            let server = format!("{environment} ucx_perftest {test} -n 20 -w 2");
            let outcome = fabric.pair(&server, Listening::Tcp(13337), &format!("{server} node1"));
            outcome.assert_success().assert_bytes_crossed("node2", "node1", 20 * 32);
        }
    }
}

#[test]
fn ucx_moves_data_over_rc_verbs_and_ud_verbs() {
    ucx_transports_move_data(|fabric| fabric);
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn the_newest_ucx_moves_data_over_rc_verbs_and_ud_verbs() {
    ucx_transports_move_data(|fabric| fabric.conda("newest"));
}
