//! A model's hyperparameters: a list of layers, and what they have in common.

use crate::family::{Family, LLAMA};
use crate::layer::{Attention, Experts, FeedForward, Layer, Mixer, Recurrent};

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub family: &'static Family,
    pub layers: Vec<Layer>,
    /// The width of the residual stream.
    pub dim: usize,
    pub vocab: usize,
    /// The longest sequence the model was trained for.
    pub context: usize,
    pub norm_eps: f32,
    pub rope: Rope,
    /// Set if the layers with a window have a rotary embedding of their own.
    pub window_rope: Option<Rope>,
    /// Whether the output head is the embedding matrix.
    pub tied: bool,
    pub fused: Fused,
    pub scales: Scales,
    /// The width of the embedding that each token has for each layer, as in the small Gemma 4 models.
    pub per_layer_dim: Option<usize>,
    /// How many segments, such as a query and a document, an encoder has embeddings for.
    pub token_types: Option<usize>,
    /// A reranker has this in place of an output head.
    pub classifier: Option<Classifier>,
}

/// A rotary position embedding.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rope {
    pub base: f32,
    /// How many of a head's dimensions rotate.
    pub dims: usize,
    /// Positions are divided by this: for every pair, or under YaRN for those that turn slowly.
    pub factor: f32,
    pub scaling: Option<RopeScaling>,
}

/// How a model was made to reach beyond the context that it was first trained for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RopeScaling {
    pub first_context: usize,
    /// What rotated queries and keys are multiplied by.
    pub gain: f32,
    pub yarn: Option<Yarn>,
    /// Scores grow by this much with the logarithm of how many first contexts have passed.
    pub temperature: f32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Yarn {
    /// Pairs that turn more often than the first in the first context are left alone, and those that turn less
    /// often than the second are slowed in full.
    pub turns: [f32; 2],
    /// Whether the blend between them begins and ends at whole pairs.
    pub is_rounded: bool,
}

/// Which projections of one input a file stores as one tensor.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fused {
    pub qkv: bool,
    /// Those of the experts, in a layer that has any.
    pub gate_up: bool,
    pub delta_rule: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scales {
    pub embedding: f32,
    /// Of what each block adds to the residual stream.
    pub residual: f32,
    /// `None` is one over the square root of the head size.
    pub attention: Option<f32>,
    /// Logits are divided by this, and then squeezed with tanh to stay below the cap.
    pub logits: f32,
    pub logit_cap: Option<f32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Classifier {
    pub labels: usize,
    /// Whether a dense layer with tanh comes first, as in BERT.
    pub has_pooler: bool,
}

/// The sizes of a model whose layers are all alike and all as in Llama. It is the short way to write a [`Config`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LlamaShape {
    pub layers: usize,
    pub dim: usize,
    pub ffn_dim: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    pub context: usize,
}

impl Rope {
    pub const fn plain(base: f32, dims: usize) -> Self {
        Self { base, dims, factor: 1.0, scaling: None }
    }
}

impl Scales {
    pub const NONE: Self =
        Self { embedding: 1.0, residual: 1.0, attention: None, logits: 1.0, logit_cap: None };
}

impl LlamaShape {
    pub fn config(self) -> Config {
        let mixer = Mixer::Attention(Attention::plain(self.heads, self.kv_heads, self.head_dim));
        Config {
            family: &LLAMA,
            layers: vec![Layer { mixer, feed_forward: FeedForward::dense(self.ffn_dim) }; self.layers],
            dim: self.dim,
            vocab: self.vocab,
            context: self.context,
            norm_eps: 1e-5,
            rope: Rope::plain(10_000.0, self.head_dim),
            window_rope: None,
            tied: false,
            fused: Fused::default(),
            scales: Scales::NONE,
            per_layer_dim: None,
            token_types: None,
            classifier: None,
        }
    }

    /// `None` if the model's layers differ, or are not as in Llama.
    pub fn of(config: &Config) -> Option<Self> {
        let (first, &Config { dim, vocab, context, .. }) = (config.layers.first()?, config);
        let (Attention { heads, kv_heads, head_dim, .. }, ffn_dim) =
            (first.attention()?, first.feed_forward.dense_dim?);
        let shape =
            Self { layers: config.layers.len(), dim, ffn_dim, heads, kv_heads, head_dim, vocab, context };
        (shape.config().layers == config.layers).then_some(shape)
    }
}

impl Config {
    pub fn attention_layers(&self) -> impl Iterator<Item = Attention> + Clone {
        self.layers.iter().filter_map(Layer::attention)
    }

    /// A model's recurrent layers are all alike.
    pub fn recurrent_layers(&self) -> impl Iterator<Item = Recurrent> {
        self.layers.iter().filter_map(Layer::recurrent)
    }

    /// The size of the window, which is the same in all layers that have one.
    pub fn window(&self) -> Option<usize> {
        self.attention_layers().find_map(|attention| attention.window)
    }

    /// They are the same in all layers that have any.
    pub fn experts(&self) -> Option<Experts> {
        self.layers.iter().find_map(|layer| layer.feed_forward.experts)
    }

    /// The main rotary embedding, and then that of the windows if they have their own.
    pub fn ropes(&self) -> impl Iterator<Item = Rope> + use<> {
        [self.rope].into_iter().chain(self.window_rope)
    }

    /// Which of the [ropes](Self::ropes) is for this kind of layer.
    pub fn rope_index(&self, attention: &Attention) -> usize {
        usize::from(attention.window.is_some() && self.window_rope.is_some())
    }

    pub fn rope_of(&self, attention: &Attention) -> Rope {
        self.window_rope.filter(|_| attention.window.is_some()).unwrap_or(self.rope)
    }

    /// The last layer that keeps anything for later tokens.
    pub fn last_storing_layer(&self) -> usize {
        let stores = |layer: &Layer| layer.attention().is_none_or(|attention| attention.stores_kv());
        self.layers.iter().rposition(stores).unwrap_or(0)
    }

    /// Whether it predicts tokens. Encoders and rerankers do not.
    pub fn generates(&self) -> bool {
        !self.family.is_encoder() && self.classifier.is_none()
    }

    /// The same model, with `change` made to the attention of each layer that has any. It is given the layer's index.
    pub fn with_attention(mut self, change: impl Fn(usize, &mut Attention)) -> Self {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let Mixer::Attention(attention) = &mut layer.mixer {
                change(index, attention);
            }
        }
        self
    }

    /// The same model, with this network in every layer.
    pub fn with_feed_forward(mut self, feed_forward: FeedForward) -> Self {
        self.layers.iter_mut().for_each(|layer| layer.feed_forward = feed_forward);
        self
    }
}
