//! The watched processes together.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use plateau_tracer::protocol::Message;

use super::obstacle::Obstacle;
use super::program::Contents;
use super::watched::{Attached, WatchedProcess};
use crate::evidence::{HeapStats, Ledger, Reading, Record, RoundEnd, Sample, Work};
use crate::sensors::gpu::{Devices, Use};
use crate::sensors::holders::Moment;
use crate::sensors::mappings::Mappings;
use crate::sensors::node::{Agent, Node};
use crate::sensors::process::{Process, Status};
use crate::sensors::sockets;
use crate::sensors::symbols::Symbols;
use crate::thresholds::{BRIEF_PROCESS, LEAST_READINGS, SHUTDOWN};
use crate::verbose::verbose;

/// Sums over the processes at one moment.
#[derive(Debug, Clone, Default)]
pub(crate) struct Totals {
    /// Its RSS includes the files that they keep in memory.
    pub status: Status,
    /// `None` if no process is traced.
    pub heap_bytes: Option<u64>,
    pub jemalloc: Option<HeapStats>,
    pub is_all_traced: bool,
}

impl Totals {
    pub fn sample(&self) -> Sample {
        let Status { anonymous_bytes, file_bytes, shared_bytes, .. } = self.status;
        Sample {
            heap_bytes: self.heap_bytes,
            jemalloc: self.jemalloc,
            anonymous_bytes,
            file_bytes,
            shared_bytes,
            ..Sample::default()
        }
    }
}

pub(crate) struct Tree {
    /// The guardian, whose descendants are watched; or a running process, which is watched with its own.
    root: u32,
    has_guardian: bool,
    /// `None` unless the harness started the program, and could write the agent.
    pub(super) node_agent: Option<Agent>,
    start: Instant,
    processes: BTreeMap<u32, WatchedProcess>,
    serial: u64,
    programs: HashMap<PathBuf, Contents>,
    pub symbols: Symbols,

    /// The records of those that have ended, each with the time at which it did.
    ended: Vec<(Record, f64)>,
    /// Why processes are not traced, each with the longest that such a process has lived.
    untraced: BTreeMap<String, f64>,
    gpu_reader: Option<u32>,
    /// Whether the watch is over or interrupted, so that a process which ends now has not finished its work.
    pub is_stopping: bool,
    pub peak_table_bytes: Option<u64>,
    /// Each attach lasts as long as its connection.
    pub(super) lifelines: Vec<UnixStream>,
}

impl Tree {
    pub(super) fn new(root: u32, has_guardian: bool) -> Self {
        let (processes, programs, symbols, ended, untraced) = Default::default();
        Self {
            root,
            has_guardian,
            node_agent: None,
            start: Instant::now(),
            processes,
            serial: 0,
            programs,
            symbols,
            ended,
            untraced,
            gpu_reader: None,
            is_stopping: false,
            peak_table_bytes: None,
            lifelines: Vec::new(),
        }
    }

    pub fn seconds(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub(super) fn root(&self) -> u32 {
        self.root
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.keys().copied().collect()
    }

    /// Those whose heap the shim could show.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn traceable_pids(&mut self) -> Vec<u32> {
        self.refresh();
        self.processes.iter().filter(|(_, watched)| watched.is_traceable()).map(|(pid, _)| *pid).collect()
    }

    pub fn process(&mut self, pid: u32) -> Option<&mut WatchedProcess> {
        self.processes.get_mut(&pid)
    }

    /// Begins to read the table that a waiting process has open as `fd`.
    pub(super) fn attach(&mut self, pid: u32, fd: u64) -> io::Result<()> {
        let process = Process::open(pid)?;
        // What was read of a fork before it had a table is no part of its record.
        if self
            .processes
            .get(&pid)
            .is_some_and(|watched| matches!(watched.obstacle, Some(Obstacle::IdleFork)))
        {
            self.processes.remove(&pid);
        }
        match Attached::open(&process, fd) {
            Ok(attached) => self.admit(process, Some(attached), None),
            Err(cause) => self.admit(process, None, Some(Obstacle::NoTable(cause))),
        }
        Ok(())
    }

