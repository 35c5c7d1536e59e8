//! The link to the harness: the shared table, and messages.

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use plateau_tracer::protocol::{Message, PREPARE, SOCKET_VARIABLE, Shared, Topic};
use plateau_tracer::storage;
use plateau_tracer::sys::keeping_errno;
use plateau_tracer::thread::Inside;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

const CANCEL_DISABLE: c_int = 1;

/// A harness that has been stopped must not hold up a process that it has only attached to for longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

static HARNESS: AtomicPtr<SocketAddr> = AtomicPtr::new(std::ptr::null_mut());
static SHARED: AtomicPtr<Shared> = AtomicPtr::new(std::ptr::null_mut());

#[inline]
pub fn shared() -> Option<&'static Shared> {
    // SAFETY: while this process records, the pointer is to its own mapping, which is never unmapped.
    plateau_tracer::is_recording().then(|| unsafe { &*SHARED.load(Acquire) })
}

/// The socket's name, and the libraries that the harness preloads.
pub fn settings() -> Option<(&'static [u8], &'static [u8])> {
    // SAFETY: `getenv` gives null or a C string, and the first environment is never freed.
    let value = unsafe { CStr::from_ptr(libc::getenv(SOCKET_VARIABLE.as_ptr()).as_ref()?) }.to_bytes();
    let space = value.iter().position(|byte| *byte == b' ')?;
    Some((&value[..space], &value[space + 1..]))
}

pub fn find_harness() -> bool {
    settings().and_then(|(name, _)| set_harness(name)).is_some()
}

pub fn set_harness(name: &[u8]) -> Option<()> {
    HARNESS.store(Box::into_raw(SocketAddr::from_abstract_name(name).ok()?.into()), Release);
    Some(())
}

/// A connection that ends when the harness lets go, or dies.
#[cfg(target_arch = "x86_64")]
pub fn lifeline() -> io::Result<UnixStream> {
    send(&Message::new(Topic::Lifeline, 0, b""))
}

/// A table, and its file.
pub fn new_table() -> io::Result<(&'static Shared, File)> {
    let _inside = Inside::enter();
    let file = storage::new_file()?;
    Ok((Box::leak(Shared::open(&file)?.into()), file))
}

/// Shows an empty table to the harness, and starts recording into it.
pub fn start(shared: &'static Shared, fd: RawFd) -> io::Result<()> {
    let _inside = Inside::enter();
    exchange(&Message::new(Topic::Started, fd as u64, b""))?;
    SHARED.store(std::ptr::from_ref(shared).cast_mut(), Release);
    plateau_tracer::start(&shared.table);
    Ok(())
}

/// Tells the harness why this process is not traced.
pub fn report_failure(error: &io::Error) {
    contact(&Message::new(Topic::NotStarted, error.raw_os_error().unwrap_or(libc::EINVAL) as u64, b""));
}

/// Sends a message, waits until the harness has dealt with it, and says whether it wants a reading prepared.
/// If the harness has gone, the program carries on.
pub fn contact(message: &Message) -> bool {
    let _inside = Inside::enter();
    without_cancellation(|| exchange(message).is_ok_and(|reply| reply == PREPARE))
}

/// `malloc` must not become a point of cancellation, nor change `errno`.
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    let mut before = 0;
    // SAFETY: both only set a flag of this thread.
    keeping_errno(|| unsafe {
        pthread_setcancelstate(CANCEL_DISABLE, &mut before);
        let result = work();
        pthread_setcancelstate(before, &mut before);
        result
    })
}

fn send(message: &Message) -> io::Result<UnixStream> {
    // SAFETY: it is null, or was leaked.
    let stream = UnixStream::connect_addr(
        unsafe { HARNESS.load(Acquire).as_ref() }.ok_or(io::ErrorKind::NotConnected)?,
    )?;
    let bytes = std::ptr::from_ref(message).cast();
    // SAFETY: a message is plain bytes.
    if unsafe { libc::send(stream.as_raw_fd(), bytes, size_of::<Message>(), libc::MSG_NOSIGNAL) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(stream)
}

fn exchange(message: &Message) -> io::Result<u8> {
    let (mut stream, mut reply) = (send(message)?, [0]);
    if crate::symbols::is_loaded_late() {
        stream.set_read_timeout(Some(LONGEST_WAIT))?;
    }
    while stream.read(&mut reply).is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
    Ok(reply[0])
}
