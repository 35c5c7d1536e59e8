//! Which frames belong in a stack.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::modules::Module;
use crate::cache::{Cache, mix};

/// What has been worked out about each return address.
pub(crate) type Rules = Cache<{ 1 << 16 }>;

static OUTERMOST_FUNCTION: AtomicUsize = AtomicUsize::new(0);
/// An address in each of these.
static HIDDEN_LIBRARY: AtomicUsize = AtomicUsize::new(0);
static INTERPRETER: AtomicUsize = AtomicUsize::new(0);
/// Part of the key of all that is cached about an address.
static GENERATION: AtomicU64 = AtomicU64::new(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Shown,
    Hidden,
    Interpreter,
    /// Neither this frame nor any beyond it is wanted.
    Outermost,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Shown, Self::Hidden, Self::Interpreter, Self::Outermost];

    /// Under an interpreted stack, the interpreter's own frames are left out: its lines say more.
    #[inline(always)]
    pub fn is_shown(self, is_interpreted: bool) -> bool {
        self == Self::Shown || self == Self::Interpreter && !is_interpreted
    }

    pub fn of(module: &Module, function: usize) -> Self {
        match () {
            _ if function == OUTERMOST_FUNCTION.load(Relaxed) => Self::Outermost,
            _ if module.contains(HIDDEN_LIBRARY.load(Relaxed)) => Self::Hidden,
            _ if module.contains(INTERPRETER.load(Relaxed)) => Self::Interpreter,
            // The extensions of CPython's standard library.
            _ if module.name.to_bytes().split(|byte| *byte == b'/').any(|part| part == b"lib-dynload") => {
                Self::Interpreter
            }
            _ => Self::Shown,
        }
    }
}

/// Ends stacks at `function`, so that a site is the same whatever led up to that.
pub fn stop_at(function: usize) {
    OUTERMOST_FUNCTION.store(function, Relaxed);
    forget_code();
}

/// Leaves out the frames of the library that holds `address`.
pub fn hide_library(address: usize) {
    HIDDEN_LIBRARY.store(address, Relaxed);
    forget_code();
}

/// Ends stacks at an interpreter's loop, and leaves out the interpreter's frames below its lines.
pub fn hide_interpreter(main_loop: usize) {
    INTERPRETER.store(main_loop, Relaxed);
    stop_at(main_loop);
}

/// Call when code has been unloaded, since other code may take its addresses.
pub fn forget_code() {
    _ = GENERATION.fetch_update(Relaxed, Relaxed, |generation| Some(mix(generation, 1)));
}

#[inline]
pub(super) fn generation() -> u64 {
    GENERATION.load(Relaxed)
}
