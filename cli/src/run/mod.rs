//! `plateau run`.

mod answerer;
mod batch;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use answerer::{AnswerSchema, Answerer};
use anyhow::{Context, Result, ensure};
use clap::Args;
use plateau_models::chat::{Conversation, Ending};
use plateau_models::{Message, Model, Specials, TokenId, read_text};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use serde_json::Value;

use super::sampling::SamplingArgs;
use super::shared::{DraftArg, EngineArgs, ModelArg, positive};
use plateau_engine::{Engine, Finish, Options, Request, Sampling};
use plateau_server::Defaults;
use plateau_server::grammar::STACK_BYTES;

/// The pool of a conversation, unless the model's context is shorter.
const CONVERSATION_TOKENS: usize = 8192;
/// The pool of a batch, unless it needs less, or its longest prompt more.
const BATCH_TOKENS: usize = 32_768;

/// Answer a prompt or a file of them, or hold a conversation on a terminal
#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelArg,
    /// What to ask; anything that is piped in follows it [default: standard input, turn by turn if it is a terminal]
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
    /// Answer with JSON that fits this schema, given as JSON or as a file's path
    #[arg(long, short, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// Answer each line of this JSON Lines file: a string, or an object with "prompt" or "messages"
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    batch: Option<PathBuf>,
    /// Where a batch's answers go; a file that has some is resumed [default: standard output]
    #[arg(long, short, value_name = "FILE", requires = "batch")]
    out: Option<PathBuf>,
    /// Prompts of a batch that run at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = positive, requires = "batch")]
    parallel: usize,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    draft: DraftArg,
}

/// Says so if the input is slow to end, since the program would seem to hang on a pipe that it has only inherited.
fn read_piped() -> Result<String> {
    let (done, waiting) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if waiting.recv_timeout(Duration::from_secs(2)) == Err(mpsc::RecvTimeoutError::Timeout) {
            eprintln!("reading standard input until it ends; add </dev/null if there is none");
        }
    });
    let text = io::read_to_string(io::stdin()).context("cannot read standard input");
    drop(done);
    text
}

