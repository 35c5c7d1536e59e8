//! Runs the entries of some rows in turn, as often as each needs, and prints the table.

use std::collections::btree_map::Entry::Vacant;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::entry::{self, Entry, Figure, Load};
use super::limits::Limits;
use super::{Arguments, OURS, Result};

/// A setting further than this from the best of its peer is not run again.
const CONTENDER: f64 = 0.95;
/// Where our margin over the best peer is less than this, there are five runs instead of three.
const WIDE_MARGIN: f64 = 1.2;

/// A line of the table. A peer's prefill may come from one sequence at a time, if that suits it better.
pub struct Row {
    title: String,
    figure: Figure,
    loads: Vec<Load>,
}

impl Row {
    pub fn new(title: impl Into<String>, figure: Figure, loads: &[Load]) -> Self {
        Self { title: title.into(), figure, loads: loads.into() }
    }

    fn has(&self, entry: &Entry) -> bool {
        if entry.peer == OURS { entry.load == self.loads[0] } else { self.loads.contains(&entry.load) }
    }

    fn best<'a>(&self, entries: &'a [Entry], wanted: impl Fn(&str) -> bool) -> Option<&'a Entry> {
        entries
            .iter()
            .filter(|entry| self.has(entry) && wanted(entry.peer))
            .max_by(|a, b| a.merit(self.figure).total_cmp(&b.merit(self.figure)))
    }

    /// Ours over the best peer's, where more is better.
    fn margin(&self, entries: &[Entry]) -> Option<f64> {
        Some(
            self.best(entries, |peer| peer == OURS)?.merit(self.figure)
                / self.best(entries, |peer| peer != OURS)?.merit(self.figure),
        )
    }

    /// Only we and the better peer decide a ratio. Memory needs no repeats.
    fn runs_wanted(&self, entry: &Entry, entries: &[Entry]) -> usize {
        let rivals = |peer: &str| (peer == OURS) == (entry.peer == OURS);
        match self.best(entries, rivals).filter(|_| self.figure != Figure::PeakRss) {
            Some(best)
                if self.has(entry)
                    && entry.peer != "candle"
                    && entry.merit(self.figure) >= CONTENDER * best.merit(self.figure) =>
            {
                let is_close = self.margin(entries).is_some_and(|margin| margin < WIDE_MARGIN);
                if is_close { 5 } else { 3 }
            }
            _ => 1,
        }
    }
}

pub fn table(arguments: &Arguments, model: &Path, rows: &[Row]) -> Result<()> {
    let loads = BTreeSet::from_iter(rows.iter().flat_map(|row| row.loads.iter().copied()));
    let mut entries: Vec<Entry> =
        loads.into_iter().flat_map(|load| entry::entries(arguments, model, load)).collect();
    let (mut limits, has_rates) = (Limits::new(arguments), rows.iter().any(|row| !row.figure.is_cost()));
    let mut run = |entry: &mut Entry| {
        entry.run()?;
        if has_rates && entry.peer == OURS && entry.load == rows[0].loads[0] {
            limits.measure()
        } else {
            Ok(())
        }
    };
    // A peer may not know the family, or may refuse a setting for it.
    for entry in &mut entries {
        match run(entry) {
            Err(error) if entry.peer != OURS => eprintln!("left out: {error}"),
            result => result?,
        }
    }
    entries.retain(|entry| !entry.runs.is_empty());
    for _ in 1..arguments.most_runs {
        for index in 0..entries.len() {
            if rows.iter().any(|row| entries[index].runs.len() < row.runs_wanted(&entries[index], &entries)) {
                run(&mut entries[index])?;
            }
        }
    }

    let peers: Vec<&str> = entries.iter().map(|entry| entry.peer).fold(Vec::new(), |mut peers, peer| {
        peers.extend((!peers.contains(&peer)).then_some(peer));
        peers
    });
    let mut highest_rates = BTreeMap::new();
    for row in rows.iter().filter(|row| !row.figure.is_cost()) {
        if let Vacant(place) = highest_rates.entry(row.loads[0]) {
            place.insert(limits.highest_rates(model, row.loads[0])?);
        }
    }
    println!(
        "\n{}\n\n| tokens/s: median (range, runs) | {} | ratio to the better peer | share of the limit |\n|---|{}--:|--:|",
        model.file_name().unwrap_or_default().display(),
        peers.join(" | "),
        "--:|".repeat(peers.len())
    );
    for row in rows {
        let cell = |peer: &&str| {
            let Some(entry) = row.best(&entries, |other| other == *peer) else { return String::new() };
            let ([low, median, high], digits) =
                (entry.spread(row.figure), usize::from(entry.spread(row.figure)[1] < 50.0));
            format!("{median:.digits$} ({low:.digits$}–{high:.digits$}, {})", entry.runs.len())
        };
        let ratio = row
            .margin(&entries)
            .map(|margin| if row.figure == Figure::PeakRss { margin.recip() } else { margin });
        let highest = highest_rates.get(&row.loads[0]).and_then(|rates| rates.get(row.figure as usize));
        let share =
            highest.zip(row.best(&entries, |peer| peer == OURS)).map_or(String::new(), |(highest, ours)| {
                format!("{:.0}%", 100.0 * ours.merit(row.figure) / highest)
            });
        println!(
            "| {} | {} | {} | {share} |",
            row.title,
            peers.iter().map(cell).collect::<Vec<_>>().join(" | "),
            ratio.map_or(String::new(), |ratio| format!("{ratio:.2}×"))
        );
    }
    if has_rates {
        println!("\nLimits: {}", limits.median());
    }
    Ok(())
}
