//! What points to what in a process, found as a conservative collector would: any word may be a pointer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use plateau_tracer::sys::page_size;
use plateau_tracer::table::{Block, Kind};

use super::python::{Object, Python, Shape};
use crate::evidence::MappingKind;
use crate::sensors::glibc;
use crate::sensors::memory::{Memory, WORD};

/// How much is read at a pointer into memory of which nothing is known, and how often in a row.
const GUESSED_BYTES: usize = 256;
const GUESSES: u8 = 2;
/// A block of this size is first sampled, since it is likely to be a tensor.
const SAMPLED_BYTES: usize = 256 << 10;
const SAMPLES: usize = 16;

pub(super) type NodeId = u32;

#[derive(Clone)]
pub(super) enum Role {
    Native,
    Object(Object),
    /// The items of a dict or a list, which are read as part of that.
    Items,
    /// It holds frames of Python's.
    Frames,
    /// The memory at a pointer, after so many guesses.
    Guess(u8),
    /// A block on a GPU, which cannot be read.
    OnGpu,
}

pub(super) struct Node {
    pub addresses: Range<usize>,
    pub role: Role,
}

pub(super) struct Graph<'a> {
    pub memory: &'a Memory<'a>,
    pub python: Option<Python<'a>>,
    /// By address. They are the first nodes.
    pub blocks: &'a [Block],
    /// Their addresses, which are quicker to search.
    starts: Vec<usize>,
    pub nodes: Vec<Node>,
    /// The blocks from before the tracer started, which are found by the pointers to them.
    found: BTreeMap<usize, NodeId>,
    /// The edges of each node that has been read, end to end.
    edges: Vec<NodeId>,
    edge_ends: Vec<usize>,
}

impl<'a> Graph<'a> {
    pub fn new(memory: &'a Memory, python: Option<Python<'a>>, blocks: &'a [Block]) -> Self {
        let mut graph = Self {
            memory,
            python,
            blocks,
            starts: blocks.iter().map(|block| block.address).collect(),
            nodes: Vec::new(),
            found: BTreeMap::new(),
            edges: Vec::new(),
            edge_ends: vec![0],
        };
        for block in blocks {
            let addresses = block.address..block.address + block.size.max(1);
            let role = match block.kind {
                Kind::Heap | Kind::Resized => graph.role_of(&addresses),
                Kind::Mapping => Role::Native,
                Kind::Gpu(_) => Role::OnGpu,
            };
            graph.nodes.push(Node { addresses, role });
        }
        (0..blocks.len()).for_each(|node| graph.claim_items(node as NodeId));
        graph
    }

    fn role_of(&self, block: &Range<usize>) -> Role {
        self.python.as_ref().and_then(|python| python.object_in(block)).map_or(Role::Native, Role::Object)
    }

    fn claim_items(&mut self, node: NodeId) {
        let arrays =
            self.python.as_ref().zip(self.object(node)).map(|(python, object)| python.arrays(object));
        for array in arrays.into_iter().flatten().filter(|array| *array != 0) {
            if let Some(items) = self.containing(array).filter(|items| *items != node) {
                self.nodes[items as usize].role = Role::Items;
            }
        }
    }

    pub fn node(&self, node: NodeId) -> &Node {
        &self.nodes[node as usize]
    }

    pub fn object(&self, node: NodeId) -> Option<&Object> {
        if let Role::Object(object) = &self.node(node).role { Some(object) } else { None }
    }

    pub fn edges(&self, node: NodeId) -> &[NodeId] {
        &self.edges[self.edge_ends[node as usize]..self.edge_ends[node as usize + 1]]
    }

    pub fn containing(&self, address: usize) -> Option<NodeId> {
        let traced = self.starts.partition_point(|start| *start <= address).checked_sub(1);
        let holds = |node: &NodeId| self.node(*node).addresses.contains(&address);
        let found = || self.found.range(..=address).next_back().map(|(_, node)| *node).filter(holds);
        traced.map(|node| node as NodeId).filter(holds).or_else(found)
    }

    /// The node that `word` keeps alive. Only a reference keeps a Python object, and that is to its very start.
    pub fn target(&self, word: usize) -> Option<NodeId> {
        self.containing(word).filter(|node| self.is_kept_by(*node, word))
    }

    fn is_kept_by(&self, node: NodeId, word: usize) -> bool {
        self.python
            .as_ref()
            .zip(self.object(node))
            .is_none_or(|(python, object)| object.address == python.untagged(word))
    }

