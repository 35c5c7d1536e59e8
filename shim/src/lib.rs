//! The library that `harness watch` preloads into another program. It puts the tracer on top of the
//! program's own allocator, with a table that the harness can read, and exports the two marks.
//!
//! It keeps no thread and no descriptor, so the program's own counts stay its own.

mod allocator;
mod exec;
mod files;
mod link;
mod operators;
mod python;
mod symbols;

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::Relaxed;

use link::{contact, shared};
use plateau_tracer::hooks::Pointer;
use plateau_tracer::protocol::{Flag, Message, Topic};
use plateau_tracer::table::{Block, StackId};
use plateau_tracer::unwind::{self, modules};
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
        // SAFETY: the caller's.
        unsafe { allocator::realloc(block, size) }
    }

    unsafe fn free(block: Pointer) {
        // SAFETY: the caller's.
        unsafe { allocator::free(block) }
    }

    #[inline]
    fn interpreted_stack(table: &Table) -> StackId {
        python::frames::capture(&table.stacks)
    }

    #[inline]
    fn on_freed(block: Option<Block>) {
        block.inspect(python::collector::note_freed);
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
        python::collector::hurry();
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

extern "C" fn start() {
    exec::start();
    if link::find_harness() {
        unwind::hide_library(start as *const () as usize);
        allocator::start();
        python::start();
        // SAFETY: the handlers touch only what is the tracer's.
        unsafe {
            libc::pthread_atfork(
                Some(modules::before_fork),
                Some(modules::after_fork_in_parent),
                Some(in_child),
            )
        };
        attach(false);
    }
}

/// A child starts with an empty table: what it inherits is not growth of its own.
extern "C" fn in_child() {
    modules::after_fork_in_child();
    python::collector::forget_request();
    attach(true);
}

/// Without a harness to talk to, the program runs untraced.
fn attach(is_late: bool) {
    let flags = [
        (Flag::Python, python::is_present()),
        (Flag::OwnPythonAllocator, python::is_free_threaded()),
        (Flag::OwnMalloc, !symbols::is_ours(c"malloc")),
        (Flag::Late, is_late),
    ];
    let _ = link::attach(|shared| {
        flags.into_iter().filter(|(_, is_set)| *is_set).for_each(|(flag, _)| shared.set(flag));
        shared.python.store(python::minor_version().unwrap_or(0), Relaxed);
        shared.main_thread.store(plateau_tracer::thread::current() as u64, Relaxed);
    });
}

/// This runs inside `malloc`, where Python's collector cannot.
#[cold]
fn pause() {
    let is_importing = || shared().is_some_and(|shared| python::frames::is_importing(&shared.table.stacks));
    if python::collector::has_finalized() {
        shared().inspect(|shared| shared.set(Flag::Finalizing));
    } else if contact(&Message::new(Topic::Paused, is_importing().into(), b""))
        && !python::collector::request()
    {
        prepared();
    }
}

fn prepared() {
    shared().inspect(|shared| shared.publish(allocator::statistics()));
    contact(&Message::new(Topic::Prepared, 0, b""));
}

fn mark(topic: Topic, tokens: u64, label: &[u8]) {
    // glibc walks its free lists for its figures, so only jemalloc's are read after every call.
    shared().filter(|_| allocator::is_jemalloc()).inspect(|shared| shared.publish(allocator::statistics()));
    if shared().is_some() && contact(&Message::new(topic, tokens, label)) {
        python::collector::collect();
        prepared();
    }
}

/// Marks the end of a call that handled `tokens`, and returns once the harness has taken its sample.
///
/// # Safety
/// `label` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plateau_call(label: *const c_char, tokens: usize) {
    // SAFETY: the caller's.
    let label = unsafe { label.as_ref().map_or(c"call", |label| CStr::from_ptr(label)) };
    // ctypes passes a Python integer as a C `int`, and leaves the upper half to chance.
    mark(Topic::Call, u64::from(tokens as u32), label.to_bytes());
}

/// Marks the end of a round, and returns once the harness has taken its sample.
#[unsafe(no_mangle)]
pub extern "C" fn plateau_round() {
    mark(Topic::Round, 0, b"");
}
