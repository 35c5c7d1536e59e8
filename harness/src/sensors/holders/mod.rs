//! Who holds the blocks that a site has kept: follows pointers from a process's roots, in a copy of its memory.

mod frames;
mod gpu;
mod graph;
mod naming;
mod python;
mod search;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use graph::{Graph, NodeId};
use naming::{Namer, Step};
use plateau_tracer::Table;
use python::Python;
pub(crate) use search::Places;
use search::{Fate, Search};

use super::census::{Census, Key};
use super::mappings::Mappings;
use super::memory::Memory;
use super::process::Process;
use super::symbols::Resolver;
use crate::evidence::Holding;

/// A site is looked at again when it has kept this many times as much. A stale pointer counts for less among
/// more blocks, so it takes less where looking is quick.
const GROWTH: f64 = 4.0;
const GROWTH_IF_QUICK: f64 = 1.25;
/// A program that runs on is stopped for no more than this, and one part in so many of its time.
const FREE_TIME: Duration = Duration::from_millis(500);
const TIME_SHARE: u32 = 5;
/// The first look sees few blocks and may settle nothing, so a second is due however slow the machine is.
const FREE_LOOKS: u32 = 2;
/// gunicorn kills a worker that is silent for 30 seconds.
const LONGEST_SEARCH: Duration = Duration::from_secs(15);
/// The search takes some 150 bytes for each.
const MAX_BLOCKS: u64 = 1 << 24;
/// A tensor graph is kept at thousands of sites.
const MAX_SITES: usize = 2000;
const SAMPLES: usize = 7;
/// More native blocks in a row than containers are nested.
const CHAIN: usize = 12;
/// The share of a site's blocks that must have one fate. A stale pointer can make a lost block look held, so
/// being held takes more.
const HELD_SHARE: f64 = 0.9;
const LOST_SHARE: f64 = 2.0 / 3.0;

/// A process whose memory is to be read.
pub(crate) struct Heap<'a> {
    pub process: &'a Process,
    pub table: &'a Table,
    /// The minor version of its CPython.
    pub python: Option<u32>,
    pub places: Places,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// A script may end at any moment, so it is looked at as it runs.
    AsTimeAllows,
    Now,
}

/// What was found for a site when it had kept so many bytes.
struct Known {
    bytes: u64,
    fate: Fate,
    steps: Vec<Step>,
    is_chain: bool,
}

pub(crate) struct Holders {
    known: HashMap<Key, Known>,
    since: Instant,
    spent: Duration,
    looks: u32,
    last_end: Instant,
    last_cost: Duration,
}

impl Default for Holders {
    fn default() -> Self {
        Self {
            known: HashMap::new(),
            since: Instant::now(),
            spent: Duration::ZERO,
            looks: 0,
            last_end: Instant::now(),
            last_cost: Duration::ZERO,
        }
    }
}

impl Holders {
    /// Looks, if sites that are not known at their present size have kept more than `least_bytes`.
    pub fn update(&mut self, heap: &Heap, census: &Census, least_bytes: u64, pace: Pace) {
        let blocks = heap.table.blocks.heap_blocks();
        // Time that was saved up is not spent all at once.
        let has_time = || {
            (self.looks < FREE_LOOKS || self.spent < FREE_TIME + self.since.elapsed() / TIME_SHARE)
                && self.last_cost < FREE_TIME + 2 * self.last_end.elapsed()
        };
        if blocks > MAX_BLOCKS || pace == Pace::AsTimeAllows && !has_time() {
            return;
        }
        let (began, kept) = (Instant::now(), census.kept_bytes());
        // Neither start-up nor work in flight is a reason to stop a program.
        let recent = if pace == Pace::Now { kept.clone() } else { census.rising_bytes() };
        let growth = if self.last_cost < FREE_TIME / 2 { GROWTH_IF_QUICK } else { GROWTH };
        let is_news = |(key, _): &(&Key, &u64)| {
            self.known.get(key).is_none_or(|known| kept[key] as f64 >= growth * known.bytes as f64)
        };
        if recent.iter().filter(is_news).map(|(_, bytes)| bytes).sum::<u64>() > least_bytes {
            self.look(heap, census, kept);
            (self.looks, self.last_end, self.last_cost) = (self.looks + 1, Instant::now(), began.elapsed());
        }
        self.spent += began.elapsed();
    }

