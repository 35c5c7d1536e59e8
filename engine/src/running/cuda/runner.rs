//! A step on the GPU: copy the batch there, replay the graph for its size, and copy the outputs back.

use std::f64::consts::TAU;

use plateau_models::{Blueprint, LlamaShape, Model, Role};

use super::batch::{self, Encoded};
use super::buffers::Allocator;
use super::driver::{Gpu, Graph, Stream};
use super::forward::Forward;
use super::layout::TILE_TOKENS;
use super::weights::Weights;
use crate::batch::{Batch, Output};
use crate::capacity::Capacity;
use crate::device::Device;
use crate::error::Result;
use crate::kernels::matmul::Norm;
use crate::kernels::{Kernels, Rows};
use crate::memory::{Buffer, Memory};
use crate::options::Options;
use crate::pooling::HiddenState;
use crate::running::profile::{Op, Profiler, Span};
use crate::running::runner::{Loading, Runner, Stage, TakeStates};

pub(crate) struct CudaRunner {
    /// `None` in a dry run. It comes first, so that it is dropped before the buffers that it has pinned.
    stream: Option<Stream>,
    forward: Forward,
    /// The most rows of a batch, and a graph for each power of two up to that, with the rows that it takes.
    most_rows: usize,
    graphs: Vec<(usize, Graph)>,
    /// The host's side of each copy.
    encoded_batch: Buffer<u32>,
    logits: Rows,
    residual: Rows,
    /// Hidden states are normalised on the host, as they are pooled.
    output_norm: Rows,
    profiler: Profiler,
}

impl CudaRunner {
    pub fn new(
        memory: &mut Memory,
        blueprint: &Blueprint,
        options: &Options,
        capacity: &Capacity,
        number: u8,
        mut loading: Option<Loading>,
        mut reached: impl FnMut(Stage),
    ) -> Result<Self> {
        let config = &blueprint.config;
        let shape = LlamaShape::of(config).expect("the model was checked");
        let mut stream = loading.as_ref().map(|_| Stream::new(Gpu::open(number)?)).transpose()?;
        let mut allocator = Allocator { memory, device: Device::Cuda(number), stream: stream.as_mut() };
        let weights = Weights::new(&mut allocator, blueprint)?;
        if let Some(((model, kernels), stream)) = loading.as_mut().zip(allocator.stream.as_deref()) {
            weights.load(model, stream, &mut kernels.pool)?;
        }
        reached(Stage::Weights);
        let caches = allocator.kv_caches(&shape, capacity.blocks)?;
        reached(Stage::KvCache);

        let logits = Rows::new(allocator.memory, "logits, on the host", capacity.outputs, config.vocab)?;
        let forward = Forward {
            shape,
            norm_eps: config.norm_eps,
            weights,
            caches,
            step: allocator.activations(&shape, config.rope.dims, capacity)?,
            turns: allocator.scratch("rotary frequencies", config.rope.dims / 2 * size_of::<f64>())?,
            rope_gain: config.rope.scaling.map_or(1.0, |scaling| scaling.gain),
            logits: allocator.scratch("logits", capacity.outputs * logits.stride() * size_of::<f32>())?,
            logit_stride: logits.stride(),
            most_outputs: capacity.outputs,
        };
        let mut runner = Self {
            stream,
            forward,
            most_rows: capacity.rows,
            graphs: Vec::new(),
            encoded_batch: memory
                .scratch("batch, on the host", batch::most_words(capacity, shape.heads / shape.kv_heads))?,
            logits,
            residual: Rows::new(memory, "residual stream, on the host", capacity.rows, config.dim)?,
            output_norm: Rows::new(memory, "output norm, on the host", 1, config.dim)?,
            profiler: Profiler::new(options.profile, shape.layers),
        };
        loading.map_or(Ok(()), |(model, _)| runner.fill_scratch(model, capacity))?;
        Ok(runner)
    }

