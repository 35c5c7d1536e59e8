//! The totals after each call and each round, as reports plot and store them.

use serde::Serialize;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct HeapStats {
    /// In live blocks, each rounded up to its size class.
    pub allocated_bytes: u64,
    /// In pages that hold a live block.
    pub active_bytes: u64,
    /// An upper bound: it includes pages that were never touched.
    pub resident_bytes: u64,
    pub mapped_bytes: u64,
    /// Address space that is kept for reuse and takes no memory.
    pub retained_bytes: u64,
    pub metadata_bytes: u64,
}

/// The live blocks of one size class in one arena.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct SizeClass {
    pub arena: u32,
    pub block_bytes: u64,
    pub live_blocks: u64,
}

/// The probe's reading after one call.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Sample {
    /// Counted from 1.
    pub call: u64,
    /// Counted from 0, which is the warm-up.
    pub round: u64,
    pub seconds: f64,
    /// What a watched program called it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    pub prefill_tokens: u64,
    pub generated_tokens: u64,
    /// Made during the call, on any thread.
    pub allocations: Option<u64>,
    /// In live blocks.
    pub heap_bytes: Option<u64>,
    pub jemalloc: Option<HeapStats>,
    pub anonymous_bytes: u64,
    pub file_bytes: u64,
    /// Shared mappings, and files that live in memory.
    pub shared_bytes: u64,
    pub free_kv_blocks: Option<u64>,
}

impl Sample {
    /// The heap where that is seen, and otherwise anonymous RSS.
    pub fn level(&self) -> u64 {
        self.heap_bytes.unwrap_or(self.anonymous_bytes)
    }
}

/// The reading when a round's last request has ended.
#[derive(Debug, Clone, Default, Serialize)]
pub struct RoundEnd {
    pub round: u64,
    pub call: u64,
    pub heap_bytes: Option<u64>,
    pub anonymous_bytes: u64,
    /// Address space that is not the allocator's.
    pub other_mapped_bytes: Option<u64>,
    pub threads: u64,
    pub descriptors: Option<u64>,
    pub children: u64,
    pub kv_blocks_held: Option<u64>,
    /// In a hunt whose subject uses CUDA.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_bytes: Option<u64>,
    /// Up to here, in a hunt whose subject has a prefix cache on disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_from_disk: Option<u64>,
    /// Of this round alone.
    pub throughput: Option<Throughput>,
}

/// A size class whose live blocks differ from the last entry for it, or from 0.
#[derive(Debug, Clone, Serialize)]
pub struct ClassChange {
    pub call: u64,
    #[serde(flatten)]
    pub class: SizeClass,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Throughput {
    /// Over the steps that had prompt tokens, some of which decoded too.
    pub prefill_tokens_per_s: Option<f64>,
    /// Over the steps that had none.
    pub decode_tokens_per_s: Option<f64>,
    pub seconds_in_steps: f64,
    pub mean_seconds_to_first_token: Option<f64>,
    /// The share of prompt tokens that did not have to be computed.
    pub prefix_hit_rate: Option<f64>,
}
