//! `plateau run`.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use clap::Args;
use plateau_models::{Message, Model, Specials, TokenId};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::sampling::SamplingArgs;
use super::shared::{DraftArg, EngineArgs, ModelArg, positive};
use crate::{Engine, Finish, Options, Request, Sampling};

/// The pool of a conversation, unless the model's context is shorter.
const CONVERSATION_TOKENS: usize = 8192;

/// Answer a prompt, or hold a conversation on a terminal
#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelArg,
    /// What to ask [default: standard input, turn by turn if it is a terminal]
    #[arg(long, short, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A system message
    #[arg(long, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens in an answer
    #[arg(long, short = 'n', visible_alias = "max-tokens", value_name = "N", default_value_t = 512, value_parser = positive)]
    gen_len: usize,
    /// The KV pool in tokens [default: what the prompt needs, or 8192 for a conversation]
    #[arg(long, short, value_name = "N", value_parser = positive)]
    ctx_size: Option<usize>,
    /// End an answer before this text; may be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    draft: DraftArg,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let prompt = match &self.prompt {
            None if io::stdin().is_terminal() => None,
            None => Some(io::read_to_string(io::stdin())?),
            given => given.clone(),
        };
        ensure!(prompt.as_ref().is_none_or(|text| !text.is_empty()), "the prompt is empty");
        let model = self.model.open()?;
        if model.chat_template().is_none() && !self.raw {
            eprintln!("the model has no chat template, so it continues the text as it is");
        }
        let mut messages = Vec::from_iter(self.system.iter().map(|text| Message::new("system", text)));
        let Some(prompt) = prompt else { return self.converse(&model, messages) };
        messages.push(Message::new("user", &prompt));
        let tokens = self.encode(&model, &messages)?;
        self.answer(&mut self.start(&model, tokens.len() + self.gen_len)?, tokens, &AtomicBool::new(false))
            .map(drop)
    }

    /// Each turn sends the whole conversation again; the prefix cache makes that cheap.
    fn converse(&self, model: &Model, mut messages: Vec<Message>) -> Result<()> {
        let mut engine = self.start(model, CONVERSATION_TOKENS)?;
        // The prompt and the echo stay on the terminal when the answers go to a file.
        let mut editor = DefaultEditor::with_config(
            Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build(),
        )?;
        let interrupted = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(signal_hook::consts::SIGINT, interrupted.clone())?;
        eprintln!("Ctrl-C stops an answer, and Ctrl-D ends the conversation.");
        loop {
            let line = match editor.readline("> ") {
                Ok(line) if !line.trim().is_empty() => line,
                Ok(_) | Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(other) => return Err(other.into()),
            };
            interrupted.store(false, Ordering::Relaxed);
            let mut asked = [&messages[..], &[Message::new("user", &line)]].concat();
            let prompt = self.fit(model, &mut asked, engine.max_request_tokens())?;
            match self.answer(&mut engine, prompt, &interrupted) {
                Ok(answer) => messages = [asked, vec![Message::new("assistant", &answer)]].concat(),
                Err(refusal) if refusal.is::<crate::Error>() => eprintln!("[{refusal}]"),
                Err(other) => return Err(other),
            }
        }
    }

    /// Forgets the oldest turns until the answer has room. Gives the prompt.
    fn fit(&self, model: &Model, messages: &mut Vec<Message>, limit: usize) -> Result<Vec<TokenId>> {
        let (oldest, room) = (usize::from(self.system.is_some()), limit - self.gen_len.min(limit / 2));
        let mut prompt = self.encode(model, messages)?;
        if prompt.len() > room && messages.len() > oldest + 1 {
            eprintln!("[the oldest turns no longer fit in {limit} tokens]");
        }
        while prompt.len() > room && messages.len() > oldest + 1 {
            messages.drain(oldest..oldest + 2);
            prompt = self.encode(model, messages)?;
        }
        Ok(prompt)
    }

    fn start(&self, model: &Model, tokens: usize) -> Result<Engine> {
        let pool_tokens = self.ctx_size.unwrap_or(tokens.min(model.config().context));
        let options = Options { sequences: 1, pool_tokens, ..self.engine.options() };
        Ok(Engine::with_draft(model, self.draft.open(&options)?.as_ref(), &options)?)
    }

    fn encode(&self, model: &Model, messages: &[Message]) -> Result<Vec<TokenId>> {
        match model.chat_template().filter(|_| !self.raw) {
            Some(template) => Ok(template.encode(messages, model.tokenizer())?),
            None => {
                let text = Vec::from_iter(messages.iter().map(|message| message.content.as_str())).join("\n");
                Ok(model.tokenizer().encode(&text, true, Specials::Parse))
            }
        }
    }

    fn answer(&self, engine: &mut Engine, prompt: Vec<TokenId>, interrupted: &AtomicBool) -> Result<String> {
        let limit = self.gen_len.min(engine.max_request_tokens().saturating_sub(prompt.len())).max(1);
        let id = engine.submit(Request {
            sampling: Sampling {
                seed: self.sampling.seed().unwrap_or_else(|| fastrand::u64(..)),
                ..self.sampling.settings(0.0)
            },
            stop: self.stop.clone(),
            ..Request::new(prompt, limit)
        })?;
        let (mut out, mut answer, mut finish) = (io::stdout().lock(), String::new(), None);
        while !engine.is_idle() && !interrupted.load(Ordering::Relaxed) {
            for event in engine.step().events() {
                out.write_all(event.text.as_bytes())?;
                out.flush()?;
                answer.push_str(event.text);
                finish = event.finish;
            }
        }
        writeln!(out)?;
        if engine.cancel(id) {
            eprintln!("[interrupted]");
        } else if finish == Some(Finish::Length) {
            eprintln!("[stopped at the limit of {limit} tokens]");
        }
        Ok(answer)
    }
}
