//! Reads a tree of processes: through the shim's tables where it has them, and from /proc alone where not.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::protocol::{Errand, Shared};
use super::sites::{Known, Sites};
use crate::diagnose::{Gauge, Key, Live, Noise, Origin};
use crate::probe::ledger::kinds;
use crate::probe::process::{Mapping, Process};
use crate::probe::symbols::Symbols;
use crate::report::{Ledger, MappingKind, RoundEnd, Sample};
use crate::trace::sys::Mapped;
use crate::trace::table::Kind;
use crate::{HeapStats, Status};

/// Text that an allocator's code holds even in a stripped program.
const ALLOCATOR_SIGNS: [(&str, &str); 4] = [
    ("<jemalloc>: ", "jemalloc"),
    ("mimalloc: ", "mimalloc"),
    ("tcmalloc: ", "tcmalloc"),
    ("runtime.mallocgc", "Go's allocator"),
];

/// A process that has the shim.
struct Traced {
    shared: Mapped<Shared>,
    program: PathBuf,
    /// Includes libraries that have since been unloaded.
    code: Vec<Mapping>,
    frames: HashMap<u64, Option<Known>>,
    /// By site number, for those that have been seen live.
    keys: Vec<Option<Key>>,
}

/// The sums over all processes.
#[derive(Debug, Clone, Default)]
pub(super) struct Totals {
    pub processes: usize,
    pub status: Status,
    /// `None` if a process that matters is not traced.
    pub heap_bytes: Option<u64>,
    pub mapped_bytes: u64,
    pub jemalloc: Option<HeapStats>,
    /// What the allocators hold beyond live blocks, as of their last statistics.
    pub free_bytes: u64,
}

impl Totals {
    pub fn sample(&self) -> Sample {
        let Status { anonymous_bytes, file_bytes, .. } = self.status;
        Sample {
            heap_bytes: self.heap_bytes,
            jemalloc: self.jemalloc,
            anonymous_bytes,
            file_bytes,
            ..Sample::default()
        }
    }

    pub fn round_end(&self, round: u64, call: u64, live: &[(Key, Live)]) -> RoundEnd {
        let count = |gauge| {
            live.iter().filter(|(key, _)| *key == Key::Gauge(gauge)).map(|(_, live)| live.count as u64).sum()
        };
        RoundEnd {
            round,
            call,
            heap_bytes: self.heap_bytes,
            anonymous_bytes: self.status.anonymous_bytes,
            threads: self.status.threads,
            descriptors: Some(count(Gauge::Descriptors)),
            children: count(Gauge::Children),
            ..RoundEnd::default()
        }
    }
}

pub(crate) struct Tracker {
    /// The guardian, whose descendants are watched; or a running process, which is watched with its own.
    root: u32,
    has_guardian: bool,
    traced: BTreeMap<u32, Traced>,
    sites: Sites,
    /// For each program that has been looked at, the allocator that it brings.
    own_allocators: HashMap<PathBuf, Option<&'static str>>,
    /// The latest description of each gauge, since the processes may be gone when it is needed.
    objects: BTreeMap<Gauge, (i64, String)>,
    call: u32,
    pub has_python: bool,
    /// Why the last reading had to judge a process by its RSS.
    pub untraced: Option<String>,
}

fn program(pid: u32) -> PathBuf {
    fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default()
}

impl Tracker {
    pub(super) fn new(root: u32, has_guardian: bool) -> Self {
        let (traced, sites, own_allocators, objects) = Default::default();
        Self {
            root,
            has_guardian,
            traced,
            sites,
            own_allocators,
            objects,
            call: 0,
            has_python: false,
            untraced: None,
        }
    }

    pub(super) fn is_watched(&self, pid: u32) -> bool {
        std::iter::successors(Some(pid), |pid| Process::open(*pid).ok()?.parent())
            .any(|ancestor| ancestor == self.root)
    }

    /// Maps the table that a waiting process has open as `fd`.
    pub(super) fn attach(&mut self, pid: u32, fd: u64) -> io::Result<()> {
        let file = File::options().read(true).write(true).open(format!("/proc/{pid}/fd/{fd}"))?;
        let is_whole = file.metadata()?.len() >= size_of::<Shared>() as u64;
        let shared = Mapped::<Shared>::from_file(1, file.as_raw_fd())
            .filter(|_| is_whole)
            .ok_or(io::ErrorKind::InvalidData)?;
        let (program, is_python) = (program(pid), shared[0].is_python.load(Relaxed));
        // CPython contains mimalloc, and has been told not to use it.
        self.own_allocators
            .entry(program.clone())
            .or_insert_with(|| own_allocator(pid).filter(|_| !is_python));
        self.has_python |= is_python;
        shared[0].table.call.store(self.call, Relaxed);
        self.traced.retain(|pid, _| fs::exists(format!("/proc/{pid}")).unwrap_or(false));
        self.traced.insert(
            pid,
            Traced { shared, program, code: Vec::new(), frames: HashMap::new(), keys: Vec::new() },
        );
        Ok(())
    }

