//! Runs rounds of a workload on a subject in this process.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Cancel, Pattern, Round, Workload};
use crate::diagnose::{Phase, Work};
use crate::probe::{hooks, series::resident};
use crate::subject::{Error, Progress, Request, Setup, Subject};
use crate::trace::{self, table::Table};

/// Steps in a row that may do nothing before the subject counts as stuck.
const IDLE_STEPS: usize = 10_000;

pub(crate) type Loader<'a> = dyn FnMut(&mut Setup) -> Result<Box<dyn Subject>, Error> + 'a;

/// Why a run ended early.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Halt {
    Interrupted,
    /// The subject reached the limit on its memory.
    Full(String),
    Failed(String),
}

impl std::fmt::Display for Halt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Interrupted => f.write_str("the run was interrupted"),
            Self::Full(message) | Self::Failed(message) => f.write_str(message),
        }
    }
}

/// One step, as the driver saw it.
pub(crate) struct Call {
    pub prefill_tokens: u64,
    pub generated_tokens: u64,
    pub allocations: u64,
    pub duration: Duration,
    pub first_tokens: FirstTokens,
}

/// The requests that got their first token: how long they had waited, and the size of their prompts.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct FirstTokens {
    pub requests: u32,
    pub waited: Duration,
    pub prompt_tokens: u64,
}

impl FirstTokens {
    pub fn add(&mut self, more: Self) {
        self.requests = self.requests.saturating_add(more.requests);
        self.waited += more.waited;
        self.prompt_tokens += more.prompt_tokens;
    }

    pub fn mean_seconds(&self) -> Option<f64> {
        self.waited.checked_div(self.requests).map(|mean| mean.as_secs_f64())
    }
}

/// Every call into the subject goes through this frame, and traced stacks end at it.
#[inline(never)]
fn boundary(call: &mut dyn FnMut()) {
    trace::ignore_this_thread(false);
    call();
    trace::ignore_this_thread(true);
}

pub(crate) fn end_stacks_at_the_subject() {
    trace::unwind::stop_at(boundary as fn(&mut dyn FnMut()) as usize);
}

struct Active {
    id: u64,
    cancel: Option<Cancel>,
    submitted: Instant,
    prompt_tokens: u64,
    has_token: bool,
}

/// Its buffers have their final size before the subject is loaded.
pub(crate) struct Driver {
    workload: Workload,
    pub subject: Option<Box<dyn Subject>>,
    pub work: Work,
    /// Where the call and the phase are noted while allocations are traced.
    pub table: Option<&'static Table>,
    prompt: Vec<u32>,
    active: Vec<Active>,
    progress: Progress,
}

impl Driver {
    pub fn new(workload: &Workload) -> Self {
        // Room for a subject that does a whole request in one step.
        let generated = resident((workload.parallel * workload.gen_len).min(1 << 16).max(workload.parallel));
        Self {
            workload: workload.clone(),
            subject: None,
            work: Work::default(),
            table: None,
            prompt: resident(workload.longest()),
            active: resident(workload.parallel),
            progress: Progress { prefill_tokens: 0, generated, finished: resident(workload.parallel) },
        }
    }

