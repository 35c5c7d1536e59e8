//! The driver and PyTorch's allocator list every block that they have given out on a GPU, and hold none of them.

use std::collections::HashMap;

use plateau_tracer::table::{StackId, Stacks};

use super::graph::{Graph, NodeId, Role};
use super::search::Root;

const ALLOCATORS: [&str; 2] = ["/libcuda.so", "/libc10_cuda"];
/// Their blocks come from `malloc`, or from `new` by way of the standard library.
const INNERMOST_FRAMES: usize = 2;

fn is_an_allocator(library: &str) -> bool {
    ALLOCATORS.iter().any(|name| library.contains(name))
}

/// Leaves out the pointers to a GPU that are in the allocators' globals, or in memory that they allocated.
pub(super) fn ignore_allocators(graph: &mut Graph, roots: &mut Vec<(NodeId, Root)>, stacks: &Stacks) {
    let is_in_allocator = |address: &usize| {
        // A library's zeroed variables follow its last mapping, and have no file.
        let all = &graph.memory.mappings.all;
        let before = all[..all.partition_point(|mapping| mapping.addresses.start <= *address)].iter().rev();
        before.filter_map(|mapping| mapping.path.as_deref()).next().is_some_and(is_an_allocator)
    };
    roots.retain(|(node, root)| match (&graph.node(*node).role, root) {
        (Role::OnGpu, Root::Global(addresses)) => !addresses.iter().all(is_in_allocator),
        _ => true,
    });

    let is_allocators = |stack: &StackId| {
        let frames = std::iter::successors(stacks.split(*stack), |(_, rest)| stacks.split(*rest));
        frames.take(INNERMOST_FRAMES).any(|(frame, _)| {
            is_an_allocator(&String::from_utf8_lossy(&Vec::from_iter(stacks.text(frame.text()))))
        })
    };
    let mut known = HashMap::new();
    graph.ignore_gpu_pointers_in(|block| *known.entry(block.origin.native).or_insert_with_key(is_allocators));
}
