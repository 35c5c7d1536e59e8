//! glibc's own allocator, by the names that the shim does not hide.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use crate::protocol::Statistics;

unsafe extern "C" {
    #[link_name = "__libc_malloc"]
    pub safe fn malloc(size: usize) -> *mut c_void;
    #[link_name = "__libc_calloc"]
    pub safe fn calloc(count: usize, size: usize) -> *mut c_void;
    #[link_name = "__libc_memalign"]
    pub safe fn aligned(align: usize, size: usize) -> *mut c_void;
    #[link_name = "__libc_realloc"]
    pub fn realloc(block: *mut c_void, size: usize) -> *mut c_void;
    #[link_name = "__libc_free"]
    pub fn free(block: *mut c_void);
    safe fn malloc_trim(keep: usize) -> c_int;
}

/// `struct mallinfo2`.
#[repr(C)]
struct Info {
    _before: [usize; 8],
    free_bytes: usize,
    _top_bytes: usize,
}

/// glibc has had it since 2.33.
static INFO: OnceLock<extern "C" fn() -> Info> = OnceLock::new();

pub fn start() {
    if let Some(address) = crate::symbol(c"mallinfo2", true) {
        // SAFETY: that is the function's signature.
        INFO.get_or_init(|| unsafe { std::mem::transmute::<usize, extern "C" fn() -> Info>(address) });
    }
}

/// glibc maps memory without passing the shim, so this is not known.
pub fn address_space() -> u64 {
    0
}

pub fn statistics() -> Statistics {
    Statistics { free_bytes: INFO.get().map_or(0, |info| info().free_bytes as u64), jemalloc: [0; _] }
}

pub fn purge() {
    malloc_trim(0);
}
