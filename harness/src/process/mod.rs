//! Another program and its children, started under the shim or already running.

mod arenas;
#[cfg(target_arch = "x86_64")]
mod attach;
mod coverage;
mod ending;
mod guarded;
pub(crate) mod guardian;
mod launch;
mod listener;
mod obstacle;
mod program;
#[cfg(target_arch = "x86_64")]
mod remote_call;
mod rest;
#[cfg(target_arch = "x86_64")]
mod safety;
pub(crate) mod supervisor;
mod tree;
mod watched;

pub(crate) use ending::End;
pub(crate) use guarded::Guarded;
pub(crate) use launch::Target;
pub(crate) use launch::{Allocator, Program};
pub(crate) use listener::Waiting;
pub(crate) use program::unseen_memory;
pub(crate) use rest::{POLL, SETTLING, START_UP};
pub(crate) use tree::Tree;

/// Beyond this a run's samples are thinned out.
pub(crate) const MAX_SAMPLES: usize = 1 << 15;
