//! Who may use the server.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::error::ApiError;

#[derive(Debug, Clone, Default)]
pub struct Access {
    /// If there are any, a request needs one.
    pub api_keys: Vec<String>,
    /// The web pages that may call the server, or `*`.
    pub origins: Vec<String>,
}

impl Access {
    fn has_key(&self, request: &Request) -> bool {
        let text = |name: &str| request.headers().get(name)?.to_str().ok();
        let bearer = text("authorization")
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let given = bearer.map(|(_, key)| key.trim()).or(text("x-api-key")).unwrap_or_default();
        // Every byte is looked at, so the time says nothing of how much was right.
        let matches = |key: &String| {
            key.len() == given.len()
                && key.bytes().zip(given.bytes()).fold(0, |all, (a, b)| all | (a ^ b)) == 0
        };
        self.api_keys.is_empty() || self.api_keys.iter().any(matches)
    }
}

/// A page can make a browser POST to localhost without being allowed to read the answer. So a request
/// from a page is refused outright, not merely left without CORS headers.
pub(super) async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    if origin
        .as_ref()
        .is_some_and(|origin| !access.origins.iter().any(|allowed| allowed == "*" || origin == allowed))
    {
        let message = "requests from web pages are refused unless --cors-origin names their origin";
        return ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message).into_response();
    }
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        (StatusCode::NO_CONTENT, asked.map(|headers| [(header::ACCESS_CONTROL_ALLOW_HEADERS, headers)]), ())
            .into_response()
    } else if ["/health", "/v1/health"].contains(&request.uri().path()) || access.has_key(&request) {
        next.run(request).await
    } else {
        ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong")
            .into_response()
    };
    if let Some(origin) = origin {
        response.headers_mut().extend([
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
            (header::VARY, HeaderValue::from_static("origin")),
        ]);
    }
    response
}
