//! The environment variables that put a process on a node.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use fabric::control::{FABRIC_VARIABLE, ISOLATION_VARIABLE, NODE_VARIABLE, PASS_VARIABLE};

use super::{Isolation, pass};

/// The name of the ssh stand-in, a link to `fakeverbs` in the fabric's directory.
pub const SSH_NAME: &str = "ssh";

/// AddressSanitizer's runtime refuses to start behind a preloaded library.
const ASAN_OPTION: &str = "verify_asan_link_order=0";

/// Where Open MPI 4, Open MPI 5 and MPICH look for ssh.
const SSH_VARIABLES: [&str; 3] = ["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC"];

/// Settings for `mpirun` that the user's own override.
const LAUNCHER_DEFAULTS: [(&str, &str); 4] = [
    // Open MPI would bind the first rank of every node to core 0, and all nodes share that core.
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("HYDRA_LAUNCHER", "ssh"),
    // MPICH would copy mpiexec's FAKEVERBS_NODE to every rank. The stand-in hands on the rest of the environment.
    ("HYDRA_ENV", "none"),
];

/// The changes to this process's environment that put a command on a node.
#[derive(Clone, Debug)]
pub struct Environment {
    /// Each variable with its new value, or `None` to remove it.
    pub changes: Vec<(OsString, Option<OsString>)>,
}

impl Environment {
    pub(super) fn of_node(
        directory: &Path,
        node: &str,
        isolation: Isolation,
        library: &Path,
        ssh: Option<&Path>,
    ) -> Self {
        let mut environment = Self { changes: Vec::new() };
        environment.set(FABRIC_VARIABLE, directory);
        environment.set(NODE_VARIABLE, node);
        environment.set(ISOLATION_VARIABLE, isolation.name());
        if let Some(pass) = pass::of(directory) {
            environment.set(PASS_VARIABLE, pass);
        }
        environment.set("LD_PRELOAD", preload_list(&env::var_os("LD_PRELOAD").unwrap_or_default(), library));
        match env::var("ASAN_OPTIONS").unwrap_or_default() {
            options if options.contains("verify_asan_link_order") => {}
            options if options.is_empty() => environment.set("ASAN_OPTIONS", ASAN_OPTION),
            options => environment.set("ASAN_OPTIONS", format!("{ASAN_OPTION}:{options}")),
        }
        if let Some(ssh) = ssh {
            environment.direct_launchers_to(ssh);
        }
        environment
    }

    /// Makes the changes in a command's environment.
    pub fn apply(&self, command: &mut Command) {
        for (name, value) in &self.changes {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }

    fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.changes.push((name.into(), Some(value.as_ref().into())));
    }

    fn direct_launchers_to(&mut self, ssh: &Path) {
        for name in SSH_VARIABLES {
            self.set(name, ssh);
        }
        for (name, value) in LAUNCHER_DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()) {
            self.set(name, value);
        }
        // Inside a Slurm job, mpirun would launch on the real cluster.
        let slurm = env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"SLURM_"));
        self.changes.extend(slurm.map(|(name, _)| (name, None)));
    }
}

/// The user's entries, then `library` in place of any other build of it. Sanitizer runtimes must stay first.
pub fn preload_list(current: &OsStr, library: &Path) -> OsString {
    let is_ours = |entry: &[u8]| Path::new(OsStr::from_bytes(entry)).file_name() == library.file_name();
    let entries = current.as_bytes().split(|byte| b": ".contains(byte));
    let mut entries: Vec<_> = entries.filter(|entry| !entry.is_empty() && !is_ours(entry)).collect();
    entries.push(library.as_os_str().as_bytes());
    OsString::from_vec(entries.join(&b':'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_follows_the_users_entries_and_replaces_another_build() {
        let list = |current: &str| preload_list(current.as_ref(), "/new/libfakeverbs.so".as_ref());
        assert_eq!(list(""), "/new/libfakeverbs.so");
        assert_eq!(list("libasan.so.8 /old/libfakeverbs.so::/a/b.so"), "libasan.so.8:/a/b.so:/new/libfakeverbs.so");
    }
}
