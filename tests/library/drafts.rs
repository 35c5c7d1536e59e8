//! Speculation changes how many steps an answer takes, and nothing else.

use fastrand::Rng;
use plateau_engine::{Engine, Error, Finish, Footprint, Options, Request, RequestId, Sampling, StepShape};
use plateau_harness::{Hunt, Probe};
use plateau_models::{Blueprint, Config, DType, Model, TokenId};

use crate::requests::{any_request, model_of, tiny_model};
use crate::support::families::families;
use crate::support::{random_tokens, seeds, tiny};

/// A random model is sure of nothing. With sharper logits it has guesses, and with a few tokens favoured it repeats itself.
fn sharpened(mut blueprint: Blueprint) -> Model {
    blueprint.config.scales.logits = 0.1;
    model_of(&blueprint)
}

fn repetitive_request(rng: &mut Rng, number: usize) -> Request {
    let request = any_request(rng, number, 300);
    let favoured = Vec::from_iter((0..rng.u32(..5)).map(|token| (TokenId(400 + token), 60.0)));
    let sampling =
        Sampling { temperature: [0.0, 0.9, 4.0][rng.usize(..3)], logit_bias: favoured, ..request.sampling };
    let mask = request.mask.filter(|_| rng.bool());
    Request { sampling, mask, stop: vec!["zz".into(), "x x x x x".into(), "ab ".into()], ..request }
}

type Transcript = Vec<(TokenId, String, Option<Finish>, Vec<u32>)>;

/// Each request's events, and the guesses that were tried and kept. A `cancelled` one ends in a random step.
fn run(
    mut engine: Engine,
    requests: &[Request],
    cancelled: &[usize],
    rng: &mut Rng,
) -> (Vec<Transcript>, [usize; 2]) {
    let (mut waiting, mut transcripts, mut guesses) =
        (requests.iter().peekable(), vec![Vec::new(); requests.len()], [0; 2]);
    while waiting.peek().is_some() || !engine.is_idle() {
        waiting
            .next_if(|_| rng.u8(..8) == 0)
            .inspect(|request| _ = engine.submit((*request).clone()).unwrap());
        cancelled
            .iter()
            .filter(|_| rng.u8(..10) == 0)
            .for_each(|id| _ = engine.cancel(RequestId(*id as u64)));
        let (step, mut chosen) = (engine.step(), Vec::new());
        guesses = [guesses[0] + step.drafted_tokens, guesses[1] + step.accepted_tokens];
        for event in step.events() {
            let bits = event.logits.iter().map(|logit| logit.to_bits()).collect();
            transcripts[event.request.0 as usize].push((event.token, event.text.into(), event.finish, bits));
            chosen.extend(event.generated.then_some((event.request, event.token)));
        }
        // As with a grammar, what may come next depends on what came last.
        for (id, token) in chosen {
            let mut rng = Rng::with_seed(token.0.into());
            engine.allow(id, &[(); 16].map(|()| rng.u32(..) | rng.u32(..)));
        }
    }
    assert_eq!(engine.counters().free_blocks, engine.counters().total_blocks);
    (transcripts, guesses)
}

