//! `harness bisect`.

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use plateau_cli::shared::{output, report};
use serde::Serialize;

use super::watch::Watched;
use crate::bisect::{Outcome, Outcomes};
use crate::judge::Verdict;
use crate::printable::printable;
use crate::process::{End, Guarded};
use crate::report::Report;
use crate::targets::Hunt;

const PLACE: &str = "{version}";

/// Find the version in which a leak began or ended
#[derive(Args)]
#[command(group = ArgGroup::new("list").required(true).args(["versions", "git"]))]
#[command(mut_arg("pid", |pid| pid.hide(true)), mut_arg("attach", |attach| attach.hide(true)))]
#[command(
    after_help = "Exit status: 0 found, 2 bad usage or input, 3 no change, or one among skipped versions."
)]
pub struct Bisect {
    /// Oldest first, with spaces or commas between
    #[arg(conflicts_with = "pid")]
    versions: Vec<String>,
    /// Or the commits of the repository here, from OLD to NEW along first parents
    #[arg(long, value_name = "OLD..NEW", conflicts_with = "pid")]
    git: Option<String>,
    /// A shell command that installs {version}, which can stand in the watched command too
    #[arg(long, value_name = "COMMAND")]
    install: Option<String>,
    /// The result, for programs
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    watched: Watched,
}

#[derive(Serialize)]
struct Tried<'a> {
    version: &'a str,
    outcome: Outcome,
    detail: String,
    /// Without its series.
    report: Option<Report>,
}

#[derive(Serialize)]
struct Change<'a> {
    /// The verdict from `first` on.
    to: Outcome,
    last: &'a str,
    first: &'a str,
    /// Any of these may be the first instead.
    skipped: &'a [String],
}

#[derive(Serialize)]
struct Answer<'a> {
    changes: Vec<Change<'a>>,
    tried: Vec<Tried<'a>>,
}

fn git(arguments: &[&str]) -> Result<Vec<String>> {
    let ran = Command::new("git").args(arguments).output().context("cannot run git")?;
    ensure!(
        ran.status.success(),
        "git does not know that range: {}",
        String::from_utf8_lossy(&ran.stderr).lines().next().unwrap_or_default()
    );
    Ok(String::from_utf8_lossy(&ran.stdout).lines().map(String::from).collect())
}

impl Bisect {
    fn versions(&self) -> Result<Vec<String>> {
        let list = |arguments: &[&str]| {
            git(&[&["rev-list", "--abbrev-commit", "--first-parent", "--reverse"], arguments, &["--"]]
                .concat())
        };
        let versions = match &self.git {
            Some(range) => {
                let (old, _) = range.split_once("..").context("--git takes a range, such as v1.0..main")?;
                [list(&["-1", "--end-of-options", old])?, list(&["--end-of-options", range])?].concat()
            }
            None => self.versions.join(",").replace(',', " ").split_whitespace().map(String::from).collect(),
        };
        ensure!(versions.len() >= 2, "it takes at least two versions");
        // A version goes into a shell's command, within quotes or not.
        let is_plain = |version: &&String| {
            version.chars().all(|character| character.is_alphanumeric() || "._-+!/:@=".contains(character))
        };
        let odd = versions.iter().find(|version| !is_plain(version));
        ensure!(
            odd.is_none(),
            "{:?} is no version: one has only letters, digits and ._-+!/:@=",
            odd.map_or("", |odd| odd)
        );
        Ok(versions)
    }

    /// Gives the reason if it fails.
    fn install(&self, version: &str, hunt: &Hunt) -> Result<Option<String>> {
        let Some(line) = &self.install else { return Ok(None) };
        let mut installer = Guarded::start(Guarded::shell(line.replace(PLACE, version).as_ref()), true)?;
        while !hunt.is_interrupted() {
            match installer.end() {
                None => std::thread::sleep(Duration::from_millis(20)),
                Some(End::Success) => break,
                Some(end) => return Ok(Some(end.to_string())),
            }
        }
        Ok(None)
    }

