//! What Python's collector freed for the readings, which would otherwise have waited in cycles.

use std::collections::HashMap;

use plateau_tracer::protocol::Shared;
use plateau_tracer::table::Origin;

use crate::sensors::symbols::Resolver;
use crate::units::size;

const NOTABLE: u64 = 16 << 20;

/// The bytes by the line that allocated them.
#[derive(Default, Clone)]
pub(super) struct Garbage(HashMap<Option<String>, u64>);

impl Garbage {
    pub fn add(&mut self, shared: &Shared, mut resolver: Resolver) {
        for (interpreted, bytes) in shared.garbage.by_stack() {
            let (stack, _) = resolver.stack(Origin { interpreted, ..Origin::default() });
            let stacks = &resolver.symbols.stacks;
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
            "Python's collector was run for the readings, and freed {}{}. Left alone, garbage in reference cycles \
             stays much longer: break the cycles, or call gc.collect().",
            size(total),
            most.map_or(String::new(), |(bytes, line)| format!(", {} of it from {line}", size(*bytes))),
        ))
    }
}
