//! The pool's protocol under loom, which tries the orders and the stale reads that the memory model allows.

#[path = "../engine/src/threads/protocol.rs"]
mod protocol;

mod sync {
    pub(super) use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
    pub(super) use loom::thread::{park, yield_now};

    pub(super) fn happens_soon(ready: impl Fn() -> bool) -> bool {
        ready() || {
            yield_now();
            ready()
        }
    }
}

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use protocol::WorkQueues;

/// loom fails an access that is not ordered after the last.
struct Counts([UnsafeCell<usize>; 3]);

// SAFETY: that no two threads race on these is what is checked.
unsafe impl Sync for Counts {}

impl Counts {
    fn add(&self, task: usize, amount: usize) -> usize {
        // SAFETY: as above.
        self.0[task].with_mut(|count| unsafe {
            *count += amount;
            *count
        })
    }
}

#[test]
fn each_task_runs_once_with_its_own_job_and_its_writes_reach_the_caller() {
    for (threads, preemptions) in [(2, 3), (3, 1)] {
        let mut model = loom::model::Builder::new();
        (model.preemption_bound, model.max_branches) = (Some(preemptions), 10_000);
        model.check(move || {
            let (queues, counts) = (Arc::new(WorkQueues::new(threads)), Counts(Default::default()));
            let workers = Vec::from_iter((1..threads).map(|thread| {
                let queues = queues.clone();
                loom::thread::spawn(move || queues.serve(thread))
            }));
            let wake = || workers.iter().for_each(|worker| worker.thread().unpark());
            for (tasks, amount, expected) in [(3, 1, [1, 1, 1]), (2, 10, [11, 11, 1])] {
                // SAFETY: only this thread calls it.
                unsafe { queues.run(tasks, &|task, _| _ = counts.add(task, amount), wake) };
                assert_eq!([0, 1, 2].map(|task| counts.add(task, 0)), expected);
            }
            queues.close();
            wake();
            workers.into_iter().for_each(|worker| worker.join().unwrap());
        });
    }
}
