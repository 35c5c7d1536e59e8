//! One layer of a model: the mixer that lets its tokens see each other, and its feed-forward network.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mixer {
    Attention(Attention),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// A token attends to this many tokens, itself included. `None` if it attends to all.
    pub window: Option<usize>,
    /// Whether queries and keys get a rotary position embedding.
    pub has_rope: bool,
    /// Whether queries, keys and values have biases.
    pub has_biases: bool,
}

/// A dense network, a mixture of experts, or both. Beside experts, the dense one is the shared expert.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FeedForward {
    /// The width inside the dense network.
    pub dense_dim: Option<usize>,
    pub experts: Option<Experts>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Experts {
    pub count: usize,
    /// How many each token goes through.
    pub used: usize,
    /// The width inside each.
    pub dim: usize,
}

impl Layer {
    pub fn attention(&self) -> Option<Attention> {
        match self.mixer {
            Mixer::Attention(attention) => Some(attention),
        }
    }
}

impl Attention {
    /// As in Llama: over all tokens, with a rotary embedding and no biases.
    pub const fn plain(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self { heads, kv_heads, head_dim, window: None, has_rope: true, has_biases: false }
    }

    /// Query heads for each KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn query_dim(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_dim(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Whether it writes keys and values of its own to the cache.
    pub fn stores_kv(&self) -> bool {
        true
    }
}

impl FeedForward {
    pub const fn dense(dim: usize) -> Self {
        Self { dense_dim: Some(dim), experts: None }
    }
}
