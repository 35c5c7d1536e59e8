//! Element-wise functions and reductions, for use inside kernels.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use plateau_models::Activation;

use crate::simd::{LANES, Lanes, Simd};

/// Floats from 2²³ to 2²⁴ are the integers, so adding this rounds a small number and leaves the result in
/// the low bits; the other way round, an integer added to its bits needs no conversion.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// To the nearest integer, for small numbers.
#[inline(always)]
pub(super) fn round<S: Simd>(s: S, x: S::F) -> S::F {
    s.sub(s.add(x, s.splat(ROUNDER)), s.splat(ROUNDER))
}

/// `round(x * factor)`, without a rounding of the product first.
#[inline(always)]
pub(super) fn round_product<S: Simd>(s: S, x: S::F, factor: f32) -> S::F {
    s.sub(s.mul_add(x, s.splat(factor), s.splat(ROUNDER)), s.splat(ROUNDER))
}

/// 2ˣ for x up to 127, within 4 parts in a million. Exactly 1 at 0, and exactly 0 from −127 down.
#[inline(always)]
pub(super) fn exp2<S: Simd>(s: S, x: S::F) -> S::F {
    /// The polynomial with the least relative error from −½ to ½, of those that are 1 at 0.
    const SERIES: [f32; 5] = [0.009_582_856, 0.055_906_43, 0.240_240_99, 0.693_124_2, 1.0];
    let x = s.max(x, s.splat(-127.0));
    let biased = s.add(x, s.splat(ROUNDER + 127.0));
    let fraction = s.sub(x, s.sub(biased, s.splat(ROUNDER + 127.0)));
    let mut power = s.splat(SERIES[0]);
    for coefficient in &SERIES[1..] {
        power = s.mul_add(power, fraction, s.splat(*coefficient));
    }
    s.mul(power, s.into_exponent(biased))
}

/// x / (1 + e⁻ˣ).
#[inline(always)]
pub(super) fn silu<S: Simd>(s: S, x: S::F) -> S::F {
    let exponent = s.mul(s.max(x, s.splat(-80.0)), s.splat(-LOG2_E));
    s.div(x, s.add(s.splat(1.0), exp2(s, exponent)))
}

/// x (1 + tanh u) / 2, which is x / (1 + e⁻²ᵘ), where u is √(2/π) (x + 0.044715 x³).
#[inline(always)]
pub(super) fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    const LINEAR: f32 = -SQRT_2 * FRAC_2_SQRT_PI * LOG2_E;
    let bounded = s.max(x, s.splat(-9.0));
    let exponent =
        s.mul(bounded, s.mul_add(s.mul(bounded, bounded), s.splat(LINEAR * 0.044_715), s.splat(LINEAR)));
    s.div(x, s.add(s.splat(1.0), exp2(s, exponent)))
}

/// 1 / (1 + e⁻ˣ).
#[inline(always)]
fn sigmoid<S: Simd>(s: S, x: S::F) -> S::F {
    let exponent = s.mul(s.max(x, s.splat(-80.0)), s.splat(-LOG2_E));
    s.div(s.splat(1.0), s.add(s.splat(1.0), exp2(s, exponent)))
}

/// The bound on both inputs of gpt-oss's activation.
pub(super) const CLAMP: f32 = 7.0;

#[inline(always)]
pub(super) fn min<S: Simd>(s: S, x: S::F, limit: f32) -> S::F {
    s.mul(s.max(s.mul(x, s.splat(-1.0)), s.splat(-limit)), s.splat(-1.0))
}

#[inline(always)]
fn clamped_silu<S: Simd>(s: S, x: S::F) -> S::F {
    let x = min(s, x, CLAMP);
    s.mul(x, sigmoid(s, s.mul(x, s.splat(1.702))))
}

