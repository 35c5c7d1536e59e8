//! Follows the blocks of a tracer's table from reading to reading, to see when each comes and goes.
//!
//! It reads only the slots that have changed, and keeps 12 bytes for each. All else is kept by group: the blocks of one
//! site that the same reading first saw.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashMapExt, HashSet};
use plateau_tracer::Table;
use plateau_tracer::sys::page_size;
use plateau_tracer::table::{Block, Kind, Origin};

use super::garbage::Garbage;
use super::mappings::Mappings;
use crate::evidence::{Cohort, Domain};
use crate::thresholds::LARGE_BLOCK;

/// What glibc adds to a block, on average.
const BLOCK_OVERHEAD: u64 = 16;
/// In place of a group: the slot is free.
const FREE: u32 = 0;
/// A site that gains this much between two readings is followed even during start-up, so that it can be shown.
const FOLLOWED_BYTES: u64 = 64 << 10;
/// Work in flight may happen to be larger at a second reading than at the first.
const RISES_OF_GROWTH: usize = 3;
/// In place of the kind of a small block, which is otherwise on the heap.
const POOLED: u32 = 1 << 30;
const ON_GPU: u32 = 1 << 31;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub origin: Origin,
    pub domain: Domain,
}

impl Key {
    pub fn of(block: &Block) -> Self {
        let domain = match block.kind {
            Kind::Heap | Kind::Pooled => Domain::Heap,
            Kind::Mapping => Domain::Mapping,
            Kind::Gpu(number) => Domain::Gpu(number),
        };
        Self { origin: block.origin, domain }
    }
}

/// What was in a slot of the table at the last reading.
#[derive(Clone, Copy, Default)]
struct Seen {
    /// The low bits.
    birth: u32,
    /// Its size and kind, or only [`LARGE_BLOCK`] if it is among the large ones.
    shape: u32,
    group: u32,
}

fn shape(block: &Block) -> u32 {
    match block.kind {
        _ if block.kind == Kind::Mapping || block.size >= LARGE_BLOCK => LARGE_BLOCK as u32,
        Kind::Pooled => block.size as u32 | POOLED,
        Kind::Gpu(_) => block.size as u32 | ON_GPU,
        _ => block.size as u32,
    }
}

/// A mapping or a large block. On the host its pages are counted.
struct Large {
    block: Block,
    /// Its resident bytes when it was first seen.
    first_used: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Group {
    pub key: Key,
    /// The reading that first saw them.
    pub born: u32,
    pub bytes: u64,
    pub blocks: u64,
    untouched_bytes: u64,
    largest: u64,
    is_garbage: bool,
}

impl Group {
    fn emptied(self) -> Self {
        Self { bytes: 0, blocks: 0, untouched_bytes: 0, largest: 0, ..self }
    }

    fn add(&mut self, weight: Weight) {
        self.bytes += weight.bytes;
        self.blocks += 1;
        self.untouched_bytes += weight.untouched_bytes;
        self.largest = self.largest.max(weight.size);
    }

