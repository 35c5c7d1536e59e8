//! The loop of the thread that owns the engine. It never waits for a client.

use std::collections::{BTreeMap, BTreeSet, LinkedList};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use plateau_models::TokenId;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::answer::scores::Logprobs;
use super::answer::{End, Times, TokenEvent, Update};
use super::budget::Lease;
use super::error::ApiError;
use super::grammar::Constraint;
use super::line_limits::LineLimits;
use super::metrics::SharedMetrics;
use super::query::Query;
use super::steering::{MaskOutcome, MaskThread, ThinkingBudget};
use plateau_engine::OVERTAKEN;
use plateau_engine::{Engine, Event, Finish, Prefill, RequestId};

/// How long a step waits for masks. Most take a millisecond.
const MASK_PATIENCE: Duration = Duration::from_millis(5);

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
    pub constraint: Option<Arc<Constraint>>,
    /// Its places in the queue, which go to its last choices.
    pub places: OwnedSemaphorePermit,
    pub next_choice: usize,
}

/// A choice that the engine has.
struct Open {
    client: Client,
    choice: usize,
    masks: Option<MaskThread>,
    thinking_budget: Option<ThinkingBudget>,
    line_limits: LineLimits,
    started: Option<Instant>,
    /// How much of its prompt its client knows to have been read.
    told_tokens: usize,
    /// When its first token came, and its newest.
    tokens_came: Option<(Instant, Instant)>,
    generated: usize,
    place: Arc<Option<OwnedSemaphorePermit>>,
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
    masks: (mpsc::Sender<MaskOutcome>, mpsc::Receiver<MaskOutcome>),
    /// The choices whose masks were asked for after the last step, and have yet to come.
    awaited: BTreeSet<RequestId>,
    metrics: SharedMetrics,
}

impl Worker {
    pub fn new(engine: Engine, metrics: SharedMetrics) -> Self {
        let sequences = engine.max_running();
        let (queue, open, awaited) = Default::default();
        let worker = Self { engine, sequences, queue, open, masks: mpsc::channel(), awaited, metrics };
        worker.count();
        worker
    }

