use std::sync::Arc;

use plateau_models::{Model, Tokenizer};

use crate::batch::Batch;
use crate::blocks::BLOCK_TOKENS;
use crate::footprint::Buffers;
use crate::forward::Forward;
use crate::kernels::Kernels;
use crate::memory::Memory;
use crate::options::Capacity;
use crate::profile::{Op, Profiler};
use crate::sampler::Sampler;
use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::step::Outputs;
use crate::{
    Error, Footprint, Options, Region, Request, RequestId, Result, Stage, Step, StepShape, check_context,
};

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
}

/// A model, its KV pool and its threads. See the [crate documentation](crate) for an example.
pub struct Engine {
    scheduler: Scheduler,
    batch: Batch,
    forward: Forward,
    sampler: Sampler,
    outputs: Outputs,
    profiler: Profiler,
    tokenizer: Arc<Tokenizer>,
    longest_piece: usize,
    context: usize,
    regions: Vec<Region>,
    submitted: u64,
}

impl Engine {
    /// Copies the weights and makes every buffer resident. The model can be dropped afterwards.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        Self::observed(model, options, |_| {})
    }

    /// As [`Self::new`], with a call after each stage of start-up.
    pub fn observed(model: &Model, options: &Options, reached: impl FnMut(Stage)) -> Result<Self> {
        Footprint::predict(model.blueprint(), options)?.check_available()?;
        let (config, tokenizer) = (model.config(), model.tokenizer().clone());
        let capacity = Capacity::new(config, options)?;
        let mut kernels = Kernels::new(options.isa, options.threads)?;
        let mut memory = Memory::new(false);
        let Buffers { weights, caches, scratch, sampler, pools } = Buffers::new(
            &mut memory,
            model.blueprint(),
            options,
            |weights| weights.load(model, &mut kernels),
            reached,
        )?;
        let (ropes, longest_piece) = (model.rotations(capacity.longest), tokenizer.longest_piece());
        Ok(Self {
            scheduler: Scheduler::new(pools, capacity, options.prefill_first),
            batch: Batch::with_capacity(
                capacity.rows,
                (1 + usize::from(capacity.window.is_some()))
                    * capacity.sequences
                    * capacity.longest.div_ceil(BLOCK_TOKENS),
            ),
            forward: Forward { config: config.clone(), ropes, weights, caches, scratch, kernels },
            sampler,
            outputs: Outputs::new(&capacity, longest_piece, config.dim),
            profiler: Profiler::new(options.profile, config.layers),
            tokenizer,
            longest_piece,
            context: config.context,
            regions: memory.regions,
            submitted: 0,
        })
    }

    /// Queues a request, or refuses one that could never run. What this allocates is freed when the
    /// request ends.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.tokenizer.len())?;
        let (prompt, output, pool) = (request.prompt.len(), request.max_tokens, self.pool_tokens());
        check_context(prompt, output, self.context)?;
        check_context(prompt, output, pool).map_err(|_| Error::BeyondPool { prompt, output, pool })?;
        let id = RequestId(self.submitted);
        self.submitted += 1;
        self.scheduler.add(Sequence::new(
            id,
            request,
            self.longest_piece,
            self.embedding_len(),
            self.scheduler.pools.windows.is_some(),
        ));
        Ok(id)
    }

    /// Ends a request at once, with no further event, and frees its blocks. False if it had ended already.
    pub fn cancel(&mut self, request: RequestId) -> bool {
        self.scheduler.cancel(request)
    }

    /// Replaces the [`mask`](Request::mask) of a request that has one and has not ended. It panics on a
    /// mask of another length.
    pub fn allow(&mut self, request: RequestId, mask: &[u32]) {
        if let Some(own) = self.scheduler.find(request).and_then(|sequence| sequence.mask.as_mut()) {
            own.copy_from_slice(mask);
        }
    }

    /// Runs one batch: a token for every decoding request, and prompt chunks in the room that is left.
    /// It allocates nothing, on any thread.
    pub fn step(&mut self) -> Step<'_> {
        self.profiler.start_step();
        let decode_tokens = self.scheduler.schedule(&mut self.batch);
        let (prefill_tokens, shape) = (self.batch.rows.len() - decode_tokens, StepShape::of(&self.batch));
        let sequences = self.scheduler.started().filter(|sequence| sequence.scheduled > 0).count();
        self.profiler.finish(Op::Schedule);

        if !self.batch.rows.is_empty() {
            self.forward.run_layers(&mut self.batch, &mut self.profiler);
            self.scheduler.pool_states(self.forward.hidden_states(&self.batch));
            self.forward.run_head(&mut self.batch, &mut self.profiler);
        }

        let logits = &self.forward.scratch.logits;
        self.outputs.clear();
        self.scheduler
            .complete(|sequence| self.outputs.take(sequence, logits, &mut self.sampler, &self.tokenizer));
        self.profiler.finish(Op::Sample);
        Step {
            prefill_tokens,
            decode_tokens,
            sequences,
            shape,
            spans: &self.profiler.spans,
            outputs: &self.outputs,
            logits,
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

    /// How many requests can run at once.
    pub fn max_running(&self) -> usize {
        self.scheduler.capacity.sequences
    }

    pub fn counters(&self) -> Counters {
        Counters {
            running: self.scheduler.running(),
            waiting: self.scheduler.waiting(),
            total_blocks: self.scheduler.pools.main.total(),
            free_blocks: self.scheduler.pools.main.free(),
            preemptions: self.scheduler.preemptions,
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

    /// Takes a free block out of the pool for the rest of the engine's life, to rehearse running short.
    /// A request that needs more than is left waits until it is cancelled. False if no block is free.
    pub fn withhold_block(&mut self) -> bool {
        self.scheduler.pools.main.allocate().is_some()
    }

    /// Every weight tensor, KV buffer and scratch buffer.
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    fn pool_tokens(&self) -> usize {
        self.scheduler.pools.main.total() * BLOCK_TOKENS
    }
}
