//! How much memory Linux lets a process lock.

use std::fs;

use fabric::topology::Node;

const CAP_IPC_LOCK: u32 = 14;

/// On a node the limit is its topology's, since no unprivileged process can raise the real one.
pub fn of_this_process(node: Option<&Node>) -> Option<u64> {
    node.filter(|node| !node.follows_ulimit).map_or_else(|| of_process("self"), |node| node.memlock)
}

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
