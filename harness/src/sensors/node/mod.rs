//! The JavaScript heap of a Node.js process: lines from V8's sampling profiler, and holders from its snapshots.
//! This file decides when to ask for each, and puts the answers into the process's record.

mod agent;
mod holders;
mod inlining;
mod samples;
mod snapshot;

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

pub(crate) use agent::Agent;
use agent::{Reply, Request};
use holders::Comparison;
use samples::Samples;
use snapshot::Snapshot;

use super::process::available_memory;
use crate::evidence::{Domain, NoSearch, Record, Retention, Site, Stacks};
use crate::thresholds::{LEAST_UNMARKED_READINGS, SAMPLED_TOLERANCE, SMALLEST_PHASE};
use crate::verbose::verbose;

/// The name of the gauge of V8's pages, of which the sampled objects are no part.
pub(crate) const PAGES: &str = "V8's heap, beyond the main thread's objects";

/// Each profile takes a full collection. The program then runs for this many times as long, once it has enough of them to be judged.
const TIME_SHARE: u32 = 10;
/// An answer that takes longer than this much, and this much for each MiB of heap, has waited for native code to return.
const LONGEST_COLLECTION: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(4)];
/// How long an answer is waited for while the program is at rest.
const PATIENCE: Duration = Duration::from_secs(20);
/// A snapshot stops the program for some seconds at this size, and takes several times the heap in memory.
const LARGEST_SNAPSHOT_BYTES: u64 = 256 << 20;
const SNAPSHOT_ROOM: u64 = 16;
/// Another pair is taken only if the heap has grown this many times as much as by the last, and at other lines.
const GROWTH: u64 = 4;
const MOST_PAIRS: usize = 3;
/// Parts of the names of the functions by which V8 samples and takes snapshots.
const PROFILER_FUNCTIONS: [&str; 5] =
    ["HeapProfiler", "HeapSnapshot", "HeapObjectsMap", "v8_inspector::", "node::inspector::"];

/// One profile.
#[derive(Clone, Copy)]
struct Point {
    reading: u32,
    at: Instant,
    /// How many samples the program had caused by then.
    clock: u64,
    /// What it had in its sampled objects and from `malloc`.
    bytes: u64,
}

#[derive(Default)]
pub(crate) struct Node {
    /// `None` if the harness did not start the process.
    socket: Option<PathBuf>,
    pending: Option<Receiver<Option<Reply>>>,
    not_before: Option<Instant>,
    /// The last id in the first snapshot of a pair, and the profile that came with it.
    first_snapshot: Option<(u64, Point)>,
    has_taken_snapshot: bool,
    history: History,
}

#[derive(Default)]
struct History {
    samples: Samples,
    points: Vec<Point>,
    comparisons: Vec<Comparison>,
    /// The growth that the last pair of snapshots was taken for.
    explained_bytes: u64,
    heap_bytes: u64,
    has_workers: bool,
    no_search: Option<NoSearch>,
}

impl Node {
    pub fn new(socket: Option<PathBuf>) -> Self {
        Self { socket, ..Self::default() }
    }

    pub fn start_afresh(&mut self) {
        self.history = History::default();
        self.first_snapshot.iter_mut().for_each(|(_, point)| point.reading = 0);
    }

    pub fn has_samples(&self) -> bool {
        !self.history.points.is_empty()
    }

    /// For the reading of this number. The program may be standing still for it, so unless it `is_at_rest` between two rounds,
    /// the answer is taken in by a later reading.
    pub fn read(&mut self, reading: u32, malloc_bytes: u64, is_at_rest: bool) {
        self.take_answer(reading, malloc_bytes, Duration::ZERO);
        let is_due = is_at_rest || self.not_before.is_none_or(|time| time <= Instant::now());
        if let Some(socket) =
            self.socket.clone().filter(|socket| is_due && self.pending.is_none() && socket.exists())
        {
            let ((sender, receiver), request) = (mpsc::channel(), self.next_request());
            let thread =
                std::thread::Builder::new().spawn(move || sender.send(agent::ask(&socket, request)).is_ok());
            self.pending = thread.ok().map(|_| receiver);
        }
        if is_at_rest {
            self.take_answer(reading, malloc_bytes, PATIENCE);
        }
    }

    fn next_request(&mut self) -> Request {
        let History { samples, points, comparisons, explained_bytes, heap_bytes, no_search, .. } =
            &mut self.history;
        let [start, .., before, now] = points[..] else { return Request::Samples };
        if let Some((last_id, first)) = self.first_snapshot {
            let has_waited = now.at - first.at > first.at.saturating_duration_since(start.at) / 4;
            let enough = if has_waited { SAMPLED_TOLERANCE / 4 } else { SAMPLED_TOLERANCE };
            let has_grown = now.bytes.min(before.bytes) > first.bytes + enough
                && *heap_bytes <= 2 * LARGEST_SNAPSHOT_BYTES;
            return if has_grown { Request::SecondSnapshot(last_id) } else { Request::Samples };
        }
        // It must have risen for good in each of the last two thirds of the time, which start-up alone does not do.
        let floor_from = |share: f64| {
            let time = start.at + (now.at - start.at).mul_f64(share);
            let first = points.partition_point(|point| point.at <= time).saturating_sub(1);
            points[first..].iter().map(|point| point.bytes).min().unwrap_or(0)
        };
        let [early, middle] = [1.0 / 3.0, 2.0 / 3.0].map(floor_from);
        let growth = (middle - early).min(now.bytes - middle);
        if points.len() < 5
            || growth <= (SAMPLED_TOLERANCE / 4).max(GROWTH * *explained_bytes)
            || comparisons.len() >= MOST_PAIRS
        {
            return Request::Samples;
        }
        let is_explained = |last: &Comparison| {
            last.has_a_holder() && samples.bytes_of_new_lines(last.first, last.second) < SAMPLED_TOLERANCE / 2
        };
        if comparisons.last().is_some_and(is_explained) {
            return Request::Samples;
        }
        if *heap_bytes > LARGEST_SNAPSHOT_BYTES
            || available_memory().is_some_and(|room| room < SNAPSHOT_ROOM * *heap_bytes)
        {
            *no_search = Some(NoSearch::TooLarge);
            return Request::Samples;
        }
        *explained_bytes = growth;
        Request::FirstSnapshot
    }

