//! The runner for CPUs.

mod forward;
mod scratch;
mod weights;

pub(crate) use forward::Forward;
