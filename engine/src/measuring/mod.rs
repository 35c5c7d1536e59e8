//! Benchmarks of an engine, and the limits that they are held against.

pub(crate) mod benchmark;
pub(crate) mod cost;
pub(crate) mod peaks;
pub(crate) mod scaling;
