//! When to read a process that makes no marks.
//!
//! Its clock is its allocations, so that a busy machine gives the same readings as an idle one. Time comes
//! into it only for a process that allocates little, or is not traced.

use crate::thresholds::{IDLE_ALLOCATIONS, LEAST_UNMARKED_READINGS, LOADING, READING_STEP, novelty};

/// In seconds.
const SHORTEST_WAIT: f64 = 0.02;
/// Readings that the time calls for take no more than one part in this many of it.
const TIME_SHARE: f64 = 8.0;
/// How long a process may take to get ready, beyond the usual wait between readings.
const PATIENCE: f64 = 2.0;
/// A program that has hardly begun is not stopped at every allocation.
const FEWEST_ALLOCATIONS: u64 = 16;

/// Where a process is. All but the time are 0 if it is not traced.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Progress {
    pub seconds: f64,
    pub allocations: u64,
    pub live_blocks: u64,
    pub known_frames: u64,
    /// The size of its heap, if garbage is known to pile up in it.
    pub bytes_with_garbage: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Wait,
    /// Have it pause at its next allocation.
    Pause,
    Read,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Running,
    /// Each since this time.
    AskedToPause(f64),
    Preparing(f64),
}

#[derive(Debug, Clone)]
pub(super) struct Schedule {
    /// When it last reached much new code, and when it was last looked at.
    steady_since: Progress,
    last: Progress,
    /// How many readings it has had since then, and the time that the last one took.
    readings: usize,
    cost: f64,
    /// The most `bytes_with_garbage` that a reading has seen.
    peak_bytes: u64,
    state: State,
    is_loading_code: bool,
    /// It is read by the clock alone, never in a burst, and is not stopped for a search.
    is_gentle: bool,
    /// It is read only by the clock until it has made this many allocations.
    first_pause: u64,
}

impl Schedule {
    pub fn new(now: Progress) -> Self {
        Self {
            steady_since: now,
            last: now,
            readings: 0,
            cost: 0.0,
            peak_bytes: 0,
            state: State::Running,
            is_loading_code: false,
            is_gentle: false,
            first_pause: 0,
        }
    }

    pub fn gentle(self, is_gentle: bool) -> Self {
        Self { is_gentle, ..self }
    }

    /// For one of many processes, most of which are over in a moment.
    pub fn after_a_moment(self, is_one_of_many: bool) -> Self {
        Self { first_pause: if is_one_of_many { IDLE_ALLOCATIONS } else { 0 }, ..self }
    }

    /// Start-up is not judged, so it is not read either. A loop that builds something is start-up too, and
    /// the first line that is new after it may begin the real work, which needs readings of its own.
    fn skips(&mut self, now: Progress) -> bool {
        let (since, new_frames) = (self.steady_since, now.known_frames - self.last.known_frames);
        let kept = self.last.live_blocks as f64 - since.live_blocks as f64;
        let was_loading = self.readings > LEAST_UNMARKED_READINGS
            && kept > LOADING * (self.last.allocations - since.allocations) as f64;
        let is_starting = new_frames > novelty(now.known_frames) || new_frames > 0 && was_loading;
        if is_starting {
            *self = Self {
                cost: self.cost,
                is_gentle: self.is_gentle,
                first_pause: self.first_pause,
                ..Self::new(now)
            };
        }
        is_starting
    }

    /// Whether a process that has paused should prepare for a reading. A loop that runs while code is being
    /// loaded is nearly always start-up too, so it is read only once it has gone on for long.
    pub fn on_pause(&mut self, now: Progress, is_loading_code: bool) -> bool {
        let is_steady = !self.skips(now);
        self.is_loading_code = is_loading_code;
        let is_wanted = is_steady
            && (now.allocations >= self.first_pause || matches!(self.state, State::AskedToPause(_)))
            && (!is_loading_code || now.allocations - self.steady_since.allocations > 4 * now.live_blocks);
        self.last = if is_wanted { self.last } else { now };
        if is_wanted && !matches!(self.state, State::Preparing(_)) {
            self.state = State::Preparing(now.seconds);
        }
        is_wanted
    }

