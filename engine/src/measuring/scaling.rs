//! An estimate of a step's speed on more cores than the machine has.
//!
//! One step is run on one thread, with its work cut as for many and each task timed. That shows what is serial and what
//! is uneven. It knows nothing of memory bandwidth or clocks, which many cores share.

use std::fmt::Write;
use std::time::Duration;

use plateau_models::Model;

use super::benchmark::Benchmark;
use crate::engine::Engine;
use crate::error::Result;
use crate::options::{MAX_SIMULATED_THREADS, Options};
use crate::running::profile::{Op, Span};
use crate::threads::{JobTimes, ScalingSimulation};

/// What it is taken to cost to start a job on many cores and to see it end.
const DISPATCH: Duration = Duration::from_micros(3);

/// One kind of operation in one step.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Share {
    /// On one thread: all of it, and what is in no job of several tasks.
    pub alone: Duration,
    pub serial: Duration,
    pub jobs: usize,
    pub tasks: usize,
    pub longest_task: Duration,
    pub expected: Duration,
}

#[derive(Debug, Clone)]
pub struct Scaling {
    pub threads: usize,
    /// By [`Op`].
    pub ops: [Share; Op::ALL.len()],
}

impl Benchmark {
    /// For 16 threads and for 64: the middle step of the prefill, and the first of the decode.
    pub fn scaling(&self, model: Model, base: Options) -> Result<Vec<[Scaling; 2]>> {
        let options = Options { profile: true, draft_max: 0, ..self.options(base) };
        let mut engine = Engine::new(&model, &options)?;
        drop(model);
        let (all, rows) = (self.parallel * self.prompt_len, options.batch_tokens.max(self.parallel));
        let simulate = |threads| {
            self.submit(&mut engine)?;
            let mut done = 0;
            let phases = [all.saturating_sub(rows) / 2, all].map(|start| {
                while done < start {
                    done += engine.step().prefill_tokens;
                }
                *engine.simulation() = Some(ScalingSimulation::new(threads));
                let step = engine.step();
                done += step.prefill_tokens;
                let spans = step.spans.to_vec();
                Scaling::new(threads, &spans, &engine.simulation().take().expect("it was set").jobs)
            });
            Vec::from_iter(engine.running()).into_iter().for_each(|request| _ = engine.cancel(request));
            Ok(phases)
        };
        [16, MAX_SIMULATED_THREADS].into_iter().map(simulate).collect()
    }
}

impl Scaling {
    fn new(threads: usize, spans: &[Span], jobs: &[JobTimes]) -> Self {
        let (mut ops, mut jobs) = ([Share::default(); _], jobs.iter().peekable());
        for span in spans {
            let (share, mut serial): (&mut Share, _) = (&mut ops[span.op as usize], span.duration);
            while let Some(job) = jobs.next_if(|job| job.start < span.start + span.duration) {
                (share.jobs, share.tasks) = (share.jobs + 1, share.tasks + job.tasks);
                share.longest_task = share.longest_task.max(job.longest);
                share.expected += job.shared_out + DISPATCH;
                serial = serial.saturating_sub(job.total);
            }
            (share.alone, share.serial) = (share.alone + span.duration, share.serial + serial);
            share.expected += serial;
        }
        Self { threads, ops }
    }

    fn seconds(&self, part: fn(&Share) -> Duration) -> f64 {
        self.ops.iter().map(part).sum::<Duration>().as_secs_f64()
    }

    /// Over one thread.
    pub fn speed_up(&self) -> f64 {
        self.seconds(|share| share.alone) / self.seconds(|share| share.expected)
    }

    /// Of the step on one thread, and of the step that is expected on all.
    pub fn serial_shares(&self) -> [f64; 2] {
        [self.seconds(|share| share.alone), self.seconds(|share| share.expected)]
            .map(|whole| self.seconds(|share| share.serial) / whole)
    }

    pub fn table(&self, title: &str) -> String {
        let mut table = format!(
            "{title:14}{:>10}{:>11}{:>6}{:>8}{:>17}{:>10}\n",
            "ms alone", "ms serial", "jobs", "tasks", "longest task, µs", "speed-up"
        );
        for (op, Share { alone, serial, jobs, tasks, longest_task, expected }) in
            Op::ALL.into_iter().zip(self.ops)
        {
            let [alone, serial, longest, expected] =
                [alone, serial, longest_task, expected].map(|time| time.as_secs_f64() * 1e3);
            if alone > 0.0 {
                let _ = writeln!(
                    table,
                    "{:14}{alone:10.2}{serial:11.3}{jobs:6}{tasks:8}{:17.0}{:9.1}×",
                    op.name(),
                    longest * 1e3,
                    alone / expected
                );
            }
        }
        table
    }
}

impl std::fmt::Display for Scaling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [alone, shared] = self.serial_shares().map(|share| 100.0 * share);
        write!(
            f,
            "{:.1}× on {} threads; {alone:.2}% is serial, which is {shared:.1}% there",
            self.speed_up(),
            self.threads
        )
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn what_no_job_covers_is_serial_and_a_job_takes_as_long_as_its_busiest_thread() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let spans = [
            Span { op: Op::Qkv, start, duration: ms(100) },
            Span { op: Op::Sample, start: start + ms(100), duration: ms(4) },
        ];
        let job = JobTimes {
            start: start + ms(1),
            tasks: 20,
            total: ms(99),
            longest: ms(6),
            shared_out: ms(8) - DISPATCH,
        };
        let scaling = Scaling::new(16, &spans, &[job]);
        assert_eq!(scaling.to_string(), "8.0× on 16 threads; 4.81% is serial, which is 38.5% there");
    }
}
