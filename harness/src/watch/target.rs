//! The program that is watched: starting it under the shim, hearing from it, and ending it.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use super::guardian::NOT_STARTED;
use super::protocol::{Message, SOCKET_VARIABLE, Topic};
use super::tracker::Tracker;
use crate::named::named_enum;
use crate::probe::process::Process;

/// How much of the program's output is kept for a report of its failure.
const TAIL_BYTES: usize = 2000;

named_enum! {
    pub enum Allocator {
        Jemalloc = "jemalloc",
        System = "system",
    }
}

impl Allocator {
    fn shim(self) -> &'static [u8] {
        match self {
            Self::Jemalloc => include_bytes!(concat!(env!("OUT_DIR"), "/jemalloc.so")),
            Self::System => include_bytes!(concat!(env!("OUT_DIR"), "/system.so")),
        }
    }
}

/// What to watch.
#[derive(Debug, Clone)]
pub(crate) enum Program {
    Command(Vec<OsString>, Allocator),
    Pid(u32),
}

/// A message from a process, which waits until this is dropped.
pub(crate) struct Mark {
    pub pid: u32,
    pub message: Message,
    _waiting: UnixStream,
}

/// How a program ended.
pub(crate) enum End {
    Success,
    NotStarted(String),
    Failure(String),
}

struct Started {
    guardian: Child,
    /// Gives the end of the output, once every writer has gone.
    output: Option<JoinHandle<VecDeque<u8>>>,
    listener: UnixListener,
    /// In memory, so that nothing is left behind and no folder has to allow programs.
    _shim: File,
}

pub(crate) struct Target {
    tracker: Arc<Mutex<Tracker>>,
    /// `None` if marks are not wanted.
    pub marks: Option<Receiver<Mark>>,
    started: Option<Started>,
    pid: u32,
}

impl Target {
    /// `drives_itself` is true of a script, whose input, output and marks matter, and false of a server.
    pub fn open(program: &Program, drives_itself: bool) -> Result<Self> {
        let (command, allocator) = match program {
            Program::Command(command, allocator) => (command, allocator),
            &Program::Pid(pid) => {
                Process::open(pid)
                    .ok()
                    .and_then(|process| process.status())
                    .with_context(|| format!("there is no running process {pid}"))?;
                return Ok(Self {
                    tracker: Arc::new(Mutex::new(Tracker::new(pid, false))),
                    marks: None,
                    started: None,
                    pid,
                });
            }
        };
        let name = format!("plateau-{}-{:016x}", std::process::id(), fastrand::u64(..));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        let shim = in_memory(allocator.shim()).context("cannot prepare the shim")?;
        let mut preload = OsString::from(format!("/proc/{}/fd/{}", std::process::id(), shim.as_raw_fd()));
        preload.extend(
            std::env::var_os("LD_PRELOAD").iter().flat_map(|others| [" ".as_ref(), others.as_os_str()]),
        );

        let (output, writer) = io::pipe()?;
        let guardian = Command::new("/proc/self/exe")
            .args(["guard".into(), std::process::id().to_string().into(), preload, "--".into()])
            .args(command)
            .env(SOCKET_VARIABLE.to_str()?, name)
            // Otherwise small objects come from arenas, and only the arenas would be seen.
            .env("PYTHONMALLOC", "malloc")
            .env("PYTHONUNBUFFERED", "1")
            .stdin(if drives_itself { Stdio::inherit() } else { Stdio::null() })
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (pid, (sender, marks)) = (guardian.id(), mpsc::channel());
        let tracker = Arc::new(Mutex::new(Tracker::new(pid, true)));
        let (accepting, shared) = (listener.try_clone()?, tracker.clone());
        thread::spawn(move || {
            accepting.incoming().map_while(Result::ok).for_each(|stream| _ = hear(stream, &shared, &sender))
        });
        let output = Some(thread::spawn(move || keep_tail(output, drives_itself)));
        Ok(Self {
            tracker,
            marks: drives_itself.then_some(marks),
            started: Some(Started { guardian, output, listener, _shim: shim }),
            pid,
        })
    }