    pub fn on_tick(&mut self, now: Progress) -> Action {
        if self.state == State::Running && self.skips(now) {
            return Action::Wait;
        }
        let steady = now.seconds - self.steady_since.seconds;
        // However slow they are, a phase gets enough readings to be judged by.
        let time_share = match (self.readings < LEAST_UNMARKED_READINGS + 4, self.is_gentle) {
            (true, false) => 1.0 / 4.0,
            (true, true) => TIME_SHARE / 2.0,
            (false, false) => TIME_SHARE,
            (false, true) => 2.0 * TIME_SHARE,
        };
        // A collection may come at any moment, and a peak that no reading saw cannot be explained.
        let is_at_new_peak = now.bytes_with_garbage as f64 > (1.0 + READING_STEP) * self.peak_bytes as f64;
        let wait = match self.state {
            State::Running if is_at_new_peak && !self.is_gentle => SHORTEST_WAIT,
            _ => (steady * READING_STEP / 4.0).max(time_share * self.cost).max(SHORTEST_WAIT),
        };
        match self.state {
            State::Running if now.seconds < self.last.seconds + wait => Action::Wait,
            State::Running if now.allocations > self.last.allocations => {
                self.state = State::AskedToPause(now.seconds);
                Action::Pause
            }
            State::AskedToPause(since) if now.seconds < since + wait => Action::Wait,
            State::Preparing(since) if now.seconds < since + PATIENCE + wait => Action::Wait,
            _ => {
                if self.skips(now) {
                    Action::Wait
                } else {
                    Action::Read
                }
            }
        }
    }

    /// `began` is when the harness began to read, and `now` when it had finished. Gives the time for which
    /// the process stood still. It ran on while it was getting ready.
    pub fn on_reading(&mut self, began: f64, now: Progress) -> f64 {
        let is_paused = matches!(self.state, State::Preparing(_));
        (self.last, self.state, self.readings) = (now, State::Running, self.readings + 1);
        self.cost = (now.seconds - began).min(PATIENCE);
        self.peak_bytes = self.peak_bytes.max(now.bytes_with_garbage);
        if is_paused { self.cost } else { 0.0 }
    }

    /// It has stood still until now, so it is not idle.
    pub fn on_resuming(&mut self, seconds: f64) {
        self.last.seconds = seconds;
    }

    /// Whether it has been doing the same for long enough to be judged.
    pub fn is_at_work(&self) -> bool {
        self.readings > LEAST_UNMARKED_READINGS && !self.is_loading_code
    }

    pub fn may_be_stopped(&self) -> bool {
        !self.is_gentle
    }

    /// The allocation at which it should pause next. A reading takes time in proportion to the live blocks.
    pub fn next_pause(&self) -> u64 {
        let work = (self.last.allocations - self.steady_since.allocations).max(self.last.live_blocks / 3);
        if self.is_gentle {
            u64::MAX
        } else {
            (self.last.allocations + ((work as f64 * READING_STEP) as u64).max(FEWEST_ALLOCATIONS))
                .max(self.first_pause)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The allocations at which a program is read that starts up for a million and then works for nine.
    fn readings(seconds_per_allocation: f64) -> Vec<u64> {
        let at = |allocations: u64| Progress {
            seconds: allocations as f64 * seconds_per_allocation,
            allocations,
            live_blocks: allocations.min(1_000_000) / 10,
            known_frames: allocations.min(1_000_000) / 5,
            ..Progress::default()
        };
        let (mut schedule, mut readings) = (Schedule::new(at(0)), Vec::new());
        while let now @ Progress { allocations: ..10_000_000, .. } = at(schedule.next_pause()) {
            if schedule.on_pause(now, now.allocations < 1_000_000) {
                schedule.on_reading(now.seconds, now);
                readings.push(now.allocations);
            }
        }
        readings
    }

    #[test]
    fn readings_follow_the_work_whatever_the_speed() {
        let readings_when_fast = readings(1e-7);
        assert_eq!(readings_when_fast, readings(1e-5));
        assert!(readings_when_fast.iter().all(|at| !(200_000..1_000_000).contains(at)));
        assert!(readings_when_fast.iter().filter(|at| **at > 1_000_000).count() < 150);
        assert!(readings_when_fast.last() > Some(&9_400_000));
    }

    #[test]
    fn garbage_at_a_new_peak_is_read_however_costly_readings_are() {
        let at =
            |seconds, bytes_with_garbage| Progress { seconds, bytes_with_garbage, ..Progress::default() };
        let mut schedule = Schedule::new(at(0.0, 0));
        schedule.on_reading(9.0, at(10.0, 1000));
        assert_eq!([1050, 1100].map(|bytes| schedule.on_tick(at(10.1, bytes))), [Action::Wait, Action::Read]);
    }

    #[test]
    fn a_process_that_does_not_allocate_is_read_by_the_clock() {
        let at = |seconds, allocations| Progress { seconds, allocations, ..Progress::default() };
        let mut schedule = Schedule::new(at(0.0, 0));
        assert_eq!(
            [0.01, 0.03].map(|seconds| schedule.on_tick(at(seconds, 0))),
            [Action::Wait, Action::Read]
        );
        schedule.on_reading(0.03, at(0.03, 0));
        let actions = [0.06, 0.07, 0.09].map(|seconds| schedule.on_tick(at(seconds, 1)));
        assert_eq!(actions, [Action::Pause, Action::Wait, Action::Read]);
    }
}
