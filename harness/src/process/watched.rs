//! One watched process: through the shim's table if it has one, and from /proc alone if not.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use plateau_tracer::protocol::{Flag, Message, Shared};
use plateau_tracer::sys::page_size;

use super::arenas::{self, Arena};
use super::obstacle::{Obstacle, no_table};
use super::program::{Collector, Contents};
use crate::evidence::{
    Boundary, Domain, Footprint, Ledger, MappingKind, Quantity, Reading, Record, Retention, Runtime, Site,
    StackId,
};
use crate::sensors::calls::Calls;
use crate::sensors::gpu::Use;
use crate::sensors::holders::{Heap, Moment, Places, is_interpreter};
use crate::sensors::jvm::Jvm;
use crate::sensors::mappings::Mappings;
use crate::sensors::memory::Memory;
use crate::sensors::node::{self, Node};
use crate::sensors::process::{Process, Status};
use crate::sensors::recorder::{Of, Recorder};
use crate::sensors::shared_files::{Held, SharedFiles, StrayFiles};
use crate::sensors::symbols::{Resolved, Resolver, Symbols};
use crate::sensors::{copied_pages, files, glibc, ledger};
use crate::thresholds::{BLOCK_TOLERANCE, LARGE_BLOCK, NOTABLE, PAGE_TOLERANCE};

/// The memory that a shim shares.
pub(super) struct Attached {
    pub shared: Arc<Shared>,
    file: File,
}

impl Attached {
    /// Maps the table that a waiting process has open as `fd`.
    pub fn open(process: &Process, fd: u64) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(process.path(format!("fd/{fd}")))?;
        Ok(Self { shared: Shared::open(&file)?.into(), file })
    }
}

pub(crate) struct WatchedProcess {
    pub(super) process: Process,
    program: PathBuf,
    /// Tells it from an earlier process with the same id.
    pub serial: u64,
    pub(super) name: String,
    pub(super) contents: Contents,
    pub(super) attached: Option<Attached>,
    /// Why it has no table, if that is known.
    pub(super) obstacle: Option<Obstacle>,
    /// Its anonymous memory when it was first seen.
    pub(super) first_bytes: u64,
    /// When it was first and last seen.
    pub(super) seconds: [f64; 2],
    /// How long it has stood still for readings, which is no part of its own time.
    pub stopped_seconds: f64,
    pub makes_marks: bool,
    pub(super) is_preparing: bool,

    recorder: Recorder,
    pub(super) calls: Calls,
    resolved: Resolved,
    pub(super) files: SharedFiles,
    stray_files: StrayFiles,
    /// The least and the most anonymous and shared memory since the last reading.
    lowest_bytes: u64,
    highest_bytes: u64,
    /// These are as of the last reading, and for retention the one before it too.
    pub(super) file_bytes: u64,
    pub(super) counts: [u64; 3],
    retained_bytes: [u64; 2],
    mappings: Vec<(MappingKind, u64)>,
    heap: Option<[u64; 2]>,
    /// With its status when they were read.
    pub(super) last_mappings: Option<(Mappings, Status)>,
    jvm: Jvm,
    pub(super) node: Node,
    package_folders: BTreeSet<String>,
    /// glibc's share of its memory, and the seconds spent on counting that.
    free_chunks: (Option<f64>, f64),
    /// What it has copied of its parent's sites, and its count of faults when that was estimated.
    copied: (Vec<(StackId, u64)>, u64),
}

impl WatchedProcess {
    pub(super) fn new(
        process: Process,
        program: PathBuf,
        attached: Option<Attached>,
        contents: Contents,
        serial: u64,
        now: f64,
    ) -> Self {
        // CPython contains mimalloc, and has been told not to use it.
        let is_python = attached.as_ref().is_some_and(|attached| attached.shared.has(Flag::Python));
        Self {
            program,
            serial,
            name: process.name().unwrap_or_default(),
            obstacle: None,
            first_bytes: process.status().map_or(0, |status| status.anonymous_bytes),
            process,
            contents: Contents { allocator: contents.allocator.filter(|_| !is_python), ..contents },
            attached,
            seconds: [now; 2],
            stopped_seconds: 0.0,
            makes_marks: false,
            is_preparing: false,
            recorder: Recorder::default(),
            calls: Calls::default(),
            resolved: Resolved::default(),
            files: SharedFiles::default(),
            stray_files: StrayFiles::default(),
            lowest_bytes: u64::MAX,
            highest_bytes: 0,
            file_bytes: 0,
            counts: [0; _],
            retained_bytes: [0; _],
            mappings: Vec::new(),
            heap: None,
            last_mappings: None,
            jvm: Jvm::default(),
            node: Node::default(),
            package_folders: BTreeSet::new(),
            free_chunks: (None, 0.0),
            copied: (Vec::new(), 0),
        }
    }

