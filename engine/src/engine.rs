use std::sync::{Arc, Mutex};

use plateau_models::{Model, Tokenizer};

use crate::batch::{Batch, StepShape};
use crate::capacity::BLOCK_TOKENS;
use crate::entries::{Entries, describe_engine, disk_cache};
use crate::error::{Error, Result};
use crate::footprint::{Footprint, Region};
use crate::kernels::{Kernels, Rows};
use crate::memory::Memory;
use crate::model_kind::ModelKind;
use crate::options::Options;
use crate::request::{Request, RequestId, check_context};
use crate::running::profile::Op;
use crate::running::runner::{Runner, Stage};
use crate::sampler::Sampler;
use crate::scheduling::disk::{DiskCache, DiskCounters};
use crate::scheduling::draft::{DraftModel, Drafter};
use crate::scheduling::scheduler::Scheduler;
use crate::scheduling::sequence::{ModelTraits, Sequence};
use crate::scheduling::step::{Outputs, Step};
use crate::startup::Buffers;
use crate::threads::{ScalingSimulation, ThreadPool};

/// The state of the queue and the KV pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    pub running: usize,
    pub waiting: usize,
    pub total_blocks: usize,
    /// Blocks that no request holds, whether or not the prefix cache still knows their contents.
    pub free_blocks: usize,
    /// How often a running request has had to give its blocks back and wait.
    pub preemptions: u64,
    /// All 0 without a disk cache.
    pub disk: DiskCounters,
}

/// How far a prompt has been read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Prefill {
    pub request: RequestId,
    /// With those that came from the prefix cache.
    pub done_tokens: usize,
    pub cached_tokens: usize,
}

/// A model, its KV pool and its threads. See the [crate documentation](crate) for an example.
pub struct Engine {
    scheduler: Scheduler,
    batch: Batch,
    runner: Box<dyn Runner>,
    drafter: Drafter,
    kernels: Kernels,
    samplers: Vec<Mutex<Sampler>>,
    outputs: Outputs,
    tokenizer: Arc<Tokenizer>,
    traits: ModelTraits,
    model_kind: ModelKind,
    context: usize,
    regions: Vec<Region>,
    submitted: u64,
}

