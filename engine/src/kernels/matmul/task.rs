//! One task of a product: a strip of a matrix by some tiles of tokens.

use std::marker::PhantomData;
use std::ops::Range;

use plateau_models::{Activation, DType};

use super::codebooks::{CodebookStrip, ExpandCodebook};
use super::expanded::ExpandedStrip;
use super::format::{Blocks, Encoding, FEW_ROWS, Weights};
use super::input::Input;
use super::k_quants::ExpandKQuants;
use super::levels::{ExpandLevels, LevelsStrip};
use super::matrix::{Arithmetic, Layout, Matrix, with_format};
use super::q8::{Q8Narrow, Q8Quads};
use crate::kernels::ahead::Ahead;
use crate::kernels::math::{CLAMP, activate, min, silu};
use crate::kernels::{BLOCK, Rows, TILE, with_tile_rows};
use crate::simd::{Cpu, Kernel, Lanes, Simd, prefetch};
use crate::threads::Disjoint;

/// Up to this many tokens, expanding a strip of K-quants costs more than it saves.
const FEW_K_QUANT_ROWS: usize = 2 * TILE;

/// What becomes of a product and the value already in its place.
#[derive(Clone, Copy)]
pub(super) enum Finish {
    Store,
    Add,
    Multiply,
    /// The product times the SiLU of that value. Here the commonest activation overlaps with the next tile's products.
    MultiplySilu,
    /// That value is multiplied by 1 more than the product, which is first kept within this limit.
    MultiplyClamped(f32),
}

pub(super) struct Output<'a> {
    data: Disjoint<'a, Lanes>,
    stride: usize,
}

impl<'a> Output<'a> {
    pub fn new(rows: &'a mut Rows, matrix: &Matrix) -> Self {
        rows.set_width(matrix.layout.rows);
        Self { stride: rows.stride, data: Disjoint::new(&mut rows.data) }
    }
}

/// The right to write one strip's outputs for some tiles of tokens.
pub(super) struct Task<'a> {
    pub cpu: Cpu,
    pub thread: usize,
    pub input: &'a Input,
    pub strip: usize,
    pub tiles: Range<usize>,
    /// All the tokens that go through its matrix.
    pub rows: Range<usize>,
}

impl Task<'_> {
    pub fn multiply(&self, matrix: &Matrix, out: &Output, finish: Finish) {
        let (layout, strip, dtype) = (matrix.layout, matrix.strip(self.strip), matrix.layout.dtype);
        assert_eq!(layout.cols.div_ceil(BLOCK), self.input.blocks);
        let bias = matrix.bias.as_chunks().0.get(self.strip);
        let product =
            Product { task: self, stored: strip, is_fetched: false, unit: dtype.unit(), bias, out, finish };
        let few = if dtype.uses_table() { FEW_ROWS } else { FEW_K_QUANT_ROWS };
        if layout.is_expanded() && self.rows.end - self.tiles.start * TILE > few {
            return self.multiply_expanded(layout, Product { is_fetched: true, ..product });
        }
        match layout.arithmetic {
            _ if dtype.has_codebook() => product.run(CodebookStrip { dtype, strip }),
            Arithmetic::NarrowSums if dtype.has_levels() => {
                product.run(LevelsStrip::<Q8Narrow> { dtype, strip, format: PhantomData })
            }
            _ if dtype.has_levels() => {
                product.run(LevelsStrip::<Q8Quads> { dtype, strip, format: PhantomData })
            }
            _ => with_format!(layout, F => product.run(Blocks::<F>(bytemuck::cast_slice(strip)))),
        }
    }

    /// Expands the strip once for all its tokens, into a buffer that stays in this core's cache.
    fn multiply_expanded(&self, layout: Layout, product: Product) {
        let (dtype, strip, mut buffer) =
            (layout.dtype, product.stored, self.input.expanded_strip(self.thread));
        let buffer = &mut buffer[..layout.expanded_strip_bytes()];
        let ahead = &mut Ahead::new(strip.as_ptr(), strip.len(), strip.len() / self.input.blocks);
        if dtype.has_levels() {
            self.cpu.run(ExpandLevels { dtype, strip, out: bytemuck::cast_slice_mut(buffer), ahead });
            return with_format!(layout, F => product.run(Blocks::<F>(bytemuck::cast_slice(buffer))));
        }
        let out = bytemuck::cast_slice_mut(buffer);
        match dtype.has_codebook() {
            true => self.cpu.run(ExpandCodebook { dtype, strip, out, ahead }),
            false => self.cpu.run(ExpandKQuants { dtype, strip, out, ahead }),
        }
        match dtype {
            DType::Q2K | DType::Q3K => product.run(ExpandedStrip::<2, 4>(out)),
            DType::Q4K => product.run(ExpandedStrip::<1, 8>(out)),
            DType::Q5K => product.run(ExpandedStrip::<1, 4>(out)),
            DType::Q6K => product.run(ExpandedStrip::<2, 2>(out)),
            _ => product.run(ExpandedStrip::<2, 1>(out)),
        }
    }

    /// Applies the activation to its outputs, and then multiplies them by their products with `up`.
    pub fn gate(&self, activation: Activation, up: Option<&Matrix>, out: &Output) {
        if let Some(up) = up.filter(|_| activation == Activation::Silu) {
            return self.multiply(up, out, Finish::MultiplySilu);
        }
        self.cpu.run(Activate { task: self, activation, out });
        let finish = match activation {
            Activation::ClampedSilu => Finish::MultiplyClamped(CLAMP),
            _ => Finish::Multiply,
        };
        up.inspect(|up| self.multiply(up, out, finish));
    }
}

