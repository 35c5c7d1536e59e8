//! Faults of other shapes than the planted ones, hunted through the public trait.

use std::collections::HashMap;
use std::hint::black_box;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use plateau_engine::Options;
use plateau_harness::subject::native::Native;
use plateau_harness::{
    Cause, Error, Finding, Hunt, Phase, Progress, Report, Request, Subject, Unit, Verdict, Workload,
};
use tokenizers::Model;
use tokenizers::models::bpe::BPE;

use crate::support::{Folder, seeds, tiny};

enum Event<'a> {
    Submit(&'a [u32]),
    /// With the tokens in its batch.
    Step(usize),
    Cancel,
}

/// The real engine, with something extra done on each event.
struct Faulty<F>(Native, F);

impl<F: FnMut(Event)> Subject for Faulty<F> {
    fn submit(&mut self, request: &Request) -> Result<(), Error> {
        self.1(Event::Submit(request.prompt));
        self.0.submit(request)
    }

    fn step(&mut self, progress: &mut Progress) -> Result<(), Error> {
        self.0.step(progress)?;
        self.1(Event::Step(progress.tokens()));
        Ok(())
    }

    fn cancel(&mut self, id: u64) {
        self.1(Event::Cancel);
        self.0.cancel(id);
    }
}

fn load(model: &Path, setup: &mut plateau_harness::Setup) -> Result<Native, Error> {
    Native::load(model, &Native::options(&Options { threads: 1, ..Options::default() }, setup), setup.stage)
}

fn hunt_with<F: FnMut(Event) + 'static>(hunt: &Hunt, mut fault: impl FnMut() -> F) -> Report {
    let folder = Folder::new();
    let model = folder.model(&tiny());
    hunt.run(|setup| Ok(Faulty(load(&model, setup)?, fault()))).unwrap()
}

fn default_hunt(seed: u64) -> Hunt {
    Hunt::new(Workload { seed, ..Workload::new(512, 16_384) })
}

fn hunt<F: FnMut(Event) + 'static>(fault: impl FnMut() -> F) -> Report {
    hunt_with(&default_hunt(0), fault)
}

/// The one finding that is a leak.
#[track_caller]
fn the_leak(report: &Report, cause: Cause) -> &Finding {
    let leaks: Vec<_> = report.findings.iter().filter(|finding| finding.verdict() == Verdict::Leak).collect();
    assert!(
        report.verdict == Verdict::Leak && leaks.len() == 1 && leaks[0].cause == Some(cause),
        "{}",
        report.to_text()
    );
    leaks[0]
}

#[test]
fn the_engine_is_flat() {
    let folder = Folder::new();
    let model = folder.model(&tiny());
    default_hunt(0).assert_flat(|setup| load(&model, setup));
}

#[test]
fn the_assertion_fails_on_a_leak() {
    Hunt::alone(|| {
        let folder = Folder::new();
        let model = folder.model(&tiny());
        let leak = |event: Event| {
            _ = matches!(event, Event::Step(_)).then(|| black_box(Box::leak(Box::new([0u8; 24]))))
        };
        let panic = std::panic::catch_unwind(|| {
            default_hunt(0).assert_flat(|setup| Ok(Faulty(load(&model, setup)?, leak)))
        });
        assert!(panic.unwrap_err().downcast_ref::<String>().unwrap().contains("leak: 24 B per step"));
    });
}

#[test]
fn sixteen_bytes_every_hundredth_step_are_found_with_their_line() {
    Hunt::alone(|| {
        const LINE: u32 = line!() + 7;
        for seed in seeds(1) {
            let report = hunt_with(&default_hunt(seed), || {
                let mut steps = 0;
                move |event| {
                    steps += u32::from(matches!(event, Event::Step(_)));
                    if matches!(event, Event::Step(_)) && steps.is_multiple_of(100) {
                        black_box(Box::leak(Box::new([0u8; 16])));
                    }
                }
            });
            let leak = the_leak(&report, Cause::Leak);
            assert!(leak.stack[0].ends_with(&format!("tests/library/hunts.rs:{LINE}")), "{:?}", leak.stack);
            assert!(
                leak.summary.starts_with("16 B every") && leak.per == Some(Unit::Step),
                "{}",
                leak.summary
            );
        }
    });
}

