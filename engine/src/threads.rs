//! A persistent pool whose dispatch allocates nothing.
//!
//! Each thread starts on its own run of tasks, so it streams through adjacent memory, and then steals
//! from the ends of the others'. A job is over when its tasks are, not when every thread has checked in,
//! so a thread that the system has put aside delays nobody unless it holds a task.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

/// Covers the gaps inside a step. After that a waiting thread offers its core to others.
const SPINS: u32 = 512;
/// Covers the gap between steps. After that a worker sleeps.
const PARK_AFTER: Duration = Duration::from_millis(2);

type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Keeps a value off its neighbours' cache lines, which are fetched in pairs.
#[repr(align(128))]
#[derive(Default)]
struct Padded<T>(T);

#[derive(Default)]
struct State {
    /// For each thread, its unclaimed tasks: the first in the low half, the end in the high half.
    queues: Box<[Padded<AtomicU64>]>,
    /// Counts jobs, and points at the current one.
    posted: Padded<(AtomicU64, AtomicPtr<()>)>,
    unfinished: Padded<AtomicUsize>,
    started: AtomicUsize,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

pub(crate) struct ThreadPool {
    state: Arc<State>,
    workers: Vec<JoinHandle<()>>,
}

impl ThreadPool {
    /// The caller of [`Self::run`] is one of the `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let queues = (0..threads).map(|_| Padded::default()).collect();
        let mut pool = Self { state: Arc::new(State { queues, ..State::default() }), workers: Vec::new() };
        for index in 1..threads {
            let (state, builder) =
                (pool.state.clone(), thread::Builder::new().name(format!("plateau-{index}")));
            pool.workers.push(builder.spawn(move || state.serve(index))?);
        }
        // A thread allocates as it starts, which must not happen during the first step.
        while pool.state.started.load(Acquire) < pool.workers.len() {
            thread::yield_now();
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.state.queues.len()
    }

    /// Calls `job(task, thread)` once for each task. No two concurrent calls have the same `thread`.
    pub fn run(&mut self, tasks: usize, job: impl Fn(usize, usize) + Sync) {
        let (state, threads) = (&*self.state, self.threads());
        if tasks <= 1 || threads == 1 {
            return (0..tasks).for_each(|task| job(task, 0));
        }
        let job: Job = &job;
        let (count, current) = &state.posted.0;
        current.store((&raw const job).cast_mut().cast(), Relaxed);
        state.unfinished.0.store(tasks, Relaxed);
        for (thread, queue) in state.queues.iter().enumerate() {
            let (first, end) = (tasks * thread / threads, tasks * (thread + 1) / threads);
            queue.0.store((end as u64) << 32 | first as u64, Release);
        }
        count.fetch_add(1, SeqCst);
        if state.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        state.work(0);
        while !spin_until(|| state.unfinished.0.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!state.panicked.load(Relaxed), "a task panicked");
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
        self.state.closing.store(true, SeqCst);
        self.state.posted.0.0.fetch_add(1, SeqCst);
        self.wake();
        for worker in self.workers.drain(..) {
            // Tasks' panics were caught and reported when they happened.
            let _ = worker.join();
        }
    }
}

impl State {
    fn serve(&self, thread: usize) {
        self.started.fetch_add(1, Release);
        let posted = &self.posted.0.0;
        loop {
            let seen = posted.load(SeqCst);
            if self.closing.load(SeqCst) {
                return;
            }
            self.work(thread);
            let mut idle_since = None;
            while !spin_until(|| posted.load(Acquire) != seen) {
                if idle_since.get_or_insert_with(Instant::now).elapsed() < PARK_AFTER {
                    thread::yield_now();
                    continue;
                }
                self.sleepers.fetch_add(1, SeqCst);
                if posted.load(SeqCst) == seen {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    fn work(&self, thread: usize) {
        let mut done = 0;
        for owner in (thread..self.queues.len()).chain(0..thread) {
            while let Some(task) = self.claim(owner, owner == thread) {
                // SAFETY: the claimed task is unfinished, so the `run` that posted it is still waiting,
                // and its job is alive and current.
                let job: Job = unsafe { *self.posted.0.1.load(Relaxed).cast() };
                if catch_unwind(AssertUnwindSafe(|| job(task, thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Release);
        }
    }

    fn claim(&self, owner: usize, from_front: bool) -> Option<usize> {
        let bounds = |queue: u64| (queue as u32 as usize, (queue >> 32) as usize);
        let take = |queue: u64| {
            let (first, end) = bounds(queue);
            (first < end).then(|| if from_front { queue + 1 } else { queue - (1 << 32) })
        };
        let (first, end) = bounds(self.queues[owner].0.fetch_update(AcqRel, Acquire, take).ok()?);
        Some(if from_front { first } else { end - 1 })
    }
}

fn spin_until(ready: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        ready() || {
            hint::spin_loop();
            false
        }
    })
}

/// A slice that several tasks write, each in its own places.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: elements are only reached through `slice`, whose callers keep them to one thread at a time.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is inside the borrowed slice, and the caller vouches for exclusive use.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.end - range.start) }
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
                    thread::sleep(PARK_AFTER * 3);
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
