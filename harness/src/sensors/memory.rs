//! Reads a process's memory without making any more of it resident.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use plateau_tracer::sys::page_size;

use super::mappings::Mappings;
use super::process::Process;
use crate::evidence::MappingKind;

pub(crate) const WORD: usize = size_of::<usize>();
const CHUNK: usize = 64 << 10;
/// The cache has this many chunks, which bounds it at 256 MiB.
const CACHED_CHUNKS: usize = 4096;

type Chunk = Rc<Vec<u8>>;

/// What is not mapped, or has never been written, reads as zeros.
pub(crate) struct Memory<'a> {
    file: File,
    pub mappings: &'a Mappings,
    /// Each chunk has one place, by its number.
    cache: RefCell<Vec<Option<(usize, Chunk)>>>,
}

impl<'a> Memory<'a> {
    /// This takes the right to trace the process, and does not stop it.
    pub fn open(process: &Process, mappings: &'a Mappings) -> io::Result<Self> {
        Ok(Self { file: File::open(process.path("mem"))?, mappings, cache: vec![None; CACHED_CHUNKS].into() })
    }

    pub fn word(&self, address: usize) -> usize {
        let (number, offset) = (address / CHUNK, address % CHUNK / WORD * WORD);
        usize::from_ne_bytes(*self.chunk(number)[offset..].first_chunk().expect("it is aligned"))
    }

    pub fn byte(&self, address: usize) -> u8 {
        self.chunk(address / CHUNK)[address % CHUNK]
    }

    #[cfg(all(feature = "cli", target_arch = "x86_64"))]
    pub fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        let (first, end) = (range.start / CHUNK, range.end.div_ceil(CHUNK));
        let chunks = Vec::from_iter((first..end).flat_map(|number| self.chunk(number).to_vec()));
        chunks[range.start % CHUNK..][..range.len()].into()
    }

    /// Calls `visit` with the address and the value of each word that is not 0.
    pub fn scan(&self, range: Range<usize>, mut visit: impl FnMut(usize, usize)) {
        let (mut at, end) = (range.start.next_multiple_of(WORD), range.end / WORD * WORD);
        while at < end {
            let (chunk, stop) = (self.chunk(at / CHUNK), end.min((at / CHUNK + 1) * CHUNK));
            let words = chunk[at % CHUNK..][..stop - at]
                .as_chunks()
                .0
                .iter()
                .map(|bytes| usize::from_ne_bytes(*bytes));
            (at..)
                .step_by(WORD)
                .zip(words)
                .filter(|(_, word)| *word != 0)
                .for_each(|(address, word)| visit(address, word));
            at = stop;
        }
    }

    fn chunk(&self, number: usize) -> Chunk {
        let place = &mut self.cache.borrow_mut()[number % CACHED_CHUNKS];
        if place.as_ref().is_none_or(|(cached, _)| *cached != number) {
            *place = Some((number, self.load(number * CHUNK).into()));
        }
        place.as_ref().expect("it was filled").1.clone()
    }

    /// Reading a page that is not there would bring it in, and a device's could do anything.
    fn load(&self, start: usize) -> Vec<u8> {
        let (mut bytes, page, end) = (vec![0; CHUNK], page_size(), start.saturating_add(CHUNK));
        for mapping in
            self.mappings.overlapping(start..end).filter(|mapping| mapping.kind != MappingKind::File)
        {
            let part = mapping.addresses.start.max(start)..mapping.addresses.end.min(end);
            let is_program = mapping.kind == MappingKind::Library && mapping.path.is_some();
            let (mut used, mut at) = (Vec::new(), part.start);
            if is_program || self.mappings.visit_pages(part.clone(), |is_used| used.push(is_used)).is_none() {
                used = vec![true; part.len().div_ceil(page)];
            }
            for run in used.chunk_by(PartialEq::eq) {
                let length = (run.len() * page).min(part.end - at);
                if run[0] {
                    let _unless_unmapped_since =
                        self.file.read_exact_at(&mut bytes[at - start..][..length], at as u64);
                }
                at += length;
            }
        }
        bytes
    }
}
