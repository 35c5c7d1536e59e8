//! Speculation: guesses at the next tokens of decoding sequences, for the rows of a step that would go unused.
//!
//! A guess is kept only if the sequence's own sampler then chooses that token, from logits that are the same to the
//! bit. So guesses decide how many steps an answer takes, and nothing else.

mod lookup;
mod model;

pub(crate) use model::DraftModel;
use plateau_models::Config;

use crate::kernels::Kernels;
use crate::scheduling::scheduler::Scheduler;

pub(crate) struct Drafter {
    /// A step is filled up to so many rows.
    rows: usize,
    /// The shortest repeat that is worth a guess. Each token that it has more is worth two.
    shortest: usize,
    pub model: Option<DraftModel>,
}

impl Drafter {
    pub fn new(config: &Config, rows: usize, model: Option<DraftModel>) -> Self {
        // A further row costs a dense model little, but has experts of its own to be read.
        Self { rows, shortest: if config.experts().is_some() { 6 } else { 3 }, model }
    }

    /// Adds guesses to the scheduled sequences, and returns how many.
    pub fn propose(&mut self, scheduler: &mut Scheduler, kernels: &mut Kernels) -> usize {
        let mut spare =
            self.rows.saturating_sub(scheduler.scheduled().map(|sequence| sequence.scheduled).sum());
        let share = spare.div_ceil(scheduler.scheduled().count().max(1));
        for sequence in scheduler.scheduled() {
            let room = sequence.draft_room().min(share).min(spare);
            if room == 0 || sequence.draft.rests() {
                continue;
            }
            // A model guesses better than the shortest repeats do.
            let shortest = self.shortest + 2 * usize::from(self.model.is_some());
            match lookup::repeat(&sequence.tokens).filter(|(length, _)| *length >= shortest) {
                Some((length, next)) => {
                    let count = room.min(1 + 2 * (length - self.shortest));
                    (next..next + count).for_each(|position| sequence.guess(sequence.tokens[position]));
                    spare -= count;
                }
                None => sequence.draft.confidence = self.model.as_ref().map(|_| 1.0),
            }
        }
        self.model.iter_mut().for_each(|model| model.extend(scheduler, spare, kernels));
        scheduler.scheduled().map(|sequence| sequence.draft.tokens).sum()
    }
}
