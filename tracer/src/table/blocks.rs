//! The live blocks. Each has a slot that never moves, and is found by a chained hash of its address.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

use super::block::{Block, Packed};
use crate::mix;
use crate::storage::{Fixed, Growing, Parts, Zeroed};
use crate::sys::SpinLock;

/// Room for 134 million. A Python process with that many objects takes some 10 GB.
type Slots = Growing<Slot, { 1 << 15 }, 13>;
/// One for each 16 bytes of a 64 MiB heap.
const BUCKETS: usize = 1 << 22;
/// Each has the buckets of 1 MiB of a heap. Threads have heaps of their own, and so seldom meet in one.
const SHARDS: usize = 64;
/// The slots that a shard takes at a time. They share a mark that says when any has changed.
const BATCH: usize = 32;

/// A writer marks a batch only if it does not find it marked, so that threads do not fight over the marks. Its write may
/// then be missed by a reader who has just removed the mark, so the reader looks once more at its next visit.
const UNCHANGED: u8 = 0;
const CHANGED: u8 = 1;
const READ_ONCE: u8 = 2;

#[repr(C)]
struct Slot {
    /// 0 while it is free.
    head: AtomicU64,
    stamp: AtomicU64,
    size: AtomicU32,
    /// In its bucket, or in its shard's free list.
    next: AtomicU32,
}

// SAFETY: it holds only integers.
unsafe impl Zeroed for Slot {}

impl Slot {
    #[inline]
    fn write(&self, Packed { head, stamp, size }: Packed) {
        self.stamp.store(stamp, Relaxed);
        self.size.store(size, Relaxed);
        self.head.store(head, Release);
    }

    /// A slot that changes while it is read counts as free: its block is too young to matter.
    #[inline]
    fn read(&self) -> Option<Block> {
        let (stamp, head) = (self.stamp.load(Acquire), self.head.load(Acquire));
        let size = self.size.load(Relaxed);
        fence(Acquire);
        Packed { head, stamp, size }.unpack().filter(|_| self.stamp.load(Relaxed) == stamp)
    }

    #[inline]
    fn is_at(&self, address: usize) -> bool {
        Packed::address(self.head.load(Relaxed)) == address
    }
}

#[repr(C, align(128))]
struct Shard {
    /// The first of its free slots. The lock guards its buckets too.
    free: SpinLock<u32>,
    heap_bytes: AtomicU64,
    heap_blocks: AtomicU64,
}

impl Shard {
    /// `change` is 1 for a block that comes, and -1 for one that goes.
    #[inline]
    fn count(&self, block: &Block, change: i64) {
        let blocks = if block.kind.gpu().is_some() { 0 } else { change };
        let bytes = blocks * block.size as i64;
        self.heap_bytes.store(self.heap_bytes.load(Relaxed).wrapping_add_signed(bytes), Relaxed);
        self.heap_blocks.store(self.heap_blocks.load(Relaxed).wrapping_add_signed(blocks), Relaxed);
    }
}

#[repr(C)]
struct Index {
    /// Batch 0 is never used, since slot 0 ends a list.
    last_batch: AtomicU32,
    shards: [Shard; SHARDS],
    marks: [AtomicU8; Slots::CAPACITY / BATCH],
    buckets: [AtomicU32; BUCKETS],
}

// SAFETY: it holds only integers and locks.
unsafe impl Zeroed for Index {}

pub struct Blocks {
    index: Fixed<Index>,
    slots: Slots,
}

impl Blocks {
    pub(super) fn open(parts: &mut Parts) -> io::Result<Self> {
        Ok(Self { index: parts.fixed()?, slots: parts.growing()? })
    }

    pub(super) fn clear(&self) {
        self.index.clear();
        self.slots.clear();
    }

    pub(super) fn grown_bytes(&self) -> usize {
        self.slots.mapped_bytes()
    }

    /// How many slots have ever been used.
    pub fn slot_count(&self) -> usize {
        ((self.index.last_batch.load(Acquire) as usize + 1) * BATCH).min(Slots::CAPACITY)
    }

    #[inline]
    pub fn in_slot(&self, slot: usize) -> Option<Block> {
        self.slots.get(slot)?.read()
    }

