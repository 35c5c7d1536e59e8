//! The one function that decides a verdict, for every kind of target.

use std::cmp::Reverse;

use super::cases::{Case, Scene};
use super::cause::{Cause, Verdict};
use super::curve::{Course, Trend};
use super::suspects::{self, Source, Suspect, Tolerance};
use super::window::{self, Part};
use super::{controls, merge};
use crate::evidence::{Evidence, Experiment, Gap, Quantity, Record, Stacks, Trial, Unit};
use crate::thresholds::{
    BRIEF_PROCESS, CAP_SLACK, IDLE_ALLOCATIONS, NOTABLE_RETENTION, PAGE_TOLERANCE, WIDEST_TOLERANCE,
};

/// What the user has said.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Settings {
    pub tolerance: Option<u64>,
    pub cache_limit: Option<u64>,
}

/// The steady leak that would just have shown in the load that was asked for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Sensitivity {
    pub unit: Unit,
    pub span: f64,
    pub tolerance: Tolerance,
    /// Bytes for each unit, in blocks on the heap and anywhere else.
    pub blocks: f64,
    pub pages: f64,
}

#[derive(Debug, Clone)]
pub(crate) struct Judgement {
    pub verdict: Verdict,
    /// Those that decide the verdict come first, largest first.
    pub findings: Vec<Case>,
    /// Growth that has not stopped, but is within the tolerance. Largest first.
    pub faint: Vec<Case>,
    pub gaps: Vec<Gap>,
    pub sensitivity: Option<Sensitivity>,
}

pub(crate) fn judge(evidence: &Evidence, settings: Settings) -> Judgement {
    let (mut findings, mut faint, mut gaps) = (Vec::<Case>::new(), Vec::new(), evidence.gaps.clone());
    let mut sensitivity = None;
    for trial in evidence
        .trials
        .iter()
        .filter(|trial| !matches!(trial.experiment, Experiment::Repeats | Experiment::LargestFirst))
    {
        let mut hearing = Hearing {
            trial,
            stacks: &evidence.stacks,
            settings,
            cases: Vec::new(),
            gaps: Vec::new(),
            sensitivity: None,
        };
        hearing.hear();
        let Hearing { mut cases, .. } = hearing;
        sensitivity = sensitivity.or(hearing.sensitivity.filter(|_| trial.workload.unwrap_or(0) == 0));
        // A survey only says where to look. What it leaves open, the traced trial of its workload settles.
        if trial.experiment == Experiment::Survey && is_traced_at_length(evidence, trial) {
            cases.retain(|case| case.trend == Trend::Level || case.cause == Some(Cause::KvLeak));
        }
        gaps.extend(hearing.gaps);
        cases.iter_mut().filter(|case| case.cause.is_none()).for_each(|case| controls::name(case, evidence));
        let (within_tolerance, cases): (Vec<Case>, _) = cases.into_iter().partition(|case| case.is_faint);
        let mut cases = merge::within_trial(cases, &within_tolerance, &evidence.stacks);
        faint.extend(within_tolerance);
        apply_cap(&mut cases, settings.cache_limit);
        merge::across_trials(&mut findings, cases, &evidence.stacks);
    }
    let is_run = |workload: &usize| evidence.trials.iter().any(|trial| trial.workload == Some(*workload));
    gaps.extend((0..evidence.workloads.len()).filter(|workload| !is_run(workload)).map(Gap::Skipped));
    gaps.dedup();

    findings.sort_by_key(|case| Reverse((case.verdict(), case.bytes)));
    faint.sort_by_key(|case: &Case| Reverse(case.bytes));
    let is_earned = gaps.is_empty() && sensitivity.is_some();
    let least = if is_earned { Verdict::Clean } else { Verdict::Inconclusive };
    Judgement {
        verdict: findings.iter().map(Case::verdict).fold(least, Verdict::max),
        findings,
        faint,
        gaps,
        sensitivity,
    }
}