#[test]
fn answers_are_the_same_with_any_drafts_over_cancels_stop_strings_and_a_full_pool() {
    let (models, mut guesses, mut stopped) =
        (Vec::from_iter(families().into_iter().map(sharpened)), [[0; 2]; 3], 0);
    for (seed, model) in seeds(24).zip(models.iter().cycle()) {
        let mut rng = Rng::with_seed(seed);
        let mut requests = Vec::from_iter((0..9).map(|number| repetitive_request(&mut rng, number)));
        let plain = Options { draft_max: 0, threads: 1, ..Options::default() };
        // A later turn of a conversation takes its blocks from the prefix cache, where no refused guess may be.
        let answers = run(Engine::new(model, &plain).unwrap(), &requests[1..2], &[], &mut rng).0.concat();
        let skipped = answers.len().saturating_sub(requests[1].max_tokens);
        let prompt = requests[1]
            .prompt
            .iter()
            .copied()
            .chain(answers[skipped..].iter().map(|event| event.0))
            .collect();
        requests.push(Request::new(prompt, 9));
        // What a model says depends on how its kernels round, so one stop string is taken from its own answer.
        let answer = run(Engine::new(model, &plain).unwrap(), &requests[2..3], &[], &mut rng).0.concat();
        let late_text = answer.into_iter().rev().map(|event| event.1).filter(|text| !text.is_empty());
        requests[2].stop.extend(late_text.skip(3).take(1));
        let (expected, none) = run(Engine::new(model, &plain).unwrap(), &requests, &[], &mut rng);
        assert_eq!(none, [0; 2]);
        stopped += expected.iter().flatten().filter(|event| event.2 == Some(Finish::StopString)).count();

        let other = &models[rng.usize(..models.len())];
        for (kind, draft) in [None, Some(model), Some(other)].into_iter().enumerate() {
            // A model with recurrent layers cannot be the draft.
            let draft = draft.map(|draft| {
                if draft.config().recurrent_layers().next().is_some() { &models[0] } else { draft }
            });
            let options = Options {
                draft_max: rng.usize(1..30),
                sequences: rng.usize(1..6),
                pool_tokens: rng.usize(480..900),
                batch_tokens: rng.usize(4..200),
                threads: rng.usize(1..4),
                ..Options::default()
            };
            let cancelled = [rng.usize(..9), rng.usize(..9)];
            let (found, counts) =
                run(Engine::with_draft(model, draft, &options).unwrap(), &requests, &cancelled, &mut rng);
            for (id, (found, expected)) in found.iter().zip(&expected).enumerate() {
                assert!(
                    found == expected || cancelled.contains(&id) && expected.starts_with(found),
                    "seed {seed}, request {id}"
                );
            }
            guesses[kind] = [0, 1].map(|which| guesses[kind][which] + counts[which]);
        }
    }
    assert!(
        stopped > 0 && guesses.iter().all(|[tried, kept]| *kept > 100 && tried > kept),
        "{stopped} {guesses:?}"
    );
}

/// The steps, and the guesses that were tried and kept, of `count` requests at once.
fn tally(mut engine: Engine, request: &Request, count: usize) -> [usize; 3] {
    (0..count).for_each(|_| _ = engine.submit(Request { ignore_end: true, ..request.clone() }).unwrap());
    let mut sums = [0; 3];
    while !engine.is_idle() {
        let step = engine.step();
        sums = [sums[0] + 1, sums[1] + step.drafted_tokens, sums[2] + step.accepted_tokens];
    }
    sums
}

#[test]
fn drafts_grow_when_they_are_right_and_vanish_when_they_are_refused_or_the_batch_is_full() {
    let (model, options) = (sharpened(tiny()), Options { sequences: 12, ..Options::default() });
    let engine = |draft| Engine::with_draft(&model, draft, &options).unwrap();
    let sampled = |sampling| Request { sampling, ..Request::new(vec![TokenId(9)], 600) };
    let constant = sampled(Sampling { logit_bias: vec![(TokenId(9), 500.0)], ..Sampling::default() });
    let [steps, tried, kept] = tally(engine(None), &constant, 1);
    assert!(steps < 65 && tried == kept, "{steps} {tried} {kept}");
    assert_eq!(tally(engine(None), &constant, 12), [600, 0, 0]);

    // The draft model is sure of a token that a high temperature hardly ever takes.
    // How long its drafts would be depends on how the kernels round, so each is one token and `tried` counts steps.
    let engine = Engine::with_draft(&model, Some(&model), &Options { draft_max: 1, ..options }).unwrap();
    let [steps, tried, _] =
        tally(engine, &sampled(Sampling { temperature: 100.0, ..Sampling::default() }), 1);
    assert!(steps > 590 && (1..100).contains(&tried), "{steps} {tried}");
}

