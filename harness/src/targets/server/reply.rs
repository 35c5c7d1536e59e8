//! Reading what a server answers.

use std::io::BufRead;
use std::time::{Duration, Instant};

use serde_json::Value;

const LONGEST_QUOTE: usize = 300;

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

impl Reply {
    pub fn with_usage(self, usage: &Value) -> Self {
        Self {
            prompt_tokens: usage["prompt_tokens"].as_u64().or(self.prompt_tokens),
            cached_tokens: usage["prompt_tokens_details"]["cached_tokens"]
                .as_u64()
                .unwrap_or(self.cached_tokens),
            generated_tokens: usage["completion_tokens"].as_u64().unwrap_or(self.generated_tokens),
            ..self
        }
    }
}

/// What a request held that no report may: its prompt and its key.
pub(super) struct Secrets<'a>(pub Vec<&'a str>);

impl Secrets<'_> {
    /// A server's own words for an error, up to where they repeat a secret.
    pub fn quote(&self, body: &str) -> String {
        let reply: Value = serde_json::from_str(body).unwrap_or_default();
        let places = [&reply["error"]["message"], &reply["error"], &reply["detail"], &reply["message"]];
        // FastAPI lists what is wrong with a body, and repeats the body too.
        let invalid =
            reply["detail"][0]["msg"].as_str().map(|what| format!("{what} at {}", reply["detail"][0]["loc"]));
        let message = places.into_iter().find_map(Value::as_str).or(invalid.as_deref()).unwrap_or(body);
        let end = self.0.iter().filter_map(|secret| message.find(secret)).min().unwrap_or(message.len());
        Vec::from_iter(message[..end].split_whitespace()).join(" ").chars().take(LONGEST_QUOTE).collect()
    }
}

/// Server-sent events.
pub(super) struct Stream<'a> {
    pub start: Instant,
    pub hangs_up: bool,
    /// Otherwise any event counts as a token, and the stream may end anyhow.
    pub is_openai: bool,
    pub secrets: &'a Secrets<'a>,
}

impl Stream<'_> {
    pub fn read(&self, stream: impl BufRead) -> Result<Reply, Failure> {
        let (mut reply, mut has_finished) = (Reply::default(), !self.is_openai);
        let broken = |message: String| Err(Failure { status: None, message });
        for line in stream.split(b'\n') {
            let line = line?;
            let Some(data) = line.strip_prefix(b"data:") else { continue };
            let event: Value = serde_json::from_slice(data).unwrap_or_default();
            if !event["error"].is_null() {
                return broken(format!(
                    "the stream ended with an error: {}",
                    self.secrets.quote(&event.to_string())
                ));
            }
            let (choice, delta) = (&event["choices"][0], &event["choices"][0]["delta"]);
            has_finished |= data.trim_ascii() == b"[DONE]" || choice["finish_reason"].is_string();
            let texts =
                [&choice["text"], &delta["content"], &delta["reasoning_content"], &delta["reasoning"]];
            if !self.is_openai || texts.into_iter().filter_map(Value::as_str).any(|text| !text.is_empty()) {
                reply.first_token.get_or_insert_with(|| self.start.elapsed());
                reply.generated_tokens += 1;
                if self.hangs_up {
                    return Ok(reply);
                }
            }
            reply = reply.with_usage(&event["usage"]);
        }
        if has_finished { Ok(reply) } else { broken("the stream stopped before it was finished".into()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_quoted_without_what_was_sent() {
        let secrets = Secrets(vec!["my prompt"]);
        for (body, quote) in [
            (r#"{"error": {"message": "cannot do my prompt now"}}"#, "cannot do"),
            (
                r#"{"detail": [{"msg": "Field required", "loc": ["text"], "input": "x"}]}"#,
                r#"Field required at ["text"]"#,
            ),
            ("\n<p>CUDA out\nof memory", "<p>CUDA out of memory"),
        ] {
            assert_eq!(secrets.quote(body), quote);
        }
    }

    #[test]
    fn thinking_counts_as_tokens_and_an_error_in_a_stream_is_quoted() {
        let stream =
            Stream { start: Instant::now(), hangs_up: false, is_openai: true, secrets: &Secrets(Vec::new()) };
        let thought = "data: {\"choices\": [{\"delta\": {\"reasoning_content\": \"hm\"}}]}\n\n".repeat(3);
        let read = |end: &str| stream.read(format!("{thought}data: {end}\n\n").as_bytes());
        assert_eq!(read("[DONE]").unwrap().generated_tokens, 3);
        assert!(
            read(r#"{"error": {"message": "no slot"}}"#).unwrap_err().message.ends_with("error: no slot")
        );
    }
}
