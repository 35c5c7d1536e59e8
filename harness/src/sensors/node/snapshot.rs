//! Which old objects hold the objects that are new in a V8 heap snapshot.
//!
//! A snapshot does not say when or where an object was made. But its ids rise, so a second one tells what is new since the first.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::evidence::Code;
use crate::sensors::code;

/// Of a longer path, such as one down a linked list, the start says all.
const MOST_STEPS: usize = 8;

/// What is known of the program's code.
pub(super) struct Scripts {
    /// By V8's id of each.
    pub files: HashMap<u64, String>,
    /// Every word in them. The name of any other property may be the user's data.
    pub names: HashSet<String>,
}

/// What one holder has gained.
#[derive(Debug, Clone, Default)]
pub(super) struct Gain {
    pub steps: Vec<String>,
    pub is_own: bool,
    /// In V8's heap, and in the contents of buffers, which `malloc` has.
    pub object_bytes: u64,
    pub buffer_bytes: u64,
    pub objects: BTreeMap<String, u64>,
}

pub(super) enum Snapshot {
    First { last_id: u64 },
    Second(Vec<Gain>),
}

#[derive(Deserialize)]
struct Header {
    meta: Meta,
}

/// The names of each record's fields. The first field is a type, whose names come first among the `types`.
#[derive(Deserialize)]
struct Meta {
    node_fields: Vec<String>,
    node_types: Vec<serde_json::Value>,
    edge_types: Vec<serde_json::Value>,
    location_fields: Vec<String>,
}

#[derive(Deserialize)]
struct Heap<'a> {
    snapshot: Header,
    /// Each starts with its type, name, id, size and number of edges.
    nodes: Vec<u64>,
    /// Each is a type, a name or an index, and the place of its target in `nodes`.
    edges: Vec<u32>,
    /// Each starts with the place of a function in `nodes`, and the id of its script.
    locations: Vec<u64>,
    /// These include the program's own strings, and only names are decoded.
    #[serde(borrow)]
    strings: Vec<&'a RawValue>,
    /// The place of each node's first edge.
    #[serde(skip)]
    edge_starts: Vec<usize>,
}

impl Heap<'_> {
    fn node(&self, node: usize) -> &[u64] {
        let width = self.snapshot.meta.node_fields.len();
        &self.nodes[node * width..][..width]
    }

    fn count(&self) -> usize {
        self.nodes.len() / self.snapshot.meta.node_fields.len()
    }

    fn kind(&self, node: usize) -> &str {
        self.snapshot.meta.node_types[0][self.node(node)[0] as usize].as_str().unwrap_or_default()
    }

    fn text(&self, index: u64) -> String {
        serde_json::from_str(self.strings[index as usize].get()).unwrap_or_default()
    }

    /// The name of a string is its contents, so only that of an object, which is its constructor's, is read.
    fn type_name(&self, node: usize) -> Option<String> {
        match self.kind(node) {
            "object" => Some(self.text(self.node(node)[1])).filter(|name| !name.starts_with("system /")),
            "closure" => Some("Function".into()),
            "string" | "concatenated string" | "sliced string" => Some("String".into()),
            _ => None,
        }
    }

    /// Each with its type, its name or index, and its target.
    fn edges_of(&self, node: usize) -> impl Iterator<Item = (&str, u64, usize)> {
        let Meta { edge_types, node_fields, .. } = &self.snapshot.meta;
        self.edges[self.edge_starts[node]..self.edge_starts[node + 1]].chunks_exact(3).map(|edge| {
            let kind = edge_types[0][edge[0] as usize].as_str().unwrap_or_default();
            (kind, edge[1].into(), edge[2] as usize / node_fields.len())
        })
    }

    /// The script of each scope that a function closes over.
    fn scripts_of_scopes(&self) -> HashMap<usize, u64> {
        let field = |node: usize, name: &str| {
            let mut edges = self.edges_of(node);
            edges
                .find(|(kind, index, _)| *kind == "internal" && self.text(*index) == name)
                .map(|(.., target)| target)
        };
        let mut scripts = HashMap::new();
        for location in self.locations.chunks_exact(self.snapshot.meta.location_fields.len().max(2)) {
            let function = location[0] as usize / self.snapshot.meta.node_fields.len();
            let mut scope = Some(function)
                .filter(|node| self.kind(*node) == "closure")
                .and_then(|node| field(node, "context"));
            while let Some(inner) = scope.filter(|scope| !scripts.contains_key(scope)) {
                scripts.insert(inner, location[1]);
                scope = field(inner, "previous");
            }
        }
        scripts
    }

    /// Native objects are numbered apart, and anew in each snapshot.
    fn lasting_id(&self, node: usize) -> Option<u64> {
        (!["native", "synthetic"].contains(&self.kind(node))).then(|| self.node(node)[2])
    }
}

impl Snapshot {
    pub fn first(json: &[u8]) -> Option<Self> {
        let heap = parse(json)?;
        Some(Self::First { last_id: (0..heap.count()).filter_map(|node| heap.lasting_id(node)).max()? })
    }

    pub fn second(json: &[u8], last_id: u64, scripts: &Scripts) -> Option<Self> {
        let heap = parse(json)?;
        let (script_of, paths) = (heap.scripts_of_scopes(), vec![Gain::default()]);
        Some(Self::Second(
            Walk { heap: &heap, scripts, last_id, script_of, paths, numbers: HashMap::new() }.run(),
        ))
    }
}

