//! Takes the samples and readings of a program that drives itself: at its marks, or by its allocations.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::protocol::{Flag, Topic};

use super::marks::{MarkTimes, Peaks};
use super::schedule::{Action, Progress, Schedule};
use crate::evidence::series::Series;
use crate::evidence::{Boundary, Ledger, Reading, RoundEnd, Sample, Work};
use crate::process::{MAX_SAMPLES, Tree, Waiting};
use crate::report::Run;
use crate::sensors::holders::Moment;
use crate::targets::driven::next_reading;
use crate::thresholds::LEAST_READINGS;

const MAX_ROUND_ENDS: usize = 1024;
const FEW_PROCESSES: u64 = 8;

struct Mark {
    boundary: Boundary,
    label: String,
    tokens: u64,
}

/// What is kept for each process.
struct Follower {
    serial: u64,
    schedule: Schedule,
    /// Its marks of calls and of rounds: how many it has made, and at which the next reading is due.
    marks: [(u64, u64); 2],
    /// The mark for which it is getting ready.
    preparing: Option<Mark>,
}

/// How much the processes may be kept waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Thorough,
    /// They have users of their own. One thread waits for each reading, and none for a search.
    Gentle,
    /// That thread only gets the heap ready, and runs on while it is read.
    Background,
}

pub(super) struct Observer {
    followers: HashMap<u32, Follower>,
    manner: Manner,
    has_marks: bool,
    work: Work,
    largest_call: u64,
    mark_times: MarkTimes,
    peaks: Peaks,
    samples: Series<Sample>,
    round_ends: Series<RoundEnd>,
    /// The number of the last sample, and what it was taken at.
    last_sample: (u64, Boundary),
    pub ledger: Option<Ledger>,
}

fn progress(tree: &mut Tree, pid: u32) -> Progress {
    let seconds = tree.seconds();
    let table = tree.process(pid).and_then(|watched| watched.traced()).map(|shared| &shared.table);
    let [allocations, live_blocks, known_frames, heap_bytes] = table.map_or([0; 4], |table| {
        [
            table.allocations(),
            table.blocks.heap_blocks(),
            table.stacks.known_frames(),
            table.blocks.heap_bytes(),
        ]
    });
    // A fork takes as long to read as its parent.
    let older_blocks = tree.process(pid).map_or(0, |watched| watched.older_blocks());
    let has_garbage = tree.process(pid).is_some_and(|watched| watched.has_much_garbage());
    let bytes_with_garbage = if has_garbage { heap_bytes } else { 0 };
    Progress {
        seconds,
        allocations,
        live_blocks: live_blocks + older_blocks,
        known_frames,
        bytes_with_garbage,
    }
}

fn pause_at(tree: &mut Tree, pid: u32, allocation: u64) {
    tree.process(pid)
        .and_then(|watched| watched.traced())
        .inspect(|shared| shared.pause_at.store(allocation, Relaxed));
}

fn is_ending(tree: &mut Tree, pid: u32) -> bool {
    tree.process(pid).and_then(|watched| watched.traced()).is_some_and(|shared| shared.has(Flag::Finalizing))
}

impl Observer {
    pub fn new(manner: Manner) -> Self {
        Self {
            manner,
            followers: HashMap::new(),
            has_marks: false,
            work: Work::default(),
            largest_call: 0,
            mark_times: MarkTimes::default(),
            peaks: Peaks::default(),
            samples: Series::with_capacity(MAX_SAMPLES),
            round_ends: Series::with_capacity(MAX_ROUND_ENDS),
            last_sample: (0, Boundary::Unmarked),
            ledger: None,
        }
    }

    fn follower(&mut self, tree: &mut Tree, pid: u32) -> Option<&mut Follower> {
        let (serial, is_traced) =
            tree.process(pid).map(|watched| (watched.serial, watched.traced().is_some()))?;
        // A process can turn out not to be traced, and its counts then go back to 0.
        let serial = 2 * serial + u64::from(is_traced);
        if self.followers.get(&pid).is_none_or(|follower| follower.serial != serial) {
            let schedule = Schedule::new(progress(tree, pid))
                .gentle(self.manner != Manner::Thorough)
                .after_a_moment(serial / 2 > FEW_PROCESSES);
            let (marks, preparing) = self
                .followers
                .remove(&pid)
                .filter(|old| old.serial / 2 == serial / 2)
                .map_or(([(0, 1); 2], None), |old| (old.marks, old.preparing));
            self.followers.insert(pid, Follower { serial, schedule, marks, preparing });
        }
        self.followers.get_mut(&pid)
    }