    pub(super) fn remember_code(&mut self, pid: u32) {
        if let (Some(traced), Ok(process)) = (self.traced.get_mut(&pid), Process::open(pid)) {
            traced.remember_code(&process);
        }
    }

    /// The live processes, each with its table if that shows its heap.
    fn members(&self) -> Vec<(u32, Process, Status, Option<&Shared>)> {
        let (mut members, mut pending) = (Vec::new(), vec![self.root]);
        while let Some(pid) = pending.pop() {
            let Ok(process) = Process::open(pid) else { continue };
            pending.extend(process.children());
            let Some(status) = process.status().filter(|_| pid != self.root || !self.has_guardian) else {
                continue;
            };
            let program = program(pid);
            let traced = self.traced.get(&pid).filter(|traced| traced.program == program);
            // A process that has just forked, or is being loaded, has yet to say whether it can be traced.
            let is_starting = || {
                process
                    .mappings(false)
                    .is_ok_and(|all| all.iter().any(|mapping| mapping.name.contains("/ld-")))
            };
            if traced.is_some() || !self.has_guardian || !is_starting() || process.is_older_than_a_second() {
                let shared = traced
                    .filter(|_| self.own_allocators[&program].is_none())
                    .map(|traced| &traced.shared[0]);
                members.push((pid, process, status, shared));
            }
        }
        members
    }

    pub(super) fn totals(&self) -> Totals {
        let (members, mut totals) = (self.members(), Totals { heap_bytes: Some(0), ..Totals::default() });
        for (_, _, status, shared) in &members {
            totals.status.anonymous_bytes += status.anonymous_bytes;
            totals.status.file_bytes += status.file_bytes;
            // The tracer's tables are shared memory, and are left out.
            totals.status.rss_bytes += status.anonymous_bytes + status.file_bytes;
            totals.status.threads += status.threads;
            totals.processes += 1;
            let live = |kind: Kind| {
                shared.map(|shared| shared.table.live_bytes[kind as usize].load(Relaxed).max(0) as u64)
            };
            totals.heap_bytes = totals.heap_bytes.zip(live(Kind::Heap)).map(|(sum, own)| sum + own);
            totals.mapped_bytes += live(Kind::Mapping).unwrap_or(0);
            let Some(statistics) = shared.map(|shared| shared.allocator.read()) else { continue };
            totals.free_bytes += statistics.free_bytes;
            let [allocated_bytes, active_bytes, resident_bytes, mapped_bytes, retained_bytes, metadata_bytes] =
                statistics.jemalloc;
            // Those of the largest heap stand for the tree.
            if allocated_bytes > totals.jemalloc.map_or(0, |largest| largest.allocated_bytes) {
                totals.jemalloc = Some(HeapStats {
                    allocated_bytes,
                    active_bytes,
                    resident_bytes,
                    mapped_bytes,
                    retained_bytes,
                    metadata_bytes,
                });
            }
        }
        totals
    }

    /// Everything that is live now, by site and by gauge.
    pub(super) fn live(&mut self) -> Vec<(Key, Live)> {
        let members: Vec<_> = self
            .members()
            .into_iter()
            .map(|(pid, process, status, shared)| (pid, process, status, shared.is_some()))
            .collect();
        let mut all = Vec::new();
        self.untraced = None;
        for (pid, process, status, is_traced) in members {
            let bytes = |gauge, bytes: i64| (Key::Gauge(gauge), Live { bytes, count: 0 });
            let mut gauges: Vec<_> = process
                .counts(&status)
                .map(|(gauge, count)| (Key::Gauge(gauge), Live { bytes: 0, count }))
                .into();
            match self.traced.get_mut(&pid).filter(|_| is_traced) {
                Some(traced) => {
                    traced.add_live(&process, &mut self.sites, &mut all);
                    let (table, allocator) =
                        (&traced.shared[0].table, traced.shared[0].allocator_space.load(Relaxed));
                    let known = (allocator + table.overhead_bytes.load(Relaxed)) as i64
                        + table.live_bytes[Kind::Mapping as usize].load(Relaxed);
                    gauges.extend(
                        (allocator > 0)
                            .then(|| bytes(Gauge::OtherMappings, status.address_space_bytes as i64 - known)),
                    );
                }
                None => {
                    let (anonymous, space) =
                        (status.anonymous_bytes as i64, status.address_space_bytes as i64);
                    gauges.extend([
                        bytes(Gauge::Anonymous, anonymous),
                        bytes(Gauge::OtherMappings, space - anonymous),
                    ]);
                    self.untraced = Some(self.why_untraced(pid));
                }
            }
            for (key, live) in &gauges {
                let (Key::Gauge(gauge), amount) = (*key, live.count + (live.bytes >> 24)) else { continue };
                if self.objects.get(&gauge).is_none_or(|(before, _)| amount > before + before / 4) {
                    self.objects.extend(process.describe(*key).map(|object| (gauge, (amount, object))));
                }
            }
            all.extend(gauges);
        }
        all
    }

