//! How the threads of a pool share out a job. It takes its atomics from its parent, so that loom can check this file.
//!
//! Each thread starts on its own run of tasks, so it streams through adjacent memory, and then steals from the ends of
//! a few others'. Only the caller looks at all of them. A job is over when its tasks are, not when every thread has
//! checked in, so a thread that the system has put aside delays nobody unless it holds a task.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, happens_soon, park, yield_now};

/// Takes a task and a thread.
pub(super) type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Keeps a value off its neighbours' cache lines, which are fetched in pairs.
#[repr(align(128))]
#[derive(Default)]
struct Padded<T>(T);

#[derive(Default)]
pub(super) struct WorkQueues {
    /// For each thread, its unclaimed tasks: the first in the low half, the end in the high half.
    queues: Box<[Padded<AtomicU64>]>,
    /// Counts jobs, and points at the current one.
    posted: Padded<(AtomicU64, AtomicPtr<()>)>,
    unfinished: Padded<AtomicUsize>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

impl WorkQueues {
    pub fn new(threads: usize) -> Self {
        Self { queues: (0..threads).map(|_| Padded::default()).collect(), ..Self::default() }
    }

    /// Works as thread 0 until every task is done. `wake` unparks the others.
    ///
    /// # Safety
    /// No other call of this may be under way.
    pub unsafe fn run(&self, tasks: usize, job: Job, wake: impl Fn()) {
        let (threads, (count, current)) = (self.queues.len(), &self.posted.0);
        current.store((&raw const job).cast_mut().cast(), Relaxed);
        self.unfinished.0.store(tasks, Relaxed);
        for (thread, queue) in self.queues.iter().enumerate() {
            let (first, end) = (tasks * thread / threads, tasks * (thread + 1) / threads);
            queue.0.store((end as u64) << 32 | first as u64, Release);
        }
        count.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            wake();
        }
        let is_over = || self.unfinished.0.load(Acquire) == 0;
        (0..threads).take_while(|_| !is_over()).for_each(|owner| self.empty(owner, 0));
        while !happens_soon(is_over) {
            yield_now();
        }
        assert!(!self.panicked.load(Relaxed), "a task panicked");
    }

    /// The life of any other thread, until [`Self::close`].
    pub fn serve(&self, thread: usize) {
        let (posted, threads) = (&self.posted.0.0, self.queues.len());
        loop {
            let seen = posted.load(SeqCst);
            if self.closing.load(SeqCst) {
                return;
            }
            for distance in [0, 1, threads - 1, threads / 2].into_iter().take(threads) {
                self.empty((thread + distance) % threads, thread);
            }
            while !happens_soon(|| posted.load(Acquire) != seen) {
                self.sleepers.fetch_add(1, SeqCst);
                if posted.load(SeqCst) == seen {
                    park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    /// The threads end once they are unparked.
    pub fn close(&self) {
        self.closing.store(true, SeqCst);
        self.posted.0.0.fetch_add(1, SeqCst);
    }

    fn empty(&self, owner: usize, thread: usize) {
        let mut done = 0;
        while let Some(task) = self.claim(owner, owner == thread) {
            // SAFETY: the claimed task is unfinished, so the `run` that posted it is still waiting,
            // and its job is alive and current.
            let job: Job = unsafe { *self.posted.0.1.load(Relaxed).cast() };
            if catch_unwind(AssertUnwindSafe(|| job(task, thread))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            done += 1;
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