    fn cohort(&self, died: Option<u32>) -> Cohort {
        let Self { born, bytes, blocks, untouched_bytes, .. } = *self;
        Cohort { born, died, bytes, blocks, untouched_bytes }
    }
}

/// What one block counts for. A mapping may be mostly address space, so its `bytes` are what was resident of its `size`.
#[derive(Clone, Copy)]
struct Weight {
    bytes: u64,
    untouched_bytes: u64,
    size: u64,
}

/// The blocks of a site at all readings.
#[derive(Clone, Default)]
pub(crate) struct Cohorts {
    pub in_use: Vec<Cohort>,
    pub garbage: Vec<Cohort>,
}

impl Cohorts {
    fn push(&mut self, group: &Group, died: Option<u32>) {
        if group.is_garbage { &mut self.garbage } else { &mut self.in_use }.push(group.cohort(died));
    }
}

/// Cohorts of any site, added up by the readings of their birth and death.
#[derive(Clone, Default)]
struct CohortSums(HashMap<(u32, Option<u32>), Cohort>);

impl CohortSums {
    fn add(&mut self, group: &Group, died: Option<u32>) {
        if group.key.domain.gpu().is_none() {
            let sum = self.0.entry((group.born, died)).or_insert(group.emptied().cohort(died));
            sum.bytes += group.bytes;
            sum.blocks += group.blocks;
            sum.untouched_bytes += group.untouched_bytes;
        }
    }
}

#[derive(Default)]
struct Site {
    dead: Cohorts,
    largest_freed: Option<u64>,
    last_born: u32,
    garbage: Garbage,
}

#[derive(Default)]
pub(crate) struct Census {
    /// The count of allocations at each reading.
    clock: Vec<u64>,
    /// The last reading that found the program starting up.
    steady_since: u32,
    slots: Vec<Seen>,
    large: HashMap<usize, Large>,
    /// Number 0 is never used.
    groups: Vec<Group>,
    unused_groups: Vec<u32>,
    /// The sites that changed outside start-up, or by much. They are few.
    sites: HashMap<Key, Site>,
    dead_of_other_sites: CohortSums,
    /// What the small blocks take of `malloc`'s memory, and of an interpreter's pools.
    heap_bytes: u64,
    pooled_bytes: u64,
    /// What they asked for of both.
    asked_bytes: u64,
}

/// What one reading found.
#[derive(Default)]
pub(crate) struct Count {
    /// The host's memory that the blocks and mappings take outside an interpreter's pools, as far as can be told.
    pub used_bytes: u64,
    pub pooled_bytes: u64,
    /// The part of those two that is headers and rounding.
    pub overhead_bytes: u64,
    /// For each site with large blocks: what has been touched of them since they were first seen, and their size.
    pub touched: HashMap<Key, (i64, u64)>,
}

/// What a site has kept.
#[derive(Clone, Copy, Default)]
pub(super) struct Kept {
    /// With all that has been found to be garbage.
    pub bytes: u64,
    /// The part that it has had since start-up or since an earlier phase.
    pub early_bytes: u64,
    /// What it has kept since start-up, if it seems to grow: by blocks of many ages, or by a larger one than ever.
    pub rising_bytes: u64,
    /// What it has kept since the last search.
    pub new_bytes: u64,
}

impl Census {
    pub fn readings(&self) -> u32 {
        self.clock.len() as u32
    }

    /// `is_steady` says that the program was not starting up since the last reading.
    pub fn take(&mut self, table: &Table, mappings: &Mappings, is_steady: bool) -> Count {
        let (reading, is_steady) = (self.readings(), is_steady && !self.clock.is_empty());
        self.steady_since = if is_steady { self.steady_since } else { reading };
        self.groups.resize(self.groups.len().max(1), Group::default());
        let (mut born, mut died) = (HashMap::new(), HashMap::<u32, Group>::new());
        // An earlier census may have taken the changes so far.
        let all = self.clock.is_empty().then(|| 0..table.blocks.slot_count());
        for slot in table.blocks.take_changes().chain(all).flatten() {
            self.slots.resize(self.slots.len().max(slot + 1), Seen::default());
            let (block, seen) = (table.blocks.in_slot(slot), self.slots[slot]);
            let is_same = |block: &Block| {
                (block.birth as u32, shape(block)) == (seen.birth, seen.shape)
                    && (seen.shape != LARGE_BLOCK as u32 || self.large[&slot].block == *block)
            };
            if seen.group != FREE && block.as_ref().is_some_and(is_same) {
                continue;
            }
            if let Some((group, weight)) = self.remove(slot) {
                died.entry(group).or_insert(self.groups[group as usize].emptied()).add(weight);
            }
            if let Some(block) = block {
                let group = *born.entry(Key::of(&block)).or_insert_with_key(|key| self.new_group(*key));
                self.add(slot, block, group, mappings);
            }
        }
        let is_followed = |number: &u32| is_steady || self.groups[*number as usize].bytes >= FOLLOWED_BYTES;
        let gained = born.into_iter().filter(|(_, number)| is_followed(number)).map(|(key, _)| key);
        for key in gained.chain(died.values().map(|dead| dead.key).filter(|_| is_steady)) {
            self.sites.entry(key).or_default();
        }
        for (number, dead) in died {
            match self.sites.get_mut(&dead.key) {
                Some(site) => {
                    site.dead.push(&dead, Some(reading));
                    site.largest_freed =
                        site.largest_freed.max(Some(dead.largest).filter(|_| !dead.is_garbage));
                }
                None => self.dead_of_other_sites.add(&dead, Some(reading)),
            }
            self.unused_groups.extend((self.groups[number as usize].blocks == 0).then_some(number));
        }
        table.blocks.unmap_pages();
        self.clock.push(table.allocations());
        self.count(mappings)
    }