impl Engine {
    /// Copies the weights and makes every buffer resident. The model can be dropped afterwards.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        Self::observed(model, options, |_| {})
    }

    /// As [`Self::new`], with a small model of the same vocabulary to guess ahead.
    pub fn with_draft(model: &Model, draft: Option<&Model>, options: &Options) -> Result<Self> {
        Self::start(model, draft, options, |_| {})
    }

    /// As [`Self::new`], with a call after each stage of start-up.
    pub fn observed(model: &Model, options: &Options, reached: impl FnMut(Stage)) -> Result<Self> {
        Self::start(model, None, options, reached)
    }

    fn start(
        model: &Model,
        draft: Option<&Model>,
        options: &Options,
        reached: impl FnMut(Stage),
    ) -> Result<Self> {
        let (config, tokenizer, draft) = (model.config(), model.tokenizer().clone(), options.use_of(draft));
        draft.map_or(Ok(()), |draft| DraftModel::check(draft, &tokenizer))?;
        Footprint::predict_with_draft(model.blueprint(), draft.map(Model::blueprint), options)?
            .check_available()?;
        let capacity = options.capacity(config)?;
        let (mut kernels, mut memory) = (Kernels::new(options.isa, options.threads)?, Memory::new(false));
        let Buffers { mut runner, samplers, cache } =
            Buffers::new(&mut memory, model.blueprint(), options, Some((model, &mut kernels)), reached)?;
        let draft_model = draft.map(|draft| {
            DraftModel::new(&mut memory, draft.blueprint(), options, capacity, Some((draft, &mut kernels)))
        });
        let mut draft_model = draft_model.transpose()?;
        let mut disk =
            disk_cache(&mut memory, options, &capacity, Entries::of(&mut *runner, draft_model.as_mut()))?;
        if let Some(disk) = &mut disk {
            disk.open(&describe_engine(model, draft, options, &capacity)?)?;
        }
        let traits = ModelTraits {
            longest_piece: tokenizer.longest_piece(),
            embedding_len: config.classifier.map_or(config.dim, |classifier| classifier.labels),
            has_windows: capacity.window.is_some(),
            is_encoder: config.family.is_encoder(),
        };
        Ok(Self {
            scheduler: Scheduler::new(cache, disk, capacity, options.prefill_first),
            batch: Batch::with_capacity(Some(&capacity)),
            runner,
            drafter: Drafter::new(config, capacity.rows.min(options.draft_max + 1), draft_model),
            kernels,
            samplers,
            outputs: Outputs::new(&capacity, traits.longest_piece, traits.embedding_len),
            tokenizer,
            traits,
            model_kind: ModelKind::of(config),
            context: config.context,
            regions: memory.regions,
            submitted: 0,
        })
    }

    /// Queues a request, or refuses one that could never run. What this allocates is freed when the
    /// request ends.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        request.check(self.tokenizer.len())?;
        self.model_kind.check(request.embed)?;
        let (prompt, output, pool) = (request.prompt.len(), request.max_tokens, self.pool_tokens());
        check_context(prompt, output, self.context)?;
        check_context(prompt, output, pool).map_err(|_| Error::BeyondPool { prompt, output, pool })?;
        request.spelled.extend(request.stop.iter().flat_map(|stop| self.tokenizer.controls_in(stop)));
        let id = RequestId(self.submitted);
        self.submitted += 1;
        self.scheduler.add(Sequence::new(id, request, self.traits));
        Ok(id)
    }

    pub fn model_kind(&self) -> ModelKind {
        self.model_kind
    }

    /// Ends a request at once, with no further event, and frees its blocks. False if it had ended already.
    pub fn cancel(&mut self, request: RequestId) -> bool {
        self.scheduler.cancel(request)
    }

    /// Replaces the [`mask`](Request::mask) of a request that has one and has not ended, and ends its
    /// [`pause`](Self::pause). It panics on a mask of another length.
    pub fn allow(&mut self, request: RequestId, mask: &[u32]) {
        if let Some(sequence) = self.scheduler.find(request) {
            sequence.mask.iter_mut().for_each(|own| own.copy_from_slice(mask));
            sequence.is_paused = false;
        }
    }

    /// Leaves a request out of the steps until its next mask comes through [`Self::allow`]. It keeps its blocks, and
    /// its result does not change.
    pub fn pause(&mut self, request: RequestId) {
        self.scheduler.find(request).into_iter().for_each(Sequence::pause);
    }

    /// Runs one batch: a token or more for every decoding request, and prompt chunks in the room that is left.
    /// It allocates nothing, on any thread.
    ///
    /// A request with a mask gets one token at most. If that was guessed, the next step runs no batch, and only
    /// gives it the token after.
    pub fn step(&mut self) -> Step<'_> {
        self.runner.profiler().start_step();
        self.exchange_with_disk();
        let Self { scheduler, batch, runner, kernels, .. } = self;
        batch.clear();
        let (mut decoding, mut drafted_tokens) = (0, 0);
        if !scheduler.resume_held() {
            decoding = scheduler.schedule();
            drafted_tokens = self.drafter.propose(scheduler, kernels);
            scheduler.fill(batch);
        }
        let (prefill_tokens, shape) = (batch.rows.len() - decoding - drafted_tokens, StepShape::of(batch));
        let sequences = scheduler.scheduled().count();
        runner.profiler().finish(Op::Schedule);

        if !batch.rows.is_empty() {
            runner.run(batch, kernels, &mut |states| scheduler.pool_states(states));
        }
        select(scheduler, runner.logits(), &self.samplers, &mut kernels.pool);

        let mut kept_rows = 0;
        self.outputs.clear();
        scheduler.complete(|sequence| {
            self.outputs.take(sequence, &self.tokenizer);
            kept_rows += sequence.scheduled;
        });
        runner.profiler().finish(Op::Sample);
        scheduler.disk.iter().filter(|_| sequences == 0).for_each(DiskCache::wait);
        Step {
            prefill_tokens,
            decode_tokens: kept_rows - prefill_tokens,
            drafted_tokens,
            accepted_tokens: kept_rows - prefill_tokens - decoding,
            sequences,
            shape,
            spans: runner.spans(),
            outputs: &self.outputs,
            logits: runner.logits(),
        }
    }

    fn exchange_with_disk(&mut self) {
        let Self { scheduler, batch, runner, kernels, drafter, .. } = self;
        if scheduler.disk.is_some() {
            batch.clear();
            scheduler.cache.add_updates(batch);
            runner.update_states(batch, kernels);
            let mut entries =
                Entries::of(&mut **runner, drafter.model.as_mut()).expect("a disk cache is refused on a GPU");
            scheduler.exchange_with_disk(&mut |kind, entry, visit| entries.visit(kind, entry, visit));
        }
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.scheduler.running() + self.scheduler.waiting() == 0
    }

    /// The requests that hold blocks. The others wait.
    pub fn running(&self) -> impl Iterator<Item = RequestId> {
        self.scheduler.started().map(|sequence| sequence.id)
    }

    /// The running requests whose prompts are still being read.
    pub fn prefills(&self) -> impl Iterator<Item = Prefill> {
        let unread = self.scheduler.started().filter(|sequence| sequence.tokens.len() == sequence.prompt_len);
        unread.map(|sequence| Prefill {
            request: sequence.id,
            done_tokens: sequence.computed,
            cached_tokens: sequence.cached_tokens,
        })
    }

    /// How many requests can run at once.
    pub fn max_running(&self) -> usize {
        self.scheduler.capacity.sequences
    }

    pub fn counters(&self) -> Counters {
        Counters {
            running: self.scheduler.running(),
            waiting: self.scheduler.waiting(),
            total_blocks: self.scheduler.cache.history.total(),
            free_blocks: self.scheduler.cache.history.free(),
            preemptions: self.scheduler.preemptions,
            disk: self.scheduler.disk.as_ref().map(DiskCache::counters).unwrap_or_default(),
        }
    }

    /// The longest sequence that the model was trained for.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn embedding_len(&self) -> usize {
        self.outputs.embedding_len
    }

    /// The most tokens, prompt and output together, that one request can have.
    pub fn max_request_tokens(&self) -> usize {
        self.context.min(self.pool_tokens())
    }

    /// Takes a free block out of the pool for the rest of the engine's life, to simulate a shortage.
    /// A request that needs more than is left waits until it is cancelled. False if no block is free.
    pub fn withhold_block(&mut self) -> bool {
        self.scheduler.cache.history.allocate().is_some()
    }

    /// Every weight tensor, KV buffer and scratch buffer.
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    pub(crate) fn simulation(&mut self) -> &mut Option<ScalingSimulation> {
        &mut self.kernels.pool.simulation
    }

    fn pool_tokens(&self) -> usize {
        self.scheduler.cache.history.total() * BLOCK_TOKENS
    }
}

/// Each sequence that the step has reached the end of chooses its tokens, as a task of its own.
fn select(scheduler: &mut Scheduler, logits: &Rows, samplers: &[Mutex<Sampler>], pool: &mut ThreadPool) {
    const UNPOISONED: &str = "a panic in a task ends the engine";
    let tasks = scheduler.scheduled().filter(|sequence| sequence.samples()).count();
    let sequences = Mutex::new(scheduler.scheduled().filter(|sequence| sequence.samples()));
    pool.run(tasks, |task, thread| {
        let sequence = sequences.lock().expect(UNPOISONED).next().expect("they were counted");
        let sampler = &samplers[if tasks <= samplers.len() { task } else { thread }];
        sequence.select(logits, &mut sampler.lock().expect(UNPOISONED));
    });
}
