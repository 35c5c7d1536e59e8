//! A path through the graph, in the program's own names.
//!
//! Only the names of types, and those that the program's code uses, are read. Any other key is the user's data.

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use plateau_tracer::table::Origin;

use super::frames::Variable;
use super::graph::Graph;
use super::nodes::{NodeId, Role};
use super::python::{Object, Python, Shape, is_interpreter};
use super::roots::Root;
use crate::sensors::symbols;

/// Of a longer path, such as one down a linked list, the start says all.
const MAX_NODES: usize = 48;
const MAX_GLOBALS: usize = 3;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum PathElement {
    Named(String),
    /// A native block, which is known by the line that allocated it.
    Block(Origin),
}

pub(super) struct Namer<'a> {
    graph: &'a Graph<'a>,
    /// Many paths share their start.
    attributes: HashMap<(NodeId, NodeId), Option<String>>,
    globals: HashMap<usize, String>,
    /// The addresses of the strings that code uses as names.
    names_in_code: HashSet<usize>,
}

fn is_identifier(name: &str) -> bool {
    name.len() <= 80
        && name.starts_with(|first: char| !first.is_numeric())
        && name.chars().all(|character| character.is_alphanumeric() || character == '_')
}

fn describe(Variable { name, function, file }: Variable, relation: &str) -> String {
    format!("`{name}`, {relation} {function} in {}", file.rsplit('/').next().unwrap_or_default())
}

fn type_name(python: &Python, object: &Object) -> String {
    match object.kind.name.as_str() {
        _ if object.kind.shape == Shape::Type => format!("class {}", python.name_of_type(object)),
        "functools._lru_cache_wrapper" => "functools.cache or lru_cache".into(),
        name => name.into(),
    }
}

