use std::io;
use std::path::PathBuf;

use plateau_models::Bytes;

use crate::device::{Device, GpuInfo};
use crate::footprint::Footprint;
use crate::kv_type::KvType;
use crate::simd::Isa;
use plateau_limits::Available;

pub type Result<T> = std::result::Result<T, Error>;

/// Why an engine could not start, or refused a request. A step cannot fail, and panics only if its GPU does.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a {0} KV cache is not accurate for a model whose keys have biases; use i16")]
    InaccurateKv(KvType),
    #[error("the draft model has another vocabulary: it differs in {others} of the model's {tokens} tokens")]
    OtherVocabulary { others: usize, tokens: usize },
    #[error("the draft model cannot be used: {0}")]
    UnfitDraft(&'static str),
    #[error("a draft of {tokens} tokens is too long; the limit is {limit}")]
    LongDraft { tokens: usize, limit: usize },
    #[error(transparent)]
    Model(#[from] plateau_models::Error),
    #[error("the {what} is {value}; it must be from 1 to {limit}")]
    OutOfRange { what: &'static str, value: usize, limit: usize },
    #[error("this needs {} of memory{}, but {available}", .needed.on_host(), .needed.parts_on(Device::Cpu))]
    NotEnoughMemory { needed: Footprint, available: Available },
    #[error(
        "this needs {} on {}{}, but {} has {} free",
        .needed.total(), .needed.device, .needed.parts_on(.needed.device), .gpu.name, Bytes(.gpu.free_bytes)
    )]
    NotEnoughGpuMemory { needed: Footprint, gpu: GpuInfo },
    #[error("cannot use CUDA: {0}")]
    Cuda(String),
    #[error("this model cannot run with --device cuda: {0}")]
    NotForGpu(String),
    #[error("cannot allocate {size} for the {buffer}: {cause}")]
    Allocation { buffer: String, size: Bytes, cause: io::Error },
    #[error("cannot keep the prefix cache in {}: {cause}", .folder.display())]
    DiskCache { folder: PathBuf, cause: io::Error },
    #[error(
        "a disk cache of {size} is too small for this model, one of whose entries takes {entry} (--cache-disk)"
    )]
    SmallDiskCache { size: Bytes, entry: Bytes },
    #[error("the disk cache (--cache-dir) works only with --device cpu")]
    DiskCacheOnGpu,
    #[error("cannot start the engine's threads: {0}")]
    Threads(io::Error),
    #[error("this CPU cannot run the {0} kernels")]
    MissingInstructions(Isa),
    #[error(
        "a prompt of {prompt} tokens and {output} more to generate exceed the model's context of {context}"
    )]
    BeyondContext { prompt: usize, output: usize, context: usize },
    #[error(
        "a prompt of {prompt} tokens and {output} more to generate exceed the KV pool of {pool} tokens (--ctx-size)"
    )]
    BeyondPool { prompt: usize, output: usize, pool: usize },
    /// A request's field, and what is wrong with it.
    #[error("{field} {problem}")]
    Request { field: &'static str, problem: String },
}
