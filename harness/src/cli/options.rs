//! The load options, which a hunt and `watch` share.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use plateau_cli::shared::positive;
use plateau_models::Bytes;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level;

use super::command::{CommandLine, command_with};
use crate::report::{Report, Rerun};
use crate::sensors::code;
use crate::targets::Hunt;
use crate::workload::{Lengths, Pattern, Workload};

/// A year. Anything longer is a slip, and could overflow a clock.
const LONGEST_TIME: Duration = Duration::from_secs(366 * 86_400);

#[derive(Args, Clone)]
#[command(next_help_heading = "Load")]
pub struct LoadArgs {
    /// Requests in flight at once
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = positive)]
    pub parallel: usize,
    /// Tokens in a prompt, or a range such as 1500..2000
    #[arg(long, value_name = "N|A..B", default_value = "256")]
    pub prompt_len: Lengths,
    /// Tokens to generate for each request
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = positive)]
    pub gen_len: usize,
    /// Requests in a round [default: as many as --parallel]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub requests: Option<usize>,
    /// Judged rounds, after one that warms up
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = positive)]
    pub rounds: usize,
    /// Run only this workload [default: steady, then brief versions of the others]
    #[arg(long, value_name = "NAME", value_parser = names(Pattern::ALL, Pattern::name))]
    pub workload: Option<Pattern>,
    /// Your own prompts: text with one on each line, or JSON Lines
    #[arg(long, value_name = "FILE", conflicts_with = "prompt_len")]
    pub prompts: Option<PathBuf>,
    /// Seeds the prompts
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Soak: go on with more rounds for this long, such as 30m
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub duration: Option<Duration>,
    /// The time for other workloads, replays and control runs
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = time)]
    pub budget: Duration,
    /// A cap that the subject's caches are known to have, such as 2GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub cache_limit: Option<Bytes>,
    /// Growth over the run that counts as none [default: 0 where readings are exact, otherwise 16KiB, or 2MiB from /proc]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub tolerance: Option<Bytes>,
    /// Stop the subject at this RSS [default: nine tenths of the available memory]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_rss: Option<Bytes>,
}

/// A parser that lists an enum's names in the help.
pub fn names<T: Copy + Send + Sync + 'static>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find =
        move |text: String| *all.iter().find(|value| name(**value) == text).expect("a name that was offered");
    PossibleValuesParser::new(all.iter().map(move |value| name(*value))).map(find)
}

/// `90`, `90s`, `1.5m` or `1h 30m`.
pub fn time(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok()).filter(|time| *time <= LONGEST_TIME);
    time.ok_or_else(|| "expected a time of up to a year, such as 90s, 10m or 2h".into())
}

pub fn size(text: &str) -> Result<Bytes, String> {
    text.trim().parse().map_err(|_| "expected a size such as 512M, 16GB or 16 GiB".into())
}

impl LoadArgs {
    pub fn workload(&self, vocab: u32, context: usize) -> Workload {
        Workload {
            pattern: self.workload.unwrap_or(Pattern::Steady),
            parallel: self.parallel,
            requests: self.requests.unwrap_or(self.parallel),
            prompt_len: self.prompt_len,
            gen_len: self.gen_len,
            seed: self.seed,
            ..Workload::new(vocab, context)
        }
    }

    /// Whether any size of the load is not its default. A user's own load uses the numbers of rounds and requests.
    pub fn has_sizes(&self, is_own_load: bool) -> bool {
        let (asked, usual) = (self.workload(1, 1), Hunt::new(Workload::new(1, 1)));
        let has_counts = self.requests.is_some() || self.rounds != usual.rounds;
        asked.to_string() != usual.workload.to_string() || has_counts && !is_own_load
    }

    /// Gives a round of the documents workload four questions for each document that the pool holds.
    pub fn ask_about_each_document(&self, workload: &mut Workload) {
        if workload.pattern == Pattern::Documents {
            workload.requests = self.requests.unwrap_or(4 * workload.documents());
        }
    }

    /// Makes `workload` go through `prompts`: all of them in the usual rounds, unless told otherwise.
    pub fn use_prompts(&self, workload: &mut Workload, prompts: Vec<Vec<u32>>) {
        let lengths = || prompts.iter().map(Vec::len);
        workload.prompt_len = (lengths().min().unwrap_or(1)..=lengths().max().unwrap_or(1)).into();
        workload.requests =
            self.requests.unwrap_or(prompts.len().div_ceil(self.rounds + 1).max(self.parallel));
        workload.prompts = Some(prompts.into());
    }

    pub fn suggest_next_command(&self, report: &mut Report, is_timed: bool) {
        let command = self.next_command(report, is_timed).map(|command| (command.redacted, command.verbatim));
        (report.next_command, report.private.next_command) = command.unzip();
    }

    /// The command that may settle an inconclusive run, if more time would. `is_timed` says that the run
    /// ended by the clock, and not when its program did.
    fn next_command(&self, report: &Report, is_timed: bool) -> Option<CommandLine> {
        let (option, time) = match report.rerun? {
            Rerun::LargerBudget => ("--budget", self.budget.as_secs().max(200)),
            Rerun::Longer if is_timed => ("--duration", report.runs.first()?.seconds.ceil() as u64),
            Rerun::Longer => return None,
        };
        Some(command_with(option, &format!("{}s", 3 * time)))
    }

    /// From here on a first Ctrl-C ends the run and keeps its report, and a second ends the program.
    pub fn hunt(&self, workload: Workload) -> Result<Hunt> {
        Ok(Hunt {
            others: self.workload.is_none(),
            rounds: self.rounds,
            duration: self.duration,
            budget: self.budget,
            cache_limit: self.cache_limit.map(|limit| limit.0),
            tolerance: self.tolerance.map(|tolerance| tolerance.0),
            max_rss: self.max_rss.map(|limit| limit.0),
            interrupt: interrupt_flag()?,
            progress: true,
            workload,
        })
    }
}

// Shared by `watch` and `monitor`. clap would show a doc comment here as their description.
#[derive(Args, Clone)]
pub struct FindingArgs {
    /// Accept a known finding with this text in a frame or its holder, where * stands for anything; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = NonEmptyStringValueParser::new())]
    pub accept: Vec<String>,
    /// A file or folder that is your own code, though it is installed as a package; may be repeated
    #[arg(long, value_name = "PATH")]
    own_code: Vec<PathBuf>,
}

impl FindingArgs {
    pub fn declare_own_code(&self) -> Result<()> {
        let own = |path: &PathBuf| {
            path.canonicalize().with_context(|| format!("cannot find --own-code {}", path.display()))
        };
        self.own_code.iter().map(own).collect::<Result<_>>().map(code::declare_own)
    }
}

/// `timeout` signals a process and then its group, so a signal within a second of the first is the same one.
pub fn interrupt_flag() -> io::Result<Arc<AtomicBool>> {
    let (flag, start) = (Arc::new(AtomicBool::new(false)), Instant::now());
    let first = Arc::new(AtomicU64::new(u64::MAX));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        let (flag, first) = (flag.clone(), first.clone());
        let handler = move || {
            let now = start.elapsed().as_millis() as u64;
            flag.store(true, Relaxed);
            if now.saturating_sub(first.fetch_min(now, Relaxed)) > 1000 {
                let _ = low_level::emulate_default_handler(signal);
            }
        };
        // SAFETY: the handler only reads the clock, sets atomics and raises a signal.
        unsafe { low_level::register(signal, handler)? };
    }
    Ok(flag)
}
