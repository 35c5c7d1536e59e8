//! How fast each pair of a head turns.

use std::f64::consts::TAU;

use crate::config::{Config, RopeScaling, Yarn};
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
        let pairs = config.rope_dims / 2;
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

    /// What [`Layer::rope`](crate::Layer::rope) counts. One choice serves all sequences, so that they can share blocks.
    pub fn rotations(&self, config: &Config, longest: usize) -> Vec<Rotation> {
        let pairs = config.rope_dims / 2;
        let plain = |base: f32, pair: usize| f64::from(base).powf(-(pair as f64) / pairs as f64);
        let divisors =
            &self.0[usize::from(config.stretch.is_some_and(|stretch| longest > stretch.first_context))];
        let stretched = |pair: usize| {
            let (frequency, scale) = (plain(config.rope_base, pair), config.rope_scale);
            match config.stretch {
                Some(RopeScaling { first_context, yarn: Some(yarn), .. }) => {
                    let slowed = yarn_share(yarn, first_context, config, pair);
                    frequency / f64::from(divisors[pair]) * (1.0 - slowed + slowed / f64::from(scale))
                }
                _ => frequency / f64::from(divisors[pair] * scale),
            }
        };
        let main = Rotation {
            frequencies: (0..pairs).map(stretched).collect(),
            gain: config.stretch.map_or(1.0, |stretch| stretch.gain),
        };
        let local =
            |base| Rotation { frequencies: (0..pairs).map(|pair| plain(base, pair)).collect(), gain: 1.0 };
        [main].into_iter().chain(config.window.and_then(|window| window.rope_base).map(local)).collect()
    }
}

/// How much of the scaling a pair gets, from 0 to 1.
fn yarn_share(Yarn { turns, is_rounded }: Yarn, first_context: usize, config: &Config, pair: usize) -> f64 {
    let dims = config.rope_dims as f64;
    let pair_that_turns = |turns: f32| {
        dims / 2.0 * (first_context as f64 / (f64::from(turns) * TAU)).log(config.rope_base.into())
    };
    let [low, high] = turns.map(pair_that_turns);
    let (low, high) = if is_rounded { (low.floor(), high.ceil()) } else { (low, high) };
    let (low, high) = (low.max(0.0), high.min(dims - 1.0));
    ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
}
