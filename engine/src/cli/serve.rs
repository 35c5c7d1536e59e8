//! `plateau serve`.

use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use plateau_models::{ChatTemplate, read_text};

use super::shared::{EngineArgs, ModelArg, positive};
use crate::server::{Access, HeapFigures, Server};
use crate::{Engine, Footprint, Options};

/// Serve OpenAI's completions and chat over HTTP
#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelArg,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Sequences that run at once; also -np
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = positive)]
    parallel: usize,
    /// The KV pool in tokens, which all sequences share; 0 is the model's context
    #[arg(long, short, value_name = "N", default_value_t = 8192)]
    ctx_size: u32,
    /// Sequences that may wait; beyond that the answer is 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queue: u16,
    /// The model's name in responses [default: the name in its file]
    #[arg(long, short, value_name = "NAME")]
    alias: Option<String>,
    /// Require this key, or one of several separated by commas
    #[arg(long, value_name = "KEY", env = "PLATEAU_API_KEY", hide_env_values = true, value_delimiter = ',', value_parser = key)]
    api_key: Vec<String>,
    /// Let web pages of this origin call the server, or of any with *; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<String>,
    /// A Jinja chat template to use instead of the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// llama-server's switch for the file's own template, which is always used here
    #[arg(long = "jinja", hide = true)]
    _jinja: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

/// What no header could carry would lock every client out.
fn key(text: &str) -> Result<String, &'static str> {
    let is_usable = |key: &&str| !key.is_empty() && key.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    Some(text.trim())
        .filter(is_usable)
        .map(String::from)
        .ok_or("a key is one or more printable ASCII characters")
}

impl Serve {
    pub fn run(self, heap_figures: HeapFigures) -> Result<()> {
        let template = self
            .chat_template_file
            .as_deref()
            .map(read_text)
            .transpose()?
            .map(|source| ChatTemplate::new(&source));
        template.as_ref().map_or(Ok(()), ChatTemplate::check)?;
        let blueprint = self.model.model.blueprint()?;
        let pool_tokens = if self.ctx_size == 0 { blueprint.config.context } else { self.ctx_size as usize };
        let options = Options { sequences: self.parallel, pool_tokens, ..self.engine.options() };
        self.model.check_load(&options, 1, 1)?;
        let listener = TcpListener::bind((self.host.as_str(), self.port))
            .with_context(|| format!("cannot listen on {}:{}", self.host, self.port))?;

        let model = self.model.open()?;
        let template = template.or_else(|| model.chat_template().cloned()).unwrap_or_else(|| {
            eprintln!(
                "the model has no chat template, so chat uses ChatML; --chat-template-file gives another"
            );
            ChatTemplate::chat_ml()
        });
        if let Err(fault) = template.check() {
            eprintln!("chat will fail, since {fault}; --chat-template-file gives another");
        }
        let engine = Engine::new(&model, &options)?;
        drop(model);
        let (name, size) = (self.alias.unwrap_or(blueprint.name), Footprint::of(engine.regions()).total());
        eprintln!(
            "{}: {size} for {} sequences in a pool of {pool_tokens} tokens",
            name.escape_debug(),
            self.parallel
        );
        let access = Access {
            api_keys: self.api_key,
            origins: self.cors_origin.iter().map(|origin| origin.trim_end_matches('/').into()).collect(),
        };
        let capacity = self.parallel + usize::from(self.max_queue);
        Ok(Server { engine, model: name, template, access, capacity, heap_figures }.run(listener)?)
    }
}
