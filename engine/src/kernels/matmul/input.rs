//! The right-hand side of a product: normalised and encoded once, however many matrices then read it.

use std::sync::{Mutex, MutexGuard};

use super::floats::FloatBlock;
use super::format::{Encoding, Form};
use super::long_block::LongBlock;
use super::matrix::Layout;
use super::q8::{ByteBlock, GroupedBlock};
use super::small::SummedBlock;
use super::words::WordBlock;
use crate::error::Result;
use crate::kernels::math::sum_of_squares;
use crate::kernels::{BLOCK, Kernels, Rows, TILE};
use crate::memory::{Buffer, Memory};
use crate::simd::{Kernel, LANES, Lanes, Simd};
use crate::threads::Disjoint;

/// The weights of an RMS norm, padded like a row, and its epsilon.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub weights: &'a [Lanes],
    pub epsilon: f32,
}

pub(crate) struct Input {
    /// For each [`Form`], by tile, then block, then token; empty if no matrix of the model takes it.
    forms: [Buffer<u8>; Form::COUNT],
    /// A row for each thread.
    normalised: Buffer<Lanes>,
    /// For each thread, room for the largest strip that has to be expanded. There are none if no matrix does.
    expanded_strips: Vec<Mutex<Buffer<u8>>>,
    pub(super) rows: usize,
    pub(super) blocks: usize,
}

impl Input {
    /// For up to `rows` rows that go through any of these `matrices`.
    pub fn new(memory: &mut Memory, matrices: &[Layout], rows: usize, threads: usize) -> Result<Self> {
        let forms = Vec::from_iter(matrices.iter().map(Layout::form));
        let blocks = matrices.iter().map(|matrix| matrix.cols.div_ceil(BLOCK)).max().unwrap_or(0);
        let mut buffer = |name: &str, form: Form, size: usize| {
            memory.scratch(
                name,
                usize::from(forms.contains(&form)) * rows.next_multiple_of(TILE) * blocks * size,
            )
        };
        let forms = [
            buffer("8-bit inputs", Form::Bytes, size_of::<ByteBlock>())?,
            buffer("8-bit inputs with sums", Form::SummedBytes, size_of::<SummedBlock>())?,
            buffer(
                "8-bit inputs in long blocks",
                Form::LongBytes,
                size_of::<LongBlock>().div_ceil(LongBlock::SPAN),
            )?,
            buffer("8-bit inputs in groups", Form::GroupedBytes, size_of::<GroupedBlock>())?,
            buffer("16-bit inputs", Form::Words, size_of::<WordBlock>().div_ceil(WordBlock::SPAN))?,
            buffer("float inputs", Form::Floats, size_of::<FloatBlock>())?,
        ];
        let normalised = memory.scratch("normalised rows", threads * blocks * BLOCK / LANES)?;
        let expanded = matrices.iter().filter(|matrix| matrix.is_expanded());
        let strip_bytes = expanded.map(Layout::expanded_strip_bytes).max();
        let expanded_strips = (strip_bytes.into_iter().flat_map(|bytes| std::iter::repeat_n(bytes, threads)))
            .map(|bytes| memory.scratch("an expanded strip", bytes).map(Mutex::new))
            .collect::<Result<_>>()?;
        Ok(Self { forms, normalised, expanded_strips, rows: 0, blocks: 0 })
    }

    pub(super) fn expanded_strip(&self, thread: usize) -> MutexGuard<'_, Buffer<u8>> {
        self.expanded_strips[thread].lock().expect("a panic in a task ends the engine")
    }

    #[inline(always)]
    pub(super) fn tile<E: Encoding>(&self, tile: usize) -> &[[E; TILE]] {
        let size = self.blocks / E::SPAN * size_of::<[E; TILE]>();
        bytemuck::cast_slice(&self.forms[E::FORM as usize][tile * size..][..size])
    }
}

impl Kernels {
    /// Makes the first `rows` of `source` the input of the next products, after `norm` if there is one.
    pub fn prepare(&mut self, source: &Rows, rows: usize, norm: Option<Norm>, input: &mut Input) {
        self.gather(source, rows, Some, norm, input);
    }

    /// The same, but `choose` gives the row of `source` for each of the input's, or none to leave a gap.
    pub fn gather(
        &mut self,
        source: &Rows,
        rows: usize,
        choose: impl Fn(usize) -> Option<usize> + Sync,
        norm: Option<Norm>,
        input: &mut Input,
    ) {
        (input.rows, input.blocks) = (rows, source.stride * LANES / BLOCK);
        let forms = input.forms.each_mut().map(|form| (!form.is_empty()).then(|| Disjoint::new(form)));
        let (cpu, normalised) = (self.cpu, Disjoint::new(&mut input.normalised));
        self.pool.run(rows.div_ceil(TILE), |tile, thread| {
            // SAFETY: no other task has this thread's row at the same time.
            let normalised =
                unsafe { normalised.slice(thread * source.stride..(thread + 1) * source.stride) };
            let chosen = std::array::from_fn(|token| {
                Some(tile * TILE + token).filter(|row| *row < rows).and_then(&choose)
            });
            cpu.run(PrepareTile { source, chosen, tile, norm, normalised, forms: &forms });
        });
    }
}

struct PrepareTile<'a> {
    source: &'a Rows,
    chosen: [Option<usize>; TILE],
    tile: usize,
    norm: Option<Norm<'a>>,
    normalised: &'a mut [Lanes],
    forms: &'a [Option<Disjoint<'a, u8>>; Form::COUNT],
}

impl Kernel for PrepareTile<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (index, chosen) in (self.tile * TILE..).zip(self.chosen) {
            let Some(chosen) = chosen else { continue };
            let mut row = self.source.padded(chosen);
            if let Some(Norm { weights, epsilon }) = self.norm {
                let mean = sum_of_squares(s, row) / self.source.width as f32;
                let scale = s.splat((mean + epsilon).sqrt().recip());
                for ((out, values), weights) in self.normalised.iter_mut().zip(row).zip(weights) {
                    *out = s.store(s.mul(s.mul(s.load(values), scale), s.load(weights)));
                }
                row = self.normalised;
            }
            encode::<S, ByteBlock>(s, row, index, self.forms);
            encode::<S, SummedBlock>(s, row, index, self.forms);
            encode::<S, LongBlock>(s, row, index, self.forms);
            encode::<S, GroupedBlock>(s, row, index, self.forms);
            encode::<S, WordBlock>(s, row, index, self.forms);
            encode::<S, FloatBlock>(s, row, index, self.forms);
        }
    }
}

#[inline(always)]
fn encode<S: Simd, E: Encoding>(
    s: S,
    row: &[Lanes],
    index: usize,
    forms: &[Option<Disjoint<u8>>; Form::COUNT],
) {
    if let Some(form) = &forms[E::FORM as usize] {
        let (tile, size) = (index / TILE, row.len() * LANES / BLOCK / E::SPAN * size_of::<[E; TILE]>());
        // SAFETY: each task encodes the rows of its own tile.
        let blocks = unsafe { form.slice(tile * size..(tile + 1) * size) };
        E::encode(s, row, index % TILE, bytemuck::cast_slice_mut(blocks));
    }
}
