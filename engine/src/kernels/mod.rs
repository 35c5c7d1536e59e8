//! The arithmetic of a step, as safe, parallel operations on preallocated buffers.
//!
//! Every result depends only on its own row's inputs, summed in an order that no batch size, tile or
//! thread count changes. That is what makes a sequence's logits independent of its company.

mod ahead;
pub(crate) mod attention;
mod elementwise;
pub(crate) mod experts;
mod math;
pub(crate) mod matmul;
pub(crate) mod recurrent;

use crate::error::{Error, Result};
use crate::memory::{Buffer, Memory};
use crate::simd::{Cpu, Isa, LANES, Lanes};
use crate::threads::ThreadPool;

/// Rows and columns are padded to multiples of this: a q8_0 block, and two vectors.
pub(crate) const BLOCK: usize = 2 * LANES;
/// Rows of activations that a kernel holds in registers at once. Six by two registers of sums, with
/// two of weights, a broadcast and a product, are AVX2's sixteen.
pub(crate) const TILE: usize = 6;
/// Work is cut finer only while there are fewer tasks than this for each thread.
const TASKS_PER_THREAD: usize = 4;

/// Calls `function::<…, N>` for the `N` rows of a tile.
macro_rules! with_tile_rows {
    ($rows:expr, $function:ident::<$($generic:ty),*>($($argument:expr),*)) => {
        match $rows {
            1 => $function::<$($generic,)* 1>($($argument),*),
            2 => $function::<$($generic,)* 2>($($argument),*),
            3 => $function::<$($generic,)* 3>($($argument),*),
            4 => $function::<$($generic,)* 4>($($argument),*),
            5 => $function::<$($generic,)* 5>($($argument),*),
            _ => $function::<$($generic,)* 6>($($argument),*),
        }
    };
}
use with_tile_rows;

/// Runs a block for each index. LLVM would not unroll a loop so large, and its shifts would stay variable.
macro_rules! unrolled {
    ($simd:ident, $index:ident in 0..4 $body:block) => { unrolled!($simd, $index in [0, 1, 2, 3] $body) };
    ($simd:ident, $index:ident in 0..8 $body:block) => { unrolled!($simd, $index in [0, 1, 2, 3, 4, 5, 6, 7] $body) };
    ($simd:ident, $index:ident in [$($value:literal),*] $body:block) => { unrolled!(if $simd::IS_NATIVE, $index in [$($value),*] $body) };
    ($index:ident in 0..8 $body:block) => { unrolled!(if true, $index in [0, 1, 2, 3, 4, 5, 6, 7] $body) };
    (if $is_unrolled:expr, $index:ident in [$($value:literal),*] $body:block) => {
        if $is_unrolled {
            $({
                let $index: usize = $value;
                $body
            })*
        } else {
            for $index in 0..[$($value),*].len() $body
        }
    };
}
use unrolled;

/// The threads and the instructions that operations run on.
pub(crate) struct Kernels {
    pub cpu: Cpu,
    pub pool: ThreadPool,
}

impl Kernels {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        let cpu = Cpu::new(isa).ok_or(Error::MissingInstructions(isa))?;
        Ok(Self { cpu, pool: ThreadPool::new(threads).map_err(Error::Threads)? })
    }
}

/// Activations: a row for each token of a batch, padded with zeros to whole blocks.
pub(crate) struct Rows {
    data: Buffer<Lanes>,
    width: usize,
    /// Vectors in a row.
    stride: usize,
}

impl Rows {
    pub fn new(memory: &mut Memory, name: &str, rows: usize, width: usize) -> Result<Self> {
        let stride = width.next_multiple_of(BLOCK) / LANES;
        Ok(Self { data: memory.scratch(name, rows * stride)?, width, stride })
    }

    /// Uses it for rows of another width, up to the one that it was made with. Their contents are then unspecified.
    pub fn set_width(&mut self, width: usize) {
        if width != self.width {
            (self.width, self.stride) = (width, width.next_multiple_of(BLOCK) / LANES);
            if !width.is_multiple_of(BLOCK) {
                self.data
                    .chunks_exact_mut(self.stride)
                    .for_each(|row| row.as_flattened_mut()[width..].fill(0.0));
            }
        }
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.padded(row).as_flattened()[..self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.data[row * self.stride..].as_flattened_mut()[..self.width]
    }

    /// The floats from the start of one row to that of the next.
    pub fn stride(&self) -> usize {
        self.stride * LANES
    }

    /// The first `count` rows end to end, with their padding.
    pub fn first_mut(&mut self, count: usize) -> &mut [f32] {
        self.data[..count * self.stride].as_flattened_mut()
    }

    #[inline]
    fn padded(&self, row: usize) -> &[Lanes] {
        &self.data[row * self.stride..][..self.stride]
    }

    pub fn copy_row(&mut self, from: usize, to: usize) {
        self.data.copy_within(from * self.stride..(from + 1) * self.stride, to * self.stride);
    }
}
