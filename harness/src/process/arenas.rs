//! Allocators inside a program or a library, such as Go's heap, the jemalloc in polars or ONNX Runtime's arena.
//!
//! The regions that they take are no blocks of the program's. Each is filled long after it was made, by other lines, and only the
//! allocator points to it. So all of one allocator's are judged together, by their resident size.

use std::collections::BTreeMap;

use crate::evidence::{Code, Domain, Gauge, Quantity, Record, Site, StackId, Stacks};

/// pyarrow, and any other user of Arrow's library, takes its buffers from `malloc` under this setting.
pub(super) const ARROW_POOL: [&str; 2] = ["ARROW_DEFAULT_MEMORY_POOL", "system"];
pub(super) const ARROW_LIBRARY: &str = "/libarrow.so";

/// ONNX Runtime's arena takes regions of this size times a power of two from `malloc`, each with a few bytes of padding.
const REGION_BYTES: u64 = 1 << 20;
const MOST_PADDING: u64 = 64;

/// An allocator, and where it takes its regions from.
#[derive(Clone)]
pub(super) struct Arena {
    pub name: String,
    pub domain: Domain,
}

fn has_only_regions(site: &Site) -> bool {
    let mut cohorts = site.cohorts.iter().chain(&site.garbage);
    cohorts.all(|cohort| {
        cohort.bytes >= cohort.blocks * REGION_BYTES
            && cohort.bytes % REGION_BYTES <= cohort.blocks * MOST_PADDING
    })
}

/// `arena_of` gives the allocator in the program or library of this name, if it has one.
pub(super) fn fold(record: &mut Record, stacks: &Stacks, mut arena_of: impl FnMut(&str) -> Option<Arena>) {
    let mut modules: BTreeMap<String, Option<Arena>> = BTreeMap::new();
    let mut name_of = |site: &Site| {
        let may_be_regions =
            site.domain == Domain::Mapping || site.domain == Domain::Heap && has_only_regions(site);
        let module = &stacks.innermost(site.stack).filter(|_| may_be_regions)?.module;
        let arena = modules.entry(module.clone()).or_insert_with(|| arena_of(module)).as_ref()?;
        (arena.domain == site.domain).then(|| arena.name.clone())
    };
    let mut arenas: BTreeMap<String, Vec<Site>> = BTreeMap::new();
    for site in std::mem::take(&mut record.sites) {
        match name_of(&site) {
            Some(name) => arenas.entry(name).or_default().push(site),
            None => record.sites.push(site),
        }
    }

    for (name, sites) in arenas {
        let mut values = vec![0; record.readings.len()];
        for cohort in sites.iter().flat_map(|site| site.cohorts.iter().chain(&site.garbage)) {
            let life = cohort.life(values.len());
            values[life]
                .iter_mut()
                .for_each(|value| *value += (cohort.bytes - cohort.untouched_bytes) as i64);
        }
        let is_of_a_region = |gauge: &mut Gauge| {
            gauge.quantity == Quantity::Touched && sites.iter().any(|site| gauge.stack == Some(site.stack))
        };
        for touched in record.gauges.extract_if(.., is_of_a_region) {
            values.iter_mut().zip(touched.values).for_each(|(value, bytes)| *value += bytes);
        }
        for (reading, value) in record.readings.iter_mut().zip(&mut values) {
            *value = 0.max(*value);
            reading.footprint.block_bytes = reading.footprint.block_bytes.saturating_sub(*value as u64);
        }
        let stack = filling_stack(&sites, stacks);
        record.gauges.push(Gauge {
            quantity: Quantity::Arena,
            object: Some(name),
            stack,
            block_bytes: 0,
            values,
        });
    }
}

/// The user's line that made the allocator grow most, and late, is most likely the one that fills it.
fn filling_stack(sites: &[Site], stacks: &Stacks) -> Option<StackId> {
    let is_of_the_user =
        |site: &&Site| stacks.line(site.stack).is_some_and(|line| stacks.frame(line).code == Code::Own);
    let weight = |site: &&Site| {
        site.cohorts.iter().map(|cohort| cohort.bytes * u64::from(cohort.born + 1)).sum::<u64>()
    };
    sites.iter().filter(is_of_the_user).max_by_key(weight).map(|site| site.stack)
}
