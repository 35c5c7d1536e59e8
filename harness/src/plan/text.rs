//! A plan, for people.

use std::time::Duration;

use super::answer::{Commands, Plan};
use super::disk::DiskPlan;
use super::memory::Capacity;
use super::speed::{Estimate, OpRow};
use crate::printable::printable;
use crate::report::text::Table;
use crate::units::{count, number, size};

const STATES: &str = "recurrent states";

fn mebibytes(bytes: i128) -> String {
    let tenths = (bytes.abs() * 10 + (1 << 19)) >> 20;
    format!("{}{}.{}", if bytes < 0 { "-" } else { "" }, number((tenths / 10) as u64), tenths % 10)
}

fn time(seconds: f64) -> String {
    format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn rate(tokens: f64) -> String {
    if tokens < 100.0 { format!("{tokens:.1}") } else { number(tokens.round() as u64) }
}

impl Plan {
    pub fn to_text(&self) -> String {
        let (peak, room) = (size(self.memory.needed_bytes()), size(self.memory.room_bytes));
        let verdict = match (self.fits, self.is_model_supported) {
            (true, true) if !self.has_headroom => "fits, with no headroom",
            (true, true) => "fits",
            (true, false) => "not supported, though it would fit",
            (false, _) => "does not fit",
        };
        let reserve = match self.memory.reserve_bytes {
            0 => String::new(),
            bytes => format!(", less a reserve of {}", size(bytes)),
        };
        let mut head =
            vec![format!("{verdict}: {}, {}, needs {peak} of {room}{reserve}", self.model, self.load)];
        head.extend((!self.fits).then(|| self.what_would_fit()));
        if self.fits && !self.has_headroom {
            let unused = size(self.memory.room_bytes - self.memory.needed_bytes());
            head.push(format!(
                "Only {unused} would be left for the system and for other programs, which is under a tenth."
            ));
        }
        head.extend(self.obstacle.iter().map(|obstacle| format!("This engine cannot run it: {obstacle}.")));
        let capacity = self.capacity.iter().map(|c| {
            [
                c.kv_type.clone(),
                number(c.pool_tokens as u64),
                number(c.max_parallel as u64),
                number(c.max_context as u64),
            ]
        });
        let blocks = [
            head.join("\n") + "\n",
            self.memory_table(),
            Table::new("", ["KV type", "Pool tokens", "Most --parallel", "Longest context"], capacity)
                .to_text(),
            self.disk_cache.as_ref().map_or(String::new(), DiskPlan::to_text),
            self.devices(),
            self.speed_table(),
            operations("Prefill", &self.prefill_operations),
            if self.has_decode() { operations("Decode", &self.decode_operations) } else { String::new() },
            self.commands.to_text(),
        ];
        printable(&blocks.into_iter().filter(|block| !block.is_empty()).collect::<Vec<_>>().join("\n"))
    }

    fn what_would_fit(&self) -> String {
        let way = |Capacity { kv_type, max_parallel, max_context, .. }: &Capacity| {
            let ways = [
                (*max_parallel > 0).then(|| format!("--parallel {max_parallel}")),
                (*max_context > 0)
                    .then(|| format!("{} in each sequence", count(*max_context as u64, "token"))),
            ];
            ways.into_iter().flatten().reduce(|a, b| format!("{a} or {b}")).map(|ways| {
                match self.capacity.len() {
                    1 => format!("{ways} would fit."),
                    _ => format!("With --kv-type {kv_type}, {ways} would fit."),
                }
            })
        };
        let needed = size(self.memory.needed_bytes().saturating_add(self.memory.reserve_bytes));
        let ways = self.capacity.iter().filter_map(way).reduce(|a, b| format!("{a}\n{b}"));
        ways.unwrap_or_else(|| match self.memory.needed_bytes() <= self.memory.room_bytes {
            true => format!("No load would: it takes a smaller --reserve, or {needed} of memory."),
            false => format!(
                "No load would: it takes a smaller model, fewer bits for each weight, or {needed} of memory."
            ),
        })
    }

    fn memory_table(&self) -> String {
        let m = &self.memory;
        let kv = format!(
            "{} KV cache, {} tokens of {}",
            m.kv_type,
            number(m.pool_tokens),
            size(m.kv_bytes_per_token)
        );
        let rows = [
            ("weights".into(), m.weights_bytes.into()),
            (kv, m.kv_bytes.into()),
            ("KV scales".into(), m.kv_scales_bytes.into()),
            (STATES.into(), m.state_bytes.into()),
            ("scratch".into(), m.scratch_bytes.into()),
            ("runtime".into(), m.runtime_bytes.into()),
            ("peak".into(), m.peak_bytes.into()),
            ("server".into(), m.server_bytes.into()),
            ("its requests, at most".into(), m.request_bytes.into()),
            ("reserve".into(), m.reserve_bytes.into()),
            (format!("left of {}", m.room), i128::from(m.left_bytes)),
        ];
        let row = |(name, bytes): (String, i128)| {
            [name, mebibytes(bytes), format!("{:.2}", bytes as f64 / f64::from(1 << 30))]
        };
        Table::new(
            "",
            ["Memory", "MiB", "GiB"],
            rows.into_iter().filter(|(name, bytes)| name != STATES || *bytes > 0).map(row),
        )
        .to_text()
    }

    fn devices(&self) -> String {
        let Some(spread) = &self.spread else { return String::new() };
        let devices = spread.devices.map_or(
            "No number of these devices has room for the scratch and the reserve.".into(),
            |devices| format!("The load takes {} with this much memory.", count(devices, "device")),
        );
        let host = spread.host_prefix_tokens.map(|tokens| {
            format!(" This machine's memory could hold {} more of prefix cache.", count(tokens, "token"))
        });
        format!(
            "{devices}{}\nThis engine runs on one device, with one pool: no splitting, and no tier in the host's memory.\n",
            host.unwrap_or_default()
        )
    }

    fn speed_table(&self) -> String {
        let row = |name: &str, figure: fn(&Estimate) -> String| {
            [name.into(), figure(&self.analytic), self.empirical.as_ref().map_or("no data".into(), figure)]
        };
        let mut rows = vec![
            row("prefill, tokens/s", |estimate| rate(estimate.prefill_tokens_per_s)),
            row("decode, tokens/s", |estimate| rate(estimate.decode_tokens_per_s)),
            row("first token of the first prompt", |estimate| time(estimate.seconds_to_first_token)),
            row("first token of the last prompt", |estimate| time(estimate.seconds_to_first_token_of_last)),
        ];
        if !self.has_decode() {
            rows.truncate(1);
        }
        let caveat = if self.device.measured { "" } else { " (an unverified estimate from its data sheet)" };
        format!(
            "On {}{caveat}\n{}",
            self.device.description,
            Table::new("", ["Speed", "Analytic limit", "Calibrated"], rows).to_text()
        )
    }
}

/// The operations that multiply, then the rest as one row.
fn operations(phase: &'static str, rows: &[OpRow]) -> String {
    let row = |name: &str, rows: &[&OpRow]| {
        let sum = |of: fn(&OpRow) -> f64| rows.iter().map(|row| of(row)).sum::<f64>();
        let by_compute = 100.0 * (sum(|row| row.compute_bound_seconds) / sum(OpRow::analytic_seconds));
        let empirical = rows.iter().map(|row| row.empirical_seconds).sum::<Option<f64>>().map(time);
        let mark = if rows.iter().all(|row| row.calibrated) { "" } else { " (analytic)" };
        let [macs, bytes] =
            [sum(|row| row.macs), sum(|row| row.bytes)].map(|amount| format!("{:.2}", amount / 1e9));
        let shares = format!("{by_compute:.0}% / {:.0}%", 100.0 - by_compute);
        [
            name.into(),
            macs,
            bytes,
            shares,
            time(sum(OpRow::analytic_seconds)),
            empirical.map_or(String::new(), |time| time + mark),
        ]
    };
    let (products, rest): (Vec<&OpRow>, Vec<&OpRow>) = rows.iter().partition(|row| row.macs > 0.0);
    let lines = products
        .iter()
        .map(|one| row(one.op, &[one]))
        .chain([row("the rest", &rest), row("all", &Vec::from_iter(rows))]);
    Table::new("", [phase, "GMAC", "GB", "Compute / memory", "Analytic", "Calibrated"], lines).to_text()
}

impl Commands {
    fn to_text(&self) -> String {
        let llama_server =
            self.convert.iter().chain([&self.llama_server]).cloned().collect::<Vec<_>>().join("\n  ");
        let sections = [
            ("To serve it", self.serve.clone()),
            ("The same on llama.cpp", Some(llama_server)),
            (
                "To ask about long documents, filling the prefix cache and then overflowing it",
                self.harness.clone(),
            ),
        ];
        sections
            .into_iter()
            .filter_map(|(title, command)| Some(format!("{title}:\n  {}\n", command?)))
            .collect()
    }
}
