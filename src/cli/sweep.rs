//! `fakeverbs sweep`: starts a `fakeverbs run` for each fault.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, IsTerminal, Seek, Write};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use clap::parser::ValueSource;
use clap::{ArgMatches, Args as _};
use harness::sweep::{self, Ending, Trial, Verdict};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use super::outcome::say;
use super::run;

/// A trial may take this many times as long as the run without a fault.
const SLACK: u32 = 10;
const SHORTEST_LIMIT: Duration = Duration::from_secs(5);
/// The options that only the first run gets: files that parallel runs would share, and what each trial has its own of.
const FIRST_RUN_ONLY: [&str; 3] = ["trace", "pcap", "timeout"];

/// Test a command's error paths: fail each of its RDMA calls in turn, and report crashes, hangs and misuse.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many runs go on at once [default: one for each CPU].
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// How many of the calls from one place to fail, from its first to its last.
    #[arg(long, value_name = "N", default_value = "3")]
    samples: NonZeroUsize,
    /// Write a test case for each fault to FILE, as JUnit XML.
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    run: run::Args,
}

/// The words of the runs to start.
struct Runs {
    /// Each option of `run` that was given, by its name, with its words.
    options: Vec<(String, Vec<OsString>)>,
    command: Vec<OsString>,
}

impl Runs {
    fn new(matches: &ArgMatches) -> Self {
        let mut runs = Self { options: vec![("strict".into(), vec!["--strict".into()])], command: Vec::new() };
        let run = run::Args::augment_args(clap::Command::new("run"));
        let is_given = |id: &str| id != "strict" && matches.value_source(id) == Some(ValueSource::CommandLine);
        for argument in run.get_arguments().filter(|argument| is_given(argument.get_id().as_str())) {
            let values = matches.get_raw(argument.get_id().as_str()).into_iter().flatten().map(OsString::from);
            let Some(name) = argument.get_long() else {
                runs.command.extend(values);
                continue;
            };
            for value in values {
                let option = OsString::from(format!("--{name}"));
                let words = match argument.get_action().takes_values() {
                    true if value.as_bytes().starts_with(b"-") => vec![[option, value].join("=".as_ref())],
                    true => vec![option, value],
                    false => vec![option],
                };
                runs.options.push((name.into(), words));
            }
        }
        runs
    }

    /// What follows `fakeverbs run`.
    fn words(&self, more: &[&str]) -> Vec<OsString> {
        let options = self.options.iter().flat_map(|(_, words)| words.iter().cloned());
        options.chain(more.iter().chain(&["--"]).map(Into::into)).chain(self.command.iter().cloned()).collect()
    }

    fn try_one(&self, trial: Trial, limit: Duration) -> io::Result<Verdict> {
        let limit = format!("{}s", (limit + trial.delay).as_secs_f64());
        let (words, start) = (self.words(&["--timeout", &limit, "--fault", &trial.fault]), Instant::now());
        let ending = start_run(&words)?.0;
        let quoted = shlex::bytes::try_join(words.iter().map(|word| word.as_bytes())).map_err(io::Error::other)?;
        Ok(Verdict::new(trial, format!("fakeverbs run {}", String::from_utf8_lossy(&quoted)), start.elapsed(), ending))
    }
}

/// Waits for one run, and gives its ending and its output. Its files have no name, so a kill leaves none behind.
fn start_run(words: &[OsString]) -> io::Result<(Ending, File)> {
    let (ending, mut output) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut sanitizer = OsString::from("abort_on_error=1:detect_leaks=0:");
    sanitizer.extend(env::var_os("ASAN_OPTIONS"));
    let mut command = Command::new(env::current_exe()?);
    command.arg("run").arg(format!("--ending=/proc/{}/fd/{}", std::process::id(), ending.as_raw_fd())).args(words);
    command.env("ASAN_OPTIONS", sanitizer).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    // SAFETY: prctl is a bare system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    let status = command.status()?;
    output.rewind()?;
    match serde_json::from_reader::<_, Ending>(BufReader::new(ending)) {
        Ok(ending) if ending.report.failure.is_none() => Ok((ending, output)),
        _ => {
            io::copy(&mut output, &mut io::stderr())?;
            Err(io::Error::other(format!("the sweep stops, because `fakeverbs run` itself failed ({status})")))
        }
    }
}

