//! Reads a process's memory without making any more of it resident.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use foldhash::HashMap;
use plateau_tracer::sys::page_size;

use super::mappings::Mappings;
use super::process::Process;
use crate::evidence::MappingKind;

pub(crate) const WORD: usize = size_of::<usize>();
/// The smallest that a page can be. The cache has 16 MiB of them.
const PAGE: usize = 4096;
const CACHED_PAGES: usize = 4096;
/// What is read at once when reading goes from one page to the next.
const PAGES_AHEAD: usize = 16;
/// Which pages are in use is asked for this much at a time.
const REGION: usize = 2 << 20;

/// Each page has one place, by its number.
struct Cache {
    /// The number of the page in each place. Page 0 is never mapped, so zeros are true of it.
    numbers: Vec<usize>,
    words: Vec<usize>,
    /// For each region, whether each of its pages may be read.
    readable: HashMap<usize, Box<[bool; REGION / PAGE]>>,
}

/// What is not mapped, or has never been written, reads as zeros.
pub(crate) struct Memory<'a> {
    file: File,
    pub mappings: &'a Mappings,
    cache: RefCell<Cache>,
}

impl<'a> Memory<'a> {
    /// This takes the right to trace the process, and does not stop it.
    pub fn open(process: &Process, mappings: &'a Mappings) -> io::Result<Self> {
        let (numbers, words) = (vec![0; CACHED_PAGES], vec![0; CACHED_PAGES * PAGE / WORD]);
        let cache = Cache { numbers, words, readable: HashMap::default() };
        Ok(Self { file: File::open(process.path("mem"))?, mappings, cache: cache.into() })
    }

    #[inline]
    pub fn word(&self, address: usize) -> usize {
        let (cache, page) = (&mut *self.cache.borrow_mut(), address / PAGE);
        if cache.numbers[page % CACHED_PAGES] != page {
            self.load(cache, page);
        }
        cache.words[address / WORD % (CACHED_PAGES * PAGE / WORD)]
    }

    pub fn byte(&self, address: usize) -> u8 {
        self.word(address).to_ne_bytes()[address % WORD]
    }

    #[cfg(all(feature = "cli", target_arch = "x86_64"))]
    pub fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        range.map(|address| self.byte(address)).collect()
    }

    /// Calls `visit` with the address and the value of each word that is not 0.
    #[inline]
    pub fn scan(&self, range: Range<usize>, mut visit: impl FnMut(usize, usize)) {
        let (mut at, end) = (range.start.next_multiple_of(WORD), range.end / WORD * WORD);
        while at < end {
            if at.is_multiple_of(PAGE)
                && end - at >= PAGE
                && !self.is_readable(&mut self.cache.borrow_mut(), at / PAGE)
            {
                at += PAGE;
                continue;
            }
            if let word @ 1.. = self.word(at) {
                visit(at, word);
            }
            at += WORD;
        }
    }

    /// Forgets what has been read of a block that is known to be in use, and whatever was known of its pages.
    pub fn refresh(&self, block: Range<usize>) {
        let cache = &mut *self.cache.borrow_mut();
        for page in block.start / PAGE..block.end.div_ceil(PAGE) {
            if !self.is_readable(cache, page) {
                let region = cache.readable.entry(page * PAGE / REGION * REGION);
                region.or_insert_with(|| Box::new([false; _]))[page % (REGION / PAGE)] = true;
            }
            // No address is in the last page.
            Some(&mut cache.numbers[page % CACHED_PAGES])
                .filter(|number| **number == page)
                .into_iter()
                .for_each(|number| *number = usize::MAX);
        }
    }

    #[cold]
    fn load(&self, cache: &mut Cache, page: usize) {
        let place = page % CACHED_PAGES;
        let is_next = cache.numbers[page.wrapping_sub(1) % CACHED_PAGES] == page.wrapping_sub(1);
        let wanted = if is_next { PAGES_AHEAD.min(CACHED_PAGES - place) } else { 1 };
        let readable = (page..page + wanted).take_while(|page| self.is_readable(cache, *page)).count();
        let pages = readable.max(1);
        let bytes: &mut [u8] =
            bytemuck::cast_slice_mut(&mut cache.words[place * PAGE / WORD..][..pages * PAGE / WORD]);
        let length = self.file.read_at(&mut bytes[..readable * PAGE], (page * PAGE) as u64).unwrap_or(0);
        bytes[length..].fill(0);
        (0..pages).for_each(|index| cache.numbers[place + index] = page + index);
    }

    /// Reading a page that is not there would bring it in, and a device's could do anything.
    fn is_readable(&self, cache: &mut Cache, page: usize) -> bool {
        let start = page * PAGE / REGION * REGION;
        if let Some(known) = cache.readable.get(&start) {
            return known[page % (REGION / PAGE)];
        }
        let mut mappings = self.mappings.overlapping(start..start.saturating_add(REGION)).peekable();
        if mappings.peek().is_none() {
            return false;
        }
        let look_up = || {
            let mut readable = Box::new([false; REGION / PAGE]);
            for mapping in mappings.filter(|mapping| mapping.kind != MappingKind::File) {
                let part = mapping.addresses.start.max(start)..mapping.addresses.end.min(start + REGION);
                let own = &mut readable[(part.start - start) / PAGE..(part.end - start) / PAGE];
                own.fill(true);
                if mapping.kind != MappingKind::Library || mapping.path.is_none() {
                    let mut pages = own.chunks_mut(page_size() / PAGE);
                    self.mappings.visit_pages(part, |is_used| {
                        pages.next().into_iter().for_each(|page| page.fill(is_used))
                    });
                }
            }
            readable
        };
        cache.readable.entry(start).or_insert_with(look_up)[page % (REGION / PAGE)]
    }
}
