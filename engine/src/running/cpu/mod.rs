//! The runner for CPUs. `forward.rs` is the forward pass, and each kind of block has a file of its own.

mod attention;
mod caches;
mod feed_forward;
mod forward;
mod pass;
mod recurrent;
mod scratch;
mod weights;

use plateau_models::{Blueprint, Config, Rotation};

use crate::batch::Batch;
use crate::capacity::Capacity;
use crate::error::Result;
use crate::kernels::{Kernels, Rows};
use crate::memory::Memory;
use crate::options::Options;
use crate::running::profile::{Profiler, Span};
use crate::running::runner::{HostCaches, Loading, Runner, Stage, TakeStates};
use caches::Caches;
use pass::Pass;
use scratch::Scratch;
use weights::Weights;

pub(crate) struct CpuRunner {
    config: Config,
    ropes: Vec<Rotation>,
    weights: Weights,
    caches: Caches,
    scratch: Scratch,
    profiler: Profiler,
}

impl CpuRunner {
    pub fn new(
        memory: &mut Memory,
        blueprint: &Blueprint,
        options: &Options,
        capacity: &Capacity,
        mut loading: Option<Loading>,
        mut reached: impl FnMut(Stage),
    ) -> Result<Self> {
        let (config, mut weights) = (blueprint.config.clone(), Weights::new(memory, blueprint, options.isa)?);
        loading.iter_mut().try_for_each(|(model, kernels)| weights.load(model, kernels))?;
        reached(Stage::Weights);
        let mut caches = Caches::new(memory, &config, capacity, options.kv_type)?;
        loading.iter_mut().for_each(|(_, kernels)| caches.make_resident(kernels));
        reached(Stage::KvCache);
        Ok(Self {
            ropes: loading.map_or(Vec::new(), |(model, _)| model.rotations(capacity.longest)),
            scratch: Scratch::new(memory, &config, &weights, capacity)?,
            profiler: Profiler::new(options.profile, config.layers.len()),
            config,
            weights,
            caches,
        })
    }
}

impl Runner for CpuRunner {
    fn run(&mut self, batch: &mut Batch, kernels: &mut Kernels, take_states: TakeStates) {
        let Self { config, ropes, weights, caches, scratch, profiler } = self;
        Pass { config, ropes, weights, caches, scratch, profiler, kernels, batch }.run(take_states);
    }

    fn update_states(&mut self, batch: &mut Batch, kernels: &mut Kernels) {
        let Self { config, ropes, weights, caches, scratch, profiler } = self;
        Pass { config, ropes, weights, caches, scratch, profiler, kernels, batch }.update_states();
    }

    fn caches(&mut self) -> Option<&mut dyn HostCaches> {
        Some(&mut self.caches)
    }

    fn logits(&self) -> &Rows {
        &self.scratch.logits
    }

    fn profiler(&mut self) -> &mut Profiler {
        &mut self.profiler
    }

    fn spans(&self) -> &[Span] {
        &self.profiler.spans
    }
}
