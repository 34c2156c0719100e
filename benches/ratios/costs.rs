//! What single calls cost as objects add up. The loops are in `tests/clients/costs.c`.

use crate::support::{Fabric, Outcome};
use crate::table::{Table, Target, number};

fn cost(outcome: Outcome) -> f64 {
    number(&outcome.assert_success().stdout, "cost", 1)
}

pub fn measure(table: &Table) {
    let fabric = Fabric::new("ib-pair").client_with("costs", "cc", &["-O2", "rig.c", "-libverbs", "-lrdmacm"]);
    for kind in ["PD", "MR", "MW", "CQ", "SRQ", "AH", "QP", "id"] {
        table.compare(
            &format!("Making and destroying one {kind}: among 5,000 / 500"),
            "µs",
            Target::AtMost(1.5),
            || [5000, 500].map(|count| cost(fabric.script(&format!("costs --only one_among {kind} {count}")))),
        );
    }
    table.compare("`malloc` and `free`: with 100 regions in the heap / alone", "ns", Target::AtMost(1.1), || {
        let command = "taskset -c 0 costs --only malloc_and_free";
        [fabric.script(&format!("{command} 100")), fabric.outside(&format!("{command} 0"))]
            .map(|run| 1000.0 * cost(run))
    });
}
