//! The rotary embedding that a config.json describes.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::Value as Json;

use super::config::{CheckpointConfig, float};
use crate::error::{Result, invalid, unsupported};
use crate::rope::{DIVISORS, yarn_gain};
use crate::{Config, Family, Rope, RopeScaling, Yarn};

impl CheckpointConfig {
    /// transformers 5 has the base in there too, and an entry for each kind of layer if they differ.
    fn rope(&self) -> &Json {
        let all = [&self.rest["rope_parameters"], &self.rest["rope_scaling"]]
            .into_iter()
            .find(|rope| rope.is_object())
            .unwrap_or(&Json::Null);
        all.get("full_attention").unwrap_or(all)
    }

    fn rope_kind(&self) -> &str {
        self.rope()["rope_type"].as_str().or(self.rope()["type"].as_str()).unwrap_or("default")
    }

    fn of_rope(&self, key: &str) -> Option<f32> {
        float(&self.rope()[key]).or(self.float(key))
    }

    /// That of the layers without a window, whose heads have `head_dim` dimensions.
    pub fn main_rope(&self, family: &Family, head_dim: usize) -> Result<Rope> {
        let (factor, scaling) = self.rope_scaling()?;
        let share = self.of_rope("partial_rotary_factor").filter(|_| self.rope_kind() != "proportional");
        let base = self.of_rope("rope_theta").unwrap_or(if family.has_window_rope { 1e6 } else { 10_000.0 });
        Ok(Rope { base, dims: (head_dim as f32 * share.unwrap_or(1.0)) as usize, factor, scaling })
    }

    pub fn window_rope(&self, family: &Family, head_dim: usize) -> Option<Rope> {
        let base = float(&self.rest["rope_parameters"]["sliding_attention"]["rope_theta"]);
        let base = base.or(self.float("rope_local_base_freq")).unwrap_or(10_000.0);
        family.has_window_rope.then_some(Rope::plain(base, head_dim))
    }

    /// The factor that positions are divided by, and all else about the scaling.
    fn rope_scaling(&self) -> Result<(f32, Option<RopeScaling>)> {
        let first_context = self
            .of_rope("original_max_position_embeddings")
            .map_or(self.max_position_embeddings, |tokens| tokens as usize);
        let factor = float(&self.rope()["factor"])
            .unwrap_or(self.max_position_embeddings as f32 / first_context as f32);
        let scaling = |usual_gain: f32, yarn| {
            let (gain, temperature) = (
                self.of_rope("attention_factor").unwrap_or(usual_gain),
                self.of_rope("llama_4_scaling_beta").unwrap_or(0.0),
            );
            Some(RopeScaling { first_context, gain, yarn, temperature })
        };
        Ok(match self.rope_kind() {
            "default" | "llama3" | "proportional" => (1.0, None),
            "linear" => (factor, None),
            "longrope" | "su" => {
                (1.0, scaling((1.0 + factor.max(1.0).ln() / (first_context as f32).ln()).sqrt(), None))
            }
            "yarn" => {
                let weights = self
                    .of_rope("mscale")
                    .zip(self.of_rope("mscale_all_dim"))
                    .filter(|(own, all)| own * all != 0.0);
                let gain = weights.map_or(yarn_gain(factor, 1.0), |(own, all)| {
                    yarn_gain(factor, own) / yarn_gain(factor, all)
                });
                let turns =
                    [self.of_rope("beta_fast").unwrap_or(32.0), self.of_rope("beta_slow").unwrap_or(1.0)];
                (factor, scaling(gain, Some(Yarn { turns, is_rounded: self.rope()["truncate"] != false })))
            }
            other => {
                return Err(unsupported!(
                    "{other:?} rope scaling is not supported; linear, llama3, yarn and longrope are"
                ));
            }
        })
    }

    /// The tensors that divide the rotary frequencies, by name.
    pub fn rope_divisors(&self, config: &Config) -> Result<Vec<(&'static str, Vec<f32>)>> {
        let pairs = config.rope.dims / 2;
        let listed = |name, key: &str| {
            let values =
                Vec::<f32>::deserialize(&self.rope()[key]).ok().filter(|values| values.len() == pairs);
            values
                .map(|values| (name, values))
                .ok_or_else(|| invalid!("{key} in config.json must have {pairs} numbers"))
        };
        // Llama 3.1 stretches slow rotations by the full factor, fast ones not at all, and those between by a blend.
        let blended = |pair: usize| {
            let (low, high) = (
                self.of_rope("low_freq_factor").unwrap_or(1.0),
                self.of_rope("high_freq_factor").unwrap_or(4.0),
            );
            let turns = self.of_rope("original_max_position_embeddings").unwrap_or(8192.0)
                * config.rope.base.powf(-(pair as f32) / pairs as f32)
                / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
            (kept + (1.0 - kept) / self.of_rope("factor").unwrap_or(8.0)).recip()
        };
        Ok(match self.rope_kind() {
            "llama3" => vec![(DIVISORS[0], (0..pairs).map(blended).collect())],
            // Only the first pairs of a head turn. A file says so with a huge divisor for the others.
            "proportional" => {
                let turning = (pairs as f32 * self.of_rope("partial_rotary_factor").unwrap_or(1.0)) as usize;
                vec![(DIVISORS[0], (0..pairs).map(|pair| if pair < turning { 1.0 } else { 1e30 }).collect())]
            }
            "longrope" | "su" => {
                vec![listed(DIVISORS[1], "short_factor")?, listed(DIVISORS[2], "long_factor")?]
            }
            _ => Vec::new(),
        })
    }
}
