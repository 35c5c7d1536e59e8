//! What has become of each node. For those that no root leads to, Python's counts of references tell more.

use super::graph::Graph;
use super::nodes::{NodeId, Role};
use super::python::{Shape, is_interpreter};
use super::roots::Root;
use super::search::{Reach, Search};

const LARGE_BUFFER: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Fate {
    Held,
    Unknown,
    Lost,
    /// It is, or belongs to, a Python object that has more references than there are pointers to it.
    LostReference,
    /// Python objects that only hold each other, and that the collector will not free.
    Cycle,
    /// It will be freed when the collector next goes through the whole heap.
    Garbage,
    /// Only garbage points to it, and it goes with that only if a finalizer frees it.
    Unowned,
}

pub(super) fn of_all(graph: &Graph, search: &Search, is_collector_on: bool) -> Vec<Fate> {
    let plain = |node| match search.reach_of(node) {
        Reach::Firm | Reach::FromStack => Fate::Held,
        Reach::Doubtful => Fate::Unknown,
        Reach::None => Fate::Lost,
    };
    let mut fates = Fates { graph, fates: graph.all().map(plain).collect() };
    if graph.python.is_some() {
        // A reference from a native block that is lost is lost too, and no collector would see it.
        let lost = fates.with_outside_references(Fate::Lost, |_| true);
        fates.spread(lost, Fate::Lost, Fate::LostReference);
        fates.spread(fates.objects(Fate::Lost, |_| true), Fate::Lost, Fate::Cycle);
        if is_collector_on {
            let spare = graph.all().filter(|node| is_spare(graph, search, *node));
            garbage(graph, search)
                .chain(spare.map(|node| (node, Fate::Garbage)))
                .for_each(|(node, fate)| fates.fates[node as usize] = fate);
        }
        // Bindings keep a GPU's addresses in Python's integers, which do not look like pointers.
        fates.spread(
            graph.all().filter(|node| graph.role(*node) == Role::OnGpu).collect(),
            Fate::Lost,
            Fate::Unknown,
        );
    }
    fates.fates
}

struct Fates<'a> {
    graph: &'a Graph<'a>,
    fates: Vec<Fate>,
}

impl Fates<'_> {
    /// `counts` is asked whether the collector looks into an object.
    fn objects(&self, fate: Fate, counts: fn(bool) -> bool) -> Vec<NodeId> {
        let is_it = |node: &NodeId| self.graph.kind(*node).is_some_and(|kind| counts(kind.is_collected()));
        self.graph.all().filter(|node| self.fates[*node as usize] == fate).filter(is_it).collect()
    }

    /// Those of these objects that have more references than the others have pointers to them. A set's table and a
    /// deque's blocks count as part of their object. So do an extension's tables, but only for strings and numbers: it may
    /// know other objects without owning them.
    fn with_outside_references(&self, fate: Fate, counts: fn(bool) -> bool) -> Vec<NodeId> {
        let (graph, mut objects) = (self.graph, self.objects(fate, counts));
        let mut pointers = vec![0u16; if objects.is_empty() { 0 } else { self.fates.len() }];
        for &object in &objects {
            let (is_foreign, mut pending) =
                (graph.kind(object).is_some_and(|kind| kind.is_foreign), vec![object]);
            while let Some(node) = pending.pop() {
                for &next in graph.edges(node).iter().filter(|next| self.fates[**next as usize] == fate) {
                    let count = &mut pointers[next as usize];
                    let is_a_container = graph
                        .kind(next)
                        .is_some_and(|kind| ![Shape::Text, Shape::Plain].contains(&kind.shape));
                    if node == object || !is_foreign || !is_a_container {
                        pending.extend((*count == 0 && graph.role(next) == Role::Native).then_some(next));
                        *count = count.saturating_add(1);
                    }
                }
            }
        }
        objects.retain(|node| {
            graph.references(*node).is_none_or(|references| references > pointers[*node as usize])
        });
        objects
    }

    /// Changes the fate of these nodes, and of all that they lead to through nodes of that fate.
    fn spread(&mut self, mut pending: Vec<NodeId>, old: Fate, new: Fate) {
        while let Some(node) = pending.pop() {
            if self.fates[node as usize] == old {
                self.fates[node as usize] = new;
                pending
                    .extend(self.graph.edges(node).iter().filter(|next| self.fates[**next as usize] == old));
            }
        }
    }
}

