//! What is recorded of a block, and how that fits into 20 bytes.

use super::Origin;

const ADDRESS_BITS: u32 = 48;
const BIRTH_BITS: u32 = 40;
/// Sizes from here on are kept in pages, and up to 8 TiB.
const HUGE: usize = 1 << 31;
const PAGE: usize = 4096;
const GPU: u64 = 1 << 8;
const RESIZED: u64 = 1 << 9;

/// Linux maps nothing here unless it is asked to. A block that a program knows only by a handle is recorded at one of these addresses.
pub const STAND_IN_ADDRESSES: std::ops::Range<usize> = 1 << 47..(1 << 47) + (1 << 44);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// From `malloc`.
    Heap,
    /// From the pools of an interpreter's own allocator.
    Pooled,
    Mapping,
    /// On the GPU of this number. CUDA gives it an address that nothing on the host has.
    Gpu(u8),
}

impl Kind {
    pub fn gpu(self) -> Option<u8> {
        if let Self::Gpu(number) = self { Some(number) } else { None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block {
    pub address: usize,
    pub size: usize,
    pub kind: Kind,
    /// Whether it has been reallocated.
    pub is_resized: bool,
    pub origin: Origin,
    /// How many allocations came before it, modulo 2^40.
    pub birth: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Packed {
    /// The kind and the address. It is never 0.
    pub head: u64,
    /// The origin and the birth.
    pub stamp: u64,
    pub size: u32,
}

impl Block {
    /// `None` for an address beyond 48 bits, which Linux gives only to a program that asks for one.
    #[inline(always)]
    pub(super) fn pack(self) -> Option<Packed> {
        let kind = match self.kind {
            Kind::Heap => 1,
            Kind::Pooled => 2,
            Kind::Mapping => 3,
            Kind::Gpu(number) => GPU | u64::from(number),
        };
        let size = if self.size < HUGE { self.size } else { HUGE + self.size.div_ceil(PAGE).min(HUGE - 1) };
        (self.address >> ADDRESS_BITS == 0).then_some(Packed {
            head: (kind | if self.is_resized { RESIZED } else { 0 }) << ADDRESS_BITS | self.address as u64,
            stamp: (u64::from(self.origin.0) << BIRTH_BITS) | (self.birth % (1 << BIRTH_BITS)),
            size: size as u32,
        })
    }
}

impl Packed {
    #[inline(always)]
    pub fn address(head: u64) -> usize {
        (head % (1 << ADDRESS_BITS)) as usize
    }

    #[inline(always)]
    pub fn unpack(self) -> Option<Block> {
        let (code, size) = (self.head >> ADDRESS_BITS, self.size as usize);
        let kind = match code & !RESIZED {
            1 => Kind::Heap,
            2 => Kind::Pooled,
            3 => Kind::Mapping,
            GPU.. => Kind::Gpu(code as u8),
            _ => return None,
        };
        Some(Block {
            address: Self::address(self.head),
            size: if size < HUGE { size } else { (size - HUGE) * PAGE },
            kind,
            is_resized: code & RESIZED != 0,
            origin: Origin((self.stamp >> BIRTH_BITS) as u32),
            birth: self.stamp % (1 << BIRTH_BITS),
        })
    }
}
