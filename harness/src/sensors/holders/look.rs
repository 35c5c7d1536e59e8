//! One search of a process: what has become of some sites' blocks, and which blocks are garbage.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plateau_tracer::Table;
use plateau_tracer::table::Block;

use super::fates::{self, Fate};
use super::graph::Graph;
use super::naming::{Namer, Step};
use super::nodes::NodeId;
use super::python::Python;
use super::roots::Places;
use super::search::Search;
use crate::sensors::mappings::Mappings;
use crate::sensors::memory::Memory;
use crate::sensors::process::Process;

const LONGEST_SEARCH: Duration = Duration::from_secs(30);
/// The paths that are put into words for each site.
const PATHS: usize = 7;
/// More native blocks in a row than containers are nested.
const CHAIN: usize = 12;
/// The share of a site's blocks that must have one fate. A stale pointer can make a lost block look held, so
/// being held takes more.
const HELD_SHARE: f64 = 0.9;
const LOST_SHARE: f64 = 2.0 / 3.0;

/// A process whose memory is to be read.
#[derive(Clone)]
pub(crate) struct Heap {
    pub pid: u32,
    pub table: Arc<dyn AsRef<Table> + Send + Sync>,
    /// The minor version of its CPython.
    pub python: Option<u32>,
    pub is_collector_on: bool,
    pub places: Places,
    /// For what a search may cost: about how many blocks it has from before the tracer, and how long it has been watched.
    pub older_blocks: u64,
    pub age: Duration,
}

pub(super) struct Answer {
    pub fate: Fate,
    pub steps: Vec<Step>,
    pub is_chain: bool,
}

pub(super) struct Found {
    /// For each site that was asked about, unless most of its blocks have been freed meanwhile.
    pub answers: Vec<Option<Answer>>,
    /// The slots of the table that have blocks of these two fates.
    pub garbage: Vec<u32>,
    pub unowned: Vec<u32>,
}

/// `sites` has some blocks of each. The process may run on meanwhile.
pub(super) fn look(heap: &Heap, sites: &[Vec<Block>]) -> Option<Found> {
    let (process, table) = (Process::open(heap.pid).ok()?, (*heap.table).as_ref());
    let mappings = Mappings::read(&process);
    let memory = Memory::open(&process, &mappings).ok()?;
    let python = heap.python.and_then(|minor| Python::new(&memory, minor));
    let mut graph = Graph::new(&memory, python.as_ref(), table, heap.places.is_partly_traced);
    let search = Search::run(&mut graph, &heap.places, Instant::now() + LONGEST_SEARCH)?;
    let fates = fates::of_all(&graph, &search, heap.is_collector_on);

    let mut namer = Namer::new(&graph);
    let answer = |blocks: &Vec<Block>| {
        let is_still_there = |block: &&Block| {
            table.blocks.find(block.address).is_some_and(|(_, now)| now == **block)
                || graph.mappings.contains_key(&block.address)
        };
        let mut nodes = Vec::from_iter(
            blocks.iter().filter(is_still_there).filter_map(|block| graph.containing(block.address)),
        );
        (2 * nodes.len() > blocks.len()).then_some(())?;
        nodes.retain(|node| fates[*node as usize] != Fate::Garbage);
        let fate = common_fate(&Vec::from_iter(nodes.iter().map(|node| fates[*node as usize])));
        nodes.retain(|node| fate == Fate::Held && fates[*node as usize] == fate);
        let is_long = |path: &[NodeId]| {
            path.split(|node| graph.kind(*node).is_some()).any(|native| native.len() > CHAIN)
        };
        let (mut paths, mut is_chain) = (Vec::new(), false);
        for (root, path) in
            nodes.iter().step_by(nodes.len().div_ceil(PATHS).max(1)).map(|node| search.path(*node))
        {
            paths.push(namer.steps(root, &path));
            is_chain |= is_long(&path);
        }
        Some(Answer { fate, steps: common_start(paths), is_chain })
    };
    let answers = sites.iter().map(answer).collect();
    let [garbage, unowned] = [Fate::Garbage, Fate::Unowned].map(|fate| {
        let nodes = (0..graph.traced).filter(|node| fates[*node as usize] == fate);
        nodes.filter_map(|node| Some(table.blocks.find(graph.addresses(node).start)?.0 as u32)).collect()
    });
    // Everything in a process that has ended reads as zeros, and would seem lost.
    (process.status().is_some() && !mappings.all.is_empty()).then_some(Found { answers, garbage, unowned })
}

fn common_fate(fates: &[Fate]) -> Fate {
    let share = |fate: Fate| fates.iter().filter(|own| **own == fate).count() as f64 / fates.len() as f64;
    let lost = [Fate::Lost, Fate::LostReference, Fate::Cycle].map(|fate| (share(fate), fate));
    match lost.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, fate)) if lost.iter().map(|(share, _)| share).sum::<f64>() >= LOST_SHARE => fate,
        _ if share(Fate::Held) >= HELD_SHARE => Fate::Held,
        _ => Fate::Unknown,
    }
}

/// The longest start that most of the paths have. So no name is given that is of one block alone.
fn common_start(mut paths: Vec<Vec<Step>>) -> Vec<Step> {
    let (majority, mut start) = (paths.len() / 2 + 1, Vec::new());
    paths.iter_mut().for_each(Vec::dedup);
    loop {
        let count = |step: &&Step| paths.iter().filter(|path| path.get(start.len()) == Some(step)).count();
        let Some(step) = paths
            .iter()
            .filter_map(|path| path.get(start.len()))
            .find(|step| count(step) >= majority)
            .cloned()
        else {
            return start;
        };
        paths.retain(|path| path.get(start.len()) == Some(&step));
        start.push(step);
    }
}
