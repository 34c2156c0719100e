//! The supervisor's own log, on stderr: warnings, and more if `FAKEVERBS_LOG` asks for it.

use std::fmt;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};

use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, Uptime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::Outlet;

/// Names the least level to print, as `tracing` spells it.
pub const LEVEL_VARIABLE: &str = "FAKEVERBS_LOG";

/// The supervisor's stderr, which the log shares with the explanations. Each `write` is one record.
#[derive(Clone)]
pub struct Stderr(Arc<Mutex<Outlet>>);

impl Stderr {
    pub fn open() -> Self {
        Self(Arc::new(Mutex::new(Outlet::stderr())))
    }
}

impl Write for Stderr {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write(record);
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A warning reads like any other message of `fakeverbs`. The rest has its time and level too.
#[derive(Default)]
struct Lines(Uptime);

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Lines {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        write!(line, "fakeverbs: ")?;
        let level = *event.metadata().level();
        if level > Level::WARN {
            self.0.format_time(&mut line)?;
            write!(line, " {level} ")?;
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

/// A subscriber for the supervisor's thread alone: under the Rust API, the process is the user's test.
pub fn subscriber(stderr: Stderr) -> io::Result<Dispatch> {
    let level = match std::env::var(LEVEL_VARIABLE).unwrap_or_default().as_str() {
        "" => LevelFilter::WARN,
        word => word.parse().map_err(|_| {
            io::Error::other(format!("{LEVEL_VARIABLE} is \"{word}\"; the choices are: off, warn, debug, trace"))
        })?,
    };
    let builder = tracing_subscriber::fmt().with_max_level(level).event_format(Lines::default());
    Ok(builder.with_writer(move || stderr.clone()).finish().into())
}
