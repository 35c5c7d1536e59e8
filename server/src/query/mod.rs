//! The one type of request that every dialect is translated to.

pub mod chat;
mod fields;
pub mod infill;
pub mod prompt;
mod sampling;
pub mod tools;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use chat::{Chat, Rendered};
pub use fields::Fields;
use plateau_models::TokenId;
use plateau_models::chat::{Markup, Reader, Signature, Thought};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tools::ClientTool;

use super::error::ApiError;
use super::grammar::{Constraint, Format, Language, Schema, Shape, Source};
use super::line_limits::LineLimits;
use super::setup::Setup;
use super::steering::ThinkingBudget;
use plateau_engine::{Pooling, Request};

/// Prompts times `n`.
pub const MAX_CHOICES: usize = 128;
pub const MAX_TOP_LOGPROBS: i64 = 20;
/// What is kept for a query besides its tokens, and for each of its choices while it is being answered.
const QUERY_BYTES: usize = 8 << 10;
const CHOICE_BYTES: usize = 1 << 10;
const MAX_NAMED_TOOLS: usize = 16;

pub struct Query {
    pub prompts: Vec<Vec<TokenId>>,
    pub choices_per_prompt: usize,
    /// What every choice's request is made from. Its `max_tokens` may be more than there is room for.
    pub common: Request,
    pub is_stream: bool,
    /// How many alternatives to give for each token, if log-probabilities are wanted.
    pub logprobs: Option<usize>,
    pub echo: bool,
    /// How a chat's answer is to be read.
    reading: Option<(Arc<Markup>, Thought, Arc<[Signature]>)>,
    pub client_tools: Vec<ClientTool>,
    /// The most tokens of thinking, and the tokens that end it.
    thinking_budget: Option<(usize, Arc<[TokenId]>)>,
    pub line_limits: LineLimits,
    /// Whether a stream tells how far its prompt has been read.
    pub returns_progress: bool,
    pub omissions: Omissions,
    parts_reasoning: bool,
    /// What the dialect keeps of the body for its reply.
    pub dialect_bytes: usize,
    limit: usize,
}

/// What a request asked for and does not get. The log and the reply's headers say so.
#[derive(Debug, Clone, Default)]
pub struct Omissions {
    /// The types of tools that the model is not shown.
    pub tools: BTreeSet<String>,
    /// The keywords of schemas that the answer may break.
    pub keywords: BTreeSet<&'static str>,
}

impl Omissions {
    /// Each kind that there is any of, by name, with commas between them.
    pub fn lists(&self) -> impl Iterator<Item = (&'static str, String)> {
        let tools = Vec::from_iter(self.tools.iter().map(String::as_str)).join(",");
        let keywords = Vec::from_iter(self.keywords.iter().copied()).join(",");
        [("tools_left_out", tools), ("not_enforced", keywords)]
            .into_iter()
            .filter(|(_, list)| !list.is_empty())
    }
}

/// A query that has yet to be checked.
pub struct Draft {
    pub query: Query,
    shape: Shape,
}

