//! Stacks for the tracer's deep calls. The program may be on a coroutine's or a signal handler's, of a few kilobytes.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::storage::{Growing, Parts, Zeroed};

/// Describing a thousand Python frames takes a third of it.
#[repr(C, align(64))]
struct Stack([AtomicU8; 64 << 10]);

// SAFETY: it is bytes.
unsafe impl Zeroed for Stack {}

pub(crate) struct SpareStacks {
    /// As many as `in_use` has bits.
    stacks: Growing<Stack, 1, 7>,
    in_use: AtomicU64,
}

impl SpareStacks {
    pub fn open(parts: &mut Parts) -> io::Result<Self> {
        Ok(Self { stacks: parts.growing()?, in_use: AtomicU64::new(0) })
    }

    pub fn bytes(&self) -> usize {
        self.stacks.mapped_bytes()
    }

    /// Runs `work` on one of them. With none free it runs where it is, since their users may be waiting for this thread.
    #[inline(always)]
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let (mut work, mut result) = (Some(work), None);
        self.run_erased(&mut || result = work.take().map(|work| work()));
        result.expect("it was run")
    }

    #[inline(never)]
    fn run_erased(&self, work: &mut dyn FnMut()) {
        let take = |bits: u64| bits.checked_add(1).map(|carried| bits | carried);
        let Ok(index) = self.in_use.fetch_update(Acquire, Relaxed, take).map(u64::trailing_ones) else {
            return work();
        };
        match self.stacks.get(index as usize) {
            Some(stack) => switch(stack, work),
            None => work(),
        }
        self.in_use.fetch_and(!(1 << index), Release);
    }
}

/// No signal is taken meanwhile. A collector's handler would scan from here to the top of the thread's own stack, and a
/// handler on the alternate stack would overwrite one that this thread has only seemed to leave.
#[cfg(target_arch = "x86_64")]
fn switch(stack: &Stack, mut work: &mut dyn FnMut()) {
    extern "C" fn call(work: &mut &mut dyn FnMut()) {
        work();
    }
    let set_mask = |new: u64| {
        let mut old = 0u64;
        // SAFETY: both masks are of the size that is given.
        unsafe {
            libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &new, &mut old, size_of::<u64>())
        };
        old
    };
    let mask = set_mask(u64::MAX);
    // SAFETY: nothing else uses the stack, its top is aligned, and the callee keeps `r12`.
    unsafe {
        std::arch::asm!(
            "mov r12, rsp", "mov rsp, {top}", "call {call}", "mov rsp, r12",
            top = in(reg) stack.0.as_ptr_range().end, call = sym call, in("rdi") &mut work, out("r12") _, clobber_abi("C"),
        );
    }
    set_mask(mask);
}

/// libgcc's walk starts from where it is called, so it stays on the program's stack.
#[cfg(not(target_arch = "x86_64"))]
fn switch(_: &Stack, work: &mut dyn FnMut()) {
    work();
}
