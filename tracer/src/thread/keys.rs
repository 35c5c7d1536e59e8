//! Words for each thread, under pthread's keys. The first 32 are plain fields of the thread, and the hooks run
//! before others take them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// One word for each thread, which starts as 0.
pub(crate) struct Local(AtomicU32);

impl Local {
    const NO_KEY: u32 = u32::MAX;

    pub(super) const fn new(_index: usize) -> Self {
        Self(AtomicU32::new(Self::NO_KEY))
    }

    #[inline]
    pub(super) fn key(&self) -> libc::pthread_key_t {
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
