//! Stacks, as a tree of calls: each is its caller's stack and one more frame, in 16 bytes.
//!
//! A frame is told by names and numbers that outlast the process, never by an address. Finding those is
//! slow, so caches lead straight from the addresses of a whole stack, or of one frame, to the result.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use crate::cache::{Cache, mix};
use crate::sys::SpinLock;

/// Importing torch and transformers makes under a million.
const MAX_NODES: usize = 1 << 24;
const BUCKETS: usize = 1 << 20;
const MAX_TEXT_BYTES: usize = 1 << 28;
const LONGEST_TEXT: usize = 4096;
/// In place of a caller, these file a node under the set of known texts, or of known frames.
const TEXTS: u32 = u32::MAX;
const FRAMES: u32 = u32::MAX - 1;

/// The default is the empty stack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct StackId(pub(crate) u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Language {
    /// The text is the path of a library, or empty for the program. The position is a return address in it.
    Native,
    /// The text is a function, a NUL and a file. The position is a line.
    Python,
    /// The same, for code that the program made as it ran. That is its work, not part of starting up.
    GeneratedPython,
}

/// Where a text starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Text(u32);

/// A language, a text and a position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame(u64);

impl Frame {
    pub fn language(self) -> Language {
        [Language::Native, Language::Python, Language::GeneratedPython][(self.0 >> 62).min(2) as usize]
    }

    pub fn text(self) -> Text {
        Text((self.0 << 2 >> 34) as u32)
    }

    pub fn position(self) -> u32 {
        self.0 as u32
    }
}

#[repr(C)]
struct Node {
    value: AtomicU64,
    caller: AtomicU32,
    next_in_bucket: AtomicU32,
}

#[repr(C)]
struct Used {
    nodes: u32,
    text_bytes: u32,
}

#[repr(C)]
pub struct Stacks {
    /// Held only to look up what the caches do not know.
    used: SpinLock<Used>,
    known_frames: AtomicU64,
    dropped: AtomicU64,
    stack_cache: Cache<{ 1 << 18 }>,
    frame_cache: Cache<{ 1 << 16 }>,
    buckets: [AtomicU32; BUCKETS],
    nodes: [Node; MAX_NODES],
    /// Each text follows two bytes of its length.
    texts: [AtomicU8; MAX_TEXT_BYTES],
}

