//! What the harness drives. Implement [`Subject`] to hunt an engine of your own.

#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "native")]
pub mod native;
#[cfg(feature = "native")]
pub mod plant;

use std::fmt;
use std::ops::Range;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// An inference engine. Only the first three methods are needed.
pub trait Subject {
    /// Takes a request. No more than [`Setup::sequences`] are unfinished at once.
    fn submit(&mut self, request: &Request) -> Result<(), Error>;

    /// Does some work, and says what. It is called only while a request is unfinished.
    fn step(&mut self, progress: &mut Progress) -> Result<(), Error>;

    /// Drops an unfinished request.
    fn cancel(&mut self, id: u64);

    /// The state of the KV pool, if there is one.
    fn kv_pool(&self) -> Option<KvPool> {
        None
    }

    /// The prompt tokens that have come from a prefix cache on disk so far, if there is one.
    fn tokens_from_disk(&self) -> Option<u64> {
        None
    }

    /// The memory that the ledger should name.
    fn holdings(&self) -> Vec<Holding> {
        Vec::new()
    }

    /// The same for a GPU's memory. These have no address.
    fn gpu_holdings(&self) -> Vec<Holding> {
        Vec::new()
    }
}

impl<S: Subject + ?Sized> Subject for Box<S> {
    fn submit(&mut self, request: &Request) -> Result<(), Error> {
        (**self).submit(request)
    }

    fn step(&mut self, progress: &mut Progress) -> Result<(), Error> {
        (**self).step(progress)
    }

    fn cancel(&mut self, id: u64) {
        (**self).cancel(id);
    }

    fn kv_pool(&self) -> Option<KvPool> {
        (**self).kv_pool()
    }

    fn tokens_from_disk(&self) -> Option<u64> {
        (**self).tokens_from_disk()
    }

    fn holdings(&self) -> Vec<Holding> {
        (**self).holdings()
    }

    fn gpu_holdings(&self) -> Vec<Holding> {
        (**self).gpu_holdings()
    }
}

/// What a subject is about to be asked for. The harness loads a fresh one for each experiment.
pub struct Setup<'a> {
    pub sequences: usize,
    /// The most tokens in one request, prompt and output together.
    pub longest: usize,
    /// The size that a KV pool should have, if not room for `sequences` of the `longest`.
    pub pool_tokens: Option<usize>,
    /// The most tokens in one step, where the workload needs prompts to take several.
    pub step_tokens: Option<usize>,
    /// Call this after a part of loading, to give it a row in the table of stages.
    pub stage: &'a mut dyn FnMut(&'static str),
}

#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub id: u64,
    pub prompt: &'a [u32],
    /// Generate exactly this many tokens, past any end token.
    pub gen_len: usize,
    /// False in the control run that repeats inputs, which must do all of its work again.
    pub reuse_prefix: bool,
}

/// What one step did.
#[derive(Debug, Default)]
pub struct Progress {
    pub(crate) prefill_tokens: usize,
    pub(crate) generated: Vec<u64>,
    pub(crate) finished: Vec<u64>,
}

impl Progress {
    /// So many tokens of prompts were computed.
    pub fn prefilled(&mut self, tokens: usize) {
        self.prefill_tokens += tokens;
    }

    /// A request got a token.
    pub fn generated(&mut self, id: u64) {
        self.generated.push(id);
    }

    /// The tokens that have been reported for this step so far.
    pub fn tokens(&self) -> usize {
        self.prefill_tokens + self.generated.len()
    }

    /// A request has ended.
    pub fn finished(&mut self, id: u64) {
        self.finished.push(id);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvPool {
    pub total_blocks: u64,
    /// With no request unfinished, this must be all of them.
    pub free_blocks: u64,
    pub block_tokens: u64,
    /// The keys and values of one token, by the formula 2 × layers × KV heads × head size × element size.
    pub token_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// With their role, such as "attention".
    Weights(&'static str),
    KvCache,
    Scratch,
    Tokenizer,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Weights("") => f.write_str("weights"),
            Self::Weights(role) => write!(f, "weights: {role}"),
            Self::KvCache => f.write_str("KV cache"),
            Self::Scratch => f.write_str("scratch"),
            Self::Tokenizer => f.write_str("tokenizer"),
        }
    }
}

/// A buffer of the subject's. Two with the same address and size are counted once.
#[derive(Debug, Clone)]
pub struct Holding {
    pub name: String,
    pub owner: Owner,
    /// `None` for something spread over the heap.
    pub address: Option<usize>,
    pub bytes: u64,
}

impl Holding {
    pub(crate) fn addresses(&self) -> Option<Range<usize>> {
        self.address.map(|start| start..start + self.bytes as usize)
    }
}