/// x times the normal distribution's share below x. Its tail is formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
fn exact_gelu<S: Simd>(s: S, x: S::F) -> S::F {
    const SERIES: [f32; 5] = [1.330_274_4, -1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53];
    const DENSITY_AT_0: f32 = FRAC_2_SQRT_PI * SQRT_2 / 4.0;
    let t = s.div(s.splat(1.0), s.mul_add(s.abs(x), s.splat(0.231_641_9), s.splat(1.0)));
    let mut series = s.splat(0.0);
    for coefficient in SERIES {
        series = s.mul(s.add(series, s.splat(coefficient * DENSITY_AT_0)), t);
    }
    let tail = s.mul(series, exp2(s, s.mul(s.mul(x, x), s.splat(-LOG2_E / 2.0))));
    s.sub(s.max(x, s.splat(0.0)), s.mul(s.abs(x), tail))
}

#[inline(always)]
pub(super) fn activate<S: Simd>(s: S, activation: Activation, x: S::F) -> S::F {
    match activation {
        Activation::Silu => silu(s, x),
        Activation::Gelu => gelu(s, x),
        Activation::Sigmoid => sigmoid(s, x),
        Activation::ClampedSilu => clamped_silu(s, x),
        Activation::ExactGelu => exact_gelu(s, x),
    }
}

#[inline(always)]
pub(super) fn sum_of_squares<S: Simd>(s: S, values: &[Lanes]) -> f32 {
    let mut sum = s.splat(0.0);
    for lanes in values {
        sum = s.mul_add(s.load(lanes), s.load(lanes), sum);
    }
    s.sum_lanes(sum)
}

#[inline(always)]
pub(super) fn largest_magnitude<S: Simd>(s: S, values: &[Lanes]) -> f32 {
    let mut largest = s.splat(0.0);
    for lanes in values {
        largest = s.max(largest, s.abs(s.load(lanes)));
    }
    s.max_lane(largest)
}

/// Each vector's largest lane, or else the sum of its lanes, as the lanes of one vector. Reducing
/// sixteen at once takes three operations each, and none waits for another.
#[inline(always)]
pub(super) fn reduce_each<S: Simd, const LARGEST: bool>(s: S, mut vectors: [S::F; LANES]) -> S::F {
    for count in [8, 4, 2, 1] {
        for index in 0..count {
            let [even, odd] = s.unzip(vectors[2 * index], vectors[2 * index + 1]);
            vectors[index] = if LARGEST { s.max(even, odd) } else { s.add(even, odd) };
        }
    }
    vectors[0]
}

/// So that an inverse never overflows.
pub(super) const SMALLEST_STEP: f32 = 1e-30;

/// The step that maps `magnitude` to the integer `limit`.
#[inline(always)]
pub(super) fn step(magnitude: f32, limit: f32) -> f32 {
    (magnitude * limit.recip()).max(SMALLEST_STEP)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Cpu, Isa, Kernel};

    struct Check;

    impl Kernel for Check {
        fn run<S: Simd>(self, s: S) {
            let at = |function: fn(S, S::F) -> S::F, x: f32| f64::from(s.store(function(s, s.splat(x)))[0]);
            for x in (-12_000..12_000).map(|step| step as f32 * 0.01003) {
                assert!((at(exp2, x) / f64::from(x).exp2() - 1.0).abs() < 4e-6, "exp2({x})");
                let exact = f64::from(x) / (1.0 + f64::from(-x).exp());
                assert!((at(silu, x) - exact).abs() <= 1e-5 * exact.abs() + 1e-30, "silu({x})");
                let (wide, slope) = (f64::from(x), (2.0 / std::f64::consts::PI).sqrt());
                let exact = wide / 2.0 * (1.0 + (slope * (wide + 0.044_715 * wide.powi(3))).tanh());
                assert!((at(gelu, x) - exact).abs() <= 1e-5 * exact.abs() + 1e-7, "gelu({x})");
            }
            // From Python's math.erf.
            for (x, exact) in
                [(-3.0, -0.004_049_694), (-0.5, -0.154_268_769), (0.1, 0.053_982_784), (2.0, 1.954_499_736)]
            {
                assert!((at(exact_gelu, x) - exact).abs() < 1e-6, "exact_gelu({x})");
            }
            assert_eq!([0.0, -127.0, f32::NEG_INFINITY].map(|x| at(exp2, x)), [1.0, 0.0, 0.0]);
        }
    }

    #[test]
    fn the_functions_keep_their_stated_error() {
        Isa::available().for_each(|isa| Cpu::new(isa).unwrap().run(Check));
    }
}
