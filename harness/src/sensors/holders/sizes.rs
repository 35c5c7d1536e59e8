//! How much memory a block takes that no tracer has seen, going by what its allocator has written around it.

use super::graph::Graph;
use super::nodes::{NodeId, Role};
use crate::sensors::glibc;
use crate::sensors::memory::{Memory, WORD};

/// From this size on, a block may well have pages that were never written.
const LARGE: usize = 64 << 10;
/// In the header of a pool of CPython's, which ends here.
const POOL_SIZE_CLASS: usize = 36;
const POOL_LAST_OFFSET: usize = 44;
const POOL_HEADER: usize = 48;
const POOL_ALIGNMENT: usize = 16;

/// The size of the block of pymalloc's that starts at `address`. Pools have 4 KiB before CPython 3.10, and 16 KiB since.
fn pooled_size(memory: &Memory, address: usize) -> Option<usize> {
    [16 << 10, 4 << 10].into_iter().find_map(|pool_bytes: usize| {
        let pool = address / pool_bytes * pool_bytes;
        let [size_class, last_offset] =
            [POOL_SIZE_CLASS, POOL_LAST_OFFSET].map(|at| memory.word(pool + at - 4) >> 32);
        let size = (size_class + 1) * POOL_ALIGNMENT;
        (last_offset + size == pool_bytes && (address - pool).checked_sub(POOL_HEADER)?.is_multiple_of(size))
            .then_some(size)
    })
}

/// Its resident bytes. Memory of an unknown allocator counts as none, unless it is a Python object.
pub(super) fn resident_bytes(graph: &Graph, node: NodeId) -> u64 {
    let (memory, start) = (graph.memory, graph.addresses(node).start);
    let of_glibc = || {
        let block = glibc::block_at(memory, start, memory.mappings.containing(start)?.addresses.end)?;
        Some(block.len() + WORD).filter(|_| !matches!(graph.role(node), Role::Guess(_)))
    };
    let of_object = || Some(graph.python?.size(&graph.object(node)?));
    let size = graph
        .python
        .and_then(|_| pooled_size(memory, start))
        .or_else(of_glibc)
        .or_else(of_object)
        .unwrap_or(0);
    if size < LARGE { size as u64 } else { memory.mappings.used_bytes(&(start..start.saturating_add(size))) }
}
