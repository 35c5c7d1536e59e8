//! The three libraries, through their public interfaces.

mod answers;
mod disk;
mod drafts;
mod encoders;
mod engine;
mod hunts;
mod hybrids;
mod imports;
mod models;
mod requests;
#[path = "../support/mod.rs"]
mod support;

plateau_harness::install!();
