use std::collections::BTreeMap;

use fastrand::Rng;
use plateau_engine::{Engine, Error, Finish, Footprint, Isa, KvType, Options, Request, RequestId};
use plateau_harness::{Hunt, Probe};
use plateau_models::synthetic::TINY;
use plateau_models::{Blueprint, Config, DType, LlamaShape, TokenId};

use crate::requests::{any_request, busy_request, model_of, tiny_model, transcripts};
use crate::support::families::{all_families, families, family};
use crate::support::{Folder, error_against_candle, random_tokens, tiny};

#[test]
fn logits_are_bit_identical_alone_or_batched_for_any_chunking_and_threads() {
    let (mut rng, best) = (Rng::with_seed(1), Isa::preferred());
    let llamas = Isa::available().map(|isa| (tiny(), isa, KvType::I16)).chain([(tiny(), best, KvType::Q8)]);
    for (blueprint, isa, kv_type) in
        llamas.chain(families().into_iter().map(|family| (family, best, KvType::I16)))
    {
        let model = model_of(&blueprint);
        let requests: Vec<Request> = (0..9).map(|number| any_request(&mut rng, number, 700)).collect();
        let alone = Options { sequences: 1, threads: 1, batch_tokens: 1, isa, kv_type, ..Options::default() };
        let unshared: Vec<Request> =
            requests.iter().map(|request| Request { reuse_prefix: false, ..request.clone() }).collect();
        let expected = transcripts(&model, &alone, &unshared, &mut rng);
        assert!(expected.iter().all(|transcript| !transcript.is_empty()));
        for (sequences, threads, batch_tokens, pool_tokens) in
            [(7, 2, 240, 8192), (3, 5, 37, 8192), (7, 3, 1000, 832), (1, 8, 64, 832)]
        {
            let options = Options { sequences, threads, batch_tokens, pool_tokens, ..alone.clone() };
            assert!(
                transcripts(&model, &options, &requests, &mut rng) == expected,
                "{}: {options:?}",
                blueprint.name
            );
        }
    }
}

/// Short enough to run under emulation.
#[test]
fn the_best_kernels_give_the_same_bits_for_a_k_quant_alone_or_batched() {
    let config = LlamaShape { layers: 1, dim: 256, ffn_dim: 256, ..TINY }.config();
    let (model, mut rng) = (model_of(&Blueprint::uniform("tiny", config, DType::Q4K)), Rng::with_seed(1));
    let requests = Vec::from_iter((0..4).map(|_| Request { max_tokens: 5, ..busy_request(&mut rng, 90) }));
    let alone = Options { sequences: 1, threads: 1, batch_tokens: 1, ..Options::default() };
    assert!(
        transcripts(&model, &Options::default(), &requests, &mut rng)
            == transcripts(&model, &alone, &requests, &mut rng)
    );
}

#[test]
fn under_random_submits_and_cancels_every_request_ends_and_every_block_returns() {
    let (models, mut preemptions) = (Vec::from_iter(families().iter().map(model_of)), 0);
    for (seed, model) in (0..48).zip(models.iter().cycle()) {
        let mut rng = Rng::with_seed(seed);
        let options = Options {
            sequences: rng.usize(1..9),
            pool_tokens: rng.usize(400..900),
            batch_tokens: rng.usize(1..200),
            threads: 1,
            ..Options::default()
        };
        let mut engine = Engine::new(model, &options).unwrap();
        let (mut open, mut to_submit): (BTreeMap<RequestId, usize>, _) = (BTreeMap::new(), 40);
        while to_submit > 0 || !open.is_empty() {
            if to_submit > 0 && rng.u8(..6) == 0 {
                let request = busy_request(&mut rng, 300);
                let limit = request.max_tokens;
                open.insert(engine.submit(request).unwrap(), limit);
                to_submit -= 1;
            }
            if rng.u8(..15) == 0 {
                let id = RequestId(rng.u64(..40));
                assert_eq!(engine.cancel(id), open.remove(&id).is_some());
            }
            let step = engine.step();
            assert_eq!(step.prefill_tokens + step.decode_tokens > 0, !open.is_empty(), "seed {seed}");
            for event in step.events().filter(|event| event.generated) {
                let left = open.get_mut(&event.request).expect("no event follows a request's end");
                *left -= 1;
                assert!(event.finish.is_some() || *left > 0);
                assert!(event.finish != Some(Finish::Length) || *left == 0);
                open.retain(|id, _| *id != event.request || event.finish.is_none());
            }
        }
        let counters = engine.counters();
        assert_eq!((counters.running, counters.waiting, counters.free_blocks), (0, 0, counters.total_blocks));
        preemptions += counters.preemptions;
    }
    assert!(preemptions > 0, "the pools were never short");
}

