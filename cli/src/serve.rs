//! `plateau serve`.

use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use plateau_models::{Blueprint, Bytes, ChatTemplate, Model, SamplingAdvice, read_text};
use serde_json::{Map, Value};

use super::sampling::SamplingArgs;
use super::shared::{DiskCacheArgs, DraftArg, EngineArgs, ModelArg, positive};
use plateau_engine::{Engine, Footprint, Options, Pooling, REQUEST_MEMORY};
use plateau_server::{Access, Defaults, Heap, Loaded, Server};

/// With less, ordinary requests would not fit.
const MIN_REQUEST_MEMORY: Bytes = Bytes::mib(8);
/// The default pool, which holds a coding agent's conversation, and the least that it is cut to where memory is short.
const USUAL_POOL_TOKENS: usize = 32_768;
const LEAST_POOL_TOKENS: usize = 2048;
/// Its inputs are short, and each is done in one step, so it takes many to fill a batch.
const ENCODER_SEQUENCES: usize = 64;

/// Serve OpenAI's, Anthropic's and llama-server's APIs over HTTP
#[derive(Args)]
#[command(
    args_override_self = true,
    after_help = "llama-server's usual flags and LLAMA_* variables work too."
)]
pub struct Serve {
    #[command(flatten)]
    model: ModelArg,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Sequences that run at once; also -np [default: 4, or 64 for an encoder]
    #[arg(long, value_name = "N", value_parser = positive)]
    parallel: Option<usize>,
    /// The KV pool in tokens, which all sequences share; 0 is the model's context [default: 32768, or the model's
    /// context if that is shorter, or less if memory is short]
    #[arg(long, short, value_name = "N")]
    ctx_size: Option<u32>,
    /// Sequences that may wait; beyond that the answer is 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queue: u16,
    /// The memory that all requests and connections share
    #[arg(long, value_name = "SIZE", default_value_t = REQUEST_MEMORY)]
    request_memory: Bytes,
    /// The model's name in responses [default: the name in its file]
    #[arg(long, short, value_name = "NAME")]
    alias: Option<String>,
    /// The most tokens in an answer, for requests that set no limit; -1 is no limit
    #[arg(long, short = 'n', value_name = "N", default_value_t = -1)]
    n_predict: i64,
    /// Serve embeddings from a model whose file does not say that it was made for them
    #[arg(long)]
    embeddings: bool,
    /// How embeddings are made: mean, cls or last; implies --embeddings [default: as the model's file says, or mean]
    #[arg(long, value_name = "KIND")]
    pooling: Option<Pooling>,
    /// Use the prefix cache only for requests that ask for it
    #[arg(long)]
    no_cache_prompt: bool,
    /// Write no line for each request
    #[arg(long)]
    log_disable: bool,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    chat: ChatArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    draft: DraftArg,
    #[command(flatten)]
    disk: DiskCacheArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Access")]
struct AccessArgs {
    /// Require this key, or one of several separated by commas; also PLATEAU_API_KEY
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    api_key: Vec<String>,
    /// Require one of the keys in this file, which has one on each line
    #[arg(long, value_name = "FILE")]
    api_key_file: Vec<PathBuf>,
    /// Let web pages of this origin call the server, or of any with *; may be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    cors_origin: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Chat")]
struct ChatArgs {
    /// A Jinja chat template to use instead of the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// The same as text, or chatml
    #[arg(long, value_name = "JINJA", conflicts_with = "chat_template_file")]
    chat_template: Option<String>,
    /// Variables for the template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Whether the model is told to think, where its template has a switch
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    reasoning: Switch,
    /// The most tokens of thinking, for requests that set no budget; -1 is no limit
    #[arg(long, value_name = "N", default_value_t = -1)]
    reasoning_budget: i64,
    /// Leave thinking in the content
    #[arg(long)]
    raw_reasoning: bool,
    /// Start a new message even if the last is the assistant's
    #[arg(long)]
    no_prefill_assistant: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
    Auto,
}

impl AccessArgs {
    fn read(&self) -> Result<Access> {
        // What no header could carry would lock every client out.
        let usable = |key: &str| {
            let is_usable =
                !key.trim().is_empty() && key.trim().bytes().all(|byte| (b' '..=b'~').contains(&byte));
            is_usable
                .then(|| key.trim().to_owned())
                .context("a key is one or more printable ASCII characters")
        };
        let mut api_keys: Vec<String> =
            self.api_key.iter().map(|key| usable(key).context("--api-key")).collect::<Result<_>>()?;
        for path in &self.api_key_file {
            let (text, count) = (read_text(path)?, api_keys.len());
            let lines = (1..).zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim));
            for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
                api_keys.push(usable(line).with_context(|| format!("{}, line {number}", path.display()))?);
            }
            ensure!(api_keys.len() > count, "{} has no key", path.display());
        }
        let origins =
            self.cors_origin.iter().map(|origin| origin.trim().trim_end_matches('/').into()).collect();
        Ok(Access { api_keys, origins })
    }
}

