//! Who holds which block of the KV cache, and which blocks can be found again by their tokens.
//!
//! A block that nobody holds is free, and keeps its contents until it is handed out again, least
//! recently used first. So the prefix cache takes no memory beyond the pool. Every table here has its
//! final size from the start.

use std::hash::{BuildHasher, RandomState};

use bytemuck::{Pod, Zeroable};
use plateau_models::TokenId;

use crate::capacity::{BLOCK_TOKENS, BlockId};
use crate::error::Result;
use crate::memory::{Buffer, Memory};

/// Names the tokens from the start of a sequence to the end of a block. No name is ever used twice.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
pub(crate) struct Prefix(u64);

impl Prefix {
    const NONE: Self = Self(0);

    /// What a scope's sequences start from. Other names count up from 1, and never reach the top bit.
    pub fn root(scope: u64) -> Self {
        Self(scope | 1 << 63)
    }
}

/// A block's tokens and what came before them. Keys are compared whole, so a hash collision cannot
/// give one request another's context.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
struct Key {
    before: Prefix,
    tokens: [u32; BLOCK_TOKENS],
}

impl Key {
    fn new(before: Prefix, tokens: &[TokenId]) -> Self {
        Self { before, tokens: std::array::from_fn(|index| tokens[index].0) }
    }
}

const NONE: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Entry {
    key: Key,
    /// `NONE` unless the block is in the index.
    prefix: Prefix,
    holders: u32,
    /// The next block in the same bucket of the index.
    chained: u32,
    /// Neighbours in the ring of free blocks.
    previous: u32,
    next: u32,
}

pub(crate) struct BlockPool {
    /// One for each block, and a last one that closes the ring: after it comes the next block to go.
    entries: Buffer<Entry>,
    buckets: Buffer<u32>,
    hasher: RandomState,
    total: usize,
    free: usize,
    prefixes_named: u64,
}

impl BlockPool {
    pub fn new(memory: &mut Memory, total: usize) -> Result<Self> {
        let mut entries: Buffer<Entry> = memory.scratch("block table", total + 1)?;
        let ring = total as u32 + 1;
        for (index, entry) in (0..).zip(entries.iter_mut()) {
            (entry.previous, entry.next) = ((index + ring - 1) % ring, (index + 1) % ring);
        }
        let mut buckets = memory.scratch("prefix index", total)?;
        buckets.fill(NONE);
        Ok(Self { entries, buckets, hasher: RandomState::new(), total, free: total, prefixes_named: 0 })
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// Takes an empty block or, failing that, the cached one that has gone unused longest.
    pub fn allocate(&mut self) -> Option<BlockId> {
        let block = BlockId(self.entries[self.total].next);
        (self.free > 0).then(|| {
            self.forget(block);
            self.hold(block);
            block
        })
    }

    pub fn release(&mut self, block: BlockId) {
        let entry = &mut self.entries[block.index()];
        entry.holders -= 1;
        if entry.holders == 0 {
            let cached = entry.prefix != Prefix::NONE;
            let previous = if cached { self.entries[self.total].previous } else { self.total as u32 };
            let next = self.entries[previous as usize].next;
            self.link(previous, block.0);
            self.link(block.0, next);
            self.free += 1;
        }
    }

    /// Makes `block` entry `index` of a sequence's table, and releases any that was there.
    pub fn put(&mut self, table: &mut Vec<BlockId>, index: usize, block: BlockId) {
        match table.get_mut(index) {
            Some(own) => self.release(std::mem::replace(own, block)),
            None => table.push(block),
        }
    }

    /// Makes a cached block the next to be handed out, if it still has this name and nobody holds it.
    pub fn discard(&mut self, block: BlockId, name: Prefix) {
        let Entry { prefix, holders, .. } = self.entries[block.index()];
        if prefix == name && holders == 0 {
            self.hold(block);
            self.forget(block);
            self.release(block);
        }
    }

    /// Takes a share of what [`Self::find`] gives.
    pub fn share(&mut self, before: Prefix, tokens: &[TokenId]) -> Option<(BlockId, Prefix)> {
        self.find(before, tokens).inspect(|(block, _)| self.hold(*block))
    }

    /// The block that holds `tokens` after the prefix `before`, if there is one.
    pub fn find(&self, before: Prefix, tokens: &[TokenId]) -> Option<(BlockId, Prefix)> {
        let key = Key::new(before, tokens);
        let mut index = *self.buckets.get(self.bucket(&key))?;
        while self.entries.get(index as usize)?.key != key {
            index = self.entries[index as usize].chained;
        }
        Some((BlockId(index), self.entries[index as usize].prefix))
    }

    /// The name of what [`Self::find`] gives, which becomes the last to be evicted.
    pub fn touch(&mut self, before: Prefix, tokens: &[TokenId]) -> Option<Prefix> {
        let (block, name) = self.share(before, tokens)?;
        self.release(block);
        Some(name)
    }

    pub fn name_of(&self, block: BlockId) -> Prefix {
        self.entries[block.index()].prefix
    }

    /// Makes a full block findable. If an equal one is already, the caller's is exchanged for it.
    pub fn publish(&mut self, block: BlockId, before: Prefix, tokens: &[TokenId]) -> (BlockId, Prefix) {
        if let Some(existing) = self.share(before, tokens) {
            self.release(block);
            return existing;
        }
        self.prefixes_named += 1;
        let (key, prefix) = (Key::new(before, tokens), Prefix(self.prefixes_named));
        let bucket = self.bucket(&key);
        let chained = std::mem::replace(&mut self.buckets[bucket], block.0);
        self.entries[block.index()] = Entry { key, prefix, chained, ..self.entries[block.index()] };
        (block, prefix)
    }

    fn hold(&mut self, block: BlockId) {
        let entry = &mut self.entries[block.index()];
        entry.holders += 1;
        if entry.holders == 1 {
            let (previous, next) = (entry.previous, entry.next);
            self.link(previous, next);
            self.free -= 1;
        }
    }

    /// Takes a block out of the index.
    fn forget(&mut self, block: BlockId) {
        if std::mem::replace(&mut self.entries[block.index()].prefix, Prefix::NONE) == Prefix::NONE {
            return;
        }
        let Entry { key, chained, .. } = self.entries[block.index()];
        let bucket = self.bucket(&key);
        let mut link = &mut self.buckets[bucket];
        while *link != block.0 {
            let index = *link as usize;
            link = &mut self.entries[index].chained;
        }
        *link = chained;
    }

    fn link(&mut self, previous: u32, next: u32) {
        self.entries[previous as usize].next = next;
        self.entries[next as usize].previous = previous;
    }

    fn bucket(&self, key: &Key) -> usize {
        self.hasher.hash_one(key) as usize % self.total.max(1)
    }
}
