//! Tracing a process that is already running, for as long as the harness stays.
//!
//! The harness has one of its threads load the shim and call [`plateau_attach`]. A thread of the shim's own
//! then does the rest, and undoes it when its connection to the harness ends, however that comes about.

use std::ffi::{CStr, CString, c_char};
use std::fs::File;
use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::time::Duration;

use plateau_tracer::protocol::{Flag, Shared};
use plateau_tracer::sys::{SpinLock, keeping_errno};
use plateau_tracer::thread::Inside;

use crate::imports::{Library, Redirection, Slot};
use crate::{HOOKS, allocator, gpu, link, python, session, symbols};

/// How often libraries that have been loaded since are looked for.
const TICK: Duration = Duration::from_millis(50);
/// A hook may still be writing to the table for this long, and an earlier attach may take twice that to end.
const LEAVING: Duration = Duration::from_millis(200);
const PATIENCE: u32 = 40;

/// The id of the process that is attached to, or 0. A forked child finds its parent's.
static ATTACHED_PID: AtomicU32 = AtomicU32::new(0);
/// The descriptor of the attach's connection.
static LIFELINE: AtomicI32 = AtomicI32::new(-1);
/// Every slot that may have been redirected. It is held over a fork, so that a child finds it whole.
static SLOTS: SpinLock<Vec<Slot>> = SpinLock::new(Vec::new());

/// Starts tracing for the harness that listens at this name, and returns at once.
///
/// # Safety
/// `socket` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plateau_attach(socket: *const c_char) {
    symbols::note_loaded_late();
    // SAFETY: the caller keeps this function's contract, which covers this use. The new thread starts with every signal blocked, so it takes none of the program's.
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
    let is_ours = |_| ATTACHED_PID.swap(pid, Acquire) != pid || (std::thread::sleep(TICK), false).1;
    if (0..PATIENCE).any(is_ours) {
        trace_until_detached(socket);
        ATTACHED_PID.store(0, Release);
    }
}

fn trace_until_detached(socket: &CStr) -> Option<()> {
    link::set_harness(socket.to_bytes())?;
    let mut lifeline = link::lifeline().ok()?;
    lifeline.set_read_timeout(Some(TICK)).ok()?;
    let (shared, fd) = table().inspect_err(link::report_failure).ok()?;
    let own = Library::all()
        .into_iter()
        .find(|library| library.contains(trace_until_detached as *const () as usize))?;
    // A function that no library has is in no slot.
    let redirection = |name: &[u8]| {
        let name = CString::new(name).ok()?;
        let (from, to) =
            (symbols::next_address(&name)?, own.while_open(|handle| symbols::look_up(handle, &name))?);
        Some(Redirection { name, from, to })
    };
    let names = HOOKS.iter().map(|name| name.as_bytes()).chain([gpu::pytorch::REPORT.to_bytes()]);
    let mut imports =
        Imports { hooks: names.filter_map(redirection).collect(), known: vec![(own, Vec::new(), false)] };

    session::prepare();
    // The allocator must be known before a hook asks for it.
    allocator::is_found().then_some(())?;
    LIFELINE.store(lifeline.as_raw_fd(), Relaxed);
    imports.redirect();
    let sees_objects = (SLOTS.lock(), session::trace_objects()).1;
    let flags = [(Flag::Late, true), (Flag::Attached, true), (Flag::OwnPythonAllocator, !sees_objects)];
    if session::begin(shared, fd, &flags).is_ok() {
        let goes_on = |error: io::Error| {
            [io::ErrorKind::WouldBlock, io::ErrorKind::Interrupted].contains(&error.kind())
        };
        while lifeline.read(&mut [0]).is_err_and(goes_on) {
            imports.redirect();
        }
    }

    plateau_tracer::pause();
    drop((SLOTS.lock(), python::objects::unwrap()));
    imports.restore();
    LIFELINE.store(-1, Relaxed);
    std::thread::sleep(LEAVING);
    shared.clear();
    Some(())
}

/// A table stays mapped, since nothing can show that no thread is still inside a hook. So the next attach uses it again,
/// unless this is a child or the program has closed its file.
fn table() -> io::Result<(&'static Shared, RawFd)> {
    type Identity = (u32, u64, u64);
    static KEPT: SpinLock<Option<(&Shared, ManuallyDrop<File>, Identity)>> = SpinLock::new(None);
    let identity = |file: &File| file.metadata().map(|file| (std::process::id(), file.dev(), file.ino()));
    let last = KEPT.lock().take().filter(|(_, file, known)| identity(file).is_ok_and(|now| now == *known));
    let (shared, file) =
        last.map_or_else(link::new_table, |(shared, file, _)| Ok((shared, ManuallyDrop::into_inner(file))))?;
    let (fd, known) = (file.as_raw_fd(), identity(&file)?);
    *KEPT.lock() = Some((shared, ManuallyDrop::new(file), known));
    Ok((shared, fd))
}

struct Imports {
    hooks: Vec<Redirection>,
    /// Each with its slots, and whether any of those may yet be bound to a function that is redirected.
    known: Vec<(Library, Vec<Slot>, bool)>,
}

impl Imports {
    fn redirect(&mut self) {
        let loaded = Library::all();
        self.known.retain(|(library, ..)| loaded.is_empty() || loaded.contains(library));
        for library in loaded {
            if !self.known.iter().any(|(known, ..)| *known == library) {
                let slots = library.slots(&self.hooks);
                SLOTS.lock().extend(&slots);
                self.known.push((library, slots, true));
            }
        }
        for (library, slots, is_open) in self.known.iter_mut().filter(|(.., is_open)| *is_open) {
            // SAFETY: the library is open.
            let left_alone =
                |_| Some((SLOTS.lock(), slots.iter().filter(|slot| unsafe { !slot.redirect() }).count()).1);
            *is_open = library.while_open(left_alone) != Some(0);
        }
    }

    fn restore(&self) {
        for (library, slots, _) in &self.known {
            library.while_open(|_| {
                let _no_fork = SLOTS.lock();
                // SAFETY: the library is open.
                slots.iter().for_each(|slot| unsafe { slot.restore() });
                Some(())
            });
        }
        *SLOTS.lock() = Vec::new();
    }
}

pub fn before_fork() {
    std::mem::forget(SLOTS.lock());
}

/// A child has no thread that would end the attach, so it ends there at once. It may not use the loader, whose lock another
/// thread may have had.
pub fn after_fork(is_child: bool) {
    // SAFETY: `before_fork` left it locked.
    let mut slots = unsafe { SLOTS.resume() };
    if is_child && let lifeline @ 0.. = LIFELINE.swap(-1, Relaxed) {
        // SAFETY: only a slot that still leads to the shim is written. The descriptor is this process's copy.
        unsafe {
            slots.drain(..).filter(Slot::is_mapped).for_each(|slot| slot.restore());
            libc::close(lifeline);
        }
        python::objects::unwrap();
    }
}
