//! The endpoints.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use axum::body::Body;
use axum::extract::State as Shared;
use axum::http::{StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use futures_util::{StreamExt, stream};
use plateau_models::{ChatTemplate, Specials, TokenId, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::answer::{Answer, unix_time};
use super::error::ApiError;
use super::fields::Fields;
use super::metrics::Metrics;
use super::query::{Context, Endpoint, Query};
use super::worker::{self, Job, Update};
use super::{Access, HeapFigures, Server, access};
use crate::{Footprint, Purpose};

/// Some two million tokens of English.
const MAX_BODY_BYTES: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct State {
    model: String,
    created: u64,
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    limit: usize,
    trained: usize,
    access: Arc<Access>,
    jobs: mpsc::Sender<Job>,
    capacity: usize,
    places: Arc<Semaphore>,
    metrics: Arc<Mutex<Metrics>>,
    /// The engine's part of `/memory`, which never changes.
    memory: Value,
    heap_figures: HeapFigures,
}

impl State {
    /// Hands the engine to a thread of its own.
    pub fn start(
        Server { engine, model, template, access, capacity, heap_figures }: Server,
    ) -> io::Result<Self> {
        let (mut by_role, footprint) = (BTreeMap::<String, u64>::new(), Footprint::of(engine.regions()));
        for region in engine.regions() {
            if let Purpose::Weights(role) = region.purpose {
                *by_role.entry(role.part().into()).or_default() += region.size.0;
            }
        }
        let memory = json!({
            "weights_bytes": footprint.weights.0, "weights_by_role": by_role, "kv_cache_bytes": footprint.kv_cache.0,
            "scratch_bytes": footprint.scratch.0, "tokenizer_bytes": engine.tokenizer().heap_bytes().0,
        });
        let ((jobs, queue), metrics) = (mpsc::channel(), Arc::new(Mutex::new(Metrics::default())));
        let (tokenizer, limit, places) =
            (engine.tokenizer().clone(), engine.max_request_tokens(), Arc::new(Semaphore::new(capacity)));
        let state = Self {
            model,
            created: unix_time(),
            tokenizer,
            template,
            limit,
            trained: engine.context(),
            access: access.into(),
            jobs,
            capacity,
            places,
            metrics,
            memory,
            heap_figures,
        };
        state.metrics().counters = engine.counters();
        let metrics = state.metrics.clone();
        std::thread::Builder::new()
            .name("plateau-engine".into())
            .spawn(move || worker::run(engine, &queue, &metrics))?;
        Ok(state)
    }

    fn metrics(&self) -> MutexGuard<'_, Metrics> {
        self.metrics.lock().expect("no holder panics")
    }

    /// Reads a body, and works on it away from the thread that serves every connection.
    async fn with_body<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(&Self, &[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let slow = |_| {
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_too_slow", "the body did not arrive in a minute")
        };
        let large = |_| {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "body_too_large",
                format!("the body is cut off, or over {} MiB", MAX_BODY_BYTES >> 20),
            )
        };
        let bytes = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES))
            .await
            .map_err(slow)?
            .map_err(large)?;
        let state = self.clone();
        let failed = |_| {
            ApiError::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "internal_error",
                "the request could not be read",
            )
        };
        tokio::task::spawn_blocking(move || work(&state, &bytes)).await.map_err(failed)?
    }

    fn enqueue(&self, Query { style, requests }: Query) -> Result<UnboundedReceiver<Update>, ApiError> {
        if requests.len() > self.capacity {
            return Err(ApiError::field(
                "n",
                format!(
                    "and prompt ask for {} choices, but the queue holds {}",
                    requests.len(),
                    self.capacity
                ),
            ));
        }
        let places = self.places.clone().try_acquire_many_owned(requests.len() as u32).map_err(|_| {
            self.metrics().rejected += 1;
            ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "queue_full",
                format!("the queue of {} is full; try again shortly", self.capacity),
            )
        })?;
        let (updates, receiver) = unbounded_channel();
        self.jobs
            .send(Job { requests, logprobs: style.logprobs, updates, places })
            .map_err(|_| ApiError::engine_gone())?;
        Ok(receiver)
    }
}

type Reply = Result<Response, ApiError>;

pub(super) fn router(state: Arc<State>) -> Router {
    let api = Router::new()
        .route("/completions", post(|state, body| generate(Endpoint::Completion, state, body)))
        .route("/chat/completions", post(|state, body| generate(Endpoint::Chat, state, body)))
        .route("/models", get(models))
        .route("/health", get(async || Json(json!({"status": "ok"}))));
    Router::new()
        .merge(api.clone())
        .nest("/v1", api)
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/metrics", get(metrics))
        .route("/memory", get(memory))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "unknown_url", "there is no such endpoint"))
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "wrong_method",
                "the endpoint does not take this method",
            )
        })
        .layer(middleware::from_fn_with_state(state.access.clone(), access::guard))
        .with_state(state)
}

