//! A request in progress: its tokens, and the blocks that hold their keys and values.

use fastrand::Rng;
use plateau_models::TokenId;

use super::cache::blocks::{BlockPool, Prefix};
use super::cache::window::{WindowBlocks, WindowPool};
use super::draft_tokens::DraftTokens;
use super::text::TextStream;
use crate::batch::{Batch, Output};
use crate::capacity::{BLOCK_TOKENS, BlockId};
use crate::kernels::Rows;
use crate::pooling::Pooling;
use crate::request::{Request, RequestId};
use crate::sampler::{Sampler, Sampling};

pub(crate) struct Pools {
    /// It decides which sequences run. In a model whose layers all have windows, its blocks are only names.
    pub main: BlockPool,
    pub windows: Option<WindowPool>,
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
    /// Its first row of logits in the current step.
    pub first_row: usize,
    pub draft: DraftTokens,
    pub cached_tokens: usize,
    pub finished: bool,
    /// It gets no rows while it waits for its next mask.
    pub is_paused: bool,
    pub blocks: Vec<BlockId>,
    pub in_windows: WindowBlocks,
    /// How many blocks are in the prefix cache, and what they spell. `None` if it does not take part.
    published: Option<(usize, Prefix)>,
    root: Prefix,
    sampling: Sampling,
    pub mask: Option<Box<[u32]>>,
    rng: Rng,
    pub spelled: Vec<TokenId>,
    pub text: TextStream,
    pub ignore_end: bool,
    /// The sum of its hidden states so far, if those are its outputs and not logits.
    pub embedding: Option<Box<[f32]>>,
}

