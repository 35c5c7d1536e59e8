//! The architectures that the engine runs, each by how it differs from Llama.

use crate::layer::RecurrentKind;

/// Which two elements of a head a file's rotary embedding turns together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RopeLayout {
    Neighbours,
    /// Each element of the first half with its place in the second, as in every transformers checkpoint.
    Halves,
}

impl RopeLayout {
    /// Where an element of a head is in this layout, given its place among rotated neighbours.
    pub fn place(self, element: usize, rope_dims: usize) -> usize {
        match self {
            Self::Halves if element < rope_dims => element / 2 + element % 2 * (rope_dims / 2),
            _ => element,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// In its form with tanh.
    Gelu,
    Sigmoid,
    /// gpt-oss's: a steeper SiLU of a gate that is capped at 7, times 1 more than a value that is kept within ±7.
    ClampedSilu,
    /// GELU by the error function. A network with this one has no gate.
    ExactGelu,
}

/// Where a layer normalises. A block is its mixer, or its feed-forward network.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Norms {
    /// An RMS norm on the input of each block.
    Before,
    /// And another on what the block adds to the residual stream.
    BeforeAndAfter,
    /// A layer norm on the residual stream itself, after each block.
    OfResidual,
}

/// What a file does not say, because llama.cpp knows it from the architecture's name.
#[derive(Debug, PartialEq, Eq)]
pub struct Family {
    pub architecture: &'static str,
    /// Its names in a config.json.
    pub(crate) model_types: &'static [&'static str],
    pub rope_layout: RopeLayout,
    pub activation: Activation,
    pub norms: Norms,
    /// An RMS norm on each head of the queries and the keys.
    pub(crate) has_head_norms: bool,
    /// Whether the embedding is multiplied by the square root of its width.
    pub(crate) scales_embedding: bool,
    /// Whether a checkpoint stores how far each weight of a norm is from 1.
    pub(crate) has_zero_centred_norms: bool,
    /// In a model with a window, every Nth layer uses full attention. `None` if no layer does.
    pub(crate) full_attention_every: Option<usize>,
    /// Whether the layers with a window have a rotary embedding of their own, which is never scaled.
    pub(crate) has_window_rope: bool,
    /// Every Nth layer has no rotary embedding. `None` if all have one.
    pub(crate) no_rope_every: Option<usize>,
    /// The names in a file of the norm before the feed-forward network, and of the last norm.
    pub(crate) ffn_norm_name: &'static str,
    pub(crate) output_norm_name: &'static str,
    /// The mixer of the layers that have no attention.
    pub(crate) recurrent: Option<RecurrentKind>,
    /// Whether sigmoid gates scale the output of attention, and that of a shared expert.
    pub(crate) has_output_gates: bool,
    /// Whether each head of the values is normalised, with no weights.
    pub has_value_norms: bool,
    /// Whether learned factors scale each layer's output, each expert's, and the router's input. The experts and the
    /// dense network beside them then have norms of their own.
    pub(crate) has_learned_scales: bool,
    /// A learned score in each head's softmax, which belongs to no token.
    pub(crate) has_sinks: bool,
    /// Whether attention's output and the feed-forward network, its router too, have biases.
    pub(crate) has_output_biases: bool,
}

pub(crate) const LLAMA: Family = Family {
    architecture: "llama",
    model_types: &["llama", "mistral", "mixtral"],
    rope_layout: RopeLayout::Neighbours,
    activation: Activation::Silu,
    norms: Norms::Before,
    has_head_norms: false,
    scales_embedding: false,
    has_zero_centred_norms: false,
    full_attention_every: None,
    has_window_rope: false,
    no_rope_every: None,
    ffn_norm_name: "ffn_norm.weight",
    output_norm_name: "output_norm.weight",
    recurrent: None,
    has_output_gates: false,
    has_value_norms: false,
    has_learned_scales: false,
    has_sinks: false,
    has_output_biases: false,
};

const QWEN2: Family =
    Family { architecture: "qwen2", model_types: &["qwen2"], rope_layout: RopeLayout::Halves, ..LLAMA };
const QWEN3: Family =
    Family { architecture: "qwen3", model_types: &["qwen3"], has_head_norms: true, ..QWEN2 };
const QWEN35: Family = Family {
    architecture: "qwen35",
    model_types: &["qwen3_5_text", "qwen3_5"],
    has_zero_centred_norms: true,
    ffn_norm_name: "post_attention_norm.weight",
    recurrent: Some(RecurrentKind::DeltaRule),
    has_output_gates: true,
    ..QWEN3
};
const GEMMA3: Family = Family {
    architecture: "gemma3",
    model_types: &["gemma3_text", "gemma3"],
    activation: Activation::Gelu,
    norms: Norms::BeforeAndAfter,
    scales_embedding: true,
    has_zero_centred_norms: true,
    full_attention_every: Some(6),
    has_window_rope: true,
    ..QWEN3
};

static FAMILIES: &[Family] = &[
    LLAMA,
    Family { architecture: "mistral3", model_types: &["ministral3"], ..LLAMA },
    Family { architecture: "smollm3", model_types: &["smollm3"], no_rope_every: Some(4), ..LLAMA },
    Family { architecture: "granite", model_types: &["granite"], ..LLAMA },
    Family { architecture: "granitemoe", model_types: &["granitemoe"], ..LLAMA },
    Family {
        architecture: "granitehybrid",
        model_types: &["granitemoehybrid"],
        recurrent: Some(RecurrentKind::Mamba2),
        ..LLAMA
    },
    Family { architecture: "phi3", model_types: &["phi3"], ..QWEN2 },
    QWEN2,
    QWEN3,
    Family { architecture: "qwen3moe", model_types: &["qwen3_moe"], ..QWEN3 },
    QWEN35,
    Family { architecture: "qwen35moe", model_types: &["qwen3_5_moe_text", "qwen3_5_moe"], ..QWEN35 },
    Family {
        architecture: "lfm2",
        model_types: &["lfm2"],
        output_norm_name: "token_embd_norm.weight",
        recurrent: Some(RecurrentKind::Convolution),
        ..QWEN3
    },
    GEMMA3,
    Family {
        architecture: "gemma4",
        model_types: &["gemma4_text", "gemma4"],
        has_zero_centred_norms: false,
        has_value_norms: true,
        has_learned_scales: true,
        ..GEMMA3
    },
    Family {
        architecture: "gpt-oss",
        model_types: &["gpt_oss"],
        activation: Activation::ClampedSilu,
        full_attention_every: Some(2),
        ffn_norm_name: "post_attention_norm.weight",
        has_sinks: true,
        has_output_biases: true,
        ..QWEN2
    },
    Family {
        architecture: "bert",
        model_types: &["bert", "xlm-roberta", "roberta"],
        activation: Activation::ExactGelu,
        norms: Norms::OfResidual,
        no_rope_every: Some(1),
        has_output_biases: true,
        ..QWEN2
    },
    Family { architecture: "nomic-bert", model_types: &["nomic_bert"], norms: Norms::OfResidual, ..QWEN2 },
];

/// Whether the layer with this index is the last of a period.
pub(crate) fn ends_period(index: usize, period: Option<usize>) -> bool {
    period.is_some_and(|period| (index + 1).is_multiple_of(period))
}

impl Family {
    /// Whether each token attends to the later ones too.
    pub fn is_encoder(&self) -> bool {
        self.norms == Norms::OfResidual
    }

    /// Whether YaRN's blend begins and ends at whole pairs, where a file does not say.
    pub(crate) fn rounds_yarn(&self) -> bool {
        self.architecture != "gpt-oss"
    }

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
