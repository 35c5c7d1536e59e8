//! What CPython's containers say of themselves: how many entries they have, and how many they will take.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::python::{Collection, Object, Python};
use crate::evidence::{Container, LengthProbe};
use crate::sensors::memory::WORD;

/// Offsets in the objects, which are the same from 3.8 to 3.15.
const LENGTH: usize = 16;
const SET_LENGTH: usize = 24;
const DEQUE_MAXLEN: usize = 64;
const LRU_CACHE_DICT: usize = 72;
const LRU_CACHE_MAXSIZE: usize = 96;

/// The entries that some containers of a process have together. `None` if there are none, or one has been freed.
pub(crate) fn read_length(pid: u32, probes: &[LengthProbe]) -> Option<u64> {
    let memory = probes.first().and_then(|_| File::open(format!("/proc/{pid}/mem")).ok())?;
    let length = |probe: &LengthProbe| {
        let mut words = [0usize; 8];
        let up_to_length = &mut words[..=probe.offset / WORD];
        memory.read_exact_at(bytemuck::cast_slice_mut(up_to_length), probe.object as u64).ok()?;
        let [references, kind, ..] = words;
        (references as u32 != 0 && kind == probe.kind).then_some(words[probe.offset / WORD] as u64)
    };
    probes.iter().map(length).sum()
}

pub(super) struct Description {
    pub container: Container,
    pub cap: Option<u64>,
    pub length: LengthProbe,
}

impl Python<'_> {
    /// `None` if the object is no container that is known here.
    pub fn describe(&self, object: &Object) -> Option<Description> {
        // These are -1 where there is no limit.
        let limit = |offset: usize| u64::try_from(self.memory.word(object.address + offset) as i64).ok();
        let attribute = |names: &[&str]| names.iter().find_map(|name| self.attribute(object, name));
        let number = |names: &[&str]| self.positive_integer(&attribute(names)?);
        let (container, entries, cap) = match object.kind.collection? {
            Collection::List => (Container::Sequence, *object, None),
            Collection::Deque => (Container::Sequence, *object, limit(DEQUE_MAXLEN)),
            Collection::Dict | Collection::Set => (Container::Table, *object, None),
            Collection::FunctionCache => {
                let entries = self.object_at(self.memory.word(object.address + LRU_CACHE_DICT))?;
                (Container::Cache, entries, limit(LRU_CACHE_MAXSIZE))
            }
            Collection::Cachetools => {
                let entries = attribute(&["_Cache__data"])?;
                // Under `getsizeof` its limit is in the user's unit, so it is scaled by what an entry weighs so far.
                let (length, used) =
                    (self.memory.word(entries.address + LENGTH), number(&["_Cache__currsize"]));
                let in_entries =
                    |(limit, used): (u64, u64)| (limit as f64 * length as f64 / used as f64).round() as u64;
                (Container::Cache, entries, number(&["_Cache__maxsize"]).zip(used).map(in_entries))
            }
            Collection::Queue => {
                // Only the standard library's two have these, and another class need not keep to its `maxsize`.
                attribute(&["not_full", "_putters"])?;
                (Container::Queue, attribute(&["queue", "_queue"])?, number(&["maxsize", "_maxsize"]))
            }
            Collection::Task => return None,
        };
        let offset = if entries.kind.collection? == Collection::Set { SET_LENGTH } else { LENGTH };
        let kind = self.memory.word(entries.address + WORD);
        Some(Description { container, cap, length: LengthProbe { object: entries.address, kind, offset } })
    }

    /// It is asked of every node, so most types are ruled out at once.
    pub fn has_cap(&self, object: &Object) -> bool {
        use Collection::{Cachetools, Deque, FunctionCache, Queue};
        matches!(object.kind.collection, Some(Deque | FunctionCache | Cachetools | Queue))
            && self.describe(object).is_some_and(|description| description.cap.is_some())
    }
}
