//! Traced experiments on a subject in this process.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use plateau_tracer::Table;

use super::driver::{self, Driver, Loader};
use crate::evidence::{Boundary, Experiment, Quantity, Reading, Record, Stacks, Work};
use crate::halt::{Guard, Halt};
use crate::sensors::calls::Calls;
use crate::sensors::holders::{Heap, Moment, Places};
use crate::sensors::mappings::Mappings;
use crate::sensors::recorder::{Of, Recorder};
use crate::sensors::symbols::{self, Resolved, Resolver, Symbols};
use crate::sensors::{Probe, install};
use crate::targets::driven::{Lab, label};
use crate::targets::progress::Ticker;
use crate::workload::{Round, Workload};

const SEARCH_STACK: usize = 256 << 10;

struct Running {
    driver: Driver,
    table: &'static Table,
    recorder: Recorder,
    resolved: Resolved,
    label: String,
    start: Instant,
}

impl Drop for Running {
    fn drop(&mut self) {
        plateau_tracer::stop();
    }
}

pub(super) struct LocalLab<'a, 'l> {
    probe: &'a Probe,
    guard: &'a Guard,
    loader: &'a mut Loader<'l>,
    ticker: &'a mut Ticker,
    running: Option<Running>,
    symbols: Symbols,
    program: PathBuf,
}

impl<'a, 'l> LocalLab<'a, 'l> {
    pub fn new(
        probe: &'a Probe,
        guard: &'a Guard,
        loader: &'a mut Loader<'l>,
        ticker: &'a mut Ticker,
    ) -> Self {
        Self {
            probe,
            guard,
            loader,
            ticker,
            running: None,
            symbols: Symbols::default(),
            program: probe.process.program(),
        }
    }

    fn take_reading(&mut self, boundary: Boundary) {
        let Running { driver, table, recorder, start, .. } =
            self.running.as_mut().expect("an experiment has begun");
        let reading = Reading {
            boundary,
            work: driver.work,
            seconds: start.elapsed().as_secs_f64(),
            ..Reading::default()
        };
        recorder.begin(reading, Some(table), &Mappings::read(&self.probe.process));
        let (status, mapped) =
            (self.probe.status(), install::mapped_bytes().iter().sum::<u64>() + table.grown_bytes());
        recorder.count(&self.probe.process, &status);
        recorder.note_gpu(self.probe.gpu());
        recorder.set(Quantity::AddressSpace, Of::Process, (status.address_space_bytes - mapped) as i64);
    }
}

impl Lab for LocalLab<'_, '_> {
    fn begin(&mut self, workload: &Workload, experiment: Experiment) -> Result<(), Halt> {
        self.running = None;
        let table =
            Table::new().map_err(|cause| Halt::Failed(format!("cannot map the tracer's tables: {cause}")))?;
        // A thread may be inside a hook at any time, so it stays mapped.
        let table = &*Box::leak(table.into());
        let mut driver = Driver::new(workload);
        driver.trace = Some((table, Calls::default()));
        let (label, start) = (format!("{workload}: {}", label(experiment)), Instant::now());
        let running = self.running.insert(Running {
            driver,
            table,
            recorder: Recorder::default(),
            resolved: Resolved::default(),
            label,
            start,
        });
        driver::end_stacks_at_the_subject();
        plateau_tracer::ignore_this_thread(true);
        plateau_tracer::start(table);
        running.driver.load(self.loader, &mut |_| {})?;
        running.start = Instant::now();
        self.take_reading(Boundary::Start);
        Ok(())
    }

    fn round(&mut self, round: Round) -> Result<(), Halt> {
        let Running { driver, label, .. } = self.running.as_mut().expect("an experiment has begun");
        driver.round(round, self.loader, |_, work, _| {
            self.ticker.show(format_args!("{label}, round {}, step {}", work.rounds + 1, work.steps));
            self.guard.check(self.probe.status().rss_bytes)
        })
    }

    fn read(&mut self) {
        self.take_reading(Boundary::Round);
    }

    fn records(&mut self) -> (Work, Vec<Record>, Stacks) {
        let Running { driver, table, recorder, resolved, .. } =
            self.running.as_mut().expect("an experiment has begun");
        // Stack frames below this one will hold the search's own copies of addresses.
        let (subject, frame) = ((&raw const driver.subject).addr(), (&raw const recorder).addr());
        let mut ignored = vec![install::notes(), frame.saturating_sub(SEARCH_STACK)..frame];
        ignored.sort_by_key(|range| range.start);
        let places = Places {
            thread: plateau_tracer::thread::current(),
            subject: subject..subject + size_of_val(&driver.subject),
            ignored,
            is_partly_traced: false,
        };
        recorder.find_holders(
            &Heap {
                pid: self.probe.process.pid,
                table: Arc::new(*table),
                python: None,
                is_collector_on: false,
                older_blocks: 0,
                age: Duration::ZERO,
                places,
            },
            0,
            Moment::AtRest,
        );
        let resolver = Resolver { symbols: &mut self.symbols, resolved, table, program: &self.program };
        let (_, calls) = driver.trace.as_ref().expect("the driver traces");
        let record = Record {
            sees_heap: true,
            is_paused: true,
            dropped: table.dropped(),
            ..recorder.record(Some(resolver), calls)
        };
        symbols::close_files();
        (driver.work, vec![record], self.symbols.stacks.snapshot())
    }
}
