//! The best way from a root to each node, and what became of those that have none.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;
use std::time::Instant;

use plateau_tracer::table::Kind;

use super::graph::{Graph, NodeId, Role};
use super::python::Shape;
use super::{Heap, gpu};
use crate::evidence::{Code, MappingKind};
use crate::sensors::code;
use crate::sensors::image::Image;

/// A way through memory that may be free, or may be no block at all, costs this. It shows neither that a
/// block is held nor that it is lost.
const DOUBT: u32 = 1 << 24;
/// Native code often knows a Python object without owning it, as a table of wrappers does. So a way that comes
/// back from it loses to any root of Python's.
const BORROWED: u32 = 1000;
/// The storage of the main thread's thread-locals is within this distance of its descriptor.
const THREAD_LOCAL_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(super) enum Root {
    /// What the harness drives, in its own process.
    Subject,
    /// The node is the namespace of this module.
    Module {
        name: String,
        is_own: bool,
    },
    /// The node holds Python's frames.
    Frames,
    /// The pointers are at these addresses.
    Global(Vec<usize>),
    ThreadLocal,
    Stack,
    Doubtful,
}

impl Root {
    /// Frames and stacks rank low, since they hold for a moment what something else holds for good.
    fn cost(&self) -> u32 {
        match self {
            Self::Subject | Self::Module { is_own: true, .. } => 0,
            Self::Module { .. } => 2,
            Self::Frames => BORROWED / 2,
            Self::Global(_) => 1 << 16,
            Self::ThreadLocal => 1 << 17,
            Self::Stack => 1 << 22,
            Self::Doubtful => DOUBT,
        }
    }
}

/// Where to look for roots, besides globals and stacks.
#[derive(Default)]
pub(crate) struct Places {
    /// The address of the main thread's descriptor.
    pub thread: usize,
    /// Whether much of the heap is older than the tracer, as in a forked or attached process.
    pub is_partly_traced: bool,
    /// These two are for the harness's own process: where its subject is, and its own notes of addresses.
    pub subject: Range<usize>,
    pub ignored: Vec<Range<usize>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Fate {
    Held,
    Unknown,
    Lost,
    /// It is, or belongs to, a Python object that has more references than there are pointers to it.
    LostReference,
    /// Python objects that only hold each other.
    Cycle,
}

#[derive(Clone, Copy)]
struct Way {
    cost: u32,
    /// `None` at a root.
    from: Option<NodeId>,
}

pub(super) struct Search {
    ways: Vec<Option<Way>>,
    roots: HashMap<NodeId, Root>,
    unreached: HashMap<NodeId, Fate>,
    accounted: Vec<bool>,
}

impl Search {
    pub fn run(graph: &mut Graph, heap: &Heap, deadline: Instant) -> Option<Self> {
        let places = &heap.places;
        let mut roots = native_roots(graph, places);
        graph.read(deadline)?;
        gpu::ignore_allocators(graph, &mut roots, &heap.table.stacks);
        let accounted = accounted_for(graph);
        roots.retain(|(node, _)| !accounted[*node as usize]);
        roots.extend(python_roots(graph));
        if places.is_partly_traced {
            let heaps = graph
                .memory
                .mappings
                .all
                .iter()
                .filter(|mapping| mapping.kind == MappingKind::Anonymous && mapping.rss_bytes > 0);
            let pointers =
                heaps.flat_map(|mapping| graph.pointers_around_blocks(mapping.addresses.clone(), false));
            roots.extend(
                pointers
                    .filter(|(_, node)| !accounted[*node as usize])
                    .map(|(_, node)| (node, Root::Doubtful)),
            );
        }
        let mut search = Self {
            ways: vec![None; graph.nodes.len()],
            roots: HashMap::new(),
            unreached: HashMap::new(),
            accounted,
        };
        search.spread(graph, roots);
        // An allocator or a runtime may keep a mapping by other means than a pointer.
        let mappings = (0..graph.blocks.len() as NodeId)
            .filter(|node| graph.blocks[*node as usize].kind == Kind::Mapping);
        let pointed_to =
            mappings.filter(|node| search.ways[*node as usize].is_none()).flat_map(|node| graph.edges(node));
        let doubtful = pointed_to.map(|node| (*node, Root::Doubtful)).collect();
        search.spread(graph, doubtful);
        search.explain_unreached(graph);
        Some(search)
    }

