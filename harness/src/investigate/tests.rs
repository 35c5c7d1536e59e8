//! Whole investigations, with a simulated server behind them.

use fastrand::Rng;

use super::{Scope, Step, next};
use crate::evidence::{Evidence, Experiment, InconclusiveReason, Runtime, Trial, Work};
use crate::judge::simulator::{Mode, Program};
use crate::judge::{Cause, Judgement, Settings, Verdict, judge};
use crate::thresholds::SERVER_HORIZON;

/// The bytes that a server keeps for good, by workload, by experiment and by request.
type Keeps = fn(usize, Experiment, u64) -> f64;

fn scope(budget_seconds: f64) -> Scope {
    Scope {
        horizon: SERVER_HORIZON,
        experiment: Experiment::NewInputs,
        new_rounds: vec![u64::MAX; 2],
        rounds: 2,
        budget_seconds,
        cache_limit: None,
        room_bytes: u64::MAX,
    }
}

/// Two workloads with one request to a round. Gives the trials that were run, and how long each was.
fn investigate(
    keeps: Keeps,
    seconds_per_request: f64,
    budget_seconds: f64,
) -> (Judgement<'static>, Vec<(usize, Experiment, u64)>) {
    let scope = scope(budget_seconds);
    let mut evidence = Evidence::planning(["steady", "tiny"].into_iter());
    loop {
        let judgement = judge(&evidence, Settings::default());
        let left = budget_seconds - evidence.trials.iter().map(|trial| trial.seconds).sum::<f64>();
        let (workload, experiment, rounds) = match next(&scope, &evidence, &judgement, left, true) {
            Some(Step::Begin { workload, experiment, rounds }) => (workload, experiment, rounds),
            Some(Step::Continue(more)) => evidence
                .trials
                .pop()
                .map(|last| (last.workload.unwrap(), last.experiment, last.work.rounds + more))
                .unwrap(),
            None => {
                return (
                    judge(Box::leak(evidence.clone().into()), Settings::default()),
                    evidence
                        .trials
                        .iter()
                        .map(|trial| (trial.workload.unwrap(), trial.experiment, trial.work.rounds))
                        .collect(),
                );
            }
        };
        let mut program = Program::new(rounds as usize);
        for (request, bytes) in (0..rounds)
            .map(|request| (request, keeps(workload, experiment, request)))
            .filter(|kept| kept.1 > 0.0)
        {
            program.keep(1, request as f64 + 0.5, None, bytes);
        }
        let (mode, mut rng) = (Mode::Marks(Runtime::Interpreted), Rng::with_seed(1));
        let mut record = program.record(
            mode,
            &program.reading_times(mode, &mut rng),
            f64::MAX,
            &mut evidence.stacks,
            &mut rng,
        );
        record.readings.iter_mut().for_each(|reading| reading.work.requests = reading.work.rounds);
        let (work, seconds) =
            (Work { rounds, requests: rounds, ..Work::default() }, rounds as f64 * seconds_per_request);
        evidence.trials.push(Trial {
            workload: Some(workload),
            experiment,
            work,
            seconds,
            records: vec![record],
        });
    }
}

fn outcome(keeps: Keeps) -> (Verdict, Option<Cause>) {
    let (judgement, _) = investigate(keeps, 0.001, 600.0);
    assert!(judgement.findings.len() <= 1, "{:#?}", judgement.findings);
    (judgement.verdict, judgement.findings.first().and_then(|case| case.cause))
}

#[test]
fn a_flat_server_gets_every_workload_briefly_and_no_control() {
    let (judgement, trials) = investigate(|_, _, _| 0.0, 0.001, 600.0);
    assert_eq!(judgement.verdict, Verdict::Clean);
    assert!(
        matches!(trials[..], [(0, Experiment::NewInputs, 256..400), (1, Experiment::NewInputs, 256..400)]),
        "{trials:?}"
    );
}

#[test]
fn the_controls_tell_the_causes_apart() {
    fn only(condition: bool) -> f64 {
        if condition { 1000.0 } else { 0.0 }
    }
    assert_eq!(outcome(|_, _, _| 1000.0), (Verdict::Leak, Some(Cause::Leak)));
    assert_eq!(outcome(|workload, _, _| only(workload == 1)), (Verdict::Leak, Some(Cause::Leak)));
    assert_eq!(
        outcome(|_, experiment, _| only(experiment != Experiment::Repeats)),
        (Verdict::Leak, Some(Cause::GrowingCache))
    );
    assert_eq!(outcome(|_, _, request| only(request < 1024)), (Verdict::Clean, Some(Cause::BoundedCache)));
    assert_eq!(
        outcome(|_, experiment, request| only(experiment == Experiment::NewInputs && request < 100)),
        (Verdict::Clean, Some(Cause::HighWater))
    );
}

#[test]
fn a_faint_rise_on_a_slow_server_is_followed_until_it_is_certain() {
    let (judgement, trials) = investigate(|_, _, _| 200.0, 1.0, 600.0);
    assert_eq!(judgement.verdict, Verdict::Leak, "{trials:?}");
}

#[test]
fn a_trial_whose_swings_could_hide_a_leak_goes_on_as_far_as_the_horizon_and_its_share_of_time() {
    let experiment = Experiment::NewInputs;
    let goes_on = |noisy_workload: usize, requests: u64, seconds: f64| {
        let mut evidence = Evidence::planning(["steady", "tiny"].into_iter());
        let work = Work { rounds: requests, requests, ..Work::default() };
        evidence.trials.push(Trial { workload: Some(0), experiment, work, seconds, records: Vec::new() });
        let noise = InconclusiveReason::Noise { bytes: 1 << 30, workload: Some(noisy_workload), experiment };
        let judgement = Judgement { reasons: vec![noise], ..judge(&evidence, Settings::default()) };
        matches!(next(&scope(600.0), &evidence, &judgement, 600.0 - seconds, true), Some(Step::Continue(_)))
    };
    assert_eq!(
        [goes_on(0, 300, 1.0), goes_on(1, 300, 1.0), goes_on(0, 2500, 1.0), goes_on(0, 300, 250.0)],
        [true, false, false, false]
    );
}

#[test]
fn it_keeps_to_the_budget_and_is_not_clean_without_every_workload() {
    let (judgement, trials) = investigate(|_, _, _| 0.0, 1.0, 2.0);
    assert_eq!((judgement.verdict, trials), (Verdict::Inconclusive, vec![(0, Experiment::NewInputs, 3)]));
    let (_, trials) = investigate(|_, _, request| 1e6 / (request + 1) as f64, 0.1, 600.0);
    assert!(trials.iter().map(|trial| trial.2).sum::<u64>() <= 6100, "{trials:?}");
}
