//! A process's mappings at one moment: what each is for, and which pages are resident.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use plateau_tracer::storage::FILE_NAME;
use plateau_tracer::sys::page_size;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps, MountInfos, PageInfo};

use super::process::Process;
use crate::evidence::MappingKind;

/// A thread's stack follows an inaccessible guard of no more than this.
const LARGEST_GUARD: usize = 1 << 20;
/// glibc aligns the heaps of other threads than the main one to this.
pub(super) const HEAP_ALIGNMENT: usize = 64 << 20;
/// Looking at each page of more than this would take seconds.
const LARGEST_SCAN: usize = 64 << 30;

/// NVIDIA's come first, and then those of WSL, AMD's ROCm and Vulkan. A driver's library alone shows nothing: PyTorch loads
/// CUDA's whether or not it uses a GPU.
const GPU_FILES: [&str; 4] = ["/dev/nvidia", "/dev/dxg", "/dev/kfd", "/dev/dri/renderD"];

#[derive(Debug, Clone)]
pub(crate) struct Mapping {
    pub addresses: Range<usize>,
    pub kind: MappingKind,
    pub is_writable: bool,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "attaching is for x86-64"))]
    pub is_code: bool,
    /// Whether it is the heap that `brk` extends.
    pub is_break: bool,
    /// Its file, if it has one, and that file's device and inode.
    pub path: Option<String>,
    pub file_id: (u64, u64),
    pub offset: u64,
    pub rss_bytes: u64,
    swapped_bytes: u64,
}

/// Sorted by address. The tracer's own table is left out.
#[derive(Default)]
pub(crate) struct Mappings {
    pub all: Vec<Mapping>,
    pagemap: Pagemap,
}

/// The kernel's word on each page of a process.
#[derive(Default)]
pub(super) struct Pagemap(Option<File>);

impl Pagemap {
    pub fn open(process: &Process) -> Self {
        Self(File::open(process.path("pagemap")).ok())
    }

    pub fn visit(&self, range: Range<usize>, mut visit: impl FnMut(PageInfo)) -> Option<()> {
        const ENTRY: usize = size_of::<u64>();
        let (page, mut buffer) = (page_size(), [0; 1 << 12]);
        let pages = range.start / page..range.end.div_ceil(page);
        for start in pages.clone().step_by(buffer.len() / ENTRY) {
            let length = (ENTRY * (pages.end - start)).min(buffer.len());
            self.0.as_ref()?.read_exact_at(&mut buffer[..length], (ENTRY * start) as u64).ok()?;
            for entry in buffer[..length].as_chunks().0 {
                visit(PageInfo::parse_info(u64::from_ne_bytes(*entry)));
            }
        }
        Some(())
    }
}

fn addresses(map: &MemoryMap) -> Range<usize> {
    map.address.0 as usize..map.address.1 as usize
}

fn path(map: &MemoryMap) -> Option<String> {
    let MMapPath::Path(path) = &map.pathname else { return None };
    Some(path.to_string_lossy().into())
}

/// The kernel lets a process run between two reads of its mappings, and lists again one that has merged with another
/// meanwhile. The later entry is the truer.
fn without_repeats(listed: Vec<MemoryMap>) -> Vec<MemoryMap> {
    let mut maps: Vec<MemoryMap> = Vec::with_capacity(listed.len());
    for map in listed {
        while maps.pop_if(|earlier| earlier.address.1 > map.address.0).is_some() {}
        maps.push(map);
    }
    maps
}

