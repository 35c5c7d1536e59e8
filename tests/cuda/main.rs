//! The harness on a real GPU. These tests are ignored by default, and fail if there is none. `.ci/gpu` runs them.

#[path = "../support/mod.rs"]
mod support;
mod watching;
