//! The live blocks, by address: open addressing, with deletion that leaves no tombstones.

use super::sys::{Mapped, Zeroed};

const FIRST_CAPACITY: usize = 1 << 12;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Block {
    /// 0 in an empty slot.
    pub address: usize,
    pub size: usize,
    pub site: u32,
    /// The call during which it was made.
    pub call: u32,
}

// SAFETY: it holds only integers.
unsafe impl Zeroed for Block {}

pub struct Blocks {
    slots: Mapped<Block>,
    used: usize,
}

impl Blocks {
    pub fn new() -> Option<Self> {
        Some(Self { slots: Mapped::zeroed(FIRST_CAPACITY)?, used: 0 })
    }

    pub fn bytes(&self) -> usize {
        self.slots.bytes()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Block> {
        self.slots.iter().filter(|block| block.address != 0)
    }

    /// Gives the block that had the same address, if its end was missed. Fails only without memory to grow.
    pub fn insert(&mut self, block: Block) -> Result<Option<Block>, ()> {
        if self.used * 2 >= self.slots.len() {
            let mut larger = Self { slots: Mapped::zeroed(self.slots.len() * 2).ok_or(())?, used: self.used };
            for block in self.iter() {
                let slot = larger.find(block.address);
                larger.slots[slot] = *block;
            }
            *self = larger;
        }
        let slot = self.find(block.address);
        let old = std::mem::replace(&mut self.slots[slot], block);
        self.used += usize::from(old.address == 0);
        Ok(Some(old).filter(|old| old.address != 0))
    }

    pub fn remove(&mut self, address: usize) -> Option<Block> {
        let (mask, mut hole) = (self.slots.len() - 1, self.find(address));
        let removed = Some(self.slots[hole]).filter(|block| block.address != 0)?;
        let mut next = (hole + 1) & mask;
        while self.slots[next].address != 0 {
            // A block moves back into the hole unless that would put it before its home.
            if next.wrapping_sub(self.home(self.slots[next].address)) & mask >= next.wrapping_sub(hole) & mask
            {
                self.slots[hole] = self.slots[next];
                hole = next;
            }
            next = (next + 1) & mask;
        }
        self.slots[hole].address = 0;
        self.used -= 1;
        Some(removed)
    }

    fn home(&self, address: usize) -> usize {
        (address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) & (self.slots.len() - 1)
    }

    /// The slot that has `address`, or the empty one where it belongs.
    fn find(&self, address: usize) -> usize {
        let mut slot = self.home(address);
        while ![0, address].contains(&self.slots[slot].address) {
            slot = (slot + 1) & (self.slots.len() - 1);
        }
        slot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_hash_map() {
        let (mut blocks, mut model) = (Blocks::new().unwrap(), std::collections::HashMap::new());
        let mut rng = fastrand::Rng::with_seed(1);
        for size in 0..200_000 {
            let block = Block { address: 16 * rng.usize(1..20_000), size, ..Block::default() };
            match rng.bool() {
                true => assert_eq!(blocks.insert(block), Ok(model.insert(block.address, block))),
                false => assert_eq!(blocks.remove(block.address), model.remove(&block.address)),
            }
        }
        assert_eq!(blocks.iter().count(), model.len());
    }
}
