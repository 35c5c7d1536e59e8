//! Runs jobs on one thread, cut as for many, to see how long those would take.

use std::time::{Duration, Instant};

use super::protocol::Job;

/// One job that was simulated.
#[derive(Debug, Clone, Copy)]
pub(crate) struct JobTimes {
    pub start: Instant,
    pub tasks: usize,
    pub total: Duration,
    pub longest: Duration,
    /// If each task goes to the thread that is free first.
    pub shared_out: Duration,
}

pub(crate) struct ScalingSimulation {
    pub threads: usize,
    pub jobs: Vec<JobTimes>,
    loads: Vec<Duration>,
}

impl ScalingSimulation {
    pub fn new(threads: usize) -> Self {
        Self { threads, jobs: Vec::new(), loads: vec![Duration::ZERO; threads] }
    }

    pub(super) fn run(&mut self, tasks: usize, job: Job) {
        let (start, mut longest) = (Instant::now(), Duration::ZERO);
        let mut last = start;
        self.loads.fill(Duration::ZERO);
        for task in 0..tasks {
            job(task, 0);
            let began = std::mem::replace(&mut last, Instant::now());
            longest = longest.max(last - began);
            *self.loads.iter_mut().min().expect("there is a thread") += last - began;
        }
        let shared_out = self.loads.iter().copied().max().unwrap_or_default();
        self.jobs.push(JobTimes { start, tasks, total: last - start, longest, shared_out });
    }
}
