//! Shows that a program is at work, or that it is not.

use crate::process::Tree;
use crate::targets::progress::Ticker;
use crate::units::{count, size};
use crate::verbose;

/// A script gets a line after so many seconds, and then after twice as many each time, up to the longest wait.
const FIRST_WAIT: f64 = 10.0;
const LONGEST_WAIT: f64 = 60.0;
/// How often the line for a running process is worked out.
const TICKER_WAIT: f64 = 1.0;

pub(super) struct Pulse {
    /// A line that is rewritten would overwrite a script's own output, so only a running process has one.
    ticker: Option<Ticker>,
    due: f64,
    /// At the last line: the seconds, the CPU's seconds and the allocations.
    last: (f64, f64, u64),
    line: String,
}

impl Pulse {
    pub fn new(is_running_process: bool) -> Self {
        let due = if is_running_process { 0.0 } else { FIRST_WAIT };
        Self {
            ticker: is_running_process.then(|| Ticker::new(true)),
            due,
            last: (0.0, 0.0, 0),
            line: String::new(),
        }
    }

    pub fn show(&mut self, tree: &Tree, rss_bytes: u64) {
        let seconds = tree.seconds();
        if seconds >= self.due {
            let (cpu_seconds, allocations) = (tree.cpu_seconds(), tree.allocations());
            let (then, cpu_then, allocations_then) =
                std::mem::replace(&mut self.last, (seconds, cpu_seconds, allocations));
            let cpu = 100.0 * (cpu_seconds - cpu_then).max(0.0) / (seconds - then);
            let made = (allocations > 0).then(|| {
                format!(" and {}", count(allocations.saturating_sub(allocations_then), "allocation"))
            });
            let work = (self.due > 0.0).then(|| {
                format!("; {cpu:.0}% CPU{} in the last {:.0} s", made.unwrap_or_default(), seconds - then)
            });
            self.line =
                format!("watching for {seconds:.0} s, RSS {}{}", size(rss_bytes), work.unwrap_or_default());
            self.due = seconds + if self.ticker.is_some() { TICKER_WAIT } else { seconds.min(LONGEST_WAIT) };
            if self.ticker.is_none() {
                verbose::say(format_args!("{}", self.line));
            }
        }
        self.ticker.iter_mut().for_each(|ticker| ticker.show(format_args!("{}", self.line)));
    }
}
