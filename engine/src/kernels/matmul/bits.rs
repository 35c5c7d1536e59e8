//! Small integers of a strip, at their own width: a plane of low bits and a plane of high bits, which a shift and a
//! mask turn into bytes.

use half::f16;

use super::format::Ints;
use crate::kernels::BLOCK;
use crate::simd::{LANES, Simd};

/// A cache line of a strip: a vector of packed integers, or one `f16` for each row.
pub(super) type Line = [f16; BLOCK];
/// Four bytes of a row are a lane's share of a vector.
pub(super) const QUADS: usize = BLOCK / 4;

#[derive(Clone, Copy)]
pub(super) struct Planes {
    pub bits: usize,
    /// Of integers in each row.
    pub quads: usize,
}

impl Planes {
    pub const fn lines(self) -> usize {
        self.bits * self.quads / 4
    }

    /// Each plane's lowest bit and its width. The second may be empty.
    #[inline(always)]
    fn each(self) -> [(usize, usize); 2] {
        let low = if self.bits >= 4 { 4 } else { 2 };
        [(0, low), (low, self.bits - low)]
    }

    /// The line and the bit at which a plane has its share of a quad, for one half of the rows.
    #[inline(always)]
    fn place(self, (first, width): (usize, usize), quad: usize, half: usize) -> (usize, usize) {
        (2 * ((first * self.quads + quad * width) / 8) + half, quad * width % 8)
    }

    #[inline(always)]
    pub fn put(self, values: &[u8], row: usize, lines: &mut [Line]) {
        // The row's lane in each pair of lines.
        let mut lanes = [0_u32; QUADS];
        for (quad, values) in values.as_chunks().0.iter().enumerate() {
            for (first, width) in self.each() {
                if width > 0 {
                    let (line, bit) = self.place((first, width), quad, 0);
                    lanes[line / 2] |=
                        (u32::from_le_bytes(*values) >> first & (0x0101_0101 * ((1 << width) - 1))) << bit;
                }
            }
        }
        let pairs: &mut [[u32; BLOCK]] = bytemuck::cast_slice_mut(&mut lines[..self.lines()]);
        for (pair, lane) in pairs.iter_mut().zip(lanes) {
            pair[row] = lane;
        }
    }

    pub fn get(self, lines: &[Line], row: usize, index: usize) -> u8 {
        let bits = |(first, width): (usize, usize)| {
            let (line, bit) = self.place((first, width), index / 4, row / LANES);
            (bytemuck::bytes_of(&lines[line])[row % LANES * 4 + index % 4] >> bit & ((1 << width) - 1))
                << first
        };
        self.each().into_iter().filter(|plane| plane.1 > 0).map(bits).sum()
    }

    /// A quad of one half of the rows, as bytes that are shifted up by `raised` bits.
    #[inline(always)]
    pub fn load<S: Simd>(self, s: S, lines: &[Line], quad: usize, half: usize, raised: usize) -> S::I {
        let mut bytes = s.splat_int(0);
        for (first, width) in self.each() {
            if width > 0 {
                let (line, bit) = self.place((first, width), quad, half);
                let source = bytemuck::cast_ref(&lines[line]);
                bytes = s.insert_bits(bytes, source, bit as u32, (first + raised) as u32, width as u32);
            }
        }
        bytes
    }

    /// The most quads in a run of [`Self::dot`], of those that share a scale.
    #[inline(always)]
    pub fn run<S: Simd>(self, alike: usize) -> usize {
        if S::HAS_NARROW_SUMS { alike.min(1 << (7 - self.bits)) } else { alike }
    }

    /// Adds the products of a quad of columns to `dots`, or starts those anew with the first quad of a `run`. With narrow
    /// sums, a lane has its result in two words.
    #[inline(always)]
    pub fn dot<S: Simd, const W: usize, const N: usize>(
        self,
        s: S,
        lines: &[Line],
        first: usize,
        [quad, run]: [usize; 2],
        inputs: &[&[i32; QUADS]; N],
        dots: &mut Ints<S, W, N>,
    ) {
        for w in 0..W {
            let weights = self.load(s, lines, quad, first + w, 0);
            for token in 0..N {
                let (input, sum) =
                    (s.splat_int(inputs[token][quad]), (quad % run > 0).then_some(dots[token][w]));
                dots[token][w] = match S::HAS_NARROW_SUMS {
                    true => s.dot_narrow(sum, weights, input),
                    false => s.dot_quads(sum.unwrap_or(s.splat_int(0)), weights, input),
                };
            }
        }
    }
}
