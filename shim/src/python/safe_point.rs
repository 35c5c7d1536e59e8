//! Stops CPython for a reading between two of its instructions, where its objects are in order and no thread runs Python.
//!
//! Its cache of attributes and its lists of free tuples are emptied first, since they rise for thousands of rounds as a
//! leak does. Its collector is run only at the program's own marks. Anywhere else, that would change the program's peak, and copy the pages of a forked worker.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use plateau_tracer::protocol::Flag;
use plateau_tracer::table::Block;
use plateau_tracer::{Table, thread};

use crate::link::shared;
use crate::session::milliseconds;
use crate::symbols::{address, function};

/// A request waits for the main thread until other threads have made so many allocations, or one after so long.
const PATIENCE: u32 = 200;
const PATIENCE_MILLISECONDS: u64 = 10;

/// A `PyObject*`.
type Object = usize;
type Callback = extern "C-unwind" fn(*mut c_void) -> c_int;

struct Interpreter {
    is_initialized: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    holds_lock: extern "C" fn() -> c_int,
    /// It ends the calling thread if the interpreter is shutting down.
    lock: extern "C-unwind" fn() -> c_int,
    unlock: extern "C-unwind" fn(c_int),
    clear_type_cache: extern "C" fn() -> c_uint,
    collect: extern "C-unwind" fn() -> isize,
    add_pending_call: extern "C" fn(Callback, *mut c_void) -> c_int,
    error: extern "C" fn() -> Object,
    clear_error: extern "C" fn(),
    modules: extern "C" fn() -> Object,
    item: extern "C" fn(Object, *const c_char) -> Object,
    call_method: unsafe extern "C-unwind" fn(Object, *const c_char, *const c_char, ...) -> Object,
    release: extern "C" fn(Object),
    false_object: usize,
    new_tuple: extern "C-unwind" fn(usize) -> Object,
    untrack: extern "C" fn(Object),
    delete: extern "C" fn(Object),
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();
static HAS_RUN: AtomicBool = AtomicBool::new(false);
/// The thread that is running the collector for a mark, or 0.
static COLLECTING: AtomicUsize = AtomicUsize::new(0);
/// 0 unless a reading is wanted. Then it counts the allocations of other threads.
static WAITED: AtomicU32 = AtomicU32::new(0);
static REQUESTED_AT: AtomicU64 = AtomicU64::new(0);

pub fn start() -> Option<()> {
    // SAFETY: these are the signatures in CPython's headers.
    let interpreter = unsafe {
        Interpreter {
            is_initialized: function(address(c"Py_IsInitialized"))?,
            thread_state: function(address(c"PyGILState_GetThisThreadState"))?,
            holds_lock: function(address(c"PyGILState_Check"))?,
            lock: function(address(c"PyGILState_Ensure"))?,
            unlock: function(address(c"PyGILState_Release"))?,
            clear_type_cache: function(address(c"PyType_ClearCache"))?,
            collect: function(address(c"PyGC_Collect"))?,
            add_pending_call: function(address(c"Py_AddPendingCall"))?,
            error: function(address(c"PyErr_Occurred"))?,
            clear_error: function(address(c"PyErr_Clear"))?,
            modules: function(address(c"PyImport_GetModuleDict"))?,
            item: function(address(c"PyDict_GetItemString"))?,
            call_method: function(address(c"PyObject_CallMethod"))?,
            release: function(address(c"Py_DecRef"))?,
            new_tuple: function(address(c"PyTuple_New"))?,
            untrack: function(address(c"PyObject_GC_UnTrack"))?,
            delete: function(address(c"PyObject_GC_Del"))?,
            false_object: address(c"_Py_FalseStruct")?,
        }
    };
    INTERPRETER.set(interpreter).ok()
}

fn running() -> Option<&'static Interpreter> {
    INTERPRETER
        .get()
        .filter(|interpreter| (interpreter.is_initialized)() != 0)
        .inspect(|_| _ = HAS_RUN.load(Relaxed) || HAS_RUN.swap(true, Relaxed))
}

/// Only an interpreter whose objects are known is stopped, and has its caches emptied.
fn stoppable() -> Option<&'static Interpreter> {
    running().filter(|_| super::frames::can_be_read())
}

