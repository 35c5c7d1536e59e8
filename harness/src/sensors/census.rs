//! Follows the blocks of a tracer's table from reading to reading, to see when each comes and goes.

use std::collections::{HashMap, HashSet};

use plateau_tracer::Table;
use plateau_tracer::sys::page_size;
use plateau_tracer::table::{Block, Kind, Origin};

use super::mappings::Mappings;
use crate::evidence::Cohort;
use crate::thresholds::LARGE_BLOCK;

/// What glibc adds to a block, on average.
const BLOCK_OVERHEAD: u64 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub origin: Origin,
    pub is_mapping: bool,
    pub gpu: Option<u8>,
}

/// What was in a slot of the table at the last reading.
#[derive(Clone, Copy)]
struct Seen {
    birth: u64,
    size: usize,
    key: Key,
    /// The reading that first saw it.
    born: u32,
}

impl Seen {
    fn is_region(&self) -> bool {
        self.key.is_mapping || self.size >= LARGE_BLOCK && self.key.gpu.is_none()
    }
}

/// A mapping or a large block, whose pages are counted.
struct Region {
    /// Its resident bytes when it was first seen.
    first_used: u64,
}

#[derive(Default)]
pub(crate) struct Census {
    readings: u32,
    /// The last reading that found the program starting up.
    steady_since: u32,
    slots: Vec<Option<Seen>>,
    regions: HashMap<usize, Region>,
    dead: HashMap<Key, Vec<Cohort>>,
    largest_freed: HashMap<Key, usize>,
    /// The sites that changed outside start-up. No other can be judged, and they are few.
    changed: HashSet<Key>,
}

/// What one reading found.
#[derive(Default)]
pub(crate) struct Count {
    /// The host's memory that the blocks and mappings take, as far as can be told.
    pub used_bytes: u64,
    /// For each site with large blocks: what has been touched of them since they were first seen, and their size.
    pub touched: HashMap<Key, (i64, u64)>,
}

/// A site's cohorts, and the birth and size of each of its live blocks.
pub(crate) type Lives = (Vec<Cohort>, Vec<(u64, u64)>);

impl Census {
    /// A mapping may be mostly address space, so it weighs what was resident of it.
    fn bytes(&self, slot: usize, seen: &Seen) -> u64 {
        let region =
            Some(&self.regions).filter(|_| seen.key.is_mapping).and_then(|regions| regions.get(&slot));
        region.map_or(seen.size as u64, |region| region.first_used.max(page_size() as u64))
    }

    /// `is_steady` says that the program was not starting up since the last reading.
    pub fn take(&mut self, table: &Table, mappings: &Mappings, is_steady: bool) -> Count {
        let (blocks, mut count) = (table.blocks.slots(), Count::default());
        let is_steady = is_steady && self.readings > 0;
        self.steady_since = if is_steady { self.steady_since } else { self.readings };
        self.slots.resize(blocks.len(), None);
        for (slot, block) in blocks.enumerate() {
            if self.slots[slot].map(|seen| (seen.birth, seen.size))
                != block.map(|block| (block.birth, block.size))
            {
                self.replace(slot, block, is_steady);
            }
            match (block, self.slots[slot]) {
                (Some(Block { address, size, .. }), Some(seen)) if seen.is_region() => {
                    let used = mappings.used_bytes(&(address..address + size));
                    let first_used =
                        self.regions.entry(slot).or_insert(Region { first_used: used }).first_used;
                    let (touched, total) = count.touched.entry(seen.key).or_default();
                    (*touched, *total) = (*touched + used as i64 - first_used as i64, *total + size as u64);
                    count.used_bytes += used;
                }
                (Some(block), _) if block.kind.gpu().is_none() => {
                    count.used_bytes += block.size as u64 + BLOCK_OVERHEAD
                }
                _ => {}
            }
        }
        self.readings += 1;
        count
    }

