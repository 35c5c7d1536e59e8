//! A sequence's draft in the current step, and how its last ones fared.

/// Drafts that may be refused in a row before a rest, and the doublings of that rest.
const FREE_REFUSALS: u32 = 2;
const MOST_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub(crate) struct DraftTokens {
    /// How many of the sequence's last tokens are guesses. They outlive a step only while they are held.
    pub tokens: usize,
    /// A guess was right, and its logits wait for the next mask.
    pub is_held: bool,
    /// While a draft model is adding to them, its estimate that all are right.
    pub confidence: Option<f32>,
    refusals: u32,
    rest: u32,
}

impl DraftTokens {
    /// Whether it goes without a draft in this step.
    pub fn rests(&mut self) -> bool {
        self.rest.checked_sub(1).inspect(|rest| self.rest = *rest).is_some()
    }

    /// Accepts the first guess, and keeps the others for the next step.
    pub fn hold(&mut self) {
        *self = Self { tokens: self.tokens - 1, is_held: true, ..Self::default() };
    }

    pub fn settle(&mut self, accepted: usize) {
        let was_held = std::mem::take(&mut self.is_held);
        if std::mem::take(&mut self.tokens) > 0 {
            self.refusals = if accepted > 0 || was_held { 0 } else { self.refusals + 1 };
            self.rest = (1 << self.refusals.saturating_sub(FREE_REFUSALS).min(MOST_DOUBLINGS)) - 1;
        }
    }
}
