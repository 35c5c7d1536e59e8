//! Which call each allocation was made in, so that a block's birth can be told in calls.

use std::collections::BTreeMap;
use std::hash::Hash;

use foldhash::HashMap;

use crate::evidence::{Birth, Phase, Work};

/// Births after so many calls that allocated are not used to tell what growth follows.
const MAX_CALLS: usize = 1 << 20;

/// Both lists are by the count of allocations at the end of each entry, and skip what made none.
#[derive(Debug, Default)]
pub(crate) struct Calls {
    /// With the totals then, and whether it had prompt tokens.
    ends: Vec<(u64, Work, bool)>,
    phases: Vec<(u64, Phase)>,
    prefill_tokens: u64,
}

impl Calls {
    pub fn end_call(&mut self, allocations: u64, work: &Work) {
        let is_prefill =
            work.prefill_tokens > std::mem::replace(&mut self.prefill_tokens, work.prefill_tokens);
        if self.ends.last().is_none_or(|last| last.0 < allocations) && self.ends.len() < MAX_CALLS {
            self.ends.push((allocations, *work, is_prefill));
        }
    }

    pub fn end_phase(&mut self, allocations: u64, phase: Phase) {
        if self.phases.last().is_none_or(|last| last.0 < allocations) && self.phases.len() < 4 * MAX_CALLS {
            self.phases.push((allocations, phase));
        }
    }

    /// Takes each block's site, birth and size. Where calls overlap, as a server's do, only a site's first is telling.
    pub fn births<K: Eq + Hash>(
        &self,
        blocks: impl Iterator<Item = (K, u64, u64)>,
    ) -> HashMap<K, Vec<Birth>> {
        let mut sites: HashMap<K, BTreeMap<u64, Birth>> = HashMap::default();
        for (site, birth, bytes) in blocks.take_while(|_| !self.ends.is_empty()) {
            let Some(&(_, work, is_prefill)) = self.ends.get(self.ends.partition_point(|end| end.0 <= birth))
            else {
                continue;
            };
            let phase =
                self.phases.get(self.phases.partition_point(|end| end.0 <= birth)).map(|end| match end.1 {
                    Phase::Step if is_prefill => Phase::Prefill,
                    Phase::Step => Phase::Decode,
                    phase => phase,
                });
            let births = sites.entry(site).or_default();
            let entry = births.entry(work.steps).or_insert(Birth {
                call: work.steps,
                phase,
                work,
                bytes: 0,
                blocks: 0,
            });
            (entry.bytes, entry.blocks) = (entry.bytes + bytes, entry.blocks + 1);
            if self.phases.is_empty() && births.len() > 1 {
                births.pop_last();
            }
        }
        sites.into_iter().map(|(site, births)| (site, births.into_values().collect())).collect()
    }
}
