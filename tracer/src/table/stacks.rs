//! Stacks, as a tree of calls: each is its caller's stack and one more frame, in 16 bytes.
//!
//! A frame is told by names and numbers that outlast the process, never by an address. Finding those is
//! slow, so caches lead straight from the addresses of a whole stack, or of one frame, to the result.

use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use crate::cache::{Cache, mix};
use crate::storage::{Fixed, Growing, Parts, Zeroed};
use crate::sys::SpinLock;

/// Room for 16 million. Importing torch and transformers makes about one.
type Nodes = Growing<Node, { 1 << 14 }, 11>;
type Texts = Growing<AtomicU8, { 1 << 16 }, 13>;
const BUCKETS: usize = 1 << 20;
/// No stack is deeper.
const MAX_DEPTH: usize = 1024;
const LONGEST_TEXT: usize = 4096;
/// In place of a caller, these file a node under the set of known texts, of known frames or of origins.
const TEXTS: u32 = u32::MAX;
const FRAMES: u32 = u32::MAX - 1;
const ORIGINS: u32 = u32::MAX - 2;

/// The default is the empty stack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct StackId(pub(crate) u32);

/// Where a block was made: a native stack, and an interpreted one that begins where that ends. The default has no frames.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Origin(pub(crate) u32);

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

// SAFETY: it holds only integers.
unsafe impl Zeroed for Node {}

#[repr(C)]
struct Used {
    nodes: u32,
    text_bytes: u32,
}

#[repr(C)]
struct Index {
    /// Held only to look up what the caches do not know.
    used: SpinLock<Used>,
    known_frames: AtomicU64,
    dropped: AtomicU64,
    stack_cache: StackCache,
    frame_cache: Cache<{ 1 << 16 }>,
    buckets: [AtomicU32; BUCKETS],
}

// SAFETY: it holds only integers and a lock.
unsafe impl Zeroed for Index {}

pub(crate) type StackCache = Cache<{ 1 << 18 }>;

pub struct Stacks {
    index: Fixed<Index>,
    nodes: Nodes,
    /// Each text follows two bytes of its length.
    texts: Texts,
}

impl Stacks {
    pub(super) fn open(parts: &mut Parts) -> io::Result<Self> {
        Ok(Self { index: parts.fixed()?, nodes: parts.growing()?, texts: parts.growing()? })
    }

    pub(super) fn clear(&self) {
        self.index.clear();
        self.nodes.clear();
        self.texts.clear();
    }

    pub(super) fn grown_bytes(&self) -> usize {
        self.nodes.mapped_bytes() + self.texts.mapped_bytes()
    }

    /// From hashes of addresses to stacks and origins.
    #[inline]
    pub(crate) fn cache(&self) -> &StackCache {
        &self.index.stack_cache
    }

    /// The places in the program's code that have been on a stack so far. It rises while a program starts up.
    pub fn known_frames(&self) -> u64 {
        self.index.known_frames.load(Relaxed)
    }

    /// For a place that is new, and is not described.
    pub(crate) fn count_new_frame(&self) {
        self.index.known_frames.fetch_add(1, Relaxed);
    }

    pub(super) fn dropped(&self) -> u64 {
        self.index.dropped.load(Relaxed)
    }

    pub(crate) fn origin(&self, native: StackId, interpreted: StackId) -> Origin {
        let both = u64::from(native.0) << 32 | u64::from(interpreted.0);
        Origin(self.node(&mut self.index.used.lock(), ORIGINS, both).map_or(0, |(node, _)| node))
    }

    /// The native stack of an origin, and the interpreted one.
    pub fn parts(&self, origin: Origin) -> [StackId; 2] {
        let both = self.nodes.get(origin.0 as usize).map_or(0, |node| node.value.load(Relaxed));
        [StackId((both >> 32) as u32), StackId(both as u32)]
    }

    /// Innermost first. A caller is always older, so following them ends.
    pub fn frames(&self, mut stack: StackId) -> impl Iterator<Item = Frame> {
        std::iter::from_fn(move || {
            let node = self.nodes.get(stack.0 as usize)?;
            stack = Some(StackId(node.caller.load(Relaxed))).filter(|caller| caller.0 < stack.0)?;
            Some(Frame(node.value.load(Relaxed)))
        })
    }

    pub fn text(&self, text: Text) -> impl Iterator<Item = u8> {
        let mut bytes = (text.0 as usize..).map_while(|index| Some(self.texts.get(index)?.load(Relaxed)));
        let length = u16::from_le_bytes([bytes.next(), bytes.next()].map(Option::unwrap_or_default));
        bytes.take(length.into())
    }

    /// The stack of `depth` frames, counted from the innermost. `key` tells a frame from all others for as
    /// long as its code is loaded. `describe` is asked only about frames that have not been seen lately.
    pub fn intern(
        &self,
        depth: usize,
        key: &dyn Fn(usize) -> u64,
        describe: &dyn Fn(usize) -> Option<Frame>,
    ) -> StackId {
        // For each frame, the hash of the stack that ends with it.
        let (mut hashes, mut hash) = ([MaybeUninit::uninit(); MAX_DEPTH], 1);
        let hashes = &mut hashes[..depth.min(MAX_DEPTH)];
        for (index, place) in hashes.iter_mut().enumerate().rev() {
            hash = *place.write(mix(hash, key(index)));
        }
        // SAFETY: each has just been written.
        let hashes = unsafe { hashes.assume_init_ref() };
        let known = hashes
            .iter()
            .enumerate()
            .find_map(|(index, hash)| Some((index, self.cache().get(*hash)? as u32)));
        let ((new, mut stack), mut is_whole) = (known.unwrap_or((hashes.len(), 0)), true);
        for index in (0..new).rev() {
            let frame = self.index.frame_cache.get_or(mix(1, key(index)), || Some(describe(index)?.0));
            let longer = frame.and_then(|frame| self.node(&mut self.index.used.lock(), stack, frame));
            (stack, is_whole) = longer.map_or((stack, false), |(longer, _)| (longer, is_whole));
            // A stack that lacks a frame is not remembered, since the frame may be had next time.
            if is_whole {
                self.cache().set(hashes[index], stack.into());
            }
        }
        StackId(stack)
    }

