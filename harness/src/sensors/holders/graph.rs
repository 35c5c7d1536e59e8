//! What points to what in a process, found as a conservative collector would: any word may be a pointer.

use std::ops::{Deref, Range};
use std::time::Instant;

use foldhash::HashMap;
use plateau_tracer::Table;
use plateau_tracer::sys::page_size;
use plateau_tracer::table::{Kind, Origin, STAND_IN_ADDRESSES};

use super::gpu::Allocators;
use super::nodes::{NodeId, Nodes, Role};
use super::python::{Object, Python, Shape, Type};
use crate::evidence::MappingKind;
use crate::sensors::glibc;
use crate::sensors::memory::{Memory, WORD};
use crate::sensors::process::available_memory;

/// How much is read at a pointer into memory of which nothing is known, and how often in a row.
const GUESSED_BYTES: usize = 256;
const GUESSES: u8 = 2;
/// A block of this size is first sampled, since it is likely to be a tensor.
const SAMPLED_BYTES: usize = 256 << 10;
const SAMPLES: usize = 16;
/// Most pointers are to a few objects, such as types and names, so the last answers are kept.
const RECENT_WORDS: usize = 1 << 12;
/// A search goes on only while this much memory is left, and so much more for each node, for its later stages.
const LEAST_ROOM: u64 = 24 << 20;
const BYTES_TO_FINISH: u64 = 40;
const NODES_BETWEEN_CHECKS: NodeId = 1 << 15;

pub(super) struct Graph<'a> {
    pub memory: &'a Memory<'a>,
    pub python: Option<&'a Python<'a>>,
    table: &'a Table,
    /// Otherwise every object is a traced block, and what only looks like one is a free part of a pool.
    is_partly_traced: bool,
    nodes: Nodes,
    /// The traced mappings, by their starts.
    pub mappings: HashMap<usize, Origin>,
    gpu_allocators: Allocators<'a>,
    recent: Vec<(usize, Option<NodeId>)>,
    /// For each mapping that Python lays frames in, where those that run end.
    ends_of_frames: HashMap<NodeId, usize>,
    /// The edges of each node that has been read, end to end.
    edges: Vec<NodeId>,
    edge_ends: Vec<u32>,
    /// The count of references that each object had when it was read, up to the most that fits.
    references: Vec<u16>,
}

impl Deref for Graph<'_> {
    type Target = Nodes;

    fn deref(&self) -> &Nodes {
        &self.nodes
    }
}

impl<'a> Graph<'a> {
    pub fn new(
        memory: &'a Memory,
        python: Option<&'a Python<'a>>,
        table: &'a Table,
        is_partly_traced: bool,
    ) -> Self {
        let mut mappings = HashMap::default();
        let blocks = table.blocks.live().filter(|block| !STAND_IN_ADDRESSES.contains(&block.address));
        let nodes = Nodes::new(blocks.inspect(|block| {
            mappings.extend((block.kind == Kind::Mapping).then_some((block.address, block.origin)))
        }));
        let mut graph = Self {
            memory,
            python,
            table,
            is_partly_traced,
            nodes,
            mappings,
            gpu_allocators: Allocators::new(&table.stacks),
            recent: vec![(0, None); RECENT_WORDS],
            ends_of_frames: HashMap::default(),
            edges: Vec::new(),
            edge_ends: vec![0],
            references: Vec::new(),
        };
        for node in graph.all().filter(|_| python.is_some()) {
            let addresses = graph.addresses(node);
            if graph.role(node) == Role::Native && !graph.mappings.contains_key(&addresses.start) {
                let role = graph.role_of(&addresses);
                graph.nodes.set_role(node, role);
                graph.claim_items(node);
            }
        }
        graph
    }

    fn role_of(&self, block: &Range<usize>) -> Role {
        self.python
            .and_then(|python| python.object_in(block))
            .map_or(Role::Native, |object| Role::Object(object.kind.number))
    }

    fn claim_items(&mut self, node: NodeId) {
        let arrays = self.python.zip(self.object(node)).map(|(python, object)| python.arrays(&object));
        for array in arrays.into_iter().flatten().filter(|array| *array != 0) {
            if let Some(items) = self.containing(array).filter(|items| *items != node) {
                self.nodes.set_role(items, Role::Items);
            }
        }
    }