    fn take_answer(&mut self, reading: u32, malloc_bytes: u64, patience: Duration) {
        let Some(answer) = self.pending.as_ref().map(|receiver| receiver.recv_timeout(patience)) else {
            return;
        };
        self.pending.take_if(|_| !matches!(answer, Err(RecvTimeoutError::Timeout)));
        let Ok(Some(Reply { profile, snapshot, cost, end })) = answer else { return };

        let history = &mut self.history;
        // What the first profile has was there before.
        history.samples.take(&profile, if history.points.is_empty() { 0 } else { reading });
        (history.heap_bytes, history.has_workers) = (profile.heap_bytes, profile.has_workers);
        // Each profile makes a sample of its own.
        let clock = profile.last_sample.saturating_sub(history.points.len() as u64);
        let clock = clock.max(history.points.last().map_or(0, |last| last.clock));
        let point = Point { reading, at: end, clock, bytes: history.samples.live_bytes() + malloc_bytes };
        history.points.push(point);

        let [least, per_mebibyte] = LONGEST_COLLECTION;
        let share =
            if history.points.len() > 2 * LEAST_UNMARKED_READINGS { TIME_SHARE } else { TIME_SHARE / 4 };
        self.not_before =
            Some(end + cost.min(least + per_mebibyte * (profile.heap_bytes >> 20) as u32) * share);
        snapshot.as_ref().inspect(|_| verbose!("a snapshot of V8's heap took {:.2} s", cost.as_secs_f64()));
        self.has_taken_snapshot |= snapshot.is_some();
        match (snapshot, self.first_snapshot) {
            (Some(Snapshot::First { last_id }), _) => self.first_snapshot = Some((last_id, point)),
            (Some(Snapshot::Second(gains)), Some((_, first))) => {
                history.comparisons.push(Comparison { first: first.reading, second: reading, gains });
                self.first_snapshot = None;
            }
            _ => {}
        }
    }

    /// Adds the samples to a record whose gauge of [`PAGES`] has all of V8's mappings.
    pub fn add_to(&self, record: &mut Record, stacks: &mut Stacks) {
        let History { samples, points, comparisons, heap_bytes, has_workers, no_search, .. } = &self.history;
        let is_the_profilers = |site: &mut Site| {
            let mut functions = stacks.frames(site.stack).map(|frame| &frame.function);
            site.domain == Domain::Heap
                && functions.any(|function| PROFILER_FUNCTIONS.iter().any(|part| function.contains(part)))
        };
        record
            .other_blocks
            .extend(record.sites.extract_if(.., is_the_profilers).flat_map(|site| site.cohorts));

        let sites = inlining::undo(samples.sites(*heap_bytes, stacks), &record.readings, stacks);
        let mut live = vec![0; record.readings.len()];
        for cohort in sites.iter().flat_map(|site| &site.cohorts) {
            let life = cohort.life(live.len());
            live[life].iter_mut().for_each(|bytes| *bytes += cohort.bytes);
        }
        record.sites.extend(sites);
        for gauge in record.gauges.iter_mut().filter(|gauge| gauge.object.as_deref() == Some(PAGES)) {
            gauge
                .values
                .iter_mut()
                .zip(&live)
                .for_each(|(value, bytes)| *value = 0.max(*value - *bytes as i64));
        }
        // The process's own counts are mostly of V8's compiler and of these collections, and say nothing of the program's work.
        for ((index, reading), bytes) in (0..).zip(&mut record.readings).zip(live) {
            let point = points[points.partition_point(|point| point.reading <= index).saturating_sub(1)];
            (reading.allocations, reading.live_blocks) = (point.clock, 0);
            (reading.known_frames, reading.cpu_seconds) = (0, 0.0);
            reading.footprint.block_bytes += bytes;
        }
        comparisons.iter().for_each(|comparison| comparison.name_holders(record, stacks));
        // Most of what `malloc` has free after a snapshot is what that took.
        if self.has_taken_snapshot {
            record.retention = Retention::default();
        }
        record.no_search = no_search.or(comparisons.is_empty().then_some(NoSearch::EndedFirst));

        let seconds = |reading: u32| record.readings[reading as usize].seconds;
        let (start, end) = (seconds(0), seconds(record.readings.len() as u32 - 1));
        let times = Vec::from_iter(
            [start].into_iter().chain(points.iter().map(|point| seconds(point.reading))).chain([end]),
        );
        let is_regular = points.len() >= record.readings.len()
            || times.array_windows().all(|[before, after]| after - before <= SMALLEST_PHASE * (end - start));
        record.is_heap_sampled = is_regular && !has_workers;
        record.notes.extend(has_workers.then(|| {
            "Only the main thread's JavaScript heap is sampled. Workers are judged by their pages.".into()
        }));
    }
}
