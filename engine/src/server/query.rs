//! From the body of a completion or chat request to requests for the engine.

use plateau_models::{ChatTemplate, Message, Specials, TokenId, Tokenizer};
use serde_json::Value;

use super::error::ApiError;
use super::fields::Fields;
use crate::{Error, Request, Sampling};

/// Prompts times `n`.
const MAX_CHOICES: usize = 128;
const MAX_TOP_LOGPROBS: i64 = 20;
/// OpenAI's default for a completion. A chat goes on until it ends or the context is full.
const COMPLETION_TOKENS: i64 = 16;
/// The steps of sampling, by llama-server's names.
const SAMPLERS: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Completion,
    Chat,
}

/// How the answer is to be given.
#[derive(Debug, Clone)]
pub struct Style {
    pub endpoint: Endpoint,
    pub stream: bool,
    pub include_usage: bool,
    /// How many alternatives to give for each token, if log-probabilities are wanted.
    pub logprobs: Option<usize>,
    pub echo: bool,
    /// The engine always makes a token. This drops it, as `max_tokens: 0` asks.
    pub prompt_only: bool,
    pub choices_per_prompt: usize,
}

pub struct Query {
    pub style: Style,
    /// One for each choice.
    pub requests: Vec<Request>,
}

pub struct Context<'a> {
    pub tokenizer: &'a Tokenizer,
    pub template: &'a ChatTemplate,
    /// The most tokens in one request.
    pub limit: usize,
    /// The model's context. Where it is more than `limit`, the pool is what limits.
    pub trained: usize,
}

impl Query {
    pub fn parse(endpoint: Endpoint, body: &[u8], context: &Context) -> Result<Self, ApiError> {
        let (fields, is_chat) = (Fields::parse(body)?, endpoint == Endpoint::Chat);
        fields.refuse_unsupported()?;
        let given = |name| fields.whole(name, -1, i64::MAX);
        let max_tokens = given("max_completion_tokens")?.or(given("max_tokens")?).or(given("n_predict")?);
        let max_tokens =
            usize::try_from(max_tokens.unwrap_or(if is_chat { -1 } else { COMPLETION_TOKENS })).ok();
        let alternatives =
            |name| Ok::<_, ApiError>(fields.whole(name, 0, MAX_TOP_LOGPROBS)?.map(|count| count as usize));
        let style = Style {
            endpoint,
            stream: fields.flag("stream", false)?,
            include_usage: fields
                .raw("stream_options")
                .is_some_and(|options| options["include_usage"] == true),
            logprobs: match fields.raw("logprobs") {
                Some(Value::Bool(wanted)) => wanted.then_some(alternatives("top_logprobs")?.unwrap_or(0)),
                _ => alternatives("logprobs")?,
            },
            echo: !is_chat && fields.flag("echo", false)?,
            prompt_only: max_tokens == Some(0),
            choices_per_prompt: fields.whole("n", 1, MAX_CHOICES as i64)?.unwrap_or(1) as usize,
        };
        let stop = match fields.raw("stop") {
            Some(Value::String(text)) => vec![text.clone()],
            _ => fields.get("stop", "a string or a list of strings")?.unwrap_or_default(),
        };
        let mut sampling = sampling(&fields)?;
        if fields.flag("ignore_eos", false)? {
            sampling.logit_bias.extend(context.tokenizer.ends().iter().map(|end| (*end, f32::NEG_INFINITY)));
        }
        let common = Request {
            sampling,
            stop,
            reuse_prefix: fields.flag("cache_prompt", true)?,
            score_prompt: style.echo && style.logprobs.is_some(),
            ..Request::new(Vec::new(), 1)
        };

        let prompts = if is_chat {
            vec![chat_prompt(&fields, context)?]
        } else {
            completion_prompts(&fields, context.tokenizer, style.choices_per_prompt)?
        };
        let mut requests = Vec::new();
        for prompt in prompts {
            let (length, limit) = (prompt.len(), context.limit);
            let output = max_tokens.unwrap_or(limit.saturating_sub(length).max(1));
            if length.saturating_add(output) > limit {
                return Err(ApiError::from(match limit < context.trained {
                    true => Error::BeyondPool { prompt: length, output, pool: limit },
                    false => Error::BeyondContext { prompt: length, output, context: limit },
                }));
            }
            let request = Request { prompt, max_tokens: output.max(1), ..common.clone() };
            request.check(context.tokenizer.len())?;
            requests.extend((0..style.choices_per_prompt as u64).map(|choice| {
                let sampling = Sampling {
                    seed: request.sampling.seed.wrapping_add(choice << 32),
                    ..request.sampling.clone()
                };
                Request { sampling, ..request.clone() }
            }));
        }
        Ok(Self { style, requests })
    }
}