    fn why_untraced(&self, pid: u32) -> String {
        let program = program(pid);
        let name = program.file_name().unwrap_or("the process".as_ref()).display();
        match self.own_allocators.get(&program).copied().flatten() {
            _ if !self.has_guardian => format!("Process {pid} was already running"),
            Some(allocator) => format!("{name} has its own allocator ({allocator})"),
            None => format!("{name} did not load the shim, as a static or set-uid program does not"),
        }
    }

    /// Sites that are new from now on belong to the call after `call`.
    pub(super) fn set_call(&mut self, call: u64) {
        self.call = call as u32;
        self.traced.values().for_each(|traced| traced.shared[0].table.call.store(call as u32, Relaxed));
    }

    pub(super) fn ask(&self, errand: Errand) {
        self.traced.values().for_each(|traced| traced.shared[0].errand.store(errand as u32, Release));
    }

    pub(super) fn purge_at_end(&self, pid: u32) {
        self.traced.get(&pid).inspect(|traced| traced.shared[0].purge_at_end.store(true, Relaxed));
    }

    pub(super) fn origins(&self, keys: &[Key]) -> Vec<Origin> {
        let symbols = Symbols::new();
        let origin = |key: &Key| match key {
            Key::Gauge(gauge) => {
                Origin { object: self.objects.get(gauge).map(|object| object.1.clone()), ..Origin::default() }
            }
            Key::Site(..) => self.sites.origin(*key, &symbols).unwrap_or_default(),
        };
        keys.iter().map(origin).collect()
    }

    /// An interpreter keeps a few hundred bytes here and there for a long time. A program that is not
    /// `paused` for its readings has small buffers in flight.
    pub(super) fn noise(&self, paused: bool) -> Noise {
        let (fixed, per_reading) =
            if self.has_python { (4 << 10, 256) } else { (if paused { 0 } else { 2 << 10 }, 0) };
        Noise { fixed, per_reading, kernel: 512 << 10 }
    }

    /// What the kernel's view of the mappings can say, and the resident bytes of each mapped data file.
    pub(super) fn ledger(&self) -> (Ledger, BTreeMap<String, i64>) {
        let (mut ledger, mut files) = (Ledger::default(), BTreeMap::new());
        for (_, process, _, shared) in self.members() {
            let mut mappings = process.mappings(true).unwrap_or_default();
            mappings.retain(|mapping| {
                shared.is_none()
                    || !(mapping.name.contains("plateau_shim table") || mapping.name.starts_with("/dev/zero"))
            });
            let (kinds, mut anonymous) = (kinds(&mappings), 0);
            ledger.add_mappings(&mappings, &kinds);
            for (mapping, kind) in mappings.iter().zip(kinds) {
                match kind {
                    MappingKind::Anonymous => anonymous += mapping.rss_bytes,
                    _ => ledger.add(kind.owner(), None, mapping.rss_bytes),
                }
                if kind == MappingKind::File {
                    *files.entry(mapping.name.clone()).or_default() += mapping.rss_bytes as i64;
                }
            }
            let heap = shared.map(|shared| {
                (
                    shared.table.live_bytes[Kind::Heap as usize].load(Relaxed).max(0) as u64,
                    shared.allocator.read().free_bytes,
                )
            });
            for (owner, bytes) in heap
                .into_iter()
                .flat_map(|(live, free)| [("live heap", live), ("allocator freed pages", free)])
            {
                ledger.add(owner, Some(bytes), bytes.min(anonymous));
                anonymous -= bytes.min(anonymous);
            }
            ledger.unattributed_bytes += anonymous;
        }
        (ledger, files)
    }
}

impl Traced {
    fn remember_code(&mut self, process: &Process) {
        let mut now: Vec<Mapping> = process.mappings(false).unwrap_or_default();
        now.retain(|mapping| mapping.permissions.contains('x'));
        let overlaps = |a: &Mapping, b: &Mapping| {
            a.addresses.start < b.addresses.end && b.addresses.start < a.addresses.end
        };
        self.code.retain(|old| !now.iter().any(|new| overlaps(old, new)));
        self.code.extend(now);
        self.code.sort_by_key(|mapping| mapping.addresses.start);
    }

    fn add_live(&mut self, process: &Process, sites: &mut Sites, all: &mut Vec<(Key, Live)>) {
        let count = self.shared[0].table.sites().len();
        if self.keys.len() < count {
            self.keys.resize(count, None);
            self.remember_code(process);
        }
        let shared = &self.shared[0];
        for (site, key) in shared.table.sites().iter().zip(&mut self.keys) {
            let live = Live { bytes: site.bytes.load(Relaxed), count: site.blocks.load(Relaxed) };
            if live.count != 0 {
                all.push((
                    *key.get_or_insert_with(|| sites.learn(shared, site, &self.code, &mut self.frames)),
                    live,
                ));
            }
        }
    }
}

fn own_allocator(pid: u32) -> Option<&'static str> {
    // SAFETY: the kernel refuses writes to a program while it runs.
    let program = unsafe { memmap2::Mmap::map(&File::open(format!("/proc/{pid}/exe")).ok()?) }.ok()?;
    ALLOCATOR_SIGNS
        .into_iter()
        .find(|(sign, _)| memchr::memmem::find(&program, sign.as_bytes()).is_some())
        .map(|(_, name)| name)
}
