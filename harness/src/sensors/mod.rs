//! What fills the evidence: the tracer's table, jemalloc, /proc and shared memory.

pub(crate) mod calls;
pub(crate) mod census;
pub(crate) mod code;
#[cfg(feature = "cli")]
pub(crate) mod copied_pages;
pub(crate) mod files;
mod garbage;
pub(crate) mod glibc;
pub(crate) mod gpu;
pub(crate) mod holders;
pub(crate) mod image;
pub mod install;
pub(crate) mod jemalloc;
#[cfg(feature = "cli")]
pub(crate) mod jvm;
pub(crate) mod ledger;
pub(crate) mod mappings;
pub(crate) mod memory;
#[cfg(feature = "cli")]
pub(crate) mod node;
mod probe;
pub(crate) mod process;
pub(crate) mod recorder;
#[cfg(feature = "cli")]
pub(crate) mod shared_files;
#[cfg(feature = "cli")]
pub(crate) mod sockets;
pub(crate) mod symbols;

pub use probe::Probe;
pub use process::Status;
