//! A command's way from its caller to the keeper, which starts it as the caller would have.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, mem, ptr};

use fabric::control::wire;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, fchdir};
use serde::{Deserialize, Serialize};

use super::error::{Context, Error, Result};
use super::{Environment, rendezvous};

/// The keeper's socket, in the fabric's directory.
pub(super) const SOCKET_NAME: &str = "exec";

/// A terminal sends these to a whole process group.
const FROM_TERMINAL: [Signal; 3] = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGWINCH];
const FROM_OTHERS: [Signal; 5] = [Signal::SIGHUP, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM];

/// From the caller to the keeper.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// The attached descriptor is to have this number in the command.
    Descriptor(RawFd),
    /// The attached descriptor is the working directory, for when its path doesn't lead there.
    Directory,
    /// Answered with `Result<Started>`, and later with the command's wait status.
    Start {
        node: String,
        invocation: Box<Invocation>,
    },
    Signal(i32),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Started {
    /// Whether the command is in its caller's process group, so that the terminal's signals reach it directly.
    pub in_callers_group: bool,
}

/// A command, and all that it would inherit from this process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invocation {
    program: OsString,
    arguments: Vec<OsString>,
    variables: BTreeMap<OsString, OsString>,
    directory: Option<OsString>,
    descriptors: Vec<RawFd>,
    umask: libc::mode_t,
    /// The soft and the hard limit, by resource number.
    limits: Vec<(libc::rlim_t, libc::rlim_t)>,
    ignored_signals: Vec<i32>,
    cpus: Vec<usize>,
}

impl Invocation {
    /// Takes note of this process's state. Call it before starting a fabric, which raises limits.
    pub fn new(program: OsString, arguments: Vec<OsString>) -> Self {
        let mask = umask(Mode::empty());
        umask(mask);
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        Self {
            program,
            arguments,
            variables: env::vars_os().collect(),
            directory: env::current_dir().ok().map(Into::into),
            descriptors: inheritable_descriptors(),
            umask: mask.bits(),
            limits: (0..).map_while(limit).collect(),
            // Rust's runtime ignores SIGPIPE in this process, whatever it inherited.
            ignored_signals: (1..32).filter(|&signal| signal != libc::SIGPIPE && is_ignored(signal)).collect(),
            cpus: (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect(),
        }
    }

    /// Hands on only the standard streams, as a remote login does.
    #[must_use]
    pub fn with_streams_only(mut self) -> Self {
        self.descriptors.retain(|&fd| fd <= libc::STDERR_FILENO);
        self
    }

    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env_clear().envs(&self.variables);
        command
    }

    /// Gives this process, a fresh child of the keeper, the caller's state.
    pub(super) fn adopt(&self, descriptors: &[(RawFd, OwnedFd)], directory: Option<&OwnedFd>) -> Result<()> {
        if self.directory.as_ref().is_none_or(|path| env::set_current_dir(path).is_err()) {
            // A caller that can't search its own directory is left without one here too.
            let _ = directory.map(fchdir);
        }
        install(descriptors).trying_to("hand over the caller's open files")?;
        umask(Mode::from_bits_truncate(self.umask));
        for (resource, &(rlim_cur, rlim_max)) in (0..).zip(&self.limits) {
            // SAFETY: the pointer is to a live value. A limit above the fabric's own is refused and stays as it is.
            unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur, rlim_max }) };
        }
        let mut cpus = CpuSet::new();
        let _ = self.cpus.iter().try_for_each(|&cpu| cpus.set(cpu));
        let _ = sched_setaffinity(Pid::from_raw(0), &cpus);
        for signal in 1..32 {
            let action = if self.ignored_signals.contains(&signal) { libc::SIG_IGN } else { libc::SIG_DFL };
            // SAFETY: neither action runs any code.
            unsafe { libc::signal(signal, action) };
        }
        SigSet::empty().thread_set_mask().trying_to("unblock signals")
    }
}

/// The descriptors that would survive an `exec`.
pub(super) fn inheritable_descriptors() -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let listed = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // SAFETY: asking for the flags of a descriptor changes nothing, even if it is closed.
    let inheritable = |&fd: &RawFd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0;
    (0..=2).chain(listed.filter(|&fd| fd > 2)).filter(inheritable).collect()
}

