//! What IPython keeps, and so a Jupyter kernel: the outputs of its cells, and the number of each cell.

use super::graph::Graph;
use super::nodes::NodeId;

/// The dict `Out`, if this is the namespace of a notebook. It is also known there as `_oh`.
pub(super) fn outputs(graph: &Graph, namespace: NodeId) -> Option<NodeId> {
    let global = |name| graph.python?.get(&graph.object(namespace)?, name);
    graph.target(global("Out").filter(|outputs| global("_oh") == Some(*outputs))?)
}

/// For each cell, the file name that its code was compiled under, and the name that the notebook shows.
pub(super) fn cells(graph: &Graph) -> Vec<(String, String)> {
    let Some(python) = graph.python else { return Vec::new() };
    let is_the_compiler =
        |node: &NodeId| graph.kind(*node).is_some_and(|kind| kind.name.ends_with("CachingCompiler"));
    let compilers = graph.all().filter(is_the_compiler).filter_map(|node| graph.object(node));
    let mut cells = Vec::new();
    for numbers in compilers.filter_map(|compiler| python.attribute(&compiler, "_filename_map")) {
        python.entries(&numbers, |file, number| {
            let number = python.object_at(number).and_then(|number| python.positive_integer(&number));
            cells.extend(python.text(file).zip(number.map(|number| format!("In [{number}]"))));
        });
    }
    cells
}