    fn replace(&mut self, slot: usize, block: Option<Block>, is_steady: bool) {
        let new = block.map(|Block { birth, size, origin, kind, .. }| Seen {
            birth,
            size,
            key: Key { origin, is_mapping: kind == Kind::Mapping, gpu: kind.gpu() },
            born: self.readings,
        });
        let old = std::mem::replace(&mut self.slots[slot], new);
        if let Some(old) = old {
            let cohort = Cohort {
                born: old.born,
                died: Some(self.readings),
                bytes: self.bytes(slot, &old),
                blocks: 1,
            };
            add(self.dead.entry(old.key).or_default(), cohort);
            self.largest_freed
                .entry(old.key)
                .and_modify(|size| *size = old.size.max(*size))
                .or_insert(old.size);
            if old.is_region() {
                self.regions.remove(&slot);
            }
        }
        self.changed.extend([old, new].into_iter().flatten().map(|seen| seen.key).filter(|_| is_steady));
    }

    /// Whether a block was made during the work, and has lasted. A buffer that grows is new each time.
    fn is_kept(&self, seen: &Seen) -> bool {
        seen.born > 0
            && (seen.born + 1 < self.readings || self.has_outgrown(seen))
            && self.changed.contains(&seen.key)
    }

    fn has_outgrown(&self, seen: &Seen) -> bool {
        self.largest_freed.get(&seen.key).is_some_and(|freed| seen.size > *freed)
    }

    fn kept(&self) -> impl Iterator<Item = (Seen, u64)> {
        let kept = |(slot, seen): (usize, &Option<Seen>)| {
            seen.filter(|seen| self.is_kept(seen)).map(|seen| (seen, self.bytes(slot, &seen)))
        };
        self.slots.iter().enumerate().filter_map(kept)
    }

    pub fn kept_bytes(&self) -> HashMap<Key, u64> {
        let mut sites = HashMap::new();
        self.kept().for_each(|(seen, bytes)| *sites.entry(seen.key).or_default() += bytes);
        sites
    }

    /// The same since start-up, of the sites that seem to grow: by blocks of many ages, or by a larger one than ever.
    pub fn rising_bytes(&self) -> HashMap<Key, u64> {
        let mut sites: HashMap<Key, (u64, u32, u32)> = HashMap::new();
        for (seen, bytes) in self.kept().filter(|(seen, _)| seen.born > self.steady_since) {
            let since = if self.has_outgrown(&seen) { self.steady_since } else { seen.born };
            let (total, first, last) = sites.entry(seen.key).or_insert((0, since, seen.born));
            (*total, *first, *last) = (*total + bytes, since.min(*first), seen.born.max(*last));
        }
        sites.retain(|_, (_, first, last)| 3 * (*last - *first) >= self.readings - self.steady_since);
        sites.into_iter().map(|(key, (bytes, ..))| (key, bytes)).collect()
    }

    /// The site of a block that is now in `slot`, if it is among [`Self::kept_bytes`].
    pub fn site_that_kept(&self, slot: usize, block: &Block) -> Option<Key> {
        let seen = self.slots.get(slot)?.filter(|seen| seen.birth == block.birth && self.is_kept(seen))?;
        Some(seen.key)
    }

    pub fn sites(&self) -> HashMap<Key, Lives> {
        let dead = |key: &Key| (*key, (self.dead.get(key).cloned().unwrap_or_default(), Vec::new()));
        let mut sites: HashMap<Key, Lives> = self.changed.iter().map(dead).collect();
        for (slot, seen) in
            self.slots.iter().enumerate().filter_map(|(slot, seen)| Some((slot, seen.as_ref()?)))
        {
            if let Some((cohorts, births)) = sites.get_mut(&seen.key) {
                add(
                    cohorts,
                    Cohort { born: seen.born, died: None, bytes: self.bytes(slot, seen), blocks: 1 },
                );
                births.push((seen.birth, self.bytes(slot, seen)));
            }
        }
        sites
    }
}

/// Cohorts are added in the order of their deaths, so a like one can only be among the last.
fn add(cohorts: &mut Vec<Cohort>, new: Cohort) {
    match cohorts.iter_mut().rev().take_while(|old| old.died == new.died).find(|old| old.born == new.born) {
        Some(old) => (old.bytes, old.blocks) = (old.bytes + new.bytes, old.blocks + new.blocks),
        None => cohorts.push(new),
    }
}
