//! What became of the requests sent to a server.

use super::reply::{Failure, Reply};
use crate::report::{Finding, Requests};
use crate::units::{count, number};
use crate::workload::Job;

/// Failures are rare if no more than one request in this many fails.
const RARE: u64 = 20;

#[derive(Default)]
pub(super) struct Tally {
    pub requests: Requests,
    /// The first failure, and how many requests had ended before it.
    first_failure: Option<(u64, Failure)>,
}

impl Tally {
    pub fn total(&self) -> u64 {
        self.requests.completed + self.requests.hung_up + self.requests.failed
    }

    /// A request that failed has an empty reply.
    pub fn count(&mut self, job: &Job, outcome: Result<Reply, Failure>) -> Reply {
        match outcome {
            Ok(reply) => {
                let Requests { completed, hung_up, .. } = &mut self.requests;
                *if job.cancel.is_some() { hung_up } else { completed } += 1;
                reply
            }
            Err(failure) => {
                self.fail(failure);
                Reply::default()
            }
        }
    }

    /// Counts a request that will not be waited for any longer, and describes the failures.
    pub fn give_up(&mut self, message: String) -> String {
        self.fail(Failure { status: None, message });
        self.failures().unwrap_or_default()
    }

    fn fail(&mut self, failure: Failure) {
        self.first_failure.get_or_insert((self.total(), failure));
        self.requests.failed += 1;
    }

    pub fn are_failures_rare(&self) -> bool {
        self.requests.failed * RARE <= self.total()
    }

    pub fn failures(&self) -> Option<String> {
        let (before, Failure { message, .. }) = self.first_failure.as_ref()?;
        let failed = count(self.requests.failed, "request");
        Some(format!("{failed} failed, beginning with request {}: {message}", number(before + 1)))
    }

    /// Why the server blamed the load itself, if it served none of it.
    pub fn refusal(&self) -> Option<&str> {
        match &self.first_failure {
            Some((0, Failure { status: Some(400..=499), message })) if self.requests.completed == 0 => {
                Some(message)
            }
            _ => None,
        }
    }

    /// Failures that began after the server had answered.
    pub fn finding(&self) -> Option<Finding> {
        let before = self.first_failure.as_ref().map(|first| first.0).filter(|before| *before > 0)?;
        Some(Finding::of_failures(self.failures()?, before))
    }
}