impl Mappings {
    /// The kernel walks the page tables for this. It is empty for a process that has ended.
    pub fn read(process: &Process) -> Self {
        // Of each mapping's two dozen figures, parsing those that are not used would take most of a reading's time.
        let is_used = |line: &[u8]| {
            !line[0].is_ascii_uppercase() || line.starts_with(b"Rss:") || line.starts_with(b"Swap:")
        };
        let maps = process.parse_lines::<MemoryMaps>("smaps", is_used).map_or(Vec::new(), |maps| maps.0);
        let maps = without_repeats(maps);
        let mounts = process.parse::<MountInfos>("mountinfo").map_or(Vec::new(), |mounts| mounts.0);
        let tmpfs = BTreeSet::from_iter(
            mounts.into_iter().filter(|mount| mount.fs_type == "tmpfs").map(|mount| mount.majmin),
        );
        let is_in_memory = |map: &MemoryMap| {
            let is_unnamed =
                path(map).is_none_or(|path| path.starts_with("/dev/zero") || path.starts_with("/memfd:"));
            map.perms.contains(MMPermissions::SHARED) && is_unnamed
                || tmpfs.contains(&format!("{}:{}", map.dev.0, map.dev.1))
        };
        let code = BTreeSet::from_iter(
            maps.iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)).filter_map(path),
        );
        let is_library = |map: &MemoryMap| path(map).is_some_and(|path| code.contains(&path));
        let is_guard = |map: &MemoryMap| {
            map.perms == MMPermissions::PRIVATE && map.inode == 0 && addresses(map).len() <= LARGEST_GUARD
        };

        let mapping = |(index, map): (usize, &MemoryMap)| {
            let below = maps[..index].last().filter(|below| below.address.1 == map.address.0);
            let kind = match &map.pathname {
                _ if is_library(map) => MappingKind::Library,
                MMapPath::Vdso | MMapPath::Vvar | MMapPath::Vsyscall => MappingKind::Library,
                _ if is_in_memory(map) => MappingKind::Shared,
                MMapPath::Path(_) => MappingKind::File,
                MMapPath::Stack | MMapPath::TStack(_) => MappingKind::Stack,
                // A thread's heap that is nearly full ends in what looks like a guard, and the next heap follows that.
                MMapPath::Anonymous
                    if below.is_some_and(is_guard)
                        && !addresses(map).start.is_multiple_of(HEAP_ALIGNMENT) =>
                {
                    MappingKind::Stack
                }
                // Zero-initialised statics.
                MMapPath::Anonymous if below.is_some_and(is_library) => MappingKind::Library,
                _ => MappingKind::Anonymous,
            };
            let figure = |name: &str| map.extension.map.get(name).copied().unwrap_or(0);
            let file_id = (libc::makedev(map.dev.0 as u32, map.dev.1 as u32), map.inode);
            Mapping {
                addresses: addresses(map),
                kind,
                is_writable: map.perms.contains(MMPermissions::WRITE),

                is_break: map.pathname == MMapPath::Heap,
                is_code: map.perms.contains(MMPermissions::EXECUTE),
                path: path(map),
                file_id,
                offset: map.offset,
                rss_bytes: figure("Rss"),
                swapped_bytes: figure("Swap"),
            }
        };
        let is_table = |mapping: &Mapping| {
            mapping.path.as_ref().is_some_and(|path| path.contains(&*FILE_NAME.to_string_lossy()))
        };
        let all = maps.iter().enumerate().map(mapping).filter(|mapping| !is_table(mapping)).collect();
        Self { all, pagemap: Pagemap::open(process) }
    }

    /// The resident bytes of each mapped file that is not code, and that the kernel can drop.
    pub fn files(&self) -> BTreeMap<&str, u64> {
        let mut files = BTreeMap::new();
        // A device's pages, such as those of a GPU's driver, are no part of the page cache.
        let is_device =
            |mapping: &Mapping| mapping.path.as_deref().is_some_and(|path| path.starts_with("/dev/"));
        for mapping in
            self.all.iter().filter(|mapping| mapping.kind == MappingKind::File && !is_device(mapping))
        {
            *files.entry(mapping.path.as_deref().unwrap_or_default()).or_default() += mapping.rss_bytes;
        }
        files
    }

    /// The file of a GPU that the process has open or mapped, if there is one.
    pub fn open_gpu(&self, process: &Process) -> Option<String> {
        let open = process
            .entries("fd")
            .into_iter()
            .filter_map(|link| Some(std::fs::read_link(link).ok()?.to_str()?.to_owned()));
        let files = Vec::from_iter(open.chain(self.all.iter().filter_map(|mapping| mapping.path.clone())));
        GPU_FILES.iter().find_map(|name| files.iter().find(|file| file.contains(name)).cloned())
    }

    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = &Mapping> {
        let first = self.all.partition_point(|mapping| mapping.addresses.end <= range.start);
        self.all[first..].iter().take_while(move |mapping| mapping.addresses.start < range.end)
    }

    /// A library's zeroed variables follow its last mapping, and have no file.
    pub fn library_of_global(&self, address: usize) -> Option<&str> {
        let before = &self.all[..self.all.partition_point(|mapping| mapping.addresses.start <= address)];
        before.iter().rev().find_map(|mapping| mapping.path.as_deref())
    }

    /// A quick test that most numbers and most text fail.
    pub fn may_contain(&self, address: usize) -> bool {
        address >> 48 == 0 && self.all.first().is_some_and(|first| address >= first.addresses.start)
    }

    pub fn containing(&self, address: usize) -> Option<&Mapping> {
        self.may_contain(address).then(|| self.overlapping(address..address + 1).next())?
    }

    /// The memory that `range` takes: resident or swapped out, and not a file's on disk.
    pub fn used_bytes(&self, range: &Range<usize>) -> u64 {
        let used = |mapping: &Mapping| {
            let (whole, total) = (&mapping.addresses, mapping.rss_bytes + mapping.swapped_bytes);
            let part = whole.start.max(range.start)..whole.end.min(range.end);
            // The kernel merges neighbours, so a mapping may hold more than this range.
            let is_mixed = total > 0 && total < whole.len() as u64 && part != *whole;
            let counted = Some(part.clone())
                .filter(|part| is_mixed && part.len() <= LARGEST_SCAN)
                .and_then(|part| self.count_pages(part));
            counted.unwrap_or((total as f64 * part.len() as f64 / whole.len() as f64) as u64).min(total)
        };
        self.overlapping(range.clone()).filter(|mapping| mapping.kind != MappingKind::File).map(used).sum()
    }

    fn count_pages(&self, range: Range<usize>) -> Option<u64> {
        let mut used = 0;
        self.visit_pages(range.clone(), |is_used| used += usize::from(is_used))?;
        Some((used * page_size()).min(range.len()) as u64)
    }

    /// Says of each page whether it is resident or swapped out.
    pub fn visit_pages(&self, range: Range<usize>, mut visit: impl FnMut(bool)) -> Option<()> {
        self.pagemap.visit(range, |page| match page {
            PageInfo::MemoryPage(flags) => visit(flags.contains(procfs::process::MemoryPageFlags::PRESENT)),
            PageInfo::SwapPage(_) => visit(true),
        })
    }
}

#[cfg(test)]
mod tests {
    use procfs::FromBufRead;

    use super::*;

    #[test]
    fn a_mapping_that_merges_while_it_is_listed_counts_once() {
        let listed = ["1000-2000", "4000-6000", "6000-7000", "4000-9000", "9000-a000"];
        let text = String::from_iter(listed.map(|range| format!("{range} rw-p 00000000 00:00 0 \n")));
        let maps = without_repeats(MemoryMaps::from_buf_read(text.as_bytes()).unwrap().0);
        assert_eq!(
            Vec::from_iter(maps.iter().map(addresses)),
            [0x1000..0x2000, 0x4000..0x9000, 0x9000..0xa000]
        );
    }
}