impl Draft {
    /// Reads what all dialects share. `limits` are the dialect's names for the most tokens to generate.
    pub fn new(
        fields: &Fields,
        setup: &Setup,
        limits: &[&'static str],
        usual_limit: Option<usize>,
    ) -> Result<Self, ApiError> {
        let asked = limits
            .iter()
            .map(|name| fields.whole(name, -1, i64::MAX))
            .find_map(Result::transpose)
            .transpose()?;
        let max_tokens = match asked {
            Some(asked) => usize::try_from(asked).ok().or(setup.defaults.max_tokens),
            None => setup.defaults.max_tokens.or(usual_limit),
        };
        let stop = match fields.raw("stop") {
            Some(json) if json.starts_with('"') => Vec::from_iter(fields.text("stop")?),
            _ => fields.get("stop", "a string or a list of strings")?.unwrap_or_default(),
        };
        let common = Request {
            sampling: sampling::read(fields, setup)?,
            stop,
            ignore_end: fields.flag("ignore_eos")?.unwrap_or(false),
            ..Request::new(Vec::new(), max_tokens.unwrap_or(usize::MAX))
        };
        let mut draft = Self::of(common, fields, setup)?;
        draft.query.is_stream = fields.flag("stream")?.unwrap_or(false);
        draft.query.returns_progress = draft.query.is_stream && fields.flag("return_progress")? == Some(true);
        let time = fields.whole("t_max_predict_ms", -1, i64::MAX)?.filter(|time| *time > 0);
        draft.query.line_limits = LineLimits::new(
            fields.whole("n_indent", 0, i64::MAX)?.unwrap_or(0) as usize,
            time.map(|time| Duration::from_millis(time as u64)),
        );
        draft.shape.format = Self::own_format(fields)?;
        Ok(draft)
    }

    /// llama-server's `grammar` and `json_schema`, which it takes on every endpoint.
    fn own_format(fields: &Fields) -> Result<Option<Format>, ApiError> {
        match (fields.text("grammar")?, fields.value("json_schema")?) {
            (None, Value::Null) => Ok(None),
            (None, schema) => {
                Ok(Some(Format { field: "json_schema", language: Language::Schema(Schema::lenient(schema)) }))
            }
            (Some(source), Value::Null) => {
                Ok(Some(Format { field: "grammar", language: Language::Gbnf(source) }))
            }
            _ => Err(ApiError::field("grammar", "cannot be used with json_schema")),
        }
    }

    pub fn embedding(fields: &Fields, setup: &Setup, pooling: Pooling) -> Result<Self, ApiError> {
        Self::of(Request { embed: Some(pooling), ..Request::new(Vec::new(), 0) }, fields, setup)
    }

    fn of(mut common: Request, fields: &Fields, setup: &Setup) -> Result<Self, ApiError> {
        common.reuse_prefix = fields.flag("cache_prompt")?.unwrap_or(setup.defaults.cache_prompt);
        common.cache_scope = fields.text("cache_salt")?.map_or(0, |salt| scope_within(0, &salt));
        let query = Query {
            prompts: Vec::new(),
            choices_per_prompt: 1,
            common,
            is_stream: false,
            logprobs: None,
            echo: false,
            reading: None,
            client_tools: Vec::new(),
            thinking_budget: None,
            line_limits: LineLimits::default(),
            returns_progress: false,
            omissions: Omissions::default(),
            parts_reasoning: true,
            dialect_bytes: 0,
            limit: setup.limit,
        };
        Ok(Self { query, shape: Shape::default() })
    }

    pub fn set_format(&mut self, format: Option<Format>) -> Result<(), ApiError> {
        if let (Some(own), Some(other)) = (&self.shape.format, &format) {
            return Err(ApiError::field(own.field, format!("cannot be used with {}", other.field)));
        }
        self.shape.format = self.shape.format.take().or(format);
        Ok(())
    }

    pub fn set_chat(&mut self, mut chat: Chat, fields: &Fields, setup: &Setup) -> Result<(), ApiError> {
        self.set_format(chat.format.take())?;
        let rendered = Chat { format: self.shape.format.take(), ..chat }.render(fields, setup)?;
        self.query.prompts = vec![rendered.tokens(setup, fields.lease)?];
        let Rendered { prompt, signatures, client_tools, left_out_tools, thinking_budget, calls, format } =
            rendered;
        self.query.parts_reasoning =
            fields.text("reasoning_format")?.map_or(setup.defaults.parts_reasoning, |name| name != "none");
        self.query.common.spelled =
            if signatures.is_empty() { &setup.thinking_marks } else { &setup.marks }.clone();
        self.query.reading = Some((prompt.markup.clone(), prompt.thought, signatures));
        self.query.client_tools = client_tools;
        self.query.omissions.tools =
            left_out_tools.iter().take(MAX_NAMED_TOOLS).map(|kind| plain_word(kind)).collect();
        if let Some(tokens) = thinking_budget.filter(|_| prompt.thought != Thought::Over) {
            self.query.thinking_budget = Some((tokens, setup.end_of_thinking.clone()));
            self.query.common.mask = Some(vec![u32::MAX; setup.tokenizer.len().div_ceil(32)].into());
        }
        self.shape = Shape { format, calls, chat: Some((prompt.markup, prompt.thought)) };
        Ok(())
    }

    /// `key` is the client's API key, or is empty if none is needed.
    pub fn finish(self, key: &str, setup: &Setup) -> Result<(Query, Option<Source>), ApiError> {
        let Self { mut query, shape } = self;
        let (wants_answer, common) = (query.common.max_tokens > 0, &mut query.common);
        setup.model_kind.check(common.embed)?;
        common.cache_scope = scope_within(common.cache_scope, key);
        common.score_prompt = query.echo && query.logprobs.is_some();
        for prompt in &query.prompts {
            if prompt.len() + usize::from(wants_answer) > setup.limit {
                return Err(setup.too_long(prompt.len(), true));
            }
            plateau_engine::check_prompt(prompt, setup.tokenizer.len())?;
        }
        let grammar = shape.into_source()?;
        query.omissions.keywords.extend(grammar.iter().flat_map(|grammar| &grammar.not_enforced));
        if grammar.is_some() && common.ignore_end {
            return Err(ApiError::field(
                "ignore_eos",
                "cannot be used with a grammar, a schema or a required tool",
            ));
        }
        if common.ignore_end {
            common
                .sampling
                .logit_bias
                .extend(setup.tokenizer.ends().iter().map(|end| (*end, f32::NEG_INFINITY)));
        }
        query.request(0).check(setup.tokenizer.len())?;
        Ok((query, grammar))
    }
}

/// As much of a client's word as a header and a line of the log can hold.
fn plain_word(word: &str) -> String {
    word.chars().filter(|c| c.is_ascii_alphanumeric() || "_-.".contains(*c)).take(64).collect()
}

/// It is the same in every process, for the disk cache. To aim at another's scope, a client would need that one's key and salt.
fn scope_within(outer: u64, secret: &str) -> u64 {
    let digest = Sha256::new().chain_update(outer.to_le_bytes()).chain_update(secret).finalize();
    u64::from_le_bytes(*digest.first_chunk().expect("it has 32 bytes"))
}

impl Query {
    /// What a grammar allows must show in the text, so every mark is spelled.
    pub fn constrain(&mut self, constraint: &Constraint, setup: &Setup) {
        (self.common.mask, self.common.spelled) = (Some(constraint.first_mask.clone()), setup.marks.clone());
        self.omissions.keywords.extend(constraint.has_loose_one_of.then_some("oneOf"));
    }

