//! Records every live block and mapping of a process, with the stack that made it.
//!
//! [`export_hooks!`] defines the C functions, on top of a [`Host`]'s allocator. They write to a [`Table`],
//! which is shared memory that another process can read at any moment, even after a crash. All of this
//! runs inside `malloc`, so it uses no heap, and no thread-local storage of the loader's.

mod active;
mod cache;
pub mod hooks;
pub mod origin;
pub mod protocol;
pub mod ranges;
mod spare_stacks;
pub mod storage;
pub mod sys;
pub mod table;
pub mod thread;
pub mod unwind;

pub use active::{ignore_this_thread, is_recording, pause, start, stop};
pub use cache::mix;
pub use hooks::Host;
pub use table::Table;
