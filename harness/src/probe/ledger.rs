//! Attributes this process's resident memory by counting the pages of each owner.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use super::process::Mapping;
use super::{Probe, hooks};
use crate::report::{Buffer, Ledger, LedgerEntry, MappingKind};
use crate::subject::{Holding, Owner};
use crate::trace::sys::page_size;

const LARGEST_BUFFERS: usize = 8;
/// A thread's stack follows an inaccessible guard of no more than this.
const LARGEST_GUARD: usize = 1 << 20;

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

/// What a mapping is for, judged by its name and its neighbour below.
pub(crate) fn kinds(mappings: &[Mapping]) -> Vec<MappingKind> {
    let code: BTreeSet<&str> =
        mappings.iter().filter(|m| m.permissions.contains('x')).map(|m| m.name.as_str()).collect();
    let is_library = |mapping: &Mapping| mapping.is_file() && code.contains(mapping.name.as_str());
    let kind = |(index, mapping): (usize, &Mapping)| {
        let below = mappings[..index].last().filter(|below| below.addresses.end == mapping.addresses.start);
        match (mapping.name.as_str(), below) {
            _ if is_library(mapping) => MappingKind::Library,
            _ if mapping.is_file() => MappingKind::File,
            ("[stack]", _) => MappingKind::Stack,
            (name, _) if name.starts_with("[v") => MappingKind::Library,
            ("", Some(below))
                if below.permissions == "---p"
                    && below.name.is_empty()
                    && below.addresses.len() <= LARGEST_GUARD =>
            {
                MappingKind::Stack
            }
            // Zero-initialised statics.
            ("", Some(below)) if is_library(below) => MappingKind::Library,
            _ => MappingKind::Anonymous,
        }
    };
    mappings.iter().enumerate().map(kind).collect()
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
pub(crate) fn take(probe: &Probe, holdings: &[Holding], harness_bytes: u64) -> io::Result<Ledger> {
    let [allocator, direct] = hooks::mappings();
    let (heap, mappings) = (probe.heap(), probe.process.mappings(true)?);
    let (mut ledger, kinds) = (Ledger::default(), kinds(&mappings));
    ledger.add_mappings(&mappings, &kinds);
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
    for (mapping, kind) in mappings.iter().zip(kinds).filter(|(mapping, _)| mapping.rss_bytes > 0) {
        let gaps = uncovered(mapping.addresses.clone(), &owned);
        let rest = match gaps == [mapping.addresses.clone()] {
            true => mapping.rss_bytes,
            false => gaps.iter().cloned().map(resident_bytes).sum::<u64>().min(mapping.rss_bytes),
        };
        let inferred =
            || gaps.iter().flat_map(|gap| uncovered(gap.clone(), &direct)).map(resident_bytes).sum::<u64>();
        let named = match kind {
            MappingKind::Anonymous => 0,
            _ if mapping.name.is_empty() => inferred().min(rest),
            _ => rest,
        };
        if named > 0 {
            ledger.add(kind.owner(), None, named);
        }
        ledger.unattributed_bytes += rest - named;
    }
    Ok(ledger)
}
