//! The three libraries, through their public interfaces.

mod answers;
mod engine;
mod hunts;
mod models;
#[path = "../support/mod.rs"]
mod support;

plateau_harness::install!();
