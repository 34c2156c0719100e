//! `mpirun` across nodes, with no set-up, over each RDMA stack.

mod support;

use std::time::Duration;

use support::{Fabric, Isolation, conda};

const OPENIB: &str =
    "mpirun.openmpi --host node1,node2 --mca pml ob1 --mca btl self,openib --mca btl_openib_allow_ib 1 ./app";
const UCX: &str = "mpirun.openmpi --host node1,node2 --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_v,self ./app";
const OFI: &str =
    "mpirun.openmpi --host node1,node2 --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm' ./app";
const MPICH: &str = "UCX_TLS=rc_v,self mpiexec.mpich -hosts node1,node2 -n 2 ./app";

/// Less than each node sends and receives in the 1 MiB round alone.
const BYTES: u64 = 2 << 20;

const FOUR_NODES: &str = "[[node]]\nname = 'node[1-4]'\n[[node.device]]\nname = 'fake0'\n";

fn with_open_mpi_4(fabric: Fabric) -> Fabric {
    fabric.client_with("mpi_collectives", "mpicc.openmpi", &["-O2"])
}

fn with_open_mpi_5(fabric: Fabric) -> Fabric {
    // Its mpicc wants conda's own compiler.
    let prefix = conda("newest").display().to_string();
    let options = [
        "-O2".into(),
        format!("-I{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
        "-lmpi".into(),
    ];
    fabric.conda("newest").client_with("mpi_collectives", "cc", &options.each_ref().map(String::as_str))
}

fn with_mpich(fabric: Fabric) -> Fabric {
    fabric.client_with("mpi_collectives", "mpicc.mpich", &["-O2"])
}

/// Runs `line`, and checks the collectives' results and that every node's device carried them.
#[track_caller]
fn check(fabric: Fabric, line: &str, ranks: usize, nodes: usize) {
    let outcome = fabric.deadline(Duration::from_secs(120)).script(&format!("ln -s bin/mpi_collectives app\n{line}"));
    outcome
        .assert_success()
        .assert_printed(&format!("up to 1048576 bytes are correct on {ranks} ranks on {nodes} hosts"));
    for node in 1..=nodes {
        outcome.assert_bytes_crossed(&format!("node{node}"), &format!("node{}", node % nodes + 1), BYTES);
    }
}

#[test]
fn open_mpi_4_runs_over_openib() {
    check(with_open_mpi_4(Fabric::new("ib-pair")), OPENIB, 2, 2);
}

#[test]
fn open_mpi_4_runs_over_ucx() {
    check(with_open_mpi_4(Fabric::new("roce-pair")), UCX, 2, 2);
}

#[test]
fn open_mpi_4_runs_over_libfabric() {
    check(with_open_mpi_4(Fabric::new("roce-pair")), OFI, 2, 2);
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn open_mpi_5_runs_over_ucx() {
    check(with_open_mpi_5(Fabric::new("ib-pair")), &UCX.replace(".openmpi", ""), 2, 2);
}

#[test]
fn mpich_runs_over_ucx() {
    check(with_mpich(Fabric::new("ib-pair")), MPICH, 2, 2);
}

#[test]
fn eight_ranks_run_on_four_nodes() {
    let line = UCX.replace("node1,node2", "node1:2,node2:2,node3:2,node4:2");
    check(with_open_mpi_4(Fabric::from_toml(FOUR_NODES)), &line, 8, 4);
}

#[test]
fn open_mpi_4_runs_without_namespaces() {
    check(with_open_mpi_4(Fabric::new("ib-pair").without_namespaces()), UCX, 2, 2);
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn open_mpi_5_runs_without_namespaces() {
    check(with_open_mpi_5(Fabric::new("roce-pair").without_namespaces()), &UCX.replace(".openmpi", ""), 2, 2);
}

#[test]
fn mpich_runs_without_namespaces() {
    check(with_mpich(Fabric::new("ib-pair").without_namespaces()), MPICH, 2, 2);
}

#[test]
fn each_rank_is_on_its_own_node_with_the_users_environment_even_inside_a_slurm_job() {
    for isolation in [Isolation::Mount, Isolation::Preload] {
        Fabric::new("ib-pair")
            .isolation(isolation)
            .env("SLURM_JOBID", "7")
            .env("SLURM_NODELIST", "localhost")
            .script(
                r#"export WORD=kept; show='echo $(hostname) $FAKEVERBS_NODE $WORD'
                mpirun.openmpi --host node1,node2 sh -c "$show" | sort
                # Hydra dies of SIGPIPE if it passes the end of its input to a rank that has ended.
                mkfifo endless
                mpiexec.mpich -hosts node1,node2 -n 2 sh -c "$show" <>endless | sort
                "$FAKEVERBS_FABRIC/ssh" -x 198.51.100.2 "$show""#,
            )
            .assert_success()
            .assert_stdout(&("node1 node1 kept\nnode2 node2 kept\n".repeat(2) + "node2 node2 kept\n"));
    }
}
