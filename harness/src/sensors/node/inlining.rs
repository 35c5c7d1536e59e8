//! Once V8 has inlined a function, its samples are its caller's, which is often in Node.js itself. This gives them back.

use std::collections::BTreeMap;

use crate::evidence::{FrameId, Reading, Site, StackId, Stacks};
use crate::thresholds::{DWARFED, MANY_STEPS};

/// The samples that one line has kept, after the first reading.
#[derive(Default)]
struct Line {
    /// That of its largest site.
    stack: (u64, StackId),
    /// When each cohort was first seen, and its samples.
    births: Vec<(f64, u64)>,
}

impl Line {
    fn samples_within(&self, from: f64, to: f64) -> u64 {
        self.births.iter().filter(|(time, _)| from < *time && *time <= to).map(|(_, samples)| samples).sum()
    }

    /// Whether `caller` went on at about this line's rate in its longest pause, having kept little before. The pause ends
    /// if V8 drops the optimised code.
    fn is_continued_by(&self, caller: &Self, start: f64) -> bool {
        let last = caller.births.iter().map(|(time, _)| *time).fold(start, f64::max);
        let mut times = Vec::from_iter(self.births.iter().map(|(time, _)| *time).chain([last]));
        times.sort_by(f64::total_cmp);
        let pauses = times.windows(2).map(|pair| (pair[0], pair[1]));
        let Some((stop, end)) = pauses.max_by(|a, b| (a.1 - a.0).total_cmp(&(b.1 - b.0))) else {
            return false;
        };
        let [own, before, after] = [
            self.samples_within(start, stop),
            caller.samples_within(start, stop),
            caller.samples_within(stop, end),
        ];
        let ratio = (after as f64 / (end - stop)) / (own as f64 / (stop - start));
        own.min(after) >= MANY_STEPS as u64 && 2 * before <= own && ratio.max(ratio.recip()) <= DWARFED as f64
    }
}

pub(super) fn undo(mut sites: Vec<Site>, readings: &[Reading], stacks: &Stacks) -> Vec<Site> {
    let mut lines: BTreeMap<FrameId, Line> = BTreeMap::new();
    for (site, frame) in sites.iter().filter_map(|site| Some((site, stacks.line(site.stack)?))) {
        let kept = site.cohorts.iter().filter(|cohort| cohort.born > 0 && cohort.died.is_none());
        let line = lines.entry(frame).or_default();
        line.stack = line.stack.max((kept.clone().map(|cohort| cohort.blocks).sum(), site.stack));
        line.births.extend(kept.map(|cohort| (readings[cohort.born as usize].seconds, cohort.blocks)));
    }
    for (frame, line) in lines.iter().filter(|(_, line)| !stacks.is_of_an_import(line.stack.1)) {
        let mut callers = stacks.shown(line.stack.1).into_iter().skip_while(|inner| inner != frame).skip(1);
        let continues = |caller: &FrameId| {
            lines.get(caller).is_some_and(|caller| line.is_continued_by(caller, readings[0].seconds))
        };
        if let Some(caller) = callers.find(continues) {
            let of_caller = sites.iter_mut().filter(|site| stacks.line(site.stack) == Some(caller));
            of_caller.for_each(|site| site.stack = line.stack.1);
        }
    }
    sites.sort_by_key(|site| site.stack);
    sites.dedup_by(|later, kept| {
        (later.stack == kept.stack).then(|| kept.cohorts.append(&mut later.cohorts)).is_some()
    });
    sites
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(seconds: impl IntoIterator<Item = u32>) -> Line {
        Line {
            births: seconds.into_iter().map(|second| (f64::from(second), 10)).collect(),
            ..Line::default()
        }
    }

    #[test]
    fn a_caller_continues_a_line_that_pauses_or_stops_but_not_one_that_goes_on() {
        assert!(line(1..=3).is_continued_by(&line(4..=20), 0.0));
        assert!(line([1, 2, 3, 17, 18]).is_continued_by(&line((4..=16).chain([19, 20])), 0.0));
        assert!(!line(1..=20).is_continued_by(&line(1..=20), 0.0));
    }
}
