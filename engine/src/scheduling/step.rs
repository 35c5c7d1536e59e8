//! What a step produced, in buffers that the next step reuses.

use std::ops::Range;

use plateau_models::{TokenId, Tokenizer};

use super::sequence::Sequence;
use super::text::TextStream;
use crate::batch::StepShape;
use crate::capacity::Capacity;
use crate::kernels::Rows;
use crate::request::{Event, Finish, MAX_STOP_BYTES, RequestId};
use crate::running::profile::Span;

/// An [`Event`] without its borrows.
struct Record {
    row: usize,
    request: RequestId,
    token: TokenId,
    generated: bool,
    text: Range<usize>,
    finish: Option<Finish>,
    stop_index: Option<usize>,
    cached_tokens: usize,
}

pub(crate) struct Outputs {
    records: Vec<Record>,
    text: String,
    /// The requests whose embeddings are complete, and those end to end.
    embedded: Vec<RequestId>,
    embeddings: Vec<f32>,
    pub embedding_len: usize,
}

impl Outputs {
    pub fn new(capacity: &Capacity, longest_piece: usize, embedding_len: usize) -> Self {
        Self {
            records: Vec::with_capacity(capacity.outputs),
            text: String::with_capacity(capacity.outputs * TextStream::burst(longest_piece, MAX_STOP_BYTES)),
            embedded: Vec::with_capacity(capacity.sequences),
            embeddings: Vec::with_capacity(capacity.sequences * embedding_len),
            embedding_len,
        }
    }

    pub fn clear(&mut self) {
        self.records.clear();
        self.text.clear();
        self.embedded.clear();
        self.embeddings.clear();
    }

    /// Reports the tokens that the sequence's rows of logits predict, up to one that ends it.
    pub fn take(&mut self, sequence: &mut Sequence, tokenizer: &Tokenizer) {
        if let Some(sum) = &sequence.embedding {
            sequence.finished = sequence.scheduled == sequence.pending();
            if sequence.finished {
                let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
                let length = if sequence.is_normalised { length } else { 1.0 };
                self.embedded.push(sequence.id);
                self.embeddings.extend(sum.iter().map(|value| value / length));
            }
            return;
        }
        for (row, position) in (sequence.first_row..).zip(sequence.outputs()) {
            let (generated, start) = (position + 1 >= sequence.prompt_len, self.text.len());
            let (finish, stop_index) =
                if generated { self.add_text(sequence, position + 1, tokenizer) } else { (None, None) };
            self.records.push(Record {
                row,
                request: sequence.id,
                token: sequence.tokens[position + 1],
                generated,
                text: start..self.text.len(),
                finish,
                stop_index,
                cached_tokens: sequence.cached_tokens,
            });
            if finish.is_some() {
                (sequence.finished, sequence.scheduled) = (true, position + 1 - sequence.computed);
                return;
            }
        }
    }

    /// Returns why the token at `position` ends its sequence, if it does, and at which stop string.
    fn add_text(
        &mut self,
        sequence: &mut Sequence,
        position: usize,
        tokenizer: &Tokenizer,
    ) -> (Option<Finish>, Option<usize>) {
        let token = sequence.tokens[position];
        let at_limit = (position + 1 == sequence.max_len).then_some(Finish::Length);
        let (piece, finish) = if tokenizer.ends().contains(&token) && !sequence.ignore_end {
            (&[][..], Some(Finish::EndToken))
        } else if sequence.spelled.contains(&token) {
            (tokenizer.spelling(token), at_limit)
        } else {
            (tokenizer.piece(token), at_limit)
        };
        let stop_index = sequence.text.push(piece, finish.is_some(), &mut self.text);
        (stop_index.map(|_| Finish::StopString).or(finish), stop_index)
    }
}

/// The result of [`Engine::step`](crate::Engine::step).
pub struct Step<'a> {
    /// Prompt tokens computed, not counting those that came from the prefix cache.
    pub prefill_tokens: usize,
    /// Tokens that decoding sequences got: one each, and the accepted guesses.
    pub decode_tokens: usize,
    /// Guesses that were tried, and those that turned out right.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    /// Sequences that took part.
    pub sequences: usize,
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
        outputs.records.iter().map(|record| Event {
            request: record.request,
            token: record.token,
            generated: record.generated,
            logits: logits.row(record.row),
            text: &outputs.text[record.text.clone()],
            finish: record.finish,
            stop_index: record.stop_index,
            cached_tokens: record.cached_tokens,
        })
    }

    /// The embeddings that the step completed, each of length 1, or a reranker's scores. Their requests have ended.
    pub fn embeddings(&self) -> impl Iterator<Item = (RequestId, &'a [f32])> + use<'a> {
        let Outputs { embedded, embeddings, embedding_len, .. } = self.outputs;
        embedded.iter().copied().zip(embeddings.chunks(*embedding_len))
    }
}
