//! The architectures that the engine runs, each by how it differs from Llama.

/// Which two elements of a head a file's rotary embedding turns together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RopeLayout {
    Neighbours,
    /// Each element of the first half with its place in the second, as in every transformers checkpoint.
    Halves,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// In its form with tanh.
    Gelu,
}

/// What a file does not say, because llama.cpp knows it from the architecture's name.
#[derive(Debug, PartialEq, Eq)]
pub struct Family {
    pub architecture: &'static str,
    /// Its names in a config.json.
    pub(crate) model_types: &'static [&'static str],
    pub rope_layout: RopeLayout,
    pub activation: Activation,
    /// An RMS norm on each head of the queries and the keys.
    pub has_head_norms: bool,
    /// One on what attention and the feed-forward network add to the residual stream.
    pub has_post_norms: bool,
    /// Whether the embedding is multiplied by the square root of its width.
    pub(crate) scales_embedding: bool,
    /// Of so many layers, the last has no window, and the last has no rotation. 0 is none.
    pub(crate) full_every: usize,
    pub(crate) unrotated_every: usize,
}

pub(crate) const LLAMA: Family = Family {
    architecture: "llama",
    model_types: &["llama", "mistral", "mixtral"],
    rope_layout: RopeLayout::Neighbours,
    activation: Activation::Silu,
    has_head_norms: false,
    has_post_norms: false,
    scales_embedding: false,
    full_every: 0,
    unrotated_every: 0,
};

const QWEN2: Family =
    Family { architecture: "qwen2", model_types: &["qwen2"], rope_layout: RopeLayout::Halves, ..LLAMA };
const QWEN3: Family =
    Family { architecture: "qwen3", model_types: &["qwen3"], has_head_norms: true, ..QWEN2 };

static FAMILIES: [Family; 10] = [
    LLAMA,
    Family { architecture: "mistral3", model_types: &["ministral3"], ..LLAMA },
    Family { architecture: "smollm3", model_types: &["smollm3"], unrotated_every: 4, ..LLAMA },
    Family { architecture: "granite", model_types: &["granite"], ..LLAMA },
    Family { architecture: "granitemoe", model_types: &["granitemoe"], ..LLAMA },
    Family { architecture: "phi3", model_types: &["phi3"], ..QWEN2 },
    QWEN2,
    QWEN3,
    Family { architecture: "qwen3moe", model_types: &["qwen3_moe"], ..QWEN3 },
    Family {
        architecture: "gemma3",
        model_types: &["gemma3_text", "gemma3"],
        activation: Activation::Gelu,
        has_post_norms: true,
        scales_embedding: true,
        full_every: 6,
        ..QWEN3
    },
];

impl Family {
    pub fn named(architecture: &str) -> crate::Result<&'static Self> {
        let family = FAMILIES.iter().find(|family| family.architecture == architecture);
        family.ok_or_else(|| unknown(architecture, FAMILIES.iter().map(|family| family.architecture)))
    }

    pub(crate) fn of_checkpoint(model_type: &str) -> crate::Result<&'static Self> {
        let family = FAMILIES.iter().find(|family| family.model_types.contains(&model_type));
        family.ok_or_else(|| {
            unknown(model_type, FAMILIES.iter().flat_map(|family| family.model_types).copied())
        })
    }
}

fn unknown(name: &str, known: impl Iterator<Item = &'static str>) -> crate::Error {
    crate::error::unsupported!(
        "the architecture {name:?} is not supported; these are: {}",
        Vec::from_iter(known).join(", ")
    )
}
