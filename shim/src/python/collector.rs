//! Runs CPython's collector before a reading. Garbage in cycles, the interpreter's free lists and the names
//! in its cache of attributes would otherwise rise for thousands of rounds, exactly as a leak does.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use plateau_tracer::protocol::Flag;
use plateau_tracer::table::Block;
use plateau_tracer::thread;

use crate::link::shared;
use crate::symbols::{address, function};

/// Allocations that other threads may make while a request waits for the main thread.
const PATIENCE: u32 = 200;

type Callback = extern "C-unwind" fn(*mut c_void) -> c_int;

struct Collector {
    is_initialized: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    holds_lock: extern "C" fn() -> c_int,
    /// This and the collector end the calling thread if the interpreter is shutting down.
    lock: extern "C-unwind" fn() -> c_int,
    unlock: extern "C-unwind" fn(c_int),
    collect: extern "C-unwind" fn() -> isize,
    clear_type_cache: extern "C" fn() -> c_uint,
    add_pending_call: extern "C" fn(Callback, *mut c_void) -> c_int,
    allocator_name: Option<extern "C" fn() -> *const c_char>,
}

static COLLECTOR: OnceLock<Collector> = OnceLock::new();
static HAS_RUN: AtomicBool = AtomicBool::new(false);
/// The thread that is running the collector for a reading, or 0.
static COLLECTING: AtomicUsize = AtomicUsize::new(0);
/// 0 unless a collection is wanted. Then it counts the allocations of other threads.
static WAITED: AtomicU32 = AtomicU32::new(0);

pub fn start() -> Option<()> {
    // SAFETY: these are the signatures in CPython's headers.
    let collector = unsafe {
        Collector {
            is_initialized: function(address(c"Py_IsInitialized"))?,
            thread_state: function(address(c"PyGILState_GetThisThreadState"))?,
            holds_lock: function(address(c"PyGILState_Check"))?,
            lock: function(address(c"PyGILState_Ensure"))?,
            unlock: function(address(c"PyGILState_Release"))?,
            collect: function(address(c"PyGC_Collect"))?,
            clear_type_cache: function(address(c"PyType_ClearCache"))?,
            add_pending_call: function(address(c"Py_AddPendingCall"))?,
            allocator_name: function(address(c"_PyMem_GetCurrentAllocatorName")),
        }
    };
    COLLECTOR.set(collector).ok()
}

fn running() -> Option<&'static Collector> {
    COLLECTOR
        .get()
        .filter(|collector| (collector.is_initialized)() != 0)
        .inspect(|_| HAS_RUN.store(true, Relaxed))
}

pub fn has_finalized() -> bool {
    running().is_none() && HAS_RUN.load(Relaxed)
}

/// Collects at once, if Python code led here. Another thread might wait for the lock for ever.
pub fn collect() {
    running().filter(|collector| (collector.thread_state)() != 0).inspect(|collector| collector.run());
}

impl Collector {
    /// CPython leaves a program alone that has disabled the collector.
    fn run(&self) {
        let Some(shared) = shared() else { return };
        let state = (self.lock)();
        (self.clear_type_cache)();
        COLLECTING.store(thread::current(), Relaxed);
        (self.collect)();
        COLLECTING.store(0, Relaxed);
        // SAFETY: it gives null or a static string.
        let allocator =
            self.allocator_name.and_then(|name| unsafe { Some(CStr::from_ptr(name().as_ref()?)) });
        // `-X dev` together with `-E` sets it again.
        if allocator.is_some_and(|name| !name.to_bytes().starts_with(b"malloc")) {
            shared.set(Flag::OwnPythonAllocator);
        }
        (self.unlock)(state);
    }
}

#[inline]
pub fn note_freed(block: &Block) {
    if let collecting @ 1.. = COLLECTING.load(Relaxed)
        && collecting == thread::current()
        && let Some(shared) = shared()
    {
        shared.garbage.add(block.origin.interpreted, block.size as u64);
    }
}

extern "C-unwind" fn serve_request(_: *mut c_void) -> c_int {
    if WAITED.swap(0, Relaxed) != 0 {
        running().inspect(|collector| collector.run());
        crate::prepared();
    }
    0
}

/// Has the main thread collect between two of its instructions, and then tell the harness. This may be
/// called from inside `malloc`. False if there is no interpreter to ask.
pub fn request() -> bool {
    let Some(collector) = running() else { return false };
    // If its queue is full, another thread may still serve the request, and the harness waits only so long.
    if WAITED.swap(1, Relaxed) == 0 {
        (collector.add_pending_call)(serve_request, std::ptr::null_mut());
    }
    true
}

pub fn forget_request() {
    WAITED.store(0, Relaxed);
}

/// Called after each allocation. A main thread that only waits for its workers runs no instruction, so a
/// worker starts a thread to collect in its place.
#[inline]
pub fn hurry() {
    if WAITED.load(Relaxed) != 0 {
        start_thread_if_overdue();
    }
}

#[cold]
fn start_thread_if_overdue() {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    extern "C-unwind" fn run(_: *mut c_void) -> *mut c_void {
        HAS_STARTED.store(true, Release);
        serve_request(std::ptr::null_mut());
        std::ptr::null_mut()
    }
    // SAFETY: it only asks the kernel.
    let is_main = || unsafe { libc::gettid() == libc::getpid() };
    // A thread that holds the interpreter's lock is in Python's code or an extension's, not in pthread's.
    if running().is_none_or(|collector| (collector.holds_lock)() == 0)
        || WAITED.fetch_update(Relaxed, Relaxed, |count| (count > 0).then(|| count.saturating_add(1)))
            != Ok(PATIENCE)
        || is_main()
    {
        return;
    }
    HAS_STARTED.store(false, Relaxed);
    let mut thread = 0;
    // SAFETY: the two types of function differ only in whether the thread may be ended inside it.
    unsafe {
        let run = std::mem::transmute::<
            extern "C-unwind" fn(_) -> _,
            extern "C" fn(*mut c_void) -> *mut c_void,
        >(run);
        if libc::pthread_create(&mut thread, std::ptr::null(), run, std::ptr::null_mut()) == 0 {
            libc::pthread_detach(thread);
            // The interpreter cannot shut down while this thread holds its lock.
            while !HAS_STARTED.load(Acquire) {
                std::thread::yield_now();
            }
        }
    }
}
