//! The judge on simulated programs, and on recordings of real ones.

use fastrand::Rng;

use super::simulator::{Mode, Program, between, stack};
use super::{Cause, Judgement, Settings, Verdict, judge};
use crate::evidence::{Evidence, Footprint, InconclusiveReason, Quantity, Record, Runtime};

const MODES: [Mode; 4] =
    [Mode::Marks(Runtime::Native), Mode::Marks(Runtime::Interpreted), Mode::NoMarks, Mode::Proc];

fn judged(program: &Program, mode: Mode, seed: u64) -> Judgement<'static> {
    judge(Box::leak(program.evidence(mode, &mut Rng::with_seed(seed)).into()), Settings::default())
}

fn flat_program(mode: Mode, rng: &mut Rng) -> Program {
    let fewest = if matches!(mode, Mode::Marks(_)) { 8.0 } else { 60.0 };
    let mut program = Program::new(between(rng, fewest, 600.0) as usize);
    program.tidies_up = rng.bool();
    for line in 1..=rng.u32(1..=5) {
        let bytes = between(rng, 1e3, 3e7);
        program.add_flat(rng, line, bytes);
    }
    program
}

/// Half of the programs are flat. A quarter leak exactly twice what the judge said it would see in them, and a
/// quarter at any rate up to a thousand times that. A third of the leaks share their stack with something flat.
#[test]
fn over_ten_thousand_simulated_programs_it_is_right_and_seldom_undecided() {
    const PAIRS: usize = 5000;
    let (mut false_alarms, mut wrongly_clean, mut undecided) = (Vec::new(), Vec::new(), 0);
    for seed in 0..PAIRS as u64 {
        let (mut rng, mode) = (Rng::with_seed(seed), MODES[seed as usize % MODES.len()]);
        let mut program = flat_program(mode, &mut rng);
        let flat = judged(&program, mode, seed);
        let describe = |program: &Program| {
            format!("{seed} {mode:?}, {} requests: {:?}", program.requests, program.parts)
        };
        false_alarms.extend((flat.verdict == Verdict::Leak).then(|| describe(&program)));

        let stated = flat.sensitivity.expect("the run is long enough");
        let times = if rng.bool() { 1.0 } else { between(&mut rng, 1.0, 1000.0) };
        let (rate, line) = (2.0 * stated.blocks.max(1.0) * times, [1, 9, 9][rng.usize(..3)]);
        let is_rebuilt = program.add_leak(&mut rng, line, rate);
        let leaking = judged(&program, mode, seed);
        // A buffer that is rebuilt at the very stack of something that swings comes under the second figure.
        let is_promised = line != 1
            || !is_rebuilt
            || leaking.sensitivity.is_some_and(|stated| rate >= 2.0 * stated.anything);
        wrongly_clean.extend((leaking.verdict == Verdict::Clean && is_promised).then(|| describe(&program)));
        undecided +=
            [flat, leaking].iter().filter(|judgement| judgement.verdict == Verdict::Inconclusive).count();
    }
    println!(
        "{} wrongly clean, {} false alarms, {undecided} undecided",
        wrongly_clean.len(),
        false_alarms.len()
    );
    assert_eq!(wrongly_clean, [""; 0]);
    assert!(false_alarms.len() <= PAIRS / 1000, "{false_alarms:#?}");
    assert!(undecided <= 2 * PAIRS / 20);
}

/// A hundred requests, which leak 10 kB each at every one of `lines`.
fn leaking_at(lines: &[u32], mode: Mode) -> Evidence {
    let mut program = Program::new(100);
    for (line, request) in lines.iter().flat_map(|line| (0..100).map(move |request| (*line, request))) {
        program.keep(line, f64::from(request) + 0.5, None, 10_000.0);
    }
    program.evidence(mode, &mut Rng::with_seed(1))
}

fn record(evidence: &mut Evidence) -> &mut Record {
    &mut evidence.trials[0].records[0]
}

fn causes(evidence: &Evidence, settings: Settings) -> (Verdict, Vec<Option<Cause>>) {
    let judgement = judge(evidence, settings);
    (judgement.verdict, judgement.findings.iter().map(|case| case.cause).collect())
}

