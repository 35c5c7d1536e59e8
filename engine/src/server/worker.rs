//! The loop of the thread that owns the engine. It never waits for a client.

use std::collections::{BTreeMap, LinkedList};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::answer::scores::Logprobs;
use super::answer::{End, News, Times, Update};
use super::budget::Lease;
use super::error::ApiError;
use super::grammar::Constraint;
use super::metrics::SharedMetrics;
use super::query::Query;
use crate::scheduler::OVERTAKEN;
use crate::{Engine, Event, RequestId};

/// Where the updates of one query go. Each is paid for while it waits to be read.
#[derive(Clone)]
pub(super) struct Client {
    pub query: Arc<Query>,
    pub lease: Arc<Lease>,
    pub updates: UnboundedSender<Result<Update, ApiError>>,
    pub queued: Instant,
}

/// A query with choices that the engine has yet to be given.
pub(super) struct Job {
    pub client: Client,
    pub constraint: Option<Constraint>,
    /// Its places in the queue, which go to its last choices.
    pub places: OwnedSemaphorePermit,
    pub next_choice: usize,
}

/// A choice that the engine has.
struct Open {
    client: Client,
    choice: usize,
    constraint: Option<Constraint>,
    started: Option<Instant>,
    /// When its first token came, and its newest.
    tokens_came: Option<(Instant, Instant)>,
    generated: usize,
    _place: Option<OwnedSemaphorePermit>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.client.lease.give_back(self.client.query.engine_bytes(self.choice));
    }
}

impl Client {
    /// A failure ends the whole query.
    fn send(&self, update: Result<Update, ApiError>) {
        let paid = update.and_then(|update| self.lease.spend(update.bytes()).map(|()| update));
        if let Err(cause) = &paid {
            self.lease.revoke(|| cause.clone());
        }
        let _unless_gone = self.updates.send(paid);
    }

    fn is_gone(&self) -> bool {
        self.updates.is_closed() || self.lease.check().is_err()
    }
}

pub(super) struct Worker {
    engine: Engine,
    sequences: usize,
    /// Queries take turns, so that one with many choices keeps nobody waiting for all of them.
    queue: LinkedList<Job>,
    open: BTreeMap<RequestId, Open>,
    metrics: SharedMetrics,
}

impl Worker {
    pub fn new(engine: Engine, metrics: SharedMetrics) -> Self {
        let sequences = engine.max_running();
        let worker = Self { engine, sequences, queue: LinkedList::new(), open: BTreeMap::new(), metrics };
        worker.count();
        worker
    }

