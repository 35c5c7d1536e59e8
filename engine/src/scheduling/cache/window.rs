//! The blocks of the layers that attend to a window. They go back to their pool as the window moves on, so a prompt can be
//! resumed only where its whole window is still there.

use super::blocks::BlockPool;
use super::group::{CacheGroup, Holdings, NamedBlock, Progress};
use crate::batch::Batch;
use crate::capacity::{BLOCK_TOKENS, BlockId, CacheKind};

pub(crate) struct Windows {
    pub pool: BlockPool,
    pub tokens: usize,
}

impl Windows {
    /// The first block that the token at `position` attends to.
    fn first_block(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.tokens) / BLOCK_TOKENS
    }

    /// Gives back what the token at `position`, and any after it, will not attend to.
    fn move_to(&mut self, own: &mut Holdings, position: usize) {
        let first = self.first_block(position).max(own.left_behind);
        own.window.iter().take(first).skip(own.left_behind).for_each(|block| self.pool.release(*block));
        own.window.resize(own.window.len().max(first), BlockId(0));
        own.left_behind = first;
    }
}

impl CacheGroup for Windows {
    fn kind(&self) -> CacheKind {
        CacheKind::Window
    }

    fn pool(&mut self) -> &mut BlockPool {
        &mut self.pool
    }

    fn first_needed(&self, blocks: usize) -> usize {
        self.first_block(blocks * BLOCK_TOKENS)
    }

    fn contains(&self, block: NamedBlock) -> bool {
        self.pool.find(block.name, block.tokens).is_some()
    }

    fn share(&mut self, own: &mut Holdings, block: NamedBlock, blocks: usize) {
        self.move_to(own, blocks * BLOCK_TOKENS);
        if block.index >= own.left_behind {
            let (shared, _) = self.pool.share(block.name, block.tokens).expect("it was found");
            self.pool.put(&mut own.window, block.index, shared);
        }
    }

    fn reserve(&mut self, own: &mut Holdings, progress: Progress, _: &mut Batch) {
        let missing = own.window.len()..(progress.computed + progress.scheduled).div_ceil(BLOCK_TOKENS);
        own.window.extend(missing.map(|_| self.pool.allocate().expect("the pool has room for every window")));
    }

    fn publish(&mut self, own: &mut Holdings, block: NamedBlock, _: Progress) {
        own.window[block.index] = self.pool.publish(own.window[block.index], block.name, block.tokens).0;
    }

    /// The keys and values of refused draft tokens are simply overwritten later.
    fn commit(&mut self, own: &mut Holdings, progress: Progress) {
        self.move_to(own, progress.computed);
    }

    fn release(&mut self, own: &mut Holdings) {
        let held = own.window.drain(..).skip(std::mem::take(&mut own.left_behind));
        held.rev().for_each(|block| self.pool.release(block));
    }
}
