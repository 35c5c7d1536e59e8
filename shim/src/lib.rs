//! The library that `harness watch` preloads into another program. It puts the tracer on top of the
//! program's own allocator, with a table that the harness can read, and exports the two marks.
//!
//! When it is preloaded it keeps no thread and no descriptor, so the program's own counts stay its own.

mod allocator;
#[cfg(target_arch = "x86_64")]
mod attach;
mod exec;
mod files;
mod gpu;
#[cfg(target_arch = "x86_64")]
mod imports;
mod link;
mod node;
mod operators;
mod python;
mod session;
mod symbols;

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use link::{contact, shared};
use plateau_tracer::hooks::Pointer;
use plateau_tracer::origin::Interpreted;
use plateau_tracer::protocol::{Flag, Message, Topic};
use plateau_tracer::table::{Block, StackId};
use plateau_tracer::{Host, Table};

struct Shim;

// SAFETY: each goes to the allocator that the program would have had.
unsafe impl Host for Shim {
    fn malloc(size: usize) -> Pointer {
        cleared(allocator::malloc(size), size)
    }

    fn calloc(count: usize, size: usize) -> Pointer {
        allocator::calloc(count, size)
    }

    fn memalign(alignment: usize, size: usize) -> Pointer {
        cleared(allocator::memalign(alignment, size), size)
    }

    unsafe fn realloc(block: Pointer, size: usize) -> Pointer {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { allocator::realloc(block, size) }
    }

    unsafe fn free(block: Pointer) {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { allocator::free(block) }
    }

    #[inline(always)]
    fn interpreted_key() -> Interpreted {
        python::frames::key()
    }

    fn interpreted_stack(table: &Table, only_outside_import: bool) -> StackId {
        python::frames::capture(&table.stacks, only_outside_import)
    }

    #[inline]
    fn on_untraced(size: usize) {
        session::note_untraced(size);
    }

    #[inline]
    fn on_freed(block: Option<Block>) {
        match block {
            Some(block) => python::safe_point::note_freed(&block),
            None => {
                _ = shared()
                    .filter(|shared| shared.has(Flag::Attached))
                    .map(|shared| shared.older_freed.fetch_add(1, Relaxed))
            }
        }
    }

    /// The harness's clock is the count of allocations, so the program stops where it has been told to.
    #[inline]
    fn on_recorded(birth: u64) {
        if let Some(pause_at) = shared().map(|shared| &shared.pause_at)
            && birth >= pause_at.load(Relaxed)
            && birth >= pause_at.swap(u64::MAX, Relaxed)
        {
            pause();
        }
        python::safe_point::hurry();
        python::objects::keep_wrapped();
    }
}

/// A pointer that a block's last user left in it would seem to hold what is now at that address. A larger
/// block is left alone, since clearing it would make more pages resident.
#[inline]
fn cleared(block: Pointer, size: usize) -> Pointer {
    const LARGEST: usize = 4096;
    if size <= LARGEST && !block.is_null() && plateau_tracer::is_recording() {
        // SAFETY: the block has just been made, with this size.
        unsafe { block.cast::<u8>().write_bytes(0, size) };
    }
    block
}

plateau_tracer::export_hooks!(Shim);

#[unsafe(link_section = ".init_array")]
#[used]
static START: extern "C" fn() = start;

/// The harness reads it, to know that the loader has done its work.
#[unsafe(no_mangle)]
static PLATEAU_IS_LOADED: AtomicBool = AtomicBool::new(false);

extern "C" fn start() {
    PLATEAU_IS_LOADED.store(true, Relaxed);
    exec::start();
    if link::find_harness() {
        node::add_agent();
        session::begin_preloaded();
    }
}

#[unsafe(link_section = ".fini_array")]
#[used]
static EXIT: extern "C" fn() = exit;

extern "C" fn exit() {
    announce_end(false);
}

/// Waits for the harness's last reading, once. It takes no lock, since a signal's handler may have called `exit`.
#[cold]
fn announce_end(has_objects: bool) {
    if let Some(shared) = shared().filter(|shared| !shared.has(Flag::Finalizing)) {
        shared.set(Flag::Finalizing);
        if !shared.has(Flag::Attached) {
            contact(&Message::new(Topic::Ending, has_objects.into(), b""));
        }
    }
}

/// This runs inside `malloc`, where Python's objects may be half made.
#[cold]
fn pause() {
    if python::safe_point::has_finalized() {
        announce_end(false);
    } else if contact(&Message::new(Topic::Paused, python::frames::is_importing().into(), b""))
        && !python::safe_point::request()
    {
        prepared();
    }
}

fn prepared() {
    shared().inspect(|shared| shared.publish(allocator::statistics()));
    contact(&Message::new(Topic::Prepared, 0, b""));
}

fn mark(topic: Topic, tokens: u64, label: &[u8]) {
    session::begin_if_forked();
    // A native program that marks its work is judged with no tolerance, and gets every stack.
    shared().inspect(|shared| shared.table.set_sampled(shared.has(Flag::Python)));
    plateau_tracer::thread::forget_births();
    // glibc walks its free lists for its figures, so only jemalloc's are read after every call.
    shared().filter(|_| allocator::is_jemalloc()).inspect(|shared| shared.publish(allocator::statistics()));
    if shared().is_some() && contact(&Message::new(topic, tokens, label)) {
        python::safe_point::collect();
        prepared();
    }
}

/// Marks the end of a call that handled `tokens`, and returns once the harness has taken its sample.
///
/// # Safety
/// `label` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plateau_call(label: *const c_char, tokens: usize) {
    // SAFETY: the caller keeps this function's contract, which covers this use.
    let label = unsafe { label.as_ref().map_or(c"call", |label| CStr::from_ptr(label)) };
    // ctypes passes a Python integer as a C `int`, and leaves the upper half to chance.
    mark(Topic::Call, u64::from(tokens as u32), label.to_bytes());
}

/// Marks the end of a round, and returns once the harness has taken its sample.
#[unsafe(no_mangle)]
pub extern "C" fn plateau_round() {
    mark(Topic::Round, 0, b"");
}