impl Run {
    /// On a thread with the stack that following a schema may need.
    pub fn run(self) -> Result<()> {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(|| self.execute())?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn execute(self) -> Result<()> {
        let schema = self.schema()?;
        if let Some(path) = &self.batch {
            return self.answer_batch(path, schema);
        }
        let piped = (!io::stdin().is_terminal()).then(read_piped).transpose()?;
        let prompt = match (self.prompt.clone(), piped) {
            (Some(prompt), Some(piped)) if !piped.trim().is_empty() => Some(format!("{prompt}\n\n{piped}")),
            (prompt, piped) => prompt.or(piped),
        };
        ensure!(prompt.as_ref().is_none_or(|text| !text.is_empty()), "the prompt is empty");
        let model = self.open()?;
        let Some(prompt) = prompt else { return self.converse(&model, schema) };
        let tokens = self.encode(&model, &self.after_system(&[Message::new("user", &prompt)]))?;
        let pool_tokens = model.config().context.min(tokens.len() + self.gen_len);
        answer(&mut self.start(&model, 1, pool_tokens, schema)?, tokens, 0, &AtomicBool::new(false)).map(drop)
    }

    fn schema(&self) -> Result<Option<Value>> {
        let Some(given) = &self.json_schema else { return Ok(None) };
        let text =
            if given.trim_start().starts_with('{') { given.clone() } else { read_text(given.as_ref())? };
        serde_json::from_str(&text).map(Some).context("--json-schema is not JSON")
    }

    fn open(&self) -> Result<Model> {
        let model = self.model.open()?;
        if model.chat_template().is_none() && !self.raw {
            eprintln!("the model has no chat template, so it continues the text as it is");
        }
        Ok(model)
    }

    fn after_system(&self, messages: &[Message]) -> Vec<Message> {
        self.system.iter().map(|text| Message::new("system", text)).chain(messages.iter().cloned()).collect()
    }

    /// Every prompt is checked before the first is answered.
    fn answer_batch(&self, path: &Path, schema: Option<Value>) -> Result<()> {
        let prompts = batch::read_prompts(path)?;
        let (mut out, done): (Box<dyn Write>, _) =
            match self.out.as_ref().filter(|out| out.as_os_str() != "-") {
                Some(out) => batch::resume(out, &prompts).map(|(file, done)| (Box::new(file) as _, done))?,
                None => (Box::new(io::stdout()), 0),
            };
        if done > 0 {
            eprintln!("{done} of {} prompts have their answers already", prompts.len());
        }
        if done == prompts.len() {
            return Ok(());
        }
        let model = self.open()?;
        let limit = model.config().context.min(self.ctx_size.unwrap_or(usize::MAX));
        let encode = |prompt: &batch::Prompt| {
            let place = || format!("{}, line {}", path.display(), prompt.line);
            let tokens = self.encode(&model, &self.after_system(&prompt.messages)).with_context(place)?;
            ensure!(
                tokens.len() < limit,
                "{}: the prompt has {} tokens, and the limit is {limit}",
                place(),
                tokens.len()
            );
            Ok(tokens)
        };
        let encoded: Vec<Vec<TokenId>> = prompts[done..].iter().map(encode).collect::<Result<_>>()?;
        let longest = limit.min(encoded.iter().map(Vec::len).max().unwrap_or(0) + self.gen_len);
        let sequences = self.parallel.min(encoded.len());
        let pool_tokens = (sequences * longest).min(BATCH_TOKENS).max(longest);
        batch::answer(
            &mut self.start(&model, sequences, pool_tokens, schema)?,
            (&prompts, done),
            encoded,
            &mut out,
        )
    }

    /// Each turn sends the whole conversation again; the prefix cache makes that cheap.
    fn converse(&self, model: &Model, schema: Option<Value>) -> Result<()> {
        let mut answerer = self.start(model, 1, CONVERSATION_TOKENS.min(model.config().context), schema)?;
        // The prompt and the echo stay on the terminal when the answers go to a file.
        let mut editor = DefaultEditor::with_config(
            Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build(),
        )?;
        let (interrupted, mut messages) = (Arc::new(AtomicBool::new(false)), self.after_system(&[]));
        signal_hook::flag::register(signal_hook::consts::SIGINT, interrupted.clone())?;
        eprintln!("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D ends the conversation.");
        for turn in 0.. {
            let line = match editor.readline("> ") {
                Ok(line) if line.trim() == "/exit" => break,
                Ok(line) if line.trim() == "/clear" => {
                    messages = self.after_system(&[]);
                    eprintln!("[the conversation is forgotten]");
                    continue;
                }
                Ok(line) if !line.trim().is_empty() => line,
                Ok(_) | Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => break,
                Err(other) => return Err(other.into()),
            };
            interrupted.store(false, Ordering::Relaxed);
            let mut asked = [&messages[..], &[Message::new("user", &line)]].concat();
            let prompt = self.fit(model, &mut asked, answerer.limit())?;
            match answer(&mut answerer, prompt, turn, &interrupted) {
                Ok(answer) => messages = [asked, vec![Message::new("assistant", &answer)]].concat(),
                Err(refusal) if refusal.is::<plateau_engine::Error>() => eprintln!("[{refusal}]"),
                Err(other) => return Err(other),
            }
        }
        Ok(())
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

    /// `-c` overrides `pool_tokens`.
    fn start(
        &self,
        model: &Model,
        sequences: usize,
        pool_tokens: usize,
        schema: Option<Value>,
    ) -> Result<Answerer> {
        let schema = schema.map(|schema| AnswerSchema::compile(schema, model.tokenizer())).transpose()?;
        let options =
            Options { sequences, pool_tokens: self.ctx_size.unwrap_or(pool_tokens), ..self.engine.options() };
        let seed = self.sampling.seed().unwrap_or_else(|| fastrand::u64(..));
        let common = Request {
            sampling: Sampling { seed, ..self.sampling.settings(model.sampling(), 0.0) },
            stop: self.stop.clone(),
            ..Request::new(Vec::new(), self.gen_len)
        };
        let engine = Engine::with_draft(model, self.draft.open(&options)?.as_ref(), &options)?;
        Ok(Answerer::new(engine, common, schema))
    }

    fn encode(&self, model: &Model, messages: &[Message]) -> Result<Vec<TokenId>> {
        match model.chat_template().filter(|_| !self.raw) {
            Some(template) => {
                // A schema describes the whole answer, so there is no room for thinking.
                let variables =
                    self.json_schema.as_ref().map(|_| Defaults::thinking(false)).unwrap_or_default();
                let (messages, ending) = (messages.into(), Ending::usual(messages));
                let conversation = Conversation { messages, ending, variables, ..Conversation::default() };
                Ok(template.encode_conversation(conversation, model.tokenizer())?)
            }
            None => {
                let text = Vec::from_iter(messages.iter().map(|message| message.content.as_str())).join("\n");
                Ok(model.tokenizer().encode(&text, true, Specials::Parse))
            }
        }
    }
}

/// Prints an answer as it comes, and gives it.
fn answer(
    answerer: &mut Answerer,
    prompt: Vec<TokenId>,
    turn: u64,
    interrupted: &AtomicBool,
) -> Result<String> {
    let (id, mut out) = (answerer.submit(prompt, turn)?, io::stdout().lock());
    let written = loop {
        if interrupted.load(Ordering::Relaxed) {
            break answerer.cancel(id);
        }
        if let Some((_, written)) =
            answerer.step(|text| out.write_all(text.as_bytes()).and_then(|()| out.flush()))?.pop()
        {
            break written;
        }
    };
    writeln!(out)?;
    match written.finish {
        None => eprintln!("[interrupted]"),
        Some(Finish::Length) => eprintln!("[stopped at the limit of {} tokens]", written.tokens),
        Some(_) => {}
    }
    Ok(written.text)
}