#[test]
fn a_leak_of_twice_the_stated_sensitivity_is_found() {
    Hunt::alone(|| {
        let stated = hunt(|| |_: Event| {}).detection_limit.unwrap();
        let steps: u32 =
            stated.split_once("8-byte block every ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        let report = hunt(|| {
            let mut step = 0;
            move |event| {
                step += u32::from(matches!(event, Event::Step(_)));
                if matches!(event, Event::Step(_)) && step.is_multiple_of(steps / 2) {
                    black_box(Box::leak(Box::new(0u64)));
                }
            }
        });
        the_leak(&report, Cause::Leak);
    });
}

#[test]
fn a_vector_that_doubles_for_ever_is_a_leak() {
    Hunt::alone(|| {
        for seed in seeds(1) {
            let report = hunt_with(&default_hunt(seed), || {
                let mut log = Vec::new();
                move |_| black_box(&mut log).push(1u64)
            });
            the_leak(&report, Cause::Leak);
        }
    });
}

#[test]
fn a_leak_is_found_under_a_high_water_mark() {
    Hunt::alone(|| {
        for seed in seeds(1) {
            let report = hunt_with(&default_hunt(seed), || {
                let mut buffer = Vec::new();
                move |event| match event {
                    Event::Step(tokens) if buffer.len() < tokens << 15 => {
                        black_box(&mut buffer).resize(tokens << 15, 1u8)
                    }
                    Event::Submit(_) => _ = black_box(Box::leak(Box::new([0u8; 40]))),
                    _ => {}
                }
            });
            let leak = the_leak(&report, Cause::Leak);
            assert_eq!(
                (leak.per, leak.bytes_per, leak.phase),
                (Some(Unit::Request), Some(40), Some(Phase::Submit))
            );
            assert!(report.has(Cause::HighWater), "{}", report.to_text());
        }
    });
}

#[test]
fn a_leak_in_c_on_cancel_is_found() {
    Hunt::alone(|| {
        // SAFETY: the argument is a C string.
        let lose = || black_box(unsafe { libc::strdup(black_box(c"lost".as_ptr())) });
        let report = hunt(|| move |event: Event| _ = matches!(event, Event::Cancel).then(lose));
        let leak = the_leak(&report, Cause::Leak);
        assert_eq!(
            (leak.per, leak.bytes_per, leak.workload.as_deref()),
            (Some(Unit::Cancel), Some(5), Some("cancels"))
        );
        assert!(leak.stack[0].contains("a_leak_in_c"), "{:?}", leak.stack);
    });
}

#[test]
fn a_cache_that_outlives_the_subject_is_still_a_growing_cache() {
    static CACHE: Mutex<Vec<Option<Box<[u8]>>>> = Mutex::new(Vec::new());
    Hunt::alone(|| {
        CACHE.lock().unwrap().resize(2000, None);
        let report = hunt(|| {
            |event: Event| {
                if let Event::Submit(prompt) = event {
                    CACHE.lock().unwrap()[prompt.len()].get_or_insert_with(|| vec![0; 500].into());
                }
            }
        });
        the_leak(&report, Cause::GrowingCache);
    });
}

#[test]
fn a_declared_cap_is_run_past_or_leaves_the_verdict_open() {
    Hunt::alone(|| {
        let cache = || {
            let mut entries = HashMap::with_capacity(4096);
            move |event: Event| match event {
                Event::Submit(prompt) if entries.len() < 1500 => {
                    _ = entries
                        .entry(prompt[0] << 18 | prompt[1] << 9 | prompt[2])
                        .or_insert_with(|| vec![0u8; 1000])
                }
                _ => {}
            }
        };
        let steady = Hunt {
            others: false,
            ..Hunt::new(Workload { prompt_len: (200..=200).into(), gen_len: 8, ..Workload::new(512, 512) })
        };
        let with_limit = |limit| hunt_with(&Hunt { cache_limit: limit, ..steady.clone() }, cache);
        the_leak(&with_limit(None), Cause::GrowingCache);
        let (reached, beyond) = (with_limit(Some(1_500_000)), with_limit(Some(1 << 40)));
        assert!(
            reached.verdict == Verdict::Clean && reached.has(Cause::BoundedCache),
            "{}",
            reached.to_text()
        );
        assert!(
            beyond.verdict == Verdict::Inconclusive && beyond.has(Cause::GrowingCache),
            "{}",
            beyond.to_text()
        );
    });
}

