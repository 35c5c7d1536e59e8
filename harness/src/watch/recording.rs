//! The samples and readings of a program that drives itself.

use std::time::Instant;

use super::MAX_SAMPLES;
use super::protocol::Topic;
use super::resident::ResidentMemory;
use super::target::Mark;
use super::tracker::Tracker;
use crate::diagnose::{Reading, Trial, Work};
use crate::probe::series::Series;
use crate::report::{RoundEnd, Sample};

const MAX_READINGS: usize = 256;

/// Readings at one kind of boundary, thinned out as they pile up.
#[derive(Default)]
pub(super) struct Boundaries {
    pub trial: Trial,
    seen: usize,
    halvings: u32,
}

impl Boundaries {
    fn keeps_next(&self) -> bool {
        self.seen.is_multiple_of(1 << self.halvings)
    }

    /// `read` is not called for a boundary that would be thinned away.
    fn pass(&mut self, read: impl FnOnce() -> Reading) {
        if self.keeps_next() {
            if self.trial.len() == MAX_READINGS {
                self.trial = self.trial.select(&Vec::from_iter((0..MAX_READINGS).step_by(2)));
                self.halvings += 1;
            }
            self.trial.push(&read());
        }
        self.seen += 1;
    }
}

pub(super) struct Recording {
    pub start: Instant,
    pub work: Work,
    pub calls: Boundaries,
    pub rounds: Boundaries,
    pub ticks: Boundaries,
    pub samples: Series<Sample>,
    pub round_ends: Series<RoundEnd>,
    pub resident: ResidentMemory,
    /// The process that last made a mark, and its anonymous RSS when it began to exit.
    marker: Option<u32>,
    before_purge: i64,
    /// Its number, and the kind of its mark.
    last_sample: (u64, Option<Topic>),
}

impl Recording {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            work: Work::default(),
            calls: Boundaries::default(),
            rounds: Boundaries::default(),
            ticks: Boundaries::default(),
            samples: Series::with_capacity(MAX_SAMPLES),
            round_ends: Series::with_capacity(MAX_READINGS),
            resident: ResidentMemory::default(),
            marker: None,
            before_purge: 0,
            last_sample: (0, None),
        }
    }

    pub fn has_marks(&self) -> bool {
        self.marker.is_some()
    }

    pub fn mark(&mut self, Mark { pid, message, .. }: &Mark, tracker: &mut Tracker) {
        let anonymous = || tracker.totals().status.anonymous_bytes as i64;
        let topic = message.topic();
        match topic {
            Some(Topic::Ending) if self.marker.is_none_or(|marker| marker == *pid) => {
                self.before_purge = anonymous();
                return tracker.purge_at_end(*pid);
            }
            Some(Topic::Purged) => return self.resident.released_bytes = self.before_purge - anonymous(),
            Some(Topic::Call | Topic::Round) => {}
            _ => return,
        }
        // What was sampled by the clock until now was the program starting up.
        if self.marker.replace(*pid).is_none() {
            (self.samples, self.resident) = (Series::with_capacity(MAX_SAMPLES), ResidentMemory::default());
            self.last_sample = (0, None);
            tracker.expect(*pid, Topic::Round, true);
        }
        let is_call = topic == Some(Topic::Call);
        if is_call {
            self.work.steps += 1;
            self.work.prefill_tokens += message.number;
            self.work.largest_call = self.work.largest_call.max(message.number);
        } else {
            self.work.rounds += 1;
        }
        let label = if is_call { message.label() } else { format!("end of round {}", self.work.rounds - 1) };
        self.sample(tracker, Some(label), message.number, topic);
        // Where there are rounds, they are what is judged.
        tracker.expect(*pid, Topic::Call, self.calls.keeps_next() && self.rounds.seen < 2);
        tracker.expect(*pid, Topic::Round, self.rounds.keeps_next());
    }

    /// `topic` is `None` for a tick of the clock.
    pub fn sample(
        &mut self,
        tracker: &mut Tracker,
        label: Option<String>,
        tokens: u64,
        topic: Option<Topic>,
    ) {
        let (totals, seconds) = (tracker.totals(), self.start.elapsed().as_secs_f64());
        if totals.status.threads == 0 {
            return;
        }
        // The end of a round counts as a call only in a round that marked none.
        let ends_calls = (self.last_sample.1, topic) == (Some(Topic::Call), Some(Topic::Round));
        let call = self.last_sample.0 + u64::from(!ends_calls);
        self.last_sample = (call, topic);
        let round = self.work.rounds - u64::from(topic == Some(Topic::Round));
        self.samples.push(Sample { call, round, seconds, label, prefill_tokens: tokens, ..totals.sample() });
        self.resident.note(&totals, tracker);
        let boundaries = match topic {
            Some(Topic::Call) => &mut self.calls,
            Some(_) => &mut self.rounds,
            None => &mut self.ticks,
        };
        boundaries.pass(|| {
            let live = tracker.live();
            if topic == Some(Topic::Round) {
                self.round_ends.push(totals.round_end(round, call, &live));
            }
            Reading { work: self.work, seconds, live }
        });
        tracker.set_call(if topic.is_some() { call } else { 0 });
    }
}
