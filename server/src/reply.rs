//! Takes a request from its body to the engine's queue, and its answer back to the client.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::answer::{Answer, Event, Output, Update};
use super::dialects::tokens::Handler;
use super::dialects::{Dialect, Reading};
use super::error::ApiError;
use super::exchange::Exchange;
use super::grammar::Constraint;
use super::intake;
use super::lanes::Lane;
use super::query::Fields;
use super::worker::{Client, Job};

/// A body of up to this size is read in a few milliseconds.
const SMALL_BODY_BYTES: usize = 64 << 10;
/// Proxies and clients give up on a stream that is silent for long, as one is while a long prompt is read. Some count
/// only events, and not comments.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// Runs `work` on the body's fields, on another thread.
async fn with_fields<T: Send + 'static>(
    exchange: &Arc<Exchange>,
    body: Body,
    work: impl FnOnce(&Fields, &Exchange) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (bytes, own) = (intake::receive(body, &exchange.lease).await?, exchange.clone());
    let lane = if bytes.len() > SMALL_BODY_BYTES { Lane::Large } else { Lane::Small };
    exchange.state.lanes.run(lane, move || work(&Fields::parse(&bytes, &own.lease)?, &own)).await
}

fn json_response(bytes: Bytes) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], bytes).into_response()
}

pub(super) async fn without_engine(
    handler: Handler,
    exchange: Arc<Exchange>,
    body: Body,
) -> Result<Response, ApiError> {
    let work = move |fields: &Fields, exchange: &Exchange| {
        handler(fields, &exchange.state.service().setup, exchange.lease.clone())
    };
    let bytes = with_fields(&exchange, body, work).await?;
    exchange.lease.keep(bytes.len())?;
    Ok(json_response(bytes))
}

/// When the client hangs up, this future or its stream is dropped. The worker sees that before its next step.
pub(super) async fn with_engine(
    read: Reading,
    exchange: Arc<Exchange>,
    body: Body,
) -> Result<Response, ApiError> {
    let work = move |fields: &Fields, exchange: &Exchange| {
        let setup = &exchange.state.service().setup;
        let (draft, dialect) = read(fields, setup)?;
        Ok((draft.finish(exchange.state.access.key_numbered(exchange.key), setup)?, dialect))
    };
    let ((mut query, grammar), dialect) = with_fields(&exchange, body, work).await?;
    let (setup, lease) = (exchange.state.service().setup.clone(), exchange.lease.clone());
    let mut constraint = None;
    if let Some(source) = grammar {
        lease.keep(query.bytes() + source.lark.capacity())?;
        let own = exchange.clone();
        let compile = move || own.state.service().setup.grammars.compile(&source, &own.lease);
        query.constrain(constraint.insert(exchange.state.lanes.run(Lane::Grammar, compile).await?), &setup);
    }
    lease.keep(query.bytes() + constraint.as_ref().map_or(0, |constraint| constraint.bytes))?;
    exchange.outcome().omissions = std::mem::take(&mut query.omissions);
    let answer = Answer::new(exchange.id.clone(), Arc::new(query), setup, lease)?;
    let reply = Reply {
        updates: enqueue(&exchange, &answer, constraint)?,
        exchange,
        answer,
        dialect,
        is_over: false,
    };
    if reply.answer.query.is_stream { Ok(reply.stream()) } else { reply.whole().await }
}

fn enqueue(
    exchange: &Exchange,
    answer: &Answer,
    constraint: Option<Constraint>,
) -> Result<UnboundedReceiver<Result<Update, ApiError>>, ApiError> {
    let (service, query) = (exchange.state.service(), answer.query.clone());
    // A batch of texts to embed may be longer than the queue, and is worked off a few at a time.
    let wanted =
        if query.common.embed.is_some() { query.choices().min(service.sequences) } else { query.choices() };
    if wanted > service.capacity {
        let problem =
            format!("and prompt ask for {wanted} choices, but the queue holds {}", service.capacity);
        return Err(ApiError::field("n", problem));
    }
    let places = service.places.clone().try_acquire_many_owned(wanted as u32).map_err(|_| {
        let message = format!("the queue of {} is full; try again shortly", service.capacity);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
    })?;
    let (updates, receiver) = unbounded_channel();
    let client = Client { query, lease: answer.lease.clone(), updates, queued: Instant::now() };
    service
        .jobs
        .send(Job { client, constraint: constraint.map(Arc::new), places, next_choice: 0 })
        .map_err(|_| ApiError::engine_gone())?;
    Ok(receiver)
}

struct Reply {
    exchange: Arc<Exchange>,
    answer: Answer,
    dialect: Box<dyn Dialect>,
    updates: UnboundedReceiver<Result<Update, ApiError>>,
    /// Whether the client has been told how it ended.
    is_over: bool,
}

impl Reply {
    async fn next_update(&mut self) -> Result<Update, ApiError> {
        self.updates.recv().await.ok_or_else(ApiError::engine_gone)?
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        while !self.answer.is_complete() {
            let update = self.next_update().await?;
            self.answer.add(update)?;
        }
        self.is_over = true;
        let (state, lease) = (self.exchange.state.clone(), self.answer.lease.clone());
        let is_large = lease.is_large();
        let write = move || Output::whole(lease, self.dialect.whole(&self.answer));
        if is_large { state.lanes.run(Lane::Large, write).await } else { write() }.map(json_response)
    }

    fn stream(self) -> Response {
        let chunks = stream::unfold(self, async |mut reply| {
            if reply.is_over {
                return None;
            }
            let bytes = reply.next_bytes().await.unwrap_or_else(|error| reply.fail(&error));
            Some((Ok::<_, Infallible>(bytes), reply))
        });
        // The last asks nginx not to collect the stream.
        let headers = [
            ("content-type", "text/event-stream"),
            ("cache-control", "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(chunks)).into_response()
    }

    async fn next_bytes(&mut self) -> Result<Bytes, ApiError> {
        let (mut out, deadline) =
            (Output::new(self.answer.lease.clone()), tokio::time::Instant::now() + KEEP_ALIVE);
        while out.is_empty() {
            let Ok(update) = tokio::time::timeout_at(deadline, self.next_update()).await else {
                let unfinished = self.answer.choices.iter().position(|choice| choice.end.is_none());
                self.dialect.stream(&mut self.answer, unfinished.unwrap_or(0), Event::Waiting, &mut out);
                break;
            };
            let update = update?;
            let choice = update.choice;
            for event in self.answer.add(update)? {
                self.dialect.stream(&mut self.answer, choice, event, &mut out);
            }
        }
        self.is_over = self.answer.is_complete();
        out.into_bytes()
    }

    fn fail(&mut self, error: &ApiError) -> Bytes {
        self.is_over = true;
        self.note(error);
        self.dialect.failure(error).into()
    }

    fn note(&self, error: &ApiError) {
        let mut outcome = self.exchange.outcome();
        (outcome.status, outcome.error) = (error.status, Some(error.clone()));
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.is_over {
            self.note(&ApiError::client_gone());
        }
        self.exchange.outcome().usage = Some(self.answer.usage());
    }
}
