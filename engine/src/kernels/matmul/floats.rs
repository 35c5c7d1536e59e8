//! F32, F16 and BF16 weights.

use std::marker::PhantomData;

use bytemuck::Pod;
use half::{bf16, f16};
use plateau_models::DType;

use super::format::{Encoding, Form, Format, Sums};
use crate::kernels::ahead::Ahead;
use crate::kernels::{BLOCK, TILE};
use crate::simd::{LANES, Lanes, Simd};

/// Floating-point weights by `f32` activations.
pub(super) struct Floats<T>(PhantomData<T>);

pub(super) trait Float: Pod + Send + Into<f32> {
    fn load<S: Simd>(s: S, values: &[Self; LANES]) -> S::F;
}

macro_rules! floats {
    ($($float:ty: $load:ident),*) => {$(
        impl Float for $float {
            #[inline(always)]
            fn load<S: Simd>(s: S, values: &[Self; LANES]) -> S::F {
                s.$load(values)
            }
        }
    )*};
}
floats!(f32: load, f16: load_f16, bf16: load_bf16);

pub(super) type FloatBlock = [Lanes; 2];

impl Encoding for FloatBlock {
    const FORM: Form = Form::Floats;

    #[inline(always)]
    fn encode<S: Simd>(_: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]) {
        for (values, block) in row.as_chunks().0.iter().zip(tile) {
            block[token] = *values;
        }
    }
}

impl<T: Float> Format for Floats<T> {
    /// By column, then row.
    type Weights = [[[T; LANES]; 2]; BLOCK];
    type Input = FloatBlock;

    fn pack(_: DType, source: &[u8], row: usize, strip: &mut [Self::Weights]) {
        for (column, bytes) in strip.as_flattened_mut().iter_mut().zip(source.chunks_exact(size_of::<T>())) {
            column.as_flattened_mut()[row] = bytemuck::pod_read_unaligned(bytes);
        }
    }

    fn unpack(block: &Self::Weights, row: usize, _: usize) -> [f32; BLOCK] {
        std::array::from_fn(|column| block[column].as_flattened()[row].into())
    }

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &Self::Weights,
        first: usize,
        inputs: &[FloatBlock; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        ahead.fetch();
        for (column, vectors) in weights.iter().enumerate() {
            for token in 0..N {
                let input = s.splat(inputs[token].as_flattened()[column]);
                for w in 0..W {
                    sums[token][w] = s.mul_add(T::load(s, &vectors[first + w]), input, sums[token][w]);
                }
            }
        }
    }
}
