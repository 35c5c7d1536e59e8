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
mod files;
pub mod gguf;
mod hub;
mod model;
mod outline;
mod source;
pub mod synthetic;
mod tokenizer;

pub use blueprint::{Blueprint, Role, TensorSpec};
pub use bytesize::ByteSize as Bytes;
pub use candle_core::quantized::GgmlDType as DType;
pub use chat::{ChatTemplate, Message};
pub use config::Config;
pub use error::{Error, Result};
pub use files::{OutputFile, cache_folder, read_text, sha256};
pub use model::Model;
pub use outline::Outline;
pub use source::{DEFAULT_MODEL, Source};
pub use tokenizer::{Progress, Specials, TokenId, Tokenizer};
