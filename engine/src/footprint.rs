//! The engine's large buffers: allocating them, or adding up what they would take.

use plateau_models::{Blueprint, Bytes};

use crate::blocks::BlockPool;
use crate::kernels::attention::KvCache;
use crate::memory::{Memory, Purpose, Region};
use crate::options::Capacity;
use crate::sampler::Sampler;
use crate::scratch::Scratch;
use crate::sequence::Pools;
use crate::weights::Weights;
use crate::window::WindowPool;
use crate::{Available, Error, Options, Result};

/// The memory that a server's requests share besides, unless it is told otherwise.
pub const REQUEST_MEMORY: Bytes = Bytes::mib(96);

/// The parts of start-up, each reported when it is complete.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Weights,
    KvCache,
    Scratch,
}

pub(crate) struct Buffers {
    pub weights: Weights,
    /// For the layers without a window, and for those with one.
    pub caches: [KvCache; 2],
    pub scratch: Scratch,
    pub sampler: Sampler,
    pub pools: Pools,
}

impl Buffers {
    pub fn new(
        memory: &mut Memory,
        blueprint: &Blueprint,
        options: &Options,
        load: impl FnOnce(&mut Weights) -> Result<()>,
        mut reached: impl FnMut(Stage),
    ) -> Result<Self> {
        let config = &blueprint.config;
        let capacity = Capacity::new(config, options)?;
        let mut weights = Weights::new(memory, blueprint, options.isa)?;
        load(&mut weights)?;
        reached(Stage::Weights);
        let mut cache =
            |is_windowed, blocks| KvCache::new(memory, config, is_windowed, blocks, options.kv_type);
        let caches = [cache(false, capacity.blocks)?, cache(true, capacity.window_blocks)?];
        reached(Stage::KvCache);
        let scratch = Scratch::new(memory, config, &weights, &capacity)?;
        let (sampler, main) = (Sampler::new(memory, config.vocab)?, BlockPool::new(memory, capacity.blocks)?);
        let windows = capacity
            .window
            .map(|tokens| {
                BlockPool::new(memory, capacity.window_blocks).map(|blocks| WindowPool { blocks, tokens })
            })
            .transpose()?;
        reached(Stage::Scratch);
        Ok(Self { weights, caches, scratch, sampler, pools: Pools { main, windows } })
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
        let mut memory = Memory::new(true);
        Buffers::new(&mut memory, blueprint, options, |_| Ok(()), |_| {})?;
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