impl Stacks {
    /// The places in the program's code that have been on a stack so far. It rises while a program starts up.
    pub fn known_frames(&self) -> u64 {
        self.known_frames.load(Relaxed)
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// A stack's innermost frame, and the rest of it. A caller is always older, so following them ends.
    pub fn split(&self, stack: StackId) -> Option<(Frame, StackId)> {
        let node = self.nodes.get(stack.0 as usize)?;
        let caller = node.caller.load(Relaxed);
        (caller < stack.0).then(|| (Frame(node.value.load(Relaxed)), StackId(caller)))
    }

    pub fn text(&self, text: Text) -> impl Iterator<Item = u8> {
        let mut bytes =
            self.texts.get(text.0 as usize..).into_iter().flatten().map(|byte| byte.load(Relaxed));
        let length = u16::from_le_bytes([bytes.next(), bytes.next()].map(Option::unwrap_or_default));
        bytes.take(length.into())
    }

    /// The stack of `depth` frames, counted from the innermost. `key` tells a frame from all others for as
    /// long as its code is loaded. `describe` is asked only about frames that have not been seen lately.
    #[inline]
    pub fn intern(
        &self,
        depth: usize,
        key: impl Fn(usize) -> u64,
        describe: impl Fn(usize) -> Option<Frame>,
    ) -> StackId {
        let hash = (0..depth).rev().fold(1, |hash, index| mix(hash, key(index)));
        match self.stack_cache.get(hash) {
            Some(stack) => StackId(stack as u32),
            None => self.intern_new(depth, &key, &describe),
        }
    }

    #[cold]
    fn intern_new(
        &self,
        depth: usize,
        key: &dyn Fn(usize) -> u64,
        describe: &dyn Fn(usize) -> Option<Frame>,
    ) -> StackId {
        let (mut hash, mut stack, mut is_whole) = (1, 0, true);
        for index in (0..depth).rev() {
            hash = mix(hash, key(index));
            let extend = || {
                let frame = self.frame_cache.get_or(mix(1, key(index)), || Some(describe(index)?.0))?;
                Some(self.node(&mut self.used.lock(), stack, frame)?.0.into())
            };
            // A stack that lacks a frame is not remembered, since the frame may be had next time.
            match if is_whole { self.stack_cache.get_or(hash, extend) } else { extend() } {
                Some(longer) => stack = longer as u32,
                None => is_whole = false,
            }
        }
        StackId(stack)
    }

    /// `None` if there is no room for it.
    pub fn frame(
        &self,
        language: Language,
        text: impl Iterator<Item = u8> + Clone,
        position: u32,
    ) -> Option<Frame> {
        let text = text.take(LONGEST_TEXT);
        let (hash, length) =
            text.clone().fold((1, 0), |(hash, length), byte| (mix(hash, byte.into()), length + 1));
        let mut used = self.used.lock();
        // A text's node has its hash and where it starts, and is found by the hash alone.
        let start_bits = MAX_TEXT_BYTES as u64 - 1;
        let start = match self.find(TEXTS, hash, !start_bits) {
            Some(node) => self.nodes[node as usize].value.load(Relaxed) & start_bits,
            None => {
                let start = used.text_bytes as usize;
                let room = self.texts.get(start..start + 2 + length).or_else(|| self.drop_one())?;
                let bytes = (length as u16).to_le_bytes().into_iter().chain(text);
                room.iter().zip(bytes).for_each(|(place, byte)| place.store(byte, Relaxed));
                used.text_bytes += room.len() as u32;
                self.add(&mut used, TEXTS, hash & !start_bits | start as u64, !start_bits)?;
                start as u64
            }
        };
        let frame = (language as u64) << 62 | start << 32 | u64::from(position);
        if language != Language::GeneratedPython && self.node(&mut used, FRAMES, frame)?.1 {
            self.known_frames.fetch_add(1, Relaxed);
        }
        Some(Frame(frame))
    }

    /// The node with this caller and value, and whether it had to be added.
    fn node(&self, used: &mut Used, caller: u32, value: u64) -> Option<(u32, bool)> {
        let found = self.find(caller, value, u64::MAX).map(|node| (node, false));
        found.or_else(|| Some((self.add(used, caller, value, u64::MAX)?, true)))
    }

    fn bucket(&self, caller: u32, value: u64) -> &AtomicU32 {
        &self.buckets[(mix(mix(1, value), caller.into()) >> 40) as usize % BUCKETS]
    }

    /// Only the `compared` bits of values count.
    fn find(&self, caller: u32, value: u64, compared: u64) -> Option<u32> {
        let next = |index: &u32| Some(self.nodes[*index as usize].next_in_bucket.load(Relaxed));
        let chain = std::iter::successors(Some(self.bucket(caller, value & compared).load(Relaxed)), next);
        chain.take_while(|index| *index != 0).find(|index| {
            let node = &self.nodes[*index as usize];
            node.caller.load(Relaxed) == caller && (node.value.load(Relaxed) ^ value) & compared == 0
        })
    }

    fn add(&self, used: &mut Used, caller: u32, value: u64, compared: u64) -> Option<u32> {
        let node = self.nodes.get(used.nodes as usize + 1).or_else(|| self.drop_one())?;
        used.nodes += 1;
        node.value.store(value, Relaxed);
        node.caller.store(caller, Relaxed);
        node.next_in_bucket.store(self.bucket(caller, value & compared).swap(used.nodes, Relaxed), Relaxed);
        Some(used.nodes)
    }

    fn drop_one<T>(&self) -> Option<T> {
        self.dropped.fetch_add(1, Relaxed);
        None
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::Table;
    use crate::sys::Mapped;

    fn intern(stacks: &Stacks, lines: &[u32], salt: u64) -> StackId {
        let frame = |index: usize| {
            stacks.frame(Language::Python, format!("f\0{}.py", lines[index] % 7).bytes(), lines[index])
        };
        stacks.intern(lines.len(), |index| mix(salt, lines[index].into()), frame)
    }

    #[test]
    fn a_million_stacks_come_back_as_they_went_in_whatever_their_addresses() {
        let table = Mapped::<Table>::zeroed().unwrap();
        let (stacks, mut rng, mut seen) = (&table.stacks, fastrand::Rng::with_seed(1), HashMap::new());
        for _ in 0..1_000_000 {
            let lines = Vec::from_iter((0..rng.usize(..5)).map(|_| rng.u32(..40)));
            let stack = intern(stacks, &lines, rng.u64(1..4));
            assert_eq!(*seen.entry(lines).or_insert(stack), stack);
        }
        for (lines, stack) in seen {
            let frames = std::iter::successors(stacks.split(stack), |(_, rest)| stacks.split(*rest));
            let found =
                frames.map(|(frame, _)| (frame.position(), Vec::from_iter(stacks.text(frame.text()))));
            assert!(found.eq(lines.iter().map(|line| (*line, format!("f\0{}.py", line % 7).into_bytes()))));
        }
        assert_eq!((stacks.known_frames(), table.dropped()), (40, 0));
    }

    #[test]
    fn what_does_not_fit_is_counted() {
        let table = Mapped::<Table>::zeroed().unwrap();
        table.stacks.used.lock().nodes = MAX_NODES as u32 - 4;
        intern(&table.stacks, &[1], 1);
        assert_eq!(table.dropped(), 0);
        intern(&table.stacks, &[2, 1], 1);
        assert!(table.dropped() > 0);
    }
}
