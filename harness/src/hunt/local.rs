//! Traced experiments on a subject in this process.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::Guard;
use super::inquiry::{Experiment, Lab};
use super::progress::Ticker;
use crate::diagnose::{Birth, Gauge, Key, Live, Noise, Origin, Reading, Work, unit_of_births};
use crate::probe::symbols::{Symbols, locate};
use crate::probe::{Probe, hooks};
use crate::trace::sys::Mapped;
use crate::trace::table::{Kind, Site, Table};
use crate::trace::{self, Block};
use crate::workload::Round;
use crate::workload::drive::{self, Driver, Halt, Loader};
use crate::{Phase, Unit, Workload};

/// Births after this many steps are not used to tell what growth follows.
const MAX_LOGGED_STEPS: usize = 1 << 20;

struct Running {
    driver: Driver,
    label: String,
    start: Instant,
    /// The totals after each step.
    log: Vec<Work>,
    /// Last, since the driver refers to it.
    table: Mapped<Table>,
}

impl Drop for Running {
    fn drop(&mut self) {
        trace::stop(|_| {});
    }
}

pub(super) struct LocalLab<'a, 'l> {
    probe: &'a Probe,
    guard: &'a Guard,
    loader: &'a mut Loader<'l>,
    ticker: &'a mut Ticker,
    running: Option<Running>,
    symbols: Option<Symbols>,
}

impl<'a, 'l> LocalLab<'a, 'l> {
    pub fn new(
        probe: &'a Probe,
        guard: &'a Guard,
        loader: &'a mut Loader<'l>,
        ticker: &'a mut Ticker,
    ) -> Self {
        Self { probe, guard, loader, ticker, running: None, symbols: None }
    }
}

fn key(site: &Site) -> Key {
    Key::Site(site.kind(), site.hash.load(Relaxed))
}

impl Lab for LocalLab<'_, '_> {
    fn noise(&self) -> Noise {
        Noise::default()
    }

    fn begin(&mut self, workload: &Workload, experiment: Experiment) -> Result<(), Halt> {
        self.running = None;
        let no_memory = || Halt::Full("there is no memory left to trace allocations in".into());
        let table = Mapped::<Table>::zeroed(1).ok_or_else(no_memory)?;
        // SAFETY: `Running` stops the tracer and drops the driver before it unmaps the table.
        let shared: &'static Table = unsafe { &*table.as_ptr() };
        let mut driver = Driver::new(workload);
        driver.table = Some(shared);
        let label = format!("{workload}: {experiment}");
        let running =
            self.running.insert(Running { driver, label, start: Instant::now(), log: Vec::new(), table });
        // Loading is not traced: what it makes and never changes cannot be growth.
        running.driver.load(self.loader, &mut |_| {})?;
        drive::end_stacks_at_the_subject();
        trace::stop_in_children();
        running.start = Instant::now();
        trace::start(shared).then_some(()).ok_or_else(no_memory)
    }

    fn round(&mut self, round: Round) -> Result<Reading, Halt> {
        let Running { driver, label, start, log, table } =
            self.running.as_mut().expect("an experiment has begun");
        driver.round(round, self.loader, |_, work, _| {
            log.extend((log.len() < MAX_LOGGED_STEPS).then_some(*work));
            self.ticker.show(format_args!("{label}, round {}, step {}", work.rounds + 1, work.steps));
            self.guard.check(self.probe.status().rss_bytes)
        })?;

        let (status, process) = (self.probe.status(), &self.probe.process);
        let own_space =
            hooks::allocator_space() + table.bytes() as u64 + table[0].overhead_bytes.load(Relaxed);
        let sites = table[0].sites().iter().map(|site| {
            (key(site), Live { bytes: site.bytes.load(Relaxed), count: site.blocks.load(Relaxed) })
        });
        let mut live: Vec<_> = sites.filter(|(_, live)| live.count != 0).collect();
        let traced: i64 = live
            .iter()
            .filter(|(key, _)| matches!(key, Key::Site(Kind::Mapping, _)))
            .map(|(_, live)| live.bytes)
            .sum();
        let other = status.address_space_bytes as i64 - own_space as i64 - traced;
        live.push((Key::Gauge(Gauge::OtherMappings), Live { bytes: other, count: 0 }));
        live.extend(
            process.counts(&status).map(|(gauge, count)| (Key::Gauge(gauge), Live { bytes: 0, count })),
        );
        Ok(Reading { work: driver.work, seconds: start.elapsed().as_secs_f64(), live })
    }

    fn origins(&mut self, keys: &[Key]) -> Vec<Origin> {
        let Running { log, table, .. } = self.running.as_ref().expect("an experiment has begun");
        let (table, process) = (&table[0], &self.probe.process);
        let mut births: BTreeMap<Key, BTreeMap<u32, Birth>> =
            keys.iter().map(|key| (*key, BTreeMap::new())).collect();
        trace::stop(|&Block { size, site, call, .. }| {
            if let Some((births, &work)) =
                births.get_mut(&key(&table.sites()[site as usize])).zip(log.get(call as usize))
            {
                let birth = births.entry(call).or_insert(Birth { call, work, bytes: 0, blocks: 0 });
                (birth.bytes, birth.blocks) = (birth.bytes + size as u64, birth.blocks + 1);
            }
        });
        let mappings = process.mappings(false).unwrap_or_default();
        let origin = |wanted: &Key| {
            let Some(site) = table.sites().iter().find(|site| key(site) == *wanted) else {
                return Origin { object: process.describe(*wanted), ..Origin::default() };
            };
            let symbols = self.symbols.get_or_insert_with(Symbols::new);
            let located = table.frames(site).filter_map(|address| locate(&mappings, address));
            let births: Vec<Birth> = births[wanted].values().copied().collect();
            let phase = phase(Phase::ALL[site.phase.load(Relaxed) as usize], &births, log);
            let by_phase = match phase {
                Phase::Load => Unit::Reload,
                Phase::Cancel => Unit::Cancel,
                Phase::Submit | Phase::Prefill => Unit::Request,
                Phase::Step | Phase::Decode => Unit::Step,
            };
            Origin {
                stack: located.flat_map(|(module, offset)| symbols.frames(module, offset)).collect(),
                object: None,
                first_call: Some(u64::from(site.first_call.load(Relaxed)) + 1),
                phase: Some(phase),
                unit: unit_of_births(&births).or(Some(by_phase)),
            }
        };
        keys.iter().map(origin).collect()
    }
}

/// A step is a prefill if every surviving block came from a step with prompt tokens, and a decode if none did.
fn phase(recorded: Phase, births: &[Birth], log: &[Work]) -> Phase {
    let before = |birth: &Birth| log[..birth.call as usize].last().map_or(0, |work| work.prefill_tokens);
    match births.iter().filter(|birth| birth.work.prefill_tokens > before(birth)).count() {
        // A vector that grows in place was born once, which says nothing of when it grows.
        _ if recorded != Phase::Step || births.len() < 2 => recorded,
        0 => Phase::Decode,
        prefills if prefills == births.len() => Phase::Prefill,
        _ => Phase::Step,
    }
}
