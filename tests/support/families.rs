//! A small random model of each family, with what sets it apart.

use plateau_models::{Blueprint, Config, DType, Experts, Family, RopeScaling, Scales, Window, Yarn};

use super::tiny;

/// Windows are no multiple of a block, and far shorter than the tests' prompts.
pub fn families() -> Vec<Blueprint> {
    let plain = |architecture| Config { family: Family::named(architecture).unwrap(), ..tiny().config };
    let (experts, window) =
        (Some(Experts { count: 7, used: 3 }), Window { tokens: 90, full_every: 0, rope_base: None });
    let yarn = Some(Yarn { turns: [32.0, 1.0], is_rounded: true });
    let stretch = Some(RopeScaling { first_context: 128, gain: 1.2, yarn, temperature: 0.1 });
    let scales = Scales { embedding: 3.0, residual: 0.4, attention: Some(0.1), logits: 2.0, logit_cap: None };
    let local = Window { full_every: 2, rope_base: Some(500.0), ..window };
    let models = [
        ("llama", plain("llama")),
        ("mistral", Config { window: Some(window), ..plain("llama") }),
        ("mixtral", Config { experts, ..plain("llama") }),
        ("mistral3", Config { stretch, rope_scale: 4.0, ..plain("mistral3") }),
        ("qwen2", Config { has_biases: true, ..plain("qwen2") }),
        ("qwen3", plain("qwen3")),
        ("qwen3moe", Config { experts, ffn_dim: 64, ..plain("qwen3moe") }),
        ("gemma3", Config { layers: 3, window: Some(local), tied: true, ..plain("gemma3") }),
        (
            "phi3",
            Config {
                fused: [true; 2],
                rope_dims: 24,
                window: Some(Window { tokens: 20, ..window }),
                ..plain("phi3")
            },
        ),
        ("smollm3", Config { layers: 4, ..plain("smollm3") }),
        ("granite", Config { scales, ..plain("granite") }),
        ("granitemoe", Config { scales, experts, ffn_dim: 64, ..plain("granitemoe") }),
    ];
    models.map(|(name, config)| Blueprint::uniform(name, config, DType::Q8_0)).into()
}
