//! Transfers that touch memory which is not the program's are named. The cases are in `clients/memory_misuse.c`.

use crate::support::Fabric;

const FREED: &str = "that memory was freed since it was registered";

/// Each role, with what its finding says.
const MISTAKES: [(&str, &str, &str); 13] = [
    ("freed_source", "RDMA_WRITE wr_id 0x1 of node1/fake0 qp 0x12 reads 100 bytes", FREED),
    ("freed_page_source", "reads 4000 bytes", FREED),
    ("freed_small_source", "reads 8 bytes", FREED),
    ("freed_sink", "writes 100 bytes", FREED),
    ("freed_receive", "writes 8 bytes", FREED),
    ("freed_target", "writes 8 bytes", FREED),
    ("freed_large_target", "reads 100 bytes", FREED),
    ("reallocated_target", "reads 100 bytes", FREED),
    ("unmapped_target", "writes 100 bytes", "was unmapped since"),
    ("replaced_target", "writes 100 bytes", "was unmapped by a new mapping"),
    ("discarded_source", "reads 100 bytes", "was discarded by madvise"),
    ("overrun_target", "writes 102 bytes", "past the end of its heap block, which has room for 101"),
    ("overrun_source", "reads 4096 bytes", "past the end of its heap block, which has room for 4088"),
];

fn plain(flags: &[&str]) -> Fabric {
    Fabric::new("ib-pair").flags(flags).client_with("memory_misuse", "cc", &["rig.c", "-libverbs", "-pthread"])
}

fn sanitized(flags: &[&str]) -> Fabric {
    Fabric::new("ib-pair").flags(flags).env("ASAN_OPTIONS", "detect_leaks=0").client_with(
        "memory_misuse",
        "cc",
        &["rig.c", "-libverbs", "-pthread", "-fsanitize=address"],
    )
}

fn each_mistake(argument: &str) -> String {
    MISTAKES.map(|(role, ..)| format!("memory_misuse --only {role} {argument}\n")).concat()
}

/// Runs the roles one after another, and gives the one finding of each.
fn findings(fabric: &Fabric, roles: &[&str]) -> Vec<String> {
    let outcome = fabric.script(&String::from_iter(roles.iter().map(|role| format!("memory_misuse --only {role}\n"))));
    let lines =
        outcome.assert_code(1).stderr.lines().filter(|line| line.starts_with("fakeverbs: misuse: node1/fake0 mr "));
    let lines: Vec<String> = lines.map(String::from).collect();
    assert_eq!(lines.len(), roles.len(), "{outcome}");
    lines
}

#[test]
fn strict_names_each_mistake_and_where_the_memory_went() {
    for (line, (role, transfer, flaw)) in
        findings(&plain(&["--strict"]), &MISTAKES.map(|(role, ..)| role)).iter().zip(MISTAKES)
    {
        assert!(line.contains(transfer) && line.contains(flaw), "{role}: {line}");
        let place = line.split_once("; given up in ").map(|(_, place)| place);
        assert!(
            role.starts_with("overrun")
                || place.is_some_and(|place| place.contains("memory_misuse.c:") && !place.starts_with("in ")),
            "{line}"
        );
    }
}

#[test]
fn the_mistakes_pass_by_luck_without_strict() {
    plain(&[]).script(&each_mistake("")).assert_success().assert_not_printed("fakeverbs:");
}

#[test]
fn mended_programs_and_registration_caches_are_not_accused() {
    let script = each_mistake("mended") + "memory_misuse --only lawful_caching";
    plain(&["--strict"]).script(&script).assert_success().assert_not_printed("misuse");
}

#[test]
fn memory_that_address_sanitizer_has_poisoned_is_named_without_strict() {
    let mistakes = [
        ("freed_small_source", "it was freed"),
        ("freed_receive", "it was freed"),
        ("freed_sink", "it was freed"),
        ("overrun_target", "from byte 101 on: it lies past the end of its heap block"),
        ("overrun_stack", "from byte 100 on: it lies outside its variable on the stack"),
        ("poisoned_by_hand", "from byte 64 on: the program did so"),
    ];
    for (line, (role, flaw)) in findings(&sanitized(&[]), &mistakes.map(|(role, _)| role)).iter().zip(mistakes) {
        assert!(line.contains("AddressSanitizer has poisoned") && line.contains(flaw), "{role}: {line}");
    }
    let mended = mistakes.map(|(role, _)| format!("memory_misuse --only {role} mended\n")).concat();
    sanitized(&[]).script(&(mended + "memory_misuse --only early_read")).assert_success().assert_not_printed("misuse");
}

#[test]
fn with_strict_address_sanitizer_catches_a_touch_of_a_buffer_that_a_request_owns() {
    let fabric = sanitized(&["--strict"]);
    for role in ["early_read", "early_receive"] {
        let outcome = fabric.script(&format!("memory_misuse --only {role}"));
        outcome
            .assert_failure()
            .assert_printed("AddressSanitizer: use-after-poison")
            .assert_printed(&format!(" in {role} "));
        outcome.assert_printed("fakeverbs: misuse: ").assert_printed("before its completion was polled");
    }
    let lawful = ["early_read mended", "early_receive mended", "lawful_touching"];
    let script = lawful.map(|role| format!("memory_misuse --only {role}\n")).concat();
    fabric.script(&script).assert_success().assert_not_printed("misuse");
}
