//! What [`install!`](crate::install) puts in a program: jemalloc for Rust and C alike, under the tracer's
//! hooks, with every allocation counted and every mapping noted.

use std::alloc::{GlobalAlloc, Layout};
use std::ops;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[doc(hidden)]
pub use plateau_tracer::export_hooks;
use plateau_tracer::hooks::{self, Host, Pointer};
use plateau_tracer::ranges::{Range, Ranges};
use plateau_tracer::sys::SpinLock;
use plateau_tracer::thread::Inside;
use tikv_jemalloc_sys as je;
use tikv_jemallocator::Jemalloc;

/// Makes jemalloc the allocator of this program, for Rust and for the C code that it calls, and lets the
/// harness watch it. Use it once, at the top level of a binary, an example or a test file.
#[macro_export]
macro_rules! install {
    () => {
        const _: () = {
            use $crate::sensors::install::{Installed, export_hooks, usable_size};

            #[global_allocator]
            static ALLOCATOR: Installed = Installed;

            // Thread caches would make freed blocks look live, and huge pages would blur residency.
            #[unsafe(export_name = "_rjem_malloc_conf")]
            static SETTINGS: &::std::ffi::c_char = {
                // SAFETY: a C string has a first character.
                unsafe { &*c"tcache:false,narenas:4,thp:never".as_ptr() }
            };

            export_hooks!(Installed);

            #[unsafe(no_mangle)]
            unsafe extern "C" fn malloc_usable_size(block: *const ::std::ffi::c_void) -> usize {
                // SAFETY: the caller keeps this function's contract, which covers this use.
                unsafe { usable_size(block) }
            }
        };
    };
}

#[doc(hidden)]
pub use je::malloc_usable_size as usable_size;

/// The kernel's own default limit.
const MAX_MAPPINGS: usize = 1 << 16;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
/// The mappings that jemalloc has made, and those that anything else has.
static MAPPINGS: [SpinLock<Ranges<[Range; MAX_MAPPINGS]>>; 2] =
    [const { SpinLock::new(Ranges::new([Range::NONE; _])) }; 2];

pub(crate) fn allocations() -> u64 {
    ALLOCATIONS.load(Relaxed)
}

/// The address space that jemalloc has mapped, and that the rest of the program has by calling `mmap` itself.
pub(crate) fn mapped_bytes() -> [u64; 2] {
    MAPPINGS
        .each_ref()
        .map(|ranges| ranges.lock().as_slice().iter().map(|range| (range.end - range.start) as u64).sum())
}

/// The same, range by range.
pub(crate) fn mappings() -> [Vec<ops::Range<usize>>; 2] {
    MAPPINGS.each_ref().map(|ranges| {
        // Allocating under the lock could need it again. This allocation may itself add a range.
        let room = ranges.lock().as_slice().len() + 16;
        let mut copy = Vec::with_capacity(room);
        copy.extend(ranges.lock().as_slice().iter().take(room).map(|range| range.start..range.end));
        copy
    })
}

/// Where those are noted. The notes hold addresses, and keep nothing alive.
pub(crate) fn notes() -> ops::Range<usize> {
    let start = (&raw const MAPPINGS).addr();
    start..start + size_of_val(&MAPPINGS)
}

/// Runs a call into jemalloc, so that what it maps is known to be its own.
pub(crate) fn in_allocator<T>(call: impl FnOnce() -> T) -> T {
    let _inside = Inside::enter();
    call()
}

#[doc(hidden)]
pub struct Installed;

// SAFETY: each is jemalloc's function of that name, and any size may be asked for.
unsafe impl Host for Installed {
    fn malloc(size: usize) -> Pointer {
        // SAFETY: as above.
        unsafe { je::malloc(size) }
    }

    fn calloc(count: usize, size: usize) -> Pointer {
        // SAFETY: as above.
        unsafe { je::calloc(count, size) }
    }

    fn memalign(alignment: usize, size: usize) -> Pointer {
        // SAFETY: as above.
        unsafe { je::aligned_alloc(alignment, size) }
    }

    unsafe fn realloc(block: Pointer, size: usize) -> Pointer {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { je::realloc(block, size) }
    }

    unsafe fn free(block: Pointer) {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { je::free(block) }
    }

    #[inline]
    fn on_allocation() {
        ALLOCATIONS.fetch_add(1, Relaxed);
    }

    fn on_mapping(pages: Range, is_mapped: bool, is_the_allocators: bool) {
        let mut ranges = MAPPINGS[usize::from(!is_the_allocators)].lock();
        ranges.cut(pages, |_, sides| sides);
        if is_mapped {
            // One that there is no room for counts as address space that nothing explains.
            ranges.insert(pages);
        }
    }
}

// SAFETY: every call goes to jemalloc unchanged.
unsafe impl GlobalAlloc for Installed {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        hooks::allocate::<Self>(layout.size(), || unsafe { Jemalloc.alloc(layout) }.cast()).cast()
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        hooks::allocate::<Self>(layout.size(), || unsafe { Jemalloc.alloc_zeroed(layout) }.cast()).cast()
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        let call = || unsafe { Jemalloc.realloc(block, layout, size) }.cast();
        hooks::reallocate::<Self>(block.cast(), size, call).cast()
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        hooks::release::<Self>(block.cast(), || unsafe { Jemalloc.dealloc(block, layout) });
    }
}
