//! Requests to an OpenAI-compatible server. They go only to the URL given: no proxy, and no redirect.

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Uri;

use super::stress::Stress;
use crate::workload::{Cancel, Job, Pattern};

/// A request may wait behind many long prompts.
const PATIENCE: Duration = Duration::from_secs(900);
/// After this, a request that is made to be too large is abandoned, which is part of the stress.
const LARGE_PATIENCE: Duration = Duration::from_millis(500);
const MAX_REPLY_BYTES: u64 = 64 << 20;

/// One token each in most vocabularies, so that a prompt's length follows its number of words.
pub(crate) const WORDS: [&str; 48] = [
    "the", "and", "for", "are", "but", "not", "you", "all", "can", "had", "her", "was", "one", "our", "out",
    "day", "get", "has", "him", "his", "how", "man", "new", "now", "old", "see", "two", "way", "who", "did",
    "its", "let", "put", "say", "she", "too", "use", "any", "end", "far", "few", "got", "own", "run", "set",
    "top", "try", "war",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Completion,
    Chat,
    /// Chat whose answer must fit a JSON schema.
    Schema,
    /// Chat that must call a tool.
    Tool,
    Stress(Stress),
}

pub(super) struct Ask<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub max_tokens: usize,
    pub stream: bool,
    pub reuse_prefix: bool,
    pub hang_up: Option<Cancel>,
}

#[derive(Debug, Default)]
pub(super) struct Reply {
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    /// Known only for a stream.
    pub first_token: Option<Duration>,
}

#[derive(Debug)]
pub(super) struct Failure {
    pub status: Option<u16>,
    pub message: String,
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self { status: None, message: cause.to_string() }
    }
}

#[derive(Clone)]
pub(crate) struct Client {
    agent: Agent,
    /// Ends in `/v1`.
    pub base: String,
    api_key: Option<String>,
    model: Option<String>,
    /// The kinds that the server answers, each with the tokens of its empty prompt.
    kinds: Vec<(Kind, f64)>,
    tokens_per_word: f64,
}

impl Client {
    pub fn new(url: &str, api_key: Option<String>, model: Option<String>) -> Result<Self> {
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let is_plain_http = url.parse::<Uri>().is_ok_and(|uri| {
            uri.scheme_str() == Some("http")
                && uri.host().is_some_and(|host| !host.is_empty())
                && uri.query().is_none()
        });
        ensure!(is_plain_http, "--url must be a plain HTTP address such as http://127.0.0.1:8080");
        let root = ["/", "/completions", "/chat", "/v1"]
            .iter()
            .fold(url.as_str(), |url, ending| url.trim_end_matches(ending));
        let agent = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .max_idle_connections(0)
            .build()
            .into();
        Ok(Self {
            agent,
            base: format!("{root}/v1"),
            api_key,
            model,
            kinds: Vec::new(),
            tokens_per_word: 1.0,
        })
    }

    pub(super) fn port(&self) -> u16 {
        self.base.parse::<Uri>().ok().and_then(|uri| uri.port_u16()).unwrap_or(80)
    }

    fn authorized<B>(&self, request: ureq::RequestBuilder<B>, timeout: Duration) -> ureq::RequestBuilder<B> {
        let request = request.config().timeout_global(Some(timeout)).build();
        self.api_key
            .iter()
            .fold(request, |request, key| request.header("authorization", format!("Bearer {key}")))
    }

    /// The status of a request for the list of models, and the first model on it. `None` if nothing answers.
    pub(super) fn models(&self) -> Option<(u16, Option<String>)> {
        let mut response = self
            .authorized(self.agent.get(format!("{}/models", self.base)), Duration::from_secs(10))
            .call()
            .ok()?;
        let list: Value = serde_json::from_str(&response.body_mut().read_to_string().unwrap_or_default())
            .unwrap_or_default();
        Some((response.status().as_u16(), list["data"][0]["id"].as_str().map(String::from)))
    }