fn is_traced_at_length(evidence: &Evidence, survey: &Trial) -> bool {
    evidence.trial(survey.workload, Experiment::NewInputs).is_some_and(|traced| {
        traced.work.rounds >= survey.work.rounds.min(crate::thresholds::LEAST_ROUNDS)
            && traced.records.iter().any(|record| !window::parts(record).is_empty())
    })
}

/// Growth that follows new inputs, or may, and is still under a declared cap can yet level off.
fn apply_cap(cases: &mut [Case], cap: Option<u64>) {
    let Some(cap) = cap else { return };
    let is_filling = |case: &Case| {
        case.cause == Some(Cause::GrowingCache)
            || case.cause == Some(Cause::Leak) && case.rises_on_repeats.is_none()
    };
    let filled: u64 = cases.iter().filter(|case| is_filling(case)).map(|case| case.bytes).sum();
    for case in cases {
        if is_filling(case) && filled < cap {
            case.under_cap = Some(cap);
            case.cause = case.cause.filter(|cause| *cause == Cause::GrowingCache);
        } else if (is_filling(case) || case.cause == Some(Cause::BoundedCache))
            && case.bytes as f64 > CAP_SLACK * cap as f64
        {
            case.over_cap = Some(cap);
        }
    }
}

/// The judging of one trial, process by process.
struct Hearing<'a> {
    trial: &'a Trial,
    stacks: &'a Stacks,
    settings: Settings,
    cases: Vec<Case>,
    gaps: Vec<Gap>,
    sensitivity: Option<Sensitivity>,
}

impl Hearing<'_> {
    fn hear(&mut self) {
        let records = &self.trial.records;
        let most_allocations = records.iter().map(|record| record.allocations).max().unwrap_or(0);
        let longest = records.iter().map(|record| record.seconds).fold(0.0, f64::max);
        for record in records {
            self.gaps.extend((record.dropped > 0).then_some(Gap::Dropped(record.dropped)));
            let marks = window::marks(record).0.len();
            let is_busiest = record.allocations == most_allocations && record.allocations > IDLE_ALLOCATIONS;
            let is_brief = record.seconds < BRIEF_PROCESS * longest;
            // What a helper kept was given back when it ended.
            if is_brief && record.has_ended_early && !is_busiest && !record.is_paused {
                continue;
            }
            let mut is_judged = false;
            for part in window::parts(record) {
                let sensitivity = self.hear_part(record, &part);
                if part.is_decisive && (part.by_work.is_some() || !is_busiest) {
                    self.sensitivity =
                        Some(self.sensitivity.map_or(sensitivity, |other| coarser(other, sensitivity)));
                    is_judged = true;
                }
            }
            if !is_judged && (!is_brief || is_busiest && !record.has_ended_early) {
                self.gaps.push(if marks > 0 {
                    Gap::FewMarks(marks)
                } else {
                    Gap::NoSteadyPart(record.process.clone())
                });
            }
        }
    }

    fn hear_part(&mut self, record: &Record, part: &Part) -> Sensitivity {
        let tolerance = Tolerance::of(record, self.settings.tolerance);
        let scene = |window| Scene {
            record,
            window,
            unit: part.unit,
            workload: self.trial.workload,
            experiment: self.trial.experiment,
            tolerance,
            stacks: self.stacks,
        };
        let (of_sites, of_gauges) = (scene(part.for_sites()), scene(part.for_gauges()));
        let (sites, mut gauges) =
            (suspects::sites(record, part.for_sites(), self.stacks), suspects::gauges(record, part));
        let hidden = |of_pages: bool| {
            let counts = |suspect: &&Suspect| {
                !suspect.source.is_count() && suspect.source != Source::Gauge(Quantity::MappedFile)
            };
            let all = sites.iter().chain(&gauges).filter(counts);
            all.filter(|suspect| {
                of_pages
                    || !record.sees_heap
                    || !suspect.source.is_of_pages() && !suspect.course.sees_survivors
            })
            .map(|suspect| suspect.course.hidden)
            .fold(0.0, f64::max)
        };
        let (blocks, pages) =
            (hidden(false).max(tolerance.blocks as f64), hidden(true).max(tolerance.pages as f64));
        let widest = self.settings.tolerance.map_or(WIDEST_TOLERANCE * record.peak_bytes() as f64, |_| 0.0);
        if part.is_decisive && blocks > widest.max(tolerance.blocks as f64) && record.peak_bytes() > 0 {
            self.gaps.push(Gap::Noise(blocks as u64));
        }

        let pool =
            gauges.extract_if(.., |suspect| suspect.source == Source::Gauge(Quantity::KvBlocks)).next();
        let mut cases = Vec::from_iter(pool.and_then(|pool| lost_kv_blocks(&of_gauges, pool)));
        cases.extend(of_sites.cases(sites).into_iter().chain(of_gauges.cases(gauges)));
        if part.is_decisive {
            cases.extend(retention(&of_gauges).filter(|_| {
                self.cases.iter().all(|case| {
                    case.cause != Some(Cause::AllocatorRetention)
                        || !case.processes.iter().eq(&record.process)
                })
            }));
        } else {
            cases.retain(|case| case.trend == Trend::Rising && !case.is_faint);
            cases.iter_mut().for_each(|case| case.is_of_an_earlier_phase = true);
        }
        self.cases.extend(cases);
        let span = part.for_sites().span(part.unit);
        // A launcher that is not traced says nothing of how well the blocks of its child are seen.
        let has_children =
            record.gauge(Quantity::Children).is_some_and(|children| children.values.contains(&1));
        let is_launcher = !record.sees_heap
            && has_children
            && self.trial.records.iter().any(|other| other.sees_heap && other.allocations > IDLE_ALLOCATIONS);
        let (blocks, pages) =
            (if is_launcher { 0.0 } else { blocks / span }, pages / part.for_gauges().span(part.unit));
        Sensitivity { unit: part.unit, span, tolerance, blocks, pages }
    }
}

