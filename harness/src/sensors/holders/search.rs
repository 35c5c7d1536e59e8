//! The best path from a root to each node.

use std::collections::BTreeMap;
use std::time::Instant;

use foldhash::HashMap;

use super::graph::Graph;
use super::nodes::{NodeId, Role};
use super::python::Shape;
use super::roots::{self, BORROWED, CAPPED, DOUBT, Places, Root};
use crate::evidence::MappingKind;

/// In place of the node that a path comes from.
const UNREACHED: NodeId = NodeId::MAX;
const ROOT: NodeId = NodeId::MAX - 1;

/// How good the best path to a node is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    None,
    /// It shows neither that the node is held nor that it is lost.
    Doubtful,
    /// It begins on a stack, which is full of stale pointers.
    FromStack,
    Firm,
}

pub(super) struct Search {
    from: Vec<NodeId>,
    roots: HashMap<NodeId, Root>,
    reaches: Vec<Reach>,
    /// Whether each is an object whose references are all from Python's own objects. Any other pointer to it is stale or
    /// borrowed, as those in the interpreter's lists of free objects are.
    is_accounted_for: Vec<bool>,
}

/// The nodes that have been reached at one cost, and the paths of that cost that have yet to be tried.
#[derive(Default)]
struct Level {
    reached: Vec<NodeId>,
    offers: Vec<(NodeId, NodeId)>,
}

impl Search {
    pub fn run(graph: &mut Graph, places: &Places, deadline: Instant) -> Option<Self> {
        let mut roots = roots::native(graph, places);
        graph.read(deadline)?;
        let is_accounted_for = accounted_for(graph);
        roots.retain(|(node, _)| !is_accounted_for[*node as usize]);
        roots.extend(roots::of_python(graph));
        let (from, reaches) = (vec![UNREACHED; graph.all().len()], vec![Reach::None; graph.all().len()]);
        let mut search = Self { from, roots: HashMap::default(), reaches, is_accounted_for };
        search.spread(graph, roots);

        let mut doubtful = Vec::new();
        let heaps = graph
            .memory
            .mappings
            .all
            .iter()
            .filter(|mapping| mapping.kind == MappingKind::Anonymous && mapping.rss_bytes > 0);
        for mapping in heaps.filter(|_| places.is_partly_traced) {
            graph.pointers_around_blocks(mapping.addresses.clone(), false, |_, node| {
                doubtful
                    .extend(Some(node).filter(|node| {
                        !search.is_reached(*node) && !search.is_accounted_for[*node as usize]
                    }));
            });
        }
        // An allocator or a runtime may keep a mapping by other means than a pointer.
        let mappings = graph.mappings.keys().filter_map(|start| graph.containing(*start));
        doubtful.extend(mappings.filter(|node| !search.is_reached(*node)).flat_map(|node| graph.edges(node)));
        search.spread(graph, doubtful.into_iter().map(|node| (node, Root::Doubtful)).collect());
        Some(search)
    }

