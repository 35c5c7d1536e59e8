//! The engine's large buffers: allocating them, or adding up what they would take.

use std::sync::Mutex;

use plateau_models::Blueprint;

use crate::entries::{Entries, disk_cache};
use crate::error::{Error, Result};
use crate::footprint::Footprint;
use crate::memory::Memory;
use crate::options::Options;
use crate::running::new_runner;
use crate::running::runner::{Loading, Runner, Stage};
use crate::sampler::Sampler;
use crate::scheduling::cache::Cache;
use crate::scheduling::draft::DraftModel;
use plateau_limits::Available;

pub(crate) struct Buffers {
    pub runner: Box<dyn Runner>,
    /// One for each thread that can have a sequence to itself.
    pub samplers: Vec<Mutex<Sampler>>,
    pub cache: Cache,
}

impl Buffers {
    pub fn new(
        memory: &mut Memory,
        blueprint: &Blueprint,
        options: &Options,
        loading: Option<Loading>,
        mut reached: impl FnMut(Stage),
    ) -> Result<Self> {
        let capacity = options.capacity(&blueprint.config)?;
        let mut runner = new_runner(memory, blueprint, options, &capacity, loading, &mut reached)?;
        let samplers = (0..capacity.threads.min(capacity.sequences))
            .map(|_| Sampler::new(memory, capacity.vocab).map(Mutex::new));
        let (samplers, cache) = (samplers.collect::<Result<_>>()?, Cache::new(memory, &capacity)?);
        reached(Stage::Scratch);
        runner.prepare(&mut reached)?;
        Ok(Self { runner, samplers, cache })
    }
}

impl Footprint {
    /// What an engine would take, from a dry run of the code that builds one.
    pub fn predict(blueprint: &Blueprint, options: &Options) -> Result<Self> {
        Self::predict_with_draft(blueprint, None, options)
    }

    pub fn predict_with_draft(
        blueprint: &Blueprint,
        draft: Option<&Blueprint>,
        options: &Options,
    ) -> Result<Self> {
        let mut memory = Memory::new(true);
        let (capacity, Buffers { mut runner, .. }) = (
            options.capacity(&blueprint.config)?,
            Buffers::new(&mut memory, blueprint, options, None, |_| {})?,
        );
        let draft =
            options.use_of(draft).map(|draft| DraftModel::new(&mut memory, draft, options, capacity, None));
        disk_cache(&mut memory, options, &capacity, Entries::of(&mut *runner, draft.transpose()?.as_mut()))?;
        Ok(Self::of(&memory.regions))
    }

    /// Refuses a footprint that the machine, the cgroup or the GPU has no room for.
    pub fn check_available(self) -> Result<()> {
        if let Some(gpu) = self.device.gpu()?.filter(|gpu| self.total().0 > gpu.free_bytes) {
            return Err(Error::NotEnoughGpuMemory { needed: self, gpu });
        }
        match Available::now() {
            Some(available) if self.on_host().0 > available.bytes => {
                Err(Error::NotEnoughMemory { needed: self, available })
            }
            _ => Ok(()),
        }
    }
}
