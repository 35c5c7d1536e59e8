//! What the hooks keep for each thread.
//!
//! A library's `thread_local!` is reached through the loader, which may call `malloc` after a `dlopen`.

#[cfg_attr(target_arch = "x86_64", path = "fixed.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "keys.rs")]
mod local;

use local::Local;

static INSIDE: Local = Local::new(0);
/// The pages of its stack that are known to be readable.
pub(crate) static STACK_PAGES: Local = Local::new(1);
/// The births that it has taken from its table's clock, and has yet to give to blocks.
pub(crate) static BIRTHS: Local = Local::new(2);

/// Makes the calling thread's next block younger than all that its table has counted so far.
pub fn forget_births() {
    BIRTHS.set(0);
}

/// Marks the thread as inside the tracer or the allocator until it is dropped. Hooks that are reached
/// meanwhile, from the allocator or from a signal handler, record nothing and take no lock.
pub struct Inside(());

impl Inside {
    /// `None` if it is inside already.
    #[inline]
    pub fn enter() -> Option<Self> {
        #[cfg(not(target_arch = "x86_64"))]
        let _keys = [&STACK_PAGES, &BIRTHS].map(Local::key);
        (INSIDE.get() == 0).then(|| {
            INSIDE.set(1);
            Self(())
        })
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        INSIDE.set(0);
    }
}

/// The address of its descriptor.
#[inline]
pub fn current() -> usize {
    // SAFETY: it only reads a register.
    unsafe { libc::pthread_self() as usize }
}