    /// Runs until the sender of `jobs` is dropped. It sleeps while there is nothing to do.
    pub fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        loop {
            if self.open.is_empty() && self.queue.is_empty() {
                let Ok(job) = jobs.recv() else { return };
                self.queue.push_back(job);
            }
            self.queue.extend(jobs.try_iter());
            self.cancel_abandoned();
            self.submit();
            let updates = self.step();
            self.count();
            // Only now, so that a client that has its last token finds its place and its blocks free.
            updates.into_iter().for_each(|(client, update)| client.send(update));
        }
    }

    fn cancel_abandoned(&mut self) {
        let unsubmitted: usize =
            self.queue.extract_if(|job| job.client.is_gone()).map(|job| job.choices_left()).sum();
        let open = self.open.extract_if(.., |_, open| open.client.is_gone());
        let cancelled = open.filter(|(id, _)| self.engine.cancel(*id)).count();
        self.metrics.lock().cancelled += (unsubmitted + cancelled) as u64;
    }

    /// The engine gets only what it may start, since it allocates for a whole answer at once. What it holds
    /// and has not started lacks blocks, and may be overtaken.
    fn submit(&mut self) {
        let counters = self.engine.counters();
        let room = (self.sequences - counters.running)
            .min((self.sequences + OVERTAKEN).saturating_sub(self.open.len()));
        for _ in 0..room {
            let Some(mut job) = self.queue.pop_front() else { return };
            match job.open_next() {
                Ok(open) => {
                    let request = open.client.query.request(open.choice);
                    self.open.insert(self.engine.submit(request).expect("the request was checked"), open);
                    self.queue.extend(Some(job).filter(|job| job.choices_left() > 0));
                }
                // Memory is short, or the client has hung up since the queue was last looked through.
                Err(error) => {
                    self.metrics.lock().cancelled += job.choices_left() as u64;
                    job.client.send(Err(error));
                }
            }
        }
    }

    fn step(&mut self) -> Vec<(Client, Result<Update, ApiError>)> {
        let began = Instant::now();
        let step = self.engine.step();
        let (now, mut metrics) = (Instant::now(), self.metrics.lock());
        metrics.step(&step, now - began);
        let tokens = step.events().map(|event| (event.request, event.cached_tokens, Err(event)));
        let embeddings = step.embeddings().map(|(id, values)| (id, 0, Ok(values)));
        let (mut updates, mut constrained) = (Vec::new(), Vec::new());
        for (id, cached_tokens, output) in tokens.chain(embeddings) {
            let open = self.open.get_mut(&id).expect("an open request");
            let started = *open.started.get_or_insert(began);
            let news = output.map_or_else(|event| open.news(&event), |values| News::Embedding(values.into()));
            if let News::Generated { token, end, .. } = &news {
                let (first, newest) = open.tokens_came.unzip();
                metrics.token(newest.map(|newest| now - newest), now - open.client.queued, cached_tokens);
                (open.tokens_came, open.generated) = (Some((first.unwrap_or(now), now)), open.generated + 1);
                constrained.extend((end.is_none() && open.constraint.is_some()).then_some((id, *token)));
            }
            let first = open.tokens_came.map_or(now, |(first, _)| first);
            let times = Times {
                queue: started - open.client.queued,
                prompt: first - started,
                generation: now - first,
            };
            let update = Update { choice: open.choice, news, cached_tokens, times };
            let client = open.client.clone();
            if update.is_last() {
                metrics.end(&update, client.query.prompt(open.choice).len(), open.generated);
                self.open.remove(&id);
            }
            updates.push((client, Ok(update)));
        }
        drop(metrics);
        for id in self.engine.running() {
            self.open.get_mut(&id).expect("an open request").started.get_or_insert(began);
        }
        for (id, token) in constrained {
            let Open { client, constraint, .. } = self.open.get_mut(&id).expect("an open request");
            let constraint = constraint.as_mut().expect("it has one");
            let failure = constraint.advance(token, &client.lease, |mask| self.engine.allow(id, mask)).err();
            updates.extend(failure.map(|error| (client.clone(), Err(error))));
        }
        updates
    }

    fn count(&self) {
        let mut counters = self.engine.counters();
        counters.waiting += self.queue.iter().map(Job::choices_left).sum::<usize>();
        self.metrics.lock().counters = counters;
    }
}

impl Job {
    fn choices_left(&self) -> usize {
        self.client.query.choices() - self.next_choice
    }

    fn open_next(&mut self) -> Result<Open, ApiError> {
        let (client, choice) = (self.client.clone(), self.next_choice);
        let constraint =
            self.constraint.as_ref().map(|constraint| constraint.fork(&client.lease)).transpose()?;
        client.lease.spend(client.query.engine_bytes(choice))?;
        let place =
            (self.choices_left() <= self.places.num_permits()).then(|| self.places.split(1)).flatten();
        self.next_choice += 1;
        Ok(Open { client, choice, constraint, started: None, tokens_came: None, generated: 0, _place: place })
    }
}

impl Open {
    fn news(&self, event: &Event) -> News {
        let logprobs = self.client.query.logprobs.map(|count| {
            let normaliser = event.log_normaliser();
            let likeliest =
                event.likeliest(count).into_iter().map(|(token, logit)| (token, logit - normaliser));
            Logprobs { own: event.logits[event.token.index()] - normaliser, likeliest: likeliest.collect() }
        });
        let Event { token, generated, stop_index, .. } = *event;
        match logprobs {
            Some(logprobs) if !generated => News::Scored(token, logprobs),
            logprobs => {
                let end = event.finish.map(|finish| End { finish, stop_index });
                News::Generated { token, text: event.text.into(), logprobs, end }
            }
        }
    }
}
