//! A persistent pool whose dispatch allocates nothing.

mod cores;
mod disjoint;
mod protocol;
mod simulation;
mod sync;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

pub(crate) use cores::cores;
pub(crate) use disjoint::Disjoint;
use protocol::WorkQueues;
pub(crate) use simulation::{JobTimes, ScalingSimulation};

pub(crate) struct ThreadPool {
    queues: Arc<WorkQueues>,
    workers: Vec<JoinHandle<()>>,
    /// While there is one, it gets the jobs.
    pub simulation: Option<ScalingSimulation>,
}

impl ThreadPool {
    /// The caller of [`Self::run`] is one of the `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool =
            Self { queues: Arc::new(WorkQueues::new(threads)), workers: Vec::new(), simulation: None };
        let started = Arc::new(AtomicUsize::new(1));
        for index in 1..threads {
            let (queues, started) = (pool.queues.clone(), started.clone());
            pool.workers.push(thread::Builder::new().name(format!("plateau-{index}")).spawn(move || {
                started.fetch_add(1, Ordering::Release);
                queues.serve(index);
            })?);
        }
        // A thread allocates as it starts, which must not happen during the first step.
        while started.load(Ordering::Acquire) < threads {
            thread::yield_now();
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// How many threads to cut work for.
    pub fn width(&self) -> usize {
        self.simulation.as_ref().map_or(self.threads(), |simulation| simulation.threads)
    }

    /// Calls `job(task, thread)` once for each task. No two concurrent calls have the same `thread`.
    pub fn run(&mut self, tasks: usize, job: impl Fn(usize, usize) + Sync) {
        if tasks > 1
            && let Some(simulation) = &mut self.simulation
        {
            simulation.run(tasks, &job);
        } else if tasks <= 1 || self.workers.is_empty() {
            (0..tasks).for_each(|task| job(task, 0));
        } else {
            // SAFETY: the pool is borrowed mutably.
            unsafe { self.queues.run(tasks, &job, || self.wake()) }
        }
    }

    /// Calls `job(index, chunk)` for each chunk of `data`.
    pub fn run_chunks<T: Send>(&mut self, data: &mut [T], size: usize, job: impl Fn(usize, &mut [T]) + Sync) {
        let (length, data) = (data.len(), Disjoint::new(data));
        self.run(length.div_ceil(size), |index, _| {
            // SAFETY: each task runs once, and takes its own chunk.
            job(index, unsafe { data.slice(index * size..length.min((index + 1) * size)) });
        });
    }

    fn wake(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.queues.close();
        self.wake();
        for worker in self.workers.drain(..) {
            // Tasks' panics were caught and reported when they happened.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_workers_are_awake_or_asleep() {
        let mut rng = fastrand::Rng::with_seed(1);
        for threads in [1, 2, 3, 8] {
            let mut pool = ThreadPool::new(threads).unwrap();
            for job in 0..500 {
                if job % 100 == 0 {
                    thread::sleep(sync::PARK_AFTER * 3);
                }
                let mut runs = vec![0; rng.usize(..100)];
                pool.run_chunks(&mut runs, rng.usize(1..5), |_, chunk| {
                    chunk.iter_mut().for_each(|n| *n += 1)
                });
                assert!(runs.iter().all(|count| *count == 1));
            }
        }
    }

    #[test]
    #[should_panic(expected = "a task panicked")]
    fn a_panic_in_a_task_reaches_the_caller() {
        ThreadPool::new(3).unwrap().run(9, |task, _| assert_ne!(task, 7));
    }
}
