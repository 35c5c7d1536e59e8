//! Which of a parent's blocks a forked child has its own copy of. Even reading a Python object writes to its page.

use foldhash::HashMap;
use plateau_tracer::Table;
use plateau_tracer::sys::page_size;
use plateau_tracer::table::Origin;
use procfs::process::{MemoryPageFlags, PageInfo};

use super::census::{Census, Key};
use super::mappings::Pagemap;
use super::process::Process;
use crate::evidence::Domain;
use crate::thresholds::PAGE_TOLERANCE;

/// So many of the parent's small blocks are looked up, and so many pages of each large one.
const SAMPLED_BLOCKS: usize = 2000;
const SAMPLED_PAGES: usize = 32;
/// A site with fewer samples than this is not estimated.
const LEAST_SAMPLES: usize = 16;

/// The bytes that have been copied of each of the parent's sites, where that is more than a few pages.
pub(crate) fn of(child: &Process, parent: &Census, table: &Table) -> Vec<(Origin, u64)> {
    let pagemap = Pagemap::open(child);
    let is_copied = |address: usize| {
        let mut is_private = false;
        pagemap.visit(address..address + 1, |page| {
            is_private = matches!(page, PageInfo::MemoryPage(flags) if flags.contains(MemoryPageFlags::MMAP_EXCLUSIVE));
        });
        is_private
    };
    let slots =
        (0..table.blocks.slot_count()).step_by(table.blocks.slot_count().div_ceil(SAMPLED_BLOCKS).max(1));
    let small =
        slots.filter_map(|slot| table.blocks.in_slot(slot)).map(|block| (Key::of(&block), block.address));
    let large = parent.large_blocks().flat_map(|block| {
        let step = (block.size / SAMPLED_PAGES).max(page_size());
        (block.address..block.address + block.size).step_by(step).map(|address| (Key::of(block), address))
    });
    let mut samples: HashMap<Key, Vec<usize>> = HashMap::default();
    small.chain(large).for_each(|(key, address)| samples.entry(key).or_default().push(address));

    let estimate = |(key, bytes): (Key, u64)| {
        let samples =
            samples.get(&key).filter(|samples| samples.len() >= LEAST_SAMPLES && bytes > PAGE_TOLERANCE)?;
        let copied = samples.iter().filter(|address| is_copied(**address)).count();
        Some((key.origin, bytes * copied as u64 / samples.len() as u64))
            .filter(|(_, bytes)| *bytes > PAGE_TOLERANCE)
    };
    // A mapping may be an allocator's arena, whose free pages a child uses for blocks of its own.
    let on_heap = parent.live_bytes().into_iter().filter(|(key, _)| key.domain == Domain::Heap);
    on_heap.filter_map(estimate).collect()
}