impl ChatArgs {
    fn template(&self) -> Result<Option<ChatTemplate>> {
        let template = match (&self.chat_template_file, self.chat_template.as_deref()) {
            (Some(path), _) => ChatTemplate::new(&read_text(path)?),
            (_, Some("chatml")) => ChatTemplate::chat_ml(),
            (_, Some(source)) if source.contains("{{") => ChatTemplate::new(source),
            (_, Some(name)) => bail!(
                "--chat-template takes Jinja or chatml, not {name:?}; the model's own is used without it"
            ),
            (None, None) => return Ok(None),
        };
        template.check()?;
        Ok(Some(template))
    }

    fn variables(&self) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.clone().unwrap_or_default();
        if self.reasoning != Switch::Auto {
            variables.append(&mut Defaults::thinking(self.reasoning == Switch::On));
        }
        variables
    }
}

impl Serve {
    pub fn run(self, heap: Heap) -> Result<()> {
        ensure!(
            self.request_memory >= MIN_REQUEST_MEMORY,
            "--request-memory must be at least {MIN_REQUEST_MEMORY}"
        );
        let server = Server {
            access: self.access.read()?,
            max_queue: self.max_queue.into(),
            request_memory: self.request_memory.0 as usize,
            logs_requests: !self.log_disable,
            heap,
        };
        let template = self.chat.template()?;
        self.defaults(&SamplingAdvice::default())?;
        let listener = TcpListener::bind((self.host.as_str(), self.port))
            .with_context(|| format!("cannot listen on {}:{}", self.host, self.port))?;
        server.run(listener, move || self.load(template))
    }

    fn defaults(&self, advice: &SamplingAdvice) -> Result<Defaults> {
        let sampling = self.sampling.settings(advice, Defaults::default().sampling.temperature);
        sampling.check(0)?;
        Ok(Defaults {
            sampling,
            seed: self.sampling.seed(),
            max_tokens: self.n_predict.try_into().ok(),
            cache_prompt: !self.no_cache_prompt,
            template_variables: self.chat.variables(),
            thinking_budget: self.chat.reasoning_budget.try_into().ok(),
            parts_reasoning: !self.chat.raw_reasoning,
            continues_assistant: !self.chat.no_prefill_assistant,
        })
    }

    /// The engine's options and what it will take, if there is room for that.
    fn size(&self, blueprint: &Blueprint) -> Result<(Options, Footprint)> {
        let (context, draft) = (blueprint.config.context, self.draft.blueprint(&self.engine.options())?);
        let usual = Options::default().sequences;
        let usual = if blueprint.config.family.is_encoder() { ENCODER_SEQUENCES } else { usual };
        let sequences = self.parallel.unwrap_or(usual);
        let base = Options { sequences, disk_cache: self.disk.options()?, ..self.engine.options() };
        let options = |pool_tokens| Options { pool_tokens, ..base.clone() };
        let predict = |tokens| Footprint::predict_with_draft(blueprint, draft.as_ref(), &options(tokens));
        // A pool that nobody asked for leaves as much again for the rest of the machine.
        let fits_twice = |tokens| {
            let twice =
                |needed: Footprint| Footprint { kv_cache: needed.kv_cache + needed.kv_cache, ..needed };
            predict(tokens)
                .and_then(|needed| twice(needed).with_host_scratch(self.request_memory).check_available())
                .is_ok()
        };
        let pool_tokens = match self.ctx_size {
            Some(0) => context,
            Some(tokens) => tokens as usize,
            // Each text takes at least a block, however short it is.
            None if blueprint.config.family.is_encoder() => {
                context + sequences * plateau_engine::BLOCK_TOKENS
            }
            None => default_pool_tokens(context, fits_twice),
        };
        let needed = predict(pool_tokens)?;
        needed.with_host_scratch(self.request_memory).check_available()?;
        Ok((options(pool_tokens), needed))
    }

