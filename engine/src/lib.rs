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
mod capacity;
mod device;
mod engine;
mod entries;
mod error;
mod footprint;
#[allow(clippy::needless_range_loop, reason = "tiles index several arrays of registers by constant bounds")]
mod kernels;
mod kv_type;
mod measuring;
mod memory;
mod model_kind;
mod options;
mod pooling;
mod request;
mod running;
mod sampler;
mod scheduling;
mod simd;
mod startup;
mod threads;

pub use batch::StepShape;
pub use capacity::BLOCK_TOKENS;
pub use device::{Device, GpuInfo};
pub use engine::{Counters, Engine, Prefill};
pub use error::{Error, Result};
pub use footprint::{Footprint, Purpose, REQUEST_MEMORY, Region};
pub use kv_type::KvType;
pub use measuring::benchmark::{Benchmark, Profile};
pub use measuring::cost::{Cost, CostModel};
pub use measuring::peaks::Peaks;
pub use measuring::scaling::{Scaling, Share};
pub use model_kind::ModelKind;
pub use options::{DiskCacheOptions, Options};
pub use plateau_limits::{Available, peak_rss};
pub use pooling::Pooling;
pub use request::{
    Event, Finish, MAX_STOP_BYTES, MAX_STOP_STRINGS, Request, RequestId, check_context, check_prompt,
};
pub use running::profile::{Op, Span};
pub use running::runner::Stage;
pub use sampler::Sampling;
pub use scheduling::disk::DiskCounters;
pub use scheduling::scheduler::OVERTAKEN;
pub use scheduling::step::Step;
pub use simd::Isa;
