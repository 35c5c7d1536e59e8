//! Products of weight matrices with a batch of activations.

mod bits;
mod blocks;
mod compact;
mod floats;
mod format;
mod input;
mod k_quants;
mod matrix;
mod q8;
mod small;
#[cfg(test)]
mod tests;

use std::ops::Range;

use compact::Expand;
use format::{Encoding, Format};
pub(crate) use input::{Input, Norm};
use matrix::with_format;
pub(crate) use matrix::{Layout, Matrix};

use super::ahead::Ahead;
use super::math::{CLAMP, activate, min, silu};
use super::{Kernels, Rows, TASKS_PER_THREAD, TILE, with_tile_rows};
use crate::simd::{Cpu, Kernel, Lanes, Simd, prefetch};
use crate::threads::Disjoint;
use plateau_models::Activation;

/// What becomes of a product and the value already in its place.
#[derive(Clone, Copy)]
enum Finish {
    Store,
    Add,
    Multiply,
    /// The product times the SiLU of that value. Here the commonest activation overlaps with the next tile's products.
    MultiplySilu,
    /// That value is multiplied by 1 more than the product, which is first kept within this limit.
    MultiplyClamped(f32),
}

/// The rows of an input that go through one expert. They begin a tile.
#[derive(Clone)]
pub(crate) struct Group {
    pub expert: usize,
    pub rows: Range<usize>,
}

struct Output<'a> {
    data: Disjoint<'a, Lanes>,
    stride: usize,
}

impl<'a> Output<'a> {
    fn new(rows: &'a mut Rows, matrix: &Matrix) -> Self {
        rows.set_width(matrix.layout.rows);
        Self { stride: rows.stride, data: Disjoint::new(&mut rows.data) }
    }
}

impl Kernels {
    /// `out = matrix · input + bias` for each pair, as one job.
    pub fn project<const N: usize>(&mut self, input: &Input, products: [(Matrix, &mut Rows); N]) {
        self.project_present(input, products.map(|(matrix, out)| (Some(matrix), out)));
    }

    /// The same for those of the matrices that a layer has.
    pub fn project_present<const N: usize>(
        &mut self,
        input: &Input,
        products: [(Option<Matrix>, &mut Rows); N],
    ) {
        let products = products.map(|(matrix, out)| matrix.map(|matrix| (matrix, Output::new(out, &matrix))));
        let strips = products.iter().flatten().map(|(matrix, _)| matrix.layout.strips()).sum();
        self.for_each_strip(input, strips, |mut task| {
            for (matrix, out) in products.iter().flatten() {
                match task.strip.checked_sub(matrix.layout.strips()) {
                    Some(later) => task.strip = later,
                    None => return task.multiply(matrix, out, Finish::Store),
                }
            }
        });
    }

    /// `out += matrix · input`.
    pub fn project_add(&mut self, input: &Input, matrix: Matrix, out: &mut Rows) {
        let out = Output::new(out, &matrix);
        self.for_each_strip(input, matrix.layout.strips(), |task| task.multiply(&matrix, &out, Finish::Add));
    }

    /// `out = activation(gate · input) * (up · input)`, or only the first factor if there is no `up`.
    pub fn project_gated(
        &mut self,
        input: &Input,
        gate: Matrix,
        activation: Activation,
        up: Option<Matrix>,
        out: &mut Rows,
    ) {
        let out = Output::new(out, &gate);
        self.for_each_strip(input, gate.layout.strips(), |task| {
            task.multiply(&gate, &out, Finish::Store);
            task.gate(activation, up.as_ref(), &out);
        });
    }

    /// As [`Self::project`], or with a second matrix as [`Self::project_gated`], for each group with its own expert.
    pub fn project_groups(
        &mut self,
        input: &Input,
        groups: &[Group],
        first: Matrix,
        up: Option<(Matrix, Activation)>,
        out: &mut Rows,
    ) {
        let (cpu, strips, out) = (self.cpu, first.layout.strips(), Output::new(out, &first));
        self.pool.run(groups.len() * strips, |task, thread| {
            let Group { expert, rows } = groups[task / strips].clone();
            let task = Task {
                cpu,
                thread,
                input,
                strip: task % strips,
                tiles: rows.start / TILE..rows.end.div_ceil(TILE),
                rows,
            };
            task.multiply(&first.of_expert(expert), &out, Finish::Store);
            up.inspect(|(up, activation)| task.gate(*activation, Some(&up.of_expert(expert)), &out));
        });
    }

