//! The programs that tests run: Debian's, conda-forge's, and the C clients in `tests/clients`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Debian packages, each with the programs that tests take from it.
const PACKAGES: [(&str, &str); 20] = [
    ("ibverbs-utils", "ibv_devices ibv_devinfo ibv_asyncwatch ibv_rc_pingpong ibv_uc_pingpong ibv_ud_pingpong"),
    ("ibverbs-utils", "ibv_srq_pingpong ibv_xsrq_pingpong"),
    ("rdmacm-utils", "rping ucmatose udaddy mckey rstream rdma_server rdma_client"),
    ("infiniband-diags", "ibstat ibstatus ibnetdiscover iblinkinfo perfquery saquery sminfo ibping"),
    ("opensm", "opensm"),
    ("ibsim-utils", "ibsim"),
    ("perftest", "ib_send_lat ib_send_bw ib_write_lat ib_write_bw ib_read_lat ib_read_bw ib_atomic_lat ib_atomic_bw"),
    ("ucx-utils", "ucx_info ucx_perftest"),
    ("libfabric-bin", "fi_info fi_pingpong"),
    ("openmpi-bin", "mpirun mpirun.openmpi mpicc.openmpi"),
    ("mpich", "mpiexec.mpich mpicc.mpich"),
    ("iproute2", "ip"),
    ("hwloc-nox", "lstopo lstopo-no-graphics"),
    ("pciutils", "lspci"),
    ("strace", "strace"),
    ("valgrind", "valgrind"),
    ("gdb", "gdb"),
    ("tshark", "tshark"),
    ("util-linux", "setpriv setsid"),
    ("gcc", "cc"),
];

/// The user's PATH, and the directories where Debian keeps `ibstat` and `ip`.
pub(super) fn search_path() -> Vec<PathBuf> {
    let own = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&own).chain(["/usr/sbin", "/sbin"].map(Into::into)).collect()
}

/// Fails the test unless `program` is installed. Scripts are checked for the usual clients without this.
#[track_caller]
pub fn require(program: &str, package: &str) {
    require_in(&search_path(), program, package);
}

#[track_caller]
fn require_in(path: &[PathBuf], program: &str, package: &str) {
    let found = path.iter().any(|directory| directory.join(program).exists());
    assert!(found, "{program} is missing: install the package {package}, or run scripts/install-test-deps");
}

/// Fails the test if `script` names a known client that is not in `path`.
pub(super) fn require_those_in(script: &str, path: &[PathBuf]) {
    let words: Vec<_> = script.split(|c: char| c.is_whitespace() || "'\"();|&".contains(c)).collect();
    for (package, programs) in PACKAGES {
        for program in programs.split(' ').filter(|program| words.contains(program)) {
            require_in(path, program, package);
        }
    }
}

/// Where `scripts/install-test-deps` makes its environments.
pub(super) fn conda_root() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || variable("XDG_CACHE_HOME").unwrap_or_else(|| variable("HOME").unwrap_or_default().join(".cache"));
    let as_root = nix::unistd::geteuid().is_root().then(|| "/opt/fakeverbs-envs".into());
    variable("FAKEVERBS_TEST_ENVS").or(as_root).unwrap_or_else(|| cache().join("fakeverbs/envs"))
}

/// The prefix of a conda environment that `scripts/install-test-deps` makes.
#[track_caller]
pub fn conda(name: &str) -> PathBuf {
    let prefix = conda_root().join(name);
    assert!(prefix.join("conda-meta").is_dir(), "{} is missing: run scripts/install-test-deps", prefix.display());
    prefix
}

/// Compiles `tests/clients/NAME.c`, unless an earlier test has compiled the same sources in the same way.
pub(super) fn compile(name: &str, compiler: &str, arguments: &[&str]) -> PathBuf {
    require_those_in(compiler, &search_path());
    let sources = super::source("tests/clients");
    let mut files: Vec<_> = fs::read_dir(&sources).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    (compiler, arguments, files.iter().map(|file| fs::read(file).ok()).collect::<Vec<_>>()).hash(&mut hasher);
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let program = cache.join(format!("{}-{:016x}", name.replace('/', "-"), hasher.finish()));
    if !program.exists() {
        fs::create_dir_all(cache).unwrap();
        let scratch = tempfile::tempdir_in(cache).unwrap();
        let draft = scratch.path().join("client");
        let mut command = Command::new(compiler);
        command.current_dir(&sources).args(["-Wall", "-Werror", "-g", "-o"]).arg(&draft).arg(format!("{name}.c"));
        let output = command.args(arguments).output().unwrap_or_else(|error| panic!("can't run {compiler}: {error}"));
        assert!(output.status.success(), "{name}.c did not compile:\n{}", String::from_utf8_lossy(&output.stderr));
        fs::rename(draft, &program).unwrap();
    }
    program
}
