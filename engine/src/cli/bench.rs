//! `plateau bench`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use plateau_models::TokenId;
use serde::Serialize;

use super::shared::{EngineArgs, ModelArg, output, positive, report};
use crate::{Engine, Op, Options, Request};

/// Time all prompts, then all decoding, as llama-batched-bench does
#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelArg,
    /// Sequences, each with a prompt of its own
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = positive)]
    parallel: usize,
    /// Tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = positive)]
    prompt_len: usize,
    /// Decode steps
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = positive)]
    gen_len: usize,
    /// Write the figures as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Serialize)]
struct Figures {
    prefill_tokens_per_s: f64,
    decode_tokens_per_s: f64,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let json = output(&self.json)?;
        let options = Options { prefill_first: true, profile: self.profile, ..self.engine.options() };
        let options = options.sized_for(self.parallel, self.prompt_len + self.gen_len);
        self.model.check_load(&options, self.prompt_len, self.gen_len + 1)?;
        let mut engine = Engine::new(&self.model.open()?, &options)?;
        let (mut rng, vocab) = (fastrand::Rng::with_seed(0), engine.tokenizer().len() as u32);
        for _ in 0..self.parallel {
            let prompt = (0..self.prompt_len).map(|_| TokenId(rng.u32(..vocab))).collect();
            // The first token comes with the prompt, and each decode step gives one more.
            engine.submit(Request {
                ignore_end: true,
                reuse_prefix: false,
                ..Request::new(prompt, self.gen_len + 1)
            })?;
        }
        let mut times = [Duration::ZERO; 2];
        let mut ops = [[Duration::ZERO; Op::ALL.len()]; 2];
        while !engine.is_idle() {
            let start = Instant::now();
            let step = engine.step();
            let phase = usize::from(step.decode_tokens > 0);
            times[phase] += start.elapsed();
            step.spans.iter().for_each(|span| ops[phase][span.op as usize] += span.duration);
        }
        if self.profile {
            for op in Op::ALL {
                println!("{:14} {:10.1?} {:10.1?}", op.name(), ops[0][op as usize], ops[1][op as usize]);
            }
        }
        let rate = |tokens: usize, time: Duration| (self.parallel * tokens) as f64 / time.as_secs_f64();
        let (prefill, decode) = (rate(self.prompt_len, times[0]), rate(self.gen_len, times[1]));
        let figures = Figures { prefill_tokens_per_s: prefill, decode_tokens_per_s: decode };
        report(
            json.as_ref(),
            &figures,
            &format!("prefill {prefill:.1} tokens/s\ndecode  {decode:.1} tokens/s\n"),
        )
    }
}
