//! Finds the holder of a site's blocks: the last node that most of their retainer paths share.

use foldhash::{HashMap, HashSet};
use plateau_tracer::table::Origin;

use super::graph::Graph;
use super::naming::{Namer, PathElement};
use super::nodes::{NodeId, Role};
use super::onednn;
use super::python::{Collection, Shape};
use super::roots::Root;
use super::search::Search;
use crate::evidence::{Container, LengthProbe};

/// How many of a container's entries are followed to see whether another container has them too, and how far.
const SAMPLED_ENTRIES: usize = 8;
const ENTRY_DEPTH: usize = 3;
/// A node with more pointers than this is no part of one entry.
const MOST_FIELDS: usize = 64;

/// What tells one holder from another, from search to search.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    pub steps: Vec<PathElement>,
    pub is_own: bool,
    pub container: Container,
    pub cap: Option<u64>,
}

#[derive(Clone)]
pub(super) struct Dominator {
    pub identity: Identity,
    /// `None` where the root points to the blocks directly.
    pub node: Option<NodeId>,
    pub length: Option<LengthProbe>,
    /// The origin of the holder's own array or table.
    pub table: Option<Origin>,
}

/// The longest start that most of the paths have.
pub(super) fn common_start<T: PartialEq + Clone>(mut paths: Vec<&[T]>) -> Vec<T> {
    let (majority, mut start) = (paths.len() / 2 + 1, Vec::new());
    loop {
        let count = |step: &&T| paths.iter().filter(|path| path.get(start.len()) == Some(step)).count();
        let mut steps = paths.iter().filter_map(|path| path.get(start.len()));
        let Some(step) = steps.find(|step| count(step) >= majority).cloned() else { return start };
        paths.retain(|path| path.get(start.len()) == Some(&step));
        start.push(step);
    }
}

/// `None` if the paths part at a root or a namespace, which holds all sorts of things.
pub(super) fn of(graph: &Graph, namer: &mut Namer, paths: &[(&Root, Vec<NodeId>)]) -> Option<Dominator> {
    let mut shared = common_start(paths.iter().map(|(_, path)| &path[..]).collect());
    let (root, _) = paths.iter().find(|(_, path)| path.starts_with(&shared))?;
    if let Some(cache) = native_cache(graph, namer, paths) {
        return Some(cache);
    }
    // Each output is made by a cell of its own, so no site's paths part at `Out`.
    if matches!(root, Root::Outputs) {
        shared.truncate(1);
    }
    let is_through_python = shared.iter().any(|node| graph.object(*node).is_some());
    let mut description = None;
    if let Some(python) = graph.python.filter(|_| is_through_python) {
        // The native memory under an object is that object's own, as a list's array is.
        shared.truncate(shared.iter().rposition(|node| graph.object(*node).is_some())? + 1);
        let describe = |index: usize| python.describe(&graph.object(shared[index])?);
        let last = shared.len() - 1;
        // A cache or a queue stands for the container in which it has its entries. A dict of attributes may be between.
        let is_its_owner = |index: &usize| {
            let is_cachetools =
                graph.kind(shared[*index]).and_then(|kind| kind.collection) == Some(Collection::Cachetools);
            let entries = describe(*index).and_then(|owner| graph.containing(owner.length.object));
            is_cachetools && entries.is_some() && describe(last).is_some() || entries == Some(shared[last])
        };
        let owner = (last.saturating_sub(2)..last).find(is_its_owner).unwrap_or(last);
        description = describe(owner);
        shared.truncate(owner + 1);
    }
    let mut steps = match shared.is_empty() {
        true => {
            let of_root = Vec::from_iter(paths.iter().map(|(root, _)| namer.steps(root, &[])));
            common_start(of_root.iter().map(Vec::as_slice).collect())
        }
        false => namer.steps(root, &shared),
    };
    // A native block holds the others only if it points to some.
    let table = shared.last().filter(|node| !is_through_python && graph.role(**node) == Role::Native);
    let table = table.filter(|node| !graph.edges(**node).is_empty() && !steps.is_empty());
    steps.extend(table.and_then(|node| graph.origin(*node)).map(PathElement::Block));
    steps.dedup();

    let is_a_name = |step: &PathElement| !matches!(step, PathElement::Named(name) if !name.contains('`'));
    let is_in_a_library = namer.library_of(root).map(|file| file.contains(".so"));
    let is_direct = paths.iter().all(|(_, path)| path.len() == 1);
    let container = match &description {
        Some(description) => description.container,
        None if is_direct && is_in_a_library == Some(true) && !is_through_python => Container::StaticArray,
        None => Container::Other,
    };
    let is_own = match root {
        Root::Module { is_own, .. } => *is_own,
        Root::Frames | Root::Outputs => true,
        _ => is_in_a_library == Some(false),
    };
    let is_known = steps.iter().any(is_a_name) || container == Container::StaticArray && !steps.is_empty();
    let entries = description.as_ref().and_then(|found| graph.containing(found.length.object));
    // The edges of a list or a dict lead past its array, straight to its items.
    let own_table = |entries: NodeId| {
        let array = graph.containing(graph.python?.arrays(&graph.object(entries)?)[0]);
        array.or_else(|| graph.edges(entries).iter().copied().rfind(|node| graph.kind(*node).is_none()))
    };
    is_known.then(|| Dominator {
        table: entries.and_then(own_table).or(table.copied()).and_then(|table| graph.origin(table)),
        identity: Identity {
            steps,
            is_own,
            container,
            cap: description.as_ref().and_then(|found| found.cap),
        },
        node: shared.last().copied(),
        length: description.map(|found| found.length),
    })
}

