//! The engine and the harness on a GPU. These tests are ignored by default, and fail if there is none.
//!
//! `.ci/gpu` runs them all on a real one. `.ci/emulate-gpu` is enough for all but those of `hardware` and `watching`.

mod hardware;
mod memory;
mod programs;
#[path = "../library/requests.rs"]
#[allow(dead_code, reason = "the library's tests use the rest")]
mod requests;
mod results;
#[path = "../support/mod.rs"]
mod support;
mod watching;

use plateau_engine::{Device, Options};

plateau_harness::install!();

fn on_gpu() -> Options {
    Options { device: Device::Cuda(0), threads: 2, ..Options::default() }
}