    pub fn hear(&mut self, waiting: Waiting, tree: &mut Tree) {
        let (pid, has_marks, is_in_background) =
            (waiting.pid, self.has_marks, self.manner == Manner::Background);
        let Some(follower) = self.follower(tree, pid) else { return };
        match waiting.message.topic() {
            Some(Topic::Call | Topic::Round) => self.on_mark(waiting, tree),
            Some(Topic::Paused)
                if has_marks
                    || follower.schedule.on_pause(progress(tree, pid), waiting.message.number == 1) =>
            {
                waiting.ask_to_prepare()
            }
            Some(Topic::Paused) => pause_at(tree, pid, follower.schedule.next_pause()),
            Some(Topic::Ending) => self.read_at_exit(pid, waiting.message.number == 1, tree),
            Some(Topic::Prepared) if is_in_background && !has_marks => {
                drop(waiting);
                self.read_unmarked(pid, tree);
            }
            Some(Topic::Prepared) => {
                match follower.preparing.take() {
                    Some(mark) => self.read_at_mark(mark, pid, tree),
                    None if !has_marks => self.read_unmarked(pid, tree),
                    None => {}
                }
                let schedule = self.followers.get(&pid).map(|follower| &follower.schedule);
                if has_marks || schedule.is_some_and(Schedule::may_be_stopped) {
                    tree.find_holders_in(pid, has_marks || schedule.is_some_and(Schedule::is_at_work));
                    self.followers
                        .entry(pid)
                        .and_modify(|follower| follower.schedule.on_resuming(tree.seconds()));
                }
            }
            _ => {}
        }
    }

    /// Call every few milliseconds.
    pub fn tick(&mut self, sample: Sample, tree: &mut Tree) {
        let pids = tree.pids();
        self.followers.retain(|pid, _| pids.contains(pid));
        if self.has_marks {
            return self.read_after_marks(&sample, tree);
        }
        if pids.is_empty() {
            return;
        }
        self.push_sample(Boundary::Unmarked, Sample { seconds: tree.seconds(), ..sample });
        for pid in pids {
            let is_ending = is_ending(tree, pid);
            let Some(follower) = self.follower(tree, pid).filter(|_| !is_ending) else { continue };
            let pause = follower.schedule.next_pause();
            match follower.schedule.on_tick(progress(tree, pid)) {
                Action::Wait if follower.schedule.next_pause() != pause => {
                    pause_at(tree, pid, follower.schedule.next_pause())
                }
                Action::Wait => {}
                Action::Pause => pause_at(tree, pid, 0),
                Action::Read => self.read_unmarked(pid, tree),
            }
        }
    }

    fn read_unmarked(&mut self, pid: u32, tree: &mut Tree) {
        let (began, manner) = (tree.seconds(), self.manner);
        tree.read(&[pid], Reading::default());
        self.note_ledger(tree);
        if let Some(Follower { schedule, .. }) = self.follower(tree, pid) {
            let stood_still = schedule.on_reading(began, progress(tree, pid));
            tree.process(pid)
                .filter(|_| manner != Manner::Background)
                .into_iter()
                .for_each(|watched| watched.stopped_seconds += stood_still);
            pause_at(tree, pid, schedule.next_pause());
        }
    }

    /// A process that has hardly been read is a helper, which need not be kept waiting.
    fn read_at_exit(&mut self, pid: u32, has_objects: bool, tree: &mut Tree) {
        if tree.process(pid).is_some_and(|watched| watched.readings().len() >= LEAST_READINGS) {
            tree.read(&[pid], Reading { boundary: Boundary::End, work: self.work, ..Reading::default() });
            if let Some(watched) = tree.process(pid).filter(|_| has_objects) {
                watched.find_holders(Moment::AtExit);
            }
        }
    }

    /// Reads a program that has made marks, has stopped making them, and has grown since.
    fn read_after_marks(&mut self, sample: &Sample, tree: &mut Tree) {
        let is_overdue = self.mark_times.is_overdue(tree.seconds());
        if is_overdue && self.peaks.is_passed_by(sample) {
            let mut pids = tree.pids();
            pids.retain(|pid| !is_ending(tree, *pid));
            tree.read(&pids, Reading { work: self.work, ..Reading::default() });
        }
    }

