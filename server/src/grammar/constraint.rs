//! A grammar's state within one answer, and what that may cost.

use std::time::Duration;

use llguidance::Matcher;
use plateau_models::TokenId;
use rustix::time::{ClockId, clock_gettime};

use super::unusable;
use crate::budget::Lease;
use crate::error::ApiError;
use crate::heap::Heap;

/// A mask takes about a millisecond of a core that the engine could use, but for an ambiguous grammar
/// the time grows with the cube of the answer's length. So a grammar earns time with each token, and can save some.
const TIME_PER_TOKEN: Duration = Duration::from_millis(25);
const SAVED_TIME: Duration = Duration::from_millis(500);

/// Clones share their lexer.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    field: &'static str,
    heap: Heap,
    pub first_mask: Box<[u32]>,
    /// Whether a `oneOf` is followed as if it were an `anyOf`.
    pub has_loose_one_of: bool,
    /// The heap that compiling left.
    pub bytes: usize,
    /// What has been paid for and freed since.
    credit: i64,
    time_left: Duration,
}

/// A busy machine does not make it run faster.
fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("it starts at zero")
}

impl Constraint {
    pub(super) fn start(
        field: &'static str,
        heap: Heap,
        compile: impl FnOnce() -> Matcher,
    ) -> Result<Self, ApiError> {
        let (compiled, bytes) = heap.weigh(|| {
            let mut matcher = compile();
            matcher.compute_mask_or_eos().map(|mask| (matcher, mask.as_slice().into()))
        });
        let (mut matcher, first_mask) = compiled.map_err(|cause| unusable(field, cause))?;
        Ok(Self {
            has_loose_one_of: matcher.grammar_warnings().iter().any(|warning| warning.contains("oneOf")),
            matcher,
            field,
            heap,
            first_mask,
            bytes: bytes.max(0) as usize,
            credit: 0,
            time_left: SAVED_TIME,
        })
    }

    /// A copy for one more choice, paid for.
    pub fn fork(&self, lease: &Lease) -> Result<Self, ApiError> {
        let (mut fork, bytes) = self.heap.weigh(|| self.clone());
        fork.pay(bytes, lease).map(|()| fork)
    }

    /// Takes the token that was generated, and gives the mask for the next.
    pub fn advance(&mut self, token: TokenId, lease: &Lease) -> Result<Box<[u32]>, ApiError> {
        let (began, mut next) = (thread_cpu_time(), self.first_mask.clone());
        let (outcome, bytes) = self.heap.weigh(|| {
            let mask = self.matcher.consume_token(token.0).and_then(|()| self.matcher.compute_mask_or_eos());
            mask.map(|mask| next.copy_from_slice(mask.as_slice()))
        });
        outcome.map_err(|cause| unusable(self.field, cause))?;
        let time_left =
            (self.time_left + TIME_PER_TOKEN).min(SAVED_TIME).checked_sub(thread_cpu_time() - began);
        self.time_left = time_left
            .ok_or_else(|| unusable(self.field, "it is too slow to follow, as ambiguous grammars are"))?;
        self.pay(bytes, lease).map(|()| next)
    }

    fn pay(&mut self, bytes: i64, lease: &Lease) -> Result<(), ApiError> {
        let owed = (bytes - self.credit).max(0);
        self.credit += owed - bytes;
        lease.spend(owed as usize)
    }
}
