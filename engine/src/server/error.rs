//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<&'static str>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: Some(code) }
    }

    /// A 400 whose message is the field's name followed by `problem`.
    pub fn field(name: &'static str, problem: impl std::fmt::Display) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            message: format!("{name} {problem}"),
            param: Some(name),
            code: None,
        }
    }

    pub fn engine_gone() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "engine_stopped", "the engine has stopped")
    }
}

impl From<crate::Error> for ApiError {
    fn from(error: crate::Error) -> Self {
        match error {
            crate::Error::Request { field, problem } => Self::field(field, problem),
            other => Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", other),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        let body =
            json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}});
        (self.status, retry, Json(body)).into_response()
    }
}
