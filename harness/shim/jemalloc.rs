//! jemalloc, linked into the shim under a prefix.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::hooks::export;
use crate::protocol::Statistics;
use crate::trace::sys;

unsafe extern "C" {
    #[link_name = "_rjem_malloc"]
    pub safe fn malloc(size: usize) -> *mut c_void;
    #[link_name = "_rjem_calloc"]
    pub safe fn calloc(count: usize, size: usize) -> *mut c_void;
    #[link_name = "_rjem_aligned_alloc"]
    pub safe fn aligned(align: usize, size: usize) -> *mut c_void;
    #[link_name = "_rjem_realloc"]
    pub fn realloc(block: *mut c_void, size: usize) -> *mut c_void;
    #[link_name = "_rjem_free"]
    pub fn free(block: *mut c_void);
    fn _rjem_malloc_usable_size(block: *mut c_void) -> usize;
    fn _rjem_mallctl(
        name: *const c_char,
        old: *mut u64,
        length: *mut usize,
        new: *const u64,
        new_length: usize,
    ) -> c_int;
}

static ADDRESS_SPACE: AtomicU64 = AtomicU64::new(0);

/// The address space that jemalloc holds. The harness needs it fresh, not as of the last statistics.
fn note_space(change: i64) {
    let space = ADDRESS_SPACE.fetch_add(change as u64, Relaxed).wrapping_add(change as u64);
    if let Some(shared) = crate::shared().filter(|_| crate::trace::is_recording()) {
        shared.allocator_space.store(space, Relaxed);
    }
}

export! {
    malloc_usable_size(block: *mut c_void) -> usize { _rjem_malloc_usable_size(block) }
    __wrap_mmap(at: *mut c_void, size: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> *mut c_void {
        let start = sys::map(at, size, access, flags, fd, offset);
        // With an address it changes pages that it has already.
        note_space(if start == sys::FAILED || start == at { 0 } else { size as i64 });
        start
    }
    __wrap_munmap(at: *mut c_void, size: usize) -> c_int {
        note_space(-(size as i64));
        sys::unmap(at, size)
    }
}

pub fn start() {}

pub fn address_space() -> u64 {
    ADDRESS_SPACE.load(Relaxed)
}

pub fn statistics() -> Statistics {
    let read = |name: &CStr| {
        let mut value = 0;
        // SAFETY: each of these is a `size_t`.
        unsafe { _rjem_mallctl(name.as_ptr(), &mut value, &mut size_of::<u64>(), null_mut(), 0) };
        value
    };
    // SAFETY: the epoch is a `uint64_t`.
    unsafe { _rjem_mallctl(c"epoch".as_ptr(), null_mut(), null_mut(), &1, size_of::<u64>()) };
    let jemalloc = [
        c"stats.allocated",
        c"stats.active",
        c"stats.resident",
        c"stats.mapped",
        c"stats.retained",
        c"stats.metadata",
    ]
    .map(read);
    let [allocated, _, resident, .., metadata] = jemalloc;
    Statistics { free_bytes: resident.saturating_sub(allocated + metadata), jemalloc }
}

pub fn purge() {
    // SAFETY: the command takes no value. 4096 is `MALLCTL_ARENAS_ALL`.
    unsafe { _rjem_mallctl(c"arena.4096.purge".as_ptr(), null_mut(), null_mut(), null_mut(), 0) };
}