#[test]
fn anything_that_was_not_seen_or_not_run_rules_out_clean() {
    let flat = leaking_at(&[], Mode::NoMarks);
    assert_eq!(judge(&flat, Settings::default()).verdict, Verdict::Clean);
    type Spoil = fn(&mut Evidence);
    let spoilers: [(Spoil, InconclusiveReason); 3] = [
        (|evidence| record(evidence).dropped = 1, InconclusiveReason::Dropped(1)),
        (|evidence| evidence.workloads.push("tiny".into()), InconclusiveReason::Skipped(0)),
        (|evidence| record(evidence).readings.truncate(5), InconclusiveReason::NoSteadyPart(None)),
    ];
    for (spoil, reason) in spoilers {
        let mut evidence = flat.clone();
        spoil(&mut evidence);
        let judgement = judge(&evidence, Settings::default());
        assert_eq!((judgement.verdict, judgement.reasons), (Verdict::Inconclusive, vec![reason]));
    }
}

#[test]
fn the_tolerance_and_a_declared_cap_change_the_verdict() {
    let evidence = leaking_at(&[1], Mode::Marks(Runtime::Interpreted));
    let with =
        |tolerance, cache_limit| causes(&evidence, Settings { tolerance, cache_limit, memory_bytes: None });
    assert_eq!(with(Some(900_000), None), (Verdict::Leak, vec![Some(Cause::Leak)]));
    assert_eq!(with(Some(1_100_000), None), (Verdict::Clean, vec![]));
    assert_eq!(with(None, Some(2_000_000)), (Verdict::Inconclusive, vec![None]));
    assert_eq!(
        judge(&evidence, Settings { tolerance: None, cache_limit: Some(500_000), memory_bytes: None })
            .findings[0]
            .over_cap,
        Some(500_000)
    );
}

#[test]
fn a_leak_too_thin_to_count_at_any_line_is_added_up() {
    let evidence = leaking_at(&Vec::from_iter(1..=20), Mode::NoMarks);
    assert_eq!(
        causes(&evidence, Settings { tolerance: Some(5_000_000), ..Settings::default() }),
        (Verdict::Leak, vec![Some(Cause::Leak)])
    );
}

#[test]
fn sites_under_one_line_are_one_finding_and_those_beside_it_are_not() {
    let mut evidence = leaking_at(&[1, 2, 3], Mode::NoMarks);
    assert_eq!(judge(&evidence, Settings::default()).findings.len(), 3);
    record(&mut evidence).sites[1].stack = stack(&mut evidence.stacks, &[2, 1]);
    let findings = judge(&evidence, Settings::default()).findings;
    assert_eq!(Vec::from_iter(findings.iter().map(|case| case.shares.len())), [2, 1]);
}

#[test]
fn growth_while_new_code_is_being_reached_is_start_up() {
    let mut program = Program::new(100);
    (0..600).for_each(|tenth| program.keep(1, f64::from(tenth) / 10.0, None, 10_000.0));
    // The run is read closely enough for its last two fifths to be judged.
    let mut evidence = closely_read(&program, Mode::NoMarks);
    assert_eq!(judge(&evidence, Settings::default()).verdict, Verdict::Inconclusive);
    record(&mut evidence)
        .readings
        .iter_mut()
        .for_each(|reading| reading.known_frames = 100 * reading.seconds.min(61.0) as u64);
    assert_eq!(causes(&evidence, Settings::default()), (Verdict::Clean, vec![Some(Cause::Kept)]));
}

/// A loop that keeps 100 kB a second for `seconds`, and then other code, with so many allocations and so much CPU a second.
fn loop_then(seconds: u32, [allocations, cpu]: [f64; 2], has_exited: bool) -> (Verdict, Vec<Option<Cause>>) {
    let (mut program, end) = (Program::new(100), f64::from(seconds));
    (0..10 * seconds).for_each(|tenth| program.keep(1, f64::from(tenth) / 10.0, None, 10_000.0));
    let mut evidence = closely_read(&program, Mode::NoMarks);
    record(&mut evidence).has_exited = has_exited;
    for reading in &mut record(&mut evidence).readings {
        let (early, late) = (reading.seconds.min(end), (reading.seconds - end).max(0.0));
        reading.allocations = (early * 5000.0 + late * allocations) as u64;
        reading.cpu_seconds = early / 2.0 + late * cpu;
        reading.known_frames = if late > 0.0 { 1002 } else { 1000 };
    }
    causes(&evidence, Settings::default())
}