    pub fn tracker(&self) -> MutexGuard<'_, Tracker> {
        self.tracker.lock().expect("the listener does not panic")
    }

    /// `None` while it runs.
    pub fn end(&mut self) -> Option<End> {
        let Some(Started { guardian, output, .. }) = &mut self.started else {
            return Process::open(self.pid)
                .ok()
                .and_then(|process| process.status())
                .is_none()
                .then_some(End::Success);
        };
        let code = guardian.try_wait().ok()??.code().unwrap_or(128 + libc::SIGKILL);
        let tail = Vec::from(output.take().and_then(|reader| reader.join().ok()).unwrap_or_default());
        let tail = String::from_utf8_lossy(&tail);
        // A tail that was cut begins in the middle of a line.
        let tail = tail
            .split_once('\n')
            .filter(|_| tail.len() >= TAIL_BYTES)
            .map_or(&*tail, |(_, rest)| rest)
            .trim_end();
        let how = match signal_hook::low_level::signal_name(code - 128) {
            _ if code == 0 => return Some(End::Success),
            _ if code == i32::from(NOT_STARTED) => return Some(End::NotStarted(tail.into())),
            Some("SIGKILL") => {
                "it was killed by SIGKILL, which is what the kernel sends when memory runs out".into()
            }
            Some(signal) => format!("it was killed by {signal}"),
            None => format!("it exited with status {code}"),
        };
        Some(End::Failure(format!("{how}\n{tail}").trim_end().into()))
    }

    /// Ends the program, if the harness started it.
    pub fn stop(&mut self) {
        self.marks = None;
        if let Some(Started { mut guardian, listener, .. }) = self.started.take() {
            // SAFETY: the first wakes the listener's thread, which then ends. The second signals a child
            // that has not been waited for.
            unsafe {
                libc::shutdown(listener.as_raw_fd(), libc::SHUT_RDWR);
                if matches!(guardian.try_wait(), Ok(None)) {
                    libc::kill(guardian.id() as i32, libc::SIGTERM);
                }
            }
            // There is nothing more to do for a child that cannot be waited for.
            let _ = guardian.wait();
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.stop();
    }
}

fn in_memory(contents: &[u8]) -> io::Result<File> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    let mut file = unsafe {
        match libc::memfd_create(c"libplateau_shim.so".as_ptr(), libc::MFD_CLOEXEC) {
            ..0 => return Err(io::Error::last_os_error()),
            fd => File::from_raw_fd(fd),
        }
    };
    file.write_all(contents).map(|()| file)
}

/// Anyone on the machine can connect, so only the watched processes are listened to.
fn hear(mut stream: UnixStream, tracker: &Mutex<Tracker>, marks: &Sender<Mark>) -> io::Result<()> {
    let (mut peer, mut length) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as u32);
    // SAFETY: the option is a `ucred`.
    unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    let (pid, mut bytes) = (peer.pid as u32, [0; size_of::<Message>()]);
    let tracker = || tracker.lock().expect("sampling does not panic");
    if !tracker().is_watched(pid) {
        return Ok(());
    }
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.read_exact(&mut bytes)?;
    let message = Message::from_bytes(bytes);
    match message.topic() {
        Some(Topic::Started) => tracker().attach(pid, message.number)?,
        Some(Topic::Unloading) => tracker().remember_code(pid),
        // If nobody wants marks, this drops the stream and the process goes on.
        _ => drop(marks.send(Mark { pid, message, _waiting: stream })),
    }
    Ok(())
}

fn keep_tail(mut output: impl Read, echo: bool) -> VecDeque<u8> {
    let (mut tail, mut buffer) = (VecDeque::new(), [0; 8192]);
    while let Ok(length @ 1..) = output.read(&mut buffer) {
        if echo {
            // Standard output is for the result. A closed log is no reason to stall the program.
            let _ = io::stderr().write_all(&buffer[..length]);
        }
        tail.extend(&buffer[..length]);
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
    }
    tail
}