#[test]
fn a_step_allocates_nothing_and_a_request_gives_everything_back() {
    Hunt::alone(|| {
        let (probe, mut rng) = (Probe::new().unwrap(), Rng::with_seed(2));
        let wide = LlamaShape { layers: 1, dim: 256, ..TINY };
        let types = [DType::F16, DType::Q4_1, DType::Q6K, DType::Mxfp4, DType::Iq2S]
            .map(|dtype| Blueprint::uniform("tiny", wide.config(), dtype));
        for blueprint in families().into_iter().chain(types) {
            let model = model_of(&blueprint);
            let mut engine = Engine::new(
                &model,
                &Options { pool_tokens: 900, threads: 3, profile: true, ..Options::default() },
            )
            .unwrap();
            let heap = probe.heap().allocated_bytes;
            (0..60).for_each(|number| _ = engine.submit(any_request(&mut rng, number, 600)).unwrap());
            let allocations = probe.allocations();
            while !engine.is_idle() {
                engine.step();
            }
            assert_eq!((probe.allocations() - allocations, probe.heap().allocated_bytes), (0, heap));
        }
    });
}

#[test]
fn a_decoding_request_gets_a_token_in_every_step_while_long_prompts_prefill() {
    let (mut rng, options) =
        (Rng::with_seed(3), Options { draft_max: 0, ..Options::default() }.sized_for(11, 2100));
    let mut engine = Engine::new(&tiny_model(), &options).unwrap();
    let first = engine.submit(Request { ignore_end: true, ..Request::new(vec![TokenId(5)], 200) }).unwrap();
    (0..10).for_each(|_| _ = engine.submit(Request::new(random_tokens(&mut rng, 2000, 512), 1)).unwrap());
    for _ in 0..200 {
        assert!(engine.step().events().any(|event| event.request == first));
    }
    assert!(engine.is_idle());
}

/// Steps until `request` has a token, and `before_each` of them.
fn steps_until(engine: &mut Engine, request: RequestId, mut before_each: impl FnMut(&mut Engine)) -> usize {
    let has_token = |_: &usize| {
        before_each(engine);
        engine.step().events().any(|event| event.request == request)
    };
    (1..1000).find(has_token).expect("it starves")
}

#[test]
fn a_short_prompt_overtakes_long_ones_for_rows_and_for_blocks() {
    let mut rng = Rng::with_seed(5);
    for (pool_tokens, score_prompt) in [(8192, false), (8192, true), (3000, false)] {
        let mut engine = Engine::new(&tiny_model(), &Options { pool_tokens, ..Options::default() }).unwrap();
        for _ in 0..3 {
            engine
                .submit(Request { score_prompt, ..Request::new(random_tokens(&mut rng, 2000, 512), 8) })
                .unwrap();
        }
        engine.step();
        let short = engine.submit(Request::new(random_tokens(&mut rng, 16, 512), 1)).unwrap();
        assert_eq!(steps_until(&mut engine, short, |_| {}), 1);
    }
}

#[test]
fn a_flood_of_short_prompts_starves_a_long_one_of_neither_rows_nor_blocks() {
    let (mut rng, options) =
        (Rng::with_seed(6), Options { sequences: 8, pool_tokens: 2112, ..Options::default() });
    let mut engine = Engine::new(&tiny_model(), &options).unwrap();
    let mut request =
        |length| Request { ignore_end: true, ..Request::new(random_tokens(&mut rng, length, 512), 5) };
    engine.submit(request(500)).unwrap();
    let long = engine.submit(request(2000)).unwrap();
    let steps = steps_until(&mut engine, long, |engine| (0..3).for_each(|_| _ = engine.submit(request(50))));
    assert!(steps <= 40, "{steps}");
}

#[test]
fn prompts_that_start_the_same_way_compute_it_once_whichever_is_shorter() {
    let (mut rng, mut engine) = (Rng::with_seed(7), Engine::new(&tiny_model(), &Options::default()).unwrap());
    let prefix = random_tokens(&mut rng, 1920, 512);
    for own in [300, 20, 10] {
        engine.submit(Request::new([prefix.clone(), random_tokens(&mut rng, own, 512)].concat(), 1)).unwrap();
    }
    assert_eq!((0..20).map(|_| engine.step().prefill_tokens).sum::<usize>(), 1920 + 330);
}

#[test]
fn the_prefix_cache_skips_shared_blocks_and_evicts_the_least_recently_used() {
    let mut engine =
        Engine::new(&tiny_model(), &Options { pool_tokens: 64 * 8, ..Options::default() }).unwrap();
    let mut cached = |seed: u64| {
        engine.submit(Request::new(random_tokens(&mut Rng::with_seed(seed), 200, 512), 1)).unwrap();
        let step = engine.step();
        let tokens = step.events().next().unwrap().cached_tokens;
        assert_eq!(step.prefill_tokens, 200 - tokens);
        tokens
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut cached), [0, 0, 192, 0, 192, 64]);
}

