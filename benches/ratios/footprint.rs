//! What fakeverbs costs to start, to preload, to leave idle and to scale.

use std::time::Duration;

use crate::support::{Fabric, require};
use crate::table::{Table, Target, figure, number, ratio};

/// Shell functions: `timed NAME COUNT COMMAND...` prints the mean milliseconds; the others ask about the supervisor.
pub const TOOLS: &str = r#"
timed() {
    local name=$1 count=$2 start=${EPOCHREALTIME/./}
    shift 2
    for ((run = 0; run < count; run++)); do "$@" >/dev/null; done
    awk "BEGIN { print \"$name\", (${EPOCHREALTIME/./} - $start) / $count / 1000 }"
}
supervisor() { fakeverbs status --json | grep -o '"supervisor_pid": *[0-9]*' | grep -o '[0-9]*$'; }
resident_kb() { awk '/^VmRSS/ { print $2 }' "/proc/$1/status"; }
cpu_ns() { cat "/proc/$1/task/"*/schedstat | awk '{ sum += $1 } END { printf "%.0f\n", sum }'; }
"#;

fn nodes(count: usize) -> String {
    format!("[[node]]\nname = 'node[1-{count}]'\n[[node.device]]\nname = 'fake0'\n")
}

fn outside<const N: usize>(fabric: &Fabric, script: &str, names: [&str; N]) -> [f64; N] {
    // A fabric's files are in memory unless TMPDIR says otherwise.
    let outcome = fabric.outside(&format!("unset TMPDIR\n{TOOLS}\n{script}"));
    names.map(|name| number(&outcome.assert_success().stdout, name, 1))
}

fn start_up(table: &Table) {
    require("umockdev-run", "umockdev");
    let fabric = Fabric::new("ib-pair");
    table.compare("`fakeverbs run -- true` / `umockdev-run -- true`", "ms", Target::AtMost(2.0), || {
        let script = "timed ours 10 fakeverbs run -- true; timed theirs 10 umockdev-run -- true";
        outside(&fabric, script, ["ours", "theirs"])
    });
}

fn bystander(table: &Table) {
    let mut fabric =
        Fabric::new("ib-pair").file("Makefile", "app: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^\n");
    for unit in 0..12 {
        let name = if unit == 0 { "main".into() } else { format!("unit{unit}") };
        let text =
            format!("#include <stdio.h>\n#include <stdlib.h>\nint {name}(void) {{ return puts(getenv(\"HOME\")); }}\n");
        fabric = fabric.file(&format!("{name}.c"), text);
    }
    for (setting, launcher) in
        [("quiet mode", "fakeverbs quiet --"), ("preload isolation", "fakeverbs run --isolation preload --")]
    {
        table.compare(&format!("`make` of 12 C files: in {setting} / alone"), "ms", Target::AtMost(1.1), || {
            let script = format!("export -f timed; {launcher} bash -ec 'timed ours 3 make -B'; timed theirs 3 make -B");
            outside(&fabric, &script, ["ours", "theirs"])
        });
    }
}

fn idle(table: &Table) {
    if !table.wants("An idle fabric") {
        return;
    }
    let script = format!(
        "{TOOLS}
        ibv_rc_pingpong >/dev/null &
        wait_until listens_on_tcp node1 18515
        pid=$(supervisor)
        sleep 0.2
        before=$(cpu_ns $pid)
        sleep 3
        echo cpu $(($(cpu_ns $pid) - before))
        echo memory $(resident_kb $pid)
        kill %1"
    );
    let outcome = Fabric::new("ib-pair").script(&script);
    let [cpu, memory] = ["cpu", "memory"].map(|name| number(&outcome.assert_success().stdout, name, 1));
    figure("An idle fabric with an open QP: the supervisor's CPU time in 3 s", "ms", cpu / 1e6, Target::AtMost(0.0));
    figure("An idle fabric: the supervisor's resident memory", "MB", memory / 1024.0, Target::AtMost(20.0));
}

