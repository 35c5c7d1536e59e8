//! The prefix cache of models with recurrent layers, which can resume only from a checkpoint.

use fastrand::Rng;
use plateau_engine::{Engine, Error, Options, Request};
use plateau_models::TokenId;

use crate::requests::model_of;
use crate::support::families::family;
use crate::support::random_tokens;

const HYBRIDS: [&str; 3] = ["qwen35", "lfm2", "granitehybrid"];

struct Turn {
    computed_tokens: usize,
    answer: Vec<TokenId>,
    last_logits: Vec<f32>,
}

fn answer(engine: &mut Engine, request: Request) -> Turn {
    let mut turn = Turn { computed_tokens: 0, answer: Vec::new(), last_logits: Vec::new() };
    engine.submit(Request { ignore_end: true, ..request }).unwrap();
    while !engine.is_idle() {
        let step = engine.step();
        turn.computed_tokens += step.prefill_tokens;
        turn.answer.extend(step.events().map(|event| event.token));
        step.events().last().inspect(|event| turn.last_logits = event.logits.to_vec());
    }
    turn
}

/// Four conversations take turns. Each keeps the last answer whole, cuts its end off, drops it with the end of the prompt as
/// templates do with thinking, or edits the last message.
#[test]
fn each_turn_computes_at_most_256_tokens_more_than_are_new_in_it() {
    for name in HYBRIDS {
        let (model, mut rng) = (model_of(&family(name)), Rng::with_seed(1));
        let options = Options { threads: 1, pool_tokens: 32_768, ..Options::default() };
        let [mut engine, mut uncached] = [(); 2].map(|()| Engine::new(&model, &options).unwrap());
        let mut prompts = [(); 4].map(|()| random_tokens(&mut rng, 1000, 512));
        let mut new_tokens = [1000; 4];
        for number in 1..=10 {
            for (style, prompt) in prompts.iter_mut().enumerate() {
                let request = Request::new(prompt.clone(), rng.usize(60..300));
                let turn = answer(&mut engine, request.clone());
                assert!(
                    turn.computed_tokens <= new_tokens[style] + 256,
                    "{name}, turn {number} in style {style}: {} for {}",
                    turn.computed_tokens,
                    new_tokens[style]
                );
                if number == 10 {
                    assert!(turn.last_logits == answer(&mut uncached, request).last_logits, "{name}");
                }
                let kept = match style {
                    0 => prompt.len() + turn.answer.len(),
                    1 => prompt.len() + turn.answer.len() - rng.usize(1..60),
                    2 => prompt.len() - 3,
                    _ => prompt.len() - rng.usize(20..150),
                };
                new_tokens[style] = rng.usize(150..500);
                prompt.extend(turn.answer);
                prompt.truncate(kept);
                prompt.extend(random_tokens(&mut rng, new_tokens[style], 512));
            }
        }
    }
}

#[test]
fn a_shared_system_prompt_is_skipped_from_the_third_conversation_on() {
    let (mut engine, mut rng) =
        (Engine::new(&model_of(&family("qwen35")), &Options::default()).unwrap(), Rng::with_seed(2));
    let system = random_tokens(&mut rng, 640, 512);
    let mut ask = |()| {
        answer(&mut engine, Request::new([system.clone(), random_tokens(&mut rng, 2000, 512)].concat(), 1))
            .computed_tokens
    };
    assert_eq!([(); 3].map(&mut ask), [2640, 2640, 2000]);
}

#[test]
fn any_number_of_checkpoints_gives_the_same_answer() {
    let (model, prompt) =
        (model_of(&family("granitehybrid")), random_tokens(&mut Rng::with_seed(3), 700, 512));
    let twice = |checkpoints| {
        let mut engine =
            Engine::new(&model, &Options { state_checkpoints: Some(checkpoints), ..Options::default() })
                .unwrap();
        [(); 2].map(|()| answer(&mut engine, Request::new(prompt.clone(), 2)))
    };
    let [[first, none], [_, one]] = [0, 1].map(twice);
    assert_eq!([none.computed_tokens, one.computed_tokens], [700, 60]);
    assert!(first.last_logits == none.last_logits && first.last_logits == one.last_logits);
}

#[test]
fn a_hybrid_is_refused_as_a_draft_model() {
    let model = model_of(&family("lfm2"));
    assert!(matches!(
        Engine::with_draft(&model, Some(&model), &Options::default()),
        Err(Error::UnfitDraft(_))
    ));
}
