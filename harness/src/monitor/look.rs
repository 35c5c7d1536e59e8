//! One closer look, on a thread of its own: what `harness watch --attach` does.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, anyhow};

use crate::report::Report;
use crate::targets::{Hunt, script};
use crate::workload::Workload;

const OOM_SCORE: &str = "/proc/self/oom_score_adj";

pub(super) struct Look {
    pub seconds: f64,
    thread: JoinHandle<Result<Report>>,
    stop: Arc<AtomicBool>,
}

impl Look {
    pub fn start(pid: u32, seconds: f64) -> io::Result<Self> {
        let hunt = Hunt {
            duration: Some(Duration::from_secs_f64(seconds)),
            max_rss: Some(u64::MAX),
            ..Hunt::new(Workload::new(1, 1))
        };
        let stop = hunt.interrupt.clone();
        let look = move || {
            // If the look fills the cgroup after all, the kernel is to kill the monitor and not the service.
            let usual = fs::read(OOM_SCORE).and_then(|usual| fs::write(OOM_SCORE, "1000").map(|()| usual));
            let report = script::watch_in_background(pid, &hunt);
            _ = usual.and_then(|usual| fs::write(OOM_SCORE, usual));
            report
        };
        Ok(Self { seconds, stop, thread: std::thread::Builder::new().name("look".into()).spawn(look)? })
    }

    /// It ends at once, with no search for holders.
    pub fn cut_short(&self) {
        self.stop.store(true, Relaxed);
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn finish(self) -> Result<Report> {
        self.thread.join().unwrap_or_else(|_| Err(anyhow!("the monitor failed during it")))
    }
}
