//! The flame graph of what survived: the findings' stacks as a tree, outermost frame first.

use serde::Serialize;

use super::finding::{Finding, Part};
use crate::units::size;

/// The template recurses once for each frame, inlined ones included, and has a limit.
const DEEPEST: usize = 100;

#[derive(Default, Serialize)]
pub(super) struct Node {
    frame: String,
    /// The end of the function's name, which is what fits a narrow box.
    name: String,
    bytes: u64,
    size: String,
    children: Vec<Node>,
}

impl Node {
    pub fn of<'a>(findings: impl Iterator<Item = &'a Finding>) -> Option<Self> {
        let mut root = Self { frame: "all".into(), name: "all".into(), ..Self::default() };
        for Part { stack, bytes } in findings.flat_map(|finding| &finding.parts) {
            root.add(&stack[stack.len().saturating_sub(DEEPEST)..], *bytes);
        }
        (root.bytes > 0).then_some(root)
    }

    fn add(&mut self, stack: &[String], bytes: u64) {
        self.bytes += bytes;
        self.size = size(self.bytes);
        let Some((outermost, inner)) = stack.split_last() else { return };
        let index = self.children.iter().position(|child| child.frame == *outermost).unwrap_or_else(|| {
            self.children.push(Self {
                frame: outermost.clone(),
                name: short_name(outermost),
                ..Self::default()
            });
            self.children.len() - 1
        });
        self.children[index].add(inner, bytes);
    }
}

/// `a::b::c at x/y.rs:3` gives `c y.rs:3`.
fn short_name(frame: &str) -> String {
    let (function, place) = frame.rsplit_once(" at ").or(frame.rsplit_once(" in ")).unwrap_or((frame, ""));
    let function = function.split('(').next().unwrap_or(function);
    let last = function.rsplit("::").find(|part| !part.starts_with('{')).unwrap_or(function);
    format!("{last} {}", place.rsplit('/').next().unwrap_or(place))
}
