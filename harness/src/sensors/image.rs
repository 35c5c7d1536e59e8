//! A program or a library as it is loaded. It is read from memory, since its file may have been replaced.

use std::ops::Range;

use super::memory::Memory;
use crate::evidence::MappingKind;

/// Offsets in ELF's header and in each of its segments' headers.
const SEGMENTS: usize = 32;
const SEGMENT_COUNT: usize = 56;
const ADDRESS: usize = 16;
const SIZE_IN_MEMORY: usize = 40;

pub(crate) struct Image<'a> {
    memory: &'a Memory<'a>,
    pub path: &'a str,
    header: usize,
    /// What is added to the addresses in its file.
    pub bias: usize,
}

impl<'a> Image<'a> {
    pub fn all(memory: &'a Memory<'a>) -> impl Iterator<Item = Self> {
        let files = memory
            .mappings
            .all
            .iter()
            .filter(|mapping| mapping.kind == MappingKind::Library && mapping.offset == 0);
        files.filter_map(move |mapping| {
            let (path, header) = (mapping.path.as_deref()?, mapping.addresses.start);
            let unplaced = Self { memory, path, header, bias: 0 };
            let is_elf = memory.word(header).to_ne_bytes().starts_with(b"\x7fELF");
            let first = is_elf.then(|| unplaced.segments(libc::PT_LOAD).next())??;
            Some(Self { bias: header.wrapping_sub(first.start), ..unplaced })
        })
    }

    pub fn name(&self) -> &'a str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub fn segments(&self, kind: u32) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let Self { memory, header, bias, .. } = *self;
        let (first, count) =
            (header.wrapping_add(memory.word(header + SEGMENTS)), memory.word(header + SEGMENT_COUNT) as u16);
        let headers = (0..count.into())
            .map(move |index: usize| first.wrapping_add(index * size_of::<libc::Elf64_Phdr>()));
        headers.filter(move |at| memory.word(*at) as u32 == kind).map(move |at| {
            let start = bias.wrapping_add(memory.word(at + ADDRESS));
            start..start.saturating_add(memory.word(at + SIZE_IN_MEMORY))
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(libc::PT_LOAD).any(|segment| segment.contains(&address))
    }
}

#[cfg(all(feature = "cli", target_arch = "x86_64"))]
impl Image<'_> {
    pub fn code(&self) -> impl Iterator<Item = Range<usize>> {
        let mappings =
            self.segments(libc::PT_LOAD).flat_map(|segment| self.memory.mappings.overlapping(segment));
        mappings.filter(|mapping| mapping.is_code).map(|mapping| mapping.addresses.clone())
    }

    /// The address of a symbol that it gives to others.
    pub fn exported(&self, name: &str) -> Option<usize> {
        use super::memory::WORD;
        const STRINGS: usize = 5;
        const SYMBOLS: usize = 6;
        const SYMBOL: usize = size_of::<libc::Elf64_Sym>();
        let (memory, dynamic) = (self.memory, self.segments(libc::PT_DYNAMIC).next()?);
        let table = |tag| {
            let value = memory
                .word(dynamic.clone().step_by(2 * WORD).find(|entry| memory.word(*entry) == tag)? + WORD);
            Some(if self.contains(value) { value } else { value.wrapping_add(self.bias) })
        };
        // Nothing says how many symbols there are, but every linker puts their names after them.
        let (strings, wanted) = (table(STRINGS)?, [name.as_bytes(), &[0]].concat());
        let is_it = |symbol: &usize| {
            let (text, section) =
                (strings + memory.word(*symbol) as u32 as usize, memory.word(*symbol) >> 48);
            section != 0 && wanted.iter().enumerate().all(|(index, byte)| memory.byte(text + index) == *byte)
        };
        (table(SYMBOLS)?..strings)
            .step_by(SYMBOL)
            .find(is_it)
            .map(|symbol| self.bias.wrapping_add(memory.word(symbol + WORD)))
    }
}
