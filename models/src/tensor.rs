//! What a tensor is for, and how the forward pass sees it.

use crate::family::RopeLayout;
use crate::gguf::{self, TensorEntry};
use crate::layer::RecurrentKind;
use crate::{Bytes, Config, DType};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Embedding,
    PositionEmbedding,
    TypeEmbedding,
    EmbeddingNorm,
    /// Each layer gets an input of its own: a row of this table, plus a projection of the token's embedding.
    PerLayerEmbedding,
    PerLayerProjection,
    PerLayerProjectionNorm,
    /// The norm before the mixer, of any kind.
    AttentionNorm,
    /// The next three in one.
    Qkv,
    Query,
    Key,
    Value,
    /// What the output of attention, or of a recurrent mixer, is multiplied by.
    OutputGate,
    QueryNorm,
    KeyNorm,
    Sinks,
    /// Several of a recurrent mixer's projections in one.
    RecurrentInputs,
    ConvInput,
    /// What the convolution's input is multiplied by.
    InputGate,
    /// The next two in one.
    HeadGates,
    /// For each head, how strongly a token is written to the state, and how much time passes with it.
    WriteStrength,
    TimeStep,
    Convolution,
    /// The logarithm of what is left of each head's state after a unit of time.
    DecayRate,
    /// How much of each head's input goes straight to its output.
    Skip,
    RecurrentNorm,
    /// The projection that ends the mixer, of any kind.
    AttentionOutput,
    PostAttentionNorm,
    FfnNorm,
    /// The next two in one.
    GateUp,
    Gate,
    Up,
    Down,
    SharedExpertGate,
    SharedExpertOutputNorm,
    RouterNorm,
    Router,
    ExpertInputNorm,
    /// The next two in one.
    ExpertGateUp,
    ExpertGate,
    ExpertUp,
    ExpertDown,
    ExpertScales,
    ExpertOutputNorm,
    PostFfnNorm,
    PerLayerGate,
    PerLayerOutput,
    PerLayerOutputNorm,
    LayerScale,
    OutputNorm,
    Pooler,
    Classifier,
    Output,
}

use Role::*;

impl Role {
    pub const COUNT: usize = Output as usize + 1;

    pub fn is_norm(self) -> bool {
        matches!(
            self,
            AttentionNorm
                | QueryNorm
                | KeyNorm
                | PostAttentionNorm
                | FfnNorm
                | PostFfnNorm
                | OutputNorm
                | RecurrentNorm
                | PerLayerProjectionNorm
                | PerLayerOutputNorm
                | RouterNorm
                | ExpertInputNorm
                | ExpertOutputNorm
                | SharedExpertOutputNorm
                | EmbeddingNorm
        )
    }

    /// Whether its rows are looked up, and not multiplied.
    pub fn is_lookup_table(self) -> bool {
        matches!(self, Embedding | PerLayerEmbedding | PositionEmbedding | TypeEmbedding)
    }

    /// Whether it is a small matrix that files do not quantise.
    fn stays_f32(self) -> bool {
        matches!(self, Router | SharedExpertGate | PositionEmbedding | TypeEmbedding | Pooler | Classifier)
    }

    /// The part of the model that it belongs to, as reports group weights.
    pub fn part(self) -> &'static str {
        match self {
            _ if self.is_norm() => "norms",
            _ if self < AttentionNorm => "embedding",
            _ if self < FfnNorm => "attention",
            _ if self < OutputNorm => "feed-forward",
            _ => "output head",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TensorSpec {
    pub role: Role,
    /// Whether it is the bias that goes with the weights of that role.
    pub is_bias: bool,
    pub layer: Option<usize>,
    /// The name in a GGUF file of the weights of that role, without the layer's prefix.
    pub weights_name: &'static str,
    pub dtype: DType,
    /// Of each expert, if there are several matrices.
    pub rows: usize,
    pub cols: usize,
    pub experts: Option<usize>,
}

/// A tensor as the forward pass uses it, which in a file may be part of a larger one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Part {
    pub spec: TensorSpec,
    pub(crate) whole: TensorSpec,
    first_row: usize,
    /// Set if runs of this many rows alternate with those of another part.
    alternates_every: Option<usize>,
}

impl TensorSpec {
    /// A matrix of outputs by inputs, outside any layer.
    pub fn matrix(role: Role, weights_name: &'static str, [rows, cols]: [usize; 2], dtype: DType) -> Self {
        Self { role, is_bias: false, layer: None, weights_name, dtype, rows, cols, experts: None }
    }

    /// As a converter stores it: a matrix as `dtype`, or as F16 if its rows do not fill blocks, and the rest as F32.
    pub fn stored_as(self, dtype: DType) -> Self {
        let dtype = match () {
            _ if self.is_vector() || self.role.stays_f32() => DType::F32,
            _ if self.cols.is_multiple_of(dtype.block_size()) => dtype,
            _ => DType::F16,
        };
        Self { dtype, ..self }
    }

