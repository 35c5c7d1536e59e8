//! A continuous-batching Llama engine whose memory is fixed once it has started.
//!
//! [`Engine::submit`] queues a request, [`Engine::step`] runs one batch without allocating, and
//! [`Engine::cancel`] ends a request early. A request's logits are the same to the bit whatever shares
//! its batch, however its prompt is chunked, and on any number of threads.
//!
//! ```
//! use plateau_engine::{Engine, Options, Request};
//! use plateau_models::{Model, Source, Specials};
//!
//! let model = Model::open(&"synthetic:tiny".parse::<Source>()?.fetch()?)?;
//! let mut engine = Engine::new(&model, &Options::default())?;
//! let prompt = engine.tokenizer().encode("Once upon a time", true, Specials::Parse);
//! engine.submit(Request::new(prompt, 16))?;
//! while !engine.is_idle() {
//!     for event in engine.step().events() {
//!         print!("{}", event.text);
//!     }
//! }
//! assert_eq!(engine.counters().free_blocks, engine.counters().total_blocks);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod benchmark;
mod blocks;
mod cost;
mod cuda;
mod device;
mod draft;
mod draft_tokens;
mod engine;
mod error;
mod footprint;
mod forward;
#[allow(clippy::needless_range_loop, reason = "tiles index several arrays of registers by constant bounds")]
mod kernels;
mod memory;
mod options;
mod pooling;
mod profile;
mod request;
mod runner;
mod sampler;
mod scaling;
mod scheduler;
mod scratch;
mod sequence;
mod step;
mod text;
mod threads;
mod weights;
mod window;

pub use benchmark::{Benchmark, Profile};
pub use blocks::BLOCK_TOKENS;
pub use cost::{Cost, CostModel, StepShape};
pub use device::{Device, GpuInfo};
pub use engine::{Counters, Engine, Prefill};
pub use error::{Error, Result};
pub use footprint::{Footprint, REQUEST_MEMORY};
pub use kernels::attention::KvType;
pub use kernels::{Isa, Peaks};
pub use memory::{Purpose, Region};
pub use options::Options;
pub use plateau_limits::{Available, peak_rss};
pub use pooling::Pooling;
pub use profile::{Op, Span};
pub use request::{
    Event, Finish, MAX_STOP_BYTES, MAX_STOP_STRINGS, Request, RequestId, check_context, check_prompt,
};
pub use runner::Stage;
pub use sampler::Sampling;
pub use scaling::{Scaling, Share};
pub use scheduler::OVERTAKEN;
pub use step::Step;