    /// The type of a node that is an object.
    #[inline]
    pub fn kind(&self, node: NodeId) -> Option<&'a Type> {
        if let Role::Object(number) = self.role(node) { self.python?.numbered_type(number) } else { None }
    }

    #[inline]
    pub fn object(&self, node: NodeId) -> Option<Object<'a>> {
        self.kind(node).map(|kind| Object { address: self.addresses(node).start + kind.header, kind })
    }

    /// `None` if it is no object, or has too many to count.
    pub fn references(&self, node: NodeId) -> Option<u16> {
        Some(self.references[node as usize]).filter(|count| *count < u16::MAX && self.kind(node).is_some())
    }

    /// Where a traced block was made, if it is still there.
    pub fn origin(&self, node: NodeId) -> Option<Origin> {
        let start = self.addresses(node).start;
        self.mappings.get(&start).copied().or_else(|| Some(self.table.blocks.find(start)?.1.origin))
    }

    pub fn is_pooled(&self, node: NodeId) -> bool {
        self.table
            .blocks
            .find(self.addresses(node).start)
            .is_some_and(|(_, block)| block.kind == Kind::Pooled)
    }

    #[inline]
    pub fn edges(&self, node: NodeId) -> &[NodeId] {
        &self.edges[self.edge_ends[node as usize] as usize..self.edge_ends[node as usize + 1] as usize]
    }

    /// The node that `word` keeps alive. Only a reference keeps a Python object, and that is to its very start.
    pub fn target(&self, word: usize) -> Option<NodeId> {
        self.containing(word).filter(|node| self.is_kept_by(*node, word))
    }

    /// What a weak reference refers to. `None` for any other node.
    pub fn referent(&self, node: NodeId) -> Option<NodeId> {
        self.kind(node).filter(|kind| kind.shape == Shape::Weak)?;
        self.target(self.python?.referent(&self.object(node)?))
    }

    #[inline]
    fn is_kept_by(&self, node: NodeId, word: usize) -> bool {
        self.python
            .zip(self.object(node))
            .is_none_or(|(python, object)| object.address == python.untagged(word))
    }

    /// As [`Self::target`], but makes a node of memory that has none yet. `guesses` led to the word.
    #[inline]
    fn follow(&mut self, word: usize, guesses: u8) -> Option<NodeId> {
        let place = word / (2 * WORD) % RECENT_WORDS;
        if self.recent[place].0 == word {
            return self.recent[place].1;
        }
        let known = self.containing(word);
        let target = match known.filter(|node| !matches!(self.role(*node), Role::Guess(_))) {
            Some(node) => self.is_kept_by(node, word).then_some(node),
            None if self.may_be_untraced(word) => return self.find(word, known, guesses),
            None => None,
        };
        self.recent[place] = (word, target);
        target
    }

    fn may_be_untraced(&self, word: usize) -> bool {
        let mapping = self.memory.mappings.containing(word);
        mapping.is_some_and(|mapping| {
            mapping.path.is_none() && mapping.is_writable && mapping.kind != MappingKind::Stack
        })
    }

    /// `guessed` is what has been guessed to be there.
    fn find(&mut self, word: usize, guessed: Option<NodeId>, guesses: u8) -> Option<NodeId> {
        let next = Some(self.traced_after(word))
            .filter(|next| *next < self.traced)
            .map(|next| self.addresses(next).start);
        let limit = next.unwrap_or(usize::MAX).min(self.memory.mappings.containing(word)?.addresses.end);
        let object = self
            .python
            .filter(|_| self.is_partly_traced)
            .and_then(|python| python.object_at(word).map(|object| (python.extent(&object), object)));
        let (addresses, role) = if let Some((addresses, object)) = object {
            (addresses, Role::Object(object.kind.number))
        } else if let Some(addresses) = glibc::block_at(self.memory, word, limit) {
            (addresses.clone(), self.role_of(&addresses))
        } else if guessed.is_none() && guesses < GUESSES {
            (
                word..limit.min(word + GUESSED_BYTES).min(self.next_found(word).unwrap_or(limit)),
                Role::Guess(guesses + 1),
            )
        } else {
            return guessed;
        };
        let Some(node) = addresses.contains(&word).then(|| self.nodes.add_found(addresses, role)).flatten()
        else {
            return guessed;
        };
        self.claim_items(node);
        self.target(word)
    }

    /// Gives `visit` each pointer in the parts of `range` that are in no traced block: where it is, and its target.
    pub fn pointers_around_blocks(
        &mut self,
        range: Range<usize>,
        may_find: bool,
        mut visit: impl FnMut(usize, NodeId),
    ) {
        let (memory, mut start) = (self.memory, range.start);
        for node in self.traced_after(range.start).saturating_sub(1)..=self.traced {
            let block = if node < self.traced { self.addresses(node) } else { usize::MAX..usize::MAX };
            memory.scan(start..block.start.min(range.end), |address, word| {
                self.note_end_of_frames(address, word);
                let target = || if may_find { self.follow(word, 0) } else { self.target(word) };
                memory
                    .mappings
                    .may_contain(word)
                    .then(target)
                    .flatten()
                    .inspect(|node| visit(address, *node));
            });
            start = start.max(block.end);
            if start >= range.end {
                return;
            }
        }
    }

    /// Reads every node, and every one that that finds. `None` if that would pass the deadline, or fill the memory.
    pub fn read(&mut self, deadline: Instant) -> Option<()> {
        self.edge_ends.reserve(self.all().len());
        self.references.reserve(self.all().len());
        while let Some(node) = self.all().nth(self.references.len()) {
            if node % 64 == 0 && Instant::now() > deadline
                || node % NODES_BETWEEN_CHECKS == 0 && node > 0 && !self.has_room()
            {
                return None;
            }
            let references =
                self.python.zip(self.object(node)).map(|(python, object)| python.references(object.address));
            self.references.push(references.unwrap_or(0).min(u16::MAX.into()) as u16);
            // An object that has died meanwhile holds nothing.
            if references != Some(0) {
                self.read_until_still(node);
            }
            self.edge_ends.push(self.edges.len().try_into().ok()?);
        }
        self.drop_returned_frames();
        Some(())
    }

    /// The harness may share a cgroup with the program, and the kernel may kill both if that fills.
    fn has_room(&self) -> bool {
        available_memory().is_none_or(|bytes| bytes > LEAST_ROOM + BYTES_TO_FINISH * self.all().len() as u64)
    }

    /// Since 3.11 a thread's state has three words in a row: the start of its mapping for frames, the end of those that
    /// run, and the end of the mapping.
    #[inline]
    fn note_end_of_frames(&mut self, address: usize, word: usize) {
        if word.is_multiple_of(4096) && self.python.is_some() && self.mappings.contains_key(&word) {
            let [top, end] = [1, 2].map(|words| self.memory.word(address + words * WORD));
            let is_it = |node: &NodeId| self.addresses(*node) == (word..end) && (word..=end).contains(&top);
            self.ends_of_frames.extend(self.containing(word).filter(is_it).map(|node| (node, top)));
        }
    }

    /// Their variables point to whatever has since been put where their values were.
    fn drop_returned_frames(&mut self) {
        for (node, top) in std::mem::take(&mut self.ends_of_frames) {
            self.nodes.shorten(node, top);
            let mut running = Vec::new();
            self.memory.scan(self.addresses(node), |_, word| running.extend(self.target(word)));
            let edges = &mut self.edges
                [self.edge_ends[node as usize] as usize..self.edge_ends[node as usize + 1] as usize];
            edges.iter_mut().filter(|target| !running.contains(target)).for_each(|target| *target = node);
        }
    }

    fn read_until_still(&mut self, node: NodeId) {
        let (object, first_edge) = (self.python.zip(self.object(node)), self.edges.len());
        let items = || object.and_then(|(python, object)| python.refresh_items(&object));
        let before = items();
        self.read_node(node);
        if before.is_some() && items() != before {
            self.edges.truncate(first_edge);
            self.read_node(node);
        }
    }

    fn read_node(&mut self, node: NodeId) {
        let (memory, role, addresses) = (self.memory, self.role(node), self.addresses(node));
        let (object, guesses) =
            (self.python.zip(self.object(node)), if let Role::Guess(guesses) = role { guesses } else { 0 });
        if matches!(role, Role::Items | Role::OnGpu) || object.is_none() && self.is_data(&addresses) {
            return;
        }
        let mut note = |address: usize, word: usize| {
            self.note_end_of_frames(address, word);
            let Some(target) =
                memory.mappings.may_contain(word).then(|| self.follow(word, guesses)).flatten()
            else {
                return;
            };
            let is_code =
                role == Role::Native && self.kind(target).is_some_and(|kind| kind.shape == Shape::Code);
            if is_code && self.python.is_some_and(|python| python.code_of_frame(address).is_some()) {
                self.nodes.set_role(node, Role::Frames);
            }
            let origin = (self.role(target) == Role::OnGpu).then(|| self.origin(node)).flatten();
            if origin.is_none_or(|origin| !self.gpu_allocators.have_made(origin)) {
                self.edges.push(target);
            }
        };
        let Some((python, object)) = object else { return memory.scan(addresses, note) };
        let items = (object.kind.shape == Shape::List).then(|| python.items(&object));
        for part in python.strong_parts(&object, addresses.clone()).into_iter().chain(items) {
            memory.scan(part, &mut note);
        }
        // Attributes that are inline have been read with the rest, and an instance's keys are its class's.
        let is_dict = object.kind.shape == Shape::Dict;
        if is_dict || !addresses.contains(&python.arrays(&object)[0]) {
            python.entries(&object, |key, value| {
                [value].into_iter().chain(is_dict.then_some(key)).for_each(|word| note(0, word))
            });
        }
    }

    /// Whether a large block has never been written, or is full of something else than pointers wherever it is looked at.
    fn is_data(&self, block: &Range<usize>) -> bool {
        let is_dense = |index: usize| {
            let (start, mut counts) =
                (block.start + (block.len() - page_size()) / (SAMPLES - 1) * index, [0; 2]);
            self.memory.scan(start..start + page_size(), |_, word| {
                counts[usize::from(
                    self.memory.mappings.may_contain(word) && self.containing(word).is_some(),
                )] += WORD
            });
            counts[0] > page_size() / 2 && counts[1] == 0
        };
        block.len() >= SAMPLED_BYTES
            && (self.memory.mappings.used_bytes(block) == 0 || (0..SAMPLES).all(is_dense))
    }
}
