//! The options for sampling, of `run` and as the defaults of `serve`.

use clap::Args;

use crate::Sampling;

#[derive(Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingArgs {
    /// 0 always takes the likeliest token [default: 0 for run, 0.8 for serve]
    #[arg(long, visible_alias = "temp")]
    temperature: Option<f32>,
    /// Keep this many tokens; 0 keeps all
    #[arg(long, default_value_t = 40)]
    top_k: i64,
    /// Keep the fewest tokens whose probabilities reach this sum
    #[arg(long, default_value_t = 0.95)]
    top_p: f32,
    /// Keep tokens with at least this share of the likeliest one's probability
    #[arg(long, default_value_t = 0.05)]
    min_p: f32,
    /// Discourage recent tokens by this factor
    #[arg(long, default_value_t = 1.0)]
    repeat_penalty: f32,
    /// How many tokens are recent; -1 is all
    #[arg(long, value_name = "N", default_value_t = 64)]
    repeat_last_n: i64,
    /// Subtract this for each time a token has been generated
    #[arg(long, default_value_t = 0.0)]
    frequency_penalty: f32,
    /// Subtract this if a token has been generated at all
    #[arg(long, default_value_t = 0.0)]
    presence_penalty: f32,
    /// Seed for sampling [default: -1, which is random]
    #[arg(long)]
    seed: Option<i128>,
}

impl SamplingArgs {
    /// Everything but the seed.
    pub fn settings(&self, usual_temperature: f32) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(usual_temperature),
            top_k: self.top_k.max(0) as usize,
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            repeat_window: usize::try_from(self.repeat_last_n).unwrap_or(usize::MAX),
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            ..Sampling::default()
        }
    }

    pub fn seed(&self) -> Option<u64> {
        self.seed.filter(|seed| *seed != -1).map(|seed| seed as u64)
    }
}
