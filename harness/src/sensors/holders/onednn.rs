//! oneDNN's cache of primitives, to which PyTorch on a CPU adds an entry for each new shape of input.

use super::roots::Root;
use crate::evidence::LengthProbe;
use crate::sensors::memory::{Memory, WORD};
use crate::sensors::symbols;

/// The variable, as oneDNN 3 names it.
pub(super) const CACHE: &str = "dnnl::impl::global_primitive_cache::cache";

/// After its table of virtual functions it has its cap, as an `int`, and then an `unordered_map` of libstdc++'s.
const CAP: usize = 8;
const ENTRIES: usize = 40;
const LOAD_FACTOR: usize = 48;

/// The cap and the length of the cache that `root` is in. `None` if it is not laid out as expected.
pub(super) fn describe(memory: &Memory, root: &Root) -> Option<(u64, LengthProbe)> {
    let Root::Global(addresses) = root else { return None };
    let (_, cache) = addresses
        .iter()
        .filter_map(|address| symbols::global_at(memory, *address))
        .find(|(name, _)| name == CACHE)?;
    let (cap, entries) = (memory.word(cache + CAP) as u32, memory.word(cache + ENTRIES));
    let is_as_expected = memory.word(cache + LOAD_FACTOR) as u32 == 1f32.to_bits() && entries <= cap as usize;
    let probe = LengthProbe { object: cache, kind: memory.word(cache + WORD), offset: ENTRIES };
    is_as_expected.then_some((cap.into(), probe))
}