    pub fn live(&self) -> impl Iterator<Item = Block> {
        let (mut slots, count) = (0.., self.slot_count());
        let next = move || slots.next().filter(|slot| *slot < count).or_else(|| (self.unmap_pages(), None).1);
        std::iter::from_fn(next).filter_map(|slot| self.in_slot(slot))
    }

    /// For a reader that has been through many slots, whose pages would otherwise count in its own memory too.
    pub fn unmap_pages(&self) {
        self.slots.unmap_pages();
    }

    /// The slots that may have changed since the last call. There can be only one such reader.
    pub fn take_changes(&self) -> impl Iterator<Item = Range<usize>> {
        let take = |(batch, mark): (usize, &AtomicU8)| {
            match mark.load(Relaxed) {
                UNCHANGED => return None,
                CHANGED => _ = mark.swap(READ_ONCE, Acquire),
                _ => _ = mark.compare_exchange(READ_ONCE, UNCHANGED, Acquire, Acquire),
            }
            Some(batch * BATCH..(batch + 1) * BATCH)
        };
        self.index.marks[..self.slot_count() / BATCH].iter().enumerate().filter_map(take)
    }

    pub fn heap_bytes(&self) -> u64 {
        self.index.shards.iter().map(|shard| shard.heap_bytes.load(Relaxed)).fold(0, u64::wrapping_add)
    }

    pub fn heap_blocks(&self) -> u64 {
        self.index.shards.iter().map(|shard| shard.heap_blocks.load(Relaxed)).fold(0, u64::wrapping_add)
    }

    /// The slot and the block that starts at `address`, unless that is a mapping. It takes no lock, so that another
    /// process can ask, and may miss a block whose neighbours come and go meanwhile.
    pub fn find(&self, address: usize) -> Option<(usize, Block)> {
        const LONGEST_CHAIN: usize = 1 << 12;
        let next = |index: &usize| Some(self.slots.get(*index)?.next.load(Relaxed) as usize);
        let chain = std::iter::successors(Some(self.home(address).1.load(Relaxed) as usize), next);
        let mut chain = chain.take(LONGEST_CHAIN).take_while(|index| *index != 0);
        chain.find_map(|index| Some((index, self.in_slot(index).filter(|block| block.address == address)?)))
    }

    /// Neighbouring blocks get neighbouring buckets, so the table is as kind to the cache as the heap is.
    #[inline]
    fn home(&self, address: usize) -> (&Shard, &AtomicU32) {
        let unit = address / 16;
        let offset = (mix(0, (unit / BUCKETS) as u64) >> (u64::BITS - BUCKETS.ilog2())) as usize;
        let bucket = unit.wrapping_add(offset) % BUCKETS;
        (&self.index.shards[bucket / (BUCKETS / SHARDS)], &self.index.buckets[bucket])
    }

    /// False if there is no room.
    #[inline(always)]
    pub(crate) fn insert(&self, block: Block) -> bool {
        let (shard, bucket) = self.home(block.address);
        let mut free = shard.free.lock();
        // The address is still listed if it was freed by a call that the hooks do not see.
        self.unlink(shard, bucket, &mut free, block.address);
        let Some((index, slot)) = self.fill(&mut free, block) else { return false };
        slot.next.store(bucket.load(Relaxed), Relaxed);
        bucket.store(index, Relaxed);
        block.pack().and_then(Packed::unpack).inspect(|block| shard.count(block, 1));
        true
    }

    #[inline(always)]
    pub(crate) fn remove(&self, address: usize) -> Option<Block> {
        let (shard, bucket) = self.home(address);
        self.unlink(shard, bucket, &mut shard.free.lock(), address)
    }

    /// Gives a slot to a block that is not looked up by its address.
    pub(super) fn insert_unlisted(&self, block: Block) -> Option<u32> {
        self.fill(&mut self.home(block.address).0.free.lock(), block).map(|(index, _)| index)
    }

    pub(super) fn remove_unlisted(&self, index: u32, address: usize) -> Option<Block> {
        self.vacate(&mut self.home(address).0.free.lock(), index, self.slots.get(index as usize)?)
    }