struct Activate<'a> {
    task: &'a Task<'a>,
    activation: Activation,
    out: &'a Output<'a>,
}

impl Kernel for Activate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Task { strip, tiles, rows, .. } = self.task;
        for row in tiles.start * TILE..rows.end.min(tiles.end * TILE) {
            let start = row * self.out.stride + 2 * strip;
            // SAFETY: this task alone has this strip's columns of these rows.
            for place in unsafe { self.out.data.slice(start..start + 2) } {
                *place = s.store(activate(s, self.activation, s.load(place)));
            }
        }
    }
}

/// All that a task's product needs, besides its weights.
#[derive(Clone, Copy)]
struct Product<'a> {
    task: &'a Task<'a>,
    /// The strip as the matrix holds it, and whether that has been read already.
    stored: &'a [u8],
    is_fetched: bool,
    /// What each sum is multiplied by, for the type of its weights.
    unit: f32,
    bias: Option<&'a [Lanes; 2]>,
    out: &'a Output<'a>,
    finish: Finish,
}

impl Product<'_> {
    fn run(self, weights: impl Weights) {
        self.task.cpu.run(StripProduct { product: self, weights });
    }
}

struct StripProduct<'a, F> {
    product: Product<'a>,
    weights: F,
}

impl<F: Weights> Kernel for StripProduct<'_, F> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Product { task: Task { rows, tiles, input, .. }, stored, is_fetched, .. } = self.product;
        // A strip that is read several times stays in cache, and the next one is fetched a little on each pass.
        let passes: usize = tiles.clone().map(|tile| passes::<S>(rows.end - tile * TILE)).sum();
        let size = stored.len();
        let next = stored.as_ptr().wrapping_add(if is_fetched { size } else { size - size / passes });
        let mut ahead = Ahead::new(next, size, size.div_ceil(passes * input.blocks));
        let full = tiles.start..tiles.end.min(rows.end / TILE);
        if !full.is_empty() {
            multiply_tiles::<S, F, TILE>(s, &self, full.clone(), &mut ahead);
        }
        if full.end < tiles.end {
            let (last, count) = (full.end..tiles.end, rows.end % TILE);
            if const { S::IS_NATIVE } {
                with_tile_rows!(count, multiply_tiles::<S, F>(s, &self, last, &mut ahead));
            } else if count == 1 {
                multiply_tiles::<S, F, 1>(s, &self, last, &mut ahead);
            } else {
                // Each size of tile takes long to compile without vector instructions, so a short one is computed as if full.
                multiply_tiles::<S, F, TILE>(s, &self, last, &mut ahead);
            }
        }
    }
}

