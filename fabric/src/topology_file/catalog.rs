//! The fixtures and hardware models of `sysfs-fixtures/`, built into the program.

use super::{Error, document, spelling};

/// A built-in TOML file.
#[derive(Debug)]
pub struct Builtin {
    pub name: &'static str,
    pub text: &'static str,
}

impl Builtin {
    /// The comment on the file's first line.
    pub fn summary(&self) -> &'static str {
        self.text.lines().next().unwrap_or_default().trim_start_matches("# ")
    }
}

// The files are reached through a link in this crate, which has `cargo vendor` copy them with it.
macro_rules! builtins {
    ($folder:literal: $($name:literal),+) => {
        &[$(Builtin {
            name: $name,
            text: include_str!(concat!("../../sysfs-fixtures/", $folder, $name, ".toml")),
        }),+]
    };
}

/// The fixture that is used when none is named.
pub const DEFAULT_FIXTURE: &str = "ib-pair";

/// The built-in topologies.
pub const FIXTURES: &[Builtin] = builtins!("":
    "ib-pair", "roce-pair", "iwarp-pair", "efa-pair", "fat-tree", "back-to-back", "bond", "container-subset", "gid-holes",
    "gpu-rails", "grh-required", "iwarp-alias", "low-memlock", "missing-provider", "mixed-nic", "netdev-name",
    "ports-not-up", "routed-roce", "soft-roce", "sriov", "vlan", "vpi", "zero-guid"
);

/// The hardware models. The first is the default, and the others state how they differ from it.
pub const MODELS: &[Builtin] = builtins!("models/":
    "generic", "connectx-3", "connectx-5", "connectx-6", "connectx-6-dx", "connectx-7", "broadcom", "chelsio", "e810",
    "efa", "omni-path", "qib", "usnic"
);

/// The built-in topology with this name.
///
/// # Errors
/// If there is none. The error lists the valid names.
pub fn fixture(name: &str) -> Result<&'static Builtin, Error> {
    find("fixture", FIXTURES, name)
}

/// The hardware model with this name.
///
/// # Errors
/// If there is none. The error lists the valid names.
pub fn model(name: &str) -> Result<&'static Builtin, Error> {
    find("model", MODELS, name)
}

fn find(what: &str, all: &'static [Builtin], name: &str) -> Result<&'static Builtin, Error> {
    all.iter().find(|builtin| spelling::same_word(builtin.name, name)).ok_or_else(|| {
        Error::Unknown(document::unknown(what, name, &all.iter().map(|builtin| builtin.name).collect::<Vec<_>>()))
    })
}