    /// The largest is kept, since the last may be of a program on its way out.
    fn note_ledger(&mut self, tree: &Tree) {
        self.ledger =
            self.ledger.take().into_iter().chain(tree.ledger()).max_by_key(|ledger| ledger.rss_bytes);
    }

    fn on_mark(&mut self, waiting: Waiting, tree: &mut Tree) {
        // What was read until now was the program starting up.
        if !std::mem::replace(&mut self.has_marks, true) {
            tree.start_afresh();
            (self.samples, self.last_sample.0, self.ledger) = (Series::with_capacity(MAX_SAMPLES), 0, None);
        }
        if let Some(watched) = tree.process(waiting.pid).filter(|watched| !watched.makes_marks) {
            watched.makes_marks = true;
            watched.start_afresh();
            pause_at(tree, waiting.pid, u64::MAX);
        }
        let (is_round, tokens) = (waiting.message.topic() == Some(Topic::Round), waiting.message.number);
        let mark = if is_round {
            self.work.rounds += 1;
            Mark {
                boundary: Boundary::Round,
                label: format!("end of round {}", self.work.rounds - 1),
                tokens,
            }
        } else {
            self.work.steps += 1;
            self.work.prefill_tokens += tokens;
            self.largest_call = self.largest_call.max(tokens);
            Mark { boundary: Boundary::Call, label: waiting.message.label(), tokens }
        };

        let Some(follower) = self.followers.get_mut(&waiting.pid) else { return };
        // Where there are rounds, they are what is judged.
        let is_judged = is_round || follower.marks[1].0 < 3;
        let (made, due) = &mut follower.marks[usize::from(is_round)];
        *made += 1;
        self.mark_times.note(tree.seconds());
        let sample = tree.totals().sample();
        let has_risen = is_judged && self.peaks.is_passed_by(&sample);
        if is_judged && made >= due || has_risen {
            (*due, follower.preparing) = (next_reading(*made), Some(mark));
            waiting.ask_to_prepare();
        } else {
            self.sample_at_mark(mark, sample, tree);
        }
    }

    /// Processes that make no marks are read at those of the others, while they run on.
    fn read_at_mark(&mut self, mark: Mark, pid: u32, tree: &mut Tree) {
        let boundary = mark.boundary;
        let call = self.sample_at_mark(mark, tree.totals().sample(), tree);
        let mut pids = tree.pids();
        pids.retain(|other| {
            *other == pid || tree.process(*other).is_some_and(|watched| !watched.makes_marks)
        });
        tree.read(
            &pids,
            Reading { boundary, work: self.work, largest_call: self.largest_call, ..Reading::default() },
        );
        pids.into_iter().filter(|other| *other != pid).for_each(|other| pause_at(tree, other, 0));
        self.note_ledger(tree);
        if boundary == Boundary::Round {
            self.round_ends.push(tree.round_end(self.work.rounds - 1, call));
        }
    }

    fn sample_at_mark(
        &mut self,
        Mark { boundary, label, tokens }: Mark,
        sample: Sample,
        tree: &mut Tree,
    ) -> u64 {
        let sample = Sample { seconds: tree.seconds(), label: Some(label), prefill_tokens: tokens, ..sample };
        let call = self.push_sample(boundary, sample);
        if boundary == Boundary::Call {
            tree.end_call(&Work { steps: call, ..self.work });
        }
        call
    }

    /// Gives its number. The end of a round counts as a call only in a round that marked none.
    fn push_sample(&mut self, boundary: Boundary, sample: Sample) -> u64 {
        let ends_calls = (self.last_sample.1, boundary) == (Boundary::Call, Boundary::Round);
        let call = self.last_sample.0 + u64::from(!ends_calls);
        self.last_sample = (call, boundary);
        self.samples.push(Sample {
            call,
            round: self.work.rounds - u64::from(boundary == Boundary::Round),
            ..sample
        });
        call
    }

    pub fn into_run(self, seconds: f64) -> Run {
        let calls = self.samples.into_vec();
        let start_bytes = calls.first().map_or(0, Sample::level);
        Run {
            work: self.work,
            seconds,
            start_bytes,
            rounds: self.round_ends.into_vec(),
            calls,
            ..Run::default()
        }
    }
}
