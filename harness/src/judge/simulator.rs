//! Makes evidence of programs whose truth is known. Time is counted in requests, one to a second.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::evidence::{
    Boundary, Code, Cohort, Evidence, Experiment, Frame, Gauge, Quantity, Reading, Record, Runtime, Site,
    StackId, Stacks, Trial, Work,
};
use crate::thresholds::READING_STEP;

const ALLOCATIONS_PER_REQUEST: f64 = 5000.0;
const NEVER: f64 = f64::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Read at the end of rounds, while it stands still.
    Marks(Runtime),
    /// Read at any point of its work.
    NoMarks,
    /// Only its RSS is seen.
    Proc,
}

#[derive(Debug, Clone, Copy)]
struct Block {
    line: u32,
    born: f64,
    died: f64,
    bytes: f64,
}

#[derive(Debug, Clone)]
pub struct Program {
    pub requests: usize,
    /// What it is made of, for a test that fails.
    pub parts: Vec<String>,
    blocks: Vec<Block>,
    /// Whether it frees everything at its end.
    pub tidies_up: bool,
}

/// Spread evenly over the orders of magnitude.
pub fn between(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}

impl Program {
    pub fn new(requests: usize) -> Self {
        Self { requests, parts: Vec::new(), blocks: Vec::new(), tidies_up: false }
    }

    pub fn keep(&mut self, line: u32, born: f64, died: Option<f64>, bytes: f64) {
        self.blocks.push(Block { line, born, died: died.unwrap_or(NEVER), bytes });
    }

    /// One buffer, which is replaced whenever `size` asks for a larger one.
    fn buffer(&mut self, line: u32, mut size: impl FnMut(usize) -> f64) {
        let mut held = 0.0;
        for request in 0..self.requests {
            let (wanted, now) = (size(request), request as f64 + 0.3);
            if wanted > held {
                self.blocks.last_mut().filter(|_| held > 0.0).into_iter().for_each(|old| old.died = now);
                self.keep(line, now, None, wanted);
                held = wanted;
            }
        }
    }

    /// Adds something that does not leak, at `line`, of about `bytes` in all.
    pub fn add_flat(&mut self, rng: &mut Rng, line: u32, bytes: f64) {
        let (requests, kind) = (self.requests, rng.usize(..8));
        let length = between(rng, 1.0, (requests as f64 / 5.0).max(1.1)).round() as usize;
        let (entry, times) =
            (bytes / length as f64, (0..requests).map(|request| (request, request as f64 + 0.3)));
        let name = match kind {
            0 => {
                self.keep(line, -1.0, None, bytes);
                "start-up"
            }
            1 => {
                times.for_each(|(_, now)| {
                    self.keep(line, now, Some(now + 0.6 * rng.f64()), bytes * rng.f64())
                });
                "temporaries"
            }
            2 => {
                times.for_each(|(request, now)| {
                    self.keep(line, now, Some(((request / length + 1) * length) as f64 + 0.2), entry)
                });
                "sawtooth"
            }
            3 => {
                times.for_each(|(_, now)| {
                    self.keep(line, now, Some(now + length as f64), 2.0 * entry * rng.f64())
                });
                "ring"
            }
            4 => {
                let mut slots: Vec<usize> = Vec::new();
                for (_, now) in times {
                    if slots.len() == length {
                        self.blocks[slots.swap_remove(rng.usize(..length))].died = now;
                    }
                    slots.push(self.blocks.len());
                    self.keep(line, now, None, entry * (0.5 + rng.f64()));
                }
                "evicting cache"
            }
            5 => {
                times.take(length).for_each(|(_, now)| self.keep(line, now, None, entry));
                "full cache"
            }
            6 => {
                self.buffer(line, |request| entry * (request.min(length / 2) + 1).next_power_of_two() as f64);
                "vector that stops doubling"
            }
            _ => {
                // Inputs come in a few sizes, as batches do.
                let sizes = (requests / 16).clamp(1, 16);
                self.buffer(line, |_| bytes * rng.usize(1..=sizes) as f64 / sizes as f64);
                "high-water mark"
            }
        };
        self.parts.push(format!("{name} of {bytes:.0} over {length} at {line}"));
    }

    /// Adds a leak of `rate` bytes a request at `line`. Says whether it is one buffer that is replaced.
    pub fn add_leak(&mut self, rng: &mut Rng, line: u32, rate: f64) -> bool {
        let (requests, kind) = (self.requests, rng.usize(..8));
        let every = between(rng, 1.0, (requests as f64 / 12.0).max(1.1)).round() as usize;
        let times = (0..requests).map(|request| request as f64 + 0.4);
        let name = match kind {
            0 => {
                self.buffer(line, |request| rate * (request + 1).next_power_of_two() as f64);
                "vector that doubles"
            }
            1 => {
                self.buffer(line, |request| rate * (request + 1) as f64);
                "string that is rebuilt"
            }
            2 => {
                times.step_by(every).for_each(|now| self.keep(line, now, None, rate * every as f64));
                "leak now and then"
            }
            3 => {
                times.for_each(|now| self.keep(line, now, None, rate * (0.5 + rng.f64())));
                "leak of varying size"
            }
            _ => {
                times.for_each(|now| self.keep(line, now, None, rate));
                "leak"
            }
        };
        self.parts.push(format!("{name} of {rate:.0} a request at {line}"));
        kind < 2
    }

