//! Allocators inside a program or a library, such as Go's heap or the jemalloc in polars.
//!
//! Their mappings are no blocks of the program's. Each is filled long after it was made, by other lines, and only the allocator points
//! to it. So all of one allocator's are judged together, by their resident size.

use std::collections::{BTreeMap, BTreeSet};

use crate::evidence::{Code, Domain, Gauge, Quantity, Record, StackId, Stacks};

/// `arena_of` names the allocator in the program or library of this name, if it has one.
pub(super) fn fold(record: &mut Record, stacks: &Stacks, mut arena_of: impl FnMut(&str) -> Option<String>) {
    let of_malloc = BTreeSet::from_iter(
        record.sites.iter().filter(|site| site.domain != Domain::Mapping).map(|site| site.stack),
    );
    let mut names: BTreeMap<String, Option<String>> = BTreeMap::new();
    let mut name_of = |stack: StackId| {
        let module = &stacks.innermost(stack).filter(|_| !of_malloc.contains(&stack))?.module;
        names.entry(module.clone()).or_insert_with(|| arena_of(module)).clone()
    };
    // For each allocator, the resident bytes of each stack at each reading.
    let mut arenas: BTreeMap<String, BTreeMap<StackId, Vec<i64>>> = BTreeMap::new();
    let readings = record.readings.len();
    let mut add = |name: String, stack: StackId, bytes_at: &dyn Fn(usize) -> i64| {
        let values = arenas.entry(name).or_default().entry(stack).or_insert_with(|| vec![0; readings]);
        values.iter_mut().enumerate().for_each(|(reading, value)| *value += bytes_at(reading));
    };
    record.sites.retain(|site| {
        let live = |reading| {
            site.cohorts
                .iter()
                .chain(&site.garbage)
                .filter(|cohort| cohort.is_live_at(reading))
                .map(|cohort| (cohort.bytes - cohort.untouched_bytes) as i64)
                .sum()
        };
        name_of(site.stack).map(|name| add(name, site.stack, &live)).is_none()
    });
    record.gauges.retain(|gauge| {
        let stack = gauge.stack.filter(|_| gauge.quantity == Quantity::Touched);
        let named = stack.and_then(|stack| Some((name_of(stack)?, stack)));
        named.map(|(name, stack)| add(name, stack, &|reading| gauge.values[reading])).is_none()
    });

    for (name, by_stack) in arenas {
        let values = Vec::from_iter(
            (0..readings).map(|reading| by_stack.values().map(|values| values[reading]).sum::<i64>().max(0)),
        );
        for (reading, value) in record.readings.iter_mut().zip(&values) {
            reading.footprint.block_bytes = reading.footprint.block_bytes.saturating_sub(*value as u64);
        }
        // The line that most often made it grow is most likely the one that fills it.
        let is_of_the_user =
            |stack: &StackId| stacks.line(*stack).is_some_and(|line| stacks.frame(line).code == Code::Own);
        let of_the_user = by_stack.iter().filter(|(stack, _)| is_of_the_user(stack));
        let stack =
            of_the_user.max_by_key(|(_, values)| values.iter().max().copied()).map(|(stack, _)| *stack);
        record.gauges.push(Gauge {
            quantity: Quantity::Arena,
            object: Some(name),
            stack,
            block_bytes: 0,
            values,
        });
    }
}