/// Whether it is on one of the interpreter's short lists of dead objects to use again, which a full collection empties.
fn is_spare(graph: &Graph, search: &Search, node: NodeId) -> bool {
    const LONGEST_LIST: usize = 256;
    let mut path =
        search.path_back(node).take(LONGEST_LIST).take_while(|node| graph.role(*node) == Role::Native);
    let is_interpreters =
        |address: &usize| graph.memory.mappings.library_of_global(*address).is_some_and(is_interpreter);
    let is_from_a_global = |node| matches!(search.root_at(node), Some(Root::Global(addresses)) if addresses.iter().all(is_interpreters));
    graph.role(node) == Role::Native && path.any(is_from_a_global) && graph.is_pooled(node)
}

/// Does on the graph what the collector would, among the nodes that nothing holds firmly. Counts of references show which
/// of those are really in use, whatever stale pointers there are.
fn garbage(graph: &Graph, search: &Search) -> impl Iterator<Item = (NodeId, Fate)> {
    let fate = |node| if search.reach_of(node) == Reach::Firm { Fate::Held } else { Fate::Cycle };
    let mut fates = Fates { graph, fates: graph.all().map(fate).collect() };
    fates.spread(fates.with_outside_references(Fate::Cycle, |_| true), Fate::Cycle, Fate::Held);

    // It sees no reference from an object that it does not look into, such as a NumPy array, so a cycle through one stays.
    // What hangs from a cycle that goes, goes with it.
    let mut seen = Fates { graph, fates: fates.fates.clone() };
    seen.spread(
        seen.with_outside_references(Fate::Cycle, |is_collected| is_collected),
        Fate::Cycle,
        Fate::Held,
    );
    fates.spread(seen.objects(Fate::Cycle, |is_collected| is_collected), Fate::Cycle, Fate::Garbage);

    // Some stale pointer or other points into many a large buffer. One that no other object has is the garbage's own.
    let is_stray = |node: &&NodeId| {
        graph.role(**node) == Role::Native
            && graph.addresses(**node).len() >= LARGE_BUFFER
            && search.path_back(**node).nth(1).is_none_or(|holder| graph.kind(holder).is_none())
    };
    for &buffer in
        fates.objects(Fate::Garbage, |_| true).into_iter().flat_map(|node| graph.edges(node)).filter(is_stray)
    {
        Some(&mut fates.fates[buffer as usize])
            .filter(|fate| **fate == Fate::Held)
            .into_iter()
            .for_each(|fate| *fate = Fate::Garbage);
    }

    // ctypes frees nothing that it points to, so that may be a leak whatever becomes of the pointer.
    let of_ctypes = graph.all().filter(|node| graph.kind(*node).is_some_and(|kind| kind.is_of_ctypes));
    let is_native = |node: &NodeId| graph.role(*node) == Role::Native && !graph.is_pooled(*node);
    let mut pending = Vec::from_iter(of_ctypes.flat_map(|node| graph.edges(node)).copied());
    while let Some(node) = pending.pop() {
        if fates.fates[node as usize] == Fate::Garbage && is_native(&node) {
            fates.fates[node as usize] = Fate::Unowned;
            pending.extend(graph.edges(node));
        }
    }

    // A weak reference is usually dropped with what it refers to.
    let is_garbage = |node: NodeId| fates.fates[node as usize] == Fate::Garbage;
    let weak = Vec::from_iter(graph.all().filter(|node| graph.referent(*node).is_some_and(is_garbage)));
    weak.into_iter().for_each(|node| fates.fates[node as usize] = Fate::Garbage);
    graph.all().zip(fates.fates).filter(|(_, fate)| matches!(fate, Fate::Garbage | Fate::Unowned))
}
