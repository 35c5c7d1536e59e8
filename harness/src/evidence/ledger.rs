//! Where the memory is: the ledger, and the stages of a subject's life.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::named::named_enum;

named_enum! {
    pub enum MappingKind {
        Anonymous = "anonymous",
        Stack = "stack",
        /// The program and its libraries, with their static data.
        Library = "library",
        File = "file",
        /// On tmpfs, in a memfd, or shared and anonymous. The kernel cannot drop it.
        Shared = "shared",
    }
}

impl MappingKind {
    pub(crate) fn owner(self) -> &'static str {
        match self {
            Self::Anonymous => "anonymous mappings",
            Self::Stack => "stacks",
            Self::Library => "program and libraries",
            Self::File => "mapped files",
            Self::Shared => "shared memory",
        }
    }
}

/// `None` is a figure that cannot be read, which is not the same as 0.
#[derive(Debug, Clone, Serialize)]
pub struct LedgerEntry {
    pub owner: String,
    pub allocated_bytes: Option<u64>,
    pub resident_bytes: Option<u64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct GpuEntry {
    pub owner: String,
    pub bytes: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Buffer {
    pub name: String,
    pub bytes: u64,
    pub resident_bytes: u64,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct MappingTotal {
    pub count: u64,
    pub resident_bytes: u64,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Ledger {
    pub rss_bytes: u64,
    /// Resident anonymous memory that no entry owns.
    pub unattributed_bytes: u64,
    pub entries: Vec<LedgerEntry>,
    /// Buffers that use another's storage, and are counted with it.
    pub shared: Vec<String>,
    pub largest_buffers: Vec<Buffer>,
    /// The same RSS, by the kernel's view of it.
    pub mappings: BTreeMap<MappingKind, MappingTotal>,
    /// What is on GPUs, which is no part of RSS.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu: Vec<GpuEntry>,
}

impl Ledger {
    pub(crate) fn add_mapping(&mut self, kind: MappingKind, resident_bytes: u64) {
        let total = self.mappings.entry(kind).or_default();
        (total.count, total.resident_bytes) = (total.count + 1, total.resident_bytes + resident_bytes);
        self.rss_bytes += resident_bytes;
    }

    pub(crate) fn add_on_gpu(&mut self, owner: &str, bytes: u64) {
        match self.gpu.iter_mut().find(|entry| entry.owner == owner) {
            Some(entry) => entry.bytes += bytes,
            None => self.gpu.push(GpuEntry { owner: owner.into(), bytes }),
        }
    }

    pub(crate) fn add(&mut self, owner: &str, allocated: Option<u64>, resident: u64) {
        match self.entries.iter_mut().find(|entry| entry.owner == owner) {
            Some(entry) => {
                entry.allocated_bytes = entry.allocated_bytes.zip(allocated).map(|(old, new)| old + new);
                entry.resident_bytes = entry.resident_bytes.map(|old| old + resident);
            }
            None => self.entries.push(LedgerEntry {
                owner: owner.into(),
                allocated_bytes: allocated,
                resident_bytes: Some(resident),
            }),
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Stage {
    pub name: &'static str,
    pub rss_bytes: u64,
    pub change_bytes: i64,
    /// The highest RSS so far.
    pub peak_rss_bytes: u64,
    pub heap_bytes: u64,
    /// On GPUs, as their driver counts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_bytes: Option<u64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct KvSize {
    pub tokens: u64,
    /// Keys and values alone, without scales or padding.
    pub formula_bytes: u64,
    pub allocated_bytes: Option<u64>,
    pub resident_bytes: Option<u64>,
}
