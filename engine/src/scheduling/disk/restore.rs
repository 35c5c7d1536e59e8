//! Bringing one waiting request's prefix from disk into the prefix cache, where the request then finds it like any other.

use std::time::Instant;

use plateau_models::TokenId;

use super::digest::Digest;
use super::index::Index;
use crate::capacity::{BLOCK_TOKENS, CacheKind};
use crate::request::RequestId;
use crate::scheduling::cache::{Cache, Prefix};

pub(super) struct Restore {
    pub request: RequestId,
    pub number: u64,
    /// It is of the blocks before `end`. The history is in memory before `known`.
    end: usize,
    known: usize,
    /// The next entry to ask for, and the digest of the prefix that ends with its block.
    block: usize,
    kind: usize,
    digest: Digest,
    /// How many blocks of the history have their names, and the last of those.
    named: (usize, Prefix),
    pub reads_under_way: usize,
    pub last_progress: Instant,
}

impl Restore {
    /// `None` unless the disk lets the request skip more than the blocks that it has. `start` has their number, name and digest.
    pub fn plan(
        (request, number): (RequestId, u64),
        tokens: &[TokenId],
        (first, name, digest): (usize, Prefix, Digest),
        cache: &mut Cache,
        index: &Index,
    ) -> Option<Self> {
        // For each kind, the block after the last whose entry is missing.
        let mut complete_from = [0; CacheKind::ALL.len()];
        let (mut in_memory, mut known, mut end, mut prefix) = (Some(name), first, None, digest);
        for (block, tokens) in tokens.chunks_exact(BLOCK_TOKENS).enumerate().skip(first) {
            prefix = prefix.and_block(tokens);
            in_memory = in_memory.and_then(|before| cache.history.touch(before, tokens));
            known += usize::from(in_memory.is_some());
            if in_memory.is_none() && index.find(prefix.key(CacheKind::History)).is_none() {
                break;
            }
            let mut can_resume = true;
            for group in cache.groups() {
                if index.find(prefix.key(group.kind())).is_none() {
                    complete_from[group.kind() as usize] = block + 1;
                }
                can_resume &= group.first_needed(block + 1) >= complete_from[group.kind() as usize];
            }
            end = can_resume.then_some(block + 1).or(end);
        }
        let (end, digest) = (end?, digest.and_block(&tokens[first * BLOCK_TOKENS..]));
        let (named, last_progress) = ((first, name), Instant::now());
        Some(Self {
            request,
            number,
            end,
            known,
            block: first,
            kind: 0,
            digest,
            named,
            reads_under_way: 0,
            last_progress,
        })
    }

    /// The block, kind and key of the next entry that it needs. A block's history comes before its other entries.
    pub fn next_entry(&mut self, tokens: &[TokenId], cache: &Cache) -> Option<(usize, CacheKind, Digest)> {
        while self.block < self.end {
            let kind = CacheKind::ALL[self.kind];
            let first_needed = match kind {
                CacheKind::History => Some(self.known),
                _ => cache
                    .groups()
                    .find(|group| group.kind() == kind)
                    .map(|group| group.first_needed(self.end)),
            };
            if first_needed.is_some_and(|first| self.block >= first) {
                return Some((self.block, kind, self.digest.key(kind)));
            }
            self.advance(tokens);
        }
        None
    }

    pub fn advance(&mut self, tokens: &[TokenId]) {
        self.kind = (self.kind + 1) % CacheKind::ALL.len();
        self.block += usize::from(self.kind == 0);
        if self.kind == 0 && self.block < self.end {
            self.digest = self.digest.and_block(&tokens[self.block * BLOCK_TOKENS..]);
        }
    }

    /// What an entry's pool has it under, beside its tokens. `None` if the history before it has been evicted meanwhile.
    pub fn name_for(
        &mut self,
        block: usize,
        kind: CacheKind,
        tokens: &[TokenId],
        cache: &Cache,
    ) -> Option<Prefix> {
        let blocks = block + usize::from(kind != CacheKind::History);
        while let (count, name) = self.named
            && count < blocks
        {
            self.named = (count + 1, cache.history.find(name, &tokens[count * BLOCK_TOKENS..])?.1);
        }
        Some(self.named.1)
    }
}
