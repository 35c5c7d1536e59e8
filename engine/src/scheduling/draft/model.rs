//! A small model that guesses for the large one.
//!
//! It is given every row that the large one is, and keeps its keys and values under the same block numbers. So it
//! needs no scheduler, and a prefix that is cached for one is cached for both.

use plateau_models::{Blueprint, Model, TokenId, Tokenizer};

use crate::batch::Batch;
use crate::capacity::Capacity;
use crate::error::{Error, Result};
use crate::kernels::Kernels;
use crate::memory::Memory;
use crate::options::Options;
use crate::running::new_runner;
use crate::running::runner::{Loading, Runner};
use crate::scheduling::scheduler::Scheduler;

/// A draft ends where the model's own estimate that all of it is right falls below this.
const LEAST_CONFIDENCE: f32 = 0.3;
/// A logit so far below the top adds nothing to a softmax.
const NEGLIGIBLE: f32 = 12.0;

pub(crate) struct DraftModel {
    pub runner: Box<dyn Runner>,
    has_windows: bool,
    batch: Batch,
    /// The tokens that both models have. Their embeddings are padded to different sizes.
    vocab: usize,
}

impl DraftModel {
    pub fn new(
        memory: &mut Memory,
        blueprint: &Blueprint,
        options: &Options,
        capacity: Capacity,
        loading: Option<Loading>,
    ) -> Result<Self> {
        if blueprint.config.recurrent_layers().next().is_some() {
            return Err(Error::UnfitDraft("it has recurrent layers"));
        }
        if !blueprint.config.generates() {
            return Err(Error::UnfitDraft("it is an encoder or a reranker"));
        }
        let options = Options {
            kv_type: options.kv_type.for_draft(&blueprint.config),
            profile: false,
            ..options.clone()
        };
        let capacity =
            Capacity { window_blocks: capacity.blocks, window: blueprint.config.window(), ..capacity };
        let batch = Batch::with_capacity(loading.as_ref().map(|_| &capacity));
        let mut runner = new_runner(memory, blueprint, &options, &capacity, loading, |_| {})?;
        runner.prepare(&mut |_| {})?;
        Ok(Self {
            batch,
            runner,
            has_windows: capacity.window.is_some(),
            vocab: blueprint.config.vocab.min(capacity.vocab),
        })
    }

    /// Control tokens may differ: a wrong guess costs only time.
    pub fn check(draft: &Model, main: &Tokenizer) -> Result<()> {
        let own = draft.tokenizer();
        let differs = |token: &TokenId| {
            let [a, b] = [own.piece(*token), main.piece(*token)];
            a != b && !a.is_empty() && !b.is_empty()
        };
        let common = own.len().min(main.len());
        match (0..common as u32).map(TokenId).filter(differs).count() + own.len().abs_diff(main.len()) {
            others if others > common / 100 => Err(Error::OtherVocabulary { others, tokens: main.len() }),
            _ => Ok(()),
        }
    }

    /// Runs the scheduled rows, and then lets the sequences that have a `confidence` take turns at `spare` rows.
    pub fn extend(&mut self, scheduler: &mut Scheduler, mut spare: usize, kernels: &mut Kernels) {
        self.batch.clear();
        for sequence in scheduler.scheduled() {
            sequence.add_to_draft_batch(&mut self.batch, sequence.scheduled, self.has_windows);
        }
        while !self.batch.rows.is_empty() {
            self.batch.rows.iter_mut().for_each(|row| row.token.0 = row.token.0.min(self.vocab as u32 - 1));
            self.runner.run(&mut self.batch, kernels, &mut |_| {});
            self.batch.clear();
            for (row, sequence) in
                scheduler.scheduled().filter(|sequence| sequence.draft.confidence.is_some()).enumerate()
            {
                let (token, probability) = likeliest(&self.runner.logits().row(row)[..self.vocab]);
                let so_far = sequence.draft.confidence.take().unwrap_or(0.0) * probability;
                if spare > 0 && so_far >= LEAST_CONFIDENCE {
                    spare -= 1;
                    sequence.guess(token);
                    sequence.draft.confidence = (spare > 0 && sequence.draft_room() > 0).then_some(so_far);
                    sequence.add_to_draft_batch(&mut self.batch, 1, self.has_windows);
                }
            }
        }
    }
}

/// The token with the largest logit, and its probability.
fn likeliest(logits: &[f32]) -> (TokenId, f32) {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f32 =
        logits.iter().filter(|logit| **logit > top - NEGLIGIBLE).map(|logit| (logit - top).exp()).sum();
    (TokenId(logits.iter().position(|logit| *logit == top).unwrap_or(0) as u32), total.recip())
}
