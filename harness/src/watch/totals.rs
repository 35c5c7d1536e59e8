//! The sums of one reading over all the processes that are watched.

use std::sync::atomic::Ordering::Relaxed;

use super::protocol::Shared;
use crate::diagnose::{Gauge, Key, Live};
use crate::report::{RoundEnd, Sample};
use crate::trace::table::Kind;
use crate::{HeapStats, Status};

#[derive(Debug, Clone, Default)]
pub(super) struct Totals {
    pub processes: usize,
    pub status: Status,
    /// `None` if a process that matters is not traced.
    pub heap_bytes: Option<u64>,
    pub mapped_bytes: u64,
    pub jemalloc: Option<HeapStats>,
    /// What the allocators hold beyond live blocks, as of their last statistics.
    pub free_bytes: u64,
}

impl Totals {
    /// Counts one more process, with its table if that shows its heap.
    pub fn add(&mut self, status: &Status, shared: Option<&Shared>) {
        self.status.anonymous_bytes += status.anonymous_bytes;
        self.status.file_bytes += status.file_bytes;
        // The tracer's tables are shared memory, and are left out.
        self.status.rss_bytes += status.anonymous_bytes + status.file_bytes;
        self.status.threads += status.threads;
        self.processes += 1;
        let live = |kind: Kind| {
            shared.map(|shared| shared.table.live_bytes[kind as usize].load(Relaxed).max(0) as u64)
        };
        self.heap_bytes = self.heap_bytes.zip(live(Kind::Heap)).map(|(sum, own)| sum + own);
        self.mapped_bytes += live(Kind::Mapping).unwrap_or(0);
        let Some(statistics) = shared.map(|shared| shared.allocator.read()) else { return };
        self.free_bytes += statistics.free_bytes;
        let [allocated_bytes, active_bytes, resident_bytes, mapped_bytes, retained_bytes, metadata_bytes] =
            statistics.jemalloc;
        // Those of the largest heap stand for the tree.
        if allocated_bytes > self.jemalloc.map_or(0, |largest| largest.allocated_bytes) {
            self.jemalloc = Some(HeapStats {
                allocated_bytes,
                active_bytes,
                resident_bytes,
                mapped_bytes,
                retained_bytes,
                metadata_bytes,
            });
        }
    }

    pub fn sample(&self) -> Sample {
        let Status { anonymous_bytes, file_bytes, .. } = self.status;
        Sample {
            heap_bytes: self.heap_bytes,
            jemalloc: self.jemalloc,
            anonymous_bytes,
            file_bytes,
            ..Sample::default()
        }
    }

    pub fn round_end(&self, round: u64, call: u64, live: &[(Key, Live)]) -> RoundEnd {
        let count = |gauge| {
            live.iter().filter(|(key, _)| *key == Key::Gauge(gauge)).map(|(_, live)| live.count as u64).sum()
        };
        RoundEnd {
            round,
            call,
            heap_bytes: self.heap_bytes,
            anonymous_bytes: self.status.anonymous_bytes,
            threads: self.status.threads,
            descriptors: Some(count(Gauge::Descriptors)),
            children: count(Gauge::Children),
            ..RoundEnd::default()
        }
    }
}
