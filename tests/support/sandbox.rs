//! Where a test's script runs: a directory of its own, an ordinary user, a clean environment and a deadline.
//!
//! It shares no port, IPC key or temporary file with the machine, or with another script.

use std::ffi::{CStr, OsString};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, sync::mpsc, thread};

use harness::nodes::{Site, daemon};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigHandler, Signal, killpg, signal};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::stat::Mode;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, User, getegid, geteuid};

use super::scratch::Scratch;
use super::{Outcome, clients};

/// What a script is kept from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Confinement {
    /// It has a network namespace with only loopback, so that no bug can send a packet to a fixture's address.
    Network,
    /// It also can't make a user namespace or gain a capability.
    NoNamespaces,
}

pub(super) struct Sandbox {
    directory: tempfile::TempDir,
    /// The uid and gid that scripts run as.
    user: (u32, u32),
    pub path: Vec<PathBuf>,
    pub variables: Vec<(OsString, OsString)>,
    pub deadline: Duration,
}

impl Sandbox {
    pub fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("fakeverbs-test-").tempdir().unwrap();
        let user = ordinary_user();
        for name in ["", "bin", "tmp"] {
            fs::create_dir_all(directory.path().join(name)).unwrap();
            chown(directory.path().join(name), Some(user.0), Some(user.1)).unwrap();
        }
        let path = [vec![directory.path().join("bin")], clients::search_path()].concat();
        let sandbox = Self { directory, user, path, variables: Vec::new(), deadline: Duration::from_secs(60) };
        sandbox.install(env!("CARGO_BIN_EXE_fakeverbs").as_ref(), "fakeverbs");
        sandbox
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn write(&self, name: &str, content: &[u8]) {
        let path = self.directory().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        for made in path.ancestors().take_while(|made| *made != self.directory()) {
            chown(made, Some(self.user.0), Some(self.user.1)).unwrap();
        }
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read(self.directory().join(name)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
    }

    /// The checkout may be closed to the script's user, so a symbolic link would not do.
    pub fn install(&self, file: &Path, name: &str) {
        let target = self.directory().join("bin").join(name);
        let _ = fs::remove_file(&target);
        // Copying in this process would race with other tests' forks, which hold the file open: ETXTBSY.
        let copy = || Command::new("cp").arg(file).arg(&target).status().is_ok_and(|status| status.success());
        assert!(fs::hard_link(file, &target).is_ok() || copy(), "can't copy {}", file.display());
    }

    /// Runs `launcher` with a shell for `script` as its last arguments.
    pub fn run(&self, launcher: &[&str], script: &str, confinement: Confinement) -> Outcome {
        clients::require_those_in(script, &self.path);
        self.write(".script", [include_str!("prelude.sh"), script, "\n"].concat().as_bytes());
        for name in [".status", ".server", ".stdout", ".stderr"] {
            self.write(name, b"");
        }
        let stream = |name| File::options().append(true).open(self.directory().join(name)).unwrap();
        let mut command = self.command(&[launcher, &["bash", "-e", ".script"]].concat(), confinement);
        command.stdin(Stdio::null()).stdout(stream(".stdout")).stderr(stream(".stderr"));
        let mut child = command.spawn().expect("the tests need bash and unprivileged user namespaces");
        let pid = Pid::from_raw(child.id() as i32);
        let (ended, end) = mpsc::channel();
        // Left unreaped, the process keeps its group's number from being used again before the group is killed.
        thread::spawn(move || ended.send(waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)));
        let in_time = end.recv_timeout(self.deadline).is_ok();
        let _ = killpg(pid, Signal::SIGKILL);
        let status = child.wait().unwrap();
        let text = |name| self.read(name).unwrap_or_default();
        let outcome = Outcome {
            code: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: text(".stdout"),
            stderr: text(".stderr"),
            server_output: text(".server"),
            script: script.into(),
            status: serde_json::from_str(&text(".status")).ok(),
        };
        assert!(in_time, "the script was still running after {:?}\n{outcome}", self.deadline);
        outcome
    }

