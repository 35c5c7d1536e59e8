//! Lines for standard error, written by a thread of their own so that a full pipe stalls no request.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

/// Beyond this many, lines are dropped and counted.
const WAITING_LINES: usize = 1024;

enum Entry {
    Line(String),
    /// Dropped when everything before it has been written.
    Flush {
        _done: mpsc::Sender<()>,
    },
}

pub(super) struct Log {
    entries: SyncSender<Entry>,
    dropped: AtomicUsize,
}

impl Log {
    pub fn start() -> io::Result<Self> {
        let (entries, waiting) = mpsc::sync_channel(WAITING_LINES);
        std::thread::Builder::new().name("plateau-log".into()).spawn(move || {
            for entry in waiting {
                if let Entry::Line(line) = entry {
                    let _unless_closed = io::stderr().write_all(line.as_bytes());
                }
            }
        })?;
        Ok(Self { entries, dropped: AtomicUsize::new(0) })
    }

    pub fn line(&self, line: &str) {
        let (text, dropped) = match self.dropped.swap(0, Ordering::Relaxed) {
            0 => (format!("{line}\n"), 0),
            count => (format!("{count} lines were dropped, since nothing read them\n{line}\n"), count),
        };
        if self.entries.try_send(Entry::Line(text)).is_err() {
            self.dropped.fetch_add(dropped + 1, Ordering::Relaxed);
        }
    }

    /// Gives the lines that wait a moment to be written.
    pub fn flush(&self) {
        let (_done, wait) = mpsc::channel();
        drop(self.entries.try_send(Entry::Flush { _done }));
        let _either_way = wait.recv_timeout(Duration::from_secs(1));
    }
}
