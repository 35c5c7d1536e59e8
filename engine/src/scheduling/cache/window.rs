//! A sequence's blocks in the layers that attend to a window. They have a pool of their own, to which they go
//! back as the window moves on.
//!
//! That pool is sized so that it never runs dry. Its blocks are found again by the names that the main pool has
//! given to the same prefixes, so a prompt can be resumed only where its whole window is still there.

use plateau_models::TokenId;

use super::blocks::{BlockPool, Prefix};
use crate::capacity::{BLOCK_TOKENS, BlockId};

pub(crate) struct WindowPool {
    pub blocks: BlockPool,
    pub tokens: usize,
}

impl WindowPool {
    /// The first block that the token at `position` attends to.
    pub fn first_block(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.tokens) / BLOCK_TOKENS
    }
}

pub(crate) struct WindowBlocks {
    /// One for each block of the sequence so far. The first `dropped` are no longer its own, and are masked.
    pub table: Vec<BlockId>,
    dropped: usize,
}

impl WindowBlocks {
    pub fn with_capacity(blocks: usize) -> Self {
        Self { table: Vec::with_capacity(blocks), dropped: 0 }
    }

    /// Takes blocks until so many tokens have a place.
    pub fn reach(&mut self, tokens: usize, pool: &mut WindowPool) {
        let missing = self.table.len()..tokens.div_ceil(BLOCK_TOKENS);
        self.table
            .extend(missing.map(|_| pool.blocks.allocate().expect("the pool has room for every window")));
    }

    /// Gives back what the token at `position`, and any after it, will not attend to.
    pub fn move_to(&mut self, position: usize, pool: &mut WindowPool) {
        let first = pool.first_block(position).max(self.dropped);
        self.table.iter().take(first).skip(self.dropped).for_each(|block| pool.blocks.release(*block));
        self.table.resize(self.table.len().max(first), BlockId(0));
        self.dropped = first;
    }

    /// Makes block `index` the cached one of the prefix `name`, if it is in the window.
    pub fn share(&mut self, index: usize, name: Prefix, tokens: &[TokenId], pool: &mut WindowPool) {
        if index >= self.dropped {
            let (block, _) = pool.blocks.share(name, tokens).expect("it was found");
            match self.table.get_mut(index) {
                Some(own) => pool.blocks.release(std::mem::replace(own, block)),
                None => self.table.push(block),
            }
        }
    }

    pub fn publish(&mut self, index: usize, name: Prefix, tokens: &[TokenId], pool: &mut WindowPool) {
        self.table[index] = pool.blocks.publish(self.table[index], name, tokens).0;
    }

    pub fn release(&mut self, pool: &mut WindowPool) {
        self.table
            .drain(..)
            .skip(std::mem::take(&mut self.dropped))
            .rev()
            .for_each(|block| pool.blocks.release(block));
    }
}
