//! One request and its reply, from the request's head to the reply's last byte.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{self, MatchedPath, Request};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;

use super::answer::{Usage, random_id};
use super::budget::Lease;
use super::error::ApiError;
use super::intake;
use super::query::Omissions;
use super::state::{Phase, State};

const PROBES: [&str; 2] = ["/health", "/v1/health"];
/// They are answered while draining, and logged only if they fail, since machines ask every few seconds.
const MONITORING: [&str; 4] = ["/health", "/v1/health", "/metrics", "/memory"];

pub(super) struct Exchange {
    pub id: String,
    pub state: Arc<State>,
    pub lease: Arc<Lease>,
    /// The number of the client's key, from 1. It is 0 without one.
    pub key: usize,
    /// The route and not the path, which is the client's text.
    route: Option<MatchedPath>,
    arrived: Instant,
    outcome: Mutex<Outcome>,
}

pub(super) struct Outcome {
    pub status: StatusCode,
    pub error: Option<ApiError>,
    pub omissions: Omissions,
    pub usage: Option<Usage>,
}

/// The client's presence. When the connection drops it, work on the request stops.
struct Presence(Arc<Exchange>);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.lease.revoke(ApiError::client_gone);
    }
}

/// The layer around every route.
pub(super) async fn attend(
    extract::State(state): extract::State<Arc<State>>,
    request: Request,
    next: Next,
) -> Response {
    let key = state.access.key(request.headers());
    let presence = Presence(Exchange::open(state, &request, key.unwrap_or(0)));
    let (exchange, state) = (&presence.0, &presence.0.state);
    let origin = request.headers().get(header::ORIGIN).cloned();
    let mut response = match state.access.answer_for_page(&request) {
        Some(response) => response,
        None => exchange.respond(request, next, key.is_some()).await,
    };

    let error = response.extensions_mut().remove::<ApiError>();
    if let Some(error) = error.as_ref().filter(|_| exchange.route().starts_with("/v1/messages")) {
        *response.body_mut() = error.as_anthropic().to_string().into();
    }
    let mut outcome = exchange.outcome();
    (outcome.status, outcome.error) = (response.status(), error);
    let headers = response.headers_mut();
    for (name, list) in outcome.omissions.lists() {
        let name =
            HeaderName::try_from(format!("x-plateau-{}", name.replace('_', "-"))).expect("it is plain");
        headers.insert(name, HeaderValue::try_from(list).expect("its words are plain"));
    }
    drop(outcome);
    headers.insert("x-request-id", HeaderValue::from_str(&exchange.id).expect("it is hexadecimal"));
    state.access.allow_origin(origin, headers);
    if state.phase() == Phase::Draining {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    // The body owns the presence from here on. `map_err` is the one adapter that keeps its length known.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _owned = &presence;
            error
        }))
    })
}

impl Exchange {
    fn open(state: Arc<State>, request: &Request, key: usize) -> Arc<Self> {
        state.in_hand.send_modify(|count| *count += 1);
        let gone = ApiError::client_gone();
        Arc::new(Self {
            id: random_id(),
            lease: state.budget.lease(),
            key,
            route: request.extensions().get().cloned(),
            arrived: Instant::now(),
            outcome: Mutex::new(Outcome {
                status: gone.status,
                error: Some(gone),
                omissions: Omissions::default(),
                usage: None,
            }),
            state,
        })
    }

    async fn respond(self: &Arc<Self>, mut request: Request, next: Next, has_key: bool) -> Response {
        let (state, route) = (&self.state, self.route());
        let admission = if PROBES.contains(&route) {
            state.phase().check()
        } else if !has_key {
            Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong"))
        } else {
            // A request that comes early waits, as it would in the queue.
            match state.wait_for(|phase| phase != Phase::Loading).await {
                Phase::Draining if MONITORING.contains(&route) => Ok(()),
                phase => phase.check(),
            }
        };
        if let Err(refusal) = admission {
            intake::discard(request.into_body().into_data_stream()).await;
            return refusal.into_response();
        }
        request.extensions_mut().insert(self.clone());
        next.run(request).await
    }

    fn route(&self) -> &str {
        self.route.as_ref().map_or("-", MatchedPath::as_str)
    }

    pub fn outcome(&self) -> MutexGuard<'_, Outcome> {
        self.outcome.lock().expect("no holder panics")
    }

    /// No prompt and no answer is in it. The reason for a refusal may quote a name or a part of a schema.
    fn log_line(&self, Outcome { status, error, omissions, usage }: &Outcome) -> String {
        let milliseconds = |time: Duration| format!("{:.1}", time.as_secs_f64() * 1e3);
        let mut fields = vec![
            ("id", self.id.clone()),
            ("route", self.route().into()),
            ("status", status.as_u16().to_string()),
        ];
        fields.extend(error.as_ref().and_then(|error| error.code).map(|code| ("error", code.into())));
        fields.extend(error.iter().map(|error| ("reason", format!("{:?}", error.message()))));
        fields.extend(omissions.lists());
        fields.extend((self.key > 0).then(|| ("key", self.key.to_string())));
        fields.extend(usage.iter().flat_map(|usage| {
            [
                ("prompt_tokens", usage.prompt_tokens.to_string()),
                ("cached_tokens", usage.cached_tokens.to_string()),
                ("generated_tokens", usage.generated_tokens.to_string()),
                ("queue_ms", milliseconds(usage.times.queue)),
                ("prompt_ms", milliseconds(usage.times.prompt)),
                ("generation_ms", milliseconds(usage.times.generation)),
            ]
        }));
        fields.push(("total_ms", milliseconds(self.arrived.elapsed())));
        let time = format!("time={:.3}", jiff::Timestamp::now());
        fields.iter().fold(time, |line, (name, value)| format!("{line} {name}={value}"))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let (outcome, state) = (self.outcome(), &self.state);
        if !MONITORING.contains(&self.route()) || outcome.status.is_client_error() {
            *state.metrics.lock().by_status.entry(outcome.status.as_u16()).or_default() += 1;
            if state.logs_requests {
                state.log.line(&self.log_line(&outcome));
            }
        }
        state.in_hand.send_modify(|count| *count -= 1);
    }
}
