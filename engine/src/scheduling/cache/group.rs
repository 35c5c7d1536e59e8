//! What the scheduler asks of each kind of cache besides the full history.

use plateau_models::TokenId;

use super::blocks::{BlockPool, Prefix};
use crate::batch::Batch;
use crate::capacity::{BLOCK_TOKENS, BlockId, CacheKind};

/// A cache that some of a model's layers share. It is sized so that a running sequence always finds room in it, and it
/// finds what it has cached by the names that the history gives to prefixes.
pub(crate) trait CacheGroup: Send + Sync {
    fn kind(&self) -> CacheKind;

    /// It has each entry under the name of the prefix that the entry's block ends, and that block's tokens.
    fn pool(&mut self) -> &mut BlockPool;

    /// Adds to the batch what the runner has yet to do before the pool's entries are as their names say.
    fn add_updates(&mut self, _batch: &mut Batch) {}

    /// The first block whose entry a sequence needs, to go on after its first `blocks`.
    fn first_needed(&self, blocks: usize) -> usize;

    /// Whether it has the entry of a block.
    fn contains(&self, block: NamedBlock) -> bool;

    /// Gives a sequence the entry of one of the `blocks` that it skips, if it needs that. They come in order.
    fn share(&mut self, own: &mut Holdings, block: NamedBlock, blocks: usize);

    /// The position at which the sequence's next chunk must end, at the latest.
    fn chunk_end(&self, _own: &Holdings, _progress: Progress) -> usize {
        usize::MAX
    }

    /// Makes room for the sequence's scheduled tokens, which are the next to go into the batch.
    fn reserve(&mut self, own: &mut Holdings, progress: Progress, batch: &mut Batch);

    /// Offers a block that the sequence has just filled to the prefix cache.
    fn publish(&mut self, own: &mut Holdings, block: NamedBlock, progress: Progress);

    /// Keeps what the sequence has computed, and rolls back the draft tokens beyond that.
    fn commit(&mut self, own: &mut Holdings, progress: Progress);

    fn release(&mut self, own: &mut Holdings);
}

/// A full block of a sequence, and the name of the prefix that it ends.
#[derive(Clone, Copy)]
pub(crate) struct NamedBlock<'a> {
    pub index: usize,
    pub name: Prefix,
    /// The block's tokens, and any after them.
    pub tokens: &'a [TokenId],
}

/// How far a sequence has come, in tokens.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    pub prompt: usize,
    pub length: usize,
    pub computed: usize,
    /// Those of the current step, and how many of them are drafts.
    pub scheduled: usize,
    pub drafts: usize,
}

/// What one sequence holds in each cache. Every list has its final capacity from the start.
pub(crate) struct Holdings {
    pub history: Vec<BlockId>,
    /// What its first block follows. Only sequences with the same root share anything.
    pub root: Prefix,
    /// How many blocks are in the prefix cache, and what they spell. `None` if it does not take part.
    pub published: Option<(usize, Prefix)>,
    /// The block at which it parts from what the history had, if another cache kept it from skipping nearly that far.
    pub branch_point: Option<usize>,
    /// One for each block so far. The first `left_behind` are no longer its own, and are masked.
    pub window: Vec<BlockId>,
    pub left_behind: usize,
    pub state: StateHoldings,
}

#[derive(Default)]
pub(crate) struct StateHoldings {
    /// It gets one with its first rows.
    pub slot: Option<usize>,
    /// A checkpoint that it holds until its next rows start from that.
    pub restores: Option<BlockId>,
    /// The position that the state is at, and the numbers in the last batch of the draft tokens that follow.
    pub position: usize,
    pub drafts: std::ops::Range<usize>,
    /// Its last two checkpoints from decoding, the older first.
    pub recent: [Option<(BlockId, Prefix)>; 2],
}

impl Holdings {
    pub fn new(max_len: usize, has_windows: bool, root: Prefix, uses_prefix_cache: bool) -> Self {
        let blocks = max_len.div_ceil(BLOCK_TOKENS);
        Self {
            history: Vec::with_capacity(blocks),
            root,
            published: uses_prefix_cache.then_some((0, root)),
            branch_point: None,
            window: Vec::with_capacity(if has_windows { blocks } else { 0 }),
            left_behind: 0,
            state: StateHoldings::default(),
        }
    }
}