    /// Finds which requests the server takes, and how many tokens a word is. Returns notes on those it refuses.
    pub(super) fn calibrate(&mut self, asked: Pattern) -> Result<Vec<String>> {
        self.model = self.model.take().or_else(|| self.models()?.1);
        let (mut refusals, all_words) = (Vec::new(), WORDS.join(" "));
        self.kinds.clear();
        for (kind, name) in [
            (Kind::Completion, "completions"),
            (Kind::Chat, "chat"),
            (Kind::Schema, "a JSON schema"),
            (Kind::Tool, "a tool call"),
        ] {
            if kind == Kind::Tool && asked != Pattern::Mixed {
                continue;
            }
            let tokens = |text| {
                self.send(&Ask {
                    kind,
                    text,
                    max_tokens: 1,
                    stream: false,
                    reuse_prefix: false,
                    hang_up: None,
                })
                .map(|reply| reply.prompt_tokens)
            };
            match tokens(WORDS[0]).and_then(|short| Ok(short.zip(tokens(&all_words)?))) {
                Ok(Some((short, long))) if long > short => {
                    self.tokens_per_word = (long - short) as f64 / (WORDS.len() - 1) as f64;
                    self.kinds.push((kind, short as f64 - self.tokens_per_word));
                }
                Ok(_) => self.kinds.push((kind, 0.0)),
                Err(failure) => refusals
                    .push(format!("The server refused {name}, which was left out: {}", failure.message)),
            }
        }
        if self.kinds.is_empty() {
            bail!("{} answers no request; check --url, --api-key and --model. {}", self.base, refusals[0]);
        }
        Ok(refusals)
    }

    pub(super) fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Endpoints and streaming take turns. Schemas, tools and stress are slow or noisy, so few workloads have them.
    pub(super) fn kind_of(&self, pattern: Pattern, job: &Job) -> (Kind, bool) {
        let is_wanted = |kind: &Kind| match kind {
            Kind::Schema => matches!(pattern, Pattern::Tiny | Pattern::Mixed),
            Kind::Tool => pattern == Pattern::Mixed,
            _ => true,
        };
        // Cancels go in fours too, and each should meet every kind of request.
        let turn = job.number + job.number / 4;
        let usual = self.kinds.iter().map(|kind| kind.0).filter(is_wanted).cycle().nth(turn / 2 % 12);
        (
            Stress::of(pattern, job.number).map_or(usual.unwrap_or(Kind::Schema), Kind::Stress),
            turn % 2 == 1 || job.cancel == Some(Cancel::Decoding),
        )
    }

