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
use crate::{Available, Error, Options, Result, Stage};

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
        let runner = runner::new(memory, blueprint, options, &capacity, loading, &mut reached)?;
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
        Ok(Self { runner, samplers, pools: Pools { main, windows } })
    }
}

/// The memory that an engine holds from start to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Footprint {
    pub weights: Bytes,
    pub kv_cache: Bytes,
    pub scratch: Bytes,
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
        let sum = |wanted: fn(Purpose) -> bool| {
            Bytes(regions.iter().filter(|region| wanted(region.purpose)).map(|region| region.size.0).sum())
        };
        Self {
            weights: sum(|purpose| matches!(purpose, Purpose::Weights(_))),
            kv_cache: sum(|purpose| purpose == Purpose::KvCache),
            scratch: sum(|purpose| purpose == Purpose::Scratch),
        }
    }

    pub fn total(&self) -> Bytes {
        self.weights + self.kv_cache + self.scratch
    }

    /// Refuses a footprint that the machine or the cgroup has no room for.
    pub fn check_available(self) -> Result<()> {
        match Available::now() {
            Some(available) if self.total().0 > available.bytes => {
                Err(Error::NotEnoughMemory { needed: self, available })
            }
            _ => Ok(()),
        }
    }
}