#[inline]
pub fn has_finalized() -> bool {
    running().is_none() && HAS_RUN.load(Relaxed)
}

/// For a mark, if Python code led to it. Another thread might wait for the lock for ever.
/// CPython leaves a program alone that has disabled the collector.
pub fn collect() {
    if let Some(interpreter) = stoppable().filter(|interpreter| (interpreter.thread_state)() != 0) {
        let state = (interpreter.lock)();
        COLLECTING.store(thread::current(), Relaxed);
        (interpreter.collect)();
        COLLECTING.store(0, Relaxed);
        interpreter.prepare();
        (interpreter.unlock)(state);
    }
}

#[inline]
pub fn note_freed(block: &Block) {
    if let collecting @ 1.. = COLLECTING.load(Relaxed)
        && collecting == thread::current()
    {
        shared().inspect(|shared| shared.collected.add(block.origin, block.size as u64));
    }
}

impl Interpreter {
    /// The calling thread has its lock.
    fn prepare(&self) {
        (self.clear_type_cache)();
        if let Some(shared) = shared().filter(|_| (self.error)() == 0) {
            self.free_spare_tuples(&shared.table);
            shared.assign(Flag::CollectorOff, self.is_collector_off());
        }
    }

    /// Only a full collection would do this. A new tuple is a spare one for as long as there are any.
    fn free_spare_tuples(&self, table: &Table) {
        const LONGEST: usize = 20;
        const MOST_OF_A_LENGTH: usize = 2000;
        for length in 1..=LONGEST {
            for _ in 0..MOST_OF_A_LENGTH {
                thread::forget_births();
                let (before, tuple @ 1..) = (table.allocations(), (self.new_tuple)(length)) else {
                    return (self.clear_error)();
                };
                let was_spare = table.allocations() == before;
                (self.untrack)(tuple);
                (self.delete)(tuple);
                if !was_spare {
                    break;
                }
            }
        }
    }

    /// Before 3.10 only the module can say. A program that has not imported it has not turned the collector off.
    fn is_collector_off(&self) -> bool {
        let module @ 1.. = (self.item)((self.modules)(), c"gc".as_ptr()) else { return false };
        // SAFETY: a null format means no arguments.
        let answer = unsafe { (self.call_method)(module, c"isenabled".as_ptr(), std::ptr::null()) };
        (self.release)(answer);
        (self.clear_error)();
        answer == self.false_object
    }
}

extern "C-unwind" fn serve_request(_: *mut c_void) -> c_int {
    if let Some(interpreter) = running().filter(|_| WAITED.swap(0, Relaxed) != 0) {
        let state = (interpreter.lock)();
        interpreter.prepare();
        crate::prepared();
        (interpreter.unlock)(state);
    }
    0
}

/// Has the main thread stop between two of its instructions, and then tell the harness. This may be
/// called from inside `malloc`. False if there is no interpreter to ask.
pub fn request() -> bool {
    let Some(interpreter) = stoppable() else { return false };
    // If its queue is full, another thread may still serve the request, and the harness waits only so long.
    REQUESTED_AT.store(milliseconds(), Relaxed);
    if WAITED.swap(1, Relaxed) == 0 {
        (interpreter.add_pending_call)(serve_request, std::ptr::null_mut());
    }
    true
}

pub fn forget_request() {
    WAITED.store(0, Relaxed);
}

/// Called after each allocation. A main thread that only waits for its workers runs no instruction, so a
/// worker starts a thread to stop in its place.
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
    // glibc has `gettid` only from 2.30.
    // SAFETY: it only asks the kernel.
    let is_main = || unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
    // A thread that holds the interpreter's lock is in Python's code or an extension's, not in pthread's.
    if running().is_none_or(|interpreter| (interpreter.holds_lock)() == 0) {
        return;
    }
    let is_late = milliseconds() > REQUESTED_AT.load(Relaxed) + PATIENCE_MILLISECONDS;
    let next = |count: u32| if is_late { PATIENCE } else { count + 1 };
    let before =
        WAITED.fetch_update(Relaxed, Relaxed, |count| (1..PATIENCE).contains(&count).then(|| next(count)));
    if before.map(next) != Ok(PATIENCE) || is_main() {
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