#[test]
fn threads_that_never_end_are_one_finding_with_their_name_and_stack() {
    Hunt::alone(|| {
        let report = hunt(|| {
            |event: Event| {
                if matches!(event, Event::Cancel) {
                    let (started, wait) = mpsc::sync_channel(1);
                    let stuck = move || {
                        started.send(()).unwrap();
                        drop(started);
                        std::thread::sleep(Duration::MAX);
                    };
                    std::thread::Builder::new().name("stuck".into()).spawn(stuck).unwrap();
                    wait.iter().for_each(drop);
                }
            }
        });
        let leak = the_leak(&report, Cause::ResourceLeak);
        assert_eq!((leak.object.as_deref(), leak.per), (Some("threads named \"stuck\""), Some(Unit::Cancel)));
        assert!(leak.stack[0].contains("threads_that_never_end"), "{:?}", leak.stack);
    });
}

/// tokenizers keeps a cache of words for each thread and model, which has a cap but outlives the model.
#[test]
fn the_tokenizers_crate_has_a_bounded_cache_that_leaks_on_reload() {
    Hunt::alone(|| {
        let report = hunt(|| {
            let vocab: tokenizers::models::bpe::Vocab = ('0'..='9').map(String::from).zip(0..).collect();
            let model = BPE::builder().vocab_and_merges(vocab, Vec::new()).build().unwrap();
            move |event: Event| {
                let Event::Submit(prompt) = event else { return };
                prompt.windows(3).for_each(|word| {
                    _ = model.tokenize(&format!("{}{}{}", word[0], word[1], word[2])).unwrap()
                });
            }
        });
        let in_tokenizers = |cause| {
            report.findings.iter().find(|f| {
                f.cause == Some(cause) && f.stack.iter().any(|frame| frame.contains("tokenizers::"))
            })
        };
        assert!(in_tokenizers(Cause::BoundedCache).is_some(), "{}", report.to_markdown());
        assert_eq!(
            in_tokenizers(Cause::Leak).and_then(|leak| leak.workload.as_deref()),
            Some("reload"),
            "{}",
            report.to_markdown()
        );
    });
}

#[test]
fn a_subject_that_panics_is_reported_and_never_clean() {
    Hunt::alone(|| {
        let report = hunt(|| |event: Event| assert!(!matches!(event, Event::Cancel), "cannot cancel"));
        assert_eq!((report.verdict, report.exit_code()), (Verdict::Inconclusive, 4));
        assert_eq!(report.failure.as_deref(), Some("cancel failed: it panicked: cannot cancel"));
    });
}

#[test]
fn a_touched_mapping_raises_the_remainder_by_its_size() {
    Hunt::alone(|| {
        const SIZE: usize = 64 << 20;
        let remainder = || {
            let ledger =
                hunt_with(&Hunt { others: false, ..default_hunt(0) }, || |_: Event| {}).ledger.unwrap();
            let counted: u64 = ledger.entries.iter().filter_map(|entry| entry.resident_bytes).sum();
            assert!(
                (counted + ledger.unattributed_bytes).abs_diff(ledger.rss_bytes) < 512 << 10,
                "{ledger:#?}"
            );
            ledger.unattributed_bytes
        };
        let before = remainder();
        // SAFETY: the mapping is new, and is written within its size.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            libc::mmap(std::ptr::null_mut(), SIZE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
                .cast::<u8>()
                .write_bytes(1, SIZE);
        }
        assert!((remainder() - before).abs_diff(SIZE as u64) < 256 << 10);
    });
}
