//! What the layers keep of earlier tokens, and each layer's place in it.

use plateau_models::{Attention, Config, Mixer};

use crate::batch::KvLayer;
use crate::capacity::{BlockId, CacheKind, Capacity};
use crate::error::Result;
use crate::kernels::Kernels;
use crate::kernels::attention::KvCache;
use crate::kernels::recurrent::States;
use crate::kv_type::{KvGroup, KvType};
use crate::memory::Memory;
use crate::running::runner::HostCaches;

pub(crate) struct Caches {
    full: Option<KvCache>,
    windowed: Option<KvCache>,
    pub states: Option<States>,
    /// For each layer, its number within its cache. One that stores nothing has that of the last of its kind that does.
    places: Vec<usize>,
    pub last_storing_layer: usize,
    is_causal: bool,
    /// The slot of the first checkpoint.
    first_checkpoint: usize,
}

impl Caches {
    pub fn new(memory: &mut Memory, config: &Config, capacity: &Capacity, kv_type: KvType) -> Result<Self> {
        let mut places = Vec::new();
        let (mut full_layers, mut windowed_layers) = (0, 0);
        let mut recurrent_layers = 0;
        for layer in &config.layers {
            let (count, stores) = match layer.mixer {
                Mixer::Attention(attention) if attention.window.is_some() => {
                    (&mut windowed_layers, attention.stores_kv())
                }
                Mixer::Attention(attention) => (&mut full_layers, attention.stores_kv()),
                Mixer::Recurrent(_) => (&mut recurrent_layers, true),
            };
            if stores {
                *count += 1;
            }
            places.push(*count - 1);
        }
        let mut kv = |group: Option<KvGroup>, blocks| {
            group.map(|group| KvCache::new(memory, config, group, blocks, kv_type)).transpose()
        };
        Ok(Self {
            full: kv(KvGroup::full(config), capacity.blocks)?,
            windowed: kv(KvGroup::windowed(config), capacity.window_blocks)?,
            states: (config.recurrent_layers().next())
                .map(|mixer| States::new(memory, mixer, recurrent_layers, capacity.state_slots()))
                .transpose()?,
            places,
            first_checkpoint: capacity.sequences,
            last_storing_layer: config.last_storing_layer(),
            is_causal: !config.family.is_encoder(),
        })
    }

    pub fn make_resident(&mut self, kernels: &mut Kernels) {
        self.full.iter_mut().chain(&mut self.windowed).for_each(|cache| kernels.make_resident(cache));
        self.states.iter_mut().for_each(|states| kernels.make_states_resident(states));
    }

    /// The layers of an encoder all have the first place, since nothing reads one's keys after it has run.
    pub fn place(&self, layer: usize) -> usize {
        if self.is_causal { self.places[layer] } else { 0 }
    }

    pub fn kv_layer(&self, layer: usize, attention: Attention) -> KvLayer {
        KvLayer { window: attention.window, place: self.place(layer), is_causal: self.is_causal }
    }

    pub fn kv(&mut self, attention: Attention) -> &mut KvCache {
        let cache = if attention.window.is_some() { &mut self.windowed } else { &mut self.full };
        cache.as_mut().expect("each kind of layer has a cache")
    }
}

impl HostCaches for Caches {
    fn entry_bytes(&self, kind: CacheKind) -> usize {
        match kind {
            CacheKind::History => self.full.as_ref().map_or(0, KvCache::block_bytes),
            CacheKind::Window => self.windowed.as_ref().map_or(0, KvCache::block_bytes),
            CacheKind::State => self.states.as_ref().map_or(0, States::slot_bytes),
        }
    }

    fn visit(&mut self, kind: CacheKind, entry: BlockId, visit: &mut dyn FnMut(&mut [u8])) {
        match kind {
            CacheKind::History => {
                self.full.iter_mut().flat_map(|cache| cache.pages_of(entry)).for_each(visit)
            }
            CacheKind::Window => {
                self.windowed.iter_mut().flat_map(|cache| cache.pages_of(entry)).for_each(visit)
            }
            CacheKind::State => self
                .states
                .iter_mut()
                .for_each(|states| visit(states.slot(self.first_checkpoint + entry.index()))),
        }
    }
}
