//! The start of tracing in a process, whether the shim was preloaded, inherited or loaded later.

use std::io;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::protocol::Flag;
use plateau_tracer::thread;
use plateau_tracer::unwind::{self, modules};

use crate::{allocator, link, python, symbols};

pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        unwind::hide_library(prepare as *const () as usize);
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
    });
}

/// A child starts with an empty table: what it inherits is not growth of its own. The child of a process that is
/// only visited gets none, since it has no thread that would end the visit.
extern "C" fn in_child() {
    modules::after_fork_in_child();
    python::collector::forget_request();
    if !symbols::is_loaded_late() {
        begin_preloaded(true);
    }
}

/// Without a harness to talk to, the program runs untraced.
pub fn begin_preloaded(is_late: bool) {
    let _ = begin(&[
        (Flag::OwnPythonAllocator, python::is_free_threaded()),
        (Flag::OwnMalloc, !symbols::is_ours(c"malloc")),
        (Flag::Late, is_late),
    ]);
}

pub fn begin(flags: &[(Flag, bool)]) -> io::Result<()> {
    link::attach(|shared| {
        let flags = flags.iter().copied().chain([(Flag::Python, python::is_present())]);
        flags.filter(|(_, is_set)| *is_set).for_each(|(flag, _)| shared.set(flag));
        (0..2).for_each(|index| {
            shared.python[index].store(python::part_of_version(index + 1).unwrap_or(0), Relaxed)
        });
        shared.main_thread.store(thread::current() as u64, Relaxed);
    })
}
