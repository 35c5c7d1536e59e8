//! How much of a running program's time its searches may take.

use std::time::{Duration, Instant};

/// Searches may take this much at once, and one part in so many of the program's time besides.
const FREE_TIME: Duration = Duration::from_millis(500);
const TIME_SHARE: u32 = 5;
/// Garbage that has not been found is taken for a leak, so a small heap that has some gets more.
const FREE_TIME_FOR_GARBAGE: Duration = Duration::from_secs(3);
/// The first search sees few blocks and may settle nothing, so a second is due however slow the machine is.
const FREE_SEARCHES: u32 = 2;
const QUICK: Duration = Duration::from_millis(100);
/// A block from before the tracer takes several times as long as one in its table.
const LEAST_COST: Duration = Duration::from_millis(30);
const COST_OF_A_BLOCK: Duration = Duration::from_micros(1);
const COST_OF_AN_OLDER_BLOCK: u64 = 3;
/// The program waits for a search for this long, and for so much more for each million blocks, up to the most. Then it
/// runs on beside it until its next reading.
const LEAST_WAIT: Duration = Duration::from_millis(100);
const WAIT_FOR_A_MILLION: Duration = Duration::from_millis(55);
const LONGEST_WAIT: Duration = Duration::from_millis(650);

/// What a program is doing when it is searched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moment {
    /// It has been stopped at any point of its work, and may be about to end.
    Running,
    /// It waits at a mark of its own.
    AtMark,
    /// Its work is over for now, so there is time for a whole search.
    AtRest,
    /// Its functions have returned, and its globals are about to be cleared.
    AtExit,
}

impl Moment {
    pub(super) fn is_at_work(self) -> bool {
        matches!(self, Self::Running | Self::AtMark)
    }

    /// How long a program with so many blocks waits for a search at a time.
    pub(super) fn patience(self, blocks: u64) -> Duration {
        match self {
            Self::Running => (LEAST_WAIT + WAIT_FOR_A_MILLION.mul_f64(blocks as f64 / 1e6)).min(LONGEST_WAIT),
            // A mark is a wait that the program has asked for.
            Self::AtMark => LONGEST_WAIT,
            Self::AtRest | Self::AtExit => Duration::MAX,
        }
    }
}

pub(super) fn expected_cost(blocks: u64, older_blocks: u64) -> Duration {
    LEAST_COST + COST_OF_A_BLOCK * (blocks + COST_OF_AN_OLDER_BLOCK * older_blocks) as u32
}

#[derive(Default)]
pub(super) struct Budget {
    spent: Duration,
    searches: u32,
    /// When the last search ended, and what it was charged.
    last: Option<(Instant, Duration)>,
}

impl Budget {
    /// No search is charged more than was expected, so a busy machine gets as many as an idle one.
    pub fn charge(&mut self, end: Instant, cost: Duration) {
        self.searches += 1;
        self.spent += cost;
        self.last = Some((end, cost));
    }

    pub fn are_searches_quick(&self) -> bool {
        self.last.is_none_or(|(_, cost)| cost < QUICK)
    }

    /// What is left for a program of this `age`.
    pub fn left(&self, age: Duration, cost: Duration, makes_garbage: bool) -> Duration {
        let free = if makes_garbage && cost < FREE_TIME { FREE_TIME_FOR_GARBAGE } else { FREE_TIME };
        (free + age / TIME_SHARE).saturating_sub(self.spent)
    }

    /// It waits after a costly search, so that unused budget cannot cause several pauses in a row.
    pub fn allows_another(&self, left: Duration) -> bool {
        let has_rested = self.last.is_none_or(|(end, cost)| cost < FREE_TIME + 2 * end.elapsed());
        has_rested && (self.searches < FREE_SEARCHES || !left.is_zero())
    }
}
