//! What a report of `harness monitor` has besides.

use plateau_limits::Usage;
use serde::Serialize;

use super::balance::Moment;
use crate::units::{count, rough_time, size};

#[derive(Debug, Clone, Serialize)]
pub struct Monitoring {
    /// How long the service has been watched.
    pub seconds: f64,
    /// False in the last report of a run that ended in order.
    pub is_running: bool,
    /// How often the tracer has been attached.
    pub looks: u32,
    /// The cgroup's limit, or the machine's memory if that leaves less room.
    pub limit_bytes: Option<u64>,
    pub left_bytes: Option<u64>,
    /// `None` unless memory is rising steadily.
    pub seconds_until_limit: Option<u64>,
    pub cgroup: Option<CgroupMemory>,
    pub(crate) balance_history: Vec<Moment>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct CgroupMemory {
    pub anonymous_bytes: u64,
    /// The page cache, without shared memory.
    pub file_bytes: u64,
    pub shared_bytes: u64,
    pub kernel_bytes: u64,
    pub socket_bytes: u64,
    /// Since the monitor started.
    pub oom_kills: u64,
}

impl From<Usage> for CgroupMemory {
    fn from(
        Usage { anonymous_bytes, file_bytes, shared_bytes, kernel_bytes, socket_bytes, oom_kills, .. }: Usage,
    ) -> Self {
        Self { anonymous_bytes, file_bytes, shared_bytes, kernel_bytes, socket_bytes, oom_kills }
    }
}

impl CgroupMemory {
    pub(super) fn kinds(&self) -> [(&'static str, u64); 5] {
        [
            ("anonymous", self.anonymous_bytes),
            ("file", self.file_bytes),
            ("shared", self.shared_bytes),
            ("kernel", self.kernel_bytes),
            ("socket", self.socket_bytes),
        ]
    }
}

impl Monitoring {
    pub(super) fn facts(&self) -> [(&'static str, Option<String>); 3] {
        let reached = self.seconds_until_limit.map_or(String::new(), |seconds| {
            format!("; at this rate it is reached in {}", rough_time(seconds))
        });
        let room = self.left_bytes.zip(self.limit_bytes);
        let so_far = if self.is_running { " so far" } else { "" };
        [
            (
                "Watched",
                Some(format!(
                    "for {}{so_far}, with {}",
                    rough_time(self.seconds as u64),
                    count(self.looks.into(), "closer look")
                )),
            ),
            (
                "Limit",
                room.map(|(left, limit)| {
                    format!("{}, of which {} is left{reached}", size(limit), size(left))
                }),
            ),
            (
                "Cgroup",
                self.cgroup.map(|cgroup| {
                    cgroup.kinds().map(|(kind, bytes)| format!("{kind} {}", size(bytes))).join(", ")
                }),
            ),
        ]
    }
}