/// Of several processes or phases, the one that says least sets the sensitivity.
fn coarser(one: Sensitivity, other: Sensitivity) -> Sensitivity {
    let worse = if other.blocks > one.blocks { other } else { one };
    Sensitivity { pages: one.pages.max(other.pages), ..worse }
}

/// With no request left, any block that is still taken is lost.
fn lost_kv_blocks(scene: &Scene, pool: Suspect) -> Option<Case> {
    let (gauge, bytes) = (pool.gauge?, pool.level as u64);
    let requests = scene.window.readings.last()?.count(Unit::Request);
    let first =
        gauge.values.iter().position(|value| *value > 0).map(|index| scene.record.readings[index].work.steps);
    (bytes > 0).then(|| Case {
        cause: Some(Cause::KvLeak),
        bytes,
        blocks: bytes / gauge.block_bytes.max(1),
        per: (Unit::Request, requests),
        span: (Unit::Request, requests),
        first_call: first,
        ..scene.case(std::slice::from_ref(&pool), Trend::Rising)
    })
}

fn retention(scene: &Scene) -> Option<Case> {
    let retention = scene.record.retention;
    let share = if retention.purged_bytes.is_some() { 0.0 } else { NOTABLE_RETENTION };
    let suspect = Suspect {
        source: Source::Gauge(Quantity::Heap),
        stack: None,
        site: None,
        gauge: None,
        course: Course::default(),
        kept: vec![retention.bytes as f64; scene.window.len()],
        blocks: 0.0,
        level: retention.bytes as f64,
        evicts: false,
        follows_largest_call: false,
    };
    (retention.bytes > PAGE_TOLERANCE.max((share * scene.record.peak_bytes() as f64) as u64)).then(|| Case {
        cause: Some(Cause::AllocatorRetention),
        purged_bytes: retention.purged_bytes,
        kept: Vec::new(),
        ..scene.case(&[suspect], Trend::Level)
    })
}
