//! The evidence of an untraced run. Its storage is all there before the first round, so that taking a
//! reading leaves the heap as it was.

use std::ops::Range;

use crate::evidence::series::resident;
use crate::evidence::{
    Boundary, Footprint, Gauge, MappingKind, Quantity, Reading, Record, Retention, RoundEnd, Work,
};
use crate::sensors::jemalloc;
use crate::sensors::ledger::resident_bytes;
use crate::sensors::mappings::Mappings;
use crate::sensors::{Probe, install};
use crate::subject::Holding;
use crate::thresholds::LARGE_BLOCK;
use crate::units::size;

/// Readings thin out as a run goes on, and this many last for billions of rounds.
const MAX_READINGS: usize = 400;

/// Where a gauge's value comes from.
enum Meter {
    Total(fn(&RoundEnd) -> Option<u64>),
    Mapping(Range<usize>),
    /// The allocator's resident pages, less all that it could have touched.
    HeapPages,
    File,
}

pub(super) struct Totals<'a> {
    probe: &'a Probe,
    readings: Vec<Reading>,
    gauges: Vec<(Meter, Gauge)>,
    fragmented_at_start: u64,
    is_reloaded: bool,
}

/// Free space between live blocks, and the allocator's own tables, which no purge returns.
fn fragmented_bytes(probe: &Probe) -> u64 {
    let heap = probe.heap();
    heap.active_bytes - heap.allocated_bytes + heap.metadata_bytes
}

impl<'a> Totals<'a> {
    /// Takes the first reading, of a subject that has just been loaded. `kv_block_bytes` is `None` without a
    /// pool. The buffers of a subject that is to be reloaded are not followed.
    pub fn new(
        probe: &'a Probe,
        holdings: &[Holding],
        kv_block_bytes: Option<u64>,
        is_reloaded: bool,
    ) -> Self {
        let gauge = |quantity, object: Option<String>| Gauge {
            quantity,
            object,
            stack: None,
            block_bytes: 0,
            values: resident(MAX_READINGS),
        };
        let mut gauges = vec![
            (Meter::Total(|end| end.heap_bytes), gauge(Quantity::Heap, None)),
            (Meter::Total(|end| end.other_mapped_bytes), gauge(Quantity::AddressSpace, None)),
            (Meter::Total(|end| Some(end.threads)), gauge(Quantity::Threads, None)),
            (Meter::Total(|end| end.descriptors), gauge(Quantity::Descriptors, None)),
            (Meter::Total(|end| Some(end.children)), gauge(Quantity::Children, None)),
        ];
        gauges.extend(kv_block_bytes.map(|block_bytes| {
            (
                Meter::Total(|end| end.kv_blocks_held),
                Gauge { block_bytes, ..gauge(Quantity::KvBlocks, Some("the KV pool".into())) },
            )
        }));
        let gpu = probe.gpu();
        let object = gpu.figure().map_or("GPU memory", |(_, object)| object);
        gauges.push((Meter::Total(|end| end.gpu_bytes), gauge(Quantity::Device, Some(object.into()))));
        if !is_reloaded {
            let (mappings, [_, direct]) = (Mappings::read(&probe.process), install::mappings());
            let is_file = |range: &Range<usize>| {
                mappings.all.iter().any(|mapping| {
                    mapping.kind == MappingKind::File && mapping.addresses.contains(&range.start)
                })
            };
            for range in direct.into_iter().filter(|range| range.len() >= LARGE_BLOCK && !is_file(range)) {
                let holding = holdings.iter().find(|holding| holding.address == Some(range.start));
                let name = holding.map_or_else(
                    || format!("an anonymous mapping of {}", size(range.len() as u64)),
                    |holding| holding.name.clone(),
                );
                gauges.push((Meter::Mapping(range), gauge(Quantity::Touched, Some(name))));
            }
            gauges.push((Meter::HeapPages, gauge(Quantity::Touched, Some("blocks on the heap".into()))));
            gauges.extend(
                mappings
                    .files()
                    .into_keys()
                    .map(|file| (Meter::File, gauge(Quantity::MappedFile, Some(file.into())))),
            );
        }
        let mut totals =
            Self { probe, readings: resident(MAX_READINGS), gauges, fragmented_at_start: 0, is_reloaded };
        jemalloc::purge();
        totals.fragmented_at_start = fragmented_bytes(probe);
        totals.push(
            &RoundEnd { gpu_bytes: gpu.bytes(), ..RoundEnd::default() },
            Reading { boundary: Boundary::Start, ..Reading::default() },
        );
        totals
    }

    pub fn read(&mut self, end: &RoundEnd, work: Work, seconds: f64) {
        self.push(end, Reading { boundary: Boundary::Round, work, seconds, ..Reading::default() });
    }

    fn push(&mut self, end: &RoundEnd, reading: Reading) {
        let status = self.probe.status();
        let resident = status.anonymous_bytes + status.shared_bytes;
        let footprint =
            Footprint { resident_bytes: resident, file_bytes: status.file_bytes, ..Footprint::default() };
        self.readings.push(Reading { footprint, ..reading });
        let heap_pages = install::mappings()[0].iter().cloned().map(resident_bytes).sum::<u64>() as i64
            - self.probe.heap().resident_bytes as i64;
        let has_files = self.gauges.iter().any(|(meter, _)| matches!(meter, Meter::File));
        let mappings = has_files.then(|| Mappings::read(&self.probe.process));
        let files = mappings.as_ref().map(Mappings::files).unwrap_or_default();
        for (meter, gauge) in &mut self.gauges {
            gauge.values.push(match meter {
                Meter::Total(figure) => (figure(end).unwrap_or(0) * gauge.block_bytes.max(1)) as i64,
                Meter::Mapping(range) => resident_bytes(range.clone()) as i64,
                Meter::HeapPages => heap_pages,
                Meter::File => {
                    gauge.object.as_deref().and_then(|file| files.get(file)).map_or(0, |bytes| *bytes as i64)
                }
            });
        }
    }

    /// Purges the allocator, to see what it was keeping.
    pub fn into_record(self) -> Record {
        let before = self.probe.status().anonymous_bytes;
        jemalloc::purge();
        let purged = before.saturating_sub(self.probe.status().anonymous_bytes);
        let trapped = fragmented_bytes(self.probe).saturating_sub(self.fragmented_at_start);
        let exact = |(_, gauge): (Meter, Gauge)| Gauge { values: gauge.values.clone(), ..gauge };
        Record {
            sees_heap: true,
            is_paused: true,
            readings: self.readings.clone(),
            gauges: self.gauges.into_iter().map(exact).collect(),
            // What a dropped subject leaves with the allocator is taken again by the next one.
            retention: match self.is_reloaded {
                true => Retention::default(),
                false => Retention { bytes: purged + trapped, purged_bytes: Some(purged) },
            },
            ..Record::default()
        }
    }
}