    pub fn reading_times(&self, mode: Mode, rng: &mut Rng) -> Vec<f64> {
        let end = self.requests as f64;
        let next = |now: f64| match mode {
            Mode::Marks(_) => now + (now * READING_STEP).floor().max(1.0),
            Mode::NoMarks => now + (now * READING_STEP).max(end / 60.0),
            Mode::Proc => now + (now * READING_STEP / 4.0).max(end / 400.0),
        };
        let first = if matches!(mode, Mode::Marks(_)) { 1.0 } else { rng.f64() };
        Vec::from_iter(
            std::iter::successors(Some(first), |now| Some(next(*now))).take_while(|now| *now <= end),
        )
    }

    pub fn evidence(&self, mode: Mode, rng: &mut Rng) -> Evidence {
        let (mut times, mut stacks) = (self.reading_times(mode, rng), Stacks::default());
        let tidies_up = self.tidies_up && !matches!(mode, Mode::Marks(_));
        let end = if tidies_up { self.requests as f64 } else { NEVER };
        times.extend(tidies_up.then_some(1.01 * self.requests as f64));
        let record = self.record(mode, &times, end, &mut stacks, rng);
        let work = record.readings[record.readings.len() - 1].work;
        let trial = Trial {
            workload: None,
            experiment: Experiment::Observed,
            work,
            seconds: self.requests as f64,
            records: vec![record],
        };
        Evidence { trials: vec![trial], stacks, ..Evidence::default() }
    }

    /// RSS at each reading: the lowest of a few polls since the one before, as the sensor takes it.
    fn resident(&self, times: &[f64], end: f64, rng: &mut Rng) -> Vec<i64> {
        const POLLS: usize = 3;
        let starts = [0.0].into_iter().chain(times.iter().copied());
        let mut polls = Vec::from_iter(
            starts
                .zip(times)
                .flat_map(|(start, end)| [(); POLLS].map(|()| start + (end - start) * rng.f64())),
        );
        polls.sort_by(f64::total_cmp);
        let mut changes = vec![0.0; polls.len() + 1];
        for block in &self.blocks {
            changes[polls.partition_point(|poll| *poll < block.born.min(end))] += block.bytes;
            changes[polls.partition_point(|poll| *poll < block.died.min(end))] -= block.bytes;
        }
        let (mut live, jitter) = (200e6, between(rng, 4e3, 4e5));
        let mut poll = |change: &f64| {
            live += change;
            (live + jitter * rng.f64()) as i64 / 4096 * 4096
        };
        changes
            .as_chunks::<POLLS>()
            .0
            .iter()
            .map(|changes| changes.iter().map(&mut poll).min().unwrap_or(0))
            .collect()
    }

    /// Everything that is still live at `end` is freed then.
    pub fn record(&self, mode: Mode, times: &[f64], end: f64, stacks: &mut Stacks, rng: &mut Rng) -> Record {
        let first_at = |time: f64| times.partition_point(|reading| *reading < time);
        let mut sites = BTreeMap::<u32, Vec<Cohort>>::new();
        for block in &self.blocks {
            let (born, died) = (first_at(block.born), first_at(block.died.min(end)));
            if born < died {
                let cohort = Cohort {
                    born: born as u32,
                    died: (died < times.len()).then_some(died as u32),
                    bytes: block.bytes.ceil() as u64,
                    blocks: 1,
                    untouched_bytes: 0,
                };
                sites.entry(block.line).or_default().push(cohort);
            }
        }
        let values = self.resident(times, end, rng);
        let site = |(line, cohorts)| Site { stack: stack(stacks, &[line]), cohorts, ..Site::default() };
        let (is_traced, is_paused) = (mode != Mode::Proc, matches!(mode, Mode::Marks(_)));
        let reading = |time: &f64| Reading {
            boundary: if is_paused { Boundary::Round } else { Boundary::Unmarked },
            work: Work { rounds: if is_paused { *time as u64 } else { 0 }, ..Work::default() },
            seconds: *time,
            allocations: if is_traced {
                (time.min(self.requests as f64) * ALLOCATIONS_PER_REQUEST) as u64
            } else {
                0
            },
            ..Reading::default()
        };
        Record {
            sees_heap: is_traced,
            is_paused,
            runtime: if let Mode::Marks(runtime) = mode { runtime } else { Runtime::Native },
            seconds: self.requests as f64,
            readings: times.iter().map(reading).collect(),
            sites: sites.into_iter().filter(|_| is_traced).map(site).collect(),
            gauges: vec![Gauge {
                quantity: Quantity::Resident,
                object: None,
                stack: None,
                block_bytes: 0,
                values,
            }],
            ..Record::default()
        }
    }
}

/// Lines of the user's code, innermost first, each in a function of its own and all called from one loop.
pub fn stack(stacks: &mut Stacks, lines: &[u32]) -> StackId {
    let frame = |function: String, line| Frame {
        function,
        source: Some(("app.py".into(), line)),
        module: String::new(),
        code: Code::Own,
    };
    let own = lines.iter().map(|line| frame(format!("function_{line}"), *line));
    let frames = own.chain([frame("<module>".into(), 1000)]).map(|frame| stacks.add_frame(frame)).collect();
    stacks.add(frames)
}
