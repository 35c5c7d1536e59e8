//! What is run: a subject in this process, a server, or a program that drives itself.

#[cfg(feature = "cli")]
mod activity;
#[cfg(feature = "cli")]
pub(crate) mod address;
mod driven;
mod hunt;
#[cfg(feature = "cli")]
pub(crate) mod loaded;
mod local;
mod progress;
#[cfg(feature = "cli")]
pub(crate) mod script;
#[cfg(feature = "cli")]
pub(crate) mod server;
mod speed;

pub use hunt::Hunt;
