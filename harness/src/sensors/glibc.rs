//! What glibc's allocator writes around its blocks, read from outside.

use std::ops::Range;

use plateau_tracer::sys::page_size;

use super::mappings::HEAP_ALIGNMENT;
use super::memory::{Memory, WORD};
use crate::evidence::MappingKind;

/// A chunk starts two words before its block, and the second is its size, with these flags.
const HEADER: usize = 2 * WORD;
const PREVIOUS_IN_USE: usize = 1;
const MAPPED: usize = 2;
const FLAGS: usize = 7;
/// A thread's heap starts with its arena's address. Its first chunk follows that header, and in an arena's first heap the arena itself, whose sizes vary by version.
const LONGEST_HEAP_HEADER: usize = 2400;

/// The block in use that starts at `address`, if the words around it say that there is one before `limit`.
pub(crate) fn block_at(memory: &Memory, address: usize, limit: usize) -> Option<Range<usize>> {
    let head = memory.word(address - WORD);
    let (size, room) = (head & !FLAGS, limit - address);
    if !address.is_multiple_of(HEADER)
        || !size.is_multiple_of(HEADER)
        || !(2 * HEADER..=room + HEADER).contains(&size)
    {
        return None;
    }
    if head & MAPPED != 0 {
        // An aligned block starts some way into its mapping, and its first word says how far.
        let offset = memory.word(address - HEADER);
        let are_whole_pages = [(address - HEADER).wrapping_sub(offset), size.wrapping_add(offset)]
            .iter()
            .all(|bytes| bytes.is_multiple_of(page_size()));
        return (are_whole_pages && offset < HEAP_ALIGNMENT).then(|| address..address + size - HEADER);
    }
    let next = memory.word(address + size - WORD);
    (next & PREVIOUS_IN_USE != 0 && (HEADER..1 << 40).contains(&next)).then(|| address..address + size - WORD)
}

/// The resident memory in free chunks. `None` if a heap changed under the walk, or there is none of glibc's.
pub(crate) fn free_bytes(memory: &Memory) -> Option<u64> {
    let (all, mut walked) = (&memory.mappings.all, Vec::new());
    // What a forked process adds to its main heap is a second mapping.
    let main_heap = || all.iter().filter(|mapping| mapping.is_break).map(|mapping| &mapping.addresses);
    if let Some((first, last)) = main_heap().next().zip(main_heap().next_back()) {
        let mut starts = (first.start..first.start + page_size()).step_by(HEADER);
        walked.push(starts.find_map(|start| walk(memory, start..last.end))?);
    }
    // A thread's heap that is full merges with its neighbour, and one that a fork has added to is split.
    let others = all.iter().filter(|mapping| mapping.kind == MappingKind::Anonymous && mapping.is_writable);
    for Range { start, end } in others.map(|mapping| mapping.addresses.clone()) {
        for heap in (start.next_multiple_of(HEAP_ALIGNMENT)..end).step_by(HEAP_ALIGNMENT) {
            let (arena, size) = (memory.word(heap), memory.word(heap + 2 * WORD));
            if (32..64).contains(&(arena % HEAP_ALIGNMENT)) && (1..=HEAP_ALIGNMENT).contains(&size) {
                let mut starts = (heap..heap + LONGEST_HEAP_HEADER).step_by(HEADER);
                walked.push(starts.find_map(|start| walk(memory, start..heap + size))?);
            }
        }
    }
    walked.into_iter().reduce(|all, bytes| all + bytes)
}

/// The chunks must tile the heap. The last is free, and for any other the next one tells.
fn walk(memory: &Memory, heap: Range<usize>) -> Option<u64> {
    let (mut at, mut free) = (heap.start, 0);
    while at + 2 * HEADER < heap.end {
        let size = memory.word(at + WORD) & !FLAGS;
        let next = at
            .checked_add(size)
            .filter(|next| size >= HEADER && size.is_multiple_of(HEADER) && *next <= heap.end)?;
        if next == heap.end || memory.word(next + WORD) & PREVIOUS_IN_USE == 0 {
            free +=
                if size > 16 * page_size() { memory.mappings.used_bytes(&(at..next)) } else { size as u64 };
        }
        at = next;
    }
    Some(free)
}