impl<'a> Namer<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut names_in_code = HashSet::new();
        let code = graph
            .all()
            .filter(|node| graph.kind(*node).is_some_and(|kind| kind.shape == Shape::Code))
            .filter_map(|node| graph.object(node));
        if let Some(python) = &graph.python {
            let mut offset = None;
            for code in code {
                offset = offset.or_else(|| Some(python.field(&code, "co_names")? - code.address));
                let names =
                    offset.and_then(|offset| python.object_at(python.memory.word(code.address + offset)));
                names.inspect(|names| {
                    python.memory.scan(python.items(names), |_, name| _ = names_in_code.insert(name))
                });
            }
        }
        Self { graph, attributes: HashMap::new(), globals: HashMap::new(), names_in_code }
    }

    /// The root, and each holder from there. The last node is left out unless it is a Python object.
    pub fn steps(&mut self, root: &Root, path: &[NodeId]) -> Vec<PathElement> {
        let (first, is_a_node) = match root {
            Root::Subject => ("the subject".into(), false),
            Root::Outputs => ("`Out`, the outputs of the notebook's cells".into(), true),
            Root::Module { name: module, .. } => {
                let module = if module == "__main__" { "the main module" } else { module };
                let name = path
                    .get(1)
                    .and_then(|next| self.attribute(path[0], *next).or_else(|| self.global(path[0], *next)));
                (
                    name.map_or(format!("the globals of {module}"), |name| {
                        format!("`{name}`, a global of {module}")
                    }),
                    true,
                )
            }
            Root::Frames => {
                let local = path.get(1).and_then(|next| self.local(path[0], *next));
                (local.unwrap_or("a function that is running".into()), true)
            }
            // One of several may be a stale copy, and it cannot be told which.
            Root::Global(addresses) => {
                let name = |address: &usize| {
                    self.globals
                        .entry(*address)
                        .or_insert_with(|| symbols::name_global(self.graph.memory, *address))
                        .clone()
                };
                let mut names = Vec::from_iter(addresses.iter().take(MAX_GLOBALS).map(name));
                names.dedup();
                (names.join(", or "), false)
            }
            Root::ThreadLocal => ("a thread-local variable".into(), false),
            Root::Stack | Root::Doubtful => ("a thread's stack or thread-local variables".into(), false),
        };
        let mut steps = vec![PathElement::Named(first)];
        // The native memory under the last of Python's objects is that object's own business.
        let last_object =
            path.iter().rposition(|node| self.graph.object(*node).is_some()).filter(|index| *index > 0);
        for index in usize::from(is_a_node)..last_object.map_or(path.len(), |last| last + 1).min(MAX_NODES) {
            // The name by which the root holds this is in the first step.
            let before = if is_a_node && index == 1 { &[] } else { &path[..index] };
            // Between two objects, native blocks are the first one's own, as a deque's are.
            if last_object.is_some()
                && self.graph.object(path[index]).is_none()
                && path[..index].iter().any(|node| self.graph.object(*node).is_some())
            {
                continue;
            }
            steps.extend(self.step(before, path[index], index + 1 == path.len()));
        }
        // What a running function holds is kept by that, whatever keeps its thread.
        let is_local =
            |step: &PathElement| matches!(step, PathElement::Named(name) if name.contains("`, a local of "));
        let is_native = !matches!(root, Root::Module { .. } | Root::Outputs);
        let has_object = path.iter().any(|node| self.graph.object(*node).is_some());
        match steps.iter().rposition(is_local).filter(|_| is_native) {
            // A stack holds Python's objects only in passing, so their real holder was missed.
            None if matches!(root, Root::Stack) && has_object => Vec::new(),
            // So it was if only the interpreter's own state leads to them, since that leads to everything.
            None if self.library_of(root).is_some_and(is_interpreter) => Vec::new(),
            first => steps.split_off(first.unwrap_or(0)),
        }
    }

    /// The file of the program or library that has a root among its globals.
    pub fn library_of(&self, root: &Root) -> Option<&'a str> {
        let Root::Global(addresses) = root else { return None };
        self.graph.memory.mappings.library_of_global(addresses[0])
    }

    fn step(&mut self, before: &[NodeId], node: NodeId, is_last: bool) -> Vec<PathElement> {
        let graph = self.graph;
        let Some((python, object)) = graph.python.zip(graph.object(node)) else {
            let is_holder = !is_last && graph.role(node) == Role::Native;
            return Vec::from_iter(graph.origin(node).filter(|_| is_holder).map(PathElement::Block));
        };
        let back = |count: usize| graph.object(*before.iter().nth_back(count)?);
        let is_namespace = |owner: Option<Object>, dict: Object| {
            owner.is_some_and(|owner| python.namespace(&owner) == dict.address)
        };
        let is_closure = object.kind.shape == Shape::Tuple
            && back(0)
                .and_then(|function| python.field(&function, "__closure__"))
                .is_some_and(|field| python.memory.word(field) == object.address);
        if !is_last && (is_namespace(back(0), object) || is_closure || object.kind.shape == Shape::CacheLink)
        {
            return Vec::new();
        }
        let kind = type_name(python, &object);
        let Some(&holder) = before.last() else { return vec![PathElement::Named(kind)] };
        let enclosed = back(1)
            .filter(|function| function.kind.shape == Shape::Function)
            .and_then(|function| python.enclosed(&function, object.address));
        if let Some(variable) = enclosed
            .map(|variable| describe(variable, "in the closure of"))
            .or_else(|| self.local(holder, node))
        {
            return [variable]
                .into_iter()
                .chain((object.kind.shape != Shape::Cell).then_some(kind))
                .map(PathElement::Named)
                .collect();
        }
        let has_names =
            back(0).is_some_and(|holder| holder.kind.shape != Shape::Dict || is_namespace(back(1), holder));
        let attribute = has_names.then(|| self.attribute(holder, node)).flatten();
        vec![PathElement::Named(attribute.map_or(kind.clone(), |name| format!("`.{name}`: {kind}")))]
    }

    /// The name by which a namespace or an instance holds a node.
    fn attribute(&mut self, holder: NodeId, node: NodeId) -> Option<String> {
        let (python, object, address) =
            (self.graph.python?, &self.graph.object(holder)?, self.graph.object(node)?.address);
        let find = || {
            let mut name = None;
            python.entries(object, |key, value| {
                // The interpreter's own names are in its file.
                let is_built_in =
                    || python.memory.mappings.containing(key).is_some_and(|mapping| mapping.path.is_some());
                if value == address && name.is_none() && (self.names_in_code.contains(&key) || is_built_in())
                {
                    name = python.text(key);
                }
            });
            let is_it = |(_, offset): &(String, usize)| {
                python.memory.word(object.address.wrapping_add(*offset)) == address
            };
            name.or_else(|| python.members(object.kind).find(is_it).map(|(name, _)| name))
                .filter(|name| is_identifier(name))
        };
        self.attributes.entry((holder, node)).or_insert_with(find).clone()
    }

    /// The name of a global that only its module's own code used, which is freed once it has run.
    fn global(&self, namespace: NodeId, node: NodeId) -> Option<String> {
        let (python, address, mut name) = (self.graph.python?, self.graph.object(node)?.address, None);
        python.entries(&self.graph.object(namespace)?, |key, value| {
            if value == address && name.is_none() {
                name = python.text(key).filter(|name| python.is_interned(key) && is_identifier(name));
            }
        });
        name
    }

    /// The variable by which a frame holds a node. Frames are in a thread's stack, a generator or a frame object.
    fn local(&self, holder: NodeId, node: NodeId) -> Option<String> {
        let (graph, python) = (self.graph, self.graph.python?);
        let has_frames = match graph.kind(holder) {
            Some(kind) => {
                ["frame", "generator", "coroutine", "async_generator"].contains(&kind.name.as_str())
            }
            None => graph.role(holder) == Role::Frames,
        };
        let (addresses, mut variable) = (has_frames.then(|| graph.addresses(holder))?, None);
        graph.memory.scan(addresses.clone(), |slot, word| {
            if variable.is_none() && graph.target(word) == Some(node) {
                variable = python.local(slot, addresses.start);
            }
        });
        variable.map(|variable| describe(variable, "a local of"))
    }
}