fn parse(json: &[u8]) -> Option<Heap<'_>> {
    let is_known = |heap: &Heap| {
        heap.snapshot.meta.node_fields.iter().take(5).eq(["type", "name", "id", "self_size", "edge_count"])
    };
    let mut heap = serde_json::from_slice(json).ok().filter(is_known)?;
    let mut starts = vec![0];
    (0..heap.count()).for_each(|node| starts.push(starts[node] + 3 * heap.node(node)[4] as usize));
    heap.edge_starts = starts;
    Some(heap)
}

/// How a node was reached.
#[derive(Clone, Copy, Default)]
struct Visit {
    node: usize,
    /// The number of its own path if it is old, and otherwise that of its holder.
    path: usize,
    is_new: bool,
}

struct Walk<'a> {
    heap: &'a Heap<'a>,
    scripts: &'a Scripts,
    last_id: u64,
    script_of: HashMap<usize, u64>,
    /// Paths that read the same are one, so the entries of a container that each grow a little add up.
    paths: Vec<Gain>,
    numbers: HashMap<(usize, String), usize>,
}

impl Walk<'_> {
    /// Breadth first from the root. Stacks and compiled code hold for a moment what a variable holds for good, so they come last.
    fn run(mut self) -> Vec<Gain> {
        let heap = self.heap;

        let mut is_reached = vec![false; heap.count()];
        let (mut queue, mut later) = (VecDeque::from([Visit::default()]), VecDeque::new());
        while let Some(from) = queue.pop_front().or_else(|| later.pop_front()) {
            for (kind, name, node) in heap.edges_of(from.node) {
                if kind == "weak" || std::mem::replace(&mut is_reached[node], true) {
                    continue;
                }
                let visit = self.visit(from, kind, name, node);
                let is_fleeting = match heap.kind(node) {
                    "synthetic" => {
                        ["(Stack roots)", "(Handle scope)"].contains(&heap.text(heap.node(node)[1]).as_str())
                    }
                    kind => ["code", "object shape"].contains(&kind),
                };
                if is_fleeting { &mut later } else { &mut queue }.push_back(visit);
            }
        }
        self.paths.retain(|gain| !gain.steps.is_empty() && gain.object_bytes + gain.buffer_bytes > 0);
        self.paths
    }

    fn visit(&mut self, from: Visit, edge: &str, edge_name: u64, node: usize) -> Visit {
        let heap = self.heap;
        let is_new = heap.lasting_id(node).map_or(from.is_new, |id| id > self.last_id);
        let path = if from.is_new { from.path } else { self.extend(from, edge, edge_name, node, is_new) };
        // Compiled code is no part of what the program keeps.
        if is_new && heap.kind(node) != "code" {
            let gain = &mut self.paths[path];
            let is_buffer = heap.kind(node) == "native";
            *if is_buffer { &mut gain.buffer_bytes } else { &mut gain.object_bytes } += heap.node(node)[3];
            heap.type_name(node).into_iter().for_each(|name| *gain.objects.entry(name).or_default() += 1);
        }
        Visit { node, path, is_new }
    }

    /// The path to a node that an old one points to. A variable starts a path, since the user knows it by name.
    fn extend(&mut self, from: Visit, edge: &str, edge_name: u64, node: usize, is_new: bool) -> usize {
        let heap = self.heap;
        let Some(kind) = heap.type_name(node).filter(|_| is_new || heap.node(node)[4] > 0) else {
            return from.path;
        };
        let property = (edge == "property")
            .then(|| heap.text(edge_name))
            .filter(|name| self.scripts.names.contains(name));
        let is_of_the_global_object =
            || heap.type_name(from.node).is_some_and(|name| name.starts_with("global"));
        let (variable, is_own) = match property {
            _ if edge == "context" => {
                let file = self.script_of.get(&from.node).and_then(|script| self.scripts.files.get(script));
                let place = file.and_then(|file| file.rsplit('/').next()).unwrap_or("a closure");
                let is_own = file.is_some_and(|file| code::of_javascript(file) == Code::Own);
                (format!("`{}`, a variable of {place}", heap.text(edge_name)), is_own)
            }
            Some(name) if is_of_the_global_object() => (format!("`{name}`, a global"), true),
            _ if from.path == 0 && heap.kind(from.node) == "synthetic" && !is_new => {
                let is_running = heap.text(heap.node(from.node)[1]) == "(Stack roots)";
                ((if is_running { "a function that is running" } else { "Node.js" }).into(), is_running)
            }
            _ if is_new || from.path == 0 => return from.path,
            Some(name) => return self.add_step(from.path, format!("`.{name}`: {kind}")),
            None => return self.add_step(from.path, kind),
        };
        let root = self.add_step(0, variable);
        self.paths[root].is_own = is_own;
        self.add_step(root, kind)
    }

    fn add_step(&mut self, path: usize, step: String) -> usize {
        if self.paths[path].steps.len() >= MOST_STEPS {
            return path;
        }
        *self.numbers.entry((path, step)).or_insert_with_key(|(_, step)| {
            let Gain { steps, is_own, .. } = &self.paths[path];
            let steps = steps.iter().chain([step]).cloned().collect();
            self.paths.push(Gain { steps, is_own: *is_own, ..Gain::default() });
            self.paths.len() - 1
        })
    }
}
