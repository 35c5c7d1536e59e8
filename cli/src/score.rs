//! `plateau score`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use plateau_models::{Specials, TokenId, read_text};
use serde::Serialize;

use super::shared::{EngineArgs, ModelArg, output, report};
use plateau_engine::{Engine, Request};

/// Give the log-probability of each token of a text, and its perplexity
#[derive(Args)]
pub struct Score {
    #[command(flatten)]
    model: ModelArg,
    /// The text, which must fit the model's context
    #[arg(long, short)]
    file: PathBuf,
    /// Write every token's figures as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Serialize)]
struct Scores {
    model: String,
    perplexity: f64,
    tokens: Vec<TokenId>,
    logprobs: Vec<f32>,
    top_tokens: Vec<TokenId>,
}

impl Score {
    pub fn run(self) -> Result<()> {
        let inputs = [self.model.model.files(), vec![self.file.clone()]].concat();
        let (json, text) = (output(&self.json, &inputs)?, read_text(&self.file)?);
        let model = self.model.open()?;
        let tokens = model.tokenizer().encode(&text, true, Specials::AsText);
        let (file, count, context) = (self.file.display(), tokens.len(), model.config().context);
        ensure!(count >= 2, "{file} has {count} tokens, and scoring needs at least 2");
        ensure!(
            count <= context,
            "{file} has {count} tokens, which exceeds the model's context of {context}"
        );

        let mut engine = Engine::new(&model, &self.engine.options().sized_for(1, count))?;
        engine.submit(Request { score_prompt: true, ..Request::new(tokens.clone(), 1) })?;
        let (mut logprobs, mut top_tokens) = (Vec::new(), Vec::new());
        while !engine.is_idle() {
            for event in engine.step().events().filter(|event| !event.generated) {
                logprobs.push(event.logits[event.token.index()] - event.log_normaliser());
                top_tokens.push(event.likeliest(1)[0].0);
            }
        }
        let perplexity =
            (-logprobs.iter().copied().map(f64::from).sum::<f64>() / logprobs.len() as f64).exp();
        ensure!(!perplexity.is_nan(), "the model's logits are not numbers: its weights are corrupt");
        let scores = Scores { model: self.model.model.to_string(), perplexity, tokens, logprobs, top_tokens };
        report(json.as_ref(), &scores, &format!("perplexity {perplexity:.3} over {count} tokens\n"))
    }
}
