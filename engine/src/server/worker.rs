//! The thread that owns the engine. It never waits for a client.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use plateau_models::TokenId;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::metrics::Metrics;
use crate::{Engine, Event, Finish, Request, RequestId};

/// One token of one choice.
pub(super) struct Update {
    pub choice: usize,
    pub token: TokenId,
    pub generated: bool,
    pub text: String,
    /// The token's own, and the likeliest alternatives'.
    pub logprobs: Option<(f32, Vec<(TokenId, f32)>)>,
    pub finish: Option<Finish>,
    pub cached_tokens: usize,
}

pub(super) struct Job {
    /// Already checked against the engine's limits.
    pub requests: Vec<Request>,
    pub logprobs: Option<usize>,
    /// It can hold no more than the requests' own output.
    pub updates: UnboundedSender<Update>,
    /// A place in the queue for each request.
    pub places: OwnedSemaphorePermit,
}

struct Open {
    choice: usize,
    logprobs: Option<usize>,
    updates: UnboundedSender<Update>,
    submitted: Instant,
    has_token: bool,
    _place: Option<OwnedSemaphorePermit>,
}

impl Open {
    fn update(&self, event: &Event) -> Update {
        let logprobs = self.logprobs.map(|count| {
            let normaliser = event.log_normaliser();
            let alternatives =
                event.likeliest(count).into_iter().map(|(token, logit)| (token, logit - normaliser));
            (event.logits[event.token.index()] - normaliser, alternatives.collect())
        });
        let Event { token, generated, finish, cached_tokens, .. } = *event;
        Update {
            choice: self.choice,
            token,
            generated,
            text: event.text.into(),
            logprobs,
            finish,
            cached_tokens,
        }
    }
}

/// Runs until the sender of `jobs` is dropped. It sleeps while there is nothing to do.
pub(super) fn run(mut engine: Engine, jobs: &mpsc::Receiver<Job>, metrics: &Arc<Mutex<Metrics>>) {
    let mut open: BTreeMap<RequestId, Open> = BTreeMap::new();
    let metrics = || metrics.lock().expect("no holder panics");
    loop {
        let first = if engine.is_idle() { Some(jobs.recv()) } else { None };
        let Ok(first) = first.transpose() else { return };
        for Job { requests, logprobs, updates, mut places } in first.into_iter().chain(jobs.try_iter()) {
            for (choice, request) in requests.into_iter().enumerate() {
                let id = engine.submit(request).expect("the request was checked");
                let (updates, submitted) = (updates.clone(), Instant::now());
                open.insert(
                    id,
                    Open { choice, logprobs, updates, submitted, has_token: false, _place: places.split(1) },
                );
            }
        }
        for (id, _) in open.extract_if(.., |_, open| open.updates.is_closed()) {
            metrics().cancelled += u64::from(engine.cancel(id));
        }

        let step = engine.step();
        let mut sent = Vec::new();
        for event in step.events() {
            let request = open.get_mut(&event.request).expect("an open request");
            sent.push((request.updates.clone(), request.update(&event)));
            if event.generated {
                metrics().token(
                    &event,
                    request.submitted.elapsed(),
                    !std::mem::replace(&mut request.has_token, true),
                );
            }
            if event.finish.is_some() {
                open.remove(&event.request);
            }
        }
        metrics().prompt_tokens += step.prefill_tokens as u64;
        metrics().counters = engine.counters();
        // Only now, so that a client that has its last token finds its place and its blocks free.
        sent.into_iter().for_each(|(updates, update)| drop(updates.send(update)));
    }
}
