//! A hunt in this process: measure every workload untraced, then investigate those that grew.

mod assertion;
mod driver;
mod lab;
mod samples;
mod survey;
mod totals;

use std::time::Instant;

use driver::Loader;
use lab::LocalLab;
use survey::Survey;

use super::driven::Investigation;
use super::hunt::Hunt;
use super::progress::Ticker;
use crate::evidence::{Evidence, InconclusiveReason};
use crate::report::{Provenance, Report};
use crate::sensors::Probe;
use crate::sensors::gpu::Use;
use crate::sensors::mappings::Mappings;
use crate::subject::{Error, Setup, Subject};
use crate::thresholds::ENGINE_HORIZON;
use crate::workload::Workload;

impl Hunt {
    /// Hunts the subjects that `load` makes. Nothing else in the process should allocate meanwhile.
    /// Only a failure of the first load is an error: a later one is part of the report.
    pub fn run<S: Subject + 'static>(
        &self,
        mut load: impl FnMut(&mut Setup) -> Result<S, Error>,
    ) -> Result<Report, Error> {
        self.run_boxed(&mut |setup| Ok(Box::new(load(setup)?)))
    }

    fn run_boxed(&self, loader: &mut Loader) -> Result<Report, Error> {
        self.workload.check()?;
        let (probe, workloads) = (Probe::new()?, self.workloads());
        let (guard, mut ticker) = (self.guard(probe.status().rss_bytes), Ticker::new(self.progress));
        let mut report = Report::new(Provenance::here());
        let mut evidence = Evidence::planning(workloads.iter().map(|workload| workload.pattern.name()));

        let mut survey = Survey {
            probe: &probe,
            guard: &guard,
            loader,
            ticker: &mut ticker,
            report: &mut report,
            evidence: &mut evidence,
        };
        let mut outcome = survey.run(&self.workload, self.rounds.max(1), self.duration);
        if let (Err(halt), []) = (&outcome, &survey.report.runs[..]) {
            return Err(halt.to_string().into());
        }
        let deadline = Instant::now() + self.budget;
        for workload in workloads[1..].iter().take_while(|_| Instant::now() < deadline) {
            outcome = outcome.and_then(|()| survey.run(workload, 2, None));
        }

        let workloads = Vec::from_iter(workloads.iter().map(Workload::ever_new));
        let mut investigation = Investigation {
            hunt: self,
            workloads: &workloads,
            horizon: ENGINE_HORIZON,
            evidence: &mut evidence,
        };
        let outcome = outcome.and_then(|()| {
            investigation.run(&mut LocalLab::new(&probe, &guard, loader, &mut ticker), Some(deadline))
        });
        evidence.reasons.extend(why_gpu_is_unread(&probe).map(InconclusiveReason::UnreadGpu));
        self.conclude(&mut report, evidence, outcome.err());
        Ok(report)
    }
}

fn why_gpu_is_unread(probe: &Probe) -> Option<String> {
    match probe.gpu() {
        Use::None => {
            let file = Mappings::read(&probe.process).open_gpu(&probe.process)?;
            Some(format!("it has {file} open, and a hunt reads only what is used through CUDA"))
        }
        used => used.gap(),
    }
}
