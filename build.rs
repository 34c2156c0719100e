//! Builds `libfakeverbs.so` for embedding, because `cargo install` can't install a cdylib.

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// What a failed build prints when a system package is missing, and what to tell the user then.
const MISSING_PACKAGES: [(&str, &str); 3] = [
    ("Unable to find libclang", "libclang is missing: install libclang-dev (Debian, Ubuntu) or clang-devel (Fedora)"),
    (
        "'infiniband/verbs.h' file not found",
        "the RDMA headers are missing: install libibverbs-dev (Debian, Ubuntu) or rdma-core-devel (Fedora)",
    ),
    ("failed to find tool", "a C compiler is missing: install gcc"),
];

fn main() {
    println!("cargo::rustc-check-cfg=cfg(without_conda)");
    if setting("FAKEVERBS_TEST_WITHOUT_CONDA").is_some() {
        println!("cargo::rustc-cfg=without_conda");
    }
    if let Err(error) = embed() {
        println!("cargo::error={error}");
        std::process::exit(1);
    }
}

/// An environment variable that the build depends on, unless it is unset or empty.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn embed() -> Result<()> {
    for input in ["provider", "fabric", "Cargo.toml", "Cargo.lock"].into_iter().filter(|it| Path::new(it).exists()) {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // Clippy runs no code, and cargo gives it an OUT_DIR of its own.
    let is_linting = env::var("RUSTC_WORKSPACE_WRAPPER").is_ok_and(|wrapper| wrapper.ends_with("clippy-driver"));
    let bytes = match setting("FAKEVERBS_PROVIDER_FILE") {
        _ if is_linting => Vec::new(),
        Some(file) => {
            println!("cargo::rerun-if-changed={file}");
            std::fs::read(&file).map_err(|error| format!("FAKEVERBS_PROVIDER_FILE: {file}: {error}"))?
        }
        None => std::fs::read(build_library(&out)?)?,
    };
    let library = out.join("libfakeverbs.so");
    std::fs::write(&library, &bytes)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes);
    println!("cargo::rustc-env=FAKEVERBS_LIBRARY_FILE={}", library.display());
    println!("cargo::rustc-env=FAKEVERBS_LIBRARY_ID={:016x}", hasher.finish());
    Ok(())
}

/// `cargo vendor` puts each crate in a directory of its own. This lays the library's two out as the repository has
/// them, and takes their dependencies from the same place.
fn use_vendored_sources(cargo: &mut Command, out: &Path) -> Result<()> {
    let (vendor, layout) = (std::fs::canonicalize("..")?, out.join("sources"));
    let find = |name: &str| {
        let names = [format!("fakeverbs-{name}-{}", env!("CARGO_PKG_VERSION")), format!("fakeverbs-{name}")];
        let found = names.into_iter().map(|name| vendor.join(name)).find(|path| path.exists());
        found.ok_or_else(|| format!("{name} is missing: fakeverbs builds from its repository, or from `cargo vendor`"))
    };
    let (provider, copy) = (find("provider")?, layout.join("provider"));
    let _ = std::fs::remove_dir_all(&layout);
    std::fs::create_dir_all(&copy)?;
    symlink(find("fabric")?, layout.join("fabric"))?;
    ["src", "build.rs"].into_iter().try_for_each(|name| symlink(provider.join(name), copy.join(name)))?;
    let own = std::fs::read_to_string("Cargo.toml")?;
    let profiles = own.find("\n[profile.").map_or("", |start| &own[start..]);
    let manifest = std::fs::read_to_string(provider.join("Cargo.toml"))?;
    std::fs::write(copy.join("Cargo.toml"), format!("{manifest}\n[workspace]\n{profiles}"))?;
    cargo.current_dir(copy).args(["--offline", "--config", "source.crates-io.replace-with='fakeverbs-siblings'"]);
    // Cargo takes no two sources with one directory, and the user's own names this one.
    symlink(vendor, layout.join("siblings"))?;
    cargo.args(["--config", "source.fakeverbs-siblings.directory='../siblings'"]);
    Ok(())
}

/// Runs a second cargo, in a target directory of its own because the first holds the lock on the usual one.
fn build_library(out: &Path) -> Result<PathBuf> {
    let target = env::var("TARGET")?;
    if !target.contains("-linux-gnu") {
        return Err(format!("fakeverbs needs Linux with glibc, and the target is {target}").into());
    }
    let mut directory = setting("FAKEVERBS_PROVIDER_TARGET_DIR").map_or_else(|| out.join("provider"), PathBuf::from);
    let profile = if env::var("PROFILE")? == "release" { "provider" } else { "provider-dev" };
    // The library is loaded into programs that have no sanitizer or coverage runtime, so RUSTFLAGS stay out of it.
    let flags = setting("FAKEVERBS_PROVIDER_RUSTFLAGS").unwrap_or_default();

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.arg("build");
    if Path::new("provider").exists() {
        cargo.arg("--locked");
    } else {
        use_vendored_sources(&mut cargo, out)?;
    }
    cargo
        .args(["--package", "fakeverbs-provider", "--profile", profile])
        // The library turns a panic into an errno, whatever the user's own profiles say.
        .args(["--config", &format!("profile.{profile}.panic='unwind'")])
        .arg("--target-dir")
        .arg(&directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.split_whitespace().collect::<Vec<_>>().join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    // Cargo puts the target in OUT_DIR exactly when one was asked for, even if it is the host's.
    if out.iter().any(|part| *part == *target) {
        cargo.args(["--target", &target]);
        if let Some(linker) = env::var_os("RUSTC_LINKER") {
            cargo.env(format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_")), linker);
        }
        directory.push(&target);
    }

    let output = cargo.output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    eprint!("{log}");
    if !output.status.success() {
        let cause = MISSING_PACKAGES.iter().find(|(symptom, _)| log.contains(symptom));
        return Err(cause.map_or("libfakeverbs.so did not build", |(_, advice)| advice).into());
    }
    Ok(directory.join(profile).join("libfakeverbs_provider.so"))
}
