//! Builds `libfakeverbs.so` for embedding, because `cargo install` can't install a cdylib.

use std::env;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for input in ["provider", "fabric", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    println!("cargo::rerun-if-env-changed=FAKEVERBS_PROVIDER_TARGET_DIR");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = env::var_os("FAKEVERBS_PROVIDER_TARGET_DIR").map_or_else(|| out.join("provider"), PathBuf::from);
    let profile = if env::var("PROFILE")? == "release" { "provider" } else { "provider-dev" };
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--package", "fakeverbs-provider", "--profile", profile, "--target-dir"])
        .arg(&target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("libfakeverbs.so did not build".into());
    }
    let library = out.join("libfakeverbs.so");
    std::fs::copy(target_dir.join(profile).join("libfakeverbs_provider.so"), &library)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&std::fs::read(&library)?);
    println!("cargo::rustc-env=FAKEVERBS_LIBRARY_FILE={}", library.display());
    println!("cargo::rustc-env=FAKEVERBS_LIBRARY_ID={:016x}", hasher.finish());
    Ok(())
}
