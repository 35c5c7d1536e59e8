//! Runs rounds of a workload on a subject in this process.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use plateau_tracer::{Table, ignore_this_thread};

use crate::evidence::series::resident;
use crate::evidence::{Phase, Work};
use crate::halt::Halt;
use crate::sensors::calls::Calls;
use crate::sensors::install;
use crate::subject::{Error, Progress, Request, Setup, Subject};
use crate::targets::speed::{Call, FirstTokens};
use crate::workload::{Cancel, Pattern, Round, Workload};

/// Steps in a row that may do nothing before the subject counts as stuck.
const IDLE_STEPS: usize = 10_000;

pub(crate) type Loader<'a> = dyn FnMut(&mut Setup) -> Result<Box<dyn Subject>, Error> + 'a;

/// Every call into the subject goes through this frame, and traced stacks end at it.
#[inline(never)]
fn boundary(call: &mut dyn FnMut()) {
    ignore_this_thread(false);
    call();
    ignore_this_thread(true);
}

pub(crate) fn end_stacks_at_the_subject() {
    plateau_tracer::unwind::stop_at(boundary as fn(&mut dyn FnMut()) as usize);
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
    /// While allocations are traced: their table, and the call and phase that each was made in.
    pub trace: Option<(&'static Table, Calls)>,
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
            trace: None,
            prompt: resident(workload.longest()),
            active: resident(workload.parallel),
            progress: Progress { prefill_tokens: 0, generated, finished: resident(workload.parallel) },
        }
    }

    /// Drops the subject, if there is one, and loads another.
    pub fn load(&mut self, loader: &mut Loader, stage: &mut dyn FnMut(&'static str)) -> Result<(), Halt> {
        let (mut setup, subject) = (self.workload.setup(stage), &mut self.subject);
        enter(&mut self.trace, Phase::Load, || {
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
        let Self { workload, work, trace, prompt, active, progress, .. } = self;
        let subject = self.subject.as_deref_mut().expect("the subject has been loaded");
        let cancel = |subject: &mut dyn Subject, work: &mut Work, trace: &mut Option<_>, id: u64| {
            work.cancels += 1;
            work.ended += 1;
            enter(trace, Phase::Cancel, || {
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
                enter(trace, Phase::Submit, || {
                    subject.submit(&Request { id, prompt, gen_len: job.gen_len, reuse_prefix })
                })?;
                match job.cancel {
                    Some(Cancel::Queued) => cancel(subject, work, trace, id)?,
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

            let (allocations, start) = (install::allocations(), Instant::now());
            enter(trace, Phase::Step, || subject.step(progress))?;
            let mut call = Call {
                first_tokens: FirstTokens::default(),
                duration: start.elapsed(),
                allocations: install::allocations() - allocations,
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
                cancel(subject, work, trace, request.id)?;
            }
            work.steps += 1;
            if let Some((table, calls)) = trace {
                calls.end_call(table.allocations(), work);
            }
            observe(&call, work, subject)?;

            let moved = call.prefill_tokens + call.generated_tokens > 0 || active.len() < before;
            idle_steps = if moved { 0 } else { idle_steps + 1 };
            if idle_steps == IDLE_STEPS {
                let waiting = active.len();
                active.drain(..).try_for_each(|request| cancel(subject, work, trace, request.id))?;
                return Err(Halt::Failed(format!(
                    "the subject did nothing for {IDLE_STEPS} steps while {waiting} requests waited"
                )));
            }
        }
    }
}

/// Makes one call into the subject. Its errors and panics end the run, not the harness.
fn enter(
    trace: &mut Option<(&'static Table, Calls)>,
    phase: Phase,
    mut call: impl FnMut() -> Result<(), Error>,
) -> Result<(), Halt> {
    let mut outcome = Ok(());
    let unwound = catch_unwind(AssertUnwindSafe(|| boundary(&mut || outcome = call()))).err();
    if let Some((table, calls)) = trace {
        calls.end_phase(table.allocations(), phase);
    }
    let message = unwound.map(|panic| {
        ignore_this_thread(true);
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("it panicked: {}", text.unwrap_or("no message"))
    });
    match message.or(outcome.err().map(|error| error.to_string())) {
        Some(message) => Err(Halt::Failed(format!("{phase} failed: {message}"))),
        None => Ok(()),
    }
}
