//! The library that `harness watch` preloads into another program. It stands in for `malloc` and `mmap`,
//! keeps the tracer's table in memory that the harness can read, and exports the two marks.
//!
//! It starts no thread and keeps no descriptor open, so the program's own counts stay its own.

#[cfg_attr(jemalloc, path = "jemalloc.rs")]
#[cfg_attr(not(jemalloc), path = "system.rs")]
mod allocator;
mod collector;
mod hooks;
#[path = "../src/watch/protocol.rs"]
#[allow(dead_code, reason = "the harness uses the other half")]
mod protocol;
mod python;
#[path = "../src/trace/mod.rs"]
#[allow(dead_code, reason = "the harness uses the rest")]
mod trace;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use protocol::{Message, Shared, Topic};
use trace::sys::Mapped;
use trace::unwind;

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn memfd_create(name: *const c_char, flags: c_uint) -> c_int;
    fn send(fd: c_int, data: *const c_void, length: usize, flags: c_int) -> isize;
    safe fn dlerror() -> *const c_char;
    safe fn pthread_atfork(
        prepare: extern "C" fn(),
        parent: extern "C" fn(),
        child: extern "C" fn(),
    ) -> c_int;
}

const CLOSE_ON_EXEC: c_uint = 1;
const NO_SIGPIPE: c_int = 0x4000;

static HARNESS: OnceLock<SocketAddr> = OnceLock::new();
static SHARED: AtomicPtr<Shared> = AtomicPtr::new(std::ptr::null_mut());

#[unsafe(link_section = ".init_array")]
#[used]
static START: extern "C" fn() = start;
#[unsafe(link_section = ".fini_array")]
#[used]
static END: extern "C" fn() = end;

fn shared() -> Option<&'static Shared> {
    // SAFETY: it is null, or points at a mapping that is never unmapped.
    unsafe { SHARED.load(Acquire).as_ref() }
}

/// The first definition of `name` in the program, or with `after_shim` the one that the shim hides.
fn symbol(name: &CStr, after_shim: bool) -> Option<usize> {
    // SAFETY: the handles are `RTLD_NEXT` and `RTLD_DEFAULT`.
    let address = unsafe { dlsym(if after_shim { usize::MAX } else { 0 } as *mut c_void, name.as_ptr()) };
    if address.is_null() {
        // The program must not find an error of ours.
        dlerror();
    }
    (!address.is_null()).then_some(address as usize)
}

/// The program's own function of this name.
///
/// # Safety
/// `F` must be its type.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller's.
    symbol(name, false).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

extern "C" fn start() {
    // SAFETY: `getenv` gives null or a C string.
    let name =
        unsafe { getenv(protocol::SOCKET_VARIABLE.as_ptr()).as_ref().map(|name| CStr::from_ptr(name)) };
    let Some(address) = name.and_then(|name| SocketAddr::from_abstract_name(name.to_bytes()).ok()) else {
        return;
    };
    HARNESS.get_or_init(|| address);
    allocator::start();
    if python::version().is_some_and(|version| version.contains("free-threading")) {
        // Such a build has only its own allocator, and refuses to start if it is asked for another.
        // SAFETY: the program has no other thread yet.
        unsafe { std::env::remove_var("PYTHONMALLOC") };
    } else {
        unwind::stop_at(python::start().unwrap_or(0));
        collector::start();
    }
    trace::stop_in_children();
    extern "C" fn prepare() {
        unwind::hold_loader();
    }
    extern "C" fn in_parent() {
        unwind::release_loader(false);
    }
    pthread_atfork(prepare, in_parent, in_child);
    // Without a harness to talk to, the program runs untraced.
    let _ = attach();
}

/// A child starts with empty tables: what it inherits is not growth of its own.
extern "C" fn in_child() {
    unwind::release_loader(true);
    SHARED.store(std::ptr::null_mut(), Release);
    // SAFETY: this is the only thread of a new child.
    unsafe { trace::forget_parent() };
    let _ = attach();
}

fn attach() -> io::Result<()> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = match unsafe { memfd_create(protocol::TABLE_NAME.as_ptr(), CLOSE_ON_EXEC) } {
        ..0 => return Err(io::Error::last_os_error()),
        fd => unsafe { File::from_raw_fd(fd) },
    };
    file.set_len(size_of::<Shared>() as u64)?;
    let mapping = Mapped::<Shared>::from_file(1, file.as_raw_fd()).ok_or_else(io::Error::last_os_error)?;
    mapping[0].is_python.store(collector::has_started(), Relaxed);
    mapping[0].allocator_space.store(allocator::address_space(), Relaxed);
    contact(&Message::new(Topic::Started, file.as_raw_fd() as u64, b""))?;
    SHARED.store(mapping.as_ptr().cast_mut(), Release);
    std::mem::forget(mapping);
    shared().map(|shared| trace::start(&shared.table));
    Ok(())
}

/// Sends a message, and waits until the harness has dealt with it and hung up.
fn contact(message: &Message) -> io::Result<()> {
    let mut stream = UnixStream::connect_addr(HARNESS.get().ok_or(io::ErrorKind::NotConnected)?)?;
    // SAFETY: a message is plain bytes.
    if unsafe { send(stream.as_raw_fd(), (&raw const *message).cast(), size_of::<Message>(), NO_SIGPIPE) } < 0
    {
        return Err(io::Error::last_os_error());
    }
    while stream.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
    Ok(())
}

fn mark(topic: Topic, number: u64, label: &[u8]) {
    if let Some(shared) = shared() {
        if shared.is_ignored(topic).is_some_and(|ignored| !ignored.load(Relaxed)) {
            collector::collect();
        }
        shared.allocator.publish(allocator::statistics());
        // If the harness has gone, the program carries on.
        let _ = contact(&Message::new(topic, number, label));
    }
}

extern "C" fn end() {
    mark(Topic::Ending, 0, b"");
    // This is the one moment at which a purge changes nothing that is being measured.
    if shared().is_some_and(|shared| shared.purge_at_end.load(Relaxed)) {
        allocator::purge();
        mark(Topic::Purged, 0, b"");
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

/// The harness notes where the library's code was, and the unwinder forgets it.
///
/// # Safety
/// As for `dlclose`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlclose(library: *mut c_void) -> c_int {
    let Some(real) = symbol(c"dlclose", true) else { return -1 };
    mark(Topic::Unloading, 0, b"");
    // SAFETY: this is the C library's `dlclose`.
    let result =
        unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(*mut c_void) -> c_int>(real)(library) };
    unwind::forget_code();
    result
}
