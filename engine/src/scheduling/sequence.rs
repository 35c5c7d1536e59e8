//! A request in progress: its tokens, and the blocks that hold their keys and values.

use fastrand::Rng;
use plateau_models::TokenId;

use super::cache::{Cache, Holdings, Prefix, Progress};
use super::disk::{DiskCache, DiskProgress};
use super::draft_tokens::DraftTokens;
use super::text::TextStream;
use crate::batch::{Batch, Output};
use crate::capacity::BLOCK_TOKENS;
use crate::kernels::Rows;
use crate::pooling::Pooling;
use crate::request::{Request, RequestId};
use crate::sampler::{Sampler, Sampling};

/// What a sequence needs to know of the model.
#[derive(Clone, Copy)]
pub(crate) struct ModelTraits {
    /// The most bytes of text that one token stands for.
    pub longest_piece: usize,
    pub embedding_len: usize,
    pub has_windows: bool,
    pub is_encoder: bool,
}

/// Rows of a batch, and rows of logits.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub rows: usize,
    pub logits: usize,
}

impl std::ops::SubAssign for Room {
    fn sub_assign(&mut self, taken: Self) {
        (self.rows, self.logits) = (self.rows - taken.rows, self.logits - taken.logits);
    }
}

/// Every buffer has its final capacity from the start, so a step never grows one.
pub(crate) struct Sequence {
    pub id: RequestId,
    /// The prompt, then what has been generated, and last its draft.
    pub tokens: Vec<TokenId>,
    pub prompt_len: usize,
    /// The length at which it ends.
    pub max_len: usize,
    /// Tokens whose keys and values are in the cache, and how many more the current step adds.
    pub computed: usize,
    pub scheduled: usize,
    /// The first position whose output is still wanted.
    pub next_output: usize,
    /// The position after the last whose output is wanted.
    outputs_end: usize,
    /// The position at which its chunk of the current step must end, at the latest.
    pub chunk_end: usize,
    /// Whether its prompt must go through the model in one step, as in an encoder.
    pub is_indivisible: bool,
    second_text_start: usize,
    /// Its first row of logits in the current step.
    pub first_row: usize,
    pub draft: DraftTokens,
    pub cached_tokens: usize,
    pub finished: bool,
    /// It gets no rows while it waits for its next mask.
    pub is_paused: bool,
    pub holdings: Holdings,
    pub disk: DiskProgress,
    sampling: Sampling,
    pub mask: Option<Box<[u32]>>,
    rng: Rng,
    pub spelled: Vec<TokenId>,
    pub text: TextStream,
    pub ignore_end: bool,
    /// The sum of its hidden states so far, if those are its outputs and not logits.
    pub embedding: Option<Box<[f32]>>,
    /// Whether that is scaled to a length of 1 in the end. A reranker's scores are not.
    pub is_normalised: bool,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, model: ModelTraits) -> Self {
        let Request { prompt: mut tokens, max_tokens, sampling, .. } = request;
        let (prompt_len, max_len) = (tokens.len(), tokens.len() + max_tokens);
        let root = Prefix::root(request.cache_scope);
        let outputs = match request.embed {
            Some(Pooling::Mean) => 0..usize::MAX,
            None if request.score_prompt => 0..usize::MAX,
            Some(Pooling::Cls) => 0..1,
            Some(Pooling::Rank) if model.is_encoder => 0..1,
            _ => prompt_len - 1..usize::MAX,
        };
        let uses_prefix_cache = request.reuse_prefix && !model.is_encoder;
        tokens.reserve_exact(max_tokens);
        Self {
            id,
            tokens,
            prompt_len,
            max_len,
            computed: 0,
            scheduled: 0,
            next_output: outputs.start,
            outputs_end: outputs.end,
            chunk_end: usize::MAX,
            is_indivisible: model.is_encoder,
            second_text_start: request.second_text_start.unwrap_or(usize::MAX),
            first_row: 0,
            draft: DraftTokens::default(),
            cached_tokens: 0,
            finished: false,
            is_paused: false,
            holdings: Holdings::new(max_len, model.has_windows, root, uses_prefix_cache),
            disk: DiskProgress::new(request.cache_scope),
            rng: Rng::with_seed(sampling.seed),
            sampling,
            mask: request.mask,
            spelled: request.spelled,
            text: TextStream::new(request.stop, model.longest_piece),
            ignore_end: request.ignore_end,
            embedding: request.embed.map(|_| vec![0.0; model.embedding_len].into()),
            is_normalised: request.embed != Some(Pooling::Rank),
        }
    }

    /// Tokens that have yet to go through the model.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub fn is_decoding(&self) -> bool {
        self.pending() == 1 && self.tokens.len() > self.prompt_len
    }

    /// The positions that the current step has outputs for.
    pub fn outputs(&self) -> std::ops::Range<usize> {
        self.next_output..self.outputs_end.min(self.computed + self.scheduled)
    }

    pub fn progress(&self) -> Progress {
        let Self { prompt_len, computed, scheduled, .. } = *self;
        Progress {
            prompt: prompt_len,
            length: self.tokens.len(),
            computed,
            scheduled,
            drafts: self.draft.tokens,
        }
    }

    /// Adds as much of its prompt to the current step as `room` allows, and returns what that took.
    pub fn schedule_within(&mut self, room: Room) -> Room {
        if self.is_paused || self.is_indivisible && self.pending() > self.scheduled + room.rows {
            return Room { rows: 0, logits: 0 };
        }
        let (rows, logits) = (self.scheduled, self.logit_rows());
        self.scheduled = self.pending().min(rows + room.rows).min(self.chunk_end - self.computed);
        self.scheduled -= self.logit_rows().saturating_sub(logits + room.logits);
        Room { rows: self.scheduled - rows, logits: self.logit_rows() - logits }
    }

    pub fn logit_rows(&self) -> usize {
        if self.embedding.is_some() { 0 } else { self.outputs().len() }
    }

    /// Whether `leader` will publish the block that this needs next.
    pub fn trails(&self, leader: &Self) -> bool {
        let end = (self.computed / BLOCK_TOKENS + 1) * BLOCK_TOKENS;
        let (own, other) = (&self.holdings, &leader.holdings);
        let do_share = own.published.is_some() && other.published.is_some() && own.root == other.root;
        do_share && end <= self.next_output && leader.tokens.starts_with(&self.tokens[..end])
    }

    /// How many more guesses it can take. They stay within its last block, so they cost no other sequence anything.
    pub fn draft_room(&self) -> usize {
        let may_guess = self.pending() == 1 + self.draft.tokens
            && self.next_output == self.computed
            && self.computed >= self.prompt_len;
        let end = self.tokens.len().next_multiple_of(BLOCK_TOKENS).min(self.max_len - 1);
        if may_guess { end - self.tokens.len() } else { 0 }
    }

    /// Guesses that are held are dropped, since the next batch overwrites their logits.
    pub fn pause(&mut self) {
        self.tokens.truncate(self.tokens.len() - self.draft.tokens);
        self.draft.settle(0);
        self.is_paused = true;
    }

    pub fn guess(&mut self, token: TokenId) {
        self.tokens.push(token);
        (self.scheduled, self.draft.tokens) = (self.scheduled + 1, self.draft.tokens + 1);
    }

    /// Adds its scheduled tokens.
    pub fn add_to_batch(&mut self, batch: &mut Batch, cache: &mut Cache) {
        let (progress, start, end) = (self.progress(), self.computed, self.computed + self.scheduled);
        cache.reserve(&mut self.holdings, progress, batch);
        let blocks = [&self.holdings.history[..end.div_ceil(BLOCK_TOKENS)], &self.holdings.window];
        let output = if self.embedding.is_some() { Output::HiddenState } else { Output::Logits };
        batch.push(&self.tokens[start..end], start, (output, self.outputs()), blocks);
        let own_rows = batch.rows.iter_mut().rev().take(self.scheduled);
        own_rows
            .take_while(|row| row.position >= self.second_text_start)
            .for_each(|row| row.is_of_second_text = true);
    }

    /// Adds the last `count` of its scheduled tokens. A draft model has no pool for its windows.
    pub fn add_to_draft_batch(&self, batch: &mut Batch, count: usize, has_windows: bool) {
        let end = self.computed + self.scheduled;
        let blocks = &self.holdings.history[..end.div_ceil(BLOCK_TOKENS)];
        let output = (Output::Logits, end - usize::from(self.draft.confidence.is_some())..end);
        batch.push(
            &self.tokens[end - count..end],
            end - count,
            output,
            [blocks, if has_windows { blocks } else { &[] }],
        );
    }

    /// Whether the current step reaches its last token, and so gives it a new one.
    pub fn samples(&self) -> bool {
        self.scheduled == self.pending() && self.embedding.is_none()
    }

    /// Chooses tokens until one is not the guess in its place, and drops the guesses from there on.
    /// A mask is good for one token, so under one the guesses after a right one are held.
    pub fn select(&mut self, logits: &Rows, sampler: &mut Sampler) {
        let Self { sampling, mask, tokens, prompt_len, rng, .. } = self;
        for position in tokens.len() - self.draft.tokens..=tokens.len() {
            let logits = logits.row(self.first_row + position - 1 - self.next_output);
            let token =
                sampler.sample(logits, sampling, mask.as_deref(), &tokens[..position], *prompt_len, rng);
            if tokens.get(position) != Some(&token) {
                tokens.truncate(position);
                tokens.push(token);
                break;
            }
            if mask.is_some() {
                self.scheduled = 1;
                return self.draft.hold();
            }
        }
        let refused = self.computed + self.scheduled + 1 - tokens.len();
        self.scheduled -= refused;
        self.draft.settle(self.draft.tokens - refused);
    }

    /// Takes blocks until every token has a place. If there are too few, it takes none.
    pub fn grow(&mut self, cache: &mut Cache) -> bool {
        cache.grow(&mut self.holdings, self.tokens.len())
    }

    /// Skips ahead over what the prefix cache has, short of any position whose output is wanted.
    pub fn skip_cached(&mut self, cache: &mut Cache) {
        if let Some(end) = cache.resume(&mut self.holdings, &self.tokens[..self.next_output]) {
            if self.tokens.len() == self.prompt_len {
                self.cached_tokens += end - self.computed;
            }
            self.computed = end;
        }
    }

    /// Whether it could start, but more of its prompt is about to come from disk.
    pub fn waits_for(&mut self, disk: &mut DiskCache, cache: &mut Cache) -> bool {
        cache.has_room(&self.holdings, self.tokens.len())
            && disk.holds_back(
                self.id,
                &mut self.disk,
                &self.holdings,
                &self.tokens[..self.next_output],
                cache,
            )
    }

    /// Ends its part in a step, of which it keeps the tokens that are still scheduled.
    pub fn commit(&mut self, cache: &mut Cache) {
        self.computed += std::mem::take(&mut self.scheduled);
        self.next_output = self.next_output.max(self.computed);
        let progress = self.progress();
        cache.commit(&mut self.holdings, &self.tokens, progress);
    }

    /// Gives back all that it holds. It can run again later, and will compute the same results.
    pub fn release(&mut self, cache: &mut Cache) {
        cache.release(&mut self.holdings);
        self.computed = 0;
        if self.tokens.len() == self.prompt_len {
            self.cached_tokens = 0;
        }
    }
}
