//! Captures the calling stack without frame pointers.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(target_arch = "x86_64")]
#[allow(unused_imports, reason = "for the shim")]
pub use super::cfi::{forget_code, hold_loader, release_loader};

/// Native frames. A few more places are kept for an interpreter's.
const NATIVE_DEPTH: usize = 48;
const DEPTH: usize = NATIVE_DEPTH + 8;

/// The function at which stacks end.
pub(super) static OUTERMOST: AtomicUsize = AtomicUsize::new(0);

/// Ends stacks at `function`, so that a site is the same whatever led up to that.
pub fn stop_at(function: usize) {
    OUTERMOST.store(function, Relaxed);
    forget_code();
}

/// Return addresses, innermost first.
#[repr(C)]
pub struct Stack {
    depth: usize,
    frames: [MaybeUninit<u64>; DEPTH],
}

impl Stack {
    #[inline(always)]
    pub fn capture() -> Self {
        let mut stack = Self { depth: 0, frames: [MaybeUninit::uninit(); DEPTH] };
        #[cfg(target_arch = "x86_64")]
        super::cfi::walk(|address| stack.push_native(address));
        #[cfg(not(target_arch = "x86_64"))]
        walk_with_libgcc(&mut stack);
        stack
    }

    #[inline]
    fn push_native(&mut self, address: usize) -> bool {
        self.push(address as u64) && self.depth < NATIVE_DEPTH
    }

    /// False if the stack is full.
    #[inline]
    pub fn push(&mut self, frame: u64) -> bool {
        let Some(place) = self.frames.get_mut(self.depth) else { return false };
        place.write(frame);
        self.depth += 1;
        true
    }

    pub fn frames(&self) -> &[u64] {
        // SAFETY: the first `depth` frames have been written.
        unsafe { std::slice::from_raw_parts(self.frames.as_ptr().cast(), self.depth) }
    }
}

/// Ten times slower than the cached walk, and available everywhere.
#[allow(dead_code, reason = "on x86-64 it is the tests' reference")]
#[inline(never)]
fn walk_with_libgcc(stack: &mut Stack) {
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            visit: extern "C" fn(*mut c_void, &mut Stack) -> c_int,
            stack: &mut Stack,
        ) -> c_int;
        fn _Unwind_GetIP(context: *mut c_void) -> usize;
        fn _Unwind_GetRegionStart(context: *mut c_void) -> usize;
    }
    extern "C" fn visit(context: *mut c_void, stack: &mut Stack) -> c_int {
        // SAFETY: libgcc passes a context that is valid during this call.
        let (address, function) = unsafe { (_Unwind_GetIP(context), _Unwind_GetRegionStart(context)) };
        c_int::from(address == 0 || function == OUTERMOST.load(Relaxed) || !stack.push_native(address))
    }
    // SAFETY: `visit` has the signature that libgcc calls.
    unsafe { _Unwind_Backtrace(visit, stack) };
}

#[cfg(not(target_arch = "x86_64"))]
pub fn forget_code() {}
#[cfg(not(target_arch = "x86_64"))]
pub fn hold_loader() {}
#[cfg(not(target_arch = "x86_64"))]
pub fn release_loader(_in_child: bool) {}

#[cfg(test)]
mod tests {
    use super::*;

    /// Compares the two walks from inside the C library, below frames of several shapes.
    #[test]
    fn the_cached_walk_agrees_with_libgcc() {
        extern "C" fn compare(_: *const c_void, _: *const c_void) -> c_int {
            let (cached, mut reference) =
                (Stack::capture(), Stack { depth: 0, frames: [MaybeUninit::uninit(); DEPTH] });
            walk_with_libgcc(&mut reference);
            let callers = &reference.frames()[2..];
            assert!(
                callers.len() > 8 && cached.frames().ends_with(callers),
                "{:x?}\n{callers:x?}",
                cached.frames()
            );
            0
        }
        #[repr(align(256))]
        struct Aligned([u8; 70_000]);
        #[inline(never)]
        fn descend(levels: usize) {
            let mut frame = std::hint::black_box(Aligned([0; _]));
            match levels {
                // SAFETY: the array has four elements of one byte.
                0 => unsafe { libc::qsort(frame.0.as_mut_ptr().cast(), 4, 1, Some(compare)) },
                _ => descend(levels - 1),
            }
            std::hint::black_box(&frame);
        }
        descend(4);
    }
}
