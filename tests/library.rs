//! Where `fakeverbs lib` unpacks the embedded library, and which places it passes over.

mod support;

use support::{Fabric, Outcome, quote};

/// Runs a script in which HOME is the working directory and TMPDIR is `tmp` in it.
fn run(script: &str) -> Outcome {
    Fabric::new("ib-pair").outside(&format!(
        r#"unset FAKEVERBS_LIBRARY_DIR
        loads() {{ LD_PRELOAD=$1 grep -qF "$1" /proc/self/maps; }}
        place() {{ local library; library=$(fakeverbs lib) && loads "$library" && realpath --relative-to . "$library/../.." -m; }}
        export -f loads place
        {script}"#
    ))
}

fn assert_falls_back_to_tmpdir(preparation: &str) {
    run(&format!("{preparation}\nplace")).assert_success().assert_printed("tmp/libfakeverbs-");
}

#[test]
fn the_library_is_unpacked_once_in_a_private_directory() {
    run(r#"umask 0
        place
        library=$(fakeverbs lib)
        stat -c %a .cache/fakeverbs/lib "${library%/*}"
        first=$(stat -c '%i %y' "$library")
        test "$(stat -c '%i %y' "$(fakeverbs lib)")" = "$first""#)
    .assert_success()
    .assert_stdout(".cache/fakeverbs/lib\n700\n700\n");
}

#[test]
fn many_first_uses_at_once_all_get_a_whole_library() {
    run("seq 12 | xargs -P 12 -n 1 bash -c place >places; uniq -c places; find .cache -type f | wc -l")
        .assert_success()
        .assert_stdout("     12 .cache/fakeverbs/lib\n1\n");
}

#[test]
fn a_truncated_library_is_replaced() {
    run(r#"truncate -s 100 "$(fakeverbs lib)"; place"#).assert_success().assert_stdout(".cache/fakeverbs/lib\n");
}

#[test]
fn a_missing_or_read_only_home_is_passed_over() {
    assert_falls_back_to_tmpdir("HOME=$PWD/absent");
    assert_falls_back_to_tmpdir("mkdir -m 500 home; HOME=$PWD/home");
}

#[test]
fn a_home_that_ld_preload_cannot_name_is_passed_over() {
    for name in ["a b", "a:b", "$LIB"] {
        assert_falls_back_to_tmpdir(&format!("HOME=$PWD/{}; mkdir \"$HOME\"", quote(name)));
    }
}

#[test]
fn a_place_that_others_can_write_is_passed_over() {
    assert_falls_back_to_tmpdir("mkdir -m 777 .cache");
    assert_falls_back_to_tmpdir("mkdir -p .cache/fakeverbs; mkdir -m 1777 .cache/fakeverbs/lib");
    assert_falls_back_to_tmpdir("mkdir -p .cache/fakeverbs other; ln -s ../../other .cache/fakeverbs/lib");
}

#[test]
fn a_noexec_or_full_home_is_passed_over() {
    for option in ["noexec", "size=4k"] {
        let inner = format!("mount -t tmpfs -o mode=700,{option} none home; place; find home -type f");
        run(&format!("mkdir home; HOME=$PWD/home unshare -Urm bash -ec '{inner}'"))
            .assert_success()
            .assert_stdout("tmp/libfakeverbs-0\n");
    }
}

#[test]
fn a_chosen_directory_that_does_not_work_is_an_error_with_its_reason() {
    run("mkdir 'a b'; FAKEVERBS_LIBRARY_DIR='a b' fakeverbs lib")
        .assert_failure()
        .assert_printed("a b: LD_PRELOAD cannot hold a path with a space");
}

#[test]
fn only_builds_that_are_both_idle_and_outnumbered_are_removed() {
    let remaining = |ages: &str| {
        run(&format!(
            r#"mkdir -p .cache/fakeverbs/lib
            for age in {ages}; do
                mkdir .cache/fakeverbs/lib/old-$age
                touch -d "$age hours ago" .cache/fakeverbs/lib/old-$age
            done
            fakeverbs lib >/dev/null
            echo $(ls .cache/fakeverbs/lib | sed -n s/^old-//p | sort -n)"#
        ))
    };
    remaining("{30..39}").assert_stdout("30 31 32 33 34 35 36\n");
    remaining("{1..9} 30").assert_stdout("1 2 3 4 5 6 7 8 9\n");
}