    /// Whether it is applied element by element, and so is held as plain floats.
    pub fn is_vector(&self) -> bool {
        self.is_bias
            || self.role.is_norm()
            || matches!(self.role, Convolution | DecayRate | Skip)
            || matches!(self.role, ExpertScales | LayerScale)
            || self.role == Sinks
    }

    /// How many vectors it is held as, and their length. There is one for each expert, or for each tap of a convolution.
    pub fn vectors(&self) -> (usize, usize) {
        match self.role {
            Convolution if !self.is_bias => (self.cols, self.rows),
            ExpertGate | ExpertUp | ExpertDown => (self.rows, self.cols),
            _ => (1, self.rows * self.cols),
        }
    }

    /// The tensor's name in a GGUF file.
    pub fn name(&self) -> String {
        let name = self.weights_name.replace(".weight", if self.is_bias { ".bias" } else { ".weight" });
        self.layer.map_or_else(String::new, |layer| format!("blk.{layer}.")) + &name
    }

    /// Of all its experts.
    pub fn all_rows(&self) -> usize {
        self.rows * self.experts.unwrap_or(1)
    }

    /// Its size in a GGUF file.
    pub fn bytes(&self) -> Bytes {
        Bytes((self.all_rows() * gguf::row_bytes(self.dtype, self.cols)) as u64)
    }

    pub fn entry(&self) -> TensorEntry {
        TensorEntry {
            name: self.name(),
            dtype: self.dtype,
            rows: self.rows,
            cols: self.cols,
            matrices: self.experts,
        }
    }

    /// Where one of its outputs is in `layout`, given its place among rotated neighbours.
    pub(crate) fn place_in(&self, layout: RopeLayout, config: &Config, output: usize) -> usize {
        let attention = self.layer.and_then(|layer| config.layers[layer].attention());
        attention.filter(|_| matches!(self.role, Query | Key | QueryNorm | KeyNorm)).map_or(
            output,
            |attention| {
                let element = output % attention.head_dim;
                output - element + layout.place(element, config.rope_of(&attention).dims)
            },
        )
    }

    pub(crate) fn parts(self, config: &Config) -> Vec<Part> {
        let (mut parts, mut first_row) = (Vec::new(), 0);
        for (role, rows) in self.stacked(config) {
            let part =
                Part { spec: Self { role, rows, ..self }, whole: self, first_row, alternates_every: None };
            first_row += rows;
            // Each head's gate follows its query.
            if role == Query && config.family.has_output_gates {
                let attention = self.layer.and_then(|layer| config.layers[layer].attention());
                let head_dim = attention.expect("only attention has queries").head_dim;
                parts.extend([(Query, 0), (OutputGate, head_dim)].map(|(role, offset)| Part {
                    spec: Self { role, rows: rows / 2, ..self },
                    first_row: part.first_row + offset,
                    alternates_every: Some(head_dim),
                    ..part
                }));
                continue;
            }
            parts.push(part);
        }
        parts
    }

    /// The roles that follow each other in its rows, and the rows of each.
    fn stacked(&self, config: &Config) -> Vec<(Role, usize)> {
        let (layer, half) = (self.layer.map(|layer| config.layers[layer]), self.rows / 2);
        match self.role {
            GateUp => vec![(Gate, half), (Up, half)],
            ExpertGateUp => vec![(ExpertGate, half), (ExpertUp, half)],
            Qkv => {
                let keys = layer.and_then(|layer| layer.attention()).expect("it is of attention").kv_dim();
                vec![(Query, self.rows - 2 * keys), (Key, keys), (Value, keys)]
            }
            HeadGates => vec![(WriteStrength, half), (TimeStep, half)],
            RecurrentInputs => {
                let mixer = layer.and_then(|layer| layer.recurrent()).expect("it is of a recurrent layer");
                let (input, gate) = ((ConvInput, mixer.conv_dim()), (OutputGate, mixer.inner_dim));
                match mixer.kind {
                    RecurrentKind::DeltaRule => vec![input, gate],
                    RecurrentKind::Mamba2 => vec![gate, input, (TimeStep, mixer.heads)],
                    RecurrentKind::Convolution => vec![(InputGate, mixer.inner_dim), gate, input],
                }
            }
            role => vec![(role, self.rows)],
        }
    }
}

impl Part {
    /// Which row of the whole tensor one of its rows is.
    pub(crate) fn row_in_whole(&self, row: usize) -> usize {
        self.first_row + row + self.alternates_every.map_or(0, |run| row / run * run)
    }
}
