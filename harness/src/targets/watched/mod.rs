//! Another program and its children, started under the shim or already running.

mod garbage;
pub(crate) mod guardian;
mod launch;
mod listener;
mod member;
mod program;
mod tree;

pub(crate) use launch::{Allocator, Program};
pub(super) use launch::{End, Target};
pub(super) use listener::Waiting;
pub(super) use tree::Tree;

/// Beyond this a run's samples are thinned out.
pub(super) const MAX_SAMPLES: usize = 1 << 15;
