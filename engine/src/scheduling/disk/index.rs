//! Which entry is where in the file of entries.
//!
//! That file is a ring: a new entry goes after the last, over the oldest. The records are a ring too, in memory and in a file of
//! their own. So nothing is ever deleted, and an entry is gone once either ring has come round to it.

use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::xxh3_64;

use super::digest::Digest;
use crate::error::Result;
use crate::memory::{Buffer, Memory};

/// There is a record for each so many bytes of the cache, within these limits. A real model's entries are larger.
const BYTES_PER_RECORD: u64 = 256 << 10;
const FEWEST_RECORDS: u64 = 256;
const MOST_RECORDS: u64 = 1 << 20;
/// An entry that is used is written again once so many quarters of a ring have passed it, so those that go are the unused ones.
const FRESH_QUARTERS: u64 = 3;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Record {
    pub key: Digest,
    /// The bytes that were written before it, in all rounds of the ring.
    position: u64,
    bytes: u64,
    ring_bytes: u64,
    checksum: u64,
}

impl Record {
    pub fn offset(&self) -> u64 {
        self.position % self.ring_bytes
    }

    fn expected_checksum(&self) -> u64 {
        xxh3_64(&bytemuck::bytes_of(self)[..std::mem::offset_of!(Self, checksum)])
    }
}

pub(super) struct Index {
    /// Record number n is in slot n modulo their count.
    pub records: Buffer<Record>,
    /// For each bucket the number of its newest record, and for each slot that of the one before it in its bucket. 0 is none.
    newest: Buffer<u64>,
    earlier: Buffer<u64>,
    slots: u64,
    next_number: u64,
    /// The position after the newest entry.
    end: u64,
    pub ring_bytes: u64,
}

impl Index {
    /// The two files together take no more than `disk_bytes`.
    pub fn new(memory: &mut Memory, disk_bytes: u64) -> Result<Self> {
        let slots = (disk_bytes / BYTES_PER_RECORD).clamp(FEWEST_RECORDS, MOST_RECORDS);
        Ok(Self {
            records: memory.scratch("disk cache's records", slots as usize)?,
            newest: memory.scratch("disk cache's index", slots as usize)?,
            earlier: memory.scratch("disk cache's chains", slots as usize)?,
            slots,
            next_number: slots,
            end: 0,
            ring_bytes: disk_bytes.saturating_sub(slots * size_of::<Record>() as u64),
        })
    }

    /// Takes in the records that have been read from their file. Any that is damaged, or of a ring of another size, is passed over.
    pub fn adopt_records(&mut self) {
        let ring_bytes = self.ring_bytes;
        let is_sound = |record: &Record| {
            record.ring_bytes == ring_bytes && record.checksum == record.expected_checksum()
        };
        let sound = (0..).zip(self.records.iter()).filter(|(_, record)| is_sound(record));
        let Some((last, newest)) = sound.max_by_key(|(_, record)| record.position) else { return };
        (self.end, self.next_number) = (newest.position + newest.bytes, self.slots + last + 1);
        for _ in 0..self.slots {
            if is_sound(&self.records[self.slot(self.next_number)]) {
                self.link(self.next_number);
            }
            self.next_number += 1;
        }
    }

    pub fn find(&self, key: Digest) -> Option<Record> {
        self.newest_with(key, 4).map(|slot| self.records[slot])
    }

    pub fn is_fresh(&self, key: Digest) -> bool {
        self.newest_with(key, FRESH_QUARTERS).is_some()
    }

    /// For an entry that could not be written or read.
    pub fn forget(&mut self, key: Digest) {
        while let Some(slot) = self.newest_with(key, 4) {
            self.records[slot].key = Digest::zeroed();
        }
    }

    /// Gives the slot of the new record too.
    pub fn append(&mut self, key: Digest, bytes: u64) -> (usize, Record) {
        let Self { end, ring_bytes, .. } = *self;
        let position =
            if end % ring_bytes + bytes > ring_bytes { end.next_multiple_of(ring_bytes) } else { end };
        let (slot, mut record) =
            (self.slot(self.next_number), Record { key, position, bytes, ring_bytes, checksum: 0 });
        record.checksum = record.expected_checksum();
        self.records[slot] = record;
        self.link(self.next_number);
        (self.next_number, self.end) = (self.next_number + 1, position + bytes);
        (slot, record)
    }

    fn slot(&self, number: u64) -> usize {
        (number % self.slots) as usize
    }

    fn link(&mut self, number: u64) {
        let (slot, bucket) = (self.slot(number), self.slot(self.records[self.slot(number)].key.short()));
        self.earlier[slot] = std::mem::replace(&mut self.newest[bucket], number);
    }

    /// The slot of a record that neither ring has passed by more than so many `quarters`.
    fn newest_with(&self, key: Digest, quarters: u64) -> Option<usize> {
        let chain = std::iter::successors(Some(self.newest[self.slot(key.short())]), |number| {
            Some(self.earlier[self.slot(*number)])
        });
        let recent =
            chain.take_while(|number| *number > 0 && self.next_number - number <= self.slots * quarters / 4);
        let is_it = |record: &Record| {
            record.key == key && self.end - record.position <= self.ring_bytes / 4 * quarters
        };
        recent.map(|number| self.slot(number)).find(|slot| is_it(&self.records[*slot]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The file is modelled as the number of the entry that last wrote each of its KiB.
    #[test]
    fn what_is_found_has_not_been_overwritten_and_what_is_recent_is_found_across_restarts() {
        const KIB: u64 = 1 << 10;
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (disk_bytes, largest) = (rng.u64(100..900) * KIB, rng.u64(1..20));
            let new = || Index::new(&mut Memory::new(false), disk_bytes).unwrap();
            let key = |number: u32| Digest::zeroed().and(&number.to_le_bytes());
            let (mut index, mut file) = (new(), vec![u32::MAX; (disk_bytes / KIB) as usize]);
            let extent = |record: Record| {
                (record.offset() / KIB) as usize..((record.offset() + record.bytes) / KIB) as usize
            };
            for number in 0..1500 {
                let (_, record) = index.append(key(number), rng.u64(1..=largest) * KIB);
                assert!(record.offset() + record.bytes <= index.ring_bytes);
                file[extent(record)].fill(number);
                if rng.u8(..50) == 0 {
                    let before = std::mem::replace(&mut index, new());
                    index.records.copy_from_slice(&before.records);
                    index.adopt_records();
                }
                let other = rng.u32(number.saturating_sub(400)..=number);
                let is_intact = |record| file[extent(record)].iter().all(|writer| *writer == other);
                assert!(index.find(key(other)).map_or(number - other > 1, is_intact), "seed {seed}");
            }
        }
    }
}