    fn new_group(&mut self, key: Key) -> u32 {
        let group = Group { key, born: self.readings(), ..Group::default() };
        self.sites.entry(key).and_modify(|site| site.last_born = group.born);
        self.insert_group(group)
    }

    fn insert_group(&mut self, group: Group) -> u32 {
        let number = self
            .unused_groups
            .pop()
            .unwrap_or_else(|| (self.groups.push(group), self.groups.len() as u32 - 1).1);
        self.groups[number as usize] = group;
        number
    }

    fn add(&mut self, slot: usize, block: Block, group: u32, mappings: &Mappings) {
        self.slots[slot] = Seen { birth: block.birth as u32, shape: shape(&block), group };
        if shape(&block) == LARGE_BLOCK as u32 {
            self.large.insert(slot, Large { block, first_used: used_bytes(&block, mappings) });
        }
        self.count_small(shape(&block), 1);
        let weight = self.weigh(slot);
        self.groups[group as usize].add(weight);
    }

    /// Frees a slot. Gives the group that its block counted for, with that block's weight.
    fn remove(&mut self, slot: usize) -> Option<(u32, Weight)> {
        let Seen { shape, group, .. } = Some(self.slots[slot]).filter(|seen| seen.group != FREE)?;
        let weight = self.leave_group(slot, FREE);
        self.count_small(shape, -1);
        if shape == LARGE_BLOCK as u32 {
            self.large.remove(&slot);
        }
        Some((group, weight))
    }

    fn leave_group(&mut self, slot: usize, instead: u32) -> Weight {
        let weight = self.weigh(slot);
        let group = &mut self.groups[std::mem::replace(&mut self.slots[slot].group, instead) as usize];
        group.bytes -= weight.bytes;
        group.blocks -= 1;
        group.untouched_bytes -= weight.untouched_bytes;
        weight
    }

    fn weigh(&self, slot: usize) -> Weight {
        let size = u64::from(self.slots[slot].shape % POOLED);
        let Some(Large { block, first_used }) = (size == LARGE_BLOCK as u64).then(|| &self.large[&slot])
        else {
            return Weight { bytes: size, untouched_bytes: 0, size };
        };
        let size = block.size as u64;
        let bytes = if block.kind == Kind::Mapping { *first_used.max(&(page_size() as u64)) } else { size };
        Weight { bytes, untouched_bytes: bytes.saturating_sub(*first_used), size }
    }

    fn count_small(&mut self, shape: u32, change: i64) {
        let size = u64::from(shape % POOLED);
        let (total, bytes) = match shape {
            ON_GPU.. => return,
            POOLED.. => (&mut self.pooled_bytes, size.next_multiple_of(BLOCK_OVERHEAD)),
            _ if size == LARGE_BLOCK as u64 => return,
            _ => (&mut self.heap_bytes, size + BLOCK_OVERHEAD),
        };
        *total = total.wrapping_add_signed(change * bytes as i64);
        self.asked_bytes = self.asked_bytes.wrapping_add_signed(change * size as i64);
    }

    fn count(&self, mappings: &Mappings) -> Count {
        let mut count = Count {
            used_bytes: self.heap_bytes,
            pooled_bytes: self.pooled_bytes,
            overhead_bytes: self.heap_bytes + self.pooled_bytes - self.asked_bytes,
            ..Count::default()
        };
        for Large { block, first_used } in
            self.large.values().filter(|large| large.block.kind.gpu().is_none())
        {
            let (used, (touched, total)) =
                (used_bytes(block, mappings), count.touched.entry(Key::of(block)).or_default());
            (*touched, *total) = (*touched + used as i64 - *first_used as i64, *total + block.size as u64);
            count.used_bytes += used;
        }
        count
    }

    /// The groups of the sites that are followed, by their numbers, without garbage.
    fn live(&self) -> impl Iterator<Item = (u32, &Group, &Site)> {
        let groups = (0..).zip(&self.groups).filter(|(_, group)| group.blocks > 0 && !group.is_garbage);
        groups.filter_map(|(number, group)| Some((number, group, self.sites.get(&group.key)?)))
    }