/// A library's cache whose cap can be read, if most of the paths begin in one.
fn native_cache(graph: &Graph, namer: &mut Namer, paths: &[(&Root, Vec<NodeId>)]) -> Option<Dominator> {
    let is_the_cache =
        |step: &PathElement| matches!(step, PathElement::Named(name) if name.contains(onednn::CACHE));
    let starts = paths.iter().map(|(root, _)| (*root, namer.steps(root, &[])));
    let mut in_cache = Vec::from_iter(starts.filter(|(_, steps)| steps.iter().any(is_the_cache)));
    (2 * in_cache.len() > paths.len()).then_some(())?;
    let (root, steps) = in_cache.pop()?;
    let (cap, length) = onednn::describe(graph.memory, root)?;
    let identity = Identity { steps, is_own: false, container: Container::Cache, cap: Some(cap) };
    Some(Dominator { identity, node: None, length: Some(length), table: None })
}

/// The pairs of holders that have the same entries, as a set of tasks and the event loop's weak set of them do.
pub(super) fn with_same_entries<'a>(
    graph: &Graph,
    search: &Search,
    holders: impl Iterator<Item = &'a Dominator>,
) -> Vec<[Identity; 2]> {
    let container =
        |holder: &'a Dominator| Some((graph.containing(holder.length?.object)?, &holder.identity));
    let containers: HashMap<NodeId, &Identity> = holders.filter_map(container).collect();
    let held_by = |node: NodeId| search.path_back(node).skip(1).find(|parent| graph.kind(*parent).is_some());
    let mut pairs = Vec::new();
    for (&container, &identity) in &containers {
        let entries = some_entries(graph, container);
        let mut shared: HashMap<NodeId, HashSet<NodeId>> = HashMap::default();
        for part in entries.iter().flat_map(|entry| parts_of(graph, *entry)) {
            let other = held_by(part).filter(|other| *other != container && containers.contains_key(other));
            other.inspect(|other| _ = shared.entry(*other).or_default().insert(part));
        }
        // A weak entry lasts as long as its referent, however deep in another holder's entry that is.
        for referent in entries.iter().filter_map(|entry| graph.referent(*entry)) {
            let other = search.path_back(referent).skip(1).find(|parent| containers.contains_key(parent));
            let other = other.filter(|other| *other != container);
            other.inspect(|other| _ = shared.entry(*other).or_default().insert(referent));
        }
        // A dict's entries are its keys and its values, and one of the two is enough.
        let others =
            shared.into_iter().filter(|(_, parts)| parts.len() > 1 && 3 * parts.len() >= entries.len());
        pairs.extend(others.map(|(other, _)| [identity.clone(), containers[&other].clone()]));
    }
    pairs
}

/// Its last few. A set or a deque has them in a native block of its own.
fn some_entries(graph: &Graph, container: NodeId) -> Vec<NodeId> {
    let direct = graph.edges(container).iter().rev();
    let tables = direct.clone().filter(|node| graph.role(**node) == Role::Native);
    let in_tables = tables.flat_map(|table| graph.edges(*table).iter().rev());
    let is_an_entry = |node: &NodeId| graph.kind(*node).is_some_and(|kind| kind.shape != Shape::Type);
    direct.chain(in_tables).copied().filter(is_an_entry).take(SAMPLED_ENTRIES).collect()
}

/// An entry, and the objects that it leads to in a few steps, by weak references too.
fn parts_of(graph: &Graph, entry: NodeId) -> Vec<NodeId> {
    let is_a_part = |node: &NodeId| {
        let is_code = |shape| [Shape::Type, Shape::Module, Shape::Function, Shape::Code].contains(&shape);
        graph.kind(*node).is_some_and(|kind| !is_code(kind.shape)) && graph.edges(*node).len() <= MOST_FIELDS
    };
    let (mut parts, mut done) = (vec![entry], 0);
    for _ in 0..ENTRY_DEPTH {
        let next = parts[done..]
            .iter()
            .flat_map(|node| graph.edges(*node).iter().copied().chain(graph.referent(*node)));
        let next = Vec::from_iter(next.filter(is_a_part).take(MOST_FIELDS * MOST_FIELDS));
        done = parts.len();
        parts.extend(next);
    }
    parts
}
