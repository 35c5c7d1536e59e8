//! Gathers the readings of one process into a record.

use std::collections::HashMap;
use std::time::Duration;

use plateau_tracer::Table;
use plateau_tracer::table::Origin;

use super::calls::Calls;
use super::census::{Census, Cohorts, Count};
use super::gpu::Use;
use super::holders::{Heap, Holders, Moment};
use super::mappings::Mappings;
use super::process::{Process, Status};
use super::symbols::Resolver;
use crate::evidence::{Domain, Footprint, Gauge, Quantity, Reading, Record, Site, StackId};
use crate::thresholds::novelty;
use crate::units::size;

/// What tells a gauge from others of its quantity.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Of {
    Process,
    Site(Origin),
    Stack(StackId),
    Named(String),
}

#[derive(Default)]
pub(crate) struct Recorder {
    readings: Vec<Reading>,
    gauges: HashMap<(Quantity, Of), Gauge>,
    census: Census,
    holders: Holders,
    unread_gpu: Option<String>,
}

impl Recorder {
    pub fn readings(&self) -> &[Reading] {
        &self.readings
    }

    /// Begins a reading, and takes the blocks if there is a table. Gives what those take.
    pub fn begin(&mut self, reading: Reading, table: Option<&Table>, mappings: &Mappings) -> Count {
        let before = self.readings.last().map_or(0, |last| last.known_frames);
        let Some(table) = table else {
            self.readings.push(reading);
            return Count::default();
        };
        let (allocations, known_frames) = (table.allocations(), table.stacks.known_frames());
        self.readings.push(Reading {
            allocations,
            known_frames,
            live_blocks: table.blocks.heap_blocks(),
            ..reading
        });
        let is_steady = reading.boundary != crate::evidence::Boundary::Unmarked
            || known_frames - before <= novelty(known_frames);
        let count = self.census.take(table, mappings, is_steady);
        self.holders.wait(&mut self.census, Duration::ZERO);
        self.holders.read_lengths(&self.census);
        for (key, &(touched, bytes)) in &count.touched {
            let of = Of::Site(key.origin);
            if touched != 0 || self.gauges.contains_key(&(Quantity::Touched, of.clone())) {
                let kind = if key.domain == Domain::Mapping { "a mapping" } else { "a buffer" };
                self.set(Quantity::Touched, of, touched).object = Some(format!("{kind} of {}", size(bytes)));
            }
        }
        count
    }

    pub fn set_footprint(&mut self, footprint: Footprint) {
        self.readings.last_mut().expect("a reading has begun").footprint = footprint;
    }

    pub fn census(&self) -> &Census {
        &self.census
    }

    /// Adds to a gauge's value at the current reading. It is 0 at any reading that does not.
    pub fn set(&mut self, quantity: Quantity, of: Of, value: i64) -> &mut Gauge {
        let gauge = self.gauges.entry((quantity, of)).or_insert_with_key(|(_, of)| Gauge {
            quantity,
            object: if let Of::Named(name) = of { Some(name.clone()) } else { None },
            stack: if let Of::Stack(stack) = of { Some(*stack) } else { None },
            block_bytes: 0,
            values: Vec::new(),
        });
        gauge.values.resize(self.readings.len(), 0);
        gauge.values[self.readings.len() - 1] += value;
        gauge
    }

    /// Threads, descriptors and children. They are described now, since the process may be gone later.
    pub fn count(&mut self, process: &Process, status: &Status) -> [u64; 3] {
        process.counts(status).map(|(quantity, count)| {
            let gauge = self.set(quantity, Of::Process, count as i64);
            if let [before @ .., last] = &gauge.values[..]
                && before.iter().max().is_some_and(|most| last > most)
            {
                gauge.object = process.describe(quantity).or(gauge.object.take());
            }
            count
        })
    }

    pub fn note_gpu(&mut self, gpu: Use) {
        if let Some((bytes, object)) = gpu.figure() {
            self.set(Quantity::Device, Of::Process, bytes as i64).object = Some(object.into());
        }
        self.unread_gpu = gpu.gap().or(self.unread_gpu.take());
    }

    /// All that searches have found to be garbage.
    pub fn garbage_bytes(&self) -> u64 {
        self.census.garbage_bytes()
    }

    pub fn note_files(&mut self, mappings: &Mappings) {
        for (file, bytes) in mappings.files() {
            self.set(Quantity::MappedFile, Of::Named(file.into()), bytes as i64);
        }
    }

    /// Finds who holds what has been kept since the last search, if that is more than `least_bytes`.
    pub fn find_holders(&mut self, heap: &Heap, least_bytes: u64, moment: Moment) {
        self.holders.update(heap, &mut self.census, least_bytes, moment);
    }

    /// Waits for a search that is under way.
    pub fn finish_search(&mut self) {
        self.holders.wait(&mut self.census, Duration::MAX);
    }

    /// Without a resolver there are no sites, and no gauges of sites.
    pub fn record(&self, mut resolver: Option<Resolver>, calls: &Calls) -> Record {
        let gauge = |((_, of), gauge): (&(Quantity, Of), &Gauge)| {
            let mut gauge = gauge.clone();
            gauge.values.resize(self.readings.len(), 0);
            if let Of::Site(origin) = of {
                gauge.stack = Some(resolver.as_mut()?.stack(*origin).0);
            }
            Some(gauge)
        };
        let mut gauges = Vec::from_iter(self.gauges.iter().filter_map(gauge));
        gauges.sort_by(|a, b| (a.quantity, a.stack, &a.object).cmp(&(b.quantity, b.stack, &b.object)));
        let mut record = Record {
            readings: self.readings.clone(),
            gauges,
            unread_gpu: self.unread_gpu.clone(),
            ..Record::default()
        };
        let Some(mut resolver) = resolver else { return record };
        let ((cohorts, other_blocks), mut births) =
            (self.census.cohorts(), calls.births(self.census.births()));
        for (key, Cohorts { in_use, garbage }) in cohorts {
            let (stack, is_of_a_thread) = resolver.stack(key.origin);
            record.sites.push(Site {
                stack,
                domain: key.domain,
                is_of_a_thread,
                cohorts: in_use,
                garbage,
                births: births.remove(&key).unwrap_or_default(),
                ..self.holders.site(key, &mut resolver)
            });
        }
        record.sites.sort_by_key(|site| site.stack);
        Record {
            other_blocks,
            holders: self.holders.all(&mut resolver),
            no_search: self.holders.failure,
            cells: self.holders.cells.clone(),
            ..record
        }
    }
}
