//! Which table is being written to, if any.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use crate::{Table, thread};

/// It has a page of any size to itself, which the kernel zeroes in a child before any of its code runs.
/// The table is shared memory, so a child must never write to its parent's.
#[repr(align(65536))]
struct Page(AtomicPtr<Table>);

static ACTIVE: Page = Page(AtomicPtr::new(null_mut()));
/// Where the kernel will not zero that page, the one process that may record; otherwise 0.
static OWNER: AtomicU32 = AtomicU32::new(0);
static IGNORED_THREAD: AtomicUsize = AtomicUsize::new(0);

/// Starts recording into `table`, which must be new.
pub fn start(table: &'static Table) {
    // SAFETY: the static fills its pages, and zeros are how it began.
    let is_wiped_on_fork = unsafe {
        libc::madvise((&raw const ACTIVE).cast_mut().cast(), size_of::<Page>(), libc::MADV_WIPEONFORK) == 0
    };
    OWNER.store(if is_wiped_on_fork { 0 } else { std::process::id() }, Relaxed);
    ACTIVE.0.store(std::ptr::from_ref(table).cast_mut(), Release);
}

/// Stops recording, and gives the table's memory back.
pub fn stop() {
    pause().inspect(|table| table.clear());
}

/// Stops recording, and gives the table.
pub fn pause() -> Option<&'static Table> {
    table().inspect(|_| _ = ACTIVE.0.swap(null_mut(), AcqRel))
}

/// Says whether the calling thread's new allocations are to be left out. One thread can be, at a time.
pub fn ignore_this_thread(ignore: bool) {
    IGNORED_THREAD.store(if ignore { thread::current() } else { 0 }, Relaxed);
}

#[inline]
pub(crate) fn table() -> Option<&'static Table> {
    // SAFETY: it is null, or came from a static reference.
    let table = unsafe { ACTIVE.0.load(Acquire).as_ref() }?;
    let owner = OWNER.load(Relaxed);
    (owner == 0 || owner == std::process::id()).then_some(table)
}

/// The table, if a block made now belongs in it.
#[inline]
pub(crate) fn table_for_new_blocks() -> Option<&'static Table> {
    let ignored = IGNORED_THREAD.load(Relaxed);
    table().filter(|_| ignored == 0 || ignored != thread::current())
}

/// False in a child that has no table of its own yet.
#[inline]
pub fn is_recording() -> bool {
    table().is_some()
}
