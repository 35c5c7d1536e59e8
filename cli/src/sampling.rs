//! The options for sampling, of `run` and as the defaults of `serve`.

use clap::Args;
use plateau_models::SamplingAdvice;

use plateau_engine::Sampling;

#[derive(Args)]
#[command(
    next_help_heading = "Sampling (the model's file may set other defaults)",
    allow_negative_numbers = true
)]
pub struct SamplingArgs {
    /// 0 always takes the likeliest token [default: 0 for run, 0.8 for serve]
    #[arg(long, visible_alias = "temp")]
    temperature: Option<f32>,
    /// Keep this many tokens; 0 keeps all [default: 40]
    #[arg(long)]
    top_k: Option<i64>,
    /// Keep the fewest tokens whose probabilities reach this sum [default: 0.95]
    #[arg(long)]
    top_p: Option<f32>,
    /// Keep tokens with at least this share of the likeliest one's probability [default: 0.05]
    #[arg(long)]
    min_p: Option<f32>,
    /// Discourage recent tokens by this factor [default: 1]
    #[arg(long)]
    repeat_penalty: Option<f32>,
    /// How many tokens are recent; -1 is all [default: 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<i64>,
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
    /// Everything but the seed. A flag overrides what the model's file advises.
    pub fn settings(&self, advice: &SamplingAdvice, usual_temperature: f32) -> Sampling {
        if !advice.unsupported.is_empty() {
            eprintln!(
                "the model's file asks for samplers that this engine lacks: {}",
                advice.unsupported.join(", ")
            );
        }
        let repeat_last_n = self.repeat_last_n.or(advice.repeat_last_n).unwrap_or(64);
        Sampling {
            temperature: self.temperature.or(advice.temperature).unwrap_or(usual_temperature),
            top_k: self.top_k.or(advice.top_k).unwrap_or(40).max(0) as usize,
            top_p: self.top_p.or(advice.top_p).unwrap_or(0.95),
            min_p: self.min_p.or(advice.min_p).unwrap_or(0.05),
            repeat_penalty: self.repeat_penalty.or(advice.repeat_penalty).unwrap_or(1.0),
            repeat_window: usize::try_from(repeat_last_n).unwrap_or(usize::MAX),
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            ..Sampling::default()
        }
    }

    pub fn seed(&self) -> Option<u64> {
        self.seed.filter(|seed| *seed != -1).map(|seed| seed as u64)
    }
}