    pub(super) fn thinking_budget(&self) -> Option<ThinkingBudget> {
        let ((tokens, closing), (markup, thought, tools)) =
            self.thinking_budget.clone().zip(self.reading.clone())?;
        Some(ThinkingBudget::new(Reader::new(markup, thought, tools), tokens, closing))
    }

    pub fn reader(&self) -> Option<Reader> {
        let reader =
            self.reading.clone().map(|(markup, thought, tools)| Reader::new(markup, thought, tools))?;
        Some(if self.parts_reasoning { reader } else { reader.leaving_thoughts() })
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }

    pub fn prompt(&self, choice: usize) -> &[TokenId] {
        &self.prompts[choice / self.choices_per_prompt]
    }

    /// What a choice may generate: what was asked for, or the rest of the context.
    pub fn max_tokens(&self, choice: usize) -> usize {
        self.common.max_tokens.min(self.limit - self.prompt(choice).len())
    }

    /// The engine always makes a token, even where `max_tokens` is 0.
    pub fn request(&self, choice: usize) -> Request {
        let mut request = Request {
            prompt: self.prompt(choice).into(),
            max_tokens: self.max_tokens(choice).max(1),
            ..self.common.clone()
        };
        request.sampling.seed =
            request.sampling.seed.wrapping_add(((choice % self.choices_per_prompt) as u64) << 32);
        request
    }

    /// The heap that it holds until it has been answered.
    pub fn bytes(&self) -> usize {
        let tokens: usize = self.prompts.iter().map(Vec::capacity).sum();
        let signatures = self.reading.iter().flat_map(|(_, _, tools)| tools.iter()).map(Signature::bytes);
        let tools = signatures.chain(self.client_tools.iter().map(ClientTool::bytes));
        QUERY_BYTES
            + self.dialect_bytes
            + tokens * size_of::<TokenId>()
            + self.choices() * CHOICE_BYTES
            + self.common_bytes()
            + tools.sum::<usize>()
    }

    /// The heap that the engine holds for a choice while it runs.
    pub fn engine_bytes(&self, choice: usize) -> usize {
        // A token, and its share of the table of blocks.
        (self.prompt(choice).len() + self.max_tokens(choice)) * (size_of::<TokenId>() + 1)
            + self.common_bytes()
    }

    fn common_bytes(&self) -> usize {
        let Request { sampling, stop, mask, .. } = &self.common;
        let stops: usize = stop.iter().map(|stop| stop.len() + size_of::<String>()).sum();
        2 * size_of_val(&*sampling.logit_bias) + stops + mask.as_deref().map_or(0, size_of_val)
    }
}

/// OpenAI's `n`, or llama-server's name for it.
pub fn choices_per_prompt(fields: &Fields) -> Result<usize, ApiError> {
    let count = fields
        .whole("n", 1, MAX_CHOICES as i64)?
        .or(fields.whole("n_cmpl", 1, MAX_CHOICES as i64)?)
        .unwrap_or(1);
    fields.refuse(&[("best_of", &Value::from([1, count]).to_string())])?;
    Ok(count as usize)
}