/// Why the run without a fault is no base for a sweep.
fn failure(ending: &Ending) -> Option<String> {
    match ending.status.map(ExitStatus::from_raw) {
        None => Some("it runs out of time".into()),
        Some(status) if !status.success() => Some(status.to_string()),
        _ => ending
            .report
            .crashes
            .first()
            .map(|crash| crash.text.clone())
            .or_else(|| (!ending.report.misuse.is_empty()).then(|| "--strict finds misuse".into())),
    }
}

pub fn run(args: Args, matches: &ArgMatches) -> super::Result<ExitCode> {
    let (mut runs, topology) = (Runs::new(matches), args.run.fabric.topology()?);
    let unwritable = |path: &PathBuf, error| format!("can't write {}: {error}", path.display());
    let junit =
        args.junit.as_ref().map(|path| File::create(path).map_err(|error| unwritable(path, error))).transpose()?;

    let start = Instant::now();
    let (first, mut output) = start_run(&runs.words(&["--census"]))?;
    if let Some(failure) = failure(&first) {
        io::copy(&mut output, &mut io::stderr())?;
        return Err(format!("the command fails with no fault, so there is nothing to sweep: {failure}").into());
    }
    let slack = Duration::from_secs((start.elapsed() * SLACK).as_secs()).max(SHORTEST_LIMIT);
    let trials = sweep::trials(&first.report.calls, &topology, args.samples.get());
    if trials.is_empty() {
        say("warning: the command made no RDMA call");
    }
    runs.options.retain(|(name, _)| !FIRST_RUN_ONLY.contains(&name.as_str()));
    if let Some(seed) = first.report.seed.filter(|_| runs.options.iter().all(|(name, _)| name != "seed")) {
        runs.options.push(("seed".into(), vec!["--seed".into(), seed.to_string().into()]));
    }
    let jobs = args.jobs.or(thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    let verdicts = try_all(&runs, trials, args.run.timeout.unwrap_or(slack), jobs)?;

    let findings = sweep::findings(&verdicts);
    let mut text: String = findings.iter().map(|finding| format!("fakeverbs: {finding}")).collect();
    let missed = verdicts.iter().filter(|verdict| verdict.struck.is_none()).count();
    if let abandoned @ 1.. = verdicts.iter().filter(|verdict| verdict.is_abandoned).count() {
        text += &format!(
            "fakeverbs: sweep: no finding: in {abandoned} runs the command went on waiting for a peer that had given up before it connected\n"
        );
    }
    text += &format!(
        "fakeverbs: sweep: faults: {}; never reached: {missed}; findings: {}\n",
        verdicts.len(),
        findings.len()
    );
    super::print(text.as_bytes())?;
    if let Some((file, path)) = junit.zip(args.junit) {
        sweep::write_junit(BufWriter::new(file), &verdicts).map_err(|error| unwritable(&path, error))?;
    }
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The verdicts, in the order of the trials.
fn try_all(runs: &Runs, trials: Vec<Trial>, limit: Duration, jobs: usize) -> io::Result<Vec<Verdict>> {
    let (total, waiting) = (trials.len(), Mutex::new(trials.into_iter().enumerate()));
    let next = || fabric::client::lock(&waiting).next();
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for sender in vec![sender; jobs.min(total)] {
            let attempt = move |(index, trial)| sender.send(runs.try_one(trial, limit).map(|it| (index, it))).ok();
            thread::Builder::new().spawn_scoped(scope, || std::iter::from_fn(&next).try_for_each(attempt).is_some())?;
        }
        let (mut verdicts, mut bad) = (Vec::new(), 0);
        show_progress(0, total, bad);
        for result in results {
            let (index, verdict) = result?;
            bad += usize::from(!verdict.is_clean());
            verdicts.push((index, verdict));
            show_progress(verdicts.len(), total, bad);
        }
        verdicts.sort_by_key(|(index, _)| *index);
        Ok(verdicts.into_iter().map(|(_, verdict)| verdict).collect())
    })
}

/// A terminal gets one line that changes, and a log one for each tenth.
fn show_progress(done: usize, total: usize, bad: usize) {
    let line = format!("sweep: {done}/{total} runs done, {bad} to report");
    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "\rfakeverbs: {line}{}", if done == total { "\n" } else { "" });
    } else if done == 0 || done * 10 / total != (done - 1) * 10 / total {
        say(line);
    }
}