#[test]
fn each_token_is_one_that_the_newest_mask_allows() {
    let (mut rng, mut engine) = (Rng::with_seed(8), Engine::new(&tiny_model(), &Options::default()).unwrap());
    let request = Request {
        mask: Some([0; 16].into()),
        spelled: vec![TokenId(1)],
        ..Request::new(vec![TokenId(9)], 300)
    };
    let id = engine.submit(Request { sampling: busy_request(&mut rng, 9).sampling, ..request }).unwrap();
    let mut next = |allowed: &[usize]| {
        let mut mask = [0; 16];
        allowed.iter().for_each(|token| mask[token / 32] |= 1 << (token % 32));
        engine.allow(id, &mask);
        engine.step().events().map(|event| (event.token.index(), event.text.to_owned())).next().unwrap()
    };
    assert_eq!([next(&[1]), next(&[0])], [(1, "<s>".into()), (0, String::new())]);
    for _ in 0..200 {
        let allowed = [rng.usize(3..512), rng.usize(3..512)];
        assert!(allowed.contains(&next(&allowed).0));
    }
}

#[test]
fn only_requests_of_one_scope_share_blocks() {
    let mut engine = Engine::new(&tiny_model(), &Options::default()).unwrap();
    let cached = |cache_scope| {
        engine.submit(Request { cache_scope, ..Request::new(vec![TokenId(9); 200], 1) }).unwrap();
        engine.step().events().next().unwrap().cached_tokens
    };
    assert_eq!([0, 1, 2, 1, 0].map(cached), [0, 0, 0, 192, 192]);
}

#[test]
fn requests_that_can_never_run_are_refused_with_the_numbers() {
    let mut engine = Engine::new(&tiny_model(), &Options { pool_tokens: 128, ..Options::default() }).unwrap();
    let mut refusal =
        |prompt: Vec<TokenId>, max_tokens| engine.submit(Request::new(prompt, max_tokens)).unwrap_err();
    assert!(matches!(
        refusal(vec![TokenId(1); 100], 30),
        Error::BeyondPool { prompt: 100, output: 30, pool: 128 }
    ));
    assert!(matches!(refusal(vec![TokenId(1)], usize::MAX), Error::BeyondContext { context: 16_384, .. }));
    assert!(matches!(refusal(vec![TokenId(512)], 1), Error::Request { field: "prompt", .. }));
    assert!(matches!(refusal(vec![], 1), Error::Request { field: "prompt", .. }));
}

#[test]
fn the_predicted_footprint_is_the_real_one() {
    let options = Options::default().sized_for(3, 1000);
    for blueprint in all_families() {
        let real = Footprint::of(Engine::new(&model_of(&blueprint), &options).unwrap().regions());
        assert_eq!(Footprint::predict(&blueprint, &options).unwrap(), real);
    }
    assert_eq!(Footprint::predict(&tiny(), &options).unwrap().weights, tiny().weight_bytes());
}

#[test]
fn a_window_holds_the_same_memory_at_any_length_and_a_conversation_resumes_in_it() {
    let (mistral, sized) = (family("mistral"), |tokens| Options::default().sized_for(1, tokens));
    let [short, long] =
        [2000, 16_000].map(|tokens| Footprint::predict(&mistral, &sized(tokens)).unwrap().kv_cache);
    assert_eq!(short, long);

    let (mut engine, text) = (
        Engine::new(&model_of(&mistral), &sized(16_000)).unwrap(),
        random_tokens(&mut Rng::with_seed(1), 9000, 512),
    );
    let mut cached = |length: usize| {
        engine.submit(Request::new(text[..length].to_vec(), 1)).unwrap();
        (0..100).find_map(|_| Some(engine.step().events().next()?.cached_tokens)).unwrap()
    };
    // The blocks at token 4,000 have long gone back to the pool.
    assert_eq!([8200, 8300, 4000].map(&mut cached), [0, 8192, 0]);
}

#[test]
fn eight_bit_keys_are_refused_where_keys_have_biases() {
    let options = Options { kv_type: KvType::Q8, ..Options::default() };
    assert!(matches!(Footprint::predict(&family("qwen2"), &options), Err(Error::InaccurateKv(KvType::Q8))));
}

#[test]
fn the_forward_pass_agrees_with_candle() {
    let odd = LlamaShape { dim: 96, heads: 6, kv_heads: 2, head_dim: 16, ffn_dim: 160, vocab: 301, ..TINY };
    let odd = Config { tied: true, ..odd.config() };
    let tokens = random_tokens(&mut Rng::with_seed(4), 300, 301);
    for (config, dtype, tolerance) in
        [(tiny().config, DType::Q8_0, 0.03), (odd.clone(), DType::F32, 0.002), (odd, DType::F16, 0.002)]
    {
        let folder = Folder::new();
        let model = folder.model(&Blueprint::uniform("test", config, dtype));
        for isa in Isa::available() {
            let error = error_against_candle(&model, &Options { isa, ..Options::default() }, &tokens);
            assert!(error < tolerance, "{dtype:?} on {isa}: {error}");
        }
    }
}