    /// As [`Self::target`], but makes a node of memory that has none yet. `guesses` led to the word.
    fn follow(&mut self, word: usize, guesses: u8) -> Option<NodeId> {
        let is_guess = |node: NodeId| matches!(self.node(node).role, Role::Guess(_));
        let known = self.containing(word);
        if let Some(node) = known.filter(|node| !is_guess(*node)) {
            return self.is_kept_by(node, word).then_some(node);
        }
        let mapping = self.memory.mappings.containing(word).filter(|mapping| {
            mapping.path.is_none() && mapping.is_writable && mapping.kind != MappingKind::Stack
        })?;
        let next = self.starts.get(self.starts.partition_point(|start| *start <= word));
        let limit = next.map_or(usize::MAX, |start| *start).min(mapping.addresses.end);
        let object = self
            .python
            .as_ref()
            .and_then(|python| python.object_at(word).map(|object| (python.extent(&object), object)));
        let node = if let Some((addresses, object)) = object {
            Node { addresses, role: Role::Object(object) }
        } else if let Some(addresses) = glibc::block_at(self.memory, word, limit) {
            Node { role: self.role_of(&addresses), addresses }
        } else if known.is_none() && guesses < GUESSES {
            Node {
                addresses: word..limit
                    .min(word + GUESSED_BYTES)
                    .min(self.found.range(word..).next().map_or(limit, |(start, _)| *start)),
                role: Role::Guess(guesses + 1),
            }
        } else {
            return known;
        };
        let id = self.nodes.len() as NodeId;
        // What was guessed to be there gives way. Anything else that overlaps shows one of the two to be no block.
        let inside =
            Vec::from_iter(self.found.range(node.addresses.clone()).map(|(start, node)| (*start, *node)));
        if !node.addresses.contains(&word) || inside.iter().any(|(_, node)| !is_guess(*node)) {
            return known;
        }
        inside.iter().for_each(|(start, _)| _ = self.found.remove(start));
        self.found.insert(node.addresses.start, id);
        self.nodes.push(node);
        self.claim_items(id);
        self.target(word)
    }

    /// Each pointer in the parts of `range` that are in no traced block: where it is, and its target.
    pub fn pointers_around_blocks(&mut self, range: Range<usize>, may_find: bool) -> Vec<(usize, NodeId)> {
        let (mut pointers, memory, mut start) = (Vec::new(), self.memory, range.start);
        let first = self.blocks.partition_point(|block| block.address + block.size <= range.start);
        let inside = self.blocks[first..].iter().take_while(|block| block.address < range.end);
        for (end, next) in
            inside.map(|block| (block.address, block.address + block.size)).chain([(range.end, 0)])
        {
            memory.scan(start..end, |address, word| {
                pointers.extend(
                    if may_find { self.follow(word, 0) } else { self.target(word) }
                        .map(|node| (address, node)),
                );
            });
            start = start.max(next);
        }
        pointers
    }

    /// Reads every node, and every one that that finds. `None` if that would pass the deadline.
    pub fn read(&mut self, deadline: Instant) -> Option<()> {
        let mut words = Vec::new();
        while let Some(Node { addresses, role }) = self.nodes.get(self.edge_ends.len() - 1) {
            let (id, mut has_frames) = (self.edge_ends.len() - 1, false);
            if id % 64 == 0 && Instant::now() > deadline {
                return None;
            }
            let guesses = if let Role::Guess(guesses) = role { *guesses } else { 0 };
            let is_native = matches!(role, Role::Native);
            let mut note = |address: usize, word: usize| {
                words.extend(self.memory.mappings.may_contain(word).then_some((address, word)))
            };
            match (role, &self.python) {
                (Role::Items | Role::OnGpu, _) => {}
                (Role::Object(object), Some(python)) => {
                    let items = (object.kind.shape == Shape::List).then(|| python.items(object));
                    for part in python.strong_parts(object, addresses.clone()).into_iter().chain(items) {
                        self.memory.scan(part, &mut note);
                    }
                    // Attributes that are inline have been read with the rest, and an instance's keys are its class's.
                    let is_dict = object.kind.shape == Shape::Dict;
                    if is_dict || !addresses.contains(&python.arrays(object)[0]) {
                        python.entries(object, |key, value| {
                            [value].into_iter().chain(is_dict.then_some(key)).for_each(|word| note(0, word))
                        });
                    }
                }
                _ if self.is_data(addresses) => {}
                _ => self.memory.scan(addresses.clone(), note),
            }
            for (address, word) in words.drain(..) {
                let Some(target) = self.follow(word, guesses) else { continue };
                let is_code =
                    is_native && self.object(target).is_some_and(|object| object.kind.shape == Shape::Code);
                has_frames |= is_code
                    && self.python.as_ref().is_some_and(|python| python.code_of_frame(address).is_some());
                self.edges.push(target);
            }
            if has_frames {
                self.nodes[id].role = Role::Frames;
            }
            self.edge_ends.push(self.edges.len());
        }
        Some(())
    }

    /// Drops the edges to blocks on a GPU from each block for which `is_bookkeeping` holds, by turning them back on it.
    pub fn ignore_gpu_pointers_in(&mut self, mut is_bookkeeping: impl FnMut(&Block) -> bool) {
        for (node, block) in (0..).zip(self.blocks) {
            for edge in &mut self.edges[self.edge_ends[node as usize]..self.edge_ends[node as usize + 1]] {
                if matches!(self.nodes[*edge as usize].role, Role::OnGpu) && is_bookkeeping(block) {
                    *edge = node;
                }
            }
        }
    }

    /// Whether a large block has never been written, or is full of something else than pointers wherever it is looked at.
    fn is_data(&self, block: &Range<usize>) -> bool {
        let is_dense = |index: usize| {
            let (start, mut counts) =
                (block.start + (block.len() - page_size()) / (SAMPLES - 1) * index, [0; 2]);
            self.memory.scan(start..start + page_size(), |_, word| {
                counts[usize::from(self.containing(word).is_some())] += WORD
            });
            counts[0] > page_size() / 2 && counts[1] == 0
        };
        block.len() >= SAMPLED_BYTES
            && (self.memory.mappings.used_bytes(block) == 0 || (0..SAMPLES).all(is_dense))
    }
}
