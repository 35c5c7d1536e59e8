//! What a step produced, in buffers that the next step reuses.

use std::ops::Range;

use plateau_models::{TokenId, Tokenizer};

use crate::kernels::Rows;
use crate::options::Capacity;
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

    /// Takes the sequence's rows of logits: reports the prompt tokens they predict, or samples the next.
    pub fn take(
        &mut self,
        sequence: &mut Sequence,
        logits: &Rows,
        sampler: &mut Sampler,
        tokenizer: &Tokenizer,
    ) {
        if let Some(sum) = &sequence.embedding {
            sequence.finished = sequence.scheduled == sequence.pending();
            if sequence.finished {
                let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
                self.embedded.push(sequence.id);
                self.embeddings.extend(sum.iter().map(|value| value / length));
            }
            return;
        }
        for position in sequence.outputs() {
            let (known, start) = (sequence.tokens.get(position + 1).copied(), self.text.len());
            let token = known.unwrap_or_else(|| sequence.sample(logits.row(self.records.len()), sampler));
            let (finish, stop_index) =
                if known.is_some() { (None, None) } else { self.add_text(sequence, token, tokenizer) };
            sequence.finished = finish.is_some();
            self.records.push(Record {
                request: sequence.id,
                token,
                generated: known.is_none(),
                text: start..self.text.len(),
                finish,
                stop_index,
                cached_tokens: sequence.cached_tokens,
            });
        }
    }

    /// Returns why the token ends its sequence, if it does, and at which stop string.
    fn add_text(
        &mut self,
        sequence: &mut Sequence,
        token: TokenId,
        tokenizer: &Tokenizer,
    ) -> (Option<Finish>, Option<usize>) {
        let at_limit = (sequence.tokens.len() == sequence.max_len).then_some(Finish::Length);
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
    /// Sequences that fed back a token they had generated.
    pub decode_tokens: usize,
    /// Sequences that had rows in the batch.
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
        outputs.records.iter().enumerate().map(|(row, record)| Event {
            request: record.request,
            token: record.token,
            generated: record.generated,
            logits: logits.row(row),
            text: &outputs.text[record.text.clone()],
            finish: record.finish,
            stop_index: record.stop_index,
            cached_tokens: record.cached_tokens,
        })
    }

    /// The embeddings that the step completed, each of length 1. Their requests have ended.
    pub fn embeddings(&self) -> impl Iterator<Item = (RequestId, &'a [f32])> + use<'a> {
        let Outputs { embedded, embeddings, embedding_len, .. } = self.outputs;
        embedded.iter().copied().zip(embeddings.chunks(*embedding_len))
    }
}
