//! What the server asks of the allocator, which only the program knows.

#[derive(Debug, Clone, Copy)]
pub struct Heap {
    /// The allocator's figures in bytes, by name.
    pub figures: fn() -> Vec<(&'static str, u64)>,
    /// The bytes that the calling thread has allocated, less those that it has freed. It prices grammars,
    /// whose size cannot be known beforehand.
    pub thread_balance: fn() -> i64,
    /// Makes the allocator hand freed pages to the system from now on.
    pub return_freed_pages: fn(),
}

impl Heap {
    /// For a program whose allocator tells nothing.
    pub const OPAQUE: Self = Self { figures: Vec::new, thread_balance: || 0, return_freed_pages: || {} };

    /// What `work` returns, and the bytes that it left allocated.
    pub(super) fn weigh<T>(&self, work: impl FnOnce() -> T) -> (T, i64) {
        let before = (self.thread_balance)();
        (work(), (self.thread_balance)() - before)
    }
}
