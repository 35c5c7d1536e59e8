//! What a step produced, in buffers that the next step reuses.

use std::ops::Range;

use plateau_models::{TokenId, Tokenizer};

use crate::kernels::Rows;
use crate::request::MAX_STOP_BYTES;
use crate::sampler::Sampler;
use crate::sequence::Sequence;
use crate::text::TextStream;
use crate::{Event, Finish, RequestId, Span, StepShape};

/// An [`Event`] without its borrows. The n-th belongs to the n-th row of logits.
struct Record {
    request: RequestId,
    token: TokenId,
    generated: bool,
    text: Range<usize>,
    finish: Option<Finish>,
    cached_tokens: usize,
}

pub(crate) struct Outputs {
    records: Vec<Record>,
    text: String,
}

impl Outputs {
    pub fn with_capacity(rows: usize, longest_piece: usize) -> Self {
        let text = String::with_capacity(rows * TextStream::burst(longest_piece, MAX_STOP_BYTES));
        Self { records: Vec::with_capacity(rows), text }
    }

    pub fn clear(&mut self) {
        self.records.clear();
        self.text.clear();
    }

    /// Takes the sequence's rows of logits: reports the prompt tokens they predict, or samples the next.
    pub fn take(
        &mut self,
        sequence: &mut Sequence,
        logits: &Rows,
        sampler: &mut Sampler,
        tokenizer: &Tokenizer,
    ) {
        for position in sequence.outputs() {
            let (known, start) = (sequence.tokens.get(position + 1).copied(), self.text.len());
            let (token, finish) = match known {
                Some(token) => (token, None),
                None => self.generate(sequence, logits.row(self.records.len()), sampler, tokenizer),
            };
            sequence.finished = finish.is_some();
            let (request, cached_tokens, text) =
                (sequence.id, sequence.cached_tokens, start..self.text.len());
            self.records.push(Record {
                request,
                token,
                generated: known.is_none(),
                text,
                finish,
                cached_tokens,
            });
        }
    }

    fn generate(
        &mut self,
        sequence: &mut Sequence,
        logits: &[f32],
        sampler: &mut Sampler,
        tokenizer: &Tokenizer,
    ) -> (TokenId, Option<Finish>) {
        let token = sampler.sample(
            logits,
            &sequence.sampling,
            &sequence.tokens,
            sequence.prompt_len,
            &mut sequence.rng,
        );
        sequence.tokens.push(token);
        let (piece, finish) = match tokenizer.ends().contains(&token) && !sequence.ignore_end {
            true => (&[][..], Some(Finish::EndToken)),
            false => (
                tokenizer.piece(token),
                (sequence.tokens.len() == sequence.max_len).then_some(Finish::Length),
            ),
        };
        let stopped = sequence.text.push(piece, finish.is_some(), &mut self.text);
        (token, if stopped { Some(Finish::StopString) } else { finish })
    }
}

/// The result of [`Engine::step`](crate::Engine::step).
pub struct Step<'a> {
    /// Prompt tokens computed, not counting those that came from the prefix cache.
    pub prefill_tokens: usize,
    /// Sequences that fed back a token they had generated.
    pub decode_tokens: usize,
    pub shape: StepShape,
    /// The time of each operation, if [`Options::profile`](crate::Options::profile) is set.
    pub spans: &'a [Span],
    pub(crate) outputs: &'a Outputs,
    pub(crate) logits: &'a Rows,
}

impl<'a> Step<'a> {
    /// The step's tokens, in the order that their requests started.
    pub fn events(&self) -> impl Iterator<Item = Event<'a>> + use<'a> {
        let (outputs, logits) = (self.outputs, self.logits);
        outputs.records.iter().enumerate().map(|(row, record)| Event {
            request: record.request,
            token: record.token,
            generated: record.generated,
            logits: logits.row(row),
            text: &outputs.text[record.text.clone()],
            finish: record.finish,
            cached_tokens: record.cached_tokens,
        })
    }
}
