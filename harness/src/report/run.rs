//! The samples of a run, and what can be read straight off them.

use serde::Serialize;

use crate::evidence::{ClassChange, RoundEnd, Sample, Work};
use crate::workload::Workload;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Run {
    /// `None` for a program that drives itself.
    pub workload: Option<Workload>,
    pub work: Work,
    pub seconds: f64,
    /// The level before the first call.
    pub start_bytes: u64,
    pub rounds: Vec<RoundEnd>,
    pub calls: Vec<Sample>,
    pub size_classes: Vec<ClassChange>,
    /// False if the log of size classes filled up before the run ended.
    pub size_classes_complete: bool,
}

impl Run {
    /// From the end of the warm-up to the end of the last round.
    pub fn heap_growth(&self) -> Option<i64> {
        let [first, .., last] = &self.rounds[..] else { return None };
        Some(last.heap_bytes? as i64 - first.heap_bytes? as i64)
    }

    /// False for a program that makes no marks, whose samples are taken by the clock.
    pub(super) fn has_calls(&self) -> bool {
        self.work.steps + self.work.rounds > 0
    }

    /// For each call, how much higher the level stayed for the rest of the run than it had to before.
    pub fn kept(&self) -> Vec<u64> {
        let mut floors: Vec<u64> =
            [self.start_bytes].into_iter().chain(self.calls.iter().map(Sample::level)).collect();
        for index in (1..floors.len()).rev() {
            floors[index - 1] = floors[index - 1].min(floors[index]);
        }
        floors.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_never_comes_back_counts_as_kept() {
        let sample = |bytes| Sample { heap_bytes: Some(bytes), ..Sample::default() };
        let run =
            Run { start_bytes: 10, calls: [50, 10, 90, 30, 30, 35].map(sample).into(), ..Run::default() };
        assert_eq!(run.kept(), [0, 0, 20, 0, 0, 5]);
    }
}
