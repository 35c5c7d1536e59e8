//! Who may use the server.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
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
    /// The number of the request's key, from 1, or 0 if none is needed. `None` if it has no right one.
    pub(super) fn key(&self, headers: &HeaderMap) -> Option<usize> {
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let bearer = text("authorization")
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let given = [bearer.map(|(_, key)| key.trim()), text("x-api-key")];
        // Every byte is looked at, so the time says nothing of how much was right.
        let matches = |key: &String, given: &str| {
            key.len() == given.len()
                && key.bytes().zip(given.bytes()).fold(0, |all, (a, b)| all | (a ^ b)) == 0
        };
        let index = given
            .into_iter()
            .flatten()
            .find_map(|given| self.api_keys.iter().position(|key| matches(key, given)));
        index.map(|index| index + 1).or(self.api_keys.is_empty().then_some(0))
    }

    /// It is empty for number 0.
    pub(super) fn key_numbered(&self, number: usize) -> &str {
        number.checked_sub(1).map_or("", |index| &self.api_keys[index])
    }

    fn allows(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || origin == allowed)
    }

    /// The answer to a web page's request that goes no further: a refusal, or a preflight's.
    ///
    /// A page can make a browser POST to localhost without being allowed to read the answer. So a request
    /// from a page is refused outright, not merely left without CORS headers.
    pub(super) fn answer_for_page(&self, request: &Request) -> Option<Response> {
        if !self.allows(request.headers().get(header::ORIGIN)?) {
            let message = "requests from web pages are refused unless --cors-origin names their origin";
            return Some(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message).into_response());
        }
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let allowed = asked.map(|headers| [(header::ACCESS_CONTROL_ALLOW_HEADERS, headers)]);
        (request.method() == Method::OPTIONS).then(|| (StatusCode::NO_CONTENT, allowed, ()).into_response())
    }

    pub(super) fn allow_origin(&self, origin: Option<HeaderValue>, headers: &mut HeaderMap) {
        if let Some(origin) = origin.filter(|origin| self.allows(origin)) {
            headers.extend([
                (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
                (header::VARY, HeaderValue::from_static("origin")),
            ]);
        }
    }
}
