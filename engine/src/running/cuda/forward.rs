//! The forward pass, as the kernels that are launched for it.

use std::f32::consts::LOG2_E;

use plateau_models::{LlamaShape, Role};

use super::driver::{Arguments, DevicePointer, Grid, Kernel, Stream};
use super::layout::{
    ATTENTION_WARPS, Attention, Embedding, KvCache, Norm, PRODUCT_WARPS, Product, Step, TILE_ROWS, WARP,
};
use super::weights::Weights;
use crate::error::Result;
use crate::running::profile::Op;

const EMBED: Kernel<(Step, Embedding)> = Kernel::named(c"embed");
const NORMALIZE: Kernel<(Step, Norm)> = Kernel::named(c"normalize");
const ROTATE_AND_STORE: Kernel<(Step, KvCache)> = Kernel::named(c"rotate_and_store");
const MERGE_ATTENTION: Kernel<(Step,)> = Kernel::named(c"merge_attention");
const ACTIVATE: Kernel<(Step,)> = Kernel::named(c"activate");

/// A variant of the product, and how much of the result one of its thread blocks computes.
struct ProductKernel {
    kernel: Kernel<(Step, Product)>,
    weight_tiles: usize,
    tokens: usize,
}

const PRODUCTS: [ProductKernel; 4] = [
    ProductKernel { kernel: Kernel::named(c"product_8"), weight_tiles: 1, tokens: 8 },
    ProductKernel { kernel: Kernel::named(c"product_16"), weight_tiles: 2, tokens: 16 },
    ProductKernel { kernel: Kernel::named(c"product_32"), weight_tiles: 2, tokens: 32 },
    ProductKernel { kernel: Kernel::named(c"product_64"), weight_tiles: 4, tokens: 64 },
];

/// Attention's tasks are spread over this many thread blocks for each multiprocessor. That is several times what run at
/// once, so that tasks of unequal length even out.
const ATTENTION_BLOCKS: usize = 8;
const MOST_THREADS: usize = 1024;
const STORE_THREADS: usize = 256;

pub fn attention_kernel(head_dim: usize) -> Option<Kernel<(Step, Attention)>> {
    match head_dim {
        32 => Some(Kernel::named(c"attend_32")),
        64 => Some(Kernel::named(c"attend_64")),
        128 => Some(Kernel::named(c"attend_128")),
        _ => None,
    }
}

/// Where everything that a step uses is on the GPU.
pub struct Forward {
    pub shape: LlamaShape,
    pub norm_eps: f32,
    pub weights: Weights,
    /// One for each layer.
    pub caches: Vec<KvCache>,
    pub step: Step,
    /// For each rotated pair, its turns from one position to the next, as `f64`.
    pub turns: DevicePointer,
    pub rope_gain: f32,
    pub logits: DevicePointer,
    /// The floats from one row of logits to the next, and how many rows there are.
    pub logit_stride: usize,
    pub most_outputs: usize,
}

/// Where a product's result goes.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    Projected,
    AddedToResidual,
    Logits,
}

/// One pass, which serves any batch of up to `rows` rows.
struct Pass<'a> {
    forward: &'a Forward,
    stream: &'a Stream,
    rows: usize,
    launched: &'a mut dyn FnMut(Op) -> Result<()>,
}

impl Forward {
    /// Queues the kernels for a batch of up to `rows` rows. `launched` is called after each, with the kind of its work.
    pub fn launch(
        &self,
        stream: &Stream,
        rows: usize,
        launched: &mut dyn FnMut(Op) -> Result<()>,
    ) -> Result<()> {
        let mut pass = Pass { forward: self, stream, rows, launched };
        pass.embed()?;
        for layer in 0..self.shape.layers {
            pass.attend(layer)?;
            pass.feed_forward(layer)?;
        }
        pass.normalize(None, Role::OutputNorm)?;
        pass.multiply(Op::Logits, None, &[Role::Output], Target::Logits)
    }
}

