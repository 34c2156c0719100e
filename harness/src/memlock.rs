//! How much memory Linux lets a process lock.

use std::fs;

const CAP_IPC_LOCK: u32 = 14;

/// The bytes for the process with this name in `/proc`. `None` is unlimited.
pub fn of_process(name: &str) -> Option<u64> {
    let read = |file: &str| fs::read_to_string(format!("/proc/{name}/{file}")).unwrap_or_default();
    let field = |file: &str, start: &str| {
        read(file).lines().find_map(|line| Some(line.strip_prefix(start)?.split_whitespace().next()?.to_owned()))
    };
    let capabilities = field("status", "CapEff:").and_then(|bits| u64::from_str_radix(&bits, 16).ok()).unwrap_or(0);
    // A capability that a user namespace has granted lifts no limit of the machine's.
    let is_in_first_namespace = || read("uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    if capabilities >> CAP_IPC_LOCK & 1 != 0 && is_in_first_namespace() {
        return None;
    }
    field("limits", "Max locked memory")?.parse().ok()
}
