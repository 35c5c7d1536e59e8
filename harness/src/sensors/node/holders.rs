//! Matches the lines that grew between two snapshots with the holders that did. Nothing in V8 links the two, so it goes by size.

use std::collections::BTreeMap;

use super::snapshot::Gain;
use crate::evidence::{Contents, Domain, Holder, Holding, Record, Site, Stacks};
use crate::thresholds::MAJORITY;
use crate::verbose::verbose;

/// A line that gained less than about eight samples, or a holder that gained as little, is not matched.
const LEAST_BYTES: u64 = 64 << 10;
/// A line can seem to have kept several times what a snapshot shows, since its samples may be too large.
const LEAST_SHOWN: f64 = 0.25;
/// Parts of the names of the functions that allocate a buffer's contents.
const BUFFER_FUNCTIONS: [&str; 3] = ["ArrayBuffer", "BackingStore", "node::Buffer::"];

/// What two snapshots showed, and the readings that took them in.
pub(super) struct Comparison {
    pub first: u32,
    pub second: u32,
    pub gains: Vec<Gain>,
}

impl Comparison {
    /// The bytes and the samples that a site made after the first snapshot, and had at the second.
    fn kept(&self, site: &Site) -> (u64, u64) {
        let kept = site
            .cohorts
            .iter()
            .filter(|cohort| cohort.born > self.first && cohort.is_live_at(self.second as usize));
        kept.fold((0, 0), |sum, cohort| (sum.0 + cohort.bytes, sum.1 + cohort.blocks))
    }

    pub fn has_a_holder(&self) -> bool {
        self.gains.iter().any(|gain| gain.object_bytes + gain.buffer_bytes >= LEAST_BYTES)
    }

    /// The one holder that has most of all that `bytes` counts.
    fn dominant(&self, bytes: fn(&Gain) -> u64) -> Option<&Gain> {
        let total: u64 = self.gains.iter().map(bytes).sum();
        self.gains
            .iter()
            .find(|gain| bytes(gain) >= LEAST_BYTES && bytes(gain) as f64 >= MAJORITY * total as f64)
    }

    /// The only holder that gained about as much as a line did, or else the one that gained nearly all.
    fn holder_of(&self, line_bytes: u64) -> Option<&Gain> {
        let is_alike = |gain: &&Gain| {
            let (less, more) = (gain.object_bytes.min(line_bytes), gain.object_bytes.max(line_bytes));
            less >= LEAST_BYTES && less as f64 >= MAJORITY * more as f64
        };
        match Vec::from_iter(self.gains.iter().filter(is_alike))[..] {
            [only] => Some(only),
            _ => self
                .dominant(|gain| gain.object_bytes)
                .filter(|gain| gain.object_bytes as f64 >= LEAST_SHOWN * line_bytes as f64),
        }
    }

    pub fn name_holders(&self, record: &mut Record, stacks: &Stacks) {
        let mut lines: BTreeMap<_, (u64, Vec<usize>)> = BTreeMap::new();
        for (index, site) in
            record.sites.iter().enumerate().filter(|(_, site)| site.domain == Domain::Sampled)
        {
            let (bytes, sites) = lines.entry(stacks.line(site.stack)).or_default();
            *bytes += self.kept(site).0;
            sites.push(index);
        }
        for gain in self.gains.iter().filter(|gain| gain.object_bytes >= LEAST_BYTES) {
            verbose!("between two snapshots, {} gained {} bytes", gain.steps.join(" → "), gain.object_bytes);
        }
        for (bytes, sites) in lines.values().filter(|line| line.0 >= LEAST_BYTES) {
            verbose!("between two snapshots, a line gained {bytes} bytes");
            self.holder_of(*bytes).inspect(|gain| assign(gain, sites, record));
        }

        self.gains.iter().for_each(|gain| self.count_objects(gain, record));
        if let Some(gain) = self.dominant(|gain| gain.buffer_bytes) {
            self.name_holder_of_buffers(gain, record, stacks);
            self.count_objects(gain, record);
        }
    }

    /// A buffer's contents come from `malloc`, with no line. They go with the line that made most of their holder's objects.
    fn name_holder_of_buffers(&self, gain: &Gain, record: &mut Record, stacks: &Stacks) {
        let is_of_buffers = |index: &usize| {
            let site = &record.sites[*index];
            let mut functions = stacks.frames(site.stack).map(|frame| &frame.function);
            site.domain == Domain::Heap
                && site.cohorts.iter().any(|cohort| cohort.born > self.first && cohort.died.is_none())
                && functions.any(|function| BUFFER_FUNCTIONS.iter().any(|part| function.contains(part)))
        };
        let buffers = Vec::from_iter((0..record.sites.len()).filter(is_of_buffers));
        let may_be_of_their_objects = |site: &&Site| {
            site.domain == Domain::Sampled
                && record.holder_of(site).is_none_or(|holder| holder.steps == gain.steps)
        };
        let lasting = |site: &&Site| {
            site.cohorts.iter().filter(|cohort| cohort.born > self.first && cohort.died.is_none()).count()
        };
        let maker = record.sites.iter().filter(may_be_of_their_objects).max_by_key(lasting);
        let stack = maker.filter(|site| lasting(site) > 1).map(|site| site.stack);
        assign(gain, &buffers, record);
        for index in buffers {
            let site = &mut record.sites[index];
            (site.domain, site.stack) = (Domain::Sampled, stack.unwrap_or(site.stack));
        }
    }

    /// The report scales each site's counts by its blocks at the end, over the blocks that they were counted among.
    fn count_objects(&self, gain: &Gain, record: &mut Record) {
        let holder = record.holders.iter().position(|holder| holder.steps == gain.steps);
        let sites =
            Vec::from_iter(record.sites.iter_mut().filter(|site| holder.is_some() && site.holder == holder));
        let blocks = sites.iter().map(|site| self.kept(site).1).sum();
        if blocks > 0 && sites.iter().all(|site| site.contents.blocks == 0) {
            let contents = Contents {
                blocks,
                objects: gain.objects.clone().into_iter().collect(),
                ..Contents::default()
            };
            sites.into_iter().for_each(|site| site.contents = contents.clone());
        }
    }
}

fn assign(gain: &Gain, sites: &[usize], record: &mut Record) {
    let holder = record.holders.iter().position(|holder| holder.steps == gain.steps).unwrap_or_else(|| {
        record.holders.push(Holder { steps: gain.steps.clone(), is_own: gain.is_own, ..Holder::default() });
        record.holders.len() - 1
    });
    for index in sites {
        let site = &mut record.sites[*index];
        (site.holder, site.holding) =
            (Some(holder), Some(Holding::Held { steps: gain.steps.clone(), is_chain: false }));
    }
}
