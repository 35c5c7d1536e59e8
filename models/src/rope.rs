//! How fast each pair of a head turns.

use std::f64::consts::TAU;

use crate::config::{Config, Rope, RopeScaling, Yarn};
use crate::error::{Result, invalid};
use crate::gguf::{self, Tensors};

/// Divisors of the frequencies, which files store as tensors: Llama 3.1's, and LongRoPE's for short and long contexts.
pub(crate) const DIVISORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

#[derive(Debug, Clone, PartialEq)]
pub struct Rotation {
    /// Radians per position for each rotated pair of a head, with all scaling applied.
    pub frequencies: Box<[f64]>,
    pub gain: f32,
}

pub(crate) fn yarn_gain(factor: f32, weight: f32) -> f32 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// The divisors for sequences within the first context, and for longer ones.
pub(crate) struct Divisors([Vec<f32>; 2]);

impl Divisors {
    pub fn read(config: &Config, tensors: &Tensors) -> Result<Self> {
        let pairs = config.rope.dims / 2;
        let read = |name: &str| {
            let Some((name, info)) =
                [DIVISORS[0], name].into_iter().find_map(|name| Some((name, tensors.get(name)?)))
            else {
                return Ok(vec![1.0; pairs]);
            };
            let values = ((info.rows, info.cols) == (1, pairs))
                .then(|| gguf::dequantize(info.dtype, tensors.data(info)));
            let values = values.filter(|values| values.iter().all(|value| value.is_finite() && *value > 0.0));
            values.ok_or_else(|| invalid!("{name} must hold {pairs} positive numbers"))
        };
        Ok(Self([read(DIVISORS[1])?, read(DIVISORS[2])?]))
    }

    /// One for each of the model's [ropes](Config::ropes). The choice of divisors is the same for all sequences, so that
    /// they can share blocks.
    pub fn rotations(&self, config: &Config, longest: usize) -> Vec<Rotation> {
        let plain =
            |rope: Rope, pair: usize| f64::from(rope.base).powf(-(pair as f64) / (rope.dims / 2) as f64);
        let rope @ Rope { factor, scaling, .. } = config.rope;
        let divisors = &self.0[usize::from(scaling.is_some_and(|scaling| longest > scaling.first_context))];
        let scaled = |pair: usize| match scaling {
            Some(RopeScaling { first_context, yarn: Some(yarn), .. }) => {
                let slowed = yarn_share(yarn, first_context, rope, pair);
                plain(rope, pair) / f64::from(divisors[pair]) * (1.0 - slowed + slowed / f64::from(factor))
            }
            _ => plain(rope, pair) / f64::from(divisors[pair] * factor),
        };
        let main = Rotation {
            frequencies: (0..rope.dims / 2).map(scaled).collect(),
            gain: scaling.map_or(1.0, |scaling| scaling.gain),
        };
        let unscaled = |rope: Rope| Rotation {
            frequencies: (0..rope.dims / 2).map(|pair| plain(rope, pair)).collect(),
            gain: 1.0,
        };
        [main].into_iter().chain(config.window_rope.map(unscaled)).collect()
    }
}

/// How much of the scaling a pair gets, from 0 to 1.
fn yarn_share(Yarn { turns, is_rounded }: Yarn, first_context: usize, rope: Rope, pair: usize) -> f64 {
    let dims = rope.dims as f64;
    let pair_that_turns =
        |turns: f32| dims / 2.0 * (first_context as f64 / (f64::from(turns) * TAU)).log(rope.base.into());
    let [low, high] = turns.map(pair_that_turns);
    let (low, high) = if is_rounded { (low.floor(), high.ceil()) } else { (low, high) };
    let (low, high) = (low.max(0.0), high.min(dims - 1.0));
    ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
}
