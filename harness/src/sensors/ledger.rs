//! Attributes resident memory to its owners, in this process by counting the pages of each.

use std::ops::Range;

use plateau_tracer::sys::page_size;

use super::gpu::Use;
use super::install;
use super::mappings::Mappings;
use super::probe::Probe;
use crate::evidence::{Buffer, Ledger, LedgerEntry, MappingKind};
use crate::subject::{Holding, Owner};

const LARGEST_BUFFERS: usize = 8;

/// The resident bytes of `range`, by `mincore`. Part of a page counts in part.
pub(crate) fn resident_bytes(range: Range<usize>) -> u64 {
    let (page, mut flags, mut total) = (page_size(), [0u8; 4096], 0);
    for start in (range.start / page * page..range.end).step_by(flags.len() * page) {
        let length = (range.end - start).min(flags.len() * page);
        // SAFETY: `flags` has a byte for each page asked about. Pages that are not mapped give an error.
        if unsafe { libc::mincore(start as *mut _, length, flags.as_mut_ptr()) } == 0 {
            let pages = (start..start + length).step_by(page).zip(flags).filter(|(_, flag)| flag & 1 == 1);
            total += pages.map(|(at, _)| (at + page).min(range.end) - at.max(range.start)).sum::<usize>();
        }
    }
    total as u64
}

/// The parts of `whole` that none of `taken`, sorted by start, covers.
fn uncovered(whole: Range<usize>, taken: &[Range<usize>]) -> Vec<Range<usize>> {
    let (mut gaps, mut at) = (Vec::new(), whole.start);
    for range in taken.iter().filter(|range| range.start < whole.end && whole.start < range.end) {
        gaps.extend((at < range.start).then_some(at..range.start));
        at = at.max(range.end);
    }
    gaps.extend((at < whole.end).then_some(at..whole.end));
    gaps
}

fn sorted(ranges: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|range| range.start);
    ranges
}

/// `harness_bytes` is the heap that was live before the subject was loaded.
pub(crate) fn take(probe: &Probe, holdings: &[Holding], on_gpu: &[Holding], harness_bytes: u64) -> Ledger {
    let [allocator, direct] = install::mappings();
    let (heap, mappings, mut ledger) = (probe.heap(), Mappings::read(&probe.process).all, Ledger::default());
    mappings.iter().for_each(|mapping| ledger.add_mapping(mapping.kind, mapping.rss_bytes));
    let claimed = sorted(holdings.iter().filter_map(Holding::addresses));
    let unclaimed = |range: &Range<usize>| {
        uncovered(range.clone(), &claimed).into_iter().map(resident_bytes).sum::<u64>()
    };

    // The allocator's resident pages are shared out in this order, since its totals include untouched ones.
    let mut heap_resident: u64 = allocator.iter().map(unclaimed).sum();
    let mut from_heap = |bytes: u64| {
        let share = bytes.min(heap_resident);
        heap_resident -= share;
        share
    };
    let (mut counted, mut named_heap) = (Vec::new(), harness_bytes);
    for holding in holdings {
        let addresses = holding.addresses();
        let shared = addresses.as_ref().is_some_and(|range| counted.contains(range));
        let resident = match addresses.clone() {
            _ if shared => 0,
            Some(range) => resident_bytes(range),
            None => from_heap(holding.bytes),
        };
        let on_heap =
            addresses.as_ref().is_none_or(|range| allocator.iter().any(|own| own.contains(&range.start)));
        named_heap += if on_heap && !shared { holding.bytes } else { 0 };
        counted.extend(addresses);
        if shared {
            ledger.shared.push(holding.name.clone());
            continue;
        }
        ledger.add(&holding.owner.to_string(), Some(holding.bytes), resident);
        ledger.largest_buffers.push(Buffer {
            name: holding.name.clone(),
            bytes: holding.bytes,
            resident_bytes: resident,
        });
    }
    ledger.largest_buffers.sort_by_key(|buffer| std::cmp::Reverse(buffer.bytes));
    ledger.largest_buffers.truncate(LARGEST_BUFFERS);
    for owner in [Owner::Weights(""), Owner::KvCache, Owner::Scratch, Owner::Tokenizer] {
        if !holdings
            .iter()
            .chain(on_gpu)
            .any(|holding| std::mem::discriminant(&holding.owner) == std::mem::discriminant(&owner))
        {
            ledger.entries.push(LedgerEntry {
                owner: owner.to_string(),
                allocated_bytes: None,
                resident_bytes: None,
            });
        }
    }
    let other = heap.allocated_bytes.saturating_sub(named_heap);
    for (owner, bytes) in
        [("harness", harness_bytes), ("other live heap", other), ("allocator metadata", heap.metadata_bytes)]
    {
        ledger.add(owner, Some(bytes), from_heap(bytes));
    }
    ledger.add("allocator freed pages", None, from_heap(u64::MAX));

    // The kernel merges adjacent anonymous mappings, so one entry of smaps can have several owners.
    let owned = sorted(claimed.iter().chain(&allocator).cloned());
    let direct = sorted(direct.into_iter());
    for mapping in mappings.iter().filter(|mapping| mapping.rss_bytes > 0) {
        let gaps = uncovered(mapping.addresses.clone(), &owned);
        let rest = match gaps == [mapping.addresses.clone()] {
            true => mapping.rss_bytes,
            false => gaps.iter().cloned().map(resident_bytes).sum::<u64>().min(mapping.rss_bytes),
        };
        let inferred =
            || gaps.iter().flat_map(|gap| uncovered(gap.clone(), &direct)).map(resident_bytes).sum::<u64>();
        let named = match mapping.kind {
            MappingKind::Anonymous => 0,
            _ if mapping.path.is_none() => inferred().min(rest),
            _ => rest,
        };
        if named > 0 {
            ledger.add(mapping.kind.owner(), None, named);
        }
        ledger.unattributed_bytes += rest - named;
    }

    on_gpu.iter().for_each(|holding| ledger.add_on_gpu(&holding.owner.to_string(), holding.bytes));
    if let Use::Own(all) = probe.gpu() {
        let named: u64 = on_gpu.iter().map(|holding| holding.bytes).sum();
        ledger.add_on_gpu(
            if named > 0 { "driver, kernels and graphs" } else { "unattributed" },
            all.saturating_sub(named),
        );
    }
    ledger
}

/// Adds another process, of which only the kernel's view and the allocator's totals are known.
#[cfg(feature = "cli")]
pub(crate) fn add_process(ledger: &mut Ledger, totals: &[(MappingKind, u64)], heap: Option<[u64; 2]>) {
    let mut anonymous = 0;
    for &(kind, bytes) in totals {
        ledger.add_mapping(kind, bytes);
        match kind {
            MappingKind::Anonymous => anonymous += bytes,
            _ => ledger.add(kind.owner(), None, bytes),
        }
    }
    for (owner, bytes) in ["live heap", "allocator freed pages"].into_iter().zip(heap.into_iter().flatten()) {
        ledger.add(owner, Some(bytes), bytes.min(anonymous));
        anonymous -= bytes.min(anonymous);
    }
    ledger.unattributed_bytes += anonymous;
}