    /// Dijkstra's algorithm.
    fn spread(&mut self, graph: &Graph, roots: Vec<(NodeId, Root)>) {
        let (ways, mut queue) = (&mut self.ways, BinaryHeap::new());
        let offer = |ways: &mut [Option<Way>], queue: &mut BinaryHeap<_>, node: NodeId, mut way: Way| {
            way.cost = way.cost.saturating_add(if matches!(graph.node(node).role, Role::Guess(_)) {
                DOUBT
            } else {
                0
            });
            let is_better = ways[node as usize].is_none_or(|known| way.cost < known.cost);
            if is_better {
                ways[node as usize] = Some(way);
                queue.push(Reverse((way.cost, node)));
            }
            is_better
        };
        for (node, root) in roots {
            if offer(ways, &mut queue, node, Way { cost: root.cost(), from: None }) {
                self.roots.insert(node, root);
            } else if let (Some(Root::Global(known)), Root::Global(more)) = (self.roots.get_mut(&node), root)
            {
                known.extend(more);
            }
        }
        let is_native = |node: NodeId| matches!(graph.node(node).role, Role::Native);
        let is_unchecked = |node: NodeId| is_native(node) || is_foreign(graph, node);
        while let Some(Reverse((cost, node))) = queue.pop() {
            let Some(way) = ways[node as usize].filter(|way| way.cost == cost) else { continue };
            // One native block below an object is that object's own, as a set's table is.
            let may_borrow = is_unchecked(node) && (way.from.is_none_or(is_unchecked) || !is_native(node));
            let is_code = graph.object(node).is_some_and(|object| object.kind.shape == Shape::Code);
            for &next in graph
                .edges(node)
                .iter()
                .filter(|next| !is_unchecked(node) || !self.accounted[**next as usize])
            {
                // Before 3.11, code keeps a dead frame that still points to its last caller.
                let step = if may_borrow && graph.object(next).is_some() || is_code { BORROWED } else { 1 };
                // However long a list is, following it raises no doubt.
                let cost = if cost < DOUBT { (cost + step).min(DOUBT - 1) } else { cost };
                offer(ways, &mut queue, next, Way { cost, from: Some(node) });
            }
        }
    }

    fn explain_unreached(&mut self, graph: &Graph) {
        let Some(python) = &graph.python else { return };
        let unreached =
            || (0..graph.nodes.len() as NodeId).filter(|node| self.ways[*node as usize].is_none());
        let on_gpu = Vec::from_iter(unreached().filter(|node| matches!(graph.node(*node).role, Role::OnGpu)));
        let mut pointers: HashMap<NodeId, u32> = HashMap::new();
        // A reference from a native block that is lost is lost too, and no collector would see it.
        let from_objects =
            unreached().filter(|node| graph.object(*node).is_some()).flat_map(|node| graph.edges(node));
        from_objects.for_each(|node| *pointers.entry(*node).or_default() += 1);
        let objects =
            unreached().filter_map(|node| Some((node, python.references(graph.object(node)?.address))));
        let (lost, cyclic): (Vec<_>, Vec<_>) =
            objects.partition(|(node, references)| references > pointers.get(node).unwrap_or(&0));
        for (sources, fate) in [(lost, Fate::LostReference), (cyclic, Fate::Cycle)] {
            let mut pending = Vec::from_iter(sources.into_iter().map(|(node, _)| node));
            while let Some(node) = pending.pop() {
                if self.ways[node as usize].is_none() && !self.unreached.contains_key(&node) {
                    self.unreached.insert(node, fate);
                    pending.extend(graph.edges(node));
                }
            }
        }
        // Bindings keep a GPU's addresses in Python's integers, which do not look like pointers.
        on_gpu.into_iter().for_each(|node| _ = self.unreached.entry(node).or_insert(Fate::Unknown));
    }

    pub fn fate(&self, node: NodeId) -> Fate {
        match self.ways[node as usize] {
            Some(way) if way.cost < DOUBT => Fate::Held,
            Some(_) => Fate::Unknown,
            None => self.unreached.get(&node).copied().unwrap_or(Fate::Lost),
        }
    }

