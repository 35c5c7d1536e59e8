//! A command that runs under a guardian, with the end of its output kept.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::ending::End;
use super::guardian::NOT_STARTED;

/// How much of the output is kept for a report of a failure.
const TAIL_BYTES: usize = 2000;

type Tail = Mutex<VecDeque<u8>>;

/// Dropping it ends the command, and all that it started.
pub(crate) struct Guarded {
    guardian: Child,
    tail: Arc<Tail>,
    /// It ends once every writer has gone.
    reader: Option<JoinHandle<()>>,
}

impl Guarded {
    /// What to pass to [`Self::start`]. `libraries` are preloaded, before any that the user preloads.
    pub fn command(libraries: &str, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut preload = OsString::from(libraries);
        preload.extend(
            std::env::var_os("LD_PRELOAD").iter().flat_map(|others| [" ".as_ref(), others.as_os_str()]),
        );
        let mut command = Command::new("/proc/self/exe");
        command.args(["guard".into(), std::process::id().to_string().into(), preload, "--".into()]);
        command.args(words).stdin(Stdio::null());
        command
    }

    /// The same for a line that the user wrote for a shell.
    pub fn shell(line: &OsStr) -> Command {
        Self::command("", ["sh".as_ref(), "-c".as_ref(), line])
    }

    /// With `echo`, its output goes to standard error too. If that is a terminal it writes there itself, so that it
    /// has its colours, its width and its progress bars.
    pub fn start(mut command: Command, echo: bool) -> io::Result<Self> {
        if echo && io::stderr().is_terminal() {
            return Ok(Self {
                guardian: command.stdout(io::stderr()).spawn()?,
                tail: Arc::default(),
                reader: None,
            });
        }
        // Python would hold back what it writes to a pipe.
        command.env("PYTHONUNBUFFERED", "1");
        let ((output, writer), tail) = (io::pipe()?, Arc::<Tail>::default());
        let (guardian, kept) = (command.stdout(writer.try_clone()?).stderr(writer).spawn()?, tail.clone());
        Ok(Self { guardian, tail, reader: Some(thread::spawn(move || keep_tail(output, &kept, echo))) })
    }

    /// The guardian's.
    pub fn pid(&self) -> u32 {
        self.guardian.id()
    }

    pub fn last_lines(&self) -> String {
        let tail = Vec::from(self.tail.lock().expect("the reader does not panic").clone());
        let text = String::from_utf8_lossy(&tail);
        // A tail that was cut begins in the middle of a line.
        text.split_once('\n')
            .filter(|_| tail.len() >= TAIL_BYTES)
            .map_or(&*text, |(_, rest)| rest)
            .trim_end()
            .into()
    }

    /// `None` while it runs.
    pub fn end(&mut self) -> Option<End> {
        let code = self.guardian.try_wait().ok()??.code().unwrap_or(128 + libc::SIGKILL);
        self.reader.take().map(JoinHandle::join);
        Some(match End::of_status(code) {
            _ if code == i32::from(NOT_STARTED) => End::NotStarted(self.last_lines()),
            End::Failure(how) => End::Failure(format!("{how}\n{}", self.last_lines()).trim_end().into()),
            end => end,
        })
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if matches!(self.guardian.try_wait(), Ok(None)) {
            // SAFETY: it signals a child that has not been waited for.
            unsafe { libc::kill(self.pid() as i32, libc::SIGTERM) };
        }
        // There is nothing more to do for a child that cannot be waited for.
        let _ = self.guardian.wait();
    }
}

fn keep_tail(mut output: impl Read, tail: &Tail, echo: bool) {
    let mut buffer = [0; 8192];
    while let Ok(length @ 1..) = output.read(&mut buffer) {
        if echo {
            // Standard output is for the result. A closed log is no reason to stall the program.
            let _ = io::stderr().write_all(&buffer[..length]);
        }
        let mut tail = tail.lock().expect("nothing panics under the lock");
        tail.extend(&buffer[..length]);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
    }
}
