//! How much memory an engine holds, and for what.

use plateau_models::{Bytes, Role};

use crate::device::Device;

/// The memory that a server's requests share besides, unless it is told otherwise.
pub const REQUEST_MEMORY: Bytes = Bytes::mib(96);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Weights(Role),
    KvCache,
    Scratch,
}

/// A named piece of the engine's memory.
#[derive(Debug, Clone)]
pub struct Region {
    pub name: String,
    pub purpose: Purpose,
    /// Whose memory the address is in.
    pub device: Device,
    pub address: usize,
    pub size: Bytes,
}

impl Region {
    /// In the host's memory.
    pub(crate) fn new(name: &str, purpose: Purpose, address: usize, size: usize) -> Self {
        Self { name: name.into(), purpose, device: Device::Cpu, address, size: Bytes(size as u64) }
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
}
