//! Drives an inference engine, reads jemalloc after every call, and names the cause of any growth.
//!
//! Put [`install!`] in a program, implement [`Subject`] for the engine, and run a [`Hunt`]; in a test,
//! call [`Hunt::assert_flat`]. `examples/own_engine.rs` does that in full.
//!
//! ```
//! use plateau_harness::{Cause, Error, Hunt, Progress, Request, Subject, Workload};
//!
//! plateau_harness::install!();
//!
//! #[derive(Default)]
//! struct Engine {
//!     queue: Vec<u64>,
//!     history: Vec<Vec<u32>>,
//! }
//!
//! impl Subject for Engine {
//!     fn submit(&mut self, request: &Request) -> Result<(), Error> {
//!         self.history.push(request.prompt.to_vec());
//!         self.queue.push(request.id);
//!         Ok(())
//!     }
//!     fn step(&mut self, progress: &mut Progress) -> Result<(), Error> {
//!         self.queue.drain(..).for_each(|id| progress.finished(id));
//!         Ok(())
//!     }
//!     fn cancel(&mut self, id: u64) {
//!         self.queue.retain(|other| *other != id);
//!     }
//! }
//!
//! fn main() -> Result<(), Error> {
//!     let report = Hunt::new(Workload::new(32_000, 4096)).run(|_| Ok(Engine::default()))?;
//!     assert_eq!(report.findings[0].cause, Some(Cause::Leak));
//!     Ok(())
//! }
//! ```

#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports, reason = "`watch` shares the internals"))]

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
compile_error!("the harness reads /proc and stands in for glibc's allocator, so it needs Linux with glibc");

#[cfg(feature = "cli")]
mod bisect;
#[cfg(feature = "cli")]
pub mod cli;
#[cfg(feature = "cli")]
mod compare;
mod evidence;
mod halt;
mod investigate;
mod judge;
#[cfg(feature = "cli")]
mod monitor;
mod named;
mod names;
#[cfg(feature = "cli")]
mod plan;
mod printable;
#[cfg(feature = "cli")]
mod process;
pub mod report;
#[doc(hidden)]
pub mod sensors;
#[cfg(feature = "cli")]
mod snapshot;
pub mod subject;
mod targets;
mod thresholds;
mod units;
mod verbose;
mod workload;

pub use evidence::{HeapStats, Phase, Unit, Work};
pub use judge::{Cause, Kind, Rule, Verdict};
pub use report::{Finding, Part, Report};
pub use sensors::{Probe, Status};
pub use subject::{Error, Progress, Request, Setup, Subject};
pub use targets::Hunt;
pub use workload::{Lengths, Pattern, Workload};
