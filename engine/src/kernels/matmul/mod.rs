//! Products of weight matrices with a batch of activations.

mod bits;
mod blocks;
mod codebooks;
mod expanded;
mod floats;
mod format;
mod input;
mod k_quants;
mod levels;
mod long_block;
mod matrix;
mod q8;
mod small;
mod task;
#[cfg(test)]
mod tests;
mod words;

use std::ops::Range;

pub(crate) use input::{Input, Norm};
pub(crate) use matrix::{Layout, Matrix};
use plateau_models::Activation;
use task::{Finish, Output, Task};

use super::{Kernels, Rows, TASKS_PER_THREAD, TILE};

/// The rows of an input that go through one expert. They begin a tile.
#[derive(Clone)]
pub(crate) struct Group {
    pub expert: usize,
    pub rows: Range<usize>,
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