    /// Those that have lasted. A buffer that grows is new each time. In a program that is
    /// at rest, everything has lasted.
    pub(super) fn kept_groups(&self, is_at_rest: bool) -> impl Iterator<Item = (u32, &Group, bool)> {
        self.live().filter_map(move |(number, group, site)| {
            let has_outgrown = site.largest_freed.is_some_and(|freed| group.largest > freed);
            let has_lasted = is_at_rest || has_outgrown || group.born + 1 < self.readings();
            has_lasted.then_some((number, group, has_outgrown))
        })
    }

    /// `searched` is the last reading before the last search.
    pub(super) fn kept(&self, is_at_rest: bool, searched: u32) -> HashMap<Key, Kept> {
        let mut sites: HashMap<Key, (Kept, u32, u32)> = HashMap::new();
        for (_, group, has_outgrown) in self.kept_groups(is_at_rest) {
            let garbage = || Kept { bytes: self.sites[&group.key].garbage.bytes, ..Kept::default() };
            let (kept, first, last) = sites.entry(group.key).or_insert_with(|| (garbage(), u32::MAX, 0));
            kept.bytes += group.bytes;
            kept.early_bytes += if group.born <= self.steady_since { group.bytes } else { 0 };
            kept.new_bytes += if group.born > searched.max(self.steady_since) { group.bytes } else { 0 };
            if group.born > self.steady_since {
                let since = if has_outgrown { self.steady_since } else { group.born };
                (kept.rising_bytes, *first, *last) =
                    (kept.rising_bytes + group.bytes, since.min(*first), group.born.max(*last));
            }
        }
        let is_spread =
            |first: u32, last: u32| 3 * last.saturating_sub(first) >= self.readings() - self.steady_since;
        let finish = |(key, (kept, first, last)): (Key, (Kept, u32, u32))| {
            (key, Kept { rising_bytes: if is_spread(first, last) { kept.rising_bytes } else { 0 }, ..kept })
        };
        sites.into_iter().map(finish).collect()
    }

    /// The group of the block in a slot, unless that is free or garbage.
    fn group_in(&self, slot: u32) -> Option<&Group> {
        let number = Some(self.slots.get(slot as usize)?.group).filter(|number| *number != FREE)?;
        Some(&self.groups[number as usize]).filter(|group| !group.is_garbage)
    }

    /// Each slot that is in use and is no garbage, with the number of its group.
    pub(super) fn slots(&self) -> impl Iterator<Item = (usize, u32)> {
        self.slots
            .iter()
            .map(|seen| seen.group)
            .enumerate()
            .filter(|(slot, _)| self.group_in(*slot as u32).is_some())
    }

    pub(super) fn is_of_a_site_that_frees(&self, slot: u32) -> bool {
        let site = self.group_in(slot).and_then(|group| self.sites.get(&group.key));
        site.is_some_and(|site| !site.dead.in_use.is_empty())
    }

    /// Whether any of these slots has a block that was made during the work, after this reading.
    pub(super) fn has_any_born_after(&self, slots: &[u32], reading: u32) -> bool {
        let mut groups = slots.iter().filter_map(|slot| self.group_in(*slot));
        groups.any(|group| group.born > reading.max(self.steady_since))
    }

    pub(super) fn site_in(&self, slot: u32) -> Option<Key> {
        self.group_in(slot).map(|group| group.key)
    }

    /// Those whose live blocks are all younger than some that they have freed.
    pub(super) fn renewed_sites(&self) -> HashSet<Key> {
        let mut ages = HashMap::new();
        for (_, group, _) in self.live() {
            let age = ages.entry(group.key).or_insert(0);
            *age = (self.readings() - group.born).max(*age);
        }
        let has_freed_as_old = |(key, age): &(Key, u32)| {
            let mut freed = self.sites[key].dead.in_use.iter();
            freed.any(|cohort| cohort.life(self.clock.len()).len() >= *age as usize)
        };
        ages.into_iter().filter(has_freed_as_old).map(|(key, _)| key).collect()
    }

    /// Whether something that only ever grew, as a list or a chain of objects does, was freed by this reading or a later one.
    pub(super) fn has_freed_growth_at(&self, reading: u32) -> bool {
        self.sites.values().any(|site| {
            let (freed, mut changes) = (&site.dead.in_use, BTreeMap::<u32, i64>::new());
            for cohort in freed {
                *changes.entry(cohort.born).or_default() += cohort.bytes as i64;
                *changes.entry(cohort.died.unwrap_or(reading)).or_default() -= cohort.bytes as i64;
            }
            let before = || changes.range(..reading).map(|(_, change)| *change);
            before().all(|change| change >= 0)
                && before().filter(|change| *change > 0).count() >= RISES_OF_GROWTH
        })
    }

