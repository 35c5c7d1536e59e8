//! The table of endpoints, and those that only describe the server.

use std::sync::Arc;

use axum::extract::{Extension, Path, State as Shared};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};

use super::dialects::{self, llama, tokens};
use super::error::ApiError;
use super::state::State;
use super::{exchange, prometheus, reply};

type Server = Shared<Arc<State>>;

pub(super) fn router(state: Arc<State>) -> Router {
    let mut router = Router::new();
    for (paths, read) in dialects::ENDPOINTS {
        let handler = post(move |Extension(exchange), body| reply::with_engine(read, exchange, body));
        router = paths.iter().fold(router, |router, path| router.route(path, handler.clone()));
    }
    for (paths, work) in tokens::ENDPOINTS {
        let handler = post(move |Extension(exchange), body| reply::without_engine(work, exchange, body));
        router = paths.iter().fold(router, |router, path| router.route(path, handler.clone()));
    }
    for prefix in ["", "/v1"] {
        router = router
            .route(&format!("{prefix}/health"), get(async || Json(json!({"status": "ok"}))))
            .route(&format!("{prefix}/models"), get(models))
            .route(&format!("{prefix}/models/{{*id}}"), get(one_model));
    }
    router
        .route(
            "/props",
            get(async |Shared(state): Server| {
                Json(llama::props(&state.service().setup, state.service().sequences))
            }),
        )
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
        .layer(middleware::from_fn_with_state(state.clone(), exchange::attend))
        .with_state(state)
}

fn model(state: &State) -> Value {
    let (setup, created) = (&state.service().setup, state.service().created);
    json!({
        "id": setup.name, "object": "model", "created": created, "owned_by": "plateau", "max_model_len": setup.limit,
        "meta": {"n_ctx": setup.limit, "n_ctx_train": setup.trained, "n_embd": setup.embedding_len, "n_vocab": setup.tokenizer.len()},
    })
}

async fn models(Shared(state): Server) -> Json<Value> {
    Json(json!({"object": "list", "data": [model(&state)]}))
}

async fn one_model(Shared(state): Server, Path(id): Path<String>) -> Result<Json<Value>, ApiError> {
    let name = &state.service().setup.name;
    let unknown =
        || ApiError::new(StatusCode::NOT_FOUND, "model_not_found", format!("the only model here is {name}"));
    (id == *name).then(|| Json(model(&state))).ok_or_else(unknown)
}

async fn metrics(Shared(state): Server) -> impl IntoResponse {
    let metrics = state.metrics.lock().clone();
    let page =
        prometheus::page(&metrics, &state.service().setup.name, &state.budget, &(state.heap.figures)());
    let started = state.service().created.to_string();
    ([("content-type", "text/plain; version=0.0.4".into()), ("process-start-time-unix", started)], page)
}

async fn memory(Shared(state): Server) -> Json<Value> {
    let (mut memory, counters) = (state.service().memory.clone(), state.metrics.lock().counters);
    memory["kv_blocks"] = json!({"total": counters.total_blocks, "free": counters.free_blocks});
    memory["requests"] = json!({"limit_bytes": state.budget.total(), "held_bytes": state.budget.held()});
    memory["jemalloc"] =
        (state.heap.figures)().into_iter().map(|(name, bytes)| (format!("{name}_bytes"), bytes)).collect();
    Json(memory)
}
