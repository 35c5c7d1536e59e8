//! The start of tracing in a process, whether the shim was preloaded, inherited or loaded later.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Once, OnceLock};

use plateau_tracer::protocol::{Flag, Shared};
use plateau_tracer::thread;
use plateau_tracer::unwind::{self, modules};

use crate::{allocator, link, python, symbols};

/// Most children soon end or become another program, and a table costs more than the fork did. So a child gets one at
/// its first allocation after it has lived for so long, or has asked for so much. Each block counts as at least the least.
const BRIEF_MILLISECONDS: u64 = 20;
const BRIEF_BYTES: usize = 256 << 10;
const LEAST_BLOCK_BYTES: usize = 256;

/// When this process was forked, if it is waiting to get a table; otherwise 0.
static FORKED_AT: AtomicU64 = AtomicU64::new(0);
static BYTES_SINCE_FORK: AtomicUsize = AtomicUsize::new(0);
/// The address of its descriptor, or 0 under `--attach`.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
/// These are found out once, since a child that is being traced from inside `malloc` should ask the loader nothing.
static HAS_OWN_MALLOC: AtomicBool = AtomicBool::new(false);
static SEES_OBJECTS: AtomicBool = AtomicBool::new(false);
static PYTHON_VERSION: OnceLock<Option<[u32; 2]>> = OnceLock::new();

pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        unwind::hide_library(prepare as *const () as usize);
        allocator::start();
        python::start();
        PYTHON_VERSION.get_or_init(|| {
            python::part_of_version(1).map(|minor| [minor, python::part_of_version(2).unwrap_or(0)])
        });
        // SAFETY: the handlers touch only what is the tracer's.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

extern "C" fn before_fork() {
    #[cfg(target_arch = "x86_64")]
    crate::attach::before_fork();
    modules::before_fork();
}

extern "C" fn in_parent() {
    modules::after_fork_in_parent();
    #[cfg(target_arch = "x86_64")]
    crate::attach::after_fork(false);
}

/// A child starts with an empty table: what it inherits is not growth of its own.
extern "C" fn in_child() {
    modules::after_fork_in_child();
    python::safe_point::forget_request();
    thread::forget_births();
    #[cfg(target_arch = "x86_64")]
    crate::attach::after_fork(true);
    if !symbols::is_loaded_late() {
        BYTES_SINCE_FORK.store(0, Relaxed);
        FORKED_AT.store(milliseconds(), Relaxed);
        MAIN_THREAD.store(thread::current(), Relaxed);
    }
}

/// Never 0.
pub fn milliseconds() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a place for one.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    1 + time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

pub fn is_waiting_to_begin() -> bool {
    FORKED_AT.load(Relaxed) != 0
}

/// Called for each allocation that there is no table for.
#[inline]
pub fn note_untraced(size: usize) {
    let size = size.clamp(LEAST_BLOCK_BYTES, BRIEF_BYTES);
    if let forked_at @ 1.. = FORKED_AT.load(Relaxed)
        && (BYTES_SINCE_FORK.fetch_add(size, Relaxed) + size >= BRIEF_BYTES
            || milliseconds() >= forked_at + BRIEF_MILLISECONDS)
    {
        begin_if_forked();
    }
}

#[cold]
#[inline(never)]
pub fn begin_if_forked() {
    if FORKED_AT.swap(0, Relaxed) != 0 {
        begin_with_new_table(true);
    }
}

/// Whether an interpreter's objects are seen from now on, or there is none.
pub fn trace_objects() -> bool {
    PYTHON_VERSION.get().is_none_or(Option::is_none) || python::objects::wrap().is_some()
}

pub fn begin_preloaded() {
    if python::is_present() {
        python::objects::keep_own_allocator();
    }
    prepare();
    SEES_OBJECTS.store(trace_objects(), Relaxed);
    HAS_OWN_MALLOC.store(!symbols::is_ours(c"malloc"), Relaxed);
    MAIN_THREAD.store(thread::current(), Relaxed);
    begin_with_new_table(false);
}

/// Without a harness to talk to, the program runs untraced.
fn begin_with_new_table(is_late: bool) {
    let flags = [
        (Flag::OwnPythonAllocator, !SEES_OBJECTS.load(Relaxed)),
        (Flag::OwnMalloc, HAS_OWN_MALLOC.load(Relaxed)),
        (Flag::Late, is_late),
    ];
    link::without_cancellation(|| match link::new_table() {
        Ok((shared, file)) => drop(begin(shared, file.as_raw_fd(), &flags)),
        Err(error) => link::report_failure(&error),
    });
}

/// `fd` is the file of `shared`, which is empty.
pub fn begin(shared: &'static Shared, fd: RawFd, flags: &[(Flag, bool)]) -> io::Result<()> {
    let python = PYTHON_VERSION.get().copied().flatten();
    let is_unknown = python.is_some() && !python::frames::can_be_read();
    flags
        .iter()
        .chain(&[(Flag::Python, python.is_some()), (Flag::UnknownPython, is_unknown)])
        .for_each(|(flag, is_set)| shared.assign(*flag, *is_set));
    shared.python.iter().zip(python.unwrap_or_default()).for_each(|(place, part)| place.store(part, Relaxed));
    shared.main_thread.store(MAIN_THREAD.load(Relaxed) as u64, Relaxed);
    shared.table.set_sampled(true);
    link::start(shared, fd)
}
