//! A map from words to words that forgets, and takes no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[inline]
pub fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// A slot holds the value, and the key xor the value. So a slot that two threads have each half written
/// matches neither key.
#[repr(C)]
pub(crate) struct Cache<const SLOTS: usize>([[AtomicU64; 2]; SLOTS]);

impl<const SLOTS: usize> Cache<SLOTS> {
    /// `key` must come from [`mix`], whose high bits are the well mixed ones.
    #[inline]
    fn slot(&self, key: u64) -> &[AtomicU64; 2] {
        &self.0[(key >> (u64::BITS - SLOTS.ilog2())) as usize]
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<u64> {
        let [check, value] = self.slot(key).each_ref().map(|word| word.load(Relaxed));
        (check ^ value == key).then_some(value)
    }

    pub fn set(&self, key: u64, value: u64) {
        let [check, stored] = self.slot(key);
        check.store(key ^ value, Relaxed);
        stored.store(value, Relaxed);
    }

    #[inline]
    pub fn get_or(&self, key: u64, compute: impl FnOnce() -> Option<u64>) -> Option<u64> {
        self.get(key).or_else(|| compute().inspect(|value| self.set(key, *value)))
    }
}