    /// The root of a node that is held, and the nodes from there to it.
    pub fn path(&self, node: NodeId) -> (&Root, Vec<NodeId>) {
        let mut path =
            Vec::from_iter(std::iter::successors(Some(node), |node| self.ways[*node as usize]?.from));
        path.reverse();
        (&self.roots[&path[0]], path)
    }
}

fn is_foreign(graph: &Graph, node: NodeId) -> bool {
    graph.object(node).is_some_and(|object| object.kind.is_foreign)
}

/// Whether each node is an object whose references are all from Python's own objects. Any other pointer to it is
/// stale or borrowed, as those in the interpreter's lists of free objects are.
fn accounted_for(graph: &Graph) -> Vec<bool> {
    let (nodes, mut pointers) = (0..graph.nodes.len() as NodeId, vec![0; graph.nodes.len()]);
    let from_objects = nodes
        .clone()
        .filter(|node| graph.object(*node).is_some() && !is_foreign(graph, *node))
        .flat_map(|node| graph.edges(node));
    from_objects.for_each(|node| pointers[*node as usize] += 1);
    let references = |node| Some(graph.python.as_ref()?.references(graph.object(node)?.address));
    nodes.map(|node| references(node) == Some(pointers[node as usize])).collect()
}

fn native_roots(graph: &mut Graph, places: &Places) -> Vec<(NodeId, Root)> {
    type RootAt = fn(usize) -> Root;
    let mappings = graph.memory.mappings;
    let mut areas: Vec<(Range<usize>, RootAt)> = vec![(places.subject.clone(), |_| Root::Subject)];
    let images = Vec::from_iter(Image::all(graph.memory));
    let ends =
        Vec::from_iter(images.iter().filter_map(|image| Some(image.segments(libc::PT_LOAD).last()?.end)));
    for mapping in mappings.all.iter().filter(|mapping| mapping.is_writable) {
        let Range { start, end } = mapping.addresses;
        if mapping.addresses.contains(&places.thread) {
            let near = start.max(places.thread.saturating_sub(THREAD_LOCAL_BYTES))
                ..end.min(places.thread + THREAD_LOCAL_BYTES);
            areas.push((near, |_| Root::ThreadLocal));
        }
        match mapping.kind {
            // The kernel joins a library's zeroed variables with any mapping that follows them.
            MappingKind::Library => {
                let own_end = ends
                    .iter()
                    .find(|own| (start + 1..=end).contains(own))
                    .map_or(if mapping.path.is_some() { end } else { start }, |own| *own);
                areas.extend([
                    (start..own_end, (|address| Root::Global(vec![address])) as RootAt),
                    (own_end..end, |_| Root::Doubtful),
                ]);
            }
            MappingKind::Stack => areas.push((start..end, |_| Root::Stack)),
            _ => {}
        }
    }
    let mut roots = Vec::new();
    for (area, root) in areas {
        // An allocator finds its free blocks, which are full of stale pointers, from its globals and thread-locals.
        let is_allocators = |image: &Image| {
            image.contains(area.start)
                && ["libc.so", "libc-", "malloc"].iter().any(|name| image.name().contains(name))
        };
        let may_find = matches!(root(0), Root::Global(_)) && !images.iter().any(is_allocators);
        let ignored = Vec::from_iter(
            places.ignored.iter().filter(|ignored| ignored.start < area.end && area.start < ignored.end),
        );
        let starts = [area.start].into_iter().chain(ignored.iter().map(|ignored| ignored.end));
        for (start, end) in starts.zip(ignored.iter().map(|ignored| ignored.start).chain([area.end])) {
            roots.extend(
                graph
                    .pointers_around_blocks(start..end, may_find)
                    .into_iter()
                    .map(|(address, node)| (node, root(address))),
            );
        }
    }
    roots
}

fn python_roots(graph: &Graph) -> Vec<(NodeId, Root)> {
    let Some(python) = &graph.python else { return Vec::new() };
    let root = |node: NodeId| {
        let module = match &graph.node(node).role {
            Role::Frames => return Some((node, Root::Frames)),
            // Before 3.11 a frame is an object. One that runs is kept by its thread, and is no better as a root.
            Role::Object(object) if object.kind.shape == Shape::Module => object,
            _ => return None,
        };
        let namespace = graph.target(python.namespace(module))?;
        let text = |name| python.text(python.get(graph.object(namespace)?, name)?);
        let own_file =
            text("__file__").filter(|file| code::of_python("", file) == Code::Own && file.ends_with(".py"));
        let name = own_file
            .as_deref()
            .and_then(|file| file.rsplit('/').next())
            .filter(|name| *name != "__init__.py");
        Some((
            namespace,
            Root::Module {
                name: name.map(String::from).or_else(|| text("__name__"))?,
                is_own: own_file.is_some(),
            },
        ))
    };
    (0..graph.nodes.len() as NodeId).filter_map(root).collect()
}
