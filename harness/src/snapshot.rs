//! What holds the memory that a running process has now. It is read from outside, and nothing is loaded or stopped.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use plateau_tracer::Table;
use serde::{Deserialize, Serialize};

use crate::evidence::MappingKind;
use crate::named::named_enum;
use crate::printable::printable;
use crate::process::unseen_memory;
use crate::report::{ObjectCount, Provenance, SCHEMA_VERSION};
use crate::sensors::glibc;
use crate::sensors::holders::largest::{self, LargeHolder};
use crate::sensors::holders::python_version;
use crate::sensors::mappings::Mappings;
use crate::sensors::memory::Memory;
use crate::sensors::process::Process;
use crate::units::{change, number, size};

/// The holders that the terminal shows, and the types of each.
const SHOWN_HOLDERS: usize = 10;
const SHOWN_TYPES: usize = 3;
/// Smaller changes between two snapshots come and go by chance.
const LEAST_CHANGE: i64 = 512 << 10;

named_enum! {
    pub enum RestKind {
        /// In smaller holders, or shared between several.
        OtherReachable = "other-reachable",
        /// In glibc's free chunks.
        Free = "free",
        Stacks = "stacks",
        Shared = "shared",
        FileBacked = "file-backed",
        /// It is lost, garbage, free in Python's pools, or in a heap that is not seen into.
        Unknown = "unknown",
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Holder {
    held_by: Vec<String>,
    bytes: u64,
    entries: Option<u64>,
    cap_entries: Option<u64>,
    objects: Vec<ObjectCount>,
}

#[derive(Serialize, Deserialize)]
struct Rest {
    kind: RestKind,
    bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    schema_version: u32,
    pid: u32,
    /// With what is swapped out. The holders and the rest add up to it.
    rss_bytes: u64,
    holders: Vec<Holder>,
    rest: Vec<Rest>,
    notes: Vec<String>,
    provenance: Provenance,
}

impl From<LargeHolder> for Holder {
    fn from(LargeHolder { held_by, bytes, entries, cap_entries, objects }: LargeHolder) -> Self {
        let objects = objects.into_iter().map(|(r#type, count)| ObjectCount { r#type, count }).collect();
        Self { held_by, bytes, entries, cap_entries, objects }
    }
}

impl Snapshot {
    pub fn take(pid: u32) -> Result<Self> {
        let running = Process::open(pid).ok().and_then(|process| Some((process.status()?, process)));
        let (status, process) = running.with_context(|| format!("there is no running process {pid}"))?;
        crate::sensors::files::see_as(&process);
        let mappings = Mappings::read(&process);
        let memory = Memory::open(&process, &mappings).map_err(|cause| {
            anyhow!("cannot read the memory of process {pid}: {cause}. That takes root, SYS_PTRACE, or the same user with kernel.yama.ptrace_scope 0")
        })?;
        let (version, mut notes) = (python_version(&memory), unseen_memory(&process, &memory));
        let holdings = largest::find(&memory, &Table::new()?, version.clone().ok().flatten());
        let holdings = holdings
            .context("its heap is too large to search in ten minutes, or in the memory that is left")?;
        ensure!(process.status().is_some(), "process {pid} ended while it was being read");
        notes.extend(match &version {
            Ok(Some(_)) => None,
            Ok(None) => Some("It is not CPython, so only what global variables lead to is found, and lengths and types are not known.".into()),
            Err(name) => Some(format!("The objects of {name} are not known here, so it was read as a native program.")),
        });
        notes.extend(larger_child(&process, status.anonymous_bytes));
        let holders = Vec::from_iter(holdings.largest.into_iter().map(Holder::from));

        let stacks = mappings.all.iter().filter(|mapping| mapping.kind == MappingKind::Stack);
        let listed: u64 = holders.iter().map(|holder| holder.bytes).sum();
        let rss_bytes = status.anonymous_bytes + status.shared_bytes + status.file_bytes;
        // The program runs on while it is read, so no part is allowed more than is left.
        let mut left = rss_bytes.saturating_sub(listed);
        let parts = [
            (RestKind::FileBacked, status.file_bytes),
            (RestKind::Shared, status.shared_bytes),
            (RestKind::Stacks, stacks.map(|stack| stack.rss_bytes).sum()),
            (RestKind::OtherReachable, holdings.reachable_bytes - listed),
            (RestKind::Free, glibc::free_bytes(&memory).unwrap_or(0)),
            (RestKind::Unknown, u64::MAX),
        ];
        let take = |(kind, bytes): (RestKind, u64)| {
            let bytes = bytes.min(left);
            left -= bytes;
            Rest { kind, bytes }
        };
        let mut rest = Vec::from_iter(parts.into_iter().map(take).filter(|part| part.bytes > 0));
        rest.sort_by_key(|part| Reverse(part.bytes));
        let provenance = Provenance {
            subject: process.name(),
            python: version.ok().flatten().map(|minor| format!("CPython 3.{minor}")),
            ..Provenance::here()
        };
        Ok(Self {
            schema_version: SCHEMA_VERSION,
            pid,
            rss_bytes: rss_bytes.max(listed),
            holders,
            rest,
            notes,
            provenance,
        })
    }

    pub fn to_text(&self) -> String {
        let name = self.provenance.subject.as_deref().unwrap_or_default();
        let mut lines = vec![format!("{name} (process {}) has {}\n", self.pid, size(self.rss_bytes))];
        for holder in self.holders.iter().take(SHOWN_HOLDERS) {
            lines.push(format!("{:>11}  {}", size(holder.bytes), holder.held_by.join(" → ")));
            lines.extend(holder.contents().map(|contents| format!("{:13}{contents}", "")));
        }
        let others = self.holders.get(SHOWN_HOLDERS..).filter(|others| !others.is_empty());
        lines.extend(others.map(|others| {
            format!(
                "{:>11}  in {} more, which --json has",
                size(others.iter().map(|holder| holder.bytes).sum()),
                others.len()
            )
        }));
        let rest = Vec::from_iter(self.rest.iter().map(|part| format!("{} {}", part.kind, size(part.bytes))));
        lines.push(format!("\n{:12}{}", "The rest", rest.join(", ")));
        lines.extend(self.notes.iter().map(|note| format!("{:12}{note}", "Note")));
        printable(&lines.join("\n")) + "\n"
    }

    /// What has changed since an `earlier` snapshot, with what grew most first.
    pub fn changes_since(&self, earlier: &Self) -> String {
        let mut changes: BTreeMap<String, ([u64; 2], [Option<u64>; 2])> = BTreeMap::new();
        for (side, snapshot) in [earlier, self].into_iter().enumerate() {
            let holders = snapshot
                .holders
                .iter()
                .map(|holder| (holder.held_by.join(" → "), holder.bytes, holder.entries));
            let rest =
                snapshot.rest.iter().map(|part| (format!("the rest: {}", part.kind), part.bytes, None));
            for (name, bytes, entries) in holders.chain(rest) {
                let (sizes, lengths) = changes.entry(name).or_default();
                sizes[side] += bytes;
                lengths[side] = entries.into_iter().chain(lengths[side]).reduce(u64::saturating_add);
            }
        }
        let growth = |[before, after]: [u64; 2]| after as i64 - before as i64;
        let mut changes = Vec::from_iter(
            changes.into_iter().filter(|(_, (sizes, _))| growth(*sizes).abs() >= LEAST_CHANGE),
        );
        changes.sort_by_key(|(_, (sizes, _))| Reverse(growth(*sizes)));
        let line = |(name, (sizes, lengths)): (String, ([u64; 2], [Option<u64>; 2]))| {
            let length = match lengths {
                [Some(before), Some(after)] => {
                    format!(", from {} to {} entries", number(before), number(after))
                }
                _ if sizes[0] == 0 => ", which was not listed before".into(),
                _ if sizes[1] == 0 => ", which is no longer listed".into(),
                _ => String::new(),
            };
            format!("{:>11}  {name}{length}\n", change(growth(sizes)))
        };
        let (from, to) = (&earlier.provenance.date, &self.provenance.date);
        let head = format!(
            "RSS changed by {} from {from} to {to}\n\n",
            change(growth([earlier.rss_bytes, self.rss_bytes]))
        );
        printable(&(head + &String::from_iter(changes.into_iter().map(line))))
    }
}

impl Holder {
    fn contents(&self) -> Option<String> {
        let length = self.entries.map(|entries| match self.cap_entries {
            Some(cap) => format!("{} of at most {} entries", number(entries), number(cap)),
            None => format!("{} {}", number(entries), if entries == 1 { "entry" } else { "entries" }),
        });
        let types = self
            .objects
            .iter()
            .take(SHOWN_TYPES)
            .map(|objects| format!("{} × {}", number(objects.count), objects.r#type));
        let types = types
            .reduce(|all, next| format!("{all}, {next}"))
            .filter(|_| self.objects.iter().map(|objects| objects.count).sum::<u64>() > 1);
        length.into_iter().chain(types).reduce(|length, types| format!("{length}; {types}"))
    }
}

/// A server's first process often only starts its workers.
fn larger_child(process: &Process, own_bytes: u64) -> Option<String> {
    let sized = |pid| Some((Process::open(pid).ok()?.status()?.anonymous_bytes, pid));
    let (bytes, pid) =
        process.children().into_iter().filter_map(sized).max().filter(|(bytes, _)| *bytes > own_bytes)?;
    Some(format!(
        "Its child, process {pid}, has more memory ({}), and takes a snapshot of its own.",
        size(bytes)
    ))
}
