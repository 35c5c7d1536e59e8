//! The two programs, end to end, with no network and no outside files.

mod accept;
mod attach;
mod bad_input;
mod bisect;
mod containers;
mod convert;
mod downloads;
mod gpu;
mod harm;
mod holders;
mod hunts;
mod monitor;
mod plan;
mod reports;
mod run;
mod sensitivity;
mod serve;
mod services;
mod snapshot;
#[path = "../support/mod.rs"]
mod support;
mod tools;
mod watch;