    /// Dijkstra's algorithm. Nearly every step costs 1, and no later path can be better than such a step, so it needs no
    /// cost for each node.
    fn spread(&mut self, graph: &Graph, mut roots: Vec<(NodeId, Root)>) {
        let toll = |node: NodeId| if let Role::Guess(_) = graph.role(node) { DOUBT } else { 0 };
        let mut levels: BTreeMap<u32, Level> = BTreeMap::new();
        roots.sort_by_key(|(_, root)| root.cost());
        for (node, root) in roots {
            levels.entry(root.cost() + toll(node)).or_default().offers.push((node, ROOT));
            match (self.roots.get_mut(&node), root) {
                (Some(Root::Global(known)), Root::Global(more)) => known.extend(more),
                (Some(_), _) | (_, Root::Doubtful) => {}
                (None, root) => _ = self.roots.insert(node, root),
            }
        }
        let is_native = |node: NodeId| graph.role(node) == Role::Native;
        let is_unchecked =
            |node: NodeId| is_native(node) || graph.kind(node).is_some_and(|kind| kind.is_foreign);
        while let Some((cost, Level { mut reached, offers })) = levels.pop_first() {
            reached.extend(
                offers
                    .into_iter()
                    .filter(|(node, from)| self.reach(*node, *from, cost))
                    .map(|(node, _)| node),
            );
            // However long a list is, following it raises no doubt.
            let after = |step: u32| if cost < DOUBT { (cost + step).min(DOUBT - 1) } else { DOUBT };
            let mut next_level = Vec::new();
            for node in reached {
                let from = self.from[node as usize];
                // One native block below an object is that object's own, as a set's table is.
                let may_borrow =
                    is_unchecked(node) && (from == ROOT || is_unchecked(from) || !is_native(node));
                // Before 3.11, code keeps a dead frame that still points to its last caller.
                let shape = graph.kind(node).map(|kind| kind.shape);
                let is_code = shape == Some(Shape::Code);
                let has_cap = graph
                    .python
                    .zip(graph.object(node))
                    .is_some_and(|(python, object)| python.has_cap(&object));
                // Frames that have returned are still there, beyond those that run.
                let may_be_stale = is_unchecked(node) || graph.role(node) == Role::Frames;
                for &next in graph.edges(node) {
                    if self.is_reached(next) || may_be_stale && self.is_accounted_for[next as usize] {
                        continue;
                    }
                    let next_shape = graph.kind(next).map(|kind| kind.shape);
                    // A class holds its attributes in its dict, so a pointer straight to an instance is a stale one.
                    let is_stale = shape == Some(Shape::Type) && next_shape == Some(Shape::Other);
                    let step = match () {
                        _ if is_stale => DOUBT,
                        // Frames hold only objects. This is the old address of one, which a native block has now.
                        _ if graph.role(node) == Role::Frames && is_native(next) => Root::Stack.cost(),
                        _ if may_borrow && next_shape.is_some() || is_code => BORROWED,
                        _ if has_cap => CAPPED,
                        // A module is a root itself, and its globals are not those of whoever imports it.
                        _ if shape == Some(Shape::Module) => CAPPED,
                        _ => 1,
                    };
                    if step > 1 || toll(next) > 0 {
                        levels
                            .entry(if is_stale { DOUBT } else { after(step).max(toll(next)) })
                            .or_default()
                            .offers
                            .push((next, node));
                    } else if self.reach(next, node, cost) && !graph.edges(next).is_empty() {
                        next_level.push(next);
                    }
                }
            }
            if !next_level.is_empty() {
                levels.entry(after(1)).or_default().reached = next_level;
            }
        }
    }

    /// False if it has a path already.
    fn reach(&mut self, node: NodeId, from: NodeId, cost: u32) -> bool {
        let is_new = !self.is_reached(node);
        if is_new {
            let reach = match cost {
                DOUBT.. => Reach::Doubtful,
                _ if cost >= Root::Stack.cost() => Reach::FromStack,
                _ => Reach::Firm,
            };
            (self.from[node as usize], self.reaches[node as usize]) = (from, reach);
        }
        is_new
    }

    fn is_reached(&self, node: NodeId) -> bool {
        self.from[node as usize] != UNREACHED
    }

    pub fn reach_of(&self, node: NodeId) -> Reach {
        self.reaches[node as usize]
    }

    pub fn path_back(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(node), |node| Some(self.from[*node as usize]).filter(|from| *from < ROOT))
    }

    /// `None` unless its path begins with it.
    pub fn root_at(&self, node: NodeId) -> Option<&Root> {
        (self.from[node as usize] == ROOT).then(|| self.roots.get(&node))?
    }

    /// Whether a global variable points to it, be that its best path or not.
    pub fn is_in_a_global(&self, node: NodeId) -> bool {
        matches!(self.roots.get(&node), Some(Root::Global(_)))
    }

    /// The root of a node that is held, and the nodes from there to it.
    pub fn path(&self, node: NodeId) -> (&Root, Vec<NodeId>) {
        let mut path = Vec::from_iter(self.path_back(node));
        path.reverse();
        (&self.roots[&path[0]], path)
    }
}

fn accounted_for(graph: &Graph) -> Vec<bool> {
    let mut pointers = vec![0u16; graph.all().len()];
    let own_objects = graph.all().filter(|node| graph.kind(*node).is_some_and(|kind| !kind.is_foreign));
    for node in own_objects.flat_map(|node| graph.edges(node)) {
        pointers[*node as usize] = pointers[*node as usize].saturating_add(1);
    }
    graph.all().map(|node| graph.references(node) == Some(pointers[node as usize])).collect()
}
