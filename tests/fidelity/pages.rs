//! A key reaches the pages that were registered. The cases are in `clients/pinned_pages.c`.

use crate::support::{Fabric, ISOLATIONS};

fn with_cases(more: &[&str]) -> Fabric {
    Fabric::new("ib-pair").client_with(
        "pinned_pages",
        "cc",
        &[&["rig.c", "-libverbs", "-pthread", "-ldl"], more].concat(),
    )
}

#[test]
fn keys_keep_their_pages() {
    for isolation in ISOLATIONS {
        with_cases(&[]).isolation(isolation).script("pinned_pages").assert_success();
    }
}

#[test]
fn keys_keep_their_pages_under_address_sanitizer() {
    with_cases(&["-fsanitize=address"])
        .env("ASAN_OPTIONS", "detect_leaks=0")
        .script("pinned_pages '-*block*' '-*break*'")
        .assert_success();
}

#[test]
fn keys_keep_the_pages_that_jemalloc_purges() {
    let purging = || with_cases(&[]).env("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0");
    for order in ["libjemalloc.so.2:$LD_PRELOAD", "$LD_PRELOAD:libjemalloc.so.2"] {
        let script = format!(
            "export LD_PRELOAD={order}; pinned_pages --only purged_blocks_stay; pinned_pages '-*block*' '-*break*'"
        );
        purging().script(&script).assert_success().assert_not_printed("cannot be preloaded");
    }
}

#[test]
fn registration_caches_find_libcs_own_calls_on_a_node_and_in_quiet_mode() {
    let case = "pinned_pages --only a_lookup_finds_the_memory_calls_of_libc";
    with_cases(&[]).script(case).assert_success();
    with_cases(&[]).outside(&format!("fakeverbs quiet -- {case}")).assert_success();
}

#[test]
fn shared_files_are_mapped_safely_and_lists_keep_their_order() {
    for isolation in ISOLATIONS {
        let fabric = Fabric::new("ib-pair").client_with("shared_files", "cc", &["rig.c", "-libverbs", "-pthread"]);
        fabric.isolation(isolation).script("shared_files").assert_success();
    }
}
