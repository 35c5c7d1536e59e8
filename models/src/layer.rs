//! One layer of a model: the mixer that lets its tokens see each other, and its feed-forward network.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mixer {
    Attention(Attention),
    Recurrent(Recurrent),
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
    pub kv_source: KvSource,
}

/// Where an attention layer gets its keys and values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvSource {
    /// From a projection for each.
    Own,
    /// From one projection, whose result is both the keys and the values.
    KeysAsValues,
    /// From the cache of the last earlier layer of its kind, windowed or not, that stores any.
    EarlierLayer,
}

/// A mixer that keeps a state of fixed size in place of a history. Each kind starts with a short causal convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Recurrent {
    pub kind: RecurrentKind,
    /// How many tokens the convolution spans.
    pub conv_kernel: usize,
    /// The width of the values of all heads together, which is also that of the mixer's output.
    pub inner_dim: usize,
    /// Each head's state is a matrix of `key_dim` by its share of `inner_dim`. These three are 0 for a convolution alone.
    pub heads: usize,
    /// How many different queries and keys the heads share. Mamba calls them C and B.
    pub key_heads: usize,
    pub key_dim: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecurrentKind {
    /// Gated DeltaNet, as in Qwen3.5.
    DeltaRule,
    Mamba2,
    /// A gated convolution and nothing more, as in LFM2.
    Convolution,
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
            Mixer::Recurrent(_) => None,
        }
    }

    pub fn recurrent(&self) -> Option<Recurrent> {
        match self.mixer {
            Mixer::Attention(_) => None,
            Mixer::Recurrent(recurrent) => Some(recurrent),
        }
    }
}

impl Attention {
    /// As in Llama: over all tokens, with a rotary embedding and no biases.
    pub const fn plain(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            window: None,
            has_rope: true,
            has_biases: false,
            kv_source: KvSource::Own,
        }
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
        self.kv_source != KvSource::EarlierLayer
    }
}

impl Recurrent {
    pub const fn convolution(conv_kernel: usize, dim: usize) -> Self {
        Self {
            kind: RecurrentKind::Convolution,
            conv_kernel,
            inner_dim: dim,
            heads: 0,
            key_heads: 0,
            key_dim: 0,
        }
    }

    /// The channels of the convolution: queries, keys and values.
    pub fn conv_dim(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.inner_dim
    }

    pub fn value_dim(&self) -> usize {
        self.inner_dim / self.heads
    }

    /// How many of the state's floats are the convolution's last inputs. The heads' matrices follow them.
    pub fn conv_state_len(&self) -> usize {
        (self.conv_kernel - 1) * self.conv_dim()
    }

    /// The floats that one sequence keeps in one layer.
    pub fn state_len(&self) -> usize {
        self.conv_state_len() + self.inner_dim * self.key_dim
    }
}

impl FeedForward {
    pub const fn dense(dim: usize) -> Self {
        Self { dense_dim: Some(dim), experts: None }
    }
}