fn many_nodes(table: &Table) {
    if !table.wants("1,000 / 100 nodes") {
        return;
    }
    let fabric = Fabric::new("ib-pair").file("1000.toml", nodes(1000)).file("100.toml", nodes(100));
    let script = "export -f supervisor resident_kb
        for count in 1000 100; do
            timed time$count 3 fakeverbs run -f $count.toml -- fakeverbs exec node$count -- ibv_devinfo
            echo memory$count $(fakeverbs run -f $count.toml -- bash -c 'resident_kb $(supervisor)')
        done";
    let [a, b, c, d] = table.medians(|| outside(&fabric, script, ["time1000", "time100", "memory1000", "memory100"]));
    ratio("1,000 / 100 nodes: start, use two nodes, stop", "ms", [a, b], Target::AtMost(12.0));
    ratio("1,000 / 100 nodes: the supervisor's memory", "MB", [c / 1024.0, d / 1024.0], Target::AtMost(12.0));
}

fn many_qps(table: &Table) {
    if !table.wants("10,000 / 1,000 connected QPs") {
        return;
    }
    let fabric = Fabric::new("ib-pair").client_with("many_qps", "cc", &["-O2", "-libverbs"]);
    let run = |count: u32| {
        let outcome = fabric.script(&format!("{TOOLS}\nulimit -n 1024\nmany_qps {count} $(supervisor)"));
        ["milliseconds", "kilobytes"].map(|name| number(&outcome.assert_success().stdout, name, 1))
    };
    let [a, c, b, d] = table.medians(|| {
        let ([a, c], [b, d]) = (run(10_000), run(1000));
        [a, c, b, d]
    });
    ratio("10,000 / 1,000 connected QPs: create, connect, use and destroy", "ms", [a, b], Target::AtMost(12.0));
    ratio("10,000 / 1,000 connected QPs: memory", "MB", [c / 1024.0, d / 1024.0], Target::AtMost(12.0));
    figure("Memory for each idle QP, with 1,024 descriptors allowed", "KB", c / 10_000.0, Target::AtMost(32.0));
}

const OVER_UCX: &str = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_v,self";
const OVER_TCP: &str = "--mca pml ob1 --mca btl tcp,self --mca mpi_yield_when_idle 1";

/// The seconds that the collectives take on two cores, and the most megabytes that the whole machine loses to them.
fn collectives(count: usize, transport: &str, largest: u64) -> [f64; 2] {
    let hosts: Vec<String> = (1..=count).map(|node| format!("node{node}")).collect();
    let fabric = Fabric::from_toml(&nodes(count)).client_with("mpi_collectives", "mpicc.openmpi", &["-O2"]);
    let outcome = fabric.deadline(Duration::from_secs(900)).script(&format!(
        "{TOOLS}
        while grep MemAvailable /proc/meminfo; do sleep 0.5; done >available &
        timed time 1 taskset -c 0,1 mpirun.openmpi --host {} {transport} mpi_collectives {largest}
        kill %1
        awk 'NR == 1 {{ first = $2 }} first - $2 > most {{ most = first - $2 }} END {{ print \"memory\", most }}' available",
        hosts.join(",")
    ));
    outcome.assert_success();
    if transport == OVER_UCX {
        outcome.assert_bytes_crossed("node32", "node17", (count as u64 - 1) * largest);
    }
    [number(&outcome.stdout, "time", 1) / 1000.0, number(&outcome.stdout, "memory", 1) / 1024.0]
}

fn all_to_all(table: &Table) {
    let name = "Open MPI collectives with all-to-all, up to 4 KiB, on 32 nodes over UCX";
    if table.wants(name) {
        figure(name, "s", collectives(32, OVER_UCX, 4096)[0], Target::AtMost(20.0));
    }
    let name = "The same on 128 nodes, over UCX / over TCP";
    if table.wants(name) {
        let [ours, tcp] = [OVER_UCX, OVER_TCP].map(|transport| collectives(128, transport, 4096));
        ratio(&format!("{name}: time"), "s", [ours[0], tcp[0]], Target::None);
        ratio(&format!("{name}: memory"), "MB", [ours[1], tcp[1]], Target::None);
    }
}

pub fn measure(table: &Table) {
    for measure in [start_up, bystander, idle, many_nodes, many_qps, all_to_all] {
        measure(table);
    }
}
