//! Tells of the garbage that waited for Python's collector, which is no part of any finding.

use std::collections::HashMap;

use plateau_tracer::table::Origin;

use crate::sensors::symbols::Resolver;
use crate::units::size;

const NOTABLE: u64 = 16 << 20;

/// The bytes by the line that allocated them.
#[derive(Default, Clone)]
pub(super) struct Garbage(HashMap<Option<String>, u64>);

impl Garbage {
    pub fn add(&mut self, found: impl Iterator<Item = (Origin, u64)>, mut resolver: Resolver) {
        for (origin, bytes) in found {
            let (stack, stacks) = (resolver.stack(origin).0, &resolver.symbols.stacks);
            *self
                .0
                .entry(stacks.path(stack).first().map(|line| stacks.frame(*line).to_string()))
                .or_default() += bytes;
        }
    }

    pub fn note(&self) -> Option<String> {
        let total = Some(self.0.values().sum()).filter(|total| *total >= NOTABLE)?;
        let most = self.0.iter().filter_map(|(line, bytes)| Some((bytes, line.as_ref()?))).max();
        Some(format!(
            "At least {} of garbage in reference cycles was left for Python's collector{}. It is no leak, but it raises \
             the peak: break the cycles, or call gc.collect().",
            size(total),
            most.map_or(String::new(), |(bytes, line)| format!(", {} of it from {line}", size(*bytes))),
        ))
    }
}
