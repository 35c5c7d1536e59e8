//! Reads a tree of processes: through the shim's tables where it has them, and from /proc alone where not.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::{fs, io};

use super::protocol::{Errand, Shared, Topic};
use super::sites::Sites;
use super::totals::Totals;
use super::traced::{Traced, own_allocator, program};
use crate::Status;
use crate::diagnose::{Gauge, Key, Live, Noise, Origin};
use crate::probe::ledger::kinds;
use crate::probe::process::Process;
use crate::probe::symbols::Symbols;
use crate::report::units::size;
use crate::report::{Ledger, MappingKind};
use crate::trace::table::Kind;

/// Buffers in flight, in a process that is not paused for its readings.
pub(super) const UNPAUSED_NOISE: i64 = 2 << 10;
const NOTABLE_GARBAGE: u64 = 16 << 20;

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

    /// Begins to read the table that a waiting process has open as `fd`.
    pub(super) fn attach(&mut self, pid: u32, fd: u64) -> io::Result<()> {
        let traced = Traced::attach(pid, fd)?;
        let is_python = traced.shared[0].is_python.load(Relaxed);
        // CPython contains mimalloc, and has been told not to use it.
        self.own_allocators
            .entry(traced.program.clone())
            .or_insert_with(|| own_allocator(pid).filter(|_| !is_python));
        self.has_python |= is_python;
        traced.shared[0].table.call.store(self.call, Relaxed);
        self.traced.retain(|pid, _| fs::exists(format!("/proc/{pid}")).unwrap_or(false));
        self.traced.insert(pid, traced);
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
        let mut totals = Totals { heap_bytes: Some(0), ..Totals::default() };
        self.members().iter().for_each(|(_, _, status, shared)| totals.add(status, *shared));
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
        // A program that has just ended says nothing new.
        self.untraced.take_if(|_| !members.is_empty());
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

    /// Tells a process that makes marks whether its next of this kind will be judged.
    pub(super) fn expect(&mut self, pid: u32, topic: Topic, is_judged: bool) {
        if let Some(traced) = self.traced.get_mut(&pid) {
            traced.makes_marks = true;
            traced.shared[0].is_ignored(topic).inspect(|ignored| ignored.store(!is_judged, Relaxed));
        }
    }

    /// Whether a key was read only in processes that went on running meanwhile, such as a wrapper script.
    pub(super) fn is_of_a_bystander(&self, key: Key) -> bool {
        matches!(key, Key::Site(..)) && !self.sites.paused.contains(&key)
    }

    pub(super) fn garbage_note(&self) -> Option<String> {
        let bytes: u64 =
            self.traced.values().map(|traced| traced.shared[0].garbage_bytes.load(Relaxed)).sum();
        (bytes >= NOTABLE_GARBAGE).then(|| {
            format!(
                "Python's collector was run for the readings, and freed {} in all. Left alone, garbage in reference \
                 cycles stays much longer: break the cycles, or call gc.collect().",
                size(bytes)
            )
        })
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

    /// An interpreter keeps a few hundred bytes here and there for a long time.
    pub(super) fn noise(&self, paused: bool) -> Noise {
        let (fixed, per_reading) =
            if self.has_python { (4 << 10, 256) } else { (if paused { 0 } else { UNPAUSED_NOISE }, 0) };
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