    fn pooling(&self, model: &Model) -> Result<Pooling, String> {
        let refusal = "this model's file declares no pooling, so it was not made for embeddings and its vectors would \
                       retrieve badly; start the server with --embeddings or --pooling to get them anyway";
        let refusal = match (model.config().classifier, model.config().family.is_encoder()) {
            (Some(_), _) => return Err("this model is a reranker; see /v1/rerank".into()),
            (None, true) => {
                "this model does not say how its tokens are pooled; start the server with --pooling mean or cls"
            }
            (None, false) => refusal,
        };
        let own = || {
            let name = model.pooling().or(self.embeddings.then_some("mean")).ok_or(refusal)?;
            name.parse().map_err(|cause| format!("{cause}; see --pooling"))
        };
        let pooling = self.pooling.map_or_else(own, Ok)?;
        plateau_engine::ModelKind::of(model.config())
            .check(Some(pooling))
            .map_err(|cause| format!("the {cause}"))?;
        Ok(pooling)
    }

    fn load(self, template: Option<ChatTemplate>) -> Result<Loaded> {
        let blueprint = self.model.model.blueprint()?;
        let ((options, needed), context) = (self.size(&blueprint)?, blueprint.config.context);
        let path = self.model.model.fetch()?;
        let model = Model::open(&path)?;
        let (pooling, defaults) = (self.pooling(&model), self.defaults(model.sampling())?);
        let engine = Engine::with_draft(&model, self.draft.open(&options)?.as_ref(), &options)?;

        let name = self.alias.unwrap_or(blueprint.name);
        let place = options.device.gpu()?.map_or(String::new(), |gpu| format!(" on {}", gpu.name));
        let is_cut = self.ctx_size.is_none() && options.pool_tokens < context.min(USUAL_POOL_TOKENS);
        eprintln!(
            "{}: {}{place} for {} sequences in a pool of {} tokens{}, and up to {} for requests; the model's context is \
             {context} tokens",
            name.escape_debug(),
            needed.total(),
            options.sequences,
            options.pool_tokens,
            if is_cut { " (memory is short; -c sets it)" } else { "" },
            self.request_memory
        );
        if let Some(disk) = &options.disk_cache {
            eprintln!("the prefix cache is kept in {} too, up to {}", disk.folder.display(), disk.size);
        }
        let has_chat = model.config().generates();
        let template = template.or_else(|| model.chat_template().cloned()).unwrap_or_else(|| {
            if has_chat {
                eprintln!(
                    "the model has no chat template, so chat uses ChatML; --chat-template-file gives another"
                );
            }
            ChatTemplate::chat_ml()
        });
        match template.markup() {
            _ if !has_chat => {}
            Ok(markup) => eprintln!("{markup}"),
            Err(fault) => eprintln!("chat will fail, since {fault}; --chat-template-file gives another"),
        }
        let file_name = path.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(Loaded {
            engine,
            name,
            file_name,
            template,
            pooling,
            reranker: model.reranker().map_err(|cause| cause.to_string()),
            defaults,
        })
    }
}

fn default_pool_tokens(context: usize, fits: impl Fn(usize) -> bool) -> usize {
    let usual = context.min(USUAL_POOL_TOKENS);
    let smaller = (LEAST_POOL_TOKENS..usual).step_by(LEAST_POOL_TOKENS).rev();
    [usual].into_iter().chain(smaller).find(|tokens| fits(*tokens)).unwrap_or(usual.min(LEAST_POOL_TOKENS))
}

#[cfg(test)]
mod tests {
    use super::default_pool_tokens;

    #[test]
    fn the_default_pool_is_cut_to_the_context_and_to_what_fits() {
        let pools = [(131_072, 99_999), (5000, 99_999), (131_072, 11_000), (131_072, 0), (512, 0)]
            .map(|(context, room)| default_pool_tokens(context, |tokens| tokens <= room));
        assert_eq!(pools, [32_768, 5000, 10_240, 2048, 512]);
    }
}
