//! Records every live block and mapping with the stack that made it.
//!
//! This runs inside `malloc`, both in this process and, compiled into the shim, in other programs. So
//! it uses no crate, no heap and no thread-local storage, and takes its memory straight from the kernel.

mod blocks;
#[cfg(target_arch = "x86_64")]
mod cfi;
pub mod ranges;
pub mod sys;
pub mod table;
pub mod unwind;

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

pub use blocks::Block;
use blocks::Blocks;
use ranges::Ranges;
use sys::{Mapped, SpinLock};
use table::{Kind, Table};
use unwind::Stack;

/// The kernel merges adjacent mappings, so a leak can make far more than its limit of 65,530.
const MAX_MAPPINGS: usize = 1 << 22;

struct State {
    table: &'static Table,
    blocks: Blocks,
    mappings: Mapped<Ranges<MAX_MAPPINGS>>,
}

/// A flag with a page of any size to itself.
#[repr(align(65536))]
struct Page(AtomicBool);

static STATE: SpinLock<Option<State>> = SpinLock::new(None);
static ACTIVE: Page = Page(AtomicBool::new(false));
/// A thread whose allocations are not the subject's.
static IGNORED_THREAD: AtomicUsize = AtomicUsize::new(0);

/// Starts recording into `table`, and forgets what was recorded before. False if there is no memory for it.
pub fn start(table: &'static Table) -> bool {
    let (Some(blocks), Some(mappings)) = (Blocks::new(), Mapped::zeroed(1)) else { return false };
    let state = State { table, blocks, mappings };
    state.publish_overhead();
    *STATE.lock() = Some(state);
    ACTIVE.0.store(true, Release);
    true
}

/// Stops recording. Nothing writes to the table afterwards, and `survivor` sees each block still live.
pub fn stop(mut survivor: impl FnMut(&Block)) {
    ACTIVE.0.store(false, Release);
    let state = STATE.lock().take();
    if let Some(state) = state {
        state.blocks.iter().for_each(&mut survivor);
        for range in state.mappings[0].as_slice() {
            survivor(&Block {
                address: range.start,
                size: range.end - range.start,
                site: range.site,
                call: range.call,
            });
        }
    }
}

/// Has the kernel switch recording off in any child of a fork, before any of its code runs. The tables
/// are shared memory, and the lock may be held by a thread that the child does not have.
pub fn stop_in_children() {
    sys::zero_in_children(&ACTIVE);
}

/// Lets a new child [`start`] on tables of its own.
///
/// # Safety
/// The caller must be the process's only thread.
#[allow(dead_code, reason = "for the shim")]
pub unsafe fn forget_parent() {
    ACTIVE.0.store(false, Release);
    // SAFETY: whichever thread held the lock does not exist here.
    unsafe { STATE.unlock() };
    // That thread may have been halfway through replacing a table, so they cannot be unmapped.
    std::mem::forget(STATE.lock().take());
}

/// Says whether the calling thread's new allocations are to be left out. One thread can be, at a time.
pub fn ignore_this_thread(ignore: bool) {
    IGNORED_THREAD.store(if ignore { sys::current_thread() } else { 0 }, Relaxed);
}

/// Whether an allocation made now should be recorded.
#[inline]
pub fn is_recording() -> bool {
    ACTIVE.0.load(Acquire) && IGNORED_THREAD.load(Relaxed) != sys::current_thread()
}

fn with_state<T>(action: impl FnOnce(&mut State) -> T) -> Option<T> {
    if ACTIVE.0.load(Acquire) { STATE.lock_unless_held()?.as_mut().map(action) } else { None }
}

/// Call after the allocator has returned the block.
pub fn allocated(address: usize, size: usize, stack: &Stack) {
    with_state(|state| {
        let site = state.table.site(Kind::Heap, stack.frames());
        state.insert(Block { address, size, site, call: state.table.call.load(Relaxed) });
    });
}

/// Call before the allocator takes the block back, or another thread could be given the address first.
#[inline]
pub fn freed(address: usize) -> Option<Block> {
    with_state(|state| {
        let block = state.blocks.remove(address)?;
        state.table.change(block.site, -(block.size as i64), -1);
        Some(block)
    })?
}

/// Takes the result of reallocating a block that [`freed`] gave. It stays with the site that first made it.
pub fn resized(old: Block, new: *mut c_void, size: usize) -> *mut c_void {
    match new.addr() {
        0 if size == 0 => None,
        0 => with_state(|state| state.insert(old)),
        address => with_state(|state| state.insert(Block { address, size, ..old })),
    };
    new
}

pub fn mapped(start: usize, length: usize, stack: &Stack) {
    // A fixed mapping replaces whatever was there.
    unmapped(start, length);
    with_state(|state| {
        let (site, call) = (state.table.site(Kind::Mapping, stack.frames()), state.table.call.load(Relaxed));
        let range = ranges::Range { site, call, ..ranges::Range::pages(start, length) };
        // One that there is no room for stays counted: by then something is leaking.
        state.mappings[0].insert(range);
        state.table.change(site, (range.end - range.start) as i64, 1);
    });
}

/// Call before the kernel takes the pages back, as with [`freed`].
pub fn unmapped(start: usize, length: usize) {
    with_state(|state| state.unmap(start, length));
}

/// Runs `remap`, and forgets the old pages if it succeeds, before another thread can record them as its own.
pub fn remapping(start: usize, length: usize, remap: impl Fn() -> *mut c_void) -> *mut c_void {
    let under_lock = with_state(|state| {
        let moved = remap();
        if moved != sys::FAILED {
            state.unmap(start, length);
        }
        moved
    });
    under_lock.unwrap_or_else(remap)
}

impl State {
    fn insert(&mut self, block: Block) {
        let size = self.blocks.bytes();
        if let Ok(replaced) = self.blocks.insert(block) {
            self.table.change(block.site, block.size as i64, 1);
            replaced.inspect(|old| self.table.change(old.site, -(old.size as i64), -1));
        }
        if self.blocks.bytes() != size {
            self.publish_overhead();
        }
    }

    fn unmap(&mut self, start: usize, length: usize) {
        self.mappings[0]
            .remove(start, length, |site, bytes, pieces| self.table.change(site, -(bytes as i64), pieces));
    }

    fn publish_overhead(&self) {
        self.table.overhead_bytes.store((self.blocks.bytes() + self.mappings.bytes()) as u64, Relaxed);
    }
}