    #[inline(always)]
    fn unlink(&self, shard: &Shard, bucket: &AtomicU32, free: &mut u32, address: usize) -> Option<Block> {
        let mut link = bucket;
        while let index @ 1.. = link.load(Relaxed) {
            let slot = self.slots.get(index as usize)?;
            if slot.is_at(address) {
                link.store(slot.next.load(Relaxed), Relaxed);
                return self.vacate(free, index, slot).inspect(|block| shard.count(block, -1));
            }
            link = &slot.next;
        }
        None
    }

    #[inline(always)]
    fn fill(&self, free: &mut u32, block: Block) -> Option<(u32, &Slot)> {
        let (packed, index) = (block.pack()?, if *free == 0 { self.new_batch()? } else { *free });
        let slot = self.slots.get(index as usize)?;
        *free = slot.next.load(Relaxed);
        slot.write(packed);
        self.mark(index);
        Some((index, slot))
    }

    #[inline(always)]
    fn vacate(&self, free: &mut u32, index: u32, slot: &Slot) -> Option<Block> {
        let (head, stamp, size) =
            (slot.head.load(Relaxed), slot.stamp.load(Relaxed), slot.size.load(Relaxed));
        let block = Packed { head, stamp, size }.unpack();
        slot.head.store(0, Release);
        slot.next.store(std::mem::replace(free, index), Relaxed);
        self.mark(index);
        block
    }

    #[inline(always)]
    fn mark(&self, index: u32) {
        let mark = &self.index.marks[index as usize % Slots::CAPACITY / BATCH];
        if mark.load(Relaxed) != CHANGED {
            mark.store(CHANGED, Release);
        }
    }

    /// The first of a list of slots that have never been used.
    #[cold]
    fn new_batch(&self) -> Option<u32> {
        let take = |last: u32| self.slots.get((last as usize + 1) * BATCH).map(|_| last + 1);
        let first = (self.index.last_batch.fetch_update(Release, Relaxed, take).ok()? as usize + 1) * BATCH;
        for index in first..first + BATCH - 1 {
            self.slots.get(index)?.next.store(index as u32 + 1, Relaxed);
        }
        Some(first as u32)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::Table;
    use crate::table::{Kind, Origin};

    #[test]
    fn it_agrees_with_a_hash_map_on_several_threads_and_so_does_a_reader_of_its_changes() {
        let table = Table::new().unwrap();
        let blocks = &table.blocks;
        let exercise = |thread: usize| {
            let (mut rng, mut model) = (fastrand::Rng::with_seed(thread as u64), HashMap::new());
            for birth in 0..100_000 {
                // Threads share buckets, since blocks of 4 bytes do, but no address.
                let address = (rng.usize(..4) << 26) + 16 * rng.usize(1..5000) + 4 * thread;
                let kind = [Kind::Heap, Kind::Pooled, Kind::Gpu(rng.u8(..))][rng.usize(..3)];
                let size = if rng.bool() { rng.usize(..1 << 31) } else { rng.usize(..1 << 30) << 12 };
                let (origin, is_resized) = (Origin(rng.u32(..1 << 24)), rng.bool());
                let block = Block { address, size, kind, is_resized, origin, birth };
                if rng.bool() {
                    assert!(blocks.insert(block));
                    model.insert(address, block);
                } else {
                    assert_eq!(blocks.remove(address), model.remove(&address));
                }
            }
            model
        };
        let mut followed = HashMap::new();
        let mut follow =
            || followed.extend(blocks.take_changes().flatten().map(|slot| (slot, blocks.in_slot(slot))));
        let expected: HashMap<usize, Block> = std::thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || exercise(thread)));
            while !threads.iter().all(|thread| thread.is_finished()) {
                follow();
            }
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        follow();
        let by_address = |block: Block| (block.address, block);
        assert_eq!(HashMap::from_iter(blocks.live().map(by_address)), expected);
        assert_eq!(HashMap::from_iter(followed.into_values().flatten().map(by_address)), expected);
        assert!(expected.values().all(|block| blocks.find(block.address).unwrap().1 == *block));
        let on_heap = || expected.values().filter(|block| block.kind.gpu().is_none());
        assert_eq!(blocks.heap_blocks(), on_heap().count() as u64);
        assert_eq!(blocks.heap_bytes(), on_heap().map(|block| block.size as u64).sum());
    }
}
