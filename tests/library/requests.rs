//! Random requests for an engine, and what it makes of them.

use fastrand::Rng;
use plateau_engine::{Engine, Options, Pooling, Request, Sampling};
use plateau_models::{Blueprint, Model, TokenId};

use crate::support::{Folder, random_tokens, tiny};

pub fn tiny_model() -> Model {
    model_of(&tiny())
}

pub fn model_of(blueprint: &Blueprint) -> Model {
    Model::open(&Folder::new().model(blueprint)).unwrap()
}

/// A request that uses every part of the sampler.
pub fn busy_request(rng: &mut Rng, longest: usize) -> Request {
    let sampling = Sampling {
        temperature: 0.9,
        top_k: rng.usize(..50),
        top_p: 0.9,
        min_p: 0.01,
        repeat_penalty: 1.1,
        presence_penalty: 0.2,
        logit_bias: vec![(TokenId(9), 1.0)],
        seed: rng.u64(..),
        ..Sampling::default()
    };
    // Half of the prompts start the same way.
    let (length, shared) = (rng.usize(1..longest), if rng.bool() { 200 } else { 0 });
    let prompt =
        [random_tokens(&mut Rng::with_seed(7), shared.min(length - 1), 512), random_tokens(rng, length, 512)]
            .concat();
    let request = Request::new(prompt[..length].to_vec(), rng.usize(1..80));
    let mask = rng.bool().then(|| (0..16).map(|_| rng.u32(..)).collect());
    Request {
        sampling, mask, stop: vec!["zz".into(), "é".into()], score_prompt: rng.u8(..8) == 0, ..request
    }
}

/// Of every four, one asks for an embedding.
pub fn any_request(rng: &mut Rng, number: usize, longest: usize) -> Request {
    let embed = number.is_multiple_of(4).then_some([Pooling::Mean, Pooling::Last][number / 4 % 2]);
    Request { embed, ..busy_request(rng, longest) }
}

/// For each request, the token and the bits of the logits of each event, or those of its embedding.
pub fn transcripts(
    model: &Model,
    options: &Options,
    requests: &[Request],
    rng: &mut Rng,
) -> Vec<Vec<(TokenId, Vec<u32>)>> {
    transcripts_on(&mut Engine::new(model, options).unwrap(), requests, rng)
}

/// The same on an engine that has had no request yet.
pub fn transcripts_on(
    engine: &mut Engine,
    requests: &[Request],
    rng: &mut Rng,
) -> Vec<Vec<(TokenId, Vec<u32>)>> {
    let (mut waiting, mut transcripts) = (requests.iter().peekable(), vec![Vec::new(); requests.len()]);
    while waiting.peek().is_some() || !engine.is_idle() {
        if let Some(request) = waiting.next_if(|_| rng.bool()) {
            engine.submit(request.clone()).unwrap();
        }
        let step = engine.step();
        let events = step.events().map(|event| (event.request, event.token, event.logits));
        for (request, token, values) in
            events.chain(step.embeddings().map(|(id, values)| (id, TokenId(0), values)))
        {
            transcripts[request.0 as usize]
                .push((token, values.iter().map(|value| value.to_bits()).collect()));
        }
    }
    transcripts
}
