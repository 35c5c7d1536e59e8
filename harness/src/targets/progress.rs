//! Progress on standard error, written between calls by the thread that drives them.

use std::fmt::Arguments;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

pub(crate) struct Ticker {
    /// `None` if progress is not shown.
    interval: Option<Duration>,
    is_terminal: bool,
    last: Instant,
}

impl Ticker {
    /// A terminal gets one line that is rewritten; a log gets a new one now and then.
    pub fn new(shown: bool) -> Self {
        let is_terminal = io::stderr().is_terminal();
        let interval = Duration::from_millis(if is_terminal { 100 } else { 5000 });
        Self { interval: shown.then_some(interval), is_terminal, last: Instant::now() }
    }

    pub fn show(&mut self, line: Arguments) {
        if self.interval.is_some_and(|interval| self.last.elapsed() >= interval) {
            self.last = Instant::now();
            // Wrapping is off while the line is written, so that a narrow terminal does not scroll.
            let text = if self.is_terminal {
                format!("\r\x1b[?7l{line}\x1b[K\x1b[?7h")
            } else {
                format!("{line}\n")
            };
            // A closed log is no reason to lose the run.
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }
}

#[cfg(feature = "cli")]
impl Ticker {
    /// Shows what another program wrote, for good. Reports do not get it.
    pub fn say(&self, text: &str) {
        if !text.is_empty() {
            let clear = if self.is_terminal { "\r\x1b[K" } else { "" };
            let _ = writeln!(io::stderr(), "{clear}{}", crate::printable::printable(text));
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        if self.is_terminal && self.interval.is_some() {
            let _ = io::stderr().write_all(b"\r\x1b[K");
        }
    }
}
