//! Encoders and rerankers, which take each text whole and only give vectors.

use fastrand::Rng;
use plateau_engine::{Engine, ModelKind, Options, Pooling, Request};
use plateau_harness::{Hunt, Probe};
use plateau_models::{Blueprint, TokenId};

use crate::requests::{model_of, transcripts};
use crate::support::families::{all_families, family};
use crate::support::random_tokens;

fn encoders() -> impl Iterator<Item = Blueprint> {
    all_families().into_iter().filter(|family| !family.config.generates())
}

fn any_request(blueprint: &Blueprint, rng: &mut Rng) -> Request {
    let longest = if rng.bool() { 30 } else { 600 };
    let length = rng.usize(1..longest);
    let embed = match ModelKind::of(&blueprint.config) {
        ModelKind::Reranker => Some(Pooling::Rank),
        _ => rng.choice([Pooling::Mean, Pooling::Cls, Pooling::Last]),
    };
    Request {
        embed,
        second_text_start: Some(rng.usize(..length)),
        ..Request::new(random_tokens(rng, length, 512), 1)
    }
}

#[test]
fn vectors_are_bit_identical_alone_or_batched_on_any_threads() {
    let mut rng = Rng::with_seed(1);
    for blueprint in encoders() {
        let (model, requests) =
            (model_of(&blueprint), Vec::from_iter((0..24).map(|_| any_request(&blueprint, &mut rng))));
        let alone = Options { sequences: 1, threads: 1, batch_tokens: 1, ..Options::default() };
        let expected = transcripts(&model, &alone, &requests, &mut rng);
        assert!(expected.iter().all(|transcript| transcript.len() == 1));
        for (sequences, threads, pool_tokens) in [(16, 2, 8192), (3, 5, 640)] {
            let options = Options { sequences, threads, pool_tokens, ..Options::default() };
            assert!(transcripts(&model, &options, &requests, &mut rng) == expected, "{}", blueprint.name);
        }
    }
}

#[test]
fn an_encoders_step_allocates_nothing() {
    Hunt::alone(|| {
        let (probe, mut rng) = (Probe::new().unwrap(), Rng::with_seed(2));
        for blueprint in encoders() {
            let options = Options { pool_tokens: 900, threads: 3, profile: true, ..Options::default() };
            let mut engine = Engine::new(&model_of(&blueprint), &options).unwrap();
            let heap = probe.heap().allocated_bytes;
            (0..30).for_each(|_| _ = engine.submit(any_request(&blueprint, &mut rng)).unwrap());
            let allocations = probe.allocations();
            while !engine.is_idle() {
                engine.step();
            }
            assert_eq!((probe.allocations() - allocations, probe.heap().allocated_bytes), (0, heap));
        }
    });
}

#[test]
fn short_texts_share_a_step_and_a_flood_of_them_starves_no_long_one() {
    let mut engine =
        Engine::new(&model_of(&family("bert")), &Options { sequences: 64, ..Options::default() }).unwrap();
    let text = |length| Request { embed: Some(Pooling::Mean), ..Request::new(vec![TokenId(9); length], 1) };
    (0..64).for_each(|_| _ = engine.submit(text(20)).unwrap());
    assert_eq!(engine.step().embeddings().count(), 64);

    let long = engine.submit(text(2048)).unwrap();
    (0..63).for_each(|_| _ = engine.submit(text(20)).unwrap());
    assert!(engine.step().embeddings().any(|(request, _)| request == long));
}
