//! The sizes that every part of an engine is built for, and the blocks that its KV cache is made of.

/// Tokens in a block of the KV cache.
pub const BLOCK_TOKENS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct BlockId(pub u32);

impl BlockId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The kinds of cache, each with a pool of entries: blocks of the full history, blocks of the windows, and checkpoints of the
/// recurrent states.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CacheKind {
    History,
    Window,
    State,
}

impl CacheKind {
    pub const ALL: [Self; 3] = [Self::History, Self::Window, Self::State];
}

/// The bounds that buffers are sized by.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Capacity {
    pub sequences: usize,
    pub blocks: usize,
    /// The size of the model's window, if it has one, and the blocks of the layers that have it.
    pub window: Option<usize>,
    pub window_blocks: usize,
    /// How many recurrent states the prefix cache can keep, if the model has any.
    pub checkpoints: Option<usize>,
    /// Draft tokens in a batch.
    pub drafts: usize,
    /// Rows of a batch, and how many of them can have logits.
    pub rows: usize,
    pub outputs: usize,
    /// Positions in one sequence.
    pub longest: usize,
    pub vocab: usize,
    pub threads: usize,
    /// The most threads that work is cut for.
    pub width: usize,
}

impl Capacity {
    /// The running sequences have the first slots, and the checkpoints the rest.
    pub fn state_slots(&self) -> usize {
        self.checkpoints.map_or(0, |checkpoints| self.sequences + checkpoints)
    }
}
