//! `up` and `down`: one fabric for a job of many steps.

mod support;

use support::Fabric;

#[test]
fn the_steps_between_up_and_down_share_a_fabric_without_namespaces() {
    Fabric::new("ib-pair")
        .without_namespaces()
        .outside(
            r#"eval "$(fakeverbs up -f roce-pair)"
            hostname
            fakeverbs exec node2 -- ibv_rc_pingpong -g 3 -n 10 >/dev/null &
            wait_for_server $! listens_on_tcp node2 18515
            ibv_rc_pingpong -g 3 -n 10 node2 >/dev/null; wait $!
            fakeverbs status | awk '/^isolation/ || /^node/ { print $1, $2, $8 }'
            daemon=$(fakeverbs status --json | sed -n 's/.*"supervisor_pid": \([0-9]*\).*/\1/p')
            fakeverbs down
            ls -A tmp
            wait_until fails grep -qs '^State:.[^Z]' /proc/$daemon/status 2>/dev/null
            fails fakeverbs status"#,
        )
        .assert_success()
        .assert_stdout("node1\nisolation: preload \nnode1 fake0 40960\nnode2 fake0 40960\n");
}

#[test]
fn up_prints_any_value_so_that_a_shell_or_an_env_file_reads_it_back() {
    Fabric::new("ib-pair")
        .outside(
            r#"export TMPDIR="$PWD/it's \$here"; mkdir "$TMPDIR"
            (export SLURM_JOBID=1; eval "$(fakeverbs up)"; test -z "$SLURM_JOBID"; fakeverbs down)
            fakeverbs up --node node2 --format env >variables
            while IFS= read -r line; do export "$line"; done <variables
            hostname; fakeverbs down; ls -A "$TMPDIR""#,
        )
        .assert_success()
        .assert_stdout("node2\n");
}

#[test]
fn a_second_fabric_starts_after_down() {
    Fabric::new("ib-pair")
        .outside(
            r#"for fixture in ib-pair roce-pair; do
                eval "$(fakeverbs up -f $fixture)"
                cat /sys/class/infiniband/fake0/ports/1/link_layer; fakeverbs down
            done
            test "$LD_PRELOAD" = "$(fakeverbs lib)""#,
        )
        .assert_success()
        .assert_stdout("InfiniBand\nEthernet\n");
}

#[test]
fn down_clears_a_fabric_whose_supervisor_was_killed() {
    Fabric::new("ib-pair")
        .outside(
            r#"eval "$(fakeverbs up)"
            kill -KILL "$(fakeverbs status --json | sed -n 's/.*"supervisor_pid": \([0-9]*\).*/\1/p')"
            wait_until flock -n "$FAKEVERBS_FABRIC" true
            fails fakeverbs down; ls -A tmp"#,
        )
        .assert_success()
        .assert_stdout("")
        .assert_printed("had died");
}

#[test]
fn up_that_cannot_start_prints_no_variable() {
    let outcome = Fabric::new("ib-pair").outside("TMPDIR=/no/such fakeverbs up");
    outcome.assert_code(2).assert_stdout("").assert_printed("/no/such");
}

#[test]
fn up_that_cannot_print_its_variables_leaves_no_fabric() {
    let outcome = Fabric::new("ib-pair").outside("fakeverbs up >/dev/full || echo $?; ls -A tmp");
    outcome.assert_stdout("2\n").assert_printed("No space left on device");
}

#[test]
fn a_line_break_is_quoted_for_a_shell_and_refused_for_an_env_file() {
    let script = r#"export TMPDIR=$PWD/a$'\n'EXTRA=1; mkdir "$TMPDIR"
        fakeverbs up --format env || echo $?
        eval "$(fakeverbs up)"; hostname; fakeverbs down; echo "${EXTRA-none}"; ls -A "$TMPDIR""#;
    Fabric::new("ib-pair").outside(script).assert_stdout("2\nnode1\nnone\n").assert_printed("can't hold a line break");
}

#[test]
fn mpirun_reaches_its_nodes_whatever_the_fabrics_path_holds() {
    let script = r#"export TMPDIR="$PWD/a b:c"; mkdir "$TMPDIR"
        fakeverbs run -- env -u TMPDIR mpirun.openmpi --host node2 hostname"#;
    Fabric::new("ib-pair").outside(script).assert_success().assert_stdout("node2\n");
}
