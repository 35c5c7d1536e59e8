//! Follows V8's samples from one profile to the next, as the census follows blocks.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::agent::{Call, Profile};
use crate::evidence::{Cohort, Domain, Frame, Site, StackId, Stacks};
use crate::sensors::code;

#[derive(Clone, Copy)]
struct Sample {
    stack: StackId,
    born: u32,
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Samples {
    stacks: Stacks,
    /// By their numbers.
    live: HashMap<u64, Sample>,
    dead: Cohorts,
}

#[derive(Clone, Default)]
struct Cohorts(BTreeMap<(StackId, u32, Option<u32>), Cohort>);

impl Cohorts {
    fn add(&mut self, Sample { stack, born, bytes }: Sample, died: Option<u32>) {
        let cohort = self.0.entry((stack, born, died)).or_insert(Cohort { born, died, ..Cohort::default() });
        cohort.bytes += bytes;
        cohort.blocks += 1;
    }
}

fn frame(Call { function, file, line, .. }: &Call) -> Frame {
    Frame {
        function: if function.is_empty() { "<anonymous>".into() } else { function.clone() },
        source: (!file.is_empty()).then(|| (file.clone(), *line)),
        module: if file.is_empty() { "V8".into() } else { String::new() },
        code: code::of_javascript(file),
    }
}

impl Samples {
    pub fn take(&mut self, profile: &Profile, reading: u32) {
        let mut before = std::mem::take(&mut self.live);
        let mut stacks: HashMap<usize, StackId> = HashMap::default();
        for &(number, innermost, bytes) in &profile.samples {
            let new = || {
                let calls = std::iter::successors(profile.frames.get(innermost), |call| {
                    profile.frames.get(call.caller?)
                });
                let stack = *stacks.entry(innermost).or_insert_with(|| {
                    let frames = calls.map(|call| self.stacks.add_frame(frame(call))).collect();
                    self.stacks.add(frames)
                });
                Sample { stack, born: reading, bytes }
            };
            let sample = before.remove(&number).unwrap_or_else(new);
            self.live.insert(number, sample);
        }
        before.into_values().for_each(|sample| self.dead.add(sample, Some(reading)));
    }

    pub fn live_bytes(&self) -> u64 {
        self.live.values().map(|sample| sample.bytes).sum()
    }

    /// What has been kept since the reading `last`, at lines that were on no stack of what was kept from `first` until then.
    pub fn bytes_of_new_lines(&self, first: u32, last: u32) -> u64 {
        let born =
            |readings: Range<u32>| self.live.values().filter(move |sample| readings.contains(&sample.born));
        let known =
            HashSet::from_iter(born(first + 1..last + 1).flat_map(|sample| self.stacks.shown(sample.stack)));
        let is_new =
            |sample: &&Sample| self.stacks.line(sample.stack).is_some_and(|line| !known.contains(&line));
        born(last + 1..u32::MAX).filter(is_new).map(|sample| sample.bytes).sum()
    }

    /// Adds their stacks to `stacks`. Each sample counts as one block.
    ///
    /// Objects that V8 allocates in one go are one sample, which keeps their whole size while the first of them lives. So if the
    /// samples add up to more than the `heap_bytes` in use at the last profile, they are scaled down to that.
    pub fn sites(&self, heap_bytes: u64, stacks: &mut Stacks) -> Vec<Site> {
        let scale = (heap_bytes as f64 / self.live_bytes() as f64).min(1.0);
        let scaled = |cohort: Cohort| Cohort { bytes: (scale * cohort.bytes as f64) as u64, ..cohort };
        let mut cohorts = self.dead.clone();
        self.live.values().for_each(|sample| cohorts.add(*sample, None));
        let cohorts = Vec::from_iter(cohorts.0.into_iter().map(|((stack, ..), cohort)| (stack, cohort)));
        let site = |own: &[(StackId, Cohort)]| {
            let frames = self.stacks.frames(own[0].0).map(|frame| stacks.add_frame(frame.clone())).collect();
            let cohorts = own.iter().map(|(_, cohort)| scaled(*cohort)).collect();
            Site { stack: stacks.add(frames), domain: Domain::Sampled, cohorts, ..Site::default() }
        };
        cohorts.chunk_by(|a, b| a.0 == b.0).map(site).collect()
    }
}
