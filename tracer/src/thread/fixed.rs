//! Words for each thread, at a fixed distance from its descriptor. The loader makes room for them even in a
//! library that is loaded late, when pthread's first keys may all be taken.

use std::arch::{asm, global_asm};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

global_asm!(
    ".pushsection .tbss.plateau_words,\"awT\",@nobits",
    ".balign 8",
    ".globl plateau_words",
    ".hidden plateau_words",
    ".type plateau_words,@tls_object",
    "plateau_words: .zero 24",
    ".popsection",
);

/// One of three words for each thread, which start as 0.
pub(crate) struct Local(usize);

impl Local {
    pub(super) const fn new(index: usize) -> Self {
        assert!(index < 3);
        Self(index)
    }

    #[inline]
    fn place(&self) -> *mut usize {
        let words: *mut usize;
        // SAFETY: it is the initial-exec way to a thread's variable.
        unsafe {
            asm!("mov {0}, fs:[0]", "add {0}, [rip + plateau_words@GOTTPOFF]", out(reg) words, options(nostack, pure, readonly));
            words.add(self.0)
        }
    }

    #[inline]
    pub fn get(&self) -> usize {
        // SAFETY: the word is this thread's. A signal handler may look at it between any two instructions.
        unsafe { self.place().read_volatile() }
    }

    #[inline]
    pub fn set(&self, value: usize) {
        compiler_fence(SeqCst);
        // SAFETY: as above.
        unsafe { self.place().write_volatile(value) };
        compiler_fence(SeqCst);
    }
}
