//! For each node of a graph, the nearest one that every path to it goes through.

/// Nodes are numbered so that each comes after its parent in a spanning tree, whose root is 0. `edges` are the others, each
/// from one node to another.
///
/// A node's dominator is moved up the tree until it is above all that point to the node, as Cooper, Harvey and Kennedy do it.
pub(super) fn immediate_dominators(parents: Vec<u32>, edges: &mut Vec<[u32; 2]>) -> Vec<u32> {
    edges.extend((1..parents.len() as u32).map(|node| [parents[node as usize], node]));
    edges.sort_unstable_by_key(|[_, to]| *to);
    let (mut dominators, mut has_changed) = (parents, true);
    while std::mem::take(&mut has_changed) {
        for &[mut from, to] in edges.iter() {
            let mut shared = dominators[to as usize];
            while shared != from && shared != 0 {
                let later = if shared > from { &mut shared } else { &mut from };
                *later = dominators[*later as usize];
            }
            has_changed |= std::mem::replace(&mut dominators[to as usize], shared) != shared;
        }
    }
    dominators
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_reached_without(edges: &[[u32; 2]], target: u32, removed: u32) -> bool {
        let mut reached = vec![0];
        while let Some([_, next]) =
            edges.iter().find(|[from, to]| *to != removed && reached.contains(from) && !reached.contains(to))
        {
            reached.push(*next);
        }
        reached.contains(&target)
    }

    #[test]
    fn it_agrees_with_removing_each_node_in_turn() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let count = rng.u32(2..16);
            let parents = Vec::from_iter((0..count).map(|node| rng.u32(node.saturating_sub(3)..node.max(1))));
            let mut edges =
                Vec::from_iter((0..rng.u32(..count)).map(|_| [rng.u32(..count), rng.u32(1..count)]));
            let found = immediate_dominators(parents, &mut edges);
            for node in 1..count {
                let nearest = (1..node).rfind(|other| !is_reached_without(&edges, node, *other));
                assert_eq!(found[node as usize], nearest.unwrap_or(0), "seed {seed}, node {node}");
            }
        }
    }
}