    pub(super) fn note_obstacle(&mut self, pid: u32, obstacle: Obstacle) {
        if let Ok(process) = Process::open(pid) {
            self.admit(process, None, Some(obstacle));
        }
    }

    fn admit(&mut self, process: Process, attached: Option<Attached>, obstacle: Option<Obstacle>) {
        self.retire(process.pid);
        let program = process.program();
        let contents = self.programs.get(&program).copied().unwrap_or_else(|| Contents::of(&process));
        // It may have become another program meanwhile, as which it will be admitted again.
        if process.program() == program {
            self.programs.insert(program.clone(), contents);
        }
        self.serial += 1;
        let mut watched =
            WatchedProcess::new(process, program, attached, contents, self.serial, self.seconds());
        watched.obstacle = obstacle;
        watched.node = Node::new(self.node_agent.as_ref().map(|agent| agent.socket(watched.process.pid)));
        // One that has just started may yet say that it has a table.
        if !watched.is_shell() && (watched.has_shim() || watched.obstacle.is_some()) {
            verbose!("{}", watched.describe(self.has_guardian));
        }
        self.processes.insert(watched.process.pid, watched);
    }

    /// Keeps what is known of a process that has ended, or has become another program.
    fn retire(&mut self, pid: u32) {
        let Some(mut watched) = self.processes.remove(&pid) else { return };
        let ([start, end], now) = (watched.seconds, self.seconds());
        if watched.readings().len() >= LEAST_READINGS
            || watched.makes_marks
            || end - start >= BRIEF_PROCESS * now
        {
            verbose!("process {pid} has ended or become another program");
            let record = Record {
                has_exited: !self.is_stopping,
                ..watched.record(&mut self.symbols, self.has_guardian)
            };
            self.ended.push((record, end));
            note_untraced(&mut self.untraced, &watched, self.has_guardian);
        }
        self.gpu_reader.take_if(|reader| *reader == pid);
        if let Some(oldest) = self.processes.values_mut().min_by_key(|watched| watched.serial) {
            oldest.files.adopt(watched.files);
        }
    }

    /// Looks for processes that have come or gone.
    fn refresh(&mut self) {
        let (mut found, mut pending) = (BTreeSet::new(), vec![self.root]);
        while let Some(pid) = pending.pop() {
            let Ok(process) = Process::open(pid) else { continue };
            pending.extend(process.children());
            if process.status().is_some() && (pid != self.root || !self.has_guardian) {
                found.insert(pid);
                // One that is ending has no program any more.
                let program = Some(process.program()).filter(|program| !program.as_os_str().is_empty());
                if self
                    .processes
                    .get(&pid)
                    .is_none_or(|watched| program.is_some_and(|program| !watched.runs(&program)))
                {
                    let parent = process.parent().and_then(|parent| self.processes.get(&parent));
                    let is_fork = self.has_guardian
                        && parent.is_some_and(|parent| parent.has_shim() && parent.runs(&process.program()));
                    self.admit(process, None, is_fork.then_some(Obstacle::IdleFork));
                }
            }
        }
        // A list of children can miss one while another ends, so a process is asked itself.
        let gone = self
            .processes
            .iter()
            .filter(|(pid, watched)| !found.contains(pid) && watched.process.status().is_none());
        Vec::from_iter(gone.map(|(pid, _)| *pid)).into_iter().for_each(|pid| self.retire(pid));
    }