    fn fill_scratch(&mut self, model: &Model, capacity: &Capacity) -> Result<()> {
        let stream = self.stream.as_mut().expect("it is no dry run");
        // SAFETY: these buffers never move, and the stream is dropped before them.
        unsafe {
            stream.pin(&mut self.encoded_batch)?;
            stream.pin(self.logits.first_mut(capacity.outputs))?;
            stream.pin(self.residual.first_mut(capacity.rows))?;
        }
        let rotation = &model.rotations(capacity.longest)[0];
        let turns = Vec::from_iter(rotation.frequencies.iter().map(|radians| radians / TAU));
        stream.upload(&turns, self.forward.turns)?;
        stream.download(self.forward.weights.vector(None, Role::OutputNorm), self.output_norm.row_mut(0))
    }

    fn try_run(&mut self, batch: &Batch, take_states: TakeStates) -> Result<()> {
        let Self { forward, profiler, .. } = self;
        let stream = self.stream.as_ref().expect("it is no dry run");
        stream.gpu.enter()?;
        let Encoded { words, outputs } =
            batch::encode(batch, forward.shape.heads / forward.shape.kv_heads, &mut self.encoded_batch);
        // SAFETY: the words are next written in another step, and this one waits for its download.
        unsafe { stream.queue_upload(words, forward.step.batch)? };

        let fitting = self.graphs.iter().find(|(rows, _)| *rows >= batch.rows.len());
        let &(rows, graph) = fitting.expect("the last graph takes the largest batch");
        if profiler.is_enabled() {
            // A graph cannot be timed in parts, so its kernels are run one at a time.
            forward.launch(stream, rows, &mut |op| stream.wait().map(|()| profiler.finish(op)))?;
        } else {
            stream.replay(graph)?;
        }
        stream.download(forward.logits, self.logits.first_mut(outputs))?;

        let wanted = || (0..).zip(&batch.rows).filter(|(_, row)| row.output == Some(Output::HiddenState));
        if let Some((last, _)) = wanted().last() {
            stream.download(forward.step.residual, self.residual.first_mut(last + 1))?;
            let norm =
                Norm { weights: bytemuck::cast_slice(self.output_norm.row(0)), epsilon: forward.norm_eps };
            take_states(
                &mut wanted()
                    .map(|(index, _)| HiddenState { values: self.residual.row(index), norm: Some(norm) }),
            );
        }
        profiler.finish(Op::Logits);
        Ok(())
    }
}

impl Runner for CudaRunner {
    /// The driver finishes setting a graph up when it is first replayed, so each is, on an empty batch.
    fn prepare(&mut self, reached: &mut dyn FnMut(Stage)) -> Result<()> {
        let Some(stream) = &mut self.stream else { return Ok(()) };
        let powers = std::iter::successors(Some(TILE_TOKENS), |rows| Some(2 * rows));
        for rows in powers.take_while(|rows| *rows < self.most_rows).chain([self.most_rows]) {
            let graph = stream.capture(|stream| self.forward.launch(stream, rows, &mut |_| Ok(())))?;
            self.graphs.push((rows, graph));
        }
        reached(Stage::GraphCapture);
        for (_, graph) in &self.graphs {
            stream.upload(&self.encoded_batch, self.forward.step.batch)?;
            stream.replay(*graph)?;
            stream.download(self.forward.logits, self.logits.first_mut(self.forward.most_outputs))?;
        }
        reached(Stage::GraphReplay);
        Ok(())
    }

    /// A GPU that fails has lost the weights and the cache, so there is nothing to go on with.
    fn run(&mut self, batch: &mut Batch, _: &mut Kernels, take_states: TakeStates) {
        self.try_run(batch, take_states).unwrap_or_else(|error| panic!("{error}"));
    }

    fn logits(&self) -> &Rows {
        &self.logits
    }

    fn profiler(&mut self) -> &mut Profiler {
        &mut self.profiler
    }

    fn spans(&self) -> &[Span] {
        &self.profiler.spans
    }
}
