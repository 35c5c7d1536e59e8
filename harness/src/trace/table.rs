//! Allocation sites and their live totals. The layout is fixed and every field is atomic, so that the
//! harness can read the table of another process at any moment, even after that has crashed.
//! Writers hold the tracer's lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use super::sys::Zeroed;

// Only the pages in use take memory. Importing a large Python package makes some 100,000 sites.
const MAX_SITES: usize = 1 << 20;
const MAX_FRAMES: usize = 1 << 24;
const BUCKETS: usize = 1 << 18;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Heap,
    Mapping,
}

#[repr(C)]
pub struct Site {
    /// Of the kind and the stack. The lowest bit is the kind.
    pub hash: AtomicU64,
    pub bytes: AtomicI64,
    pub blocks: AtomicI64,
    /// The table's `call` and `phase` when the site first allocated.
    pub first_call: AtomicU32,
    pub phase: AtomicU32,
    first_frame: AtomicU32,
    depth: AtomicU32,
    /// The next site in its bucket.
    chained: AtomicU32,
}

#[repr(C)]
pub struct Table {
    /// Set by whoever drives the subject.
    pub call: AtomicU32,
    pub phase: AtomicU32,
    /// Address space taken by the tracer's other tables.
    pub overhead_bytes: AtomicU64,
    /// The total of all sites, by [`Kind`].
    pub live_bytes: [AtomicI64; 2],
    last_site: AtomicU32,
    frames_used: AtomicU32,
    buckets: [AtomicU32; BUCKETS],
    /// Site 0 has no stack, and takes whatever does not fit.
    sites: [Site; MAX_SITES],
    frames: [AtomicU64; MAX_FRAMES],
}

// SAFETY: it holds only integers.
unsafe impl Zeroed for Table {}

#[inline]
pub fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Table {
    /// The number of the site with this stack, which is added if it is new.
    pub(super) fn site(&self, kind: Kind, frames: &[u64]) -> u32 {
        let hash = frames.iter().fold(1, |hash, frame| mix(hash, *frame)) & !1 | kind as u64;
        let bucket = &self.buckets[(hash >> 40) as usize % BUCKETS];
        let mut number = bucket.load(Relaxed);
        while number != 0 {
            let site = &self.sites[number as usize];
            if site.hash.load(Relaxed) == hash {
                return number;
            }
            number = site.chained.load(Relaxed);
        }

        let (number, first) = (self.last_site.load(Relaxed) + 1, self.frames_used.load(Relaxed));
        let room = self.frames[first as usize..].get(..frames.len());
        let (Some(site), Some(room)) = (self.sites.get(number as usize), room) else { return 0 };
        room.iter().zip(frames).for_each(|(place, frame)| place.store(*frame, Relaxed));
        site.hash.store(hash, Relaxed);
        site.first_call.store(self.call.load(Relaxed), Relaxed);
        site.phase.store(self.phase.load(Relaxed), Relaxed);
        site.first_frame.store(first, Relaxed);
        site.depth.store(frames.len() as u32, Relaxed);
        site.chained.store(bucket.swap(number, Relaxed), Relaxed);
        self.frames_used.store(first + frames.len() as u32, Relaxed);
        self.last_site.store(number, Release);
        number
    }

    pub(super) fn change(&self, site: u32, bytes: i64, blocks: i64) {
        let site = &self.sites[site as usize];
        let total = &self.live_bytes[site.kind() as usize];
        total.store(total.load(Relaxed) + bytes, Relaxed);
        site.bytes.store(site.bytes.load(Relaxed) + bytes, Relaxed);
        site.blocks.store(site.blocks.load(Relaxed) + blocks, Relaxed);
    }

    pub fn sites(&self) -> &[Site] {
        &self.sites[..=(self.last_site.load(Acquire) as usize).min(MAX_SITES - 1)]
    }

    /// A site's return addresses, innermost first.
    pub fn frames(&self, site: &Site) -> impl Iterator<Item = u64> {
        let (first, depth) = (site.first_frame.load(Relaxed) as usize, site.depth.load(Relaxed) as usize);
        self.frames.get(first..first + depth).into_iter().flatten().map(|frame| frame.load(Relaxed))
    }
}

impl Site {
    pub fn kind(&self) -> Kind {
        if self.hash.load(Relaxed) & 1 == 0 { Kind::Heap } else { Kind::Mapping }
    }
}
