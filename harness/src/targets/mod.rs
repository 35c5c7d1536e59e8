//! What is run: a subject in this process, a server, or a program that drives itself.

mod driven;
mod hunt;
mod local;
mod progress;
#[cfg(feature = "cli")]
pub(crate) mod script;
#[cfg(feature = "cli")]
pub(crate) mod server;
mod speed;
#[cfg(feature = "cli")]
pub(crate) mod watched;

pub use hunt::Hunt;
