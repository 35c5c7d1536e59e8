//! jemalloc's statistics, with every name resolved beforehand so that a reading allocates nothing.

use std::io;

use tikv_jemalloc_ctl::{epoch, epoch_mib, raw, stats};

use super::install::in_allocator;
use crate::evidence::{HeapStats, SizeClass};

/// Small size classes, or large ones.
struct Family {
    /// `stats.arenas.<arena>.<family>.<class>.<live blocks>`.
    live: [usize; 6],
    sizes: Vec<u64>,
}

pub(crate) struct Jemalloc {
    epoch: epoch_mib,
    totals: (stats::allocated_mib, stats::active_mib, stats::resident_mib),
    space: (stats::mapped_mib, stats::retained_mib, stats::metadata_mib),
    families: [Family; 2],
    arenas: usize,
}

/// No block is this large, and there are a hundred classes above it.
const LARGEST_CLASS: u64 = 1 << 38;

impl Jemalloc {
    pub fn new() -> io::Result<Self> {
        in_allocator(Self::resolve)
            .map_err(|cause| io::Error::other(format!("cannot read jemalloc's statistics: {cause}")))
    }

    fn resolve() -> tikv_jemalloc_ctl::Result<Self> {
        let family = |name: &str, live_name: &[u8]| {
            let mut live = [0; 6];
            raw::name_to_mib(live_name, &mut live)?;
            // SAFETY: a class's size is a `size_t`.
            let size = |class: usize| unsafe {
                raw::read::<usize>(format!("arenas.{name}.{class}.size\0").as_bytes())
            };
            let sizes = (0..).map_while(|class| size(class).ok()).map(|size| size as u64);
            Ok(Family { live, sizes: sizes.take_while(|size| (1..=LARGEST_CLASS).contains(size)).collect() })
        };
        epoch::advance()?;
        Ok(Self {
            epoch: epoch::mib()?,
            totals: (stats::allocated::mib()?, stats::active::mib()?, stats::resident::mib()?),
            space: (stats::mapped::mib()?, stats::retained::mib()?, stats::metadata::mib()?),
            families: [
                family("bin", b"stats.arenas.0.bins.0.curregs\0")?,
                family("lextent", b"stats.arenas.0.lextents.0.curlextents\0")?,
            ],
            arenas: tikv_jemalloc_ctl::arenas::narenas::read()? as usize,
        })
    }

    pub fn stats(&self) -> HeapStats {
        let read =
            |value: tikv_jemalloc_ctl::Result<usize>| value.expect("a statistic that was resolved") as u64;
        in_allocator(|| self.epoch.advance()).expect("the epoch was resolved");
        HeapStats {
            allocated_bytes: read(self.totals.0.read()),
            active_bytes: read(self.totals.1.read()),
            resident_bytes: read(self.totals.2.read()),
            mapped_bytes: read(self.space.0.read()),
            retained_bytes: read(self.space.1.read()),
            metadata_bytes: read(self.space.2.read()),
        }
    }

    pub fn size_class_count(&self) -> usize {
        self.arenas * self.families.iter().map(|family| family.sizes.len()).sum::<usize>()
    }

    /// Every size class of every arena, in a fixed order, as of the last [`Self::stats`].
    pub fn size_classes(&self) -> impl Iterator<Item = SizeClass> {
        let read = |family: &Family, arena: usize, class: usize| {
            let mut name = family.live;
            (name[2], name[4]) = (arena, class);
            // SAFETY: both counts are `size_t`. An arena that is not in use has none.
            unsafe { raw::read_mib::<usize>(&name) }.ok()
        };
        (0..self.arenas).flat_map(move |arena| {
            let in_use = read(&self.families[0], arena, 0).is_some();
            self.families.iter().flat_map(move |family| {
                family.sizes.iter().enumerate().map(move |(class, &block_bytes)| {
                    let live = if in_use { read(family, arena, class) } else { None };
                    SizeClass { arena: arena as u32, block_bytes, live_blocks: live.unwrap_or(0) as u64 }
                })
            })
        })
    }
}

/// Returns every freed page to the kernel.
pub(crate) fn purge() {
    let none = std::ptr::null_mut();
    // SAFETY: the command takes no value. 4096 is `MALLCTL_ARENAS_ALL`.
    in_allocator(|| unsafe {
        tikv_jemalloc_sys::mallctl(c"arena.4096.purge".as_ptr(), none, none.cast(), none, 0)
    });
}