impl Pass<'_> {
    fn embed(&mut self) -> Result<()> {
        let Forward { shape, weights, step, turns, rope_gain, .. } = self.forward;
        let embedding = Embedding {
            weights: weights.matrix(None, &[Role::Embedding]).start,
            turns: *turns,
            gain: *rope_gain,
        };
        self.launch(Op::Embed, &EMBED, self.row_blocks(shape.dim), (*step, embedding))
    }

    fn attend(&mut self, layer: usize) -> Result<()> {
        let LlamaShape { heads, kv_heads, head_dim, .. } = self.forward.shape;
        let (step, cache) = (self.forward.step, self.forward.caches[layer]);
        self.normalize(Some(layer), Role::AttentionNorm)?;
        self.multiply(Op::Qkv, Some(layer), &[Role::Query, Role::Key, Role::Value], Target::Projected)?;

        let pairs = (heads + 2 * kv_heads) * head_dim / 2;
        let grid = Grid { blocks: [self.rows, pairs.div_ceil(STORE_THREADS)], threads: STORE_THREADS };
        self.launch(Op::StoreKv, &ROTATE_AND_STORE, grid, (step, cache))?;

        let kernel = attention_kernel(head_dim).expect("the model was checked");
        let grid = Grid::new(ATTENTION_BLOCKS * self.stream.gpu.multiprocessors, ATTENTION_WARPS * WARP);
        let attention = Attention { cache, scale: LOG2_E / (head_dim as f32).sqrt() };
        self.launch(Op::Attention, &kernel, grid, (step, attention))?;
        self.launch(Op::Encode, &MERGE_ATTENTION, self.row_blocks(heads * head_dim), (step,))?;
        self.multiply(Op::AttentionOutput, Some(layer), &[Role::AttentionOutput], Target::AddedToResidual)
    }

    fn feed_forward(&mut self, layer: usize) -> Result<()> {
        self.normalize(Some(layer), Role::FfnNorm)?;
        self.multiply(Op::GateUp, Some(layer), &[Role::Gate, Role::Up], Target::Projected)?;
        self.launch(
            Op::Encode,
            &ACTIVATE,
            self.row_blocks(self.forward.shape.ffn_dim),
            (self.forward.step,),
        )?;
        self.multiply(Op::Down, Some(layer), &[Role::Down], Target::AddedToResidual)
    }

    fn normalize(&mut self, layer: Option<usize>, role: Role) -> Result<()> {
        let Forward { shape, norm_eps, weights, step, .. } = self.forward;
        let norm = Norm {
            weights: weights.vector(layer, role),
            epsilon: *norm_eps,
            is_of_outputs: (role == Role::OutputNorm).into(),
        };
        self.launch(Op::Encode, &NORMALIZE, self.row_blocks(shape.dim), (*step, norm))
    }

    /// Multiplies the input by the matrices of these roles, whose results follow each other in each row.
    fn multiply(&mut self, op: Op, layer: Option<usize>, roles: &[Role], target: Target) -> Result<()> {
        let Forward { weights, step, logits, logit_stride, most_outputs, .. } = self.forward;
        let matrix = weights.matrix(layer, roles);
        let width = matrix.tiles * TILE_ROWS;
        let (out, stride, tokens) = match target {
            Target::Projected => (step.projected, width, self.rows),
            Target::AddedToResidual => (step.residual, width, self.rows),
            Target::Logits => (*logits, *logit_stride, self.rows.min(*most_outputs)),
        };
        let [.., widest] = &PRODUCTS;
        let variant = PRODUCTS.iter().find(|variant| variant.tokens >= tokens).unwrap_or(widest);
        let token_groups = tokens.div_ceil(variant.tokens);
        let product = Product {
            weights: matrix.start,
            out,
            stride: stride as u32,
            tiles: matrix.tiles as u32,
            blocks: matrix.blocks as u32,
            token_groups: token_groups as u32,
            accumulates: (target == Target::AddedToResidual).into(),
            is_of_outputs: (target == Target::Logits).into(),
        };
        let grid =
            Grid::new(matrix.tiles.div_ceil(variant.weight_tiles) * token_groups, PRODUCT_WARPS * WARP);
        self.launch(op, &variant.kernel, grid, (*step, product))
    }

    /// A thread block for each row, with a thread for each four of its `width` values if there can be that many.
    fn row_blocks(&self, width: usize) -> Grid {
        Grid::new(self.rows, (width / 4).next_multiple_of(WARP).min(MOST_THREADS))
    }

    fn launch<A: Arguments>(&mut self, op: Op, kernel: &Kernel<A>, grid: Grid, arguments: A) -> Result<()> {
        self.stream.launch(kernel, grid, arguments)?;
        (self.launched)(op)
    }
}