impl Sequence {
    pub fn new(
        id: RequestId,
        request: Request,
        longest_piece: usize,
        embedding_len: usize,
        has_windows: bool,
    ) -> Self {
        let Request { prompt: mut tokens, max_tokens, sampling, .. } = request;
        let (prompt_len, max_len) = (tokens.len(), tokens.len() + max_tokens);
        let root = Prefix::root(request.cache_scope);
        let wants_all = request.embed.map_or(request.score_prompt, |pooling| pooling == Pooling::Mean);
        tokens.reserve_exact(max_tokens);
        Self {
            id,
            tokens,
            prompt_len,
            max_len,
            computed: 0,
            scheduled: 0,
            next_output: if wants_all { 0 } else { prompt_len - 1 },
            first_row: 0,
            draft: DraftTokens::default(),
            cached_tokens: 0,
            finished: false,
            is_paused: false,
            blocks: Vec::with_capacity(max_len.div_ceil(BLOCK_TOKENS)),
            in_windows: WindowBlocks::with_capacity(
                usize::from(has_windows) * max_len.div_ceil(BLOCK_TOKENS),
            ),
            published: request.reuse_prefix.then_some((0, root)),
            root,
            rng: Rng::with_seed(sampling.seed),
            sampling,
            mask: request.mask,
            spelled: request.spelled,
            text: TextStream::new(request.stop, longest_piece),
            ignore_end: request.ignore_end,
            embedding: request.embed.map(|_| vec![0.0; embedding_len].into()),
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
        self.next_output..self.computed + self.scheduled
    }

    /// Adds as much of its prompt to the current step as `room` allows, and returns what that took.
    pub fn schedule_within(&mut self, room: Room) -> Room {
        if self.is_paused {
            return Room { rows: 0, logits: 0 };
        }
        let (rows, logits) = (self.scheduled, self.logit_rows());
        self.scheduled = self.pending().min(rows + room.rows);
        self.scheduled -= self.logit_rows().saturating_sub(logits + room.logits);
        Room { rows: self.scheduled - rows, logits: self.logit_rows() - logits }
    }

    pub fn logit_rows(&self) -> usize {
        if self.embedding.is_some() { 0 } else { self.outputs().len() }
    }

    /// Whether `leader` will publish the block that this needs next.
    pub fn trails(&self, leader: &Self) -> bool {
        let end = (self.computed / BLOCK_TOKENS + 1) * BLOCK_TOKENS;
        let do_share = self.published.is_some() && leader.published.is_some() && self.root == leader.root;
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

    /// Adds the last `count` of its scheduled tokens. A draft model has no pool for its windows.
    pub fn add_to_draft_batch(&self, batch: &mut Batch, count: usize, has_windows: bool) {
        let end = self.computed + self.scheduled;
        let blocks = &self.blocks[..end.div_ceil(BLOCK_TOKENS)];
        let output = (Output::Logits, usize::from(self.draft.confidence.is_some()));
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
    pub fn reserve(&mut self, pool: &mut BlockPool) -> bool {
        let missing = self.tokens.len().div_ceil(BLOCK_TOKENS) - self.blocks.len();
        let fits = missing <= pool.free();
        if fits {
            self.blocks.extend((0..missing).map_while(|_| pool.allocate()));
        }
        fits
    }

    /// How many of its blocks the prefix cache can stand in for, short of any position whose output is wanted.
    fn cached_blocks(&self, Pools { main, windows }: &Pools) -> usize {
        let Some((mut count, mut prefix)) = self.published else { return 0 };
        let (mut best, mut first_in_windows) = (count, 0);
        while (count + 1) * BLOCK_TOKENS <= self.next_output
            && let tokens = &self.tokens[count * BLOCK_TOKENS..]
            && let Some((_, name)) = main.find(prefix, tokens)
        {
            (count, prefix) = (count + 1, name);
            if windows.as_ref().is_some_and(|windows| windows.blocks.find(name, tokens).is_none()) {
                first_in_windows = count;
            }
            if windows
                .as_ref()
                .is_none_or(|windows| windows.first_block(count * BLOCK_TOKENS) >= first_in_windows)
            {
                best = count;
            }
        }
        best
    }

    /// Skips ahead over blocks that the prefix cache has.
    pub fn skip_cached(&mut self, pools: &mut Pools) {
        let (cached, Pools { main, windows }) = (self.cached_blocks(pools), pools);
        windows.iter_mut().for_each(|windows| self.in_windows.move_to(cached * BLOCK_TOKENS, windows));
        while let Some((count, prefix)) = self.published.filter(|(count, _)| *count < cached) {
            let tokens = &self.tokens[count * BLOCK_TOKENS..];
            let (block, prefix) = main.share(prefix, tokens).expect("it was found");
            match self.blocks.get_mut(count) {
                Some(own) => main.release(std::mem::replace(own, block)),
                None => self.blocks.push(block),
            }
            windows.iter_mut().for_each(|windows| self.in_windows.share(count, prefix, tokens, windows));
            let end = (count + 1) * BLOCK_TOKENS;
            if self.tokens.len() == self.prompt_len {
                self.cached_tokens += end - self.computed;
            }
            (self.computed, self.published) = (end, Some((count + 1, prefix)));
        }
    }

    /// Offers its newly filled blocks to the prefix cache, and gives back those that its window has left.
    pub fn publish(&mut self, Pools { main, windows }: &mut Pools) {
        while let Some((count, prefix)) = self.published
            && (count + 1) * BLOCK_TOKENS <= self.computed
        {
            let tokens = &self.tokens[count * BLOCK_TOKENS..];
            let (block, prefix) = main.publish(self.blocks[count], prefix, tokens);
            windows.iter_mut().for_each(|windows| self.in_windows.publish(count, prefix, tokens, windows));
            (self.blocks[count], self.published) = (block, Some((count + 1, prefix)));
        }
        windows.iter_mut().for_each(|windows| self.in_windows.move_to(self.computed, windows));
    }

    /// Gives every block back. It can run again later, and will compute the same results.
    pub fn release(&mut self, Pools { main, windows }: &mut Pools) {
        // Last first, so that a cached prefix is evicted from its end.
        self.blocks.drain(..).rev().for_each(|block| main.release(block));
        windows.iter_mut().for_each(|windows| self.in_windows.release(windows));
        self.computed = 0;
        self.published = self.published.map(|_| (0, self.root));
        if self.tokens.len() == self.prompt_len {
            self.cached_tokens = 0;
        }
    }
}
