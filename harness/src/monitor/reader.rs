//! Takes the sparse readings, from /proc and the cgroup. Nothing is loaded into the service for them.

use std::collections::HashMap;

use plateau_limits::Usage;

use super::levels::{Levels, Measure};
use crate::evidence::{Quantity, Reading, Record};
use crate::process::Tree;
use crate::sensors::process::Process;
use crate::thresholds::IDLE_LOAD;

/// Only so many processes, the largest, are followed one by one.
const MOST_PROCESSES: usize = 64;

#[derive(Default)]
pub(super) struct Reader {
    /// The CPU seconds of each process at the last reading, and of all there have been.
    cpu_seconds: HashMap<u32, f64>,
    work: f64,
}

fn measure_of(quantity: Quantity) -> Option<Measure> {
    Some(match quantity {
        Quantity::Resident | Quantity::Survivors => Measure::AllProcesses,
        Quantity::SharedFiles => Measure::SharedFiles,
        Quantity::Device => Measure::Gpu,
        Quantity::Threads => Measure::Threads,
        Quantity::Descriptors => Measure::Descriptors,
        Quantity::Children => Measure::Children,
        _ => None?,
    })
}

/// The tree keeps nothing of a reading, so it takes the same memory for ever.
fn records(tree: &mut Tree) -> Vec<Record> {
    tree.read(&tree.pids(), Reading::default());
    let mut records = tree.records();
    tree.start_afresh();
    records.retain(|record| !record.readings.is_empty());
    records.sort_by_key(|record| std::cmp::Reverse(record.peak_bytes()));
    records
}

impl Reader {
    pub fn read(&mut self, tree: &mut Tree, cgroup: Option<Usage>) -> Levels {
        let (status, records) = (tree.totals().status, records(tree));
        let cpu_seconds =
            HashMap::from_iter(records.iter().map(|record| (record.pid, record.readings[0].cpu_seconds)));
        let before = std::mem::replace(&mut self.cpu_seconds, cpu_seconds);
        self.work += self
            .cpu_seconds
            .iter()
            .map(|(pid, now)| (now - before.get(pid).unwrap_or(&0.0)).max(0.0))
            .sum::<f64>();

        // An idle program's work moves on a little, so that its points can be told apart.
        let mut levels = Levels {
            seconds: tree.seconds(),
            work: self.work + IDLE_LOAD * tree.seconds(),
            ..Levels::default()
        };
        levels.values.extend([(Measure::AllProcesses, 0.0), (Measure::SharedFiles, 0.0)]);
        for (rank, record) in records.iter().enumerate() {
            for (gauge, measure) in
                record.gauges.iter().filter_map(|gauge| Some((gauge, measure_of(gauge.quantity)?)))
            {
                let own = (measure == Measure::AllProcesses && rank < MOST_PROCESSES)
                    .then_some(Measure::Process(record.pid));
                own.into_iter()
                    .chain([measure])
                    .for_each(|measure| *levels.values.entry(measure).or_default() += gauge.values[0] as f64);
                gauge
                    .object
                    .clone()
                    .filter(|_| !measure.is_resident())
                    .map(|object| levels.names.entry(measure).or_insert(object));
            }
            levels.names.extend(record.process.clone().map(|name| (Measure::Process(record.pid), name)));
            levels.file_bytes += record.readings[0].footprint.file_bytes;
            levels.resident_bytes += record.readings[0].footprint.resident_bytes;
            levels.heap_tools = levels.heap_tools.take().or(record.heap_tools.clone());
            levels.unread_gpu = levels.unread_gpu.take().or(record.unread_gpu.clone());
        }

        let monitor = Process::open(std::process::id()).ok().and_then(|own| own.status()).unwrap_or_default();
        let known_bytes = status.anonymous_bytes + monitor.anonymous_bytes;
        // In a cgroup that is mostly other programs', as on a desktop, growth says nothing of this one.
        if let Some(usage) = cgroup.filter(|usage| 2 * known_bytes >= usage.anonymous_bytes) {
            levels.values.extend([
                (Measure::CgroupAnonymous, usage.anonymous_bytes as f64 - known_bytes as f64),
                (Measure::CgroupShared, usage.shared_bytes.saturating_sub(status.shared_bytes) as f64),
                (Measure::CgroupSockets, usage.socket_bytes as f64),
            ]);
            levels
                .values
                .extend(usage.unreclaimable_kernel_bytes.map(|bytes| (Measure::CgroupKernel, bytes as f64)));
        }
        levels
    }
}
