//! What an entry of the disk cache consists of, and what its bytes depend on.

use plateau_models::{Model, sha256};

use crate::capacity::{BlockId, CacheKind, Capacity};
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::options::Options;
use crate::running::runner::{HostCaches, Runner};
use crate::scheduling::disk::DiskCache;
use crate::scheduling::draft::DraftModel;

/// A draft model has both of its caches under the numbers of the history's blocks.
const OF_DRAFT: [CacheKind; 2] = [CacheKind::History, CacheKind::Window];

pub(crate) struct Entries<'a> {
    main: &'a mut dyn HostCaches,
    draft: Option<&'a mut dyn HostCaches>,
}

impl<'a> Entries<'a> {
    /// `None` on a GPU.
    pub fn of(runner: &'a mut dyn Runner, draft: Option<&'a mut DraftModel>) -> Option<Self> {
        Some(Self { main: runner.caches()?, draft: draft.and_then(|draft| draft.runner.caches()) })
    }

    /// A model with no layer that attends to all tokens still has a history, whose entries are empty.
    fn bytes(&self, kind: CacheKind) -> Option<usize> {
        let of_draft = self.draft.iter().flat_map(|draft| OF_DRAFT.map(|kind| draft.entry_bytes(kind)));
        match kind {
            CacheKind::History => Some(self.main.entry_bytes(kind) + of_draft.sum::<usize>()),
            _ => Some(self.main.entry_bytes(kind)).filter(|bytes| *bytes > 0),
        }
    }

    pub fn visit(&mut self, kind: CacheKind, entry: BlockId, visit: &mut dyn FnMut(&mut [u8])) {
        self.main.visit(kind, entry, visit);
        if let Some(draft) = self.draft.as_mut().filter(|_| kind == CacheKind::History) {
            OF_DRAFT.into_iter().for_each(|kind| draft.visit(kind, entry, visit));
        }
    }
}

/// The buffers of the disk cache, if the options ask for one. Its folder is not touched yet.
pub(crate) fn disk_cache(
    memory: &mut Memory,
    options: &Options,
    capacity: &Capacity,
    entries: Option<Entries>,
) -> Result<Option<DiskCache>> {
    let Some(disk) = &options.disk_cache else { return Ok(None) };
    let entries = entries.ok_or(Error::DiskCacheOnGpu)?;
    DiskCache::new(memory, disk, capacity, |kind| entries.bytes(kind)).map(Some)
}

/// The running program stands for the arithmetic, which another release may do in another order.
pub(crate) fn describe_engine(
    model: &Model,
    draft: Option<&Model>,
    options: &Options,
    capacity: &Capacity,
) -> Result<String> {
    let program = std::env::current_exe().unwrap_or_default();
    // On Linux this is the file that runs, even if an upgrade has replaced it since.
    let program = sha256(if cfg!(target_os = "linux") { "/proc/self/exe".as_ref() } else { &program })?;
    let models =
        [model].into_iter().chain(draft).map(|model| (model.sha256(), model.rotations(capacity.longest)));
    Ok(format!("{program} {:?} {} {}", Vec::from_iter(models), options.isa, options.kv_type))
}