    /// A text of about as many tokens as `prompt`, whose ids choose its words.
    pub(super) fn text(&self, kind: Kind, prompt: &[u32]) -> String {
        let overhead = self.kinds.iter().find(|known| known.0 == kind).map_or(0.0, |known| known.1);
        // A short prompt keeps all its words, or the template would leave nothing to tell it from the others.
        let words = ((prompt.len() as f64 - overhead).max(prompt.len().min(32) as f64) / self.tokens_per_word)
            .ceil() as usize;
        prompt
            .iter()
            .cycle()
            .take(words)
            .map(|word| WORDS[*word as usize % WORDS.len()])
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub(super) fn send(&self, ask: &Ask) -> Result<Reply, Failure> {
        let (path, body) = self.request(ask);
        let is_large = matches!(ask.kind, Kind::Stress(stress) if stress != Stress::Malformed);
        let timeout = match ask.hang_up {
            _ if is_large => LARGE_PATIENCE,
            Some(Cancel::Queued) => Duration::from_millis(2),
            Some(Cancel::Prefilling) => Duration::from_millis(30),
            _ => PATIENCE,
        };
        let start = Instant::now();
        let request = self
            .authorized(self.agent.post(format!("{}/{path}", self.base.trim_end_matches("/v1"))), timeout)
            .content_type("application/json");
        let request = match ask.kind {
            Kind::Stress(Stress::UnfinishedUpload) => request.header("content-length", body.len() + 1),
            _ => request,
        };
        let outcome = request.send(body).map_err(Failure::from).and_then(|response| {
            let (status, mut body) =
                (response.status().as_u16(), response.into_body().into_reader().take(MAX_REPLY_BYTES));
            if status == 200 && ask.stream {
                return read_stream(BufReader::new(body), start, ask.hang_up.is_some());
            }
            let mut bytes = Vec::new();
            body.read_to_end(&mut bytes)?;
            let text = String::from_utf8_lossy(&bytes);
            match serde_json::from_str::<Value>(&text) {
                Ok(reply) if status == 200 && reply["choices"].is_array() => {
                    Ok(usage(&reply["usage"], Reply::default()))
                }
                _ => Err(Failure {
                    status: Some(status),
                    message: format!("HTTP {status}: {}", self.explanation(&text, ask.text)),
                }),
            }
        });
        match outcome {
            // A server may drop the connection of a body that is too large. If it has died, the next request tells.
            _ if is_large => Ok(Reply::default()),
            Err(failure) if matches!(ask.kind, Kind::Stress(_)) && failure.status.is_some() => {
                Ok(Reply::default())
            }
            // A socket's timer can ring a little early, so the clock cannot tell whether this is the hang-up.
            Err(Failure { status: None, .. }) if timeout < PATIENCE => Ok(Reply::default()),
            outcome => outcome,
        }
    }

    /// The server's own words, unless they repeat the prompt or the key.
    fn explanation(&self, body: &str, prompt: &str) -> String {
        let reply: Value = serde_json::from_str(body).unwrap_or_default();
        let message = [&reply["error"]["message"], &reply["error"], &reply["detail"]]
            .into_iter()
            .find_map(Value::as_str)
            .unwrap_or(body);
        let start = &prompt[..prompt.floor_char_boundary(24)];
        let secrets = self.api_key.as_deref().into_iter().chain(Some(start).filter(|start| start.len() > 8));
        let end = secrets.filter_map(|secret| message.find(secret)).min().unwrap_or(message.len());
        message[..end].lines().next().unwrap_or_default().chars().take(200).collect()
    }

    fn request(&self, ask: &Ask) -> (&'static str, String) {
        // The last two are llama.cpp's, and servers that do not know them ignore them.
        let mut body = json!({
            "model": self.model.as_deref().unwrap_or("default"), "max_tokens": ask.max_tokens, "temperature": 0, "stream": ask.stream,
            "ignore_eos": !matches!(ask.kind, Kind::Schema | Kind::Tool), "cache_prompt": ask.reuse_prefix,
        });
        if ask.stream {
            body["stream_options"] = json!({"include_usage": true});
        }
        let schema =
            json!({"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]});
        if ask.kind == Kind::Schema {
            body["response_format"] =
                json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
        } else if ask.kind == Kind::Tool {
            body["tools"] = json!([{"type": "function", "function": {"name": "note", "parameters": schema}}]);
            body["tool_choice"] = "required".into();
        }
        let (path, field, content) = match ask.kind {
            Kind::Stress(stress) => return stress.request(&body["model"]),
            Kind::Completion => ("v1/completions", "prompt", json!(ask.text)),
            Kind::Chat | Kind::Schema | Kind::Tool => {
                ("v1/chat/completions", "messages", json!([{"role": "user", "content": ask.text}]))
            }
        };
        body[field] = content;
        (path, body.to_string())
    }
}

fn usage(usage: &Value, counted: Reply) -> Reply {
    Reply {
        prompt_tokens: usage["prompt_tokens"].as_u64().or(counted.prompt_tokens),
        cached_tokens: usage["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap_or(counted.cached_tokens),
        generated_tokens: usage["completion_tokens"].as_u64().unwrap_or(counted.generated_tokens),
        ..counted
    }
}

fn read_stream(stream: impl BufRead, start: Instant, hang_up: bool) -> Result<Reply, Failure> {
    let (mut reply, mut has_finished) = (Reply::default(), false);
    let broken = |message: &str| Err(Failure { status: None, message: message.into() });
    for line in stream.split(b'\n') {
        let line = line?;
        let Some(data) = line.strip_prefix(b"data:") else { continue };
        let event: Value = serde_json::from_slice(data).unwrap_or_default();
        if event.get("error").is_some() {
            return broken("the stream ended with an error");
        }
        has_finished |= data.trim_ascii() == b"[DONE]" || event["choices"][0]["finish_reason"].is_string();
        let choice = &event["choices"][0];
        if [&choice["text"], &choice["delta"]["content"]]
            .iter()
            .any(|text| text.as_str().is_some_and(|text| !text.is_empty()))
        {
            reply.first_token.get_or_insert_with(|| start.elapsed());
            reply.generated_tokens += 1;
            if hang_up {
                return Ok(reply);
            }
        }
        reply = usage(&event["usage"], reply);
    }
    if has_finished { Ok(reply) } else { broken("the stream stopped before it was finished") }
}
