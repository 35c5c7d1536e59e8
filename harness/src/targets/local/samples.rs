//! The samples of an untraced run, in storage that is resident before it starts.

use std::time::{Duration, Instant};

use crate::evidence::series::{Series, resident};
use crate::evidence::{ClassChange, RoundEnd, Sample, Stage, Work};
use crate::sensors::{Probe, install};
use crate::subject::Subject;
use crate::targets::speed::{Call, Speed};
use crate::workload::Workload;

// Beyond these a run's record is thinned out, so a soak of any length takes the same memory.
const MAX_CALLS: usize = 1 << 16;
const MAX_ROUNDS: usize = 1 << 12;
const MAX_STAGES: usize = 32;
/// Size classes that may change in an average call before their log is full.
const CLASS_CHANGES_PER_CALL: usize = 4;

/// Everything that is written during a run, at its final size.
pub(super) struct Samples<'a> {
    probe: &'a Probe,
    pub start: Instant,
    pub calls: Series<Sample>,
    pub rounds: Series<RoundEnd>,
    pub stages: Vec<Stage>,
    classes: Vec<u64>,
    pub class_changes: Vec<ClassChange>,
    /// Of the whole run, and of the current round.
    pub speed: [Speed; 2],
    pub allocations: u64,
    pub probe_time: Duration,
}

impl<'a> Samples<'a> {
    pub fn new(probe: &'a Probe, workload: &Workload, rounds: Option<usize>) -> Self {
        let calls = rounds
            .map_or(usize::MAX, |rounds| workload.steps_per_round().saturating_mul(rounds))
            .min(MAX_CALLS);
        let classes = probe.jemalloc.size_class_count();
        Self {
            probe,
            start: Instant::now(),
            calls: Series::with_capacity(calls),
            rounds: Series::with_capacity(rounds.unwrap_or(usize::MAX).min(MAX_ROUNDS)),
            stages: resident(MAX_STAGES),
            classes: vec![0; classes],
            class_changes: resident(classes + CLASS_CHANGES_PER_CALL * calls),
            speed: Default::default(),
            allocations: 0,
            probe_time: Duration::ZERO,
        }
    }

    pub fn stage(&mut self, name: &'static str) {
        let gpu_bytes = self.probe.gpu_bytes();
        let status = self.probe.status();
        let change_bytes =
            self.stages.last().map_or(0, |last| status.rss_bytes as i64 - last.rss_bytes as i64);
        let (rss_bytes, heap_bytes) = (status.rss_bytes, self.probe.heap().allocated_bytes);
        // The kernel's peak is kept less exactly than its RSS.
        let peak_rss_bytes = self
            .stages
            .iter()
            .map(|stage| stage.peak_rss_bytes)
            .fold(status.peak_rss_bytes.max(rss_bytes), u64::max);
        if self.stages.len() < MAX_STAGES {
            self.stages.push(Stage { name, rss_bytes, change_bytes, peak_rss_bytes, heap_bytes, gpu_bytes });
        }
    }

    /// Returns the RSS.
    pub fn call(&mut self, call: &Call, work: &Work, subject: &dyn Subject) -> u64 {
        let began = Instant::now();
        let (heap, status) = (self.probe.heap(), self.probe.status());
        for (class, last) in self.probe.jemalloc.size_classes().zip(&mut self.classes) {
            if class.live_blocks != *last && self.class_changes.len() < self.class_changes.capacity() {
                *last = class.live_blocks;
                self.class_changes.push(ClassChange { call: work.steps, class });
            }
        }
        self.calls.push(Sample {
            call: work.steps,
            round: work.rounds,
            seconds: self.start.elapsed().as_secs_f64(),
            prefill_tokens: call.prefill_tokens,
            generated_tokens: call.generated_tokens,
            allocations: Some(call.allocations),
            heap_bytes: Some(heap.allocated_bytes),
            jemalloc: Some(heap),
            anonymous_bytes: status.anonymous_bytes,
            file_bytes: status.file_bytes,
            shared_bytes: status.shared_bytes,
            free_kv_blocks: subject.kv_pool().map(|pool| pool.free_blocks),
            ..Sample::default()
        });
        self.speed.iter_mut().for_each(|speed| speed.add(call));
        self.allocations += call.allocations;
        self.probe_time += began.elapsed();
        status.rss_bytes
    }

    pub fn round_end(&mut self, work: &Work, subject: &dyn Subject) -> RoundEnd {
        let began = Instant::now();
        // The first reading of a GPU loads a library, which is then in the other figures too.
        let gpu_bytes = self.probe.gpu_bytes();
        let (heap, status, process) = (self.probe.heap(), self.probe.status(), &self.probe.process);
        let end = RoundEnd {
            round: work.rounds - 1,
            call: work.steps,
            heap_bytes: Some(heap.allocated_bytes),
            anonymous_bytes: status.anonymous_bytes,
            other_mapped_bytes: Some(status.address_space_bytes - install::mapped_bytes()[0]),
            threads: status.threads,
            descriptors: Some(process.entries("fd").len() as u64),
            children: process.children().len() as u64,
            kv_blocks_held: subject.kv_pool().map(|pool| pool.total_blocks - pool.free_blocks),
            gpu_bytes,
            tokens_from_disk: subject.tokens_from_disk(),
            throughput: Some(std::mem::take(&mut self.speed[1]).throughput()),
        };
        self.rounds.push(end.clone());
        self.probe_time += began.elapsed();
        end
    }
}
