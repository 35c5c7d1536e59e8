//! How far up the stack it is safe to read.
//!
//! Unwind information can be wrong, as it often is for hand-written assembly. `pthread_getattr_np` would
//! give the bounds, but it allocates under a lock, and knows nothing of a coroutine's stack. So each page
//! is tried once, by asking the kernel to read it.

use crate::sys::is_readable;
use crate::thread::STACK_PAGES;

/// The smallest that a page can be.
const PAGE: usize = 4096;
const COUNT_BITS: u32 = 19;

/// Pages that run without a gap from the stack pointer upwards.
pub(super) struct Bounds {
    first: usize,
    end: usize,
    /// Those of this thread's last walk.
    known: std::ops::Range<usize>,
}

impl Bounds {
    #[inline]
    pub fn from(stack_pointer: usize) -> Self {
        let (page, packed) = (stack_pointer / PAGE, STACK_PAGES.get());
        let known = packed >> COUNT_BITS..(packed >> COUNT_BITS) + packed % (1 << COUNT_BITS);
        let (first, end) = if known.contains(&page) { (known.start, known.end) } else { (page, page + 1) };
        Self { first, end, known }
    }

    /// Whether everything from the stack pointer up to `address` can be read.
    #[inline]
    pub fn reach(&mut self, address: usize) -> bool {
        address <= self.end * PAGE || self.extend(address)
    }

    #[cold]
    fn extend(&mut self, address: usize) -> bool {
        while self.end * PAGE < address {
            match self.known.contains(&self.end) {
                true => self.end = self.known.end,
                false if is_readable(self.end * PAGE) => self.end += 1,
                false => break,
            }
        }
        STACK_PAGES.set(self.first << COUNT_BITS | (self.end - self.first).min((1 << COUNT_BITS) - 1));
        address <= self.end * PAGE
    }
}
