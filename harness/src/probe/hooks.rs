//! What [`install!`](crate::install) puts in a program: jemalloc for Rust and C alike, with every
//! allocation counted and every mapping noted.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

pub use tikv_jemalloc_sys as je;
use tikv_jemallocator::Jemalloc;

use crate::trace::ranges::{Range, Ranges};
use crate::trace::sys::{self, SpinLock};
use crate::trace::{self, unwind::Stack};

/// Makes jemalloc the allocator of this program, for Rust and for the C code that it calls, and lets the
/// harness watch it. Use it once, at the top level of a binary, an example or a test file.
#[macro_export]
macro_rules! install {
    () => {
        const _: () = {
            use ::std::ffi::{c_char, c_int, c_void};
            use $crate::probe::hooks::{self, je};

            #[global_allocator]
            static ALLOCATOR: hooks::Allocator = hooks::Allocator;

            // Thread caches would make freed blocks look live, and huge pages would blur residency.
            #[unsafe(export_name = "_rjem_malloc_conf")]
            static SETTINGS: &c_char = {
                // SAFETY: a C string has a first character.
                unsafe { &*c"tcache:false,narenas:4,thp:never".as_ptr() }
            };

            $crate::c_functions! {
                malloc(size: usize) -> *mut c_void { hooks::allocate(size, || je::malloc(size)) }
                calloc(count: usize, size: usize) -> *mut c_void {
                    hooks::allocate(count.wrapping_mul(size), || je::calloc(count, size))
                }
                aligned_alloc(align: usize, size: usize) -> *mut c_void { hooks::allocate_aligned(align, size) }
                memalign(align: usize, size: usize) -> *mut c_void { hooks::allocate_aligned(align, size) }
                valloc(size: usize) -> *mut c_void { hooks::allocate_pages(size) }
                pvalloc(size: usize) -> *mut c_void { hooks::allocate_pages(size) }
                posix_memalign(out: *mut *mut c_void, align: usize, size: usize) -> c_int {
                    let mut error = 0;
                    hooks::allocate(size, || {
                        error = je::posix_memalign(out, align, size);
                        if error == 0 { *out } else { ::std::ptr::null_mut() }
                    });
                    error
                }
                realloc(old: *mut c_void, size: usize) -> *mut c_void {
                    hooks::reallocate(old, size, || je::realloc(old, size))
                }
                free(block: *mut c_void) -> () { hooks::release(block, || je::free(block)) }
                malloc_usable_size(block: *mut c_void) -> usize { je::malloc_usable_size(block) }
                mmap(at: *mut c_void, size: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> *mut c_void {
                    hooks::map(at, size, access, flags, fd, offset)
                }
                mmap64(at: *mut c_void, size: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> *mut c_void {
                    hooks::map(at, size, access, flags, fd, offset)
                }
                munmap(at: *mut c_void, size: usize) -> c_int { hooks::unmap(at, size) }
                mremap(at: *mut c_void, size: usize, new_size: usize, flags: c_int, to: *mut c_void) -> *mut c_void {
                    hooks::remap(at, size, new_size, flags, to)
                }
            }
        };
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! c_functions {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
            // SAFETY: the caller keeps the contract of the C function of this name, and so of jemalloc's.
            unsafe { $body }
        }
    )*};
}

/// jemalloc asks for address space in ever larger pieces, so it never has many.
const MAX_MAPPINGS: usize = 4096;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
/// The mappings that jemalloc has made, and those that anything else has.
static MAPPINGS: [SpinLock<Ranges<MAX_MAPPINGS>>; 2] = [const { SpinLock::new(Ranges::EMPTY) }; 2];
static ALLOCATOR_SPACE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IN_ALLOCATOR: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn allocations() -> u64 {
    ALLOCATIONS.load(Relaxed)
}

/// The address space that jemalloc has taken.
pub(crate) fn allocator_space() -> u64 {
    ALLOCATOR_SPACE.load(Relaxed) as u64
}

/// What jemalloc has mapped, and what the rest of the program has mapped by calling `mmap` itself.
pub(crate) fn mappings() -> [Vec<ops::Range<usize>>; 2] {
    MAPPINGS.each_ref().map(|ranges| {
        // Allocating under the lock could need it again.
        let mut copy = Vec::with_capacity(MAX_MAPPINGS);
        copy.extend(ranges.lock().as_slice().iter().map(|range| range.start..range.end));
        copy
    })
}

/// Runs a call into jemalloc, so that what it maps is known to be its own.
#[inline]
pub(crate) fn in_allocator<T>(call: impl FnOnce() -> T) -> T {
    let outer = IN_ALLOCATOR.replace(true);
    let result = call();
    IN_ALLOCATOR.set(outer);
    result
}

#[inline(never)]
fn record(block: *mut c_void, size: usize) {
    trace::allocated(block.addr(), size, &Stack::capture());
}

#[doc(hidden)]
#[inline]
pub fn allocate(size: usize, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    ALLOCATIONS.fetch_add(1, Relaxed);
    let block = in_allocator(call);
    if !block.is_null() && trace::is_recording() {
        record(block, size);
    }
    block
}

#[doc(hidden)]
pub fn allocate_aligned(align: usize, size: usize) -> *mut c_void {
    // SAFETY: any size and power of two may be asked for.
    allocate(size, || unsafe { je::aligned_alloc(align.checked_next_power_of_two().unwrap_or(0), size) })
}

#[doc(hidden)]
pub fn allocate_pages(size: usize) -> *mut c_void {
    allocate_aligned(sys::page_size(), size)
}

#[doc(hidden)]
#[inline]
pub fn reallocate(old: *mut c_void, size: usize, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let Some(known) = trace::freed(old.addr()) else { return allocate(size, call) };
    ALLOCATIONS.fetch_add(1, Relaxed);
    trace::resized(known, in_allocator(call), size)
}

#[doc(hidden)]
#[inline]
pub fn release(block: *mut c_void, call: impl FnOnce()) {
    trace::freed(block.addr());
    in_allocator(call);
}

/// # Safety
/// As for `mmap`.
#[doc(hidden)]
pub unsafe fn map(
    at: *mut c_void,
    size: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    // SAFETY: the caller's.
    note_mapped(unsafe { sys::map(at, size, access, flags, fd, offset) }, size)
}

/// # Safety
/// As for `munmap`.
#[doc(hidden)]
pub unsafe fn unmap(at: *mut c_void, size: usize) -> c_int {
    forget(at, size);
    if !IN_ALLOCATOR.get() {
        trace::unmapped(at.addr(), size);
    }
    // SAFETY: the caller's.
    unsafe { sys::unmap(at, size) }
}

/// # Safety
/// As for `mremap`.
#[doc(hidden)]
pub unsafe fn remap(
    at: *mut c_void,
    size: usize,
    new_size: usize,
    flags: c_int,
    to: *mut c_void,
) -> *mut c_void {
    // SAFETY: the caller's.
    let start = trace::remapping(at.addr(), size, || unsafe { sys::remap(at, size, new_size, flags, to) });
    if start != sys::FAILED {
        forget(at, size);
    }
    note_mapped(start, new_size)
}

fn note_mapped(start: *mut c_void, size: usize) -> *mut c_void {
    if start != sys::FAILED {
        forget(start, size);
        let (range, own) = (Range::pages(start.addr(), size), IN_ALLOCATOR.get());
        if MAPPINGS[usize::from(!own)].lock_unless_held().is_some_and(|mut all| all.insert(range)) && own {
            ALLOCATOR_SPACE.fetch_add(range.end - range.start, Relaxed);
        }
        if !own && trace::is_recording() {
            trace::mapped(start.addr(), size, &Stack::capture());
        }
    }
    start
}

fn forget(start: *mut c_void, size: usize) {
    let own = IN_ALLOCATOR.get();
    if let Some(mut all) = MAPPINGS[usize::from(!own)].lock_unless_held() {
        all.remove(start.addr(), size, |_, bytes, _| {
            _ = ALLOCATOR_SPACE.fetch_sub(if own { bytes } else { 0 }, Relaxed)
        });
    }
}

#[doc(hidden)]
pub struct Allocator;

// SAFETY: every call goes to jemalloc unchanged.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's.
        allocate(layout.size(), || unsafe { Jemalloc.alloc(layout) }.cast()).cast()
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's.
        allocate(layout.size(), || unsafe { Jemalloc.alloc_zeroed(layout) }.cast()).cast()
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's.
        reallocate(block.cast(), size, || unsafe { Jemalloc.realloc(block, layout, size) }.cast()).cast()
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's.
        release(block.cast(), || unsafe { Jemalloc.dealloc(block, layout) });
    }
}