/// How often a tile of so many rows reads a strip: narrow registers hold the sums of only half of it.
#[inline(always)]
const fn passes<S: Simd>(rows: usize) -> usize {
    if S::WIDE || rows <= TILE / 2 { 1 } else { 2 }
}

#[inline(always)]
fn multiply_tiles<S: Simd, F: Weights, const N: usize>(
    s: S,
    product: &StripProduct<F>,
    tiles: Range<usize>,
    ahead: &mut Ahead,
) {
    if const { S::IS_NATIVE && N > F::MOST_ROWS } {
        unreachable!("these weights are not for so many tokens");
    } else {
        s.run(Tiles::<F, N> { product, tiles, ahead });
    }
}

/// The part of a product for some tiles that have `N` tokens each.
struct Tiles<'a, F, const N: usize> {
    product: &'a StripProduct<'a, F>,
    tiles: Range<usize>,
    ahead: &'a mut Ahead,
}

impl<F: Weights, const N: usize> Kernel for Tiles<'_, F, N> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // A copy can stay in registers.
        let mut ahead = self.ahead.clone();
        for tile in self.tiles {
            if const { passes::<S>(N) == 1 } {
                multiply_vectors::<S, F, 2, N>(s, self.product, tile, 0, &mut ahead);
            } else {
                for first in 0..2 {
                    multiply_vectors::<S, F, 1, N>(s, self.product, tile, first, &mut ahead);
                }
            }
        }
        *self.ahead = ahead;
    }
}

#[inline(always)]
fn multiply_vectors<S: Simd, F: Weights, const W: usize, const N: usize>(
    s: S,
    product: &StripProduct<F>,
    tile: usize,
    first: usize,
    ahead: &mut Ahead,
) {
    let Product { task, unit, bias, out, finish, .. } = product.product;
    let inputs = task.input.tile::<F::Input>(tile);
    let places = |token: usize| {
        let start = (tile * TILE + token) * out.stride + 2 * task.strip + first;
        // SAFETY: this task alone has this strip's columns of this tile's rows, and takes one row's at a time.
        unsafe { out.data.slice(start..start + W) }
    };
    let tokens = if S::IS_NATIVE { N } else { N.min(task.rows.end - tile * TILE) };
    if let Finish::Add = finish {
        // They are a row apart, and have left the cache since the last layer.
        for token in 0..tokens {
            for place in places(token) {
                prefetch(place.as_ptr().cast());
            }
        }
    }
    let mut sums = [[s.splat(0.0); W]; N];
    product.weights.accumulate(s, first, inputs, &mut sums, ahead);
    let mut products = [[[0.0; _]; W]; N];
    for token in 0..N {
        for w in 0..W {
            products[token][w] = s.store(s.mul(sums[token][w], s.splat(unit * inputs[0][token].row_scale())));
        }
    }
    for (token, products) in products[..tokens].iter().enumerate() {
        for (w, (place, product)) in places(token).iter_mut().zip(products).enumerate() {
            let mut product = s.load(product);
            if let Some(bias) = bias {
                product = s.add(product, s.load(&bias[first + w]));
            }
            *place = s.store(match finish {
                Finish::Store => product,
                Finish::Add => s.add(s.load(place), product),
                Finish::Multiply => s.mul(s.load(place), product),
                Finish::MultiplySilu => s.mul(silu(s, s.load(place)), product),
                Finish::MultiplyClamped(limit) => {
                    let clamped = min(s, s.max(product, s.splat(-limit)), limit);
                    s.mul(s.load(place), s.add(clamped, s.splat(1.0)))
                }
            });
        }
    }
}
