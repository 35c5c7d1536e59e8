//! The allocator that the program would have had without the shim: glibc's, or one that is preloaded or
//! linked as a library.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use plateau_tracer::hooks::Pointer;
use plateau_tracer::protocol::Statistics;
use plateau_tracer::thread::Inside;

use crate::symbols::{function, library_of, next_address};

struct Functions {
    malloc: extern "C" fn(usize) -> Pointer,
    calloc: extern "C" fn(usize, usize) -> Pointer,
    memalign: extern "C" fn(usize, usize) -> Pointer,
    realloc: unsafe extern "C" fn(Pointer, usize) -> Pointer,
    free: unsafe extern "C" fn(Pointer),
}

static NEXT: OnceLock<Functions> = OnceLock::new();

/// `None` while they are being looked up, which in older glibcs allocates.
#[inline]
fn next() -> Option<&'static Functions> {
    NEXT.get().or_else(look_up)
}

#[cold]
fn look_up() -> Option<&'static Functions> {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    if HAS_BEGUN.swap(true, Relaxed) {
        return None;
    }
    // SAFETY: these are their signatures.
    let functions = unsafe {
        Functions {
            malloc: function(next_address(c"malloc"))?,
            calloc: function(next_address(c"calloc"))?,
            memalign: function(next_address(c"memalign"))?,
            realloc: function(next_address(c"realloc"))?,
            free: function(next_address(c"free"))?,
        }
    };
    Some(NEXT.get_or_init(|| functions))
}

/// For the few blocks that the lookup asks for. They are never reused.
#[repr(align(16))]
struct Early([AtomicU8; 4096]);

static EARLY: Early = Early([const { AtomicU8::new(0) }; _]);

fn early(size: usize) -> Pointer {
    static USED: AtomicUsize = AtomicUsize::new(0);
    let size = size.clamp(1, EARLY.0.len() + 1).next_multiple_of(align_of::<Early>());
    let start = USED.fetch_add(size, Relaxed);
    EARLY.0.get(start..start + size).map_or(null_mut(), |room| room.as_ptr().cast_mut().cast())
}

/// The bytes from `block` on, if it is an early one.
#[inline]
fn early_bytes(block: Pointer) -> Option<&'static [AtomicU8]> {
    EARLY.0.get(block.addr().wrapping_sub(EARLY.0.as_ptr().addr())..).filter(|rest| !rest.is_empty())
}

#[inline]
pub fn malloc(size: usize) -> Pointer {
    next().map_or_else(|| early(size), |next| (next.malloc)(size))
}

#[inline]
pub fn calloc(count: usize, size: usize) -> Pointer {
    next().map_or_else(|| early(count.saturating_mul(size)), |next| (next.calloc)(count, size))
}

pub fn memalign(alignment: usize, size: usize) -> Pointer {
    next().map_or(null_mut(), |next| (next.memalign)(alignment, size))
}

/// # Safety
/// As for C's.
#[inline]
pub unsafe fn realloc(block: Pointer, size: usize) -> Pointer {
    // SAFETY: the caller's, and a new block has room for what is copied.
    unsafe {
        if let (Some(next), None) = (next(), early_bytes(block)) {
            return (next.realloc)(block, size);
        }
        let (new, old) = (malloc(size), early_bytes(block).unwrap_or_default());
        if !new.is_null() {
            new.copy_from(old.as_ptr().cast(), old.len().min(size));
        }
        new
    }
}

/// # Safety
/// As for C's.
#[inline]
pub unsafe fn free(block: Pointer) {
    if let (Some(next), None) = (next(), early_bytes(block)) {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { (next.free)(block) }
    }
}

#[cfg(target_arch = "x86_64")]
pub fn is_found() -> bool {
    next().is_some()
}

/// Whether the allocator's own library holds `address`.
pub fn defines(address: usize) -> bool {
    next().is_some_and(|next| library_of(next.malloc as usize) == library_of(address))
}

/// How each allocator is asked for its figures.
enum Accounts {
    Jemalloc(unsafe extern "C" fn(*const c_char, *mut u64, *mut usize, *const u64, usize) -> c_int),
    Tcmalloc(unsafe extern "C" fn(*const c_char, *mut u64) -> c_int),
    /// Since 2.33.
    Glibc(extern "C" fn() -> libc::mallinfo2),
}

static ACCOUNTS: OnceLock<Accounts> = OnceLock::new();

pub fn start() {
    let own = |name: &CStr| next_address(name).filter(|address| defines(*address));
    // SAFETY: these are their documented signatures.
    let accounts = unsafe {
        (function(own(c"mallctl")).map(Accounts::Jemalloc))
            .or_else(|| function(own(c"MallocExtension_GetNumericProperty")).map(Accounts::Tcmalloc))
            .or_else(|| function(own(c"mallinfo2")).map(Accounts::Glibc))
    };
    accounts.map(|accounts| ACCOUNTS.set(accounts));
}

pub fn is_jemalloc() -> bool {
    matches!(ACCOUNTS.get(), Some(Accounts::Jemalloc(_)))
}

pub fn statistics() -> Statistics {
    let _inside = Inside::enter();
    let only_free = |free_bytes: u64| Statistics { free_bytes, ..Statistics::default() };
    match ACCOUNTS.get() {
        None => Statistics::default(),
        Some(Accounts::Glibc(mallinfo)) => only_free(mallinfo().fordblks as u64),
        Some(Accounts::Tcmalloc(property)) => {
            let names = [
                c"generic.heap_size",
                c"tcmalloc.pageheap_unmapped_bytes",
                c"generic.current_allocated_bytes",
            ];
            let [heap, unmapped, allocated] = names.map(|name| {
                let mut value = 0;
                // SAFETY: each is a `size_t`.
                unsafe { property(name.as_ptr(), &mut value) };
                value
            });
            only_free(heap.saturating_sub(unmapped + allocated))
        }
        Some(Accounts::Jemalloc(mallctl)) => {
            // SAFETY: the epoch is a `uint64_t`.
            unsafe { mallctl(c"epoch".as_ptr(), null_mut(), null_mut(), &1, size_of::<u64>()) };
            let names = [
                c"stats.allocated",
                c"stats.active",
                c"stats.resident",
                c"stats.mapped",
                c"stats.retained",
                c"stats.metadata",
            ];
            let jemalloc = names.map(|name| {
                let mut value = 0;
                // SAFETY: each is a `size_t`.
                unsafe { mallctl(name.as_ptr(), &mut value, &mut size_of::<u64>(), null_mut(), 0) };
                value
            });
            let [allocated, _, resident, ..] = jemalloc;
            Statistics { free_bytes: resident.saturating_sub(allocated), jemalloc }
        }
    }
}