    /// The kernel adds a word to the name of a program whose file has been replaced.
    pub(super) fn runs(&self, program: &Path) -> bool {
        program == self.program || program.as_os_str().as_encoded_bytes().ends_with(b" (deleted)")
    }

    pub fn readings(&self) -> &[Reading] {
        self.recorder.readings()
    }

    /// Forgets its readings.
    pub fn start_afresh(&mut self) {
        (self.recorder, self.calls) = Default::default();
        self.node.start_afresh();
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.attached
            .as_ref()
            .and_then(|attached| attached.file.metadata().ok())
            .map_or(0, |file| 512 * file.blocks())
    }

    /// Without the tracer's table. `None` once it has ended.
    pub(super) fn status(&mut self) -> Option<Status> {
        let status = self.process.status()?;
        let shared_bytes = status.shared_bytes.saturating_sub(self.table_bytes());
        self.lowest_bytes = self.lowest_bytes.min(status.anonymous_bytes + shared_bytes);
        self.highest_bytes = self.highest_bytes.max(status.anonymous_bytes + shared_bytes);
        Some(Status {
            shared_bytes,
            rss_bytes: status.anonymous_bytes + status.file_bytes + shared_bytes,
            ..status
        })
    }

    pub(super) fn read(&mut self, reading: Reading, gpu: impl FnOnce(&Process, &Mappings) -> Use) {
        let Some(status) = self.status() else { return };
        self.read_javascript_heap(reading.boundary);
        let (mut mappings, status_then) = self.current_mappings(status);
        self.mappings = mappings.all.iter().map(|mapping| (mapping.kind, mapping.rss_bytes)).collect();
        let folders = BTreeSet::from_iter(
            mappings
                .all
                .iter()
                .filter_map(|mapping| Some(mapping.path.as_ref()?.rsplit_once("-packages/")?.0)),
        );
        self.package_folders.extend(folders.into_iter().map(|folder| format!("{folder}-packages")));
        let in_library =
            || mappings.all.iter().find_map(|mapping| Collector::in_library(mapping.path.as_deref()?));
        self.contents.collector = self.contents.collector.or_else(in_library);
        let jvm = self.jvm.read(&self.process, &mut mappings, self.attached.is_some());
        let reading = Reading {
            collections: jvm
                .as_ref()
                .map_or([0; 2], |(counters, _)| [counters.collections, counters.old_collections]),
            cpu_seconds: self.process.cpu_seconds().unwrap_or(0.0),
            delayed_seconds: self.process.delayed_seconds().unwrap_or(0.0),
            ..reading
        };
        let is_traced = self.traced().is_some();
        let shared = self.attached.as_ref().filter(|_| is_traced).map(|attached| &*attached.shared);
        let recorder = &mut self.recorder;
        let reading =
            Reading { older_freed: shared.map_or(0, |shared| shared.older_freed.load(Relaxed)), ..reading };
        let count = recorder.begin(reading, shared.map(|shared| &shared.table), &mappings);
        self.counts = recorder.count(&self.process, &status);
        recorder.note_files(&mappings);

        let (resident, lowest) = (
            status.anonymous_bytes + status.shared_bytes,
            std::mem::replace(&mut self.lowest_bytes, u64::MAX),
        );
        let mut footprint =
            Footprint { resident_bytes: resident, file_bytes: status.file_bytes, ..Footprint::default() };
        let resident = resident.saturating_sub(jvm.as_ref().map_or(0, |(_, heap_bytes)| *heap_bytes));
        if let Some((counters, _)) = &jvm {
            recorder.set(Quantity::Survivors, Of::Process, counters.used_bytes as i64).object =
                Some("what collections leave in the JVM's heap".into());
        }
        // Between marks a sample may fall anywhere, and the lowest says most of a sawtooth.
        let swings = reading.boundary == Boundary::Unmarked && jvm.is_none();
        let level = if swings { lowest } else { resident };
        recorder.set(Quantity::Resident, Of::Process, level as i64).object =
            Some("anonymous and shared memory".into());
        let highest = std::mem::take(&mut self.highest_bytes);
        if swings && !is_traced {
            recorder.set(Quantity::Peaks, Of::Process, highest as i64).object =
                Some("the peaks of anonymous and shared memory".into());
        }
        self.heap = None;
        if let Some(shared) = shared {
            let (pools, free) = (shared.pool_bytes.load(Relaxed), shared.statistics().free_bytes);
            let unexplained = resident as i64 - count.used_bytes as i64 - free as i64 - pools;
            let (used, free) = (
                count.used_bytes + count.pooled_bytes,
                free + (pools - count.pooled_bytes as i64).max(0) as u64,
            );
            footprint = Footprint {
                block_bytes: used,
                overhead_bytes: count.overhead_bytes,
                free_bytes: free,
                gpu_tensor_bytes: shared.pytorch.iter().map(|gpu| gpu.tensor_bytes.load(Relaxed)).sum(),
                gpu_reserved_bytes: shared.pytorch.iter().map(|gpu| gpu.reserved_bytes.load(Relaxed)).sum(),
                ..footprint
            };
            self.heap = Some([shared.table.blocks.heap_bytes(), free]);
            recorder.set(Quantity::Unexplained, Of::Process, unexplained).object =
                Some("memory that came from neither malloc nor mmap".into());
            self.retained_bytes = [self.retained_bytes[1], free.min(resident.saturating_sub(used))];
        }

        recorder.set_footprint(footprint);
        for (stack, bytes) in &self.copied.0 {
            recorder.set(Quantity::Copied, Of::Stack(*stack), *bytes as i64);
        }

        let held = self.files.read(&self.process, &mappings);
        self.file_bytes = held.iter().map(|held| held.bytes).sum();
        let stray = (self.attached.is_none())
            .then(|| (Quantity::StrayFiles, self.stray_files.read(&self.process, &self.files)));
        for (quantity, Held { stack, object, bytes }) in
            held.into_iter().map(|held| (Quantity::SharedFiles, held)).chain(stray)
        {
            let of = stack.map_or_else(|| Of::Named(object.clone()), Of::Stack);
            recorder.set(quantity, of, bytes as i64).object = Some(object);
        }

        recorder.note_gpu(gpu(&self.process, &mappings));
        if !is_traced && self.contents.collector.is_none() {
            self.read_free_chunks(&mappings, resident);
        }
        self.last_mappings = jvm.is_none().then_some((mappings, status_then));
        self.name = self.process.name().unwrap_or(std::mem::take(&mut self.name));
    }