    fn command(&self, words: &[&str], confinement: Confinement) -> Command {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(self.directory()).process_group(0).env_clear();
        command.env("PATH", env::join_paths(&self.path).unwrap()).env("LC_ALL", "C");
        command.env("HOME", self.directory()).env("TMPDIR", self.directory().join("tmp"));
        // The script's own /tmp is in memory, where the library unpacks fastest.
        command.env("FAKEVERBS_LIBRARY_DIR", "/tmp").envs(self.variables.iter().cloned());
        if geteuid().is_root() {
            command.uid(self.user.0).gid(self.user.1);
        }
        // SAFETY: `forget_the_runner` only makes system calls.
        unsafe { command.pre_exec(|| Ok(forget_the_runner()?)) };
        let maps = [self.user.0, self.user.1].map(|id| format!("{id} {id} 1"));
        let (checkout, environments) = (super::source(""), clients::conda_root());
        let scratch = Scratch::new(self.directory(), self.path.iter().chain([&checkout, &environments]).map(Path::new));
        // SAFETY: `confine` only makes system calls: it allocates nothing and takes no lock.
        unsafe { command.pre_exec(move || Ok(confine(confinement, &scratch, &maps[0], &maps[1])?)) };
        command
    }
}

impl Drop for Sandbox {
    /// A script that failed between `up` and `down` has left a fabric running.
    fn drop(&mut self) {
        for entry in fs::read_dir(self.directory().join("tmp")).into_iter().flatten().flatten() {
            let _ = Site::open(&entry.path()).and_then(|site| daemon::down(&site));
        }
    }
}

fn ordinary_user() -> (u32, u32) {
    if !geteuid().is_root() {
        return (geteuid().as_raw(), getegid().as_raw());
    }
    // Inside a user namespace root's files show as nobody's, so as `nobody` a test would seem to own them.
    let user = ["daemon", "nobody"].into_iter().find_map(|name| User::from_name(name).ok().flatten());
    user.map(|user| (user.uid.as_raw(), user.gid.as_raw())).expect("no ordinary user to run the tests as")
}

/// Drops what whoever runs the tests has passed down, so that a script starts the same way everywhere.
fn forget_the_runner() -> nix::Result<()> {
    // SAFETY: the call takes no pointer and closes nothing before the `exec`. Linux before 5.11 refuses it.
    unsafe { libc::syscall(libc::SYS_close_range, 3_u32, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    // A test run in the background, or under nohup, ignores these, and a shell can't undo that.
    let heeded = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP];
    // SAFETY: the default action runs no code.
    heeded.into_iter().try_for_each(|it| unsafe { signal(it, SigHandler::SigDfl) }.map(drop))
}

fn confine(confinement: Confinement, scratch: &Scratch, uid_map: &str, gid_map: &str) -> nix::Result<()> {
    let write = |path: &CStr, text: &str| {
        nix::unistd::write(open(path, OFlag::O_WRONLY, Mode::empty())?, text.as_bytes()).map(drop)
    };
    // The change of uid has given /proc/self to root.
    nix::sys::prctl::set_dumpable(true)?;
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)?;
    write(c"/proc/self/setgroups", "deny")?;
    write(c"/proc/self/uid_map", uid_map)?;
    write(c"/proc/self/gid_map", gid_map)?;
    scratch.mount()?;
    bring_loopback_up()?;
    if confinement == Confinement::NoNamespaces {
        write(c"/proc/sys/user/max_user_namespaces", "0")?;
        for capability in 0..64_u64 {
            // SAFETY: the call takes no pointer. Numbers past the last capability are refused.
            unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0_u64, 0_u64, 0_u64) };
        }
    }
    Ok(())
}

fn bring_loopback_up() -> nix::Result<()> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::empty(), None)?;
    let ifr_name = std::array::from_fn(|index| b"lo".get(index).map_or(0, |&byte| byte as libc::c_char));
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ } };
    // SAFETY: the pointer is to a live request, which this ioctl only reads.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) }).map(drop)
}
