//! What the GPU computes: the same as the CPU, and the same to the bit in any company.

use std::path::Path;

use fastrand::Rng;
use plateau_engine::{Device, Engine, Options, Request};
use plateau_models::gguf::{self, Gguf, TensorEntry};
use plateau_models::synthetic::TINY;
use plateau_models::{Blueprint, Config, DType, LlamaShape, Rope, RopeScaling, TokenId, Yarn};

use crate::on_gpu;
use crate::requests::{any_request, model_of, tiny_model, transcripts};
use crate::support::{Folder, logits, random_tokens, relative_error};

/// Of each row of logits, relative to its spread. Nearly all of the difference is the CPU's rounding of activations to
/// 8 bits. Against the same weights as f32, which the CPU multiplies without rounding, the second bound holds.
const TOLERANCE: f32 = 0.05;
const TOLERANCE_AGAINST_F32: f32 = 0.004;

/// Every head size, groups that do not divide a tile, and sizes that fill no tile or round of warps.
pub fn shapes() -> [Blueprint; 4] {
    let yarn = Some(Yarn { turns: [32.0, 1.0], is_rounded: true });
    let scaling = Some(RopeScaling { first_context: 64, gain: 1.2, yarn, temperature: 0.0 });
    let rope = Rope { factor: 4.0, scaling, ..Rope::plain(10_000.0, 24) };
    let configs = [
        TINY.config(),
        Config {
            tied: true,
            ..LlamaShape { dim: 96, ffn_dim: 352, heads: 3, kv_heads: 1, head_dim: 64, ..TINY }.config()
        },
        LlamaShape { dim: 160, heads: 2, kv_heads: 2, head_dim: 128, vocab: 531, layers: 1, ..TINY }.config(),
        Config { rope, ..LlamaShape { heads: 20, kv_heads: 1, layers: 1, ..TINY }.config() },
    ];
    configs.map(|config| Blueprint::uniform("shape", config, DType::Q8_0))
}

/// The same model, with its weights dequantised by candle.
fn as_f32(blueprint: &Blueprint, file: &Path) -> Vec<u8> {
    let (Gguf { metadata, tensors }, mut bytes) = (Gguf::open(file).unwrap(), Vec::new());
    let entries = Vec::from_iter(
        blueprint.tensors.iter().map(|spec| TensorEntry { dtype: DType::F32, ..spec.entry() }),
    );
    let row = |tensor: usize, row: usize| {
        let info = tensors.get(&entries[tensor].name).unwrap();
        let encoded = tensors.data(info).chunks(gguf::row_bytes(info.dtype, info.cols)).nth(row).unwrap();
        gguf::quantize(DType::F32, &gguf::dequantize(info.dtype, encoded))
    };
    gguf::write(&mut bytes, &metadata, &entries, row).unwrap();
    bytes
}

/// Asserts both tolerances for every token of a prompt of this length.
pub fn assert_agrees_with_the_cpu(blueprint: &Blueprint, length: usize) {
    let (folder, tokens) =
        (Folder::new(), random_tokens(&mut Rng::with_seed(1), length, blueprint.config.vocab));
    let (options, file) = (on_gpu().sized_for(1, length + 1), folder.model(blueprint));
    let found = logits(&file, &options, &tokens);
    for (file, tolerance) in
        [(folder.write("f32.gguf", as_f32(blueprint, &file)), TOLERANCE_AGAINST_F32), (file, TOLERANCE)]
    {
        let expected = logits(&file, &Options { device: Device::Cpu, ..options.clone() }, &tokens);
        let errors = Vec::from_iter(found.iter().zip(&expected).map(|(a, b)| relative_error(a, b)));
        let worst = errors.iter().copied().max_by(f32::total_cmp).unwrap();
        println!("{length} tokens: the worst error is {worst:.5}, and the tolerance {tolerance}");
        assert!(
            errors.len() == length && errors.iter().all(|error| *error < tolerance),
            "{:?}",
            blueprint.config
        );
    }
}

/// Runs `count` random requests a token at a time, and then in several kinds of batch.
pub fn assert_bit_identical(blueprint: &Blueprint, count: usize, longest: usize, most_tokens: usize) {
    let (model, mut rng) = (model_of(blueprint), Rng::with_seed(2));
    let requests = (0..count).map(|number| any_request(&mut rng, number, longest));
    let whole_mask =
        |mask: &[u32]| mask.iter().cycle().take(blueprint.config.vocab.div_ceil(32)).copied().collect();
    let requests = Vec::from_iter(requests.map(|request| Request {
        max_tokens: request.max_tokens.min(most_tokens),
        mask: request.mask.as_deref().map(whole_mask),
        ..request
    }));
    let unshared =
        Vec::from_iter(requests.iter().map(|request| Request { reuse_prefix: false, ..request.clone() }));
    let (roomy, tight) = (count * (longest + 192), longest + 192);
    let alone = Options { sequences: 1, batch_tokens: 1, pool_tokens: tight, draft_max: 0, ..on_gpu() };
    let expected = transcripts(&model, &alone, &unshared, &mut rng);
    assert!(expected.iter().all(|transcript| !transcript.is_empty()));
    for (sequences, batch_tokens, pool_tokens) in [(count, 240, roomy), (3, 29, roomy), (count, 100, tight)] {
        let options = Options { sequences, batch_tokens, pool_tokens, ..on_gpu() };
        assert!(transcripts(&model, &options, &requests, &mut rng) == expected, "{options:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn logits_agree_with_the_cpu() {
    shapes()
        .iter()
        .zip([600, 140, 140, 70])
        .for_each(|(shape, length)| assert_agrees_with_the_cpu(shape, length));
}

#[test]
#[ignore = "needs a GPU"]
fn embeddings_agree_with_the_cpu() {
    let (model, mut rng) = (tiny_model(), Rng::with_seed(3));
    let requests = Vec::from_iter(
        [0, 1, 4].map(|number| Request { max_tokens: 2, ..any_request(&mut rng, number, 60) }),
    );
    let [found, expected] =
        [on_gpu(), Options::default()].map(|options| transcripts(&model, &options, &requests, &mut rng));
    for request in [0, 2] {
        let [found, expected] = [&found, &expected]
            .map(|all| Vec::from_iter(all[request][0].1.iter().copied().map(f32::from_bits)));
        assert!(relative_error(&found, &expected) < TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn logits_are_bit_identical_alone_or_batched() {
    assert_bit_identical(&shapes()[1], 5, 120, 6);
}

#[test]
#[ignore = "needs a GPU"]
fn a_draft_model_changes_no_answer() {
    let (model, options) = (tiny_model(), on_gpu().sized_for(1, 64));
    let answer = |mut engine: Engine| {
        let mut request =
            Request { ignore_end: true, ..Request::new(random_tokens(&mut Rng::with_seed(4), 9, 512), 20) };
        request.sampling.logit_bias = vec![(TokenId(400), 60.0)];
        engine.submit(request).unwrap();
        let (mut rows, mut accepted) = (Vec::new(), 0);
        while !engine.is_idle() {
            let step = engine.step();
            accepted += step.accepted_tokens;
            rows.extend(step.events().map(|event| event.logits.to_vec()));
        }
        (rows, accepted)
    };
    let (expected, _) = answer(Engine::new(&model, &Options { draft_max: 0, ..options.clone() }).unwrap());
    let (found, accepted) = answer(Engine::with_draft(&model, Some(&model), &options).unwrap());
    assert!(found == expected && accepted > 0);
}
