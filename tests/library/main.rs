//! The three libraries, through their public interfaces.

mod engine;
mod hunts;
mod models;
#[path = "../support/mod.rs"]
mod support;

plateau_harness::install!();
