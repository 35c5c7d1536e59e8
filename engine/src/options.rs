//! How large an engine is, which is fixed when it starts.

use std::path::PathBuf;

use plateau_models::{Bytes, Config};

use crate::capacity::{BLOCK_TOKENS, Capacity};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kv_type::{KvGroup, KvType};
use crate::simd::Isa;

const MAX_SEQUENCES: usize = 1 << 16;
const MAX_POOL_TOKENS: usize = 1 << 32;
const MAX_BATCH_TOKENS: usize = 1 << 16;
const MAX_THREADS: usize = 1 << 10;
/// A prompt is scored this many tokens at a time, if the engine has no more rows of logits anyway.
const MIN_OUTPUTS: usize = 12;
pub(crate) const MAX_SIMULATED_THREADS: usize = 64;
const MAX_DRAFT: usize = 255;

#[derive(Debug, Clone)]
pub struct Options {
    /// Where the weights, the KV pool and the arithmetic are. Scheduling and sampling are always on the CPU.
    pub device: Device,
    /// How many requests run at once. Others wait.
    pub sequences: usize,
    /// The size of the KV pool that they share, which is rounded up to whole blocks.
    pub pool_tokens: usize,
    /// The most tokens in a step: one for each decoding sequence, and prompt chunks for the rest.
    /// It is raised to `sequences` if it is less.
    pub batch_tokens: usize,
    /// Includes the thread that calls `step`. The default is the physical cores, within CPU affinity and cgroup quotas.
    pub threads: usize,
    pub isa: Isa,
    pub kv_type: KvType,
    /// The most tokens that are guessed ahead in a step, or 0 for no speculation. Guesses only fill a step up to one row
    /// more than this. They change no answer, but a request can get several tokens in a step.
    pub draft_max: usize,
    /// For a model with recurrent layers, how many states the prefix cache keeps. A prompt can resume only from one of them.
    /// The default is seven for each sequence, which is what a turn of a conversation uses, and never more than the pool has blocks.
    pub state_checkpoints: Option<usize>,
    /// A second tier for the prefix cache, which outlasts the engine. It stores what can be turned back into the prompts.
    pub disk_cache: Option<DiskCacheOptions>,
    /// Holds decoding back while any running request has prompt left, as batch benchmarks do.
    pub prefill_first: bool,
    /// Times each operation; see [`Step::spans`](crate::Step::spans).
    pub profile: bool,
}

#[derive(Debug, Clone)]
pub struct DiskCacheOptions {
    /// It is made if it is missing. Only one engine at a time can use it.
    pub folder: PathBuf,
    /// The most that the files in it take.
    pub size: Bytes,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: Device::Cpu,
            sequences: 4,
            pool_tokens: 8192,
            batch_tokens: 240,
            threads: crate::threads::cores(),
            isa: Isa::preferred(),
            kv_type: KvType::default(),
            draft_max: MIN_OUTPUTS - 1,
            state_checkpoints: None,
            disk_cache: None,
            prefill_first: false,
            profile: false,
        }
    }
}

impl Options {
    /// Sizes the engine so that `sequences` requests of `tokens` each, prompt and output, never wait.
    pub fn sized_for(self, sequences: usize, tokens: usize) -> Self {
        let pool_tokens =
            tokens.div_ceil(BLOCK_TOKENS).saturating_mul(BLOCK_TOKENS).saturating_mul(sequences);
        Self { sequences, pool_tokens, ..self }
    }

    /// What does the arithmetic: a CPU's instruction set, or a GPU.
    pub fn kernels_name(&self) -> String {
        if self.device == Device::Cpu { self.isa.to_string() } else { self.device.to_string() }
    }

    /// The type of the KV cache's elements.
    pub fn kv_name(&self) -> String {
        if self.device == Device::Cpu { self.kv_type.to_string() } else { "f16".into() }
    }

    /// A draft model, unless no guesses are wanted.
    pub fn use_of<T>(&self, draft: Option<T>) -> Option<T> {
        draft.filter(|_| self.draft_max > 0)
    }

    /// The keys and values that the pool holds, without their scales. A layer with a window holds fewer.
    pub fn kv_bytes(&self, config: &Config) -> Result<Bytes> {
        let capacity = self.capacity(config)?;
        let bytes = |KvGroup { attention, layers }| {
            let blocks = if attention.window.is_some() { capacity.window_blocks } else { capacity.blocks };
            (layers * blocks * BLOCK_TOKENS * self.kv_type.layer_bytes(attention)) as u64
        };
        Ok(Bytes(KvGroup::all(config).map(bytes).sum()))
    }

    /// The recurrent states of the running sequences and of the prefix cache.
    pub fn state_bytes(&self, config: &Config) -> Result<Bytes> {
        let floats: usize = config.recurrent_layers().map(|mixer| mixer.state_len()).sum();
        Ok(Bytes((self.capacity(config)?.state_slots() * floats * size_of::<f32>()) as u64))
    }

    /// What the disk cache takes for each token of a prompt, with the scales, and for each checkpoint of the recurrent states.
    pub fn disk_bytes(&self, config: &Config) -> (Bytes, Bytes) {
        let of_token = |KvGroup { attention, layers }| {
            layers * (self.kv_type.layer_bytes(attention) + 2 * attention.kv_heads * size_of::<f32>())
        };
        let floats: usize = config.recurrent_layers().map(|mixer| mixer.state_len()).sum();
        (
            Bytes(KvGroup::all(config).map(of_token).sum::<usize>() as u64),
            Bytes((floats * size_of::<f32>()) as u64),
        )
    }

    /// Checks the options, and gives the sizes that follow from them for this model.
    pub(crate) fn capacity(&self, config: &Config) -> Result<Capacity> {
        for (what, value, limit) in [
            ("number of parallel sequences", self.sequences, MAX_SEQUENCES),
            ("size of the KV pool in tokens", self.pool_tokens, MAX_POOL_TOKENS),
            ("number of tokens in a batch", self.batch_tokens, MAX_BATCH_TOKENS),
            ("number of threads", self.threads, MAX_THREADS),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(Error::OutOfRange { what, value, limit });
            }
        }
        if self.draft_max > MAX_DRAFT {
            return Err(Error::LongDraft { tokens: self.draft_max, limit: MAX_DRAFT });
        }
        let blocks = self.pool_tokens.div_ceil(BLOCK_TOKENS);
        if !self.kv_type.suits(config) {
            return Err(Error::InaccurateKv(self.kv_type));
        }
        let (rows, window) = (self.batch_tokens.max(self.sequences), config.window());
        let longest = config.context.min(blocks * BLOCK_TOKENS);
        // An encoder takes each text whole.
        let rows = if config.family.is_encoder() { rows.max(longest) } else { rows };
        let checkpoints = self.state_checkpoints.unwrap_or(7 * self.sequences).min(blocks);
        // Each sequence has its window and its rows of the batch, with part of a block at either end.
        let in_windows =
            |window: usize| self.sequences * (window.div_ceil(BLOCK_TOKENS) + 2) + rows / BLOCK_TOKENS;
        Ok(Capacity {
            sequences: self.sequences,
            blocks,
            window,
            window_blocks: window.map_or(0, in_windows).min(blocks),
            checkpoints: config.recurrent_layers().next().map(|_| checkpoints),
            drafts: self.draft_max,
            rows,
            outputs: self.sequences.max(MIN_OUTPUTS).max(self.draft_max + 1),
            longest,
            vocab: config.vocab,
            threads: self.threads,
            width: if self.profile { self.threads.max(MAX_SIMULATED_THREADS) } else { self.threads },
        })
    }
}
