//! The blocks of a process by address, in 8 bytes each.

use std::collections::BTreeMap;
use std::ops::Range;

use plateau_tracer::table::{Block, Kind};

pub(super) type NodeId = u32;

/// A traced block's address is kept as its place in a chunk of this size.
const CHUNK: usize = 1 << 16;
/// The chunk of one node in this many is noted.
const STRIDE: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Native,
    /// A block on a GPU, which cannot be read.
    OnGpu,
    /// The items of a dict or a list, which are read as part of that.
    Items,
    /// It holds frames of Python's.
    Frames,
    /// The memory at a pointer, after so many guesses.
    Guess(u8),
    /// An object of the type with this number.
    Object(u16),
}

impl Role {
    const PLAIN: [Self; 7] = [
        Self::Native,
        Self::OnGpu,
        Self::Items,
        Self::Frames,
        Self::Guess(1),
        Self::Guess(2),
        Self::Guess(3),
    ];
    pub const MOST_TYPES: usize = (1 << u16::BITS) - Self::PLAIN.len();

    fn code(self) -> u16 {
        match self {
            Self::Object(kind) => kind + Self::PLAIN.len() as u16,
            _ => Self::PLAIN.iter().position(|plain| *plain == self).expect("there are few guesses") as u16,
        }
    }
}

#[derive(Clone, Copy)]
struct Node {
    offset: u16,
    role: u16,
    /// Of a larger block, only the first 4 GiB count.
    size: u32,
}

impl Node {
    fn new(addresses: &Range<usize>, role: Role) -> Self {
        Self {
            offset: addresses.start as u16,
            role: role.code(),
            size: addresses.len().clamp(1, u32::MAX as usize) as u32,
        }
    }
}

pub(super) struct Nodes {
    /// The traced ones by address, and then the others as they were found.
    nodes: Vec<Node>,
    pub traced: NodeId,
    /// The number of each chunk in which traced blocks start, and the first of those. A last entry ends the list.
    chunks: Vec<(usize, NodeId)>,
    strides: Vec<u32>,
    /// The blocks from before the tracer started, which are found by the pointers to them.
    found_starts: Vec<usize>,
    found: BTreeMap<usize, NodeId>,
}

impl Nodes {
    pub fn new(blocks: impl Iterator<Item = Block>) -> Self {
        let node = |Block { address, size, kind, .. }| {
            let role = if let Kind::Gpu(_) = kind { Role::OnGpu } else { Role::Native };
            (address / CHUNK, Node::new(&(address..address + size), role))
        };
        let mut all = Vec::from_iter(blocks.map(node));
        // A block on a GPU lies in address space that the driver has mapped, and is the better match for a pointer.
        all.sort_unstable_by_key(|(chunk, node)| {
            (chunk * CHUNK + usize::from(node.offset)) << 1 | usize::from(node.role)
        });
        let (mut nodes, mut chunks, mut strides) = (Vec::with_capacity(all.len()), Vec::new(), Vec::new());
        for own in all.chunk_by(|a, b| a.0 == b.0) {
            chunks.push((own[0].0, nodes.len() as NodeId));
            nodes.extend(own.iter().map(|(_, node)| *node));
            strides.resize(nodes.len().div_ceil(STRIDE), chunks.len() as u32 - 1);
        }
        let traced = nodes.len() as NodeId;
        chunks.push((usize::MAX, traced));
        Self { nodes, traced, chunks, strides, found_starts: Vec::new(), found: BTreeMap::new() }
    }

    pub fn all(&self) -> Range<NodeId> {
        0..self.nodes.len() as NodeId
    }

    #[inline]
    pub fn role(&self, node: NodeId) -> Role {
        let code = self.nodes[node as usize].role;
        Role::PLAIN
            .get(usize::from(code))
            .copied()
            .unwrap_or_else(|| Role::Object(code - Role::PLAIN.len() as u16))
    }

    pub fn shorten(&mut self, node: NodeId, end: usize) {
        self.nodes[node as usize].size = (end - self.addresses(node).start) as u32;
    }

    pub fn set_role(&mut self, node: NodeId, role: Role) {
        self.nodes[node as usize].role = role.code();
    }

    #[inline]
    pub fn addresses(&self, node: NodeId) -> Range<usize> {
        let Node { offset, size, .. } = self.nodes[node as usize];
        let start = match node.checked_sub(self.traced) {
            Some(found) => self.found_starts[found as usize],
            None => {
                let chunks = &self.chunks[self.strides[node as usize / STRIDE] as usize..];
                let later =
                    chunks.iter().position(|(_, first)| *first > node).expect("the last entry is later");
                chunks[later - 1].0 * CHUNK + usize::from(offset)
            }
        };
        start..start + size as usize
    }

    /// The first traced block that starts after `address`, or the number of traced blocks.
    #[inline]
    pub fn traced_after(&self, address: usize) -> NodeId {
        let index = self.chunks.partition_point(|(number, _)| *number < address / CHUNK);
        match self.chunks[index..] {
            [(number, first), (_, end), ..] if number == address / CHUNK => {
                first
                    + self.nodes[first as usize..end as usize]
                        .partition_point(|node| node.offset <= address as u16) as NodeId
            }
            _ => self.chunks[index].1,
        }
    }

    #[inline]
    pub fn containing(&self, address: usize) -> Option<NodeId> {
        let holds = |node: &NodeId| self.addresses(*node).contains(&address);
        let found = || self.found.range(..=address).next_back().map(|(_, node)| *node).filter(holds);
        self.traced_after(address).checked_sub(1).filter(holds).or_else(found)
    }

    pub fn next_found(&self, address: usize) -> Option<usize> {
        self.found.range(address..).next().map(|(start, _)| *start)
    }

    /// What was only guessed to be there gives way. Anything else that overlaps shows one of the two to be no block.
    pub fn add_found(&mut self, addresses: Range<usize>, role: Role) -> Option<NodeId> {
        let inside = Vec::from_iter(self.found.range(addresses.clone()).map(|(start, node)| (*start, *node)));
        inside.iter().all(|(_, node)| matches!(self.role(*node), Role::Guess(_))).then_some(())?;
        inside.iter().for_each(|(start, _)| _ = self.found.remove(start));
        let node = self.all().end;
        self.found.insert(addresses.start, node);
        self.found_starts.push(addresses.start);
        self.nodes.push(Node::new(&addresses, role));
        Some(node)
    }
}

#[cfg(test)]
mod tests {
    use plateau_tracer::table::Origin;

    use super::*;

    #[test]
    fn it_agrees_with_a_list_of_ranges() {
        let (mut rng, mut end) = (fastrand::Rng::with_seed(1), CHUNK);
        let ranges = Vec::from_iter((0..5000).map(|_| {
            let [gap, size] = [0, 1].map(|least| least + (rng.usize(..1 << 18) >> rng.u32(..18)));
            end += gap + size;
            end - size..end
        }));
        let block = |range: &Range<usize>| Block {
            address: range.start,
            size: range.len(),
            kind: Kind::Heap,
            is_resized: false,
            origin: Origin::default(),
            birth: 0,
        };
        let nodes = Nodes::new(ranges.iter().rev().map(block));
        assert!(nodes.all().map(|node| nodes.addresses(node)).eq(ranges.iter().cloned()));
        for address in
            ranges.iter().flat_map(|range| [range.start - 1, range.start, range.end - 1, range.end])
        {
            let expected = ranges.iter().position(|range| range.contains(&address));
            assert_eq!(nodes.containing(address), expected.map(|index| index as NodeId));
        }
    }
}