    fn read_javascript_heap(&mut self, boundary: Boundary) {
        let Some(shared) = self.traced().filter(|_| self.contents.collector == Some(Collector::Node)) else {
            return;
        };
        let is_at_rest = boundary == Boundary::Round && !self.makes_marks;
        // A thread that paused while it answers would wait for this reading.
        if is_at_rest {
            shared.pause_at.store(u64::MAX, Relaxed);
        }
        let malloc_bytes = shared.table.blocks.heap_bytes();
        self.node.read(self.readings().len() as u32, malloc_bytes, is_at_rest);
    }

    /// The kernel walks every page for them, which is most of a reading's time. So the last ones stand while a program
    /// without marks has mapped nothing and touched next to nothing.
    fn current_mappings(&mut self, now: Status) -> (Mappings, Status) {
        let is_as_then = |(_, then): &(Mappings, Status)| {
            let sizes = |status: &Status| [status.anonymous_bytes, status.file_bytes, status.shared_bytes];
            let change: u64 =
                sizes(then).into_iter().zip(sizes(&now)).map(|(then, now)| then.abs_diff(now)).sum();
            then.address_space_bytes == now.address_space_bytes && change <= PAGE_TOLERANCE / 8
        };
        let last = self.last_mappings.take().filter(|_| !self.makes_marks).filter(is_as_then);
        last.unwrap_or_else(|| (Mappings::read(&self.process), now))
    }

