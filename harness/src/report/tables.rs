//! The tables that every form of a report shares.

use serde::Serialize;

use super::result::Report;
use crate::units::{change, known, number, size};

/// Rows of the table of a script's calls.
const LISTED_CALLS: usize = 200;

/// The first column is a name, and the others are figures.
#[derive(Debug, Serialize)]
pub(crate) struct Table {
    pub title: &'static str,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(
        title: &'static str,
        header: [&'static str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        Self { title, header: header.into(), rows: rows.into_iter().map(Vec::from).collect() }
    }
}

impl Report {
    pub(super) fn tables(&self) -> Vec<Table> {
        let mut tables =
            Vec::from_iter([self.balance_table()].into_iter().chain(self.marked_calls(LISTED_CALLS)));
        if let Some(ledger) = &self.ledger {
            let share = |bytes: Option<u64>| {
                bytes.map_or(String::new(), |bytes| {
                    format!("{:.1}%", 100.0 * bytes as f64 / ledger.rss_bytes as f64)
                })
            };
            let row = |owner: &str, allocated: String, resident: Option<u64>| {
                [owner.into(), allocated, known(resident), share(resident)]
            };
            let entries = ledger.entries.iter().map(|entry| {
                row(&entry.owner, entry.allocated_bytes.map(size).unwrap_or_default(), entry.resident_bytes)
            });
            let shared = ledger
                .shared
                .iter()
                .map(|name| [name.clone(), String::new(), "counted once".into(), String::new()]);
            let totals = [("unattributed", ledger.unattributed_bytes), ("RSS", ledger.rss_bytes)]
                .map(|(name, bytes)| row(name, String::new(), Some(bytes)));
            tables.push(Table::new(
                "Ledger",
                ["Owner", "Allocated", "Resident", "Share"],
                entries.chain(shared).chain(totals),
            ));
            let buffers = ledger
                .largest_buffers
                .iter()
                .map(|b| [b.name.clone(), size(b.bytes), size(b.resident_bytes)]);
            tables.push(Table::new("Largest buffers", ["Buffer", "Allocated", "Resident"], buffers));
            let mappings = ledger
                .mappings
                .iter()
                .map(|(kind, total)| [kind.to_string(), number(total.count), size(total.resident_bytes)]);
            tables.push(Table::new("Mappings", ["Kind", "Count", "Resident"], mappings));
            let on_gpu = ledger.gpu.iter().map(|entry| [entry.owner.clone(), size(entry.bytes)]);
            tables.push(Table::new("On the GPU", ["Owner", "Allocated"], on_gpu));
        }
        let stages = self.stages.iter().map(|s| {
            [
                s.name.into(),
                size(s.rss_bytes),
                change(s.change_bytes),
                size(s.peak_rss_bytes),
                size(s.heap_bytes),
            ]
        });
        let mut stages = Table::new("Stages", ["After", "RSS", "Change", "Peak", "Heap"], stages);
        if self.stages.iter().any(|stage| stage.gpu_bytes.is_some()) {
            stages.header.push("GPU");
            stages
                .rows
                .iter_mut()
                .zip(&self.stages)
                .for_each(|(row, stage)| row.push(known(stage.gpu_bytes)));
        }
        tables.push(stages);
        let kv = self.kv_cache.iter().map(|kv| {
            [number(kv.tokens), size(kv.formula_bytes), known(kv.allocated_bytes), known(kv.resident_bytes)]
        });
        tables.push(Table::new("KV cache", ["Tokens", "By the formula", "Allocated", "Resident"], kv));
        let runs = self.runs.iter().filter_map(|run| {
            let growth = run.heap_growth().map_or("unknown".into(), change);
            Some([
                run.workload.as_ref()?.pattern.to_string(),
                number(run.work.requests),
                number(run.work.steps),
                growth,
            ])
        });
        tables.push(Table::new("Workloads", ["Workload", "Requests", "Calls", "Heap between rounds"], runs));
        tables.retain(|table| !table.rows.is_empty());
        tables
    }

    /// A row for each of the first calls that a watched program marked.
    pub(super) fn marked_calls(&self, limit: usize) -> Option<Table> {
        let run = self.runs.first().filter(|run| run.calls.iter().any(|call| call.label.is_some()))?;
        let rows = run.calls.iter().zip(run.kept()).enumerate().filter_map(|(index, (after, kept))| {
            let label = after.label.clone()?;
            let label = if run.work.steps > 0 { format!("{} {label}", number(after.call)) } else { label };
            let tokens = number(after.prefill_tokens);
            let Some(before) = run.calls[..index].last() else {
                return Some([
                    label,
                    tokens,
                    size(after.level()),
                    size(after.anonymous_bytes),
                    "baseline".into(),
                ]);
            };
            // In a series that has been thinned, the change is that of several calls.
            let (label, tokens) = match before.call + 1 < after.call {
                true => (format!("{} to {}", number(before.call + 1), number(after.call)), String::new()),
                false => (label, tokens),
            };
            let heap = after.level() as i64 - before.level() as i64;
            let came_back = match (heap, kept as i64) {
                (..=0, _) => "".into(),
                (_, kept) if kept * 100 <= heap => "yes".into(),
                (_, kept) if kept * 100 >= heap * 99 => "no".into(),
                _ => format!("all but {}", size(kept)),
            };
            Some([
                label,
                tokens,
                change(heap),
                change(after.anonymous_bytes as i64 - before.anonymous_bytes as i64),
                came_back,
            ])
        });
        let mut rows: Vec<_> = rows.collect();
        if rows.len() > limit {
            let rest = format!("and {} more", number(rows.split_off(limit).len() as u64));
            rows.push([rest, String::new(), String::new(), String::new(), String::new()]);
        }
        Some(Table::new("Marks", ["Mark", "Tokens", "Heap", "Anonymous RSS", "Came back"], rows))
    }
}