#[test]
fn pauses_change_no_answer_even_while_guesses_are_held_or_the_pool_is_short() {
    let (model, everything) = (tiny_model(), [u32::MAX; 16]);
    let answers = |pauses: &mut dyn FnMut() -> bool| {
        let mut engine = Engine::new(
            &model,
            &Options { sequences: 3, pool_tokens: 384, threads: 1, ..Options::default() },
        )
        .unwrap();
        let ids = [5, 6, 7].map(|token| {
            let request = Request {
                mask: Some(everything.into()),
                ignore_end: true,
                ..Request::new(vec![TokenId(token); 20], 200)
            };
            engine.submit(request).unwrap()
        });
        let (mut answers, mut accepted) = ([const { Vec::new() }; 3], 0);
        while !engine.is_idle() {
            let paused = ids.map(|_| pauses());
            for (id, is_paused) in ids.into_iter().zip(paused) {
                if is_paused { engine.pause(id) } else { engine.allow(id, &everything) }
            }
            let step = engine.step();
            accepted += step.accepted_tokens;
            for event in step.events() {
                assert!(!paused[event.request.0 as usize]);
                answers[event.request.0 as usize].push(event.token);
            }
        }
        assert!(accepted > 0 && engine.counters().preemptions > 0);
        answers
    };
    let mut rng = Rng::with_seed(1);
    assert_eq!(answers(&mut || rng.u8(..3) == 0), answers(&mut || false));
}

#[test]
fn under_a_mask_each_step_gives_one_token_and_few_run_a_batch() {
    let mut engine = Engine::new(&tiny_model(), &Options::default()).unwrap();
    let only = |token: usize| std::array::from_fn::<u32, 16, _>(|word| u32::from(word == 1) << token);
    let id =
        engine.submit(Request { mask: Some(only(0).into()), ..Request::new(vec![TokenId(9)], 600) }).unwrap();
    let mut accepted = 0;
    for position in 0..600 {
        // A cycle of five, which is broken once.
        let token = if position == 333 { 7 } else { position % 5 };
        engine.allow(id, &only(token));
        let step = engine.step();
        assert_eq!(Vec::from_iter(step.events().map(|event| event.token.index())), [32 + token]);
        assert_eq!(step.shape == StepShape::default(), step.accepted_tokens == 1);
        accepted += step.accepted_tokens;
    }
    assert!(engine.is_idle() && accepted > 500, "{accepted}");
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_after_a_cached_prefix_too() {
    let model = sharpened(families().into_iter().find(|family| family.name == "gemma3").unwrap());
    let mut engine = Engine::with_draft(&model, Some(&model), &Options::default()).unwrap();
    let prompt = random_tokens(&mut Rng::with_seed(1), 300, 512);
    let [first, again] = [(); 2].map(|()| {
        engine.submit(Request { ignore_end: true, ..Request::new(prompt.clone(), 12) }).unwrap();
        let mut sums = [0; 3];
        while !engine.is_idle() {
            let step = engine.step();
            sums = [
                sums[0] + step.prefill_tokens,
                sums[1] + step.drafted_tokens,
                sums[2] + step.accepted_tokens,
            ];
        }
        sums
    });
    assert!(first[1] > 0 && first[1] == first[2], "{first:?}");
    assert_eq!(again, [300 - 256, first[1], first[2]]);
}

#[test]
fn a_draft_model_has_fixed_memory_that_is_predicted() {
    Hunt::alone(|| {
        let (probe, mut rng, model) = (Probe::new().unwrap(), Rng::with_seed(2), sharpened(tiny()));
        for draft in [tiny(), families().swap_remove(1)].map(sharpened) {
            let options = Options { pool_tokens: 900, threads: 3, ..Options::default() };
            let mut engine = Engine::with_draft(&model, Some(&draft), &options).unwrap();
            let predicted =
                Footprint::predict_with_draft(model.blueprint(), Some(draft.blueprint()), &options).unwrap();
            assert_eq!(predicted, Footprint::of(engine.regions()));
            (0..30).for_each(|number| _ = engine.submit(repetitive_request(&mut rng, number)).unwrap());
            let (allocations, mut accepted) = (probe.allocations(), 0);
            while !engine.is_idle() {
                accepted += engine.step().accepted_tokens;
            }
            assert!(probe.allocations() == allocations && accepted > 0);
        }
    });
}

#[test]
fn a_draft_model_may_be_padded_differently_but_not_have_another_vocabulary() {
    let start = |vocab| {
        let draft = sharpened(Blueprint::uniform("draft", Config { vocab, ..tiny().config }, DType::Q8_0));
        Engine::with_draft(&tiny_model(), Some(&draft), &Options::default())
    };
    assert!(matches!(start(300), Err(Error::OtherVocabulary { others: 212, tokens: 512 })));
    for vocab in [509, 515] {
        assert!(tally(start(vocab).unwrap(), &Request::new(vec![TokenId(511)], 50), 1)[1] > 0);
    }
}