    /// Walking a large heap is slow, so its share of free chunks stands until there is time for another walk.
    fn read_free_chunks(&mut self, mappings: &Mappings, resident: u64) {
        const TIME_SHARE: f64 = 20.0;
        let (began, (share, seconds)) = (Instant::now(), &mut self.free_chunks);
        if *seconds * TIME_SHARE <= self.seconds[1] - self.seconds[0] {
            let bytes =
                Memory::open(&self.process, mappings).ok().and_then(|memory| glibc::free_bytes(&memory));
            *share = bytes.map(|bytes| bytes as f64 / resident as f64).or(*share);
            *seconds += began.elapsed().as_secs_f64();
        }
        share.inspect(|share| {
            _ = self.recorder.set(Quantity::FreeChunks, Of::Process, (share * resident as f64) as i64)
        });
    }

    /// Whether it is a fork that has faulted in enough pages since the last estimate of what it has copied.
    pub(super) fn may_have_copied_more(&mut self) -> bool {
        let is_fork =
            self.shared().is_some_and(|shared| shared.has(Flag::Late) && !shared.has(Flag::Attached));
        let faults = is_fork.then(|| self.process.minor_faults()).flatten();
        let is_much =
            |faults: &u64| faults.saturating_sub(self.copied.1) * page_size() as u64 > PAGE_TOLERANCE;
        faults.filter(is_much).inspect(|faults| self.copied.1 = *faults).is_some()
    }

    pub(super) fn estimate_copies(&mut self, parent: &mut Self, symbols: &mut Symbols) {
        let Some(shared) = parent.traced() else { return };
        let sites = copied_pages::of(&self.process, parent.recorder.census(), &shared.table);
        if let Some(mut resolver) = parent.resolver(symbols) {
            self.copied.0 =
                sites.into_iter().map(|(origin, bytes)| (resolver.stack(origin).0, bytes)).collect();
        }
    }

    pub fn find_holders(&mut self, moment: Moment) {
        self.search(moment, if self.makes_marks { 0 } else { BLOCK_TOLERANCE / NOTABLE });
    }

    /// A native program cannot be searched as it exits, when its `main` has let go of everything. So it is searched as soon
    /// as it has kept much, in case it ends before it has been at work for long.
    pub(super) fn find_holders_early(&mut self) {
        if self.shared().is_some_and(|shared| !shared.has(Flag::Python)) {
            self.search(Moment::Running, LARGE_BLOCK as u64);
        }
    }

    fn search(&mut self, moment: Moment, least_bytes: u64) {
        let is_searchable = self.traced().is_some() && self.why_unsearched().is_none();
        let Some(Attached { shared, .. }) = self.attached.as_ref().filter(|_| is_searchable) else { return };
        let places = Places {
            thread: shared.main_thread.load(Relaxed) as usize,
            is_partly_traced: shared.has(Flag::Late),
            ..Places::default()
        };
        let python = Some(shared.python[0].load(Relaxed)).filter(|minor| *minor > 0);
        let heap = Heap {
            pid: self.process.pid,
            table: shared.clone(),
            python,
            is_collector_on: !shared.has(Flag::CollectorOff),
            older_blocks: self.older_blocks(),
            age: Duration::from_secs_f64(self.seconds[1] - self.seconds[0]),
            places,
        };
        if !shared.has(Flag::Finalizing) || moment == Moment::AtExit {
            self.recorder.find_holders(&heap, least_bytes, moment);
        }
    }

    fn resolver<'a>(&'a mut self, symbols: &'a mut Symbols) -> Option<Resolver<'a>> {
        let shared = &*self.attached.as_ref()?.shared;
        Some(Resolver { symbols, resolved: &mut self.resolved, table: &shared.table, program: &self.program })
    }

    pub(super) fn note_closing(&mut self, message: &Message, symbols: &mut Symbols) {
        let stack = self.resolver(symbols).map(|mut resolver| resolver.stack(message.origin()).0);
        self.files.closing(&self.process.path(format!("fd/{}", message.number)), stack);
    }

    /// Whether enough garbage has been found for it to be a finding.
    pub fn has_much_garbage(&self) -> bool {
        self.recorder.garbage_bytes() > NOTABLE * PAGE_TOLERANCE
    }

    /// The collector runs before each reading at a mark, so only the shim has seen this garbage.
    fn add_collected_garbage(&mut self, sites: &mut Vec<Site>, symbols: &mut Symbols) {
        let collected =
            Vec::from_iter(self.traced().into_iter().flat_map(|shared| shared.collected.by_origin()));
        if let Some(mut resolver) = self.resolver(symbols) {
            let large = collected.into_iter().filter(|(_, bytes)| *bytes >= BLOCK_TOLERANCE);
            for (origin, bytes) in large {
                let stack = resolver.stack(origin).0;
                match sites.iter_mut().find(|site| site.stack == stack) {
                    Some(site) => site.collected_bytes += bytes,
                    None => sites.push(Site { stack, collected_bytes: bytes, ..Site::default() }),
                }
            }
        }
    }

