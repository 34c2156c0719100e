//! Generates bindings from the system's public RDMA headers, and compiles the library's variadic functions.

use std::path::PathBuf;

/// Stable Rust can't define a function that reads variadic arguments.
const VARIADIC: &str = "src/driver/warnings.c";

fn main() {
    println!("cargo::rerun-if-changed=src/driver");
    if std::path::Path::new(VARIADIC).exists() {
        cc::Build::new().file(VARIADIC).warnings_into_errors(true).compile("variadic");
    }
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindgen::builder()
        .header_contents("rdma.h", "#include <infiniband/verbs.h>")
        .allowlist_file(".*/(infiniband|rdma)/.*")
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .ignore_functions()
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .generate()
        .expect("the RDMA headers are missing: install libibverbs-dev")
        .write_to_file(out.join("sys.rs"))
        .expect("OUT_DIR is writable");
}
