//! Runs CPython's collector before a reading. Garbage in cycles, the interpreter's free lists and the names
//! in its cache of attributes would otherwise rise for thousands of rounds, exactly as a leak does.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::trace::table::Kind;
use crate::{function, shared, symbol};

/// Collections that no mark asked for take at most one part in this many of the time.
const TIME_SHARE: u64 = 20;

type Callback = extern "C" fn(*mut c_void) -> c_int;

struct Collector {
    is_initialized: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    lock: extern "C" fn() -> c_int,
    unlock: extern "C" fn(c_int),
    collect: extern "C" fn() -> isize,
    clear_type_cache: extern "C" fn() -> c_uint,
    /// `None` before 3.9, where it raises an error without the lock once the interpreter is shutting down.
    add_pending_call: Option<extern "C" fn(Callback, *mut c_void) -> c_int>,
    start: Instant,
}

static COLLECTOR: OnceLock<Collector> = OnceLock::new();
/// Microseconds from the start until another collection may be scheduled.
static NOT_BEFORE: AtomicU64 = AtomicU64::new(0);

pub fn start() -> Option<()> {
    let is_after_3_8 = symbol(c"PyInterpreterState_Get", false).is_some();
    // SAFETY: these are the documented signatures.
    let collector = unsafe {
        Collector {
            is_initialized: function(c"Py_IsInitialized")?,
            thread_state: function(c"PyGILState_GetThisThreadState")?,
            lock: function(c"PyGILState_Ensure")?,
            unlock: function(c"PyGILState_Release")?,
            collect: function(c"PyGC_Collect")?,
            clear_type_cache: function(c"PyType_ClearCache")?,
            add_pending_call: function(c"Py_AddPendingCall").filter(|_| is_after_3_8),
            start: Instant::now(),
        }
    };
    COLLECTOR.set(collector).ok()
}

pub fn has_started() -> bool {
    COLLECTOR.get().is_some()
}

fn running() -> Option<&'static Collector> {
    COLLECTOR.get().filter(|collector| (collector.is_initialized)() != 0)
}

/// Collects at once, if Python code led here. Another thread might wait for the lock for ever.
/// A program that has disabled the collector is left alone.
pub fn collect() {
    let Some((collector, shared)) =
        running().filter(|collector| (collector.thread_state)() != 0).zip(shared())
    else {
        return;
    };
    let live = || shared.table.live_bytes[Kind::Heap as usize].load(Relaxed);
    let state = (collector.lock)();
    let before = live();
    (collector.clear_type_cache)();
    (collector.collect)();
    shared.garbage_bytes.fetch_add((before - live()).max(0) as u64, Relaxed);
    (collector.unlock)(state);
}

/// Has the main thread collect between two of its instructions. This may be called from inside `malloc`.
pub fn collect_soon() {
    extern "C" fn callback(_: *mut c_void) -> c_int {
        let before = now();
        collect();
        NOT_BEFORE.store(before + TIME_SHARE * (now() - before), Relaxed);
        0
    }
    let add = running().and_then(|collector| collector.add_pending_call);
    let take_turn = || NOT_BEFORE.fetch_update(Relaxed, Relaxed, |time| (time <= now()).then_some(u64::MAX));
    if let Some(add) = add.filter(|_| take_turn().is_ok()) {
        // Its queue may be full.
        if add(callback, std::ptr::null_mut()) != 0 {
            NOT_BEFORE.store(0, Relaxed);
        }
    }
}

fn now() -> u64 {
    COLLECTOR.get().map_or(0, |collector| collector.start.elapsed().as_micros() as u64)
}