    /// Runs until the sender of `jobs` is dropped. It sleeps while there is nothing to do.
    pub fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        loop {
            if self.open.is_empty()
                && self.queue.is_empty()
                && self.engine.counters().disk.unsaved_entries == 0
            {
                let Ok(job) = jobs.recv() else { return };
                self.queue.push_back(job);
            }
            self.queue.extend(jobs.try_iter());
            self.cancel_abandoned();
            self.submit();
            let (updates, has_worked) = self.step();
            self.count();
            // Only now, so that a client that has its last token finds its place and its blocks free.
            updates.into_iter().for_each(|(client, update)| client.send(Ok(update)));
            self.collect_masks(has_worked);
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
                Ok(mut open) => {
                    let request = open.client.query.request(open.choice);
                    let id = self.engine.submit(request).expect("the request was checked");
                    if let Some(grammar) = job.constraint.clone() {
                        match MaskThread::start(
                            id,
                            grammar,
                            open.client.lease.clone(),
                            &open.place,
                            self.masks.0.clone(),
                        ) {
                            Ok(masks) => open.masks = Some(masks),
                            Err(error) => open.client.send(Err(error)),
                        }
                    }
                    self.open.insert(id, open);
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

    /// Also says whether any sequence took part.
    fn step(&mut self) -> (Vec<(Client, Update)>, bool) {
        let began = Instant::now();
        let step = self.engine.step();
        let (now, mut metrics, has_worked) = (Instant::now(), self.metrics.lock(), step.sequences > 0);
        metrics.step(&step, now - began);
        let tokens = step.events().map(|event| (event.request, event.cached_tokens, Err(event)));
        let embeddings = step.embeddings().map(|(id, values)| (id, 0, Ok(values)));
        let (mut updates, mut steered, mut cut_short) = (Vec::new(), Vec::new(), Vec::new());
        for (id, cached_tokens, output) in tokens.chain(embeddings) {
            // One step may bring more tokens after the one that has ended an answer at a line.
            let Some(open) = self.open.get_mut(&id) else { continue };
            open.started.get_or_insert(began);
            let mut token_event = output
                .map_or_else(|event| open.token_event(&event), |values| TokenEvent::Embedding(values.into()));
            if let TokenEvent::Generated { token, text, end, .. } = &mut token_event {
                let (first, newest) = open.tokens_came.unzip();
                metrics.token(newest.map(|newest| now - newest), now - open.client.queued, cached_tokens);
                (open.tokens_came, open.generated) = (Some((first.unwrap_or(now), now)), open.generated + 1);
                if let Some(length) = open.line_limits.end_in(text, now - first.unwrap_or(now)) {
                    (*text, *end) =
                        (text[..length].into(), Some(End { finish: Finish::Length, stop_index: None }));
                    cut_short.push(id);
                }
                open.thinking_budget.iter_mut().for_each(|budget| budget.add(*token, text));
                steered.extend(
                    (end.is_none() && open.client.query.common.mask.is_some()).then_some((id, *token)),
                );
            }
            let update = open.update(token_event, cached_tokens, now);
            let client = open.client.clone();
            if update.is_last() {
                metrics.end(&update, client.query.prompt(open.choice).len(), open.generated);
                self.open.remove(&id);
            }
            updates.push((client, update));
        }
        drop(metrics);
        cut_short.into_iter().for_each(|id| _ = self.engine.cancel(id));
        for id in self.engine.running() {
            self.open.get_mut(&id).expect("an open request").started.get_or_insert(began);
        }
        for Prefill { request, done_tokens, cached_tokens } in self.engine.prefills() {
            let open = self.open.get_mut(&request).expect("an open request");
            if open.client.query.returns_progress
                && std::mem::replace(&mut open.told_tokens, done_tokens) != done_tokens
            {
                updates.push((
                    open.client.clone(),
                    open.update(TokenEvent::Progress(done_tokens), cached_tokens, now),
                ));
            }
        }
        steered.into_iter().for_each(|(id, token)| self.ask_for_mask(id, token));
        (updates, has_worked)
    }

    fn ask_for_mask(&mut self, id: RequestId, token: TokenId) {
        let open = &self.open[&id];
        match &open.masks {
            Some(masks) => {
                masks.advance(token);
                self.awaited.insert(id);
            }
            None => self.allow(id, open.client.query.common.mask.clone().expect("it is steered")),
        }
    }

    /// Waits briefly for the masks that have just been asked for. A choice whose mask is late sits out the steps until
    /// it comes.
    fn collect_masks(&mut self, has_worked: bool) {
        let deadline = Instant::now() + MASK_PATIENCE;
        loop {
            let is_worth_waiting = !self.awaited.is_empty() || !has_worked && !self.open.is_empty();
            let patience = if is_worth_waiting {
                deadline.saturating_duration_since(Instant::now())
            } else {
                Duration::ZERO
            };
            let Ok((id, outcome)) = self.masks.1.recv_timeout(patience) else { break };
            let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            self.awaited.remove(&id);
            match (self.open.get(&id), outcome) {
                (Some(_), Ok(mask)) => self.allow(id, mask),
                (Some(open), Err(error)) => open.client.send(Err(error)),
                (None, _) => {}
            }
        }
        std::mem::take(&mut self.awaited).into_iter().for_each(|id| self.engine.pause(id));
    }

    fn allow(&mut self, id: RequestId, mut mask: Box<[u32]>) {
        self.open[&id].thinking_budget.iter().for_each(|budget| budget.narrow(&mut mask));
        self.engine.allow(id, &mask);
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
        client.lease.spend(client.query.engine_bytes(choice))?;
        let place =
            (self.choices_left() <= self.places.num_permits()).then(|| self.places.split(1)).flatten();
        self.next_choice += 1;
        Ok(Open {
            choice,
            masks: None,
            thinking_budget: client.query.thinking_budget(),
            line_limits: client.query.line_limits,
            started: None,
            told_tokens: 0,
            tokens_came: None,
            generated: 0,
            place: Arc::new(place),
            client,
        })
    }
}

impl Open {
    fn update(&self, token_event: TokenEvent, cached_tokens: usize, now: Instant) -> Update {
        let (started, first) =
            (self.started.unwrap_or(now), self.tokens_came.map_or(now, |(first, _)| first));
        let times =
            Times { queue: started - self.client.queued, prompt: first - started, generation: now - first };
        Update { choice: self.choice, token_event, cached_tokens, times }
    }

    fn token_event(&self, event: &Event) -> TokenEvent {
        let logprobs = self.client.query.logprobs.map(|count| {
            let normaliser = event.log_normaliser();
            let likeliest =
                event.likeliest(count).into_iter().map(|(token, logit)| (token, logit - normaliser));
            Logprobs { own: event.logits[event.token.index()] - normaliser, likeliest: likeliest.collect() }
        });
        let Event { token, generated, stop_index, .. } = *event;
        match logprobs {
            Some(logprobs) if !generated => TokenEvent::Scored(token, logprobs),
            logprobs => {
                let end = event.finish.map(|finish| End { finish, stop_index });
                TokenEvent::Generated { token, text: event.text.into(), logprobs, end }
            }
        }
    }
}
