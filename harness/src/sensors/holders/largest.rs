//! The holders that keep most memory alive by themselves, in a process that has no tracer.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use plateau_tracer::Table;

use super::dominator_tree::immediate_dominators;
use super::graph::Graph;
use super::naming::{Namer, PathElement};
use super::nodes::NodeId;
use super::python::{Python, Shape};
use super::roots::{Places, Root};
use super::search::{Reach, Search};
use super::sizes;
use crate::sensors::memory::Memory;

const LONGEST_SEARCH: Duration = Duration::from_secs(600);
/// Smaller holders are not listed.
const LEAST_BYTES: u64 = 256 << 10;
const MOST_HOLDERS: usize = 50;
const MOST_TYPES: usize = 8;
/// An attribute with one part in this many of its object's memory is listed by itself.
const NOTABLE_PART: u64 = 10;
/// A container is passed over for its largest entry only if that has this share of it.
const NEARLY_ALL: f64 = 0.8;

pub(crate) struct LargeHolder {
    pub held_by: Vec<String>,
    pub bytes: u64,
    pub entries: Option<u64>,
    pub cap_entries: Option<u64>,
    /// By type, commonest first.
    pub objects: Vec<(String, u64)>,
}

pub(crate) struct Holdings {
    /// Largest first. None is inside another.
    pub largest: Vec<LargeHolder>,
    /// All that the program's variables lead to, those holders included.
    pub reachable_bytes: u64,
}

/// `python` is the minor version of its CPython. `None` if the search took too long or too much memory.
pub(crate) fn find(memory: &Memory, no_blocks: &Table, python: Option<u32>) -> Option<Holdings> {
    let python = python.and_then(|minor| Python::new(memory, minor));
    let mut graph = Graph::new(memory, python.as_ref(), no_blocks, true);
    let places = Places { is_partly_traced: true, ..Places::default() };
    let search = Search::run(&mut graph, &places, Instant::now() + LONGEST_SEARCH)?;
    let (tree, mut namer) = (RetainedTree::new(&graph, &search), Namer::new(&graph));
    let mut chosen = tree.choose_holders();
    chosen.sort_by_key(|place| Reverse(tree.bytes[*place as usize]));
    let largest =
        chosen.into_iter().filter_map(|place| tree.describe(place, &mut namer)).take(MOST_HOLDERS).collect();
    Some(Holdings { largest, reachable_bytes: tree.bytes[0] })
}

/// A node's number in the tree. 0 stands for all the roots together.
type Place = u32;

/// The reachable nodes, each under the one that alone keeps it alive.
struct RetainedTree<'a> {
    graph: &'a Graph<'a>,
    search: &'a Search,
    nodes: Vec<NodeId>,
    /// What each keeps alive, itself included.
    bytes: Vec<u64>,
    /// Pairs of a dominator and a node under it, sorted.
    children: Vec<[Place; 2]>,
}

fn children_of(pairs: &[[u32; 2]], parent: u32) -> impl Iterator<Item = u32> + Clone {
    let first = pairs.partition_point(|[other, _]| *other < parent);
    pairs[first..].iter().take_while(move |[other, _]| *other == parent).map(|[_, child]| *child)
}

/// The reachable nodes, each after the one that its best path comes from, and the place of that one.
fn in_path_order(graph: &Graph, search: &Search) -> (Vec<NodeId>, Vec<Place>) {
    let reached = graph.all().filter(|node| search.reach_of(*node) >= Reach::FromStack);
    let mut steps =
        Vec::from_iter(reached.map(|node| [search.path_back(node).nth(1).unwrap_or(NodeId::MAX), node]));
    steps.sort_unstable();
    let (mut nodes, mut parents, mut place) = (vec![NodeId::MAX], vec![0], 0);
    while let Some(&node) = nodes.get(place) {
        nodes.extend(children_of(&steps, node));
        parents.resize(nodes.len(), place as Place);
        place += 1;
    }
    (nodes, parents)
}

