//! The engine's large buffers: allocating them, or adding up what they would take.

use std::sync::Mutex;

use plateau_models::{Blueprint, Bytes};

use crate::blocks::BlockPool;
use crate::draft::DraftModel;
use crate::memory::{Memory, Purpose, Region};
use crate::options::Capacity;
use crate::runner::{self, Loading, Runner};
use crate::sampler::Sampler;
use crate::sequence::Pools;
use crate::window::WindowPool;
use crate::{Available, Device, Error, Options, Result, Stage};

/// The memory that a server's requests share besides, unless it is told otherwise.
pub const REQUEST_MEMORY: Bytes = Bytes::mib(96);

pub(crate) struct Buffers {
    pub runner: Box<dyn Runner>,
    /// One for each thread that can have a sequence to itself.
    pub samplers: Vec<Mutex<Sampler>>,
    pub pools: Pools,
}

impl Buffers {
    pub fn new(
        memory: &mut Memory,
        blueprint: &Blueprint,
        options: &Options,
        loading: Option<Loading>,
        mut reached: impl FnMut(Stage),
    ) -> Result<Self> {
        let capacity = Capacity::new(&blueprint.config, options)?;
        let mut runner = runner::new(memory, blueprint, options, &capacity, loading, &mut reached)?;
        let samplers = (0..capacity.threads.min(capacity.sequences))
            .map(|_| Sampler::new(memory, capacity.vocab).map(Mutex::new));
        let (samplers, main) = (samplers.collect::<Result<_>>()?, BlockPool::new(memory, capacity.blocks)?);
        let windows = capacity
            .window
            .map(|tokens| {
                BlockPool::new(memory, capacity.window_blocks).map(|blocks| WindowPool { blocks, tokens })
            })
            .transpose()?;
        reached(Stage::Scratch);
        runner.prepare(&mut reached)?;
        Ok(Self { runner, samplers, pools: Pools { main, windows } })
    }
}

/// The memory that an engine holds from start to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Footprint {
    /// Where the next three are.
    pub device: Device,
    pub weights: Bytes,
    pub kv_cache: Bytes,
    pub scratch: Bytes,
    /// What an engine on a GPU has in the host's memory besides.
    pub host_scratch: Bytes,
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
        Buffers::new(&mut memory, blueprint, options, None, |_| {})?;
        if let Some(draft) = options.use_of(draft) {
            DraftModel::new(&mut memory, draft, options, Capacity::new(&blueprint.config, options)?, None)?;
        }
        Ok(Self::of(&memory.regions))
    }

    pub fn of(regions: &[Region]) -> Self {
        let device = regions
            .iter()
            .map(|region| region.device)
            .find(|device| *device != Device::Cpu)
            .unwrap_or_default();
        let sum = |wanted: &dyn Fn(&Region) -> bool| {
            Bytes(regions.iter().filter(|region| wanted(region)).map(|region| region.size.0).sum())
        };
        Self {
            device,
            weights: sum(&|region| matches!(region.purpose, Purpose::Weights(_))),
            kv_cache: sum(&|region| region.purpose == Purpose::KvCache),
            scratch: sum(&|region| region.purpose == Purpose::Scratch && region.device == device),
            host_scratch: sum(&|region| region.device != device),
        }
    }

    /// The same, with so much more scratch in the host's memory.
    pub fn with_host_scratch(mut self, more: Bytes) -> Self {
        let scratch = if self.device == Device::Cpu { &mut self.scratch } else { &mut self.host_scratch };
        scratch.0 = scratch.0.saturating_add(more.0);
        self
    }

    /// On its device.
    pub fn total(&self) -> Bytes {
        self.weights + self.kv_cache + self.scratch
    }

    pub fn on_host(&self) -> Bytes {
        if self.device == Device::Cpu { self.total() } else { self.host_scratch }
    }

    /// What its total is made of, for a message about this device's memory.
    pub(crate) fn parts_on(&self, device: Device) -> String {
        let Self { weights, kv_cache, scratch, .. } = self;
        match device == self.device {
            true => format!(" ({weights} of weights, {kv_cache} of KV cache, {scratch} of scratch)"),
            false => String::new(),
        }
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
