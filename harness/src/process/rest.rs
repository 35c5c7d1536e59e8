//! Reading a server between two rounds, when it has nothing to do.

use std::thread;
use std::time::{Duration, Instant};

use super::launch::Target;
use crate::evidence::{Boundary, Reading, RoundEnd, Work};

pub(crate) const POLL: Duration = Duration::from_millis(10);
/// How long a server may go on tidying up after a round's last reply.
pub(crate) const SETTLING: Duration = Duration::from_secs(3);
/// A large model can take minutes to load.
pub(crate) const START_UP: Duration = Duration::from_secs(900);

impl Target {
    /// Has each process empty its interpreter's small caches and publish its allocator's figures first. It takes an allocation to
    /// set that off, and `poke` gives the server a reason for one. A worker that misses it does so at its next.
    pub fn read_at_rest(&self, work: Work, poke: impl FnOnce()) -> RoundEnd {
        self.settle();
        self.tree().ask_to_prepare();
        poke();
        let start = Instant::now();
        while self.tree().is_preparing() && start.elapsed() < SETTLING {
            thread::sleep(POLL);
        }
        self.settle();
        let mut tree = self.tree();
        let pids = tree.pids();
        tree.read(&pids, Reading { boundary: Boundary::Round, work, ..Reading::default() });
        tree.round_end(work.rounds - 1, work.steps)
    }

    /// Waits until the heap and the threads stop changing.
    fn settle(&self) {
        let state = || {
            thread::sleep(POLL);
            let totals = self.tree().totals();
            (totals.heap_bytes.unwrap_or(totals.status.anonymous_bytes), totals.status.threads)
        };
        let (start, mut recent) = (Instant::now(), [state(), state(), state()]);
        while (recent != [recent[0]; 3] || self.tree().is_preparing()) && start.elapsed() < SETTLING {
            recent = [recent[1], recent[2], state()];
        }
    }
}
