//! The driver and PyTorch's allocator list every block that they have given out on a GPU, and hold none of them.

use foldhash::HashMap;
use plateau_tracer::table::{Origin, Stacks};

const LIBRARIES: [&str; 2] = ["/libcuda.so", "/libc10_cuda"];
/// Their blocks come from `malloc`, or from `new` by way of the standard library.
const INNERMOST_FRAMES: usize = 2;

pub(super) fn is_an_allocator(library: &str) -> bool {
    LIBRARIES.iter().any(|name| library.contains(name))
}

pub(super) struct Allocators<'a> {
    stacks: &'a Stacks,
    known: HashMap<Origin, bool>,
}

impl<'a> Allocators<'a> {
    pub fn new(stacks: &'a Stacks) -> Self {
        Self { stacks, known: HashMap::default() }
    }

    /// Whether blocks of this origin are their own.
    pub fn have_made(&mut self, origin: Origin) -> bool {
        let stacks = self.stacks;
        *self.known.entry(origin).or_insert_with(|| {
            let mut frames = stacks.frames(stacks.parts(origin)[0]).take(INNERMOST_FRAMES);
            frames.any(|frame| {
                is_an_allocator(&String::from_utf8_lossy(&Vec::from_iter(stacks.text(frame.text()))))
            })
        })
    }
}
