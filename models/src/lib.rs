//! What a model is: a GGUF file, its shape, its tokenizer and its chat template, and the ways to get one.
//!
//! ```
//! use plateau_models::{Model, Source, Specials};
//!
//! let source: Source = "synthetic:tiny".parse()?;
//! let model = Model::open(&source.fetch()?)?;
//! let tokens = model.tokenizer().encode("a flat line", true, Specials::Parse);
//! assert_eq!(model.tokenizer().decode(&tokens[1..]), "a flat line");
//! # Ok::<(), plateau_models::Error>(())
//! ```

mod blueprint;
pub mod chat;
mod checkpoint;
mod config;
mod convert;
mod error;
mod family;
mod files;
pub mod gguf;
mod hub;
mod inventory;
mod keys;
mod layer;
pub mod limits;
mod model;
mod outline;
mod quantization;
mod rerank;
mod rope;
mod source;
pub mod synthetic;
mod tensor;
mod tiny_families;
mod tokenizer;

pub use blueprint::Blueprint;
pub use bytesize::ByteSize as Bytes;
pub use chat::{ChatTemplate, Message};
pub use config::{Classifier, Config, Fused, LlamaShape, Rope, RopeScaling, Scales, Yarn};
pub use error::{Error, Result};
pub use family::{Activation, Family, Norms, RopeLayout};
pub use files::{OutputFile, cache_folder, read_text, sha256};
pub use gguf::DType;
pub use layer::{Attention, Experts, FeedForward, KvSource, Layer, Mixer, Recurrent, RecurrentKind};
pub use model::{Model, SamplingAdvice, TensorRows};
pub use outline::Outline;
pub use quantization::Quantization;
pub use rerank::{Pair, Reranker};
pub use rope::Rotation;
pub use source::{DEFAULT_MODEL, Source};
pub use tensor::{Part, Role, TensorSpec};
pub use tokenizer::{Infill, Progress, Specials, TokenId, Tokenizer};