    /// Stores a text once. `key` tells it from others for as long as its code is loaded, and `bytes` is asked only if the
    /// text has not been seen lately. `None` if there is no room for it.
    pub fn add_text<I: Iterator<Item = u8> + Clone>(
        &self,
        key: u64,
        bytes: impl FnOnce() -> I,
    ) -> Option<Text> {
        let add = || {
            let text = bytes().take(LONGEST_TEXT);
            let (hash, length) =
                text.clone().fold((1, 0), |(hash, length), byte| (mix(hash, byte.into()), length + 1));
            let mut used = self.index.used.lock();
            // A text's node has its hash and where it starts, and is found by the hash alone.
            let start_bits = Texts::CAPACITY as u64 - 1;
            if let Some((_, node)) = self.find(TEXTS, hash, !start_bits) {
                return Some(node.value.load(Relaxed) & start_bits);
            }
            let start = used.text_bytes as usize;
            for (index, byte) in (start..).zip((length as u16).to_le_bytes().into_iter().chain(text)) {
                self.texts.get(index).or_else(|| self.drop_one())?.store(byte, Relaxed);
            }
            used.text_bytes += 2 + length;
            self.add(&mut used, TEXTS, hash & !start_bits | start as u64, !start_bits).map(|_| start as u64)
        };
        self.index.frame_cache.get_or(mix(2, key), add).map(|start| Text(start as u32))
    }

    /// `None` if there is no room for it.
    pub fn frame(&self, language: Language, text: Text, position: u32) -> Option<Frame> {
        let frame = (language as u64) << 62 | u64::from(text.0) << 32 | u64::from(position);
        if language != Language::GeneratedPython && self.node(&mut self.index.used.lock(), FRAMES, frame)?.1 {
            self.count_new_frame();
        }
        Some(Frame(frame))
    }

    /// The node with this caller and value, and whether it had to be added.
    fn node(&self, used: &mut Used, caller: u32, value: u64) -> Option<(u32, bool)> {
        let found = self.find(caller, value, u64::MAX).map(|(node, _)| (node, false));
        found.or_else(|| Some((self.add(used, caller, value, u64::MAX)?, true)))
    }

    fn bucket(&self, caller: u32, value: u64) -> &AtomicU32 {
        &self.index.buckets[(mix(mix(1, value), caller.into()) >> 40) as usize % BUCKETS]
    }

    /// Only the `compared` bits of values count.
    fn find(&self, caller: u32, value: u64, compared: u64) -> Option<(u32, &Node)> {
        let mut index = self.bucket(caller, value & compared).load(Relaxed);
        while let Some(node) = self.nodes.get(index as usize).filter(|_| index != 0) {
            if node.caller.load(Relaxed) == caller && (node.value.load(Relaxed) ^ value) & compared == 0 {
                return Some((index, node));
            }
            index = node.next_in_bucket.load(Relaxed);
        }
        None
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
        self.index.dropped.fetch_add(1, Relaxed);
        None
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::Table;

    fn intern(stacks: &Stacks, lines: &[u32], salt: u64) -> StackId {
        let frame = |index: usize| {
            let file = lines[index] % 7;
            let text = stacks
                .add_text(mix(salt, file.into()), || format!("f\0{file}.py").into_bytes().into_iter())?;
            stacks.frame(Language::Python, text, lines[index])
        };
        stacks.intern(lines.len(), &|index| mix(salt, lines[index].into()), &frame)
    }

    #[test]
    fn a_million_stacks_come_back_as_they_went_in_whatever_their_addresses() {
        let table = Table::new().unwrap();
        let (stacks, mut rng, mut seen) = (&table.stacks, fastrand::Rng::with_seed(1), HashMap::new());
        for _ in 0..1_000_000 {
            let lines = Vec::from_iter((0..rng.usize(..5)).map(|_| rng.u32(..40)));
            let stack = intern(stacks, &lines, rng.u64(1..4));
            assert_eq!(*seen.entry(lines).or_insert(stack), stack);
        }
        for (lines, stack) in seen {
            let found = stacks
                .frames(stack)
                .map(|frame| (frame.position(), Vec::from_iter(stacks.text(frame.text()))));
            assert!(found.eq(lines.iter().map(|line| (*line, format!("f\0{}.py", line % 7).into_bytes()))));
        }
        assert_eq!((stacks.known_frames(), table.dropped()), (40, 0));
    }

    #[test]
    fn what_does_not_fit_is_counted() {
        let table = Table::new().unwrap();
        table.stacks.index.used.lock().nodes = Nodes::CAPACITY as u32 - 4;
        intern(&table.stacks, &[1], 1);
        assert_eq!(table.dropped(), 0);
        intern(&table.stacks, &[2, 1], 1);
        assert!(table.dropped() > 0);
    }
}
