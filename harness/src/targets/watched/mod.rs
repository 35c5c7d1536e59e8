//! Another program and its children, started under the shim or already running.

#[cfg(target_arch = "x86_64")]
mod attach;
#[cfg(target_arch = "x86_64")]
mod borrow;
mod coverage;
mod ending;
mod garbage_note;
mod guarded;
pub(crate) mod guardian;
mod launch;
mod listener;
mod member;
mod obstacle;
mod program;
mod rest;
#[cfg(target_arch = "x86_64")]
mod safety;
mod tree;

pub(crate) use ending::End;
pub(crate) use guarded::Guarded;
pub(super) use launch::Target;
pub(crate) use launch::{Allocator, Program};
pub(super) use listener::Waiting;
pub(super) use rest::{POLL, SETTLING, START_UP};
pub(super) use tree::Tree;

/// Beyond this a run's samples are thinned out.
pub(super) const MAX_SAMPLES: usize = 1 << 15;
