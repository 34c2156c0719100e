//! Fat trees, beside Debian's ibsim. Both read the same output of `ibnetdiscover`, in a form of their own.

use std::time::Duration;

use crate::footprint::TOOLS;
use crate::support::Fabric;
use crate::support::trees::fat_tree;
use crate::table::{Table, Target, number, ratio};

const ROUND: &str = r#"
tools() {
    export OSM_CACHE_DIR=$(mktemp -d -p .) OSM_TMP_DIR=$PWD
    timed $1-opensm 1 env LD_PRELOAD=$2 opensm -o -f $OSM_CACHE_DIR/log
    grep -q 'SUBNET UP' $OSM_CACHE_DIR/log
    timed $1-discover 1 env LD_PRELOAD=$2 ibnetdiscover
    echo $1-memory $(awk '/^VmHWM/ { print $2 / 1024 }' /proc/$3/status)
}
export -f tools timed supervisor
[ -e net ] || fakeverbs run -f tree.toml -- ibnetdiscover >net
[ -e net.toml ] || { echo 'subnet_manager = "external"'; fakeverbs capture --ibnetdiscover net 2>/dev/null; } >net.toml
timed ours-start 1 fakeverbs run -f net.toml -- true
fakeverbs run -f net.toml -- bash -ec 'tools ours $LD_PRELOAD $(supervisor)'
start() {
    ibsim -s -n -N $(($(grep -c '^Ca\|^Switch' net) + 8)) -S $(($(grep -c ^Switch net) + 8))         -P $(($(grep -c '^\[' net) + $(grep -c '^Ca\|^Switch' net))) net 2>/dev/null &
    until grep -q sim:ctl /proc/net/unix; do sleep 0.005; done
}
timed theirs-start 1 start
tools theirs $(dpkg -L libumad2sim0 | grep -m1 'libumad2sim.so$') $!
"#;

pub fn measure(table: &Table) {
    for (hosts, tree) in [("648", fat_tree(36, 18, 18)), ("5,000", fat_tree(100, 50, 50))] {
        let name = |what: &str| format!("{hosts} hosts, ours / ibsim: {what}");
        if !table.wants(&name("")) {
            continue;
        }
        let fabric = Fabric::new("ib-pair").file("tree.toml", tree).deadline(Duration::from_secs(600));
        let figures: [f64; 8] = table.at_most(3).medians(|| {
            let outcome = fabric.outside(&format!("unset TMPDIR\n{TOOLS}{ROUND}"));
            std::array::from_fn(|index| {
                let (side, what) =
                    (["ours", "theirs"][index % 2], ["start", "opensm", "discover", "memory"][index / 2]);
                number(&outcome.assert_success().stdout, &format!("{side}-{what}"), 1)
            })
        });
        let rows = [
            ("start-up", "ms", 1.0),
            ("`opensm -o`", "ms", 1.2),
            ("`ibnetdiscover`", "ms", 1.2),
            ("memory", "MB", 2.0),
        ];
        for ((what, unit, bound), pair) in rows.into_iter().zip(figures.chunks(2)) {
            ratio(&name(what), unit, [pair[0], pair[1]], Target::AtMost(bound));
        }
    }
}
