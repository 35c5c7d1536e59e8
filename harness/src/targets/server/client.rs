//! Requests to a server, in OpenAI's form or the user's own. They go only to the URL given: no proxy, and no
//! redirect.

use std::io::{BufReader, Read};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::{HeaderName, HeaderValue};

use super::body::Body;
use super::reply::{Failure, Reply, Secrets, Stream};
use super::stress::Stress;
use crate::targets::address::Address;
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
    /// The user's own body.
    Own,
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

impl<'a> Ask<'a> {
    fn trial(kind: Kind, text: &'a str) -> Self {
        Self { kind, text, max_tokens: 1, stream: false, reuse_prefix: false, hang_up: None }
    }
}

#[derive(Clone)]
pub(crate) struct Client {
    agent: Agent,
    pub address: Address,
    body: Option<Body>,
    headers: Vec<(HeaderName, HeaderValue)>,
    model: Option<String>,
    /// The kinds that the server answers, each with the tokens of its empty prompt.
    kinds: Vec<(Kind, f64)>,
    tokens_per_word: f64,
}

impl Client {
    pub fn new(
        address: Address,
        body: Option<Body>,
        headers: Vec<(HeaderName, HeaderValue)>,
        model: Option<String>,
    ) -> Result<Self> {
        ensure!(body.is_some() || address.uri().query().is_none(), "--url can have a query only with --body");
        let agent = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .max_idle_connections(0)
            .build()
            .into();
        Ok(Self { agent, address, body, headers, model, kinds: Vec::new(), tokens_per_word: 1.0 })
    }

    pub(super) fn has_own_body(&self) -> bool {
        self.body.is_some()
    }

    /// `path` is one of OpenAI's. The user's own body goes to exactly the address.
    fn url(&self, path: &str) -> String {
        let url = self.address.uri().to_string();
        let root = ["/", "/completions", "/chat", "/v1"]
            .iter()
            .fold(url.as_str(), |url, ending| url.trim_end_matches(ending));
        if self.has_own_body() { url } else { format!("{root}/{path}") }
    }

    fn authorized<B>(&self, request: ureq::RequestBuilder<B>, timeout: Duration) -> ureq::RequestBuilder<B> {
        let request = request.config().timeout_global(Some(timeout)).build();
        self.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
    }

    /// The status of a request for the list of models, and the first model on it. `None` if nothing answers.
    fn models(&self) -> Option<(u16, Option<String>)> {
        let mut response =
            self.authorized(self.agent.get(self.url("v1/models")), Duration::from_secs(10)).call().ok()?;
        let list: Value = serde_json::from_str(&response.body_mut().read_to_string().unwrap_or_default())
            .unwrap_or_default();
        Some((response.status().as_u16(), list["data"][0]["id"].as_str().map(String::from)))
    }

    /// Whether it answers as anything but busy.
    pub(super) fn is_ready(&self) -> bool {
        match self.body {
            Some(_) => {
                self.address.is_open()
                    && !self
                        .send(&Ask::trial(Kind::Own, &WORDS.join(" ")))
                        .is_err_and(|failure| failure.status == Some(503))
            }
            None => self.models().is_some_and(|(status, _)| status != 503),
        }
    }

    /// Makes the server do a little, without giving it work.
    pub(super) fn poke(&self) {
        _ = if self.has_own_body() { self.address.is_open() } else { self.models().is_some() };
    }

