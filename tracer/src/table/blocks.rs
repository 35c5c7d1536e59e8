//! The live blocks. Each has a slot that never moves, and is found by a chained hash of its address.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use super::StackId;
use crate::mix;
use crate::sys::SpinLock;

/// A Python process with this many objects takes some 10 GB.
const MAX_BLOCKS: usize = 1 << 27;
/// One for each 16 bytes of a 64 MiB heap.
const BUCKETS: usize = 1 << 22;
/// Threads mostly work in different pages, and so in different shards.
const SHARDS: usize = 64;
const BUCKETS_IN_A_PAGE: usize = 256;
/// The slots that a shard takes at a time.
const BATCH: u32 = 32;
const BIRTH_BITS: u32 = 40;
const KIND_SHIFT: u32 = 55;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Heap,
    /// On the heap, and reallocated at least once.
    Resized,
    Mapping,
    /// On the GPU of this number. CUDA gives it an address that nothing on the host has.
    Gpu(u8),
}

impl Kind {
    pub fn gpu(self) -> Option<u8> {
        if let Self::Gpu(number) = self { Some(number) } else { None }
    }

    /// It is never 0.
    #[inline]
    fn code(self) -> u64 {
        match self {
            Self::Heap => 1,
            Self::Resized => 2,
            Self::Mapping => 3,
            Self::Gpu(number) => 256 + u64::from(number),
        }
    }

    #[inline]
    fn from_code(code: u64) -> Option<Self> {
        match code {
            1 => Some(Self::Heap),
            2 => Some(Self::Resized),
            3 => Some(Self::Mapping),
            256.. => Some(Self::Gpu(code as u8)),
            _ => None,
        }
    }
}

/// Where a block was made. Under an interpreter, the native stack ends where the interpreted one begins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    pub native: StackId,
    pub interpreted: StackId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block {
    pub address: usize,
    pub size: usize,
    pub kind: Kind,
    pub origin: Origin,
    /// How many allocations came before it, modulo 2^40.
    pub birth: u64,
}

#[repr(C)]
struct Slot {
    /// 0 while it is free.
    kind_and_size: AtomicU64,
    address: AtomicU64,
    interpreted_and_birth: AtomicU64,
    native: AtomicU32,
    /// In its bucket, or in its shard's free list.
    next: AtomicU32,
}

impl Slot {
    #[inline]
    fn write(&self, block: Block) {
        let Origin { native, interpreted } = block.origin;
        self.address.store(block.address as u64, Relaxed);
        self.interpreted_and_birth
            .store((u64::from(interpreted.0) << BIRTH_BITS) | (block.birth % (1 << BIRTH_BITS)), Relaxed);
        self.native.store(native.0, Relaxed);
        self.kind_and_size.store(block.kind.code() << KIND_SHIFT | block.size as u64, Release);
    }

    /// A slot that changes while it is read counts as free: its block is too young to matter.
    #[inline]
    fn read(&self) -> Option<Block> {
        let (stamp, head) = (self.interpreted_and_birth.load(Acquire), self.kind_and_size.load(Acquire));
        let kind = Kind::from_code(head >> KIND_SHIFT)?;
        let origin = Origin {
            native: StackId(self.native.load(Relaxed)),
            interpreted: StackId((stamp >> BIRTH_BITS) as u32),
        };
        let (address, size) = (self.address.load(Relaxed) as usize, (head % (1 << KIND_SHIFT)) as usize);
        fence(Acquire);
        (self.interpreted_and_birth.load(Relaxed) == stamp).then_some(Block {
            address,
            size,
            kind,
            origin,
            birth: stamp % (1 << BIRTH_BITS),
        })
    }
}

#[repr(C, align(64))]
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
pub struct Blocks {
    /// Slot 0 is never used, and ends a list.
    last_slot: AtomicU32,
    shards: [Shard; SHARDS],
    buckets: [AtomicU32; BUCKETS],
    slots: [Slot; MAX_BLOCKS],
}

impl Blocks {
    /// Every slot that has ever been used, in a fixed order.
    pub fn slots(&self) -> impl ExactSizeIterator<Item = Option<Block>> {
        self.slots[..=(self.last_slot.load(Acquire) as usize).min(MAX_BLOCKS - 1)].iter().map(Slot::read)
    }