/// When the client hangs up, this future or its stream is dropped, and with it the receiver. The worker
/// sees that before its next step.
async fn generate(endpoint: Endpoint, Shared(state): Shared<Arc<State>>, body: Body) -> Reply {
    let parse = move |state: &State, body: &[u8]| {
        Query::parse(
            endpoint,
            body,
            &Context {
                tokenizer: &state.tokenizer,
                template: &state.template,
                limit: state.limit,
                trained: state.trained,
            },
        )
    };
    let query = state.with_body(body, parse).await?;
    let (mut answer, is_stream) =
        (Answer::new(&query, &state.model, state.tokenizer.clone()), query.style.stream);
    let mut updates = state.enqueue(query)?;
    if !is_stream {
        while !answer.is_complete() {
            answer.add(updates.recv().await.ok_or_else(ApiError::engine_gone)?);
        }
        return Ok(Json(answer.whole()).into_response());
    }

    let first = Vec::from_iter(answer.first_chunks().iter().map(Value::to_string));
    let rest = stream::unfold((answer, updates), async |(mut answer, mut updates)| {
        let update = if answer.is_complete() { None } else { updates.recv().await }?;
        let choice = update.choice;
        answer.add(update);
        let usage = answer.last_chunk().filter(|_| answer.is_complete());
        let chunks = answer.next_chunk(choice).into_iter().chain(usage).map(|chunk| chunk.to_string());
        Some((Vec::from_iter(chunks.chain(answer.is_complete().then(|| "[DONE]".into()))), (answer, updates)))
    });
    let events = stream::iter([first])
        .chain(rest)
        .flat_map(stream::iter)
        .map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

async fn models(Shared(state): Shared<Arc<State>>) -> Json<Value> {
    let model = json!({"id": state.model, "object": "model", "created": state.created, "owned_by": "plateau", "max_model_len": state.limit});
    Json(json!({"object": "list", "data": [model]}))
}

async fn tokenize(Shared(state): Shared<Arc<State>>, body: Body) -> Reply {
    let encode = |State { tokenizer, .. }: &State, body: &[u8]| {
        let fields = Fields::parse(body)?;
        let text = fields.get("content", "text")?.ok_or_else(|| ApiError::field("content", "is required"))?;
        let specials = if fields.flag("parse_special", true)? { Specials::Parse } else { Specials::AsText };
        let with_pieces = fields.flag("with_pieces", false)?;
        let describe = |token: TokenId| match str::from_utf8(tokenizer.spelling(token)) {
            _ if !with_pieces => json!(token),
            Ok(piece) => json!({"id": token, "piece": piece}),
            Err(_) => json!({"id": token, "piece": tokenizer.piece(token)}),
        };
        let tokens: Value = tokenizer
            .encode(text, fields.flag("add_special", false)?, specials)
            .into_iter()
            .map(describe)
            .collect();
        Ok(Json(Value::from_iter([("tokens", tokens)])).into_response())
    };
    state.with_body(body, encode).await
}

async fn detokenize(Shared(state): Shared<Arc<State>>, body: Body) -> Reply {
    let decode = |State { tokenizer, .. }: &State, body: &[u8]| {
        let tokens: Vec<TokenId> = Fields::parse(body)?
            .get("tokens", "a list of token ids")?
            .ok_or_else(|| ApiError::field("tokens", "is required"))?;
        match tokens.iter().find(|token| token.index() >= tokenizer.len()) {
            Some(token) => Err(ApiError::field(
                "tokens",
                format!("has {}, but the vocabulary has {}", token.0, tokenizer.len()),
            )),
            None => {
                let bytes: Vec<u8> =
                    tokens.iter().flat_map(|token| tokenizer.spelling(*token)).copied().collect();
                Ok(Json(json!({"content": String::from_utf8_lossy(&bytes)})).into_response())
            }
        }
    };
    state.with_body(body, decode).await
}

async fn metrics(Shared(state): Shared<Arc<State>>) -> impl IntoResponse {
    let metrics = state.metrics().clone();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.to_text(&(state.heap_figures)()))
}

async fn memory(Shared(state): Shared<Arc<State>>) -> Json<Value> {
    let (mut memory, counters) = (state.memory.clone(), state.metrics().counters);
    memory["kv_blocks"] = json!({"total": counters.total_blocks, "free": counters.free_blocks});
    memory["jemalloc"] =
        (state.heap_figures)().into_iter().map(|(name, bytes)| (format!("{name}_bytes"), bytes)).collect();
    Json(memory)
}
