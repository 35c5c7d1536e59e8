//! Findings that the user knows of and has accepted.

use super::finding::Finding;
use super::result::Report;
use crate::judge::Verdict;
use crate::thresholds::BLOCK_TOLERANCE;

/// A path with less than one part in this many of its finding, and little in itself, comes and goes by chance.
pub(crate) const MINOR_PART: u64 = 10;

pub(crate) fn is_minor(path_bytes: u64, finding_bytes: u64) -> bool {
    path_bytes * MINOR_PART < finding_bytes && path_bytes < BLOCK_TOLERANCE
}

/// Whether `text` contains `pattern`, in which `*` stands for anything.
pub(crate) fn matches(pattern: &str, text: &str) -> bool {
    pattern.split('*').try_fold(text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

impl Finding {
    /// By its holder, or else by each of its paths, so that a new leak beside a known one is not accepted with it.
    fn is_accepted_by(&self, patterns: &[String]) -> bool {
        let is_matched = |text: &String| patterns.iter().any(|pattern| matches(pattern, text));
        let mut major = self
            .paths
            .iter()
            .enumerate()
            .filter(|(rank, path)| *rank == 0 || !is_minor(path.bytes, self.bytes));
        self.held_by.iter().flatten().chain(&self.object).any(is_matched)
            || !self.paths.is_empty() && major.all(|(_, path)| path.stack.iter().any(is_matched))
    }
}

impl Report {
    /// Accepted findings are still shown, and no longer count for the verdict.
    pub(crate) fn accept(&mut self, patterns: &[String]) {
        let mut has_accepted = false;
        for finding in self.findings.iter_mut().chain(&mut self.undecided) {
            if finding.verdict() != Verdict::Clean && finding.is_accepted_by(patterns) {
                (finding.accepted, finding.verdict, has_accepted) = (true, Some(Verdict::Clean), true);
            }
        }
        if has_accepted {
            let best = if self.is_complete { Verdict::Clean } else { Verdict::Inconclusive };
            self.verdict =
                self.findings.iter().chain(&self.undecided).map(Finding::verdict).fold(best, Verdict::max);
            self.findings.sort_by_key(|finding| std::cmp::Reverse(finding.verdict()));
            self.rerun = self.rerun.filter(|_| self.verdict == Verdict::Inconclusive);
        }
    }
}
