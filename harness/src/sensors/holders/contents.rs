//! Counts all the blocks of some sites: the objects by type, and the bytes that a holder's cap does not bound.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use plateau_tracer::Table;
use plateau_tracer::table::{Block, Origin};

use super::fates::Fate;
use super::graph::Graph;
use super::nodes::NodeId;
use super::python::{Collection, Shape};
use super::search::Search;
use crate::sensors::census::Key;

/// The most wrappers around a task's own coroutine that are looked through.
const WRAPPERS: usize = 2;
/// A block belongs to an entry from the start if it is made within one part in this many of the site's whole time.
const ENTRY_TIME: u64 = 4;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum ObjectType {
    Named(String),
    /// The future that a task waits for was made on the line that awaits it.
    Task {
        coroutine: String,
        awaits: Option<Origin>,
    },
}

#[derive(Clone, Default)]
pub(super) struct Counts {
    pub blocks: u64,
    pub objects: HashMap<ObjectType, u64>,
    pub bytes_outside_cap: u64,
}

/// A site whose holder has a cap.
pub(super) struct Capped {
    pub holder: NodeId,
    /// The objects between the holder and its entries.
    pub own_parts: Vec<NodeId>,
    /// The births of the blocks that have lasted. Earlier ones may be start-up's, and later ones in flight.
    pub births: RangeInclusive<u64>,
}

impl Capped {
    pub fn new(graph: &Graph, holder: NodeId, births: RangeInclusive<u64>) -> Self {
        let mut own_parts = Vec::new();
        let is_a_deque = |collection| collection == Some(Collection::Deque);
        if let Some((python, object)) =
            graph.python.zip(graph.object(holder)).filter(|(_, object)| !is_a_deque(object.kind.collection))
        {
            let is_a_container =
                |node: &NodeId| graph.kind(*node).is_some_and(|kind| kind.collection.is_some());
            let namespace = graph.target(python.namespace(&object));
            let fields = [holder].into_iter().chain(namespace).flat_map(|node| graph.edges(node));
            own_parts.extend(fields.copied().filter(is_a_container));
        }
        Self { holder, own_parts, births }
    }
}

/// Where a node is, going by its path from a root.
#[derive(Clone, Copy)]
enum Place {
    Outside,
    /// It is the holder, or lies between the holder and its entries.
    InHolder,
    InEntry(NodeId),
}

/// The places of the nodes that paths have led through, by holder. A deque's paths are as long as its chain of blocks.
type Places = HashMap<(NodeId, NodeId), Place>;

pub(super) struct Counter<'a> {
    pub graph: &'a Graph<'a>,
    pub search: &'a Search,
    pub table: &'a Table,
    pub fates: &'a [Fate],
}

impl Counter<'_> {
    pub fn count(&self, sites: &HashMap<Key, Option<Capped>>) -> HashMap<Key, Counts> {
        let mut counts: HashMap<Key, Counts> = HashMap::default();
        let mut by_type_number: HashMap<(Key, u16), u64> = HashMap::default();
        let mut places = Places::default();
        for block in self.table.blocks.live() {
            let key = Key::of(&block);
            let Some(capped) = sites.get(&key) else { continue };
            let node = self.graph.containing(block.address);
            let Some(node) = node.filter(|node| self.fates[*node as usize] != Fate::Garbage) else {
                continue;
            };
            let site = counts.entry(key).or_default();
            site.blocks += 1;
            if capped.as_ref().is_some_and(|capped| self.is_outside(capped, &block, node, &mut places)) {
                site.bytes_outside_cap += block.size as u64;
            }
            match (self.task(node), self.graph.kind(node)) {
                (Some(task), _) => *site.objects.entry(task).or_default() += 1,
                (None, Some(kind)) => *by_type_number.entry((key, kind.number)).or_default() += 1,
                (None, None) => {}
            }
        }
        for ((key, number), count) in by_type_number {
            if let Some(kind) = self.graph.python.and_then(|python| python.numbered_type(number)) {
                let objects = &mut counts.entry(key).or_default().objects;
                *objects.entry(ObjectType::Named(kind.name.clone())).or_default() += count;
            }
        }
        counts
    }

    fn is_outside(&self, capped: &Capped, block: &Block, node: NodeId, places: &mut Places) -> bool {
        let patience = (capped.births.end() - capped.births.start()) / ENTRY_TIME;
        capped.births.contains(&block.birth)
            && match self.place(capped, node, places) {
                Place::Outside => true,
                Place::InHolder => false,
                Place::InEntry(entry) => {
                    self.birth(entry).is_some_and(|birth| block.birth > birth + patience)
                }
            }
    }

    fn place(
        &self,
        &Capped { holder, ref own_parts, .. }: &Capped,
        node: NodeId,
        places: &mut Places,
    ) -> Place {
        let (mut unplaced, mut place) = (Vec::new(), Place::Outside);
        for step in self.search.path_back(node) {
            if let Some(known) = (step == holder).then_some(&Place::InHolder).or(places.get(&(holder, step)))
            {
                place = *known;
                break;
            }
            unplaced.push(step);
        }
        for step in unplaced.into_iter().rev() {
            // The dict or the deque in which a cache or a queue has its entries is as old as the holder, and is no entry.
            // Nor does a tuple date one: nothing can be added to it, and CPython reuses those that it has freed.
            if matches!(place, Place::InHolder)
                && self.graph.kind(step).is_some_and(|kind| kind.shape != Shape::Tuple)
                && !own_parts.contains(&step)
            {
                place = Place::InEntry(step);
            }
            places.extend((step != node).then_some(((holder, step), place)));
        }
        place
    }

    /// 0 for a block from before the tracer, and `None` for one that has been freed since the search began.
    fn birth(&self, node: NodeId) -> Option<u64> {
        let birth = self.table.blocks.find(self.graph.addresses(node).start).map(|(_, block)| block.birth);
        birth.or((node >= self.graph.traced).then_some(0))
    }

    fn task(&self, node: NodeId) -> Option<ObjectType> {
        let graph = self.graph;
        graph.kind(node).filter(|kind| kind.collection == Some(Collection::Task))?;
        let field = |of: NodeId, is_it: &dyn Fn(&str, Shape) -> bool| {
            graph
                .edges(of)
                .iter()
                .copied()
                .find(|node| graph.kind(*node).is_some_and(|kind| is_it(&kind.name, kind.shape)))
        };
        // A coroutine's first string is its name. A private one is a library's wrapper, and the one that it awaits says more.
        let name = |coroutine| {
            graph.python?.text(graph.object(field(coroutine, &|_, shape| shape == Shape::Text)?)?.address)
        };
        let awaited = |of: &NodeId| field(*of, &|name, _| name == "coroutine");
        let names = Vec::from_iter(
            std::iter::successors(awaited(&node), awaited).take(WRAPPERS + 1).filter_map(name),
        );
        let future = field(node, &|name, _| name.ends_with("Future") || name.ends_with("Task"));
        Some(ObjectType::Task {
            coroutine: names.iter().find(|name| !name.starts_with('_')).or(names.first())?.clone(),
            awaits: future.and_then(|future| graph.origin(future)),
        })
    }
}
