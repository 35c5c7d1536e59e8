//! A small model of each family, with what sets that family apart.

use crate::{
    Classifier, Config, Experts, Family, FeedForward, Fused, KvSource, LlamaShape, Mixer, Recurrent,
    RecurrentKind, Rope, RopeScaling, Scales, Yarn,
};

/// It is no multiple of a block of the KV cache, and far shorter than a usual prompt.
const WINDOW: usize = 90;
const EXPERTS: Experts = Experts { count: 7, used: 3, dim: 64 };
const ONLY_EXPERTS: FeedForward = FeedForward { dense_dim: None, experts: Some(EXPERTS) };
const WITH_SHARED_EXPERT: FeedForward = FeedForward { dense_dim: Some(96), experts: Some(EXPERTS) };
const GRANITE: Scales =
    Scales { embedding: 3.0, residual: 0.4, attention: Some(0.1), logits: 2.0, logit_cap: None };

/// Each has a name, and about the sizes of `shape`, whose heads must be of 32.
pub fn tiny_families(shape: LlamaShape) -> Vec<(&'static str, Config)> {
    let deep = |architecture, layers| Config {
        family: Family::named(architecture).expect("a known family"),
        ..LlamaShape { layers, ..shape }.config()
    };
    let plain = |architecture| deep(architecture, shape.layers);
    let windowed = |config: Config, tokens| config.with_attention(|_, layer| layer.window = Some(tokens));
    let alternating = |config: Config| {
        config.with_attention(|index, layer| layer.window = (index % 2 == 0).then_some(WINDOW))
    };
    let yarn = |is_rounded, temperature| {
        let yarn = Some(Yarn { turns: [32.0, 1.0], is_rounded });
        let scaling = Some(RopeScaling { first_context: 128, gain: 1.2, yarn, temperature });
        Rope { factor: 4.0, scaling, ..shape.config().rope }
    };
    let gemma = |architecture, layers| Config {
        window_rope: Some(Rope::plain(500.0, shape.head_dim)),
        tied: true,
        ..alternating(deep(architecture, layers))
    };
    let fused = Fused { qkv: true, gate_up: true, ..Fused::default() };
    vec![
        ("mistral", windowed(plain("llama"), WINDOW)),
        ("mixtral", plain("llama").with_feed_forward(ONLY_EXPERTS)),
        ("mistral3", Config { rope: yarn(true, 0.1), ..plain("mistral3") }),
        ("qwen2", plain("qwen2").with_attention(|_, layer| layer.has_biases = true)),
        ("qwen3", plain("qwen3")),
        ("qwen3moe", plain("qwen3moe").with_feed_forward(ONLY_EXPERTS)),
        ("gemma3", gemma("gemma3", 3)),
        ("phi3", Config { fused, rope: Rope::plain(10_000.0, 24), ..windowed(plain("phi3"), 20) }),
        ("smollm3", deep("smollm3", 4).with_attention(|index, layer| layer.has_rope = index != 3)),
        ("granite", Config { scales: GRANITE, ..plain("granite") }),
        ("granitemoe", Config { scales: GRANITE, ..plain("granitemoe").with_feed_forward(ONLY_EXPERTS) }),
        ("qwen35", qwen35(deep("qwen35", 3), true)),
        ("qwen35moe", qwen35(plain("qwen35moe").with_feed_forward(WITH_SHARED_EXPERT), false)),
        ("lfm2", hybrid(deep("lfm2", 3), Recurrent::convolution(3, shape.dim))),
        ("granitehybrid", granite_hybrid(deep("granitehybrid", 3))),
        ("gemma4", Config { per_layer_dim: Some(32), ..gemma_4(gemma("gemma4", 4), 2, KvSource::Own) }),
        (
            "gemma4moe",
            gemma_4(gemma("gemma4", 2).with_feed_forward(WITH_SHARED_EXPERT), 2, KvSource::KeysAsValues),
        ),
        (
            "gpt-oss",
            Config {
                rope: yarn(false, 0.0),
                ..alternating(plain("gpt-oss"))
                    .with_feed_forward(ONLY_EXPERTS)
                    .with_attention(|_, layer| layer.has_biases = true)
            },
        ),
        ("bert", bert(plain("bert"))),
        (
            "bert-reranker",
            Config { classifier: Some(Classifier { labels: 1, has_pooler: true }), ..bert(plain("bert")) },
        ),
        (
            "nomic-bert",
            Config {
                token_types: Some(2),
                context: 2048,
                fused: Fused { qkv: true, ..Fused::default() },
                ..plain("nomic-bert")
            },
        ),
    ]
}

/// Only its second layer keeps its attention.
fn hybrid(mut config: Config, mixer: Recurrent) -> Config {
    for (_, layer) in config.layers.iter_mut().enumerate().filter(|(index, _)| *index != 1) {
        layer.mixer = Mixer::Recurrent(mixer);
    }
    config
}

fn qwen35(config: Config, is_fused: bool) -> Config {
    let mixer = Recurrent {
        kind: RecurrentKind::DeltaRule,
        conv_kernel: 4,
        inner_dim: 128,
        heads: 4,
        key_heads: 2,
        key_dim: 32,
    };
    let fused = Fused { delta_rule: is_fused, ..Fused::default() };
    Config { fused, rope: Rope::plain(10_000.0, 8), ..hybrid(config, mixer) }
}

fn granite_hybrid(config: Config) -> Config {
    let inner_dim = 2 * config.dim;
    let mixer = Recurrent {
        kind: RecurrentKind::Mamba2,
        conv_kernel: 4,
        inner_dim,
        heads: 4,
        key_heads: 1,
        key_dim: 16,
    };
    let config = hybrid(config, mixer).with_feed_forward(WITH_SHARED_EXPERT);
    Config { scales: GRANITE, ..config.with_attention(|_, layer| layer.has_rope = false) }
}

/// The first `storing` layers have keys and values of their own. Those without a window get them from `source`.
fn gemma_4(config: Config, storing: usize, source: KvSource) -> Config {
    let config = config.with_attention(|index, layer| {
        if layer.window.is_none() {
            (layer.kv_heads, layer.head_dim, layer.kv_source) = (1, 64, source);
        }
        if index >= storing {
            layer.kv_source = KvSource::EarlierLayer;
        }
    });
    let scales = Scales { attention: Some(0.2), logit_cap: Some(30.0), ..config.scales };
    Config { rope: Rope::plain(1e6, 64), scales, ..config }
}

fn bert(config: Config) -> Config {
    let config = config.with_attention(|_, layer| {
        (layer.kv_heads, layer.has_rope, layer.has_biases) = (layer.heads, false, true)
    });
    Config { token_types: Some(2), context: 2048, ..config }
}
