//! From the engine's tokens to OpenAI's responses, whole or in chunks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use plateau_models::{TokenId, Tokenizer};
use serde_json::{Value, json};

use super::query::{Endpoint, Query, Style};
use super::worker::Update;
use crate::Finish;

/// A token with its log-probabilities, which the first token of a prompt lacks.
struct Scored {
    token: TokenId,
    /// Where it begins in the choice's text, in bytes and in characters.
    offset: (usize, usize),
    logprobs: Option<(f32, Vec<(TokenId, f32)>)>,
}

#[derive(Default)]
struct Choice {
    /// Text that has yet to be sent.
    text: String,
    /// Tokens that have yet to be sent. One whose text is held back waits with it.
    tokens: VecDeque<Scored>,
    /// The extent of the tokens so far, and the bytes of text that have become certain.
    offset: (usize, usize),
    certain: usize,
    finish: Option<Finish>,
    /// The extents of the echoed prompt's tokens that have yet to be scored.
    echoed: VecDeque<(usize, usize)>,
}

pub(super) struct Answer {
    style: Style,
    tokenizer: Arc<Tokenizer>,
    /// The fields that every response and chunk starts with.
    head: Value,
    choices: Vec<Choice>,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// The length of a token's text, in bytes and in characters.
fn extent(piece: &[u8]) -> (usize, usize) {
    (piece.len(), piece.iter().filter(|byte| *byte & 0xC0 != 0x80).count())
}

impl Choice {
    fn score(&mut self, token: TokenId, piece: &[u8], logprobs: Option<(f32, Vec<(TokenId, f32)>)>) {
        self.tokens.push_back(Scored { token, offset: self.offset, logprobs });
        let (bytes, characters) = self.echoed.pop_front().unwrap_or_else(|| extent(piece));
        self.offset = (self.offset.0 + bytes, self.offset.1 + characters);
    }
}

impl Answer {
    pub fn new(Query { style, requests }: &Query, model: &str, tokenizer: Arc<Tokenizer>) -> Self {
        let (prefix, object) = match (style.endpoint, style.stream) {
            (Endpoint::Completion, _) => ("cmpl", "text_completion"),
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let choice = |request: &crate::Request| {
            let mut choice = Choice::default();
            if style.echo {
                let has_bos = request.prompt.first().copied() == tokenizer.bos() && tokenizer.adds_bos();
                let (bos, shown) = request.prompt.split_at(usize::from(has_bos));
                choice.text = tokenizer.decode(shown);
                let extents = bos.iter().map(|_| (0, 0)).chain(tokenizer.decode_each(shown).map(extent));
                choice.echoed.extend(extents.filter(|_| request.score_prompt));
            }
            if request.score_prompt {
                choice.score(request.prompt[0], tokenizer.piece(request.prompt[0]), None);
            }
            choice
        };
        Self {
            head: json!({"id": format!("{prefix}-{:032x}", fastrand::u128(..)), "object": object, "created": unix_time(), "model": model}),
            choices: requests.iter().map(choice).collect(),
            prompt_tokens: requests
                .iter()
                .step_by(style.choices_per_prompt)
                .map(|request| request.prompt.len())
                .sum(),
            cached_tokens: 0,
            completion_tokens: 0,
            style: style.clone(),
            tokenizer,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish.is_some())
    }

    pub fn add(&mut self, update: Update) {
        let choice = &mut self.choices[update.choice];
        let is_dropped = update.generated && self.style.prompt_only;
        if update.logprobs.is_some() && !is_dropped && update.finish != Some(Finish::EndToken) {
            choice.score(update.token, self.tokenizer.piece(update.token), update.logprobs);
        }
        if !update.generated {
            choice.certain = choice.offset.0;
        } else if !is_dropped {
            choice.text.push_str(&update.text);
            choice.certain += update.text.len();
            self.completion_tokens += 1;
        }
        choice.finish = update.finish.map(|finish| if is_dropped { Finish::Length } else { finish });
        if update.finish.is_some() && update.choice.is_multiple_of(self.style.choices_per_prompt) {
            self.cached_tokens += update.cached_tokens;
        }
    }

    /// What opens a stream: in a chat, a chunk that gives each choice its role.
    pub fn first_chunks(&self) -> Vec<Value> {
        let role = |index| {
            self.chunk(json!([{"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": null, "finish_reason": null}]))
        };
        (0..self.choices.len()).filter(|_| self.style.endpoint == Endpoint::Chat).map(role).collect()
    }

    /// What is new of one choice, if anything is.
    pub fn next_chunk(&mut self, index: usize) -> Option<Value> {
        let choice = &self.choices[index];
        let is_new = !choice.text.is_empty() || choice.finish.is_some();
        is_new.then(|| self.take(index, "delta")).map(|choice| self.chunk(json!([choice])))
    }

    pub fn last_chunk(&self) -> Option<Value> {
        self.style.include_usage.then(|| self.with(json!([]), self.usage()))
    }

    pub fn whole(mut self) -> Value {
        let choices: Vec<Value> = (0..self.choices.len()).map(|index| self.take(index, "message")).collect();
        self.with(choices.into(), self.usage())
    }

    fn chunk(&self, choices: Value) -> Value {
        self.with(choices, Value::Null)
    }

    fn with(&self, choices: Value, usage: Value) -> Value {
        let mut response = self.head.clone();
        (response["choices"], response["usage"]) = (choices, usage);
        response
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }

    /// Takes a choice's unsent text and tokens. `field` is where a chat keeps them.
    fn take(&mut self, index: usize, field: &str) -> Value {
        let choice = &mut self.choices[index];
        let is_all_certain = choice.finish.is_some_and(|finish| finish != Finish::StopString);
        let count =
            choice.tokens.partition_point(|scored| is_all_certain || scored.offset.0 < choice.certain);
        let (text, tokens): (_, Vec<Scored>) =
            (std::mem::take(&mut choice.text), choice.tokens.drain(..count).collect());
        let reason = choice.finish.map(|finish| if finish == Finish::Length { "length" } else { "stop" });
        let mut taken = json!({"index": index, "finish_reason": reason, "logprobs": self.style.logprobs.map(|_| self.logprobs(&tokens))});
        match self.style.endpoint {
            Endpoint::Completion => taken["text"] = text.into(),
            Endpoint::Chat if self.style.stream => taken[field] = json!({"content": text}),
            Endpoint::Chat => taken[field] = json!({"role": "assistant", "content": text}),
        }
        taken
    }

    fn logprobs(&self, tokens: &[Scored]) -> Value {
        let spelled = |token: TokenId| match str::from_utf8(self.tokenizer.spelling(token)) {
            Ok(text) => text.to_owned(),
            Err(_) => self
                .tokenizer
                .piece(token)
                .iter()
                .fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
        };
        if self.style.endpoint == Endpoint::Chat {
            let entry = |token: TokenId, logprob: f32| json!({"token": spelled(token), "logprob": logprob, "bytes": self.tokenizer.piece(token)});
            let content = tokens.iter().filter_map(|scored| {
                let (own, alternatives) = scored.logprobs.as_ref()?;
                let mut own = entry(scored.token, *own);
                own["top_logprobs"] =
                    alternatives.iter().map(|(token, logprob)| entry(*token, *logprob)).collect();
                Some(own)
            });
            return json!({"content": Vec::from_iter(content)});
        }
        // A completion always lists the chosen token among the alternatives.
        let top = |scored: &Scored| {
            let (own, alternatives) = scored.logprobs.as_ref()?;
            Some(
                alternatives
                    .iter()
                    .chain([&(scored.token, *own)])
                    .map(|(token, logprob)| (spelled(*token), *logprob))
                    .collect::<Value>(),
            )
        };
        json!({
            "tokens": Vec::from_iter(tokens.iter().map(|scored| spelled(scored.token))),
            "token_logprobs": Vec::from_iter(tokens.iter().map(|scored| Some(scored.logprobs.as_ref()?.0))),
            "top_logprobs": Vec::from_iter(tokens.iter().map(top)),
            "text_offset": Vec::from_iter(tokens.iter().map(|scored| scored.offset.1)),
        })
    }
}