impl<'a> RetainedTree<'a> {
    fn new(graph: &'a Graph, search: &'a Search) -> Self {
        let (nodes, parents) = in_path_order(graph, search);
        let mut places = vec![0; graph.all().len()];
        nodes.iter().enumerate().skip(1).for_each(|(place, node)| places[*node as usize] = place as Place);
        let mut edges = Vec::new();
        for (place, &node) in nodes.iter().enumerate().skip(1) {
            let targets = graph.edges(node).iter().filter(|next| is_a_reference(graph, node, **next));
            let targets =
                targets.map(|next| places[*next as usize]).filter(|next| parents[*next as usize] != 0);
            edges.extend(targets.map(|next| [place as Place, next]));
            edges.extend(
                (graph.kind(node).is_none() && search.is_in_a_global(node)).then_some([0, place as Place]),
            );
        }
        let dominators = immediate_dominators(parents, &mut edges);
        let mut bytes = vec![0; nodes.len()];
        // In the order of the search, which is kinder to the cache of pages.
        for node in graph.all().filter(|node| places[*node as usize] != 0) {
            bytes[places[node as usize] as usize] = sizes::resident_bytes(graph, node);
        }
        (1..nodes.len()).rev().for_each(|place| bytes[dominators[place] as usize] += bytes[place]);
        let mut children = Vec::from_iter((1..nodes.len()).map(|place| [dominators[place], place as Place]));
        children.sort_unstable();
        Self { graph, search, nodes, bytes, children }
    }

    /// Goes down from the roots to where memory spreads over many entries.
    fn choose_holders(&self) -> Vec<Place> {
        let (mut chosen, mut pending) = (Vec::new(), Vec::from_iter(children_of(&self.children, 0)));
        while let Some(place) = pending.pop() {
            let (node, bytes) = (self.nodes[place as usize], self.bytes[place as usize]);
            let is_of_variables =
                matches!(self.search.root_at(node), Some(Root::Module { .. } | Root::Frames));
            let least = match () {
                _ if bytes < LEAST_BYTES => continue,
                _ if is_of_variables => 0,
                _ if self.is_a_container(node) => (NEARLY_ALL * bytes as f64) as u64,
                _ => bytes / NOTABLE_PART,
            };
            let is_a_part = |child: &Place| {
                self.bytes[*child as usize] >= least.max(LEAST_BYTES)
                    && self.graph.kind(self.nodes[*child as usize]).is_some()
            };
            let parts = children_of(&self.children, place).filter(is_a_part);
            let in_parts: u64 = parts.clone().map(|part| self.bytes[part as usize]).sum();
            // A cache has the name and the cap, and not the dict inside it.
            let has_a_cap = self
                .graph
                .python
                .zip(self.graph.object(node))
                .is_some_and(|(python, object)| python.has_cap(&object));
            match is_of_variables || 2 * in_parts > bytes && !has_a_cap {
                true => pending.extend(parts),
                false => chosen.push(place),
            }
        }
        chosen
    }

    /// An object's dict of attributes is none.
    fn is_a_container(&self, node: NodeId) -> bool {
        let (graph, owner) = (self.graph, self.search.path_back(node).nth(1));
        let namespace = || graph.target(graph.python?.namespace(&graph.object(owner?)?));
        graph.kind(node).is_some_and(|kind| kind.collection.is_some() || kind.shape == Shape::Tuple)
            && namespace() != Some(node)
    }

    /// `None` for one that only the interpreter's own state leads to.
    fn describe(&self, place: Place, namer: &mut Namer) -> Option<LargeHolder> {
        let node = self.nodes[place as usize];
        let (root, path) = self.search.path(node);
        let named = |step| if let PathElement::Named(name) = step { Some(name) } else { None };
        let held_by = Some(Vec::from_iter(namer.steps(root, &path).into_iter().filter_map(named)))
            .filter(|steps| !steps.is_empty())?;
        let (mut counts, mut pending) = (HashMap::<&str, u64>::default(), vec![place]);
        while let Some(place) = pending.pop() {
            self.graph
                .kind(self.nodes[place as usize])
                .inspect(|kind| *counts.entry(&kind.name).or_default() += 1);
            pending.extend(children_of(&self.children, place));
        }
        let mut objects = Vec::from_iter(counts.into_iter().map(|(name, count)| (name.to_owned(), count)));
        objects.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
        objects.truncate(MOST_TYPES);
        let description = self
            .graph
            .python
            .zip(self.graph.object(node))
            .and_then(|(python, object)| python.describe(&object));
        Some(LargeHolder {
            held_by,
            bytes: self.bytes[place as usize],
            entries: description
                .as_ref()
                .map(|found| self.graph.memory.word(found.length.object + found.length.offset) as u64),
            cap_entries: description.and_then(|found| found.cap),
            objects,
        })
    }
}

/// Whether a pointer can be trusted to keep its target alive. Native code often knows a Python object without owning it, and
/// that would make the object seem shared.
fn is_a_reference(graph: &Graph, from: NodeId, to: NodeId) -> bool {
    graph.kind(to).is_none()
        || graph.kind(from).is_some_and(|kind| !kind.is_foreign && kind.shape != Shape::Code)
}
