//! `harness compare`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use plateau_cli::shared::report;
use plateau_models::read_text;

use crate::compare::{Outcome, Stored, Tolerances, compare};
use crate::printable::printable;
use crate::snapshot::Snapshot;

/// Fail on a new leak, more allocations in steps, more memory or less speed; or list what grew between two snapshots
#[derive(Args)]
pub struct Compare {
    /// The baseline, from `harness --json` or `harness snapshot --json`
    old: PathBuf,
    /// The run to judge
    new: PathBuf,
    /// Accept findings with this text in a frame or their holder, where * stands for anything; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = NonEmptyStringValueParser::new())]
    accept: Vec<String>,
    /// How much more peak anonymous memory passes
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = percent)]
    memory_tolerance: f64,
    /// How much less speed passes, on a like machine
    #[arg(long, value_name = "PERCENT", default_value = "20", value_parser = percent)]
    speed_tolerance: f64,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|value| *value >= 0.0)
        .ok_or("expected a percentage such as 5")
}

fn parse(path: &Path, text: &str) -> Result<Stored> {
    Stored::parse(text).map_err(|problem| anyhow!("cannot compare {}: {problem}", path.display()))
}

impl Compare {
    pub fn run(self) -> Result<ExitCode> {
        let texts = [read_text(&self.old)?, read_text(&self.new)?];
        match texts.each_ref().map(|text| serde_json::from_str::<Snapshot>(text).ok()) {
            [Some(old), Some(new)] => {
                return report(None, &(), &new.changes_since(&old)).map(|()| ExitCode::SUCCESS);
            }
            [None, None] => {}
            _ => bail!("a snapshot can be compared only with another whole snapshot"),
        }
        let tolerances =
            Tolerances { memory: self.memory_tolerance, speed: self.speed_tolerance, accepted: self.accept };
        let lines = compare(&parse(&self.old, &texts[0])?, &parse(&self.new, &texts[1])?, &tolerances);
        let word = |outcome: Outcome| ["ok", "unknown", "regression"][outcome as usize];
        let worst = lines.iter().map(|line| line.0).max().unwrap_or(Outcome::Fine);
        let (headline, status) =
            [("no regression", 0), ("inconclusive", 3), ("regression", 1)][worst as usize];
        let details: String =
            lines.iter().map(|(outcome, text)| format!("  {:12}{text}\n", word(*outcome))).collect();
        report(None, &(), &printable(&format!("{headline}\n{details}")))?;
        Ok(ExitCode::from(status))
    }
}
