//! `--pcap`, as tshark reads it.

use crate::support::{Fabric, Listening, Outcome};

const TSHARK: &str = "tshark -r out.pcap --disable-protocol rpcordma";

/// Captures one round of a 9,000-byte rping, and gives the summary of each packet.
fn rping(fabric: Fabric, options: &[&str]) -> (Fabric, Outcome) {
    let fabric = fabric.flags(&[&["--pcap", "out.pcap"], options].concat());
    let rping = "rping -V -C 1 -S 9000";
    let outcome = fabric.pair(&format!("{rping} -s"), Listening::RdmaCm(7174), &format!("{rping} -c -a 198.51.100.1"));
    outcome.assert_success().assert_bytes_crossed("node1", "node2", 9000);
    let lines = fabric.outside(&format!("{TSHARK} -T fields -e _ws.col.Info -e _ws.malformed"));
    lines.assert_success().assert_not_printed("alformed");
    (fabric, lines)
}

#[track_caller]
fn assert_in_order(lines: &Outcome, words: &[&str]) {
    words.iter().fold(&*lines.stdout, |rest, word| {
        rest.split_once(word).unwrap_or_else(|| panic!("no {word:?} in its place\n{lines}")).1
    });
}

const CONVERSATION: [&str; 14] = [
    "ConnectRequest",
    "ConnectReply",
    "ReadyToUse",
    "Send Only",
    "Acknowledge",
    "Read Request",
    "Read Response First",
    "Read Response Middle",
    "Read Response Last",
    "Write First",
    "Write Middle",
    "Write Last",
    "DisconnectRequest",
    "DisconnectReply",
];

#[test]
fn an_rping_is_dissected_on_infiniband_and_roce_with_and_without_chaos() {
    for (fixture, options) in [("ib-pair", &[][..]), ("roce-pair", &[]), ("roce-pair", &["--chaos"])] {
        let (fabric, lines) = rping(Fabric::new(fixture), options);
        assert_in_order(&lines, &CONVERSATION);
        let fields = "-T fields -e infiniband.cm.req.serviceid.dport -e infiniband.cm.req.ip_cm.sip4";
        let request = fabric.outside(&format!("{TSHARK} -Y infiniband.cm.req {fields}"));
        request.assert_stdout("0x1c06\t198.51.100.2\n");
    }
}

#[test]
fn an_rping_is_dissected_on_iwarp() {
    let (_, lines) = rping(Fabric::new("iwarp-pair"), &[]);
    let conversation = ["[SYN]", "MPA Request", "MPA Reply", "Send", "Read Request", "Read Response", "Write", "[FIN"];
    assert_in_order(&lines, &conversation);
}

#[test]
fn datagrams_and_roce_v1_and_ipv6_are_dissected_beside_infiniband() {
    let topology =
        "[[node]]\nname = 'node[1-2]'\n[[node.device]]\nname = 'ib'\n[[node.device]]\nname = 'eth'\nport.link = 'roce'";
    for (program, fields, first) in [
        ("ibv_ud_pingpong -d ib -g 0 -s 33", "infiniband.deth.q_key infiniband.bth.padcnt", "0x0000000011111111\t3\n"),
        ("ibv_uc_pingpong -d eth -g 0", "eth.type infiniband.bth.opcode", "0x8915\t32\n"),
        ("ibv_rc_pingpong -d eth -g 1", "ipv6.nxt udp.dstport infiniband.bth.opcode", "17\t4791\t0\n"),
    ] {
        let fabric = Fabric::from_toml(topology).flags(&["--pcap", "out.pcap"]);
        fabric
            .pair(&format!("{program} -n 2"), Listening::Tcp(18515), &format!("{program} -n 2 node1"))
            .assert_success();
        let script = format!("{TSHARK} -c 1 -T fields -e {}; {TSHARK} -Y _ws.malformed", fields.replace(' ', " -e "));
        fabric.outside(&script).assert_stdout(first);
    }
}

#[test]
fn a_lost_packet_shows_as_a_gap_a_nak_and_a_retransmission() {
    let fabric = Fabric::new("ib-pair").flags(&["--pcap", "out.pcap", "--fault=packet-loss node2 --nth 2"]);
    fabric.pair("ibv_rc_pingpong -c -n 1", Listening::Tcp(18515), "ibv_rc_pingpong -c -n 1 node1").assert_success();
    let fields = "-T fields -e infiniband.bth.psn -e infiniband.bth.opcode -e infiniband.aeth.syndrome";
    let relative = "awk 'NR == 1 { first = $1 } { $1 = ($1 - first + 2^24) % 2^24; print }'";
    let packets = fabric.outside(&format!("{TSHARK} -c 8 {fields} | {relative}"));
    packets.assert_stdout("0 0\n2 1\n3 2\n0 17 31\n1 17 96\n1 1\n2 1\n3 2\n");
}

#[test]
fn a_pipe_that_nobody_reads_ends_the_capture_and_not_the_fabric() {
    let script = r#"mkfifo out.pcap; exec 3<>out.pcap
        fakeverbs run --pcap out.pcap -- bash -ec "$(declare -f)"'
            ibv_rc_pingpong -s 1000000 -m 4096 -n 40 & wait_for_server $! listens_on_tcp node1 18515
            fakeverbs exec node2 -- ibv_rc_pingpong -s 1000000 -m 4096 -n 40 node1; wait $!'"#;
    let outcome = Fabric::new("ib-pair").outside(script);
    outcome.assert_success().assert_printed("40 iters").assert_printed("out.pcap ends here");
}