    pub fn totals(&mut self) -> Totals {
        self.refresh();
        let tables =
            Some(self.processes.values().map(WatchedProcess::table_bytes).sum()).filter(|bytes| *bytes > 0);
        self.peak_table_bytes = self.peak_table_bytes.max(tables);
        let is_all_traced =
            self.processes.values().all(|watched| watched.traced().is_some() || watched.is_shell());
        let (mut totals, now) = (Totals { is_all_traced, ..Totals::default() }, self.seconds());
        for watched in self.processes.values_mut() {
            let Some(status) = watched.status() else { continue };
            watched.seconds[1] = now;
            totals.status.anonymous_bytes += status.anonymous_bytes;
            totals.status.file_bytes += status.file_bytes;
            totals.status.shared_bytes += status.shared_bytes + watched.file_bytes;
            totals.status.rss_bytes += status.rss_bytes + watched.file_bytes;
            totals.status.threads += status.threads;
            let Some(shared) = watched.traced() else { continue };
            *totals.heap_bytes.get_or_insert(0) += shared.table.blocks.heap_bytes();
            let [allocated_bytes, active_bytes, resident_bytes, mapped_bytes, retained_bytes, metadata_bytes] =
                shared.statistics().jemalloc;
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

    pub fn read(&mut self, pids: &[u32], reading: Reading) {
        let devices = Devices::read();
        for pid in pids {
            self.estimate_copies(*pid);
            let seconds = self.seconds();
            if let Some(watched) = self.processes.get_mut(pid) {
                watched.seconds[1] = seconds;
                // What all processes have on a device is counted once, under the first that has it open.
                let gpu = |process: &Process, mappings: &Mappings| match devices.of(process, mappings) {
                    Use::Shared(_) if *self.gpu_reader.get_or_insert(*pid) != *pid => Use::None,
                    used => used,
                };
                watched.read(Reading { seconds: seconds - watched.stopped_seconds, ..reading }, gpu);
            }
        }
    }

    fn estimate_copies(&mut self, pid: u32) {
        let parent =
            |child: &mut WatchedProcess| child.may_have_copied_more().then(|| child.process.parent())?;
        let parent = self.processes.get_mut(&pid).and_then(parent);
        if let Some((parent_pid, mut parent)) = parent.and_then(|parent| self.processes.remove_entry(&parent))
        {
            self.processes
                .entry(pid)
                .and_modify(|child| child.estimate_copies(&mut parent, &mut self.symbols));
            self.processes.insert(parent_pid, parent);
        }
    }

    /// For a process that stands still meanwhile, and may not be `at_work` yet.
    pub fn find_holders_in(&mut self, pid: u32, is_at_work: bool) {
        if let Some(watched) = self.processes.get_mut(&pid) {
            let began = Instant::now();
            match (is_at_work, watched.makes_marks) {
                (false, _) => watched.find_holders_early(),
                (true, true) => watched.find_holders(Moment::AtMark),
                (true, false) => watched.find_holders(Moment::Running),
            }
            watched.stopped_seconds += began.elapsed().as_secs_f64();
        }
    }

    /// For when the work is over, and the processes are still there.
    pub fn find_holders(&mut self) {
        // One that paused now would wait for all the searches.
        self.processes
            .values()
            .filter_map(WatchedProcess::traced)
            .for_each(|shared| shared.pause_at.store(u64::MAX, Relaxed));
        self.processes.values_mut().for_each(|watched| watched.find_holders(Moment::AtRest));
    }

    /// With the counts of the last reading.
    pub fn round_end(&mut self, round: u64, call: u64) -> RoundEnd {
        let Totals { status, heap_bytes, .. } = self.totals();
        let [threads, descriptors, children] =
            std::array::from_fn(|index| self.processes.values().map(|watched| watched.counts[index]).sum());
        RoundEnd {
            round,
            call,
            heap_bytes,
            anonymous_bytes: status.anonymous_bytes,
            threads,
            descriptors: Some(descriptors),
            children,
            ..RoundEnd::default()
        }
    }

    /// As of the last reading of each live process.
    pub fn ledger(&self) -> Option<Ledger> {
        let mut ledger = Ledger::default();
        self.processes.values().for_each(|watched| watched.add_to(&mut ledger));
        (ledger.rss_bytes > 0).then_some(ledger)
    }

    pub fn end_call(&mut self, work: &Work) {
        for watched in self.processes.values_mut() {
            if let Some(allocations) = watched.traced().map(|shared| shared.table.allocations()) {
                watched.calls.end_call(allocations, work);
            }
        }
    }

    pub(super) fn note_closing(&mut self, pid: u32, message: &Message) {
        if let Some(watched) = self.processes.get_mut(&pid) {
            watched.note_closing(message, &mut self.symbols);
        }
    }

    /// Has each process pause at its next allocation.
    pub fn ask_to_prepare(&self) {
        self.processes
            .values()
            .filter_map(WatchedProcess::traced)
            .for_each(|shared| shared.pause_at.store(0, Relaxed));
    }

    pub(super) fn set_preparing(&mut self, pid: u32, is_preparing: bool) {
        self.processes.entry(pid).and_modify(|watched| watched.is_preparing = is_preparing);
    }

    pub fn is_preparing(&self) -> bool {
        self.processes.values().any(|watched| watched.is_preparing)
    }

    /// Forgets all readings.
    pub fn start_afresh(&mut self) {
        let now = self.seconds();
        self.ended.clear();
        for watched in self.processes.values_mut() {
            watched.start_afresh();
            watched.seconds = [now; 2];
        }
    }

    /// A process is named only if there are several.
    pub fn records(&mut self) -> Vec<Record> {
        let live = self
            .processes
            .values_mut()
            .map(|watched| (watched.record(&mut self.symbols, self.has_guardian), watched.seconds[1]));
        let all = Vec::from_iter(live.chain(self.ended.iter().cloned()));
        let (last, longest) = (all.iter().map(|(_, end)| *end).fold(0.0, f64::max), self.longest_life());
        let is_main = |record: &Record| !record.is_launcher && record.seconds >= BRIEF_PROCESS * longest;
        let is_alone = all.iter().filter(|(record, _)| is_main(record)).count() == 1;
        let finish = |(record, end): (Record, f64)| Record {
            has_ended_early: end < (1.0 - SHUTDOWN) * last,
            process: record.process.clone().filter(|_| !is_alone || !is_main(&record)),
            ..record
        };
        all.into_iter().map(finish).collect()
    }

    /// Whether one of the processes listens on `port`, or on any in a container. True if that cannot be told.
    pub fn listens_on(&self, port: u16) -> bool {
        self.processes.values().any(|WatchedProcess { process, .. }| {
            sockets::listening_ports(process).is_none_or(|ports| {
                ports.contains(&port) || !ports.is_empty() && sockets::is_in_another_network(process)
            })
        })
    }

    pub fn listens(&self) -> bool {
        self.processes
            .values()
            .any(|watched| sockets::listening_ports(&watched.process).is_some_and(|ports| !ports.is_empty()))
    }

    /// This and the next are of the processes that are still there.
    pub fn cpu_seconds(&self) -> f64 {
        self.processes.values().filter_map(|watched| watched.process.cpu_seconds()).sum()
    }

    pub fn allocations(&self) -> u64 {
        self.processes
            .values()
            .filter_map(WatchedProcess::traced)
            .map(|shared| shared.table.allocations())
            .sum()
    }

    pub fn notes(&self) -> Vec<String> {
        let mut untraced = self.untraced.clone();
        for watched in
            self.processes.values().filter(|watched| !watched.has_shim() && watched.obstacle.is_none())
        {
            verbose!("{}", watched.describe(self.has_guardian));
        }
        self.processes.values().for_each(|watched| note_untraced(&mut untraced, watched, self.has_guardian));
        let lasting =
            untraced.into_iter().filter(|(_, seconds)| *seconds >= BRIEF_PROCESS * self.longest_life());
        let notes = lasting.map(|(reason, _)| {
            format!(
                "{reason}, so it was judged from /proc alone. That gives no stacks, and cannot tell a leak from first \
                 touch or from pages that its allocator keeps."
            )
        });
        notes.collect()
    }

    fn longest_life(&self) -> f64 {
        let live = self.processes.values().map(|watched| watched.seconds[1] - watched.seconds[0]);
        live.chain(self.ended.iter().map(|(record, _)| record.seconds)).fold(0.0, f64::max)
    }
}

fn note_untraced(reasons: &mut BTreeMap<String, f64>, watched: &WatchedProcess, was_started_here: bool) {
    if let Some(reason) = watched.why_untraced(was_started_here) {
        let longest = reasons.entry(reason).or_default();
        *longest = longest.max(watched.seconds[1] - watched.seconds[0]);
    }
}