    pub fn heap_bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.heap_bytes.load(Relaxed)).fold(0, u64::wrapping_add)
    }

    pub fn heap_blocks(&self) -> u64 {
        self.shards.iter().map(|shard| shard.heap_blocks.load(Relaxed)).fold(0, u64::wrapping_add)
    }

    /// Neighbouring blocks get neighbouring buckets, so the table is as kind to the cache as the heap is.
    #[inline]
    fn home(&self, address: usize) -> (&Shard, &AtomicU32) {
        let unit = address / 16;
        let offset = (mix(0, (unit / BUCKETS) as u64) >> 40) as usize;
        let bucket = unit.wrapping_add(offset) % BUCKETS;
        (&self.shards[bucket / BUCKETS_IN_A_PAGE % SHARDS], &self.buckets[bucket])
    }

    #[inline]
    fn slot(&self, index: u32) -> &Slot {
        &self.slots[index as usize % MAX_BLOCKS]
    }

    /// False if there is no room.
    #[inline]
    pub(crate) fn insert(&self, block: Block) -> bool {
        let (shard, bucket) = self.home(block.address);
        let mut free = shard.free.lock();
        // The address is still listed if it was freed by a call that the hooks do not see.
        self.unlink(shard, bucket, &mut free, block.address);
        let Some(index) = self.fill(&mut free, block) else { return false };
        self.slot(index).next.store(bucket.load(Relaxed), Relaxed);
        bucket.store(index, Relaxed);
        shard.count(&block, 1);
        true
    }

    #[inline]
    pub(crate) fn remove(&self, address: usize) -> Option<Block> {
        let (shard, bucket) = self.home(address);
        self.unlink(shard, bucket, &mut shard.free.lock(), address)
    }

    pub fn contains(&self, address: usize) -> bool {
        let (shard, bucket) = self.home(address);
        let _free = shard.free.lock();
        let chain = std::iter::successors(Some(bucket.load(Relaxed)), |index| {
            Some(self.slot(*index).next.load(Relaxed))
        });
        chain
            .take_while(|index| *index != 0)
            .any(|index| self.slot(index).address.load(Relaxed) == address as u64)
    }

    /// Gives a slot to a block that is not looked up by its address.
    pub(super) fn insert_unlisted(&self, block: Block) -> Option<u32> {
        self.fill(&mut self.home(block.address).0.free.lock(), block)
    }

    pub(super) fn remove_unlisted(&self, index: u32, address: usize) -> Option<Block> {
        self.vacate(&mut self.home(address).0.free.lock(), index)
    }

    #[inline]
    fn unlink(&self, shard: &Shard, bucket: &AtomicU32, free: &mut u32, address: usize) -> Option<Block> {
        let mut link = bucket;
        while let index @ 1.. = link.load(Relaxed) {
            let slot = self.slot(index);
            if slot.address.load(Relaxed) == address as u64 {
                link.store(slot.next.load(Relaxed), Relaxed);
                return self.vacate(free, index).inspect(|block| shard.count(block, -1));
            }
            link = &slot.next;
        }
        None
    }

    #[inline]
    fn fill(&self, free: &mut u32, block: Block) -> Option<u32> {
        let index = if *free == 0 { self.new_batch()? } else { *free };
        *free = self.slot(index).next.load(Relaxed);
        self.slot(index).write(block);
        Some(index)
    }

    #[inline]
    fn vacate(&self, free: &mut u32, index: u32) -> Option<Block> {
        let (slot, block) = (self.slot(index), self.slot(index).read());
        slot.kind_and_size.store(0, Release);
        slot.next.store(std::mem::replace(free, index), Relaxed);
        block
    }

    /// The first of a list of slots that have never been used.
    #[cold]
    fn new_batch(&self) -> Option<u32> {
        let take = |last: u32| Some(last + BATCH).filter(|last| (*last as usize) < MAX_BLOCKS);
        let first = self.last_slot.fetch_update(Release, Relaxed, take).ok()? + 1;
        (first..first + BATCH - 1).for_each(|index| self.slot(index).next.store(index + 1, Relaxed));
        Some(first)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::Table;
    use crate::sys::Mapped;

    #[test]
    fn it_agrees_with_a_hash_map_on_several_threads() {
        let table = Mapped::<Table>::zeroed().unwrap();
        let blocks = &table.blocks;
        let exercise = |thread: usize| {
            let (mut rng, mut model) = (fastrand::Rng::with_seed(thread as u64), HashMap::new());
            for birth in 0..100_000 {
                // Threads share buckets, since blocks of 4 bytes do, but no address.
                let address = (rng.usize(..4) << 26) + 16 * rng.usize(1..5000) + 4 * thread;
                let origin =
                    Origin { native: StackId(rng.u32(..)), interpreted: StackId(rng.u32(..1 << 24)) };
                let kind = [Kind::Heap, Kind::Resized, Kind::Gpu(rng.u8(..))][rng.usize(..3)];
                let block = Block { address, size: rng.usize(..1 << 40), kind, origin, birth };
                if rng.bool() {
                    assert!(blocks.insert(block));
                    model.insert(address, block);
                } else {
                    assert_eq!(blocks.remove(address), model.remove(&address));
                }
            }
            model
        };
        let expected: HashMap<usize, Block> = std::thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || exercise(thread)));
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(
            HashMap::from_iter(blocks.slots().flatten().map(|block| (block.address, block))),
            expected
        );
        let on_heap = || expected.values().filter(|block| block.kind.gpu().is_none());
        assert_eq!(blocks.heap_blocks(), on_heap().count() as u64);
        assert_eq!(blocks.heap_bytes(), on_heap().map(|block| block.size as u64).sum());
    }
}
