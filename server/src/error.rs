//! Errors, in OpenAI's shape and in Anthropic's.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// A message may quote the request, which may be huge.
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Debug, Clone)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: Option<&'static str>,
    message: String,
    param: Option<&'static str>,
    /// The tokens of a prompt that is too long, and the limit.
    lengths: Option<[usize; 2]>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        let message = message.to_string();
        let message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into();
        Self { status, code: Some(code), message, param: None, lengths: None }
    }

    /// A 400 whose message is the field's name followed by `problem`.
    pub fn field(name: &'static str, problem: impl Display) -> Self {
        Self {
            code: None,
            param: Some(name),
            ..Self::new(StatusCode::BAD_REQUEST, "", format!("{name} {problem}"))
        }
    }

    /// Clients such as LiteLLM know this error by OpenAI's, Anthropic's or llama-server's words, so it has all three.
    pub fn too_long(tokens: usize, is_exact: bool, limit: usize, is_pool: bool) -> Self {
        let (bound, option) =
            (if is_exact { "" } else { "at least " }, if is_pool { " (--ctx-size)" } else { "" });
        let message = format!(
            "This model's maximum context length is {limit} tokens{option}. The prompt is too long: it has \
             {bound}{tokens} tokens, which with an answer exceeds the available context size."
        );
        Self {
            lengths: Some([tokens, limit]),
            ..Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
        }
    }

    /// The same for a text to embed, or a query with a document to rank.
    pub fn input_too_long(tokens: usize, is_exact: bool, limit: usize, is_pool: bool) -> Self {
        let (bound, option) =
            (if is_exact { "" } else { "at least " }, if is_pool { " (--ctx-size)" } else { "" });
        let message = format!(
            "This model's maximum context length is {limit} tokens{option}. An input is too long: it has {bound}{tokens} \
             tokens. Nothing is cut off, so split the text or shorten it."
        );
        Self { message, ..Self::too_long(tokens, is_exact, limit, is_pool) }
    }

    /// Makes a request that can never fit the fault of one field.
    pub fn blaming(self, field: &'static str) -> Self {
        match self.status {
            StatusCode::PAYLOAD_TOO_LARGE => Self::field(field, format!("is too large: {}", self.message)),
            _ => self,
        }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn engine_gone() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "engine_stopped", "the engine has stopped")
    }

    pub fn internal() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "the request could not be handled")
    }

    /// Only the log ever shows it, under nginx's status for the same.
    pub fn client_gone() -> Self {
        Self::new(
            StatusCode::from_u16(499).expect("it has three digits"),
            "client_gone",
            "the client has hung up",
        )
    }

    pub fn as_openai(&self) -> Value {
        let kind = self.kind().unwrap_or(if self.status.is_server_error() {
            "server_error"
        } else {
            "invalid_request_error"
        });
        let mut error =
            json!({"message": self.message, "type": kind, "param": self.param, "code": self.code});
        if let Some([tokens, limit]) = self.lengths {
            (error["n_prompt_tokens"], error["n_ctx"]) = (tokens.into(), limit.into());
        }
        json!({"error": error})
    }

    pub fn as_anthropic(&self) -> Value {
        let kind = self.kind().unwrap_or(match self.status.as_u16() {
            404 => "not_found_error",
            413 => "request_too_large",
            500.. => "api_error",
            _ => "invalid_request_error",
        });
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }

    /// The kinds that both APIs name alike.
    fn kind(&self) -> Option<&'static str> {
        match self.status.as_u16() {
            401 => Some("authentication_error"),
            403 => Some("permission_error"),
            429 => Some("rate_limit_error"),
            _ => None,
        }
    }
}

impl From<plateau_engine::Error> for ApiError {
    fn from(error: plateau_engine::Error) -> Self {
        match error {
            plateau_engine::Error::Request { field, problem } => Self::field(field, problem),
            other => Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", other),
        }
    }
}

/// The response carries the error along, for the log and for routes that want another shape.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let may_retry =
            [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&self.status);
        let (retry, body) = (may_retry.then_some([(header::RETRY_AFTER, "1")]), Json(self.as_openai()));
        let mut response = (self.status, retry, body).into_response();
        response.extensions_mut().insert(self);
        response
    }
}