#[test]
fn the_main_work_is_the_longest_phase_however_much_the_others_allocate() {
    for work in [[0.0, 0.001], [3000.0, 0.5], [1e6, 1.0]] {
        assert_eq!(loop_then(30, work, true), (Verdict::Clean, vec![Some(Cause::Kept)]), "{work:?}");
        assert_eq!(loop_then(50, work, true), (Verdict::Inconclusive, vec![None]), "{work:?}");
        assert_eq!(loop_then(70, work, true), (Verdict::Leak, vec![Some(Cause::Leak)]), "{work:?}");
    }
}

#[test]
fn neither_one_long_sleep_nor_a_service_that_waits_outlasts_a_leak() {
    assert_eq!(loop_then(20, [0.0, 0.0], true).0, Verdict::Leak);
    assert_eq!(loop_then(20, [20.0, 0.001], false).0, Verdict::Leak);
    assert_eq!(loop_then(20, [3000.0, 0.5], false).0, Verdict::Clean);
}

#[test]
fn a_balance_that_misses_the_tracers_count_rules_out_clean() {
    let mut evidence = closely_read(&Program::new(100), Mode::NoMarks);
    let footprint = Footprint { resident_bytes: 1 << 20, block_bytes: 4096, ..Footprint::default() };
    record(&mut evidence).readings.iter_mut().for_each(|reading| reading.footprint = footprint);
    assert_eq!(judge(&evidence, Settings::default()).reasons, [InconclusiveReason::Unbalanced(4096)]);
}

#[test]
fn a_load_whose_last_blocks_fall_after_a_reading_is_start_up() {
    let verdict = |later: &[f64], bytes: f64| {
        let mut program = Program::new(100);
        (0..350).for_each(|tenth| program.keep(1, f64::from(tenth) / 10.0, None, 10_000.0));
        later.iter().for_each(|time| program.keep(1, *time, None, bytes));
        let mut evidence = closely_read(&program, Mode::NoMarks);
        for reading in &mut record(&mut evidence).readings {
            reading.live_blocks = (reading.seconds.min(35.0) * 5000.0) as u64;
            reading.known_frames = if reading.seconds > 35.0 { 1001 } else { 1000 };
        }
        judge(&evidence, Settings::default()).verdict
    };
    assert_eq!(verdict(&[], 0.0), Verdict::Clean);
    assert_eq!(verdict(&[36.5], 10_000.0), Verdict::Clean);
    // The same line goes on keeping, at a rate too slow to add up to much of the load.
    assert_ne!(verdict(&Vec::from_iter((36..100).map(f64::from)), 1000.0), Verdict::Clean);
}

#[test]
fn a_leak_that_is_freed_at_the_end_is_still_a_leak() {
    let mut program = Program::new(100);
    (0..80).for_each(|request| program.keep(1, f64::from(request), Some(80.0), 1e6));
    for mode in [Mode::NoMarks, Mode::Proc] {
        assert_eq!(judged(&program, mode, 1).verdict, Verdict::Leak, "{mode:?}");
    }
}

/// An unmarked run that is read after each of its hundred requests.
fn closely_read(program: &Program, mode: Mode) -> Evidence {
    let (times, mut evidence) = (Vec::from_iter((1..=100).map(f64::from)), leaking_at(&[], mode));
    *record(&mut evidence) =
        program.record(mode, &times, f64::MAX, &mut evidence.stacks, &mut Rng::with_seed(1));
    evidence
}

#[test]
fn growth_that_begins_in_a_short_last_phase_is_not_clean() {
    for (bytes, verdict) in [(1e3, Verdict::Clean), (1e6, Verdict::Inconclusive)] {
        let mut program = Program::new(100);
        (92..100).for_each(|request| program.keep(1, f64::from(request) + 0.5, None, bytes));
        let mut evidence = closely_read(&program, Mode::NoMarks);
        for reading in &mut record(&mut evidence).readings {
            reading.known_frames = if reading.seconds < 92.0 { 4 } else { 5 };
        }
        assert_eq!(judge(&evidence, Settings::default()).verdict, verdict);
    }
}