    /// Drops the subject, if there is one, and loads another.
    pub fn load(&mut self, loader: &mut Loader, stage: &mut dyn FnMut(&'static str)) -> Result<(), Halt> {
        let (mut setup, subject) = (self.workload.setup(stage), &mut self.subject);
        enter(self.table, &self.work, Phase::Load, || {
            *subject = None;
            *subject = Some(loader(&mut setup)?);
            Ok(())
        })
    }

    /// Runs until every request of the round has ended. `observe` is called after each step.
    pub fn round(
        &mut self,
        round: Round,
        loader: &mut Loader,
        mut observe: impl FnMut(&Call, &Work, &dyn Subject) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        if self.workload.pattern == Pattern::Reload {
            self.work.reloads += 1;
            self.load(loader, &mut |_| {})?;
        }
        let Self { workload, work, table, prompt, active, progress, .. } = self;
        let subject = self.subject.as_deref_mut().expect("the subject has been loaded");
        let cancel = |subject: &mut dyn Subject, work: &mut Work, id: u64| {
            work.cancels += 1;
            work.ended += 1;
            enter(*table, work, Phase::Cancel, || {
                subject.cancel(id);
                Ok(())
            })
        };
        let (mut jobs, mut idle_steps) = (workload.jobs(round), 0);
        loop {
            while active.len() < workload.parallel
                && let Some(job) = jobs.next()
            {
                workload.write_prompt(&job, prompt);
                let (id, reuse_prefix) = (work.requests, !matches!(round, Round::Repeat(_)));
                work.requests += 1;

                let submitted = Instant::now();
                enter(*table, work, Phase::Submit, || {
                    subject.submit(&Request { id, prompt, gen_len: job.gen_len, reuse_prefix })
                })?;
                match job.cancel {
                    Some(Cancel::Queued) => cancel(subject, work, id)?,
                    when => active.push(Active {
                        id,
                        cancel: when,
                        submitted,
                        prompt_tokens: prompt.len() as u64,
                        has_token: false,
                    }),
                }
            }
            if active.is_empty() {
                work.rounds += 1;
                return Ok(());
            }

            let (allocations, start) = (hooks::allocations(), Instant::now());
            enter(*table, work, Phase::Step, || subject.step(progress))?;
            let mut call = Call {
                first_tokens: FirstTokens::default(),
                duration: start.elapsed(),
                allocations: hooks::allocations() - allocations,
                prefill_tokens: std::mem::take(&mut progress.prefill_tokens) as u64,
                generated_tokens: progress.generated.len() as u64,
            };
            let before = active.len();
            for id in progress.generated.drain(..) {
                let index = active.binary_search_by_key(&id, |request| request.id);
                if let Some(request) =
                    index.ok().map(|index| &mut active[index]).filter(|request| !request.has_token)
                {
                    request.has_token = true;
                    call.first_tokens.add(FirstTokens {
                        requests: 1,
                        waited: request.submitted.elapsed(),
                        prompt_tokens: request.prompt_tokens,
                    });
                }
            }
            active.retain(|request| !progress.finished.contains(&request.id));
            progress.finished.clear();
            work.ended += (before - active.len()) as u64;
            work.prefill_tokens += call.prefill_tokens;
            work.generated_tokens += call.generated_tokens;
            let is_due = |request: &mut Active| {
                request.cancel.is_some_and(|when| when == Cancel::Prefilling || request.has_token)
            };
            for request in active.extract_if(.., is_due) {
                cancel(subject, work, request.id)?;
            }
            work.steps += 1;
            observe(&call, work, subject)?;

            let moved = call.prefill_tokens + call.generated_tokens > 0 || active.len() < before;
            idle_steps = if moved { 0 } else { idle_steps + 1 };
            if idle_steps == IDLE_STEPS {
                let waiting = active.len();
                active.drain(..).try_for_each(|request| cancel(subject, work, request.id))?;
                return Err(Halt::Failed(format!(
                    "the subject did nothing for {IDLE_STEPS} steps while {waiting} requests waited"
                )));
            }
        }
    }
}

/// Makes one call into the subject. Its errors and panics end the run, not the harness.
fn enter(
    table: Option<&Table>,
    work: &Work,
    phase: Phase,
    mut call: impl FnMut() -> Result<(), Error>,
) -> Result<(), Halt> {
    if let Some(table) = table {
        table.call.store(work.steps as u32, Relaxed);
        table.phase.store(phase as u32, Relaxed);
    }
    let mut outcome = Ok(());
    let unwound = catch_unwind(AssertUnwindSafe(|| boundary(&mut || outcome = call()))).err();
    let message = unwound.map(|panic| {
        trace::ignore_this_thread(true);
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("it panicked: {}", text.unwrap_or("no message"))
    });
    match message.or(outcome.err().map(|error| error.to_string())) {
        Some(message) => Err(Halt::Failed(format!("{phase} failed: {message}"))),
        None => Ok(()),
    }
}
