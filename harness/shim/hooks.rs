//! The `malloc` and `mmap` families.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::protocol::Errand;
use crate::trace::{self, sys, unwind::Stack};
use crate::{allocator, collector, python, shared};

const NO_MEMORY: c_int = 12;
const INVALID: c_int = 22;

#[inline(always)]
fn stack() -> Stack {
    let mut stack = Stack::capture();
    if let Some(shared) = shared() {
        python::add_frames(&shared.lines, &mut stack);
    }
    stack
}

#[inline(never)]
fn record(block: *mut c_void, size: usize) {
    trace::allocated(block.addr(), size, &stack());
    // The shim has no thread, so what the harness asks for is done by the next thread to allocate.
    if let Some(shared) = shared().filter(|shared| shared.errand.load(Relaxed) != Errand::None as u32) {
        if shared.errand.load(Acquire) == Errand::Purge as u32 {
            allocator::purge();
        }
        shared.allocator.publish(allocator::statistics());
        shared.errand.store(Errand::None as u32, Release);
        collector::collect_soon();
    }
}

#[inline(always)]
fn allocated(block: *mut c_void, size: usize) -> *mut c_void {
    if !block.is_null() && trace::is_recording() {
        record(block, size);
    }
    block
}

fn aligned(align: usize, size: usize) -> *mut c_void {
    allocated(allocator::aligned(align.checked_next_power_of_two().unwrap_or(0), size), size)
}

fn mapped(start: *mut c_void, size: usize) -> *mut c_void {
    if start != sys::FAILED && trace::is_recording() {
        trace::mapped(start.addr(), size, &stack());
    }
    start
}

macro_rules! export {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
            // SAFETY: the caller keeps the contract of the C function of this name.
            unsafe { $body }
        }
    )*};
}
#[cfg(jemalloc)]
pub(crate) use export;

export! {
    malloc(size: usize) -> *mut c_void { allocated(allocator::malloc(size), size) }
    calloc(count: usize, size: usize) -> *mut c_void { allocated(allocator::calloc(count, size), count.wrapping_mul(size)) }
    aligned_alloc(align: usize, size: usize) -> *mut c_void { aligned(align, size) }
    memalign(align: usize, size: usize) -> *mut c_void { aligned(align, size) }
    valloc(size: usize) -> *mut c_void { aligned(sys::page_size(), size) }
    pvalloc(size: usize) -> *mut c_void { aligned(sys::page_size(), size.div_ceil(sys::page_size()).saturating_mul(sys::page_size())) }
    posix_memalign(out: *mut *mut c_void, align: usize, size: usize) -> c_int {
        if !align.is_power_of_two() || align < size_of::<usize>() {
            return INVALID;
        }
        let block = aligned(align, size);
        if block.is_null() {
            return NO_MEMORY;
        }
        *out = block;
        0
    }
    realloc(old: *mut c_void, size: usize) -> *mut c_void {
        match trace::freed(old.addr()) {
            Some(known) => trace::resized(known, allocator::realloc(old, size), size),
            None => allocated(allocator::realloc(old, size), size),
        }
    }
    free(block: *mut c_void) -> () {
        if !block.is_null() {
            trace::freed(block.addr());
            allocator::free(block);
        }
    }
    mmap(at: *mut c_void, size: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> *mut c_void {
        mapped(sys::map(at, size, access, flags, fd, offset), size)
    }
    mmap64(at: *mut c_void, size: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> *mut c_void {
        mapped(sys::map(at, size, access, flags, fd, offset), size)
    }
    munmap(at: *mut c_void, size: usize) -> c_int {
        trace::unmapped(at.addr(), size);
        sys::unmap(at, size)
    }
    mremap(at: *mut c_void, size: usize, new_size: usize, flags: c_int, to: *mut c_void) -> *mut c_void {
        mapped(trace::remapping(at.addr(), size, || sys::remap(at, size, new_size, flags, to)), new_size)
    }
}