#[test]
fn peaks_that_keep_rising_over_level_troughs_are_not_clean() {
    for (rise, verdict) in [(0, Verdict::Clean), (1 << 20, Verdict::Inconclusive)] {
        let mut evidence = closely_read(&Program::new(100), Mode::Proc);
        let mut peaks = record(&mut evidence).gauge(Quantity::Resident).unwrap().clone();
        peaks.quantity = Quantity::Peaks;
        peaks.values.iter_mut().step_by(10).zip(0..).for_each(|(value, peak)| *value += peak * rise);
        record(&mut evidence).gauges.push(peaks);
        assert_eq!(judge(&evidence, Settings::default()).verdict, verdict);
    }
}

#[test]
fn a_large_collected_heap_that_was_touched_in_advance_is_not_clean() {
    for (touched, verdict) in [(1 << 24, Verdict::Clean), (1 << 30, Verdict::Inconclusive)] {
        let mut evidence = closely_read(&Program::new(100), Mode::Proc);
        let record = record(&mut evidence);
        record.runtime = Runtime::Collected;
        let resident = record.gauges.iter_mut().find(|gauge| gauge.quantity == Quantity::Resident).unwrap();
        resident.values.fill(touched);
        assert_eq!(judge(&evidence, Settings::default()).verdict, verdict);
    }
}

#[test]
fn a_leak_after_a_large_warm_up_has_its_own_rate() {
    let mut program = Program::new(100);
    for request in 0..100 {
        program.keep(1, f64::from(request) + 0.5, None, if request < 10 { 1e6 } else { 1e4 });
    }
    let case = &judged(&program, Mode::Marks(Runtime::Native), 1).findings[0];
    assert_eq!((case.steady_bytes / case.timing.per.1).round(), 1e4);
}

#[test]
fn a_few_early_survivors_among_long_lives_are_not_blown_up_into_a_leak() {
    let mut program = Program::new(100);
    for line in 1..=3 {
        (1..4).for_each(|request| program.keep(line, f64::from(request) + 0.5, None, 10_000.0));
        program.keep(line, 1.5, Some(90.0), 100.0);
        (1..95).for_each(|request| {
            program.keep(line, f64::from(request), Some(f64::from(request) + 5.0), 100.0)
        });
    }
    let evidence = closely_read(&program, Mode::NoMarks);
    let judgement = judge(&evidence, Settings::default());
    assert_ne!(judgement.verdict, Verdict::Leak);
    assert!(judgement.findings.iter().map(|case| case.bytes).sum::<u64>() < 100_000);
}

/// Each was written by `harness watch --evidence`, and cut down to its judged part and its largest sites.
#[test]
fn recordings_of_real_programs_get_their_known_answers() {
    use Cause::{AllocatorRetention, BoundedCache, GpuLeak, Leak, MappingLeak};
    for (name, recording, verdict, expected) in [
        ("aiohttp 3.10.10", include_str!("recordings/missing-route.json"), Verdict::Leak, &[Leak][..]),
        (
            "oneDNN",
            include_str!("recordings/shapes.json"),
            Verdict::Clean,
            &[AllocatorRetention, BoundedCache],
        ),
        ("LlamaRAMCache", include_str!("recordings/ram-cache.json"), Verdict::Clean, &[BoundedCache]),
        ("Node.js", include_str!("recordings/sessions.json"), Verdict::Leak, &[MappingLeak]),
        ("a sawtooth", include_str!("recordings/sawtooth.json"), Verdict::Leak, &[Leak]),
        (
            "a ring in a last phase",
            include_str!("recordings/late-ring.json"),
            Verdict::Clean,
            &[BoundedCache, Cause::Kept],
        ),
        // These three ran on an H100. The driver makes most of the first two's allocations in their first call.
        ("cudaMallocAsync, freed", include_str!("recordings/cuda-pool.json"), Verdict::Clean, &[]),
        ("cudaMallocPitch, kept", include_str!("recordings/cuda-kept.json"), Verdict::Leak, &[GpuLeak]),
        ("a list of CUDA tensors", include_str!("recordings/cuda-tensors.json"), Verdict::Leak, &[GpuLeak]),
    ] {
        let evidence = serde_json::from_str(recording).unwrap();
        assert_eq!(
            causes(&evidence, Settings::default()),
            (verdict, expected.iter().copied().map(Some).collect()),
            "{name}"
        );
    }
}
