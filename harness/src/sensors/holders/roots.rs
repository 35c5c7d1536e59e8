//! Where the paths to a process's blocks begin.

use std::ops::Range;

use super::gpu;
use super::graph::Graph;
use super::nodes::{NodeId, Role};
use super::notebook;
use super::python::Shape;
use crate::evidence::{Code, MappingKind};
use crate::sensors::code;
use crate::sensors::image::Image;

/// A path through memory that may be free, or may be no block at all, costs this. It shows neither that a
/// block is held nor that it is lost.
pub(super) const DOUBT: u32 = 1 << 24;
/// Native code often knows a Python object without owning it, as a table of wrappers does. So a path that comes
/// back from it loses to any root of Python's.
pub(super) const BORROWED: u32 = 1000;
/// A path through a container with a cap loses to any other from Python's roots, since that other is what would keep the
/// object for good.
pub(super) const CAPPED: u32 = 700;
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
    /// The node is a notebook's dict of outputs.
    Outputs,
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
    pub fn cost(&self) -> u32 {
        match self {
            Self::Subject | Self::Outputs | Self::Module { is_own: true, .. } => 0,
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
#[derive(Default, Clone)]
pub(crate) struct Places {
    /// The address of the main thread's descriptor.
    pub thread: usize,
    /// Whether much of the heap is older than the tracer, as in a forked or attached process.
    pub is_partly_traced: bool,
    /// These two are for the harness's own process: where its subject is, and its own notes of addresses.
    pub subject: Range<usize>,
    pub ignored: Vec<Range<usize>>,
}

pub(super) fn native(graph: &mut Graph, places: &Places) -> Vec<(NodeId, Root)> {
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
            graph.pointers_around_blocks(start..end, may_find, |address, node| {
                roots.push((node, root(address)))
            });
        }
    }
    roots.retain(|(node, root)| match (graph.role(*node), root) {
        (Role::OnGpu, Root::Global(addresses)) => {
            !mappings.library_of_global(addresses[0]).is_some_and(gpu::is_an_allocator)
        }
        _ => true,
    });
    roots
}

pub(super) fn of_python(graph: &Graph) -> Vec<(NodeId, Root)> {
    let Some(python) = graph.python else { return Vec::new() };
    let root = |node: NodeId| {
        let module = match (graph.role(node), graph.kind(node)) {
            (Role::Frames, _) => return Some((node, Root::Frames)),
            // Before 3.11 a frame is an object. One that runs is kept by its thread, and is no better as a root.
            (_, Some(kind)) if kind.shape == Shape::Module => graph.object(node)?,
            _ => return None,
        };
        let namespace = graph.target(python.namespace(&module))?;
        let text = |name| python.text(python.get(&graph.object(namespace)?, name)?);
        // A script loses its `__file__` when it has run to its end.
        let of_loader = || {
            let loader = python.object_at(python.get(&graph.object(namespace)?, "__loader__")?)?;
            python.text(python.attribute(&loader, "path")?.address)
        };
        let file = text("__file__").or_else(of_loader);
        let own_file =
            file.clone().filter(|file| code::of_python("", file) == Code::Own && file.ends_with(".py"));
        let name = own_file
            .as_deref()
            .and_then(|file| file.rsplit('/').next())
            .filter(|name| *name != "__init__.py");
        let name = name.map(String::from).or_else(|| text("__name__"))?;
        // A notebook's variables, and those of `python -c`, are in a module with no file.
        let is_own = own_file.is_some() || name == "__main__" && file.is_none();
        Some((namespace, Root::Module { name, is_own }))
    };
    let roots = Vec::from_iter(graph.all().filter_map(root));
    // Each output is also a global, such as `_5`. `Out` comes first, so that it stands for them all.
    let main =
        roots.iter().filter(|(_, root)| matches!(root, Root::Module { name, .. } if name == "__main__"));
    let outputs = Vec::from_iter(
        main.filter_map(|(namespace, _)| Some((notebook::outputs(graph, *namespace)?, Root::Outputs))),
    );
    [outputs, roots].concat()
}