    fn attempt<'a>(&self, version: &'a str, hunt: &Hunt) -> Result<Tried<'a>> {
        let skipped = |detail: String| Tried {
            version,
            outcome: Outcome::Skipped,
            detail: detail.lines().next().unwrap_or_default().into(),
            report: None,
        };
        if let Some(how) = self.install(version, hunt)? {
            return Ok(skipped(format!("it was not installed: {how}")));
        }
        let mut report = match self.watched.with_in_command(PLACE, version).watch(hunt) {
            Ok(report) => report,
            Err(cause) => return Ok(skipped(format!("{cause:#}"))),
        };
        report.drop_series();
        let outcome = match report.verdict {
            Verdict::Leak if report.failure.is_none() => Outcome::Leak,
            Verdict::Clean => Outcome::Clean,
            _ => Outcome::Skipped,
        };
        Ok(Tried { version, outcome, detail: report.headline(), report: Some(report) })
    }

    pub fn run(self) -> Result<ExitCode> {
        let (json, versions) = (output(&self.json, &self.watched.inputs())?, self.versions()?);
        ensure!(
            self.install.as_ref().is_some_and(|line| line.contains(PLACE))
                || self.watched.has_in_command(PLACE),
            "{PLACE} must stand in --install or in the command"
        );
        let (hunt, mut outcomes, mut tried) =
            (self.watched.hunt()?, Outcomes(vec![None; versions.len()]), Vec::new());
        while let Some(index) = outcomes.next() {
            eprintln!("trying {}", versions[index]);
            let attempt = self.attempt(&versions[index], &hunt)?;
            if hunt.is_interrupted() {
                break;
            }
            eprintln!("{}", printable(&attempt.line(0)));
            outcomes.0[index] = Some(attempt.outcome);
            tried.push((index, attempt));
        }
        tried.sort_by_key(|(index, _)| *index);
        let change = |[last, first]: [usize; 2]| {
            Some(Change {
                to: outcomes.0[first]?,
                last: &versions[last],
                first: &versions[first],
                skipped: &versions[last + 1..first],
            })
        };
        let answer = Answer {
            changes: outcomes.changes().into_iter().filter_map(change).collect(),
            tried: tried.into_iter().map(|(_, tried)| tried).collect(),
        };
        report(json.as_ref(), &answer, &printable(&answer.to_text()))?;
        let is_found =
            !answer.changes.is_empty() && answer.changes.iter().all(|change| change.skipped.is_empty());
        Ok(ExitCode::from(if is_found { 0 } else { 3 }))
    }
}

impl Tried<'_> {
    fn line(&self, width: usize) -> String {
        let word = ["clean", "leak", "skipped"][self.outcome as usize];
        format!("{:width$}  {word:7}  {}", self.version, self.detail)
    }
}

impl Answer<'_> {
    fn to_text(&self) -> String {
        let sentence = |Change { to, first, skipped, .. }: &Change| {
            let others = Some(skipped.join(", ")).filter(|others| !others.is_empty());
            format!(
                "{first} is the first version {} the leak{}",
                if *to == Outcome::Leak { "with" } else { "without" },
                others.map_or(String::new(), |others| format!(
                    ", unless it is one that has no verdict: {others}"
                ))
            )
        };
        let mut lines = Vec::from_iter(self.changes.iter().map(sentence));
        lines
            .extend(lines.is_empty().then(|| "the verdict is the same in every version that has one".into()));
        let width = self.tried.iter().map(|tried| tried.version.chars().count()).max().unwrap_or(0);
        lines.push(String::new());
        lines.extend(self.tried.iter().map(|tried| tried.line(width)));
        let is_at_a_change = |tried: &&Tried| {
            self.changes.iter().any(|change| [change.last, change.first].contains(&tried.version))
        };
        let leaking = self.tried.iter().filter(is_at_a_change).find(|tried| tried.outcome == Outcome::Leak);
        lines.extend(leaking.and_then(|tried| {
            Some(format!("\nIn {}:\n{}", tried.version, tried.report.as_ref()?.to_text().trim_end()))
        }));
        lines.join("\n") + "\n"
    }
}