    /// Finds which requests the server takes, and how many tokens a word is. Returns notes on those it refuses.
    pub(super) fn calibrate(&mut self, asked: Pattern) -> Result<Vec<String>> {
        if let Some(body) = &self.body {
            if let Err(Failure { message, .. }) = self.send(&Ask::trial(Kind::Own, &WORDS.join(" "))) {
                bail!("{} does not take the request; check --url and --body. {message}", self.address);
            }
            let note = "--body has no {prompt}, so every request was the same, and what grows with new inputs was not seen.";
            return Ok(Vec::from_iter((!body.varies()).then(|| note.into())));
        }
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
            let tokens = |text| self.send(&Ask::trial(kind, text)).map(|reply| reply.prompt_tokens);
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
            bail!(
                "{} answers no request of OpenAI's API; check --url, --api-key and --model, or give --body. {}",
                self.address,
                refusals[0]
            );
        }
        Ok(refusals)
    }

    pub(super) fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Endpoints and streaming take turns. Schemas, tools and stress are slow or noisy, so few workloads have them.
    pub(super) fn kind_of(&self, pattern: Pattern, job: &Job) -> (Kind, bool) {
        if self.has_own_body() {
            let stress = Stress::of(pattern, job.number).filter(|stress| *stress == Stress::Malformed);
            return (stress.map_or(Kind::Own, Kind::Stress), false);
        }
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
        let request = self.authorized(self.agent.post(self.url(path)), timeout);
        let request = match self.headers.iter().any(|(name, _)| name == "content-type") {
            true => request,
            false => request.content_type(self.body.as_ref().map_or("application/json", Body::content_type)),
        };
        let request = match ask.kind {
            Kind::Stress(Stress::UnfinishedUpload) => request.header("content-length", body.len() + 1),
            _ => request,
        };
        let outcome =
            request.send(body).map_err(Failure::from).and_then(|response| self.read(response, ask, start));
        match outcome {
            // A server may refuse a body that is too large or cut short, or drop its connection. If it has died, the next
            // request tells.
            _ if is_large => Ok(Reply::default()),
            Err(_) if matches!(ask.kind, Kind::Stress(_)) => Ok(Reply::default()),
            // A socket's timer can ring a little early, so the clock cannot tell whether this is the hang-up.
            Err(Failure { status: None, .. }) if timeout < PATIENCE => Ok(Reply::default()),
            outcome => outcome,
        }
    }

    fn read(
        &self,
        response: ureq::http::Response<ureq::Body>,
        ask: &Ask,
        start: Instant,
    ) -> Result<Reply, Failure> {
        let keys =
            self.headers.iter().filter_map(|(_, value)| value.to_str().ok()?.split_whitespace().last());
        let prompt = Some(&ask.text[..ask.text.floor_char_boundary(24)]).filter(|start| start.len() > 8);
        let (secrets, is_openai) = (&Secrets(keys.chain(prompt).collect()), !self.has_own_body());
        let (status, is_events) =
            (response.status(), response.body().mime_type() == Some("text/event-stream"));
        let mut body = response.into_body().into_reader().take(MAX_REPLY_BYTES);
        if status.is_success() && (ask.stream || is_events) {
            return Stream { start, hangs_up: ask.hang_up.is_some(), is_openai, secrets }
                .read(BufReader::new(body));
        }
        if status.is_success() && !is_openai && ask.hang_up.is_some() {
            return Ok(Reply::default());
        }
        let mut bytes = Vec::new();
        body.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let reply: Value = serde_json::from_str(&text).unwrap_or_default();
        if status.is_success() && (!is_openai || reply["choices"].is_array()) {
            return Ok(Reply::default().with_usage(&reply["usage"]));
        }
        Err(Failure {
            status: Some(status.as_u16()),
            message: format!("HTTP {}: {}", status.as_u16(), secrets.quote(&text)),
        })
    }

    fn request(&self, ask: &Ask) -> (&'static str, String) {
        if let Some(body) = self.body.as_ref().map(|body| body.with(ask.text)) {
            return (
                "",
                if ask.kind == Kind::Own {
                    body
                } else {
                    body[..body.floor_char_boundary(body.len() / 2)].into()
                },
            );
        }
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
            Kind::Completion | Kind::Own => ("v1/completions", "prompt", json!(ask.text)),
            Kind::Chat | Kind::Schema | Kind::Tool => {
                ("v1/chat/completions", "messages", json!([{"role": "user", "content": ask.text}]))
            }
        };
        body[field] = content;
        (path, body.to_string())
    }
}