/// The defaults are llama-server's.
fn sampling(fields: &Fields) -> Result<Sampling, ApiError> {
    // Not every seed survives as a float. llama-server's "random" is -1, signed or not.
    let seed = fields.get::<i128>("seed", "a whole number").or_else(|error| {
        fields.whole("seed", i64::MIN, i64::MAX).map(|seed| seed.map(i128::from)).map_err(|_| error)
    })?;
    let seed = seed.filter(|seed| ![-1, u32::MAX.into()].contains(seed));
    let order: Vec<&str> = fields.get("samplers", "a list of names")?.unwrap_or(SAMPLERS.into());
    if !order.into_iter().filter(|name| SAMPLERS.contains(name)).eq(SAMPLERS) {
        return Err(ApiError::field("samplers", format!("must have {}, in that order", SAMPLERS.join(", "))));
    }
    Ok(Sampling {
        temperature: fields.number("temperature", 0.8)?,
        top_k: fields.whole("top_k", -1, i64::MAX)?.unwrap_or(40).max(0) as usize,
        top_p: fields.number("top_p", 0.95)?,
        min_p: fields.number("min_p", 0.05)?,
        repeat_penalty: fields.number("repeat_penalty", fields.number("repetition_penalty", 1.0)?)?,
        repeat_window: usize::try_from(fields.whole("repeat_last_n", -1, i64::MAX)?.unwrap_or(64))
            .unwrap_or(usize::MAX),
        frequency_penalty: fields.number("frequency_penalty", 0.0)?,
        presence_penalty: fields.number("presence_penalty", 0.0)?,
        logit_bias: logit_bias(fields.raw("logit_bias"))
            .ok_or_else(|| ApiError::field("logit_bias", "must map token ids to numbers"))?,
        seed: seed.map_or_else(|| fastrand::u64(..), |seed| seed as u64),
    })
}

/// OpenAI's object, or llama-server's list of pairs, in which `false` bans a token.
fn logit_bias(value: Option<&Value>) -> Option<Vec<(TokenId, f32)>> {
    let entry = |token: Option<u32>, bias: &Value| {
        Some((TokenId(token?), if *bias == false { f32::NEG_INFINITY } else { bias.as_f64()? as f32 }))
    };
    match value {
        None => Some(Vec::new()),
        Some(Value::Object(entries)) => {
            entries.iter().map(|(token, bias)| entry(token.parse().ok(), bias)).collect()
        }
        Some(other) => {
            other.as_array()?.iter().map(|pair| entry(pair[0].as_u64()?.try_into().ok(), &pair[1])).collect()
        }
    }
}

fn completion_prompts(
    fields: &Fields,
    tokenizer: &Tokenizer,
    choices_each: usize,
) -> Result<Vec<Vec<TokenId>>, ApiError> {
    let invalid = || ApiError::field("prompt", "must be text, a list of token ids, or a list of either");
    let prompt = fields.raw("prompt").ok_or_else(|| ApiError::field("prompt", "is required"))?;
    let prompts = match prompt.as_array() {
        Some(list) if list.first().is_some_and(|first| !first.is_number()) => list,
        _ => std::slice::from_ref(prompt),
    };
    if prompts.len() * choices_each > MAX_CHOICES {
        return Err(ApiError::field(
            "prompt",
            format!("and n together ask for more than {MAX_CHOICES} choices"),
        ));
    }
    let tokens = |prompt: &Value| match prompt.as_str() {
        // With nothing to continue, a model starts from its BOS token.
        Some("") => Ok(Vec::from_iter(tokenizer.bos())),
        Some(text) => Ok(tokenizer.encode(text, true, Specials::Parse)),
        None => serde::Deserialize::deserialize(prompt).map_err(|_| invalid()),
    };
    prompts.iter().map(tokens).collect()
}

fn chat_prompt(fields: &Fields, context: &Context) -> Result<Vec<TokenId>, ApiError> {
    let invalid = |problem: &str| ApiError::field("messages", problem);
    let list = fields.raw("messages").and_then(Value::as_array).filter(|list| !list.is_empty());
    let message = |message: &Value| {
        let role = match message["role"].as_str() {
            Some("developer") => "system",
            Some(role @ ("system" | "user" | "assistant"))
                if message["tool_calls"].as_array().is_none_or(Vec::is_empty) =>
            {
                role
            }
            Some("tool" | "function" | "assistant") => {
                return Err(invalid("has tool calls, which this server does not support"));
            }
            _ => return Err(invalid("must each have the role system, developer, user or assistant")),
        };
        let content = match &message["content"] {
            Value::String(text) => Some(text.clone()),
            Value::Null if role == "assistant" => Some(String::new()),
            other => other
                .as_array()
                .and_then(|parts| parts.iter().map(|part| part["text"].as_str()).collect())
                .map(|parts: Vec<_>| parts.join("\n")),
        };
        Ok(Message {
            role: role.into(),
            content: content.ok_or_else(|| {
                invalid("must each have text as content; images and audio are not supported")
            })?,
            ..Message::default()
        })
    };
    let messages: Vec<Message> = list
        .ok_or_else(|| invalid("must be a list of at least one message"))?
        .iter()
        .map(message)
        .collect::<Result<_, _>>()?;
    context
        .template
        .encode(&messages, context.tokenizer)
        .map_err(|cause| invalid(&format!("cannot be used: {cause}")))
}
