//! Who holds which part of the caches, and what a new request can resume from.
//!
//! Every model has a history: a block for each 64 tokens of a sequence. It decides which sequences can run, and gives each
//! prefix a name. If no layer attends to all tokens, its blocks are only names. The other kinds of cache are
//! [groups](CacheGroup), which are all asked alike.

mod blocks;
mod group;
mod recurrent;
mod window;

pub(crate) use blocks::Prefix;
pub(crate) use group::{Holdings, Progress};
use plateau_models::TokenId;

use crate::batch::Batch;
use crate::capacity::{BLOCK_TOKENS, CacheKind, Capacity};
use crate::error::Result;
use crate::memory::Memory;
use blocks::BlockPool;
use group::{CacheGroup, NamedBlock};
use recurrent::RecurrentStates;
use window::Windows;

const MOST_GROUPS: usize = 2;
/// A branch point is noted if a later sequence could skip so many more blocks by it.
const WORTHWHILE_BLOCKS: usize = 4;

pub(crate) struct Cache {
    pub history: BlockPool,
    groups: Vec<Box<dyn CacheGroup>>,
}

impl Cache {
    pub fn new(memory: &mut Memory, capacity: &Capacity) -> Result<Self> {
        let mut cache = Self { history: BlockPool::new(memory, capacity.blocks)?, groups: Vec::new() };
        if let Some(tokens) = capacity.window {
            cache
                .groups
                .push(Box::new(Windows { pool: BlockPool::new(memory, capacity.window_blocks)?, tokens }));
        }
        if let Some(checkpoints) = capacity.checkpoints {
            cache.groups.push(Box::new(RecurrentStates::new(memory, capacity, checkpoints)?));
        }
        Ok(cache)
    }

    pub fn groups(&self) -> impl Iterator<Item = &dyn CacheGroup> {
        self.groups.iter().map(Box::as_ref)
    }

    /// `None` for a kind that the model lacks.
    pub fn pool(&mut self, kind: CacheKind) -> Option<&mut BlockPool> {
        match kind {
            CacheKind::History => Some(&mut self.history),
            _ => self.groups.iter_mut().find(|group| group.kind() == kind).map(|group| group.pool()),
        }
    }

    /// Adds to the batch what the runner has yet to do before every pool's entries are as their names say.
    pub fn add_updates(&mut self, batch: &mut Batch) {
        self.groups.iter_mut().for_each(|group| group.add_updates(batch));
    }

    pub fn has_room(&self, own: &Holdings, tokens: usize) -> bool {
        tokens.div_ceil(BLOCK_TOKENS) - own.history.len() <= self.history.free()
    }

    /// Takes blocks of the history until so many tokens have a place. If there are too few, it takes none.
    pub fn grow(&mut self, own: &mut Holdings, tokens: usize) -> bool {
        let fits = self.has_room(own, tokens);
        if fits {
            let missing = own.history.len()..tokens.div_ceil(BLOCK_TOKENS);
            own.history.extend(missing.map_while(|_| self.history.allocate()));
        }
        fits
    }

    /// Skips ahead over as many of `tokens` as every cache has, and returns the position after them if there were any.
    pub fn resume(&mut self, own: &mut Holdings, tokens: &[TokenId]) -> Option<usize> {
        let (first, mut prefix) = own.published?;
        let blocks = self.look_up(own, tokens)?;
        for index in first..blocks {
            let tokens = &tokens[index * BLOCK_TOKENS..];
            let (block, name) = self.history.share(prefix, tokens).expect("it was found");
            self.history.put(&mut own.history, index, block);
            self.groups
                .iter_mut()
                .for_each(|group| group.share(own, NamedBlock { index, name, tokens }, blocks));
            prefix = name;
        }
        own.published = Some((blocks, prefix));
        Some(blocks * BLOCK_TOKENS)
    }

    /// The most blocks that the sequence can go on after, if that is more than it has.
    fn look_up(&self, own: &mut Holdings, tokens: &[TokenId]) -> Option<usize> {
        let (first, mut prefix) = own.published?;
        // For each group, the block after the last that it lacks.
        let mut complete_from = [0; MOST_GROUPS];
        let (mut best, mut known) = (None, first);
        for (index, tokens) in tokens.chunks_exact(BLOCK_TOKENS).enumerate().skip(first) {
            let Some((_, name)) = self.history.find(prefix, tokens) else { break };
            (prefix, known) = (name, index + 1);
            let mut can_resume = true;
            for (number, group) in self.groups.iter().enumerate() {
                if !group.contains(NamedBlock { index, name, tokens }) {
                    complete_from[number] = index + 1;
                }
                can_resume &= group.first_needed(index + 1) >= complete_from[number];
            }
            best = can_resume.then_some(index + 1).or(best);
        }
        if known >= best.unwrap_or(first) + WORTHWHILE_BLOCKS {
            own.branch_point = Some(known);
        }
        best
    }

    /// The position at which the sequence's next chunk must end, at the latest.
    pub fn chunk_end(&self, own: &Holdings, progress: Progress) -> usize {
        self.groups.iter().map(|group| group.chunk_end(own, progress)).fold(usize::MAX, usize::min)
    }

    /// Makes room for the sequence's scheduled tokens, which are the next to go into the batch.
    pub fn reserve(&mut self, own: &mut Holdings, progress: Progress, batch: &mut Batch) {
        self.groups.iter_mut().for_each(|group| group.reserve(own, progress, batch));
    }

    /// Keeps what the sequence has computed, and offers its newly filled blocks to the prefix cache.
    pub fn commit(&mut self, own: &mut Holdings, tokens: &[TokenId], progress: Progress) {
        while let Some((index, prefix)) = own.published
            && (index + 1) * BLOCK_TOKENS <= progress.computed
        {
            let tokens = &tokens[index * BLOCK_TOKENS..];
            let (block, name) = self.history.publish(own.history[index], prefix, tokens);
            self.groups
                .iter_mut()
                .for_each(|group| group.publish(own, NamedBlock { index, name, tokens }, progress));
            (own.history[index], own.published) = (block, Some((index + 1, name)));
        }
        self.groups.iter_mut().for_each(|group| group.commit(own, progress));
    }

    pub fn release(&mut self, own: &mut Holdings) {
        // Last first, so that a cached prefix is evicted from its end.
        own.history.drain(..).rev().for_each(|block| self.history.release(block));
        self.groups.iter_mut().for_each(|group| group.release(own));
        (own.published, own.branch_point) = (own.published.map(|_| (0, own.root)), None);
    }
}
