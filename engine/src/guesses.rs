//! A sequence's draft in the current step, and how its last ones fared.

/// Drafts that may be refused in a row before a rest, and the doublings of that rest.
const FREE_REFUSALS: u32 = 2;
const MOST_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub(crate) struct Guesses {
    /// How many of the sequence's last tokens are guesses. None outlives a step.
    pub tokens: usize,
    /// While a draft model is adding to them, its estimate that all are right.
    pub confidence: Option<f32>,
    refusals: u32,
    rest: u32,
}

impl Guesses {
    /// Whether it goes without a draft in this step.
    pub fn rests(&mut self) -> bool {
        self.rest.checked_sub(1).inspect(|rest| self.rest = *rest).is_some()
    }

    pub fn settle(&mut self, accepted: usize) {
        if std::mem::take(&mut self.tokens) > 0 {
            self.refusals = if accepted > 0 { 0 } else { self.refusals + 1 };
            self.rest = (1 << self.refusals.saturating_sub(FREE_REFUSALS).min(MOST_DOUBLINGS)) - 1;
        }
    }
}
