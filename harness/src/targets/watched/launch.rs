//! The program that is watched: starting it under the shim, and ending it.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use plateau_tracer::protocol::SOCKET_VARIABLE;

use super::guardian::NOT_STARTED;
use super::listener::{Listener, Waiting};
use super::tree::Tree;
use crate::named::named_enum;
use crate::sensors::process::Process;

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));
const JEMALLOC: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/jemalloc.so"));
/// How much of the program's output is kept for a report of its failure.
const TAIL_BYTES: usize = 2000;

named_enum! {
    pub enum Allocator {
        /// Whichever the program has by itself.
        System = "system",
        Jemalloc = "jemalloc",
    }
}

/// What to watch.
#[derive(Debug, Clone)]
pub(crate) enum Program {
    Command(Vec<OsString>, Allocator),
    Pid(u32),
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
    _listener: Listener,
    /// In memory, so that nothing is left behind and no folder has to allow programs.
    _libraries: Vec<File>,
}

pub(crate) struct Target {
    tree: Arc<Mutex<Tree>>,
    /// The marks and pauses of a program that drives itself.
    pub messages: Option<Receiver<Waiting>>,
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
                let tree = Arc::new(Mutex::new(Tree::new(pid, false)));
                return Ok(Self { tree, messages: None, started: None, pid });
            }
        };
        let contents = [SHIM].into_iter().chain((*allocator == Allocator::Jemalloc).then_some(JEMALLOC));
        let libraries: Vec<File> =
            contents.map(in_memory).collect::<Result<_, _>>().context("cannot prepare the shim")?;
        let path = |library: &File| format!("/proc/{}/fd/{}", std::process::id(), library.as_raw_fd());
        let ours = libraries.iter().map(path).collect::<Vec<_>>().join(" ");
        let mut preload = OsString::from(&ours);
        preload.extend(
            std::env::var_os("LD_PRELOAD").iter().flat_map(|others| [" ".as_ref(), others.as_os_str()]),
        );

        let listener = Listener::bind()?;
        let (output, writer) = io::pipe()?;
        let guardian = Command::new("/proc/self/exe")
            .args(["guard".into(), std::process::id().to_string().into(), preload, "--".into()])
            .args(command)
            .env(SOCKET_VARIABLE.to_str()?, format!("{} {ours}", listener.name))
            // The shim does the same by itself, but cannot for an interpreter that is loaded later.
            .env("PYTHONMALLOC", "malloc")
            .env("PYTHONUNBUFFERED", "1")
            .stdin(if drives_itself { Stdio::inherit() } else { Stdio::null() })
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (pid, tree) = (guardian.id(), Arc::new(Mutex::new(Tree::new(guardian.id(), true))));
        let messages = listener.serve(tree.clone(), drives_itself)?;
        let output = Some(thread::spawn(move || keep_tail(output, drives_itself)));
        let started = Some(Started { guardian, output, _listener: listener, _libraries: libraries });
        Ok(Self { tree, messages, started, pid })
    }

    pub fn tree(&self) -> MutexGuard<'_, Tree> {
        self.tree.lock().expect("the listener does not panic")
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
        self.messages = None;
        if let Some(Started { mut guardian, .. }) = self.started.take() {
            if matches!(guardian.try_wait(), Ok(None)) {
                // SAFETY: it signals a child that has not been waited for.
                unsafe { libc::kill(guardian.id() as i32, libc::SIGTERM) };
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
