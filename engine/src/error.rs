use std::io;

use plateau_models::Bytes;

use crate::options::MAX_DRAFT;
use crate::{Available, Footprint, Isa};

pub type Result<T> = std::result::Result<T, Error>;

/// Why an engine could not start, or refused a request. A step cannot fail.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a {0} KV cache is not accurate for a model whose keys have biases; use i16")]
    InaccurateKv(crate::KvType),
    #[error("the draft model has another vocabulary: it differs in {others} of the model's {tokens} tokens")]
    OtherVocabulary { others: usize, tokens: usize },
    #[error("a draft of {0} tokens is too long; the limit is {MAX_DRAFT}")]
    LongDraft(usize),
    #[error(transparent)]
    Model(#[from] plateau_models::Error),
    #[error("the {what} is {value}; it must be from 1 to {limit}")]
    OutOfRange { what: &'static str, value: usize, limit: usize },
    #[error(
        "this needs {} of memory ({} of weights, {} of KV cache, {} of scratch), but {available}",
        .needed.total(), .needed.weights, .needed.kv_cache, .needed.scratch
    )]
    NotEnoughMemory { needed: Footprint, available: Available },
    #[error("cannot allocate {size} for the {buffer}: {cause}")]
    Allocation { buffer: String, size: Bytes, cause: io::Error },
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
