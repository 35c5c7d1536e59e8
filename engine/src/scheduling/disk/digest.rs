//! The names of entries on disk, which last from one process to the next.

use bytemuck::{Pod, Zeroable};
use plateau_models::TokenId;
use sha2::{Digest as _, Sha256};

use crate::capacity::{BLOCK_TOKENS, CacheKind};

/// A SHA-256 of all that decides an entry's bytes: the engine, the scope, and each token up to the end of its block.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub(crate) struct Digest([u8; 32]);

impl Digest {
    pub fn and(self, bytes: &[u8]) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(bytes).finalize().into())
    }

    /// That of the prefix which goes on with the first block of `tokens`.
    pub fn and_block(self, tokens: &[TokenId]) -> Self {
        let block: [[u8; 4]; BLOCK_TOKENS] = std::array::from_fn(|index| tokens[index].0.to_le_bytes());
        self.and(block.as_flattened())
    }

    /// The key of a prefix's entry of one kind.
    pub fn key(self, kind: CacheKind) -> Self {
        self.and(&[kind as u8])
    }

    pub fn short(self) -> u64 {
        u64::from_le_bytes(*self.0.first_chunk().expect("it has 32 bytes"))
    }
}