fn limit(resource: u32) -> Option<(libc::rlim_t, libc::rlim_t)> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live value.
    (unsafe { libc::getrlimit(resource, &mut limit) } == 0).then_some((limit.rlim_cur, limit.rlim_max))
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Gives each descriptor its number.
fn install(descriptors: &[(RawFd, OwnedFd)]) -> nix::Result<()> {
    // Out of the way first: one descriptor may sit on another's number.
    let is_wanted = |fd: RawFd| descriptors.iter().any(|(number, _)| *number == fd);
    let mut moves = Vec::new();
    for (number, source) in descriptors {
        let mut place = source.as_raw_fd();
        while is_wanted(place) {
            place = fcntl(source, FcntlArg::F_DUPFD_CLOEXEC(0))?;
        }
        moves.push((place, *number));
    }
    for (place, number) in moves {
        // SAFETY: the process is about to exec or exit, and no longer uses the descriptor that this replaces.
        match Errno::result(unsafe { libc::dup2(place, number) }) {
            // The caller has it from before the hard limit was lowered, and nobody can have that number again.
            Ok(_) | Err(Errno::EBADF) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// Replaces this process. If it can't, says why and gives the status that a shell would.
pub fn replace_process(command: &mut Command) -> ExitStatus {
    let error = command.exec();
    let program = Path::new(command.get_program());
    // The search reports EACCES when any directory of PATH is closed to the user, even if none has the program.
    let in_path = || env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).exists());
    let missing = error.kind() == io::ErrorKind::NotFound || (program.components().count() == 1 && !in_path());
    let (code, cause) = if missing { (127, "command not found".into()) } else { (126, error.to_string()) };
    let _ = writeln!(io::stderr(), "fakeverbs: {}: {cause}", program.display());
    ExitStatus::from_raw(code << 8)
}

/// Blocks the signals that are forwarded to a command, in this thread and those that it starts.
pub(super) fn hold_signals() -> SigSet {
    let signals: SigSet = FROM_TERMINAL.into_iter().chain(FROM_OTHERS).collect();
    let _ = signals.thread_block();
    signals
}

/// How long a command may run, and what to do before it is killed for that.
pub struct Limit<'a> {
    pub time: Duration,
    pub last_look: &'a mut dyn FnMut(),
}

/// Has the keeper of the fabric in `directory` run a command, forwards signals to it, and waits for its end.
pub(super) fn through_keeper(
    directory: &Path,
    node: &str,
    mut invocation: Invocation,
    environment: &Environment,
    limit: Option<Limit<'_>>,
) -> Result<ExitStatus> {
    for (name, value) in environment.changes.iter().cloned() {
        match value {
            Some(value) => invocation.variables.insert(name, value),
            None => invocation.variables.remove(&name),
        };
    }
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let signals = SignalFd::with_flags(&hold_signals(), flags).trying_to("watch for signals")?;
    let keeper = rendezvous::connect(directory, SOCKET_NAME).trying_to("reach the fabric's nodes")?;
    let ended = |_| Error(format!("the fabric ended under the command on {node}"));
    send(keeper.as_fd(), node, invocation).trying_to(format_args!("send the command to {node}"))?;
    let started = rendezvous::receive::<Result<Started>>(&keeper).map_err(ended)??;
    // What the terminal sent before the command existed did not reach it.
    let mut terminal_reaches_it = false;
    let deadline = limit.as_ref().map(|limit| Instant::now() + limit.time);
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        while let Ok(Some(info)) = signals.read_signal() {
            let number = info.ssi_signo as i32;
            let typed = info.ssi_code == libc::SI_KERNEL && FROM_TERMINAL.iter().any(|&s| s as i32 == number);
            if !(typed && terminal_reaches_it) {
                let _ = wire::send(keeper.as_fd(), &Call::Signal(number), &[]);
            }
        }
        terminal_reaches_it = started.in_callers_group;
        if rendezvous::wait_until([keeper.as_fd(), signals.as_fd()], deadline)[0] {
            return rendezvous::receive(&keeper).map(ExitStatus::from_raw).map_err(ended);
        }
    }
    limit.into_iter().for_each(|limit| (limit.last_look)());
    // The keeper kills a command whose caller hangs up.
    Ok(ExitStatus::from_raw(libc::SIGKILL))
}

fn send(keeper: BorrowedFd<'_>, node: &str, invocation: Invocation) -> nix::Result<()> {
    for &number in invocation.descriptors.iter().filter(|&&number| number != keeper.as_raw_fd()) {
        // SAFETY: the process inherited the descriptor, and nothing here closes it.
        wire::send(keeper, &Call::Descriptor(number), &[unsafe { BorrowedFd::borrow_raw(number) }])?;
    }
    if let Ok(directory) = File::options().read(true).custom_flags(libc::O_PATH).open(".") {
        wire::send(keeper, &Call::Directory, &[directory.as_fd()])?;
    }
    wire::send(keeper, &Call::Start { node: node.into(), invocation: invocation.into() }, &[])
}
