//! What the hooks keep for each thread.
//!
//! A library's `thread_local!` is reached through the loader, which may call `malloc` after a `dlopen`.
//! The first 32 of pthread's keys are plain fields of the thread, and the hooks run before others take them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// One word for each thread, which starts as 0.
pub(crate) struct Local(AtomicU32);

impl Local {
    const NO_KEY: u32 = u32::MAX;

    const fn new() -> Self {
        Self(AtomicU32::new(Self::NO_KEY))
    }

    #[inline]
    fn key(&self) -> libc::pthread_key_t {
        match self.0.load(Acquire) {
            Self::NO_KEY => self.create(),
            key => key,
        }
    }

    #[cold]
    fn create(&self) -> libc::pthread_key_t {
        let mut key = 0;
        // SAFETY: `key` is a place for one.
        unsafe { libc::pthread_key_create(&mut key, None) };
        self.0.compare_exchange(Self::NO_KEY, key, AcqRel, Acquire).map_or_else(|first| first, |_| key)
    }

    #[inline]
    pub fn get(&self) -> usize {
        // SAFETY: the key exists.
        unsafe { libc::pthread_getspecific(self.key()) }.addr()
    }

    #[inline]
    pub fn set(&self, value: usize) {
        // SAFETY: the key exists, and the value is never followed.
        unsafe { libc::pthread_setspecific(self.key(), std::ptr::without_provenance(value)) };
    }
}

static INSIDE: Local = Local::new();
/// The pages of its stack that are known to be readable.
pub(crate) static STACK_PAGES: Local = Local::new();

/// Marks the thread as inside the tracer or the allocator until it is dropped. Hooks that are reached
/// meanwhile, from the allocator or from a signal handler, record nothing and take no lock.
pub struct Inside(());

impl Inside {
    /// `None` if it is inside already.
    #[inline]
    pub fn enter() -> Option<Self> {
        STACK_PAGES.key();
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