    /// The allocator that a loaded file has inside it. CPython has mimalloc, and does not use it.
    fn arena_in(&self, module: &str) -> Option<Arena> {
        let mappings = &self.last_mappings.as_ref()?.0.all;
        let path = mappings
            .iter()
            .filter_map(|mapping| mapping.path.as_deref())
            .find(|path| path.rsplit('/').next() == Some(module))?;
        let (name, domain) = match Contents::of_file(&files::local(path)) {
            Contents { collector: Some(Collector::Go), .. } => ("Go's heap".into(), Domain::Mapping),
            Contents { collector: Some(Collector::Node), .. } if self.node.has_samples() => {
                (node::PAGES.into(), Domain::Mapping)
            }
            Contents { has_arena: true, .. } => ("ONNX Runtime's arena".into(), Domain::Heap),
            Contents { allocator: Some(_), .. } if !is_interpreter(path) => {
                (format!("the allocator inside {module}"), Domain::Mapping)
            }
            _ => return None,
        };
        Some(Arena { name, domain })
    }

    pub(super) fn add_to(&self, ledger: &mut Ledger) {
        if !self.contents.is_shell {
            ledger::add_process(ledger, &self.mappings, self.heap);
        }
    }

    pub(super) fn record(&mut self, symbols: &mut Symbols, was_started_here: bool) -> Record {
        self.recorder.finish_search();
        let sees_heap = self.traced().is_some();
        let shared = self.attached.as_ref().filter(|_| sees_heap).map(|attached| &*attached.shared);
        let resolver = shared.map(|shared| Resolver {
            symbols,
            resolved: &mut self.resolved,
            table: &shared.table,
            program: &self.program,
        });
        let mut record = self.recorder.record(resolver, &self.calls);
        self.add_collected_garbage(&mut record.sites, symbols);
        arenas::fold(&mut record, &symbols.stacks, |module| self.arena_in(module));
        record.no_search = self.why_unsearched().or(record.no_search);
        record.notes = self.notes(was_started_here);
        if sees_heap && self.node.has_samples() && !record.readings.is_empty() {
            self.node.add_to(&mut record, &mut symbols.stacks);
        }
        if !sees_heap {
            // Python's own allocator shows only once it has started.
            record.gauges.retain(|gauge| gauge.quantity != Quantity::Unexplained);
            record.readings.iter_mut().for_each(|reading| {
                let Footprint { resident_bytes, file_bytes, .. } = reading.footprint;
                reading.footprint = Footprint { resident_bytes, file_bytes, ..Footprint::default() };
                (reading.allocations, reading.known_frames) = (0, 0);
            });
        }
        let runtime = match () {
            _ if self.contents.collector.is_some() => Runtime::Collected,
            _ if self.traced().is_some_and(|shared| shared.has(Flag::Python)) => Runtime::Interpreted,
            _ => Runtime::Native,
        };
        let has_own_c_heap = self.contents.collector.is_some_and(Collector::leaves_c_heap_alone);
        if has_own_c_heap {
            record.forget_holders();
        }
        Record {
            python: self.python(),

            package_folders: self.package_folders.iter().cloned().collect(),
            heap_tools: self
                .contents
                .collector
                .map(|collector| collector.tools(Some(self.process.pid).filter(|_| !was_started_here))),
            process: Some(format!("{} (process {})", self.name, self.process.pid)),
            pid: self.process.pid,
            sees_heap,
            is_launcher: self.contents.is_shell,
            no_table: if let Some(Obstacle::NoTable(cause)) = &self.obstacle {
                Some(format!("{} {}", self.name, no_table(cause)))
            } else {
                None
            },
            is_paused: self.makes_marks,

            has_own_c_heap,
            runtime,
            seconds: self.seconds[1] - self.seconds[0],
            allocations: self.traced().map_or(0, |shared| shared.table.allocations()),
            dropped: self.traced().map_or(0, |shared| shared.table.dropped()),
            // The last reading alone may have caught it freeing everything.
            retention: Retention {
                bytes: self.retained_bytes[0].min(self.retained_bytes[1]),
                purged_bytes: None,
            },
            ..record
        }
    }
}