    fn look(&mut self, heap: &Heap, census: &Census, kept: HashMap<Key, u64>) {
        let mappings = Mappings::read(heap.process);
        let Ok(memory) = Memory::open(heap.process, &mappings) else { return };
        let slots = heap.table.blocks.slots().enumerate().filter_map(|(slot, block)| Some((block?, slot)));
        let mut slots = Vec::from_iter(slots);
        // A block on a GPU lies in address space that the driver has mapped, and is the better match for a pointer.
        slots.sort_unstable_by_key(|(block, _)| (block.address, block.kind.gpu().is_some()));
        let (blocks, slots): (Vec<_>, Vec<_>) = slots.into_iter().unzip();
        let mut graph =
            Graph::new(&memory, heap.python.and_then(|minor| Python::new(&memory, minor)), &blocks);
        let Some(search) = Search::run(&mut graph, heap, Instant::now() + LONGEST_SEARCH) else {
            return;
        };
        // Everything in a process that has ended reads as zeros, and would seem lost.
        if heap.process.status().is_none() || mappings.all.is_empty() {
            return;
        }

        let mut sites: HashMap<Key, Vec<NodeId>> = HashMap::new();
        for (node, (block, slot)) in (0..).zip(blocks.iter().zip(slots)) {
            census
                .site_that_kept(slot, block)
                .into_iter()
                .for_each(|key| sites.entry(key).or_default().push(node));
        }
        let (mut sites, mut namer) = (Vec::from_iter(sites), Namer::new(&graph));
        // One that has shrunk is being torn down, and was seen better before.
        sites.retain(|(key, _)| self.known.get(key).is_none_or(|known| kept[key] >= known.bytes));
        sites.sort_by_key(|(key, _)| std::cmp::Reverse(kept[key]));
        for (rank, (key, mut nodes)) in sites.into_iter().enumerate() {
            // The first that a site made may have been for another purpose.
            nodes.sort_unstable_by_key(|node| blocks[*node as usize].birth);
            let nodes = &nodes[nodes.len() / 4..];
            let fate = if rank < MAX_SITES { common_fate(nodes, &search) } else { Fate::Unknown };
            let held =
                Vec::from_iter(nodes.iter().filter(|node| fate == Fate::Held && search.fate(**node) == fate));
            let paths = Vec::from_iter(
                held.iter().step_by(held.len().div_ceil(SAMPLES).max(1)).map(|node| search.path(**node)),
            );
            let is_long = |path: &[NodeId]| {
                path.split(|node| graph.object(*node).is_some()).any(|native| native.len() > CHAIN)
            };
            let is_chain = paths.iter().any(|(_, path)| is_long(path));
            let steps = common_start(paths.iter().map(|(root, path)| namer.steps(root, path)).collect());
            self.known.insert(key, Known { bytes: kept[&key], fate, steps, is_chain });
        }
    }

    /// `None` if it cannot be told.
    pub fn of(&self, key: Key, resolver: &mut Resolver) -> Option<Holding> {
        let Known { fate, steps, is_chain, .. } = self.known.get(&key)?;
        let mut words = Vec::from_iter(steps.iter().filter_map(|step| match step {
            Step::Named(name) => Some(name.clone()),
            Step::Block(origin) => resolver.line(*origin),
        }));
        words.dedup();
        match fate {
            Fate::Held => Some(Holding::Held { steps: words, is_chain: *is_chain }),
            Fate::Lost => Some(Holding::Lost),
            Fate::LostReference => Some(Holding::LostReference),
            Fate::Cycle => Some(Holding::Cycle),
            Fate::Unknown => None,
        }
    }
}

fn common_fate(nodes: &[NodeId], search: &Search) -> Fate {
    let share = |fate: &Fate| {
        nodes.iter().filter(|node| search.fate(**node) == *fate).count() as f64 / nodes.len() as f64
    };
    let lost = [Fate::Lost, Fate::LostReference, Fate::Cycle].map(|fate| (share(&fate), fate));
    match lost.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, fate)) if lost.iter().map(|(share, _)| share).sum::<f64>() >= LOST_SHARE => fate,
        _ if share(&Fate::Held) >= HELD_SHARE => Fate::Held,
        _ => Fate::Unknown,
    }
}

/// The longest start that most of the ways have. So no name is given that is of one block alone.
fn common_start(mut ways: Vec<Vec<Step>>) -> Vec<Step> {
    let (majority, mut start) = (ways.len() / 2 + 1, Vec::new());
    ways.iter_mut().for_each(Vec::dedup);
    loop {
        let count = |step: &&Step| ways.iter().filter(|way| way.get(start.len()) == Some(step)).count();
        let Some(step) =
            ways.iter().filter_map(|way| way.get(start.len())).find(|step| count(step) >= majority).cloned()
        else {
            return start;
        };
        ways.retain(|way| way.get(start.len()) == Some(&step));
        start.push(step);
    }
}
