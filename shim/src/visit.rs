//! Tracing a process that is already running, for as long as the harness stays.
//!
//! The harness has one of its threads load the shim and call [`plateau_attach`]. A thread of the shim's own
//! then does the rest, and undoes it when its connection to the harness ends, however that comes about.

use std::ffi::{CStr, c_char};
use std::io::Read;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use plateau_tracer::protocol::Flag;
use plateau_tracer::sys::keeping_errno;
use plateau_tracer::thread::Inside;

use crate::imports::{Library, Redirection};
use crate::{allocator, link, python, session, symbols};

const HOOKS: [&CStr; 14] = [
    // Whatever is seen to be made must be seen to go, so these come first.
    c"free",
    c"munmap",
    c"dlclose",
    c"realloc",
    c"mremap",
    c"malloc",
    c"calloc",
    c"aligned_alloc",
    c"memalign",
    c"posix_memalign",
    c"valloc",
    c"pvalloc",
    c"mmap",
    c"mmap64",
];
const ENDS: usize = 5;
/// How often libraries that have been loaded since are looked for.
const TICK: Duration = Duration::from_millis(50);
/// A hook may still be writing to the table for this long, and an earlier visit may take twice that to end.
const LEAVING: Duration = Duration::from_millis(200);
const PATIENCE: u32 = 40;

/// The id of the process that is being visited, or 0. A forked child finds its parent's.
static VISITED: AtomicU32 = AtomicU32::new(0);

/// Starts a visit by the harness that listens at this name, and returns at once.
///
/// # Safety
/// `socket` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plateau_attach(socket: *const c_char) {
    symbols::note_loaded_late();
    // SAFETY: the caller's. The new thread starts with every signal blocked, so it takes none of the program's.
    keeping_errno(|| unsafe {
        let (socket, mut all, mut before) =
            (CStr::from_ptr(socket).to_owned(), std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name("plateau".into()).spawn(move || take_turn(&socket));
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        drop(thread);
    })
}

fn take_turn(socket: &CStr) {
    let (_inside, pid) = (Inside::enter(), std::process::id());
    let is_ours = |_| VISITED.swap(pid, Acquire) != pid || (std::thread::sleep(TICK), false).1;
    if (0..PATIENCE).any(is_ours) {
        visit(socket);
        VISITED.store(0, Release);
    }
}

fn visit(socket: &CStr) -> Option<()> {
    link::set_harness(socket.to_bytes())?;
    let mut lifeline = link::lifeline().ok()?;
    lifeline.set_read_timeout(Some(TICK)).ok()?;
    let own = Library::all().into_iter().find(|library| library.contains(visit as *const () as usize))?;
    let redirection = |name: &&'static CStr| {
        Some(Redirection {
            name,
            from: symbols::next_address(name)?,
            to: own.while_open(|handle| symbols::look_up(handle, name))?,
        })
    };
    let hooks: Vec<Redirection> = HOOKS.iter().map(redirection).collect::<Option<_>>()?;
    let others = || Vec::from_iter(Library::all().into_iter().filter(|library| *library != own));

    session::prepare();
    // The allocator must be known before a hook asks for it.
    allocator::is_found().then_some(())?;
    let mut known = others();
    for hooks in [&hooks[..ENDS], &hooks[ENDS..]] {
        known.iter().for_each(|library| library.redirect(hooks, true));
    }
    let objects = python::objects::Diverted::start();
    let flags = [
        (Flag::Late, true),
        (Flag::Visited, true),
        (Flag::OwnPythonAllocator, python::is_present() && objects.is_none()),
    ];
    if session::begin(&flags).is_ok() {
        while lifeline.read(&mut [0]).is_err_and(|error| {
            error.kind() == std::io::ErrorKind::WouldBlock || error.kind() == std::io::ErrorKind::Interrupted
        }) {
            let now = others();
            now.iter()
                .filter(|library| !known.contains(library))
                .for_each(|library| library.redirect(&hooks, true));
            known = if now.is_empty() { known } else { now };
        }
    }

    let table = plateau_tracer::pause();
    drop(objects);
    let back = Vec::from_iter(hooks.iter().map(|&Redirection { name, from, to }| Redirection {
        name,
        from: to,
        to: from,
    }));
    known.iter().for_each(|library| library.redirect(&back, false));
    std::thread::sleep(LEAVING);
    // Its address space stays, since nothing can show that no thread is still inside a hook.
    table.inspect(|table| table.release());
    Some(())
}
