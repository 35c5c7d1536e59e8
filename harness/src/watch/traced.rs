//! One process that has loaded the shim.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use super::protocol::Shared;
use super::sites::{Known, Sites};
use crate::diagnose::{Key, Live};
use crate::probe::process::{Mapping, Process};
use crate::trace::sys::Mapped;

/// Text that an allocator's code holds even in a stripped program.
const ALLOCATOR_SIGNS: [(&str, &str); 4] = [
    ("<jemalloc>: ", "jemalloc"),
    ("mimalloc: ", "mimalloc"),
    ("tcmalloc: ", "tcmalloc"),
    ("runtime.mallocgc", "Go's allocator"),
];

pub(super) struct Traced {
    pub shared: Mapped<Shared>,
    pub program: PathBuf,
    pub makes_marks: bool,
    /// Includes libraries that have since been unloaded.
    code: Vec<Mapping>,
    frames: HashMap<u64, Option<Known>>,
    /// By site number, for those that have been seen live.
    keys: Vec<Option<Key>>,
}

impl Traced {
    /// Maps the table that a waiting process has open as `fd`.
    pub fn attach(pid: u32, fd: u64) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{pid}/fd/{fd}"))?;
        let is_whole = file.metadata()?.len() >= size_of::<Shared>() as u64;
        let shared = Mapped::<Shared>::from_file(1, file.as_raw_fd())
            .filter(|_| is_whole)
            .ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self {
            shared,
            program: program(pid),
            makes_marks: false,
            code: Vec::new(),
            frames: HashMap::new(),
            keys: Vec::new(),
        })
    }

    pub fn remember_code(&mut self, process: &Process) {
        let mut now: Vec<Mapping> = process.mappings(false).unwrap_or_default();
        now.retain(|mapping| mapping.permissions.contains('x'));
        let overlaps = |a: &Mapping, b: &Mapping| {
            a.addresses.start < b.addresses.end && b.addresses.start < a.addresses.end
        };
        self.code.retain(|old| !now.iter().any(|new| overlaps(old, new)));
        self.code.extend(now);
        self.code.sort_by_key(|mapping| mapping.addresses.start);
    }

    pub fn add_live(&mut self, process: &Process, sites: &mut Sites, all: &mut Vec<(Key, Live)>) {
        let count = self.shared[0].table.sites().len();
        if self.keys.len() < count {
            self.keys.resize(count, None);
            self.remember_code(process);
        }
        let shared = &self.shared[0];
        for (site, key) in shared.table.sites().iter().zip(&mut self.keys) {
            let live = Live { bytes: site.bytes.load(Relaxed), count: site.blocks.load(Relaxed) };
            if live.count != 0 {
                let key = *key.get_or_insert_with(|| sites.learn(shared, site, &self.code, &mut self.frames));
                sites.paused.extend(self.makes_marks.then_some(key));
                all.push((key, live));
            }
        }
    }
}

/// The allocator that a program brings with it, which the shim cannot replace.
pub(super) fn own_allocator(pid: u32) -> Option<&'static str> {
    // SAFETY: the kernel refuses writes to a program while it runs.
    let program = unsafe { memmap2::Mmap::map(&File::open(format!("/proc/{pid}/exe")).ok()?) }.ok()?;
    ALLOCATOR_SIGNS
        .into_iter()
        .find(|(sign, _)| memchr::memmem::find(&program, sign.as_bytes()).is_some())
        .map(|(_, name)| name)
}

pub(super) fn program(pid: u32) -> PathBuf {
    fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default()
}