    /// As [`Self::move_to_garbage`], for all the garbage that a search found. What else it saw is in use.
    pub(super) fn discard(&mut self, slots: &mut Vec<u32>, examined: u32, active_since: u32) {
        let waiting = self.move_to_garbage(slots, examined, active_since);
        for (_, site) in
            self.sites.iter_mut().filter(|(key, site)| site.garbage.bytes > 0 && !waiting.contains(*key))
        {
            site.garbage.note_search(examined);
        }
    }

    /// Moves blocks to the garbage of their sites. A search that began after reading `examined` has
    /// found them to be garbage. Only those of sites that have made blocks since reading `active_since` go, and the slots
    /// of the others are left in `slots`. Those others are returned.
    pub(super) fn move_to_garbage(
        &mut self,
        slots: &mut Vec<u32>,
        examined: u32,
        active_since: u32,
    ) -> HashSet<Key> {
        let (mut found, mut waiting) = (HashMap::new(), HashSet::default());
        // For each site and reading of birth, the group of its garbage.
        let mut garbage_groups = HashMap::new();
        slots.retain(|slot| {
            let group = self.group_in(*slot).filter(|group| group.born <= examined).copied();
            let Some((group, site)) = group.and_then(|group| Some((group, self.sites.get(&group.key)?)))
            else {
                return false;
            };
            if site.last_born < active_since {
                waiting.insert(group.key);
                return true;
            }
            let (bytes, youngest) = found.entry(group.key).or_insert((0, 0));
            let number = self.slots[*slot as usize].group;
            let garbage = *garbage_groups
                .entry((group.key, group.born))
                .or_insert_with(|| self.insert_group(Group { is_garbage: true, ..group.emptied() }));
            let weight = self.leave_group(*slot as usize, garbage);
            self.groups[garbage as usize].add(weight);
            *bytes += weight.bytes;
            *youngest = group.born.max(*youngest);
            self.unused_groups.extend((self.groups[number as usize].blocks == 0).then_some(number));
            false
        });
        for (key, (bytes, youngest)) in found {
            self.sites.entry(key).or_default().garbage.add(bytes, youngest, examined);
        }
        waiting
    }

    pub(super) fn large_blocks(&self) -> impl Iterator<Item = &Block> {
        self.large.values().map(|large| &large.block)
    }

    /// What each site that is followed has in use.
    pub(super) fn live_bytes(&self) -> HashMap<Key, u64> {
        let mut sites = HashMap::new();
        self.live().for_each(|(_, group, _)| *sites.entry(group.key).or_default() += group.bytes);
        sites
    }

    /// All that has been found to be garbage.
    pub(super) fn garbage_bytes(&self) -> u64 {
        self.sites.values().map(|site| site.garbage.bytes).sum()
    }

    /// The cohorts of each site that is followed, and those of all other sites on the host together.
    pub fn cohorts(&self) -> (HashMap<Key, Cohorts>, Vec<Cohort>) {
        let mut sites = HashMap::from_iter(self.sites.iter().map(|(key, site)| (*key, site.dead.clone())));
        let mut others = self.dead_of_other_sites.clone();
        for group in self.groups.iter().filter(|group| group.blocks > 0) {
            match sites.get_mut(&group.key) {
                Some(cohorts) => cohorts.push(group, None),
                None => others.add(group, None),
            }
        }
        for (key, Cohorts { in_use, garbage }) in &mut sites {
            garbage.extend(self.sites[key].garbage.split_off(in_use));
        }
        (sites, others.0.into_values().collect())
    }

    /// The site, the birth and the weight of each live block of those sites.
    pub fn births(&self) -> impl Iterator<Item = (Key, u64, u64)> {
        self.slots().filter_map(|(slot, group)| {
            let Group { key, born, .. } = self.groups[group as usize];
            let seen_at = self.clock[born as usize];
            let birth = seen_at.saturating_sub((seen_at as u32).wrapping_sub(self.slots[slot].birth).into());
            self.sites.contains_key(&key).then(|| (key, birth, self.weigh(slot).bytes))
        })
    }
}

fn used_bytes(block: &Block, mappings: &Mappings) -> u64 {
    mappings.used_bytes(&(block.address..block.address + block.size))
}