    /// A task is a strip by all tokens, or by a share of them if threads would otherwise stand idle.
    fn for_each_strip(&mut self, input: &Input, strips: usize, job: impl Fn(Task) + Sync) {
        let (cpu, tiles) = (self.cpu, input.rows.div_ceil(TILE));
        let shares = (TASKS_PER_THREAD * self.pool.width()).div_ceil(strips).min(tiles);
        self.pool.run(strips * shares, |task, thread| {
            let (strip, share) = (task / shares, task % shares);
            job(Task {
                cpu,
                thread,
                input,
                strip,
                tiles: tiles * share / shares..tiles * (share + 1) / shares,
                rows: 0..input.rows,
            });
        });
    }
}

/// The right to write one strip's outputs for some tiles of tokens.
struct Task<'a> {
    cpu: Cpu,
    thread: usize,
    input: &'a Input,
    strip: usize,
    tiles: Range<usize>,
    /// All the tokens that go through its matrix.
    rows: Range<usize>,
}

impl Task<'_> {
    fn multiply(&self, matrix: &Matrix, out: &Output, finish: Finish) {
        let (layout, mut strip) = (matrix.layout, matrix.strip(self.strip));
        let mut buffer;
        if layout.dtype.uses_table() {
            buffer =
                self.input.expanded_strips[self.thread].lock().expect("a panic in a task ends the engine");
            let expanded = &mut buffer[..layout.expanded_strip_bytes()];
            self.cpu.run(Expand { dtype: layout.dtype, strip, out: expanded });
            strip = expanded;
        }
        let bias = matrix.bias.as_chunks().0.get(self.strip);
        with_format!(layout, F => {
            let (weights, unit) = (bytemuck::cast_slice(strip), layout.dtype.unit());
            let product = StripProduct::<F> { task: self, weights, unit, bias, out, finish };
            assert_eq!(product.weights.len() * <F as Format>::Input::SPAN, self.input.blocks);
            self.cpu.run(product);
        });
    }

    /// Applies the activation to its outputs, and then multiplies them by their products with `up`.
    fn gate(&self, activation: Activation, up: Option<&Matrix>, out: &Output) {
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

struct StripProduct<'a, F: Format> {
    task: &'a Task<'a>,
    weights: &'a [F::Weights],
    /// What each sum is multiplied by, for the type of its weights.
    unit: f32,
    bias: Option<&'a [Lanes; 2]>,
    out: &'a Output<'a>,
    finish: Finish,
}

impl<F: Format> Kernel for StripProduct<'_, F> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Task { rows, tiles, .. } = self.task;
        // A strip that is read several times stays in cache, and the next one is fetched a little on each pass.
        let passes: usize = tiles.clone().map(|tile| passes::<S>(rows.end - tile * TILE)).sum();
        let size = size_of_val(self.weights);
        let next = self.weights.as_ptr().cast::<u8>().wrapping_add(size - size / passes);
        let mut ahead = Ahead::new(next, size, size_of::<F::Weights>().div_ceil(passes * F::Input::SPAN));
        for tile in tiles.clone() {
            let count = rows.end - tile * TILE;
            if const { S::IS_NATIVE } {
                with_tile_rows!(count, multiply_tile::<S, F>(s, &self, tile, &mut ahead));
            } else if count == 1 {
                multiply_tile::<S, F, 1>(s, &self, tile, &mut ahead);
            } else {
                // Each size of tile takes long to compile without vector instructions, so a short one is computed as if full.
                multiply_tile::<S, F, TILE>(s, &self, tile, &mut ahead);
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
fn multiply_tile<S: Simd, F: Format, const N: usize>(
    s: S,
    product: &StripProduct<F>,
    tile: usize,
    ahead: &mut Ahead,
) {
    if const { passes::<S>(N) == 1 } {
        multiply_vectors::<S, F, 2, N>(s, product, tile, 0, ahead);
    } else {
        for first in 0..2 {
            multiply_vectors::<S, F, 1, N>(s, product, tile, first, ahead);
        }
    }
}

#[inline(always)]
fn multiply_vectors<S: Simd, F: Format, const W: usize, const N: usize>(
    s: S,
    product: &StripProduct<F>,
    tile: usize,
    first: usize,
    ahead: &mut Ahead,
) {
    let StripProduct { task, weights, unit, bias, out, finish } = *product;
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
    for (weights, inputs) in weights.iter().zip(inputs) {
        F::accumulate(s, weights, first, inputs, &mut sums, ahead);
    }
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
