//! The load and report options, which a hunt and `watch` share.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use plateau_engine::cli::shared::{output, positive, write_json};
use plateau_models::{Bytes, OutputFile};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::command::command_line;
use crate::{Hunt, Lengths, Pattern, Report, Workload};

/// A year. Anything longer is a slip, and could overflow a clock.
const LONGEST_TIME: Duration = Duration::from_secs(366 * 86_400);

#[derive(Args)]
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
fn time(text: &str) -> Result<Duration, String> {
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

    /// Whether any size of the load is not its default.
    pub fn has_sizes(&self) -> bool {
        let sizes = |hunt: Hunt| (hunt.workload.to_string(), hunt.workload.requests, hunt.rounds);
        sizes(Hunt { rounds: self.rounds, ..Hunt::new(self.workload(1, 1)) })
            != sizes(Hunt::new(Workload::new(1, 1)))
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

    /// From here on a first Ctrl-C ends the run and keeps its report, and a second ends the program.
    pub fn hunt(&self, workload: Workload) -> Result<Hunt> {
        let interrupt = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register_conditional_default(signal, interrupt.clone())?;
            signal_hook::flag::register(signal, interrupt.clone())?;
        }
        Ok(Hunt {
            others: self.workload.is_none(),
            rounds: self.rounds,
            duration: self.duration,
            budget: self.budget,
            cache_limit: self.cache_limit.map(|limit| limit.0),
            max_rss: self.max_rss.map(|limit| limit.0),
            interrupt,
            progress: true,
            workload,
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Reports (- is standard output)")]
pub struct ReportArgs {
    /// Everything, for programs and for `harness compare`
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// One offline page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// A summary to paste into a bug report
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Leave the samples of each call out of the JSON, as for a baseline
    #[arg(long)]
    no_series: bool,
}

pub struct Outputs {
    files: [Option<OutputFile>; 3],
    no_series: bool,
}

impl ReportArgs {
    /// Finds an unwritable path before the run.
    pub fn check(&self, inputs: impl IntoIterator<Item = PathBuf>) -> Result<Outputs> {
        let paths: Vec<_> = [&self.json, &self.html, &self.markdown].into_iter().flatten().collect();
        let repeated = paths.iter().enumerate().find(|(index, path)| paths[..*index].contains(path));
        ensure!(
            repeated.is_none(),
            "two reports cannot both go to {}",
            repeated.map_or("".as_ref(), |found| found.1.as_path()).display()
        );
        let inputs = Vec::from_iter(inputs);
        Ok(Outputs {
            files: [
                output(&self.json, &inputs)?,
                output(&self.html, &inputs)?,
                output(&self.markdown, &inputs)?,
            ],
            no_series: self.no_series,
        })
    }
}

impl Outputs {
    /// Tries every report, so that one full disk does not lose the others.
    pub fn write(&self, mut report: Report) -> Result<ExitCode> {
        report.provenance.command = Some(command_line());
        let [json, html, markdown] = &self.files;
        let text = |file: &Option<OutputFile>, render: fn(&Report) -> String| {
            file.as_ref().map_or(Ok(()), |file| file.write(|out| out.write_all(render(&report).as_bytes())))
        };
        let pages = [text(html, Report::to_html), text(markdown, Report::to_markdown)];
        let shown = match self.files.iter().flatten().any(OutputFile::is_stdout) {
            true => Ok(()),
            false => io::stdout().write_all(report.to_text().as_bytes()),
        };
        for run in report.runs.iter_mut().filter(|_| self.no_series) {
            (run.calls, run.size_classes) = (Vec::new(), Vec::new());
        }
        json.as_ref().map_or(Ok(()), |file| write_json(file, &report))?;
        pages.into_iter().collect::<Result<(), _>>()?;
        // The verdict is still the exit status when a reader such as `head` has gone.
        shown.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
        Ok(ExitCode::from(report.exit_code()))
    }
}
