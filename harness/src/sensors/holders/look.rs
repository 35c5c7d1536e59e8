//! One search of a process: what has become of some sites' blocks, and which blocks are garbage.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plateau_tracer::Table;
use plateau_tracer::table::Block;

use super::contents::{Capped, Counter, Counts};
use super::dominator::{self, Dominator, Identity};
use super::fates::{self, Fate};
use super::graph::Graph;
use super::naming::{Namer, PathElement};
use super::nodes::NodeId;
use super::notebook;
use super::python::Python;
use super::roots::Places;
use super::search::Search;
use crate::evidence::NoSearch;
use crate::sensors::census::Key;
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
    pub steps: Vec<PathElement>,
    pub is_chain: bool,
    /// Whether more of it is garbage than a stray block. The other fields tell of the rest.
    pub has_garbage: bool,
    pub holder: Option<Dominator>,
    pub counts: Counts,
    /// See [`Contents::may_have_had_another_holder`](crate::evidence::Contents::may_have_had_another_holder).
    pub may_have_had_another_holder: bool,
}

pub(super) struct Found {
    /// For each site that was asked about, unless most of its blocks have been freed meanwhile.
    pub answers: Vec<Option<Answer>>,
    pub same_entries: Vec<[Identity; 2]>,
    pub cells: Vec<(String, String)>,
    /// The slots of the table that have blocks of these two fates.
    pub garbage: Vec<u32>,
    pub unowned: Vec<u32>,
}

/// `sites` has some blocks of each. The process may run on meanwhile.
pub(super) fn look(heap: &Heap, sites: &[Vec<Block>]) -> Result<Found, NoSearch> {
    let (process, table) =
        (Process::open(heap.pid).map_err(|_| NoSearch::EndedFirst)?, (*heap.table).as_ref());
    let mappings = Mappings::read(&process);
    let memory = Memory::open(&process, &mappings).map_err(|_| NoSearch::Unreadable)?;
    let python = heap.python.and_then(|minor| Python::new(&memory, minor));
    let mut graph = Graph::new(&memory, python.as_ref(), table, heap.places.is_partly_traced);
    let search =
        Search::run(&mut graph, &heap.places, Instant::now() + LONGEST_SEARCH).ok_or(NoSearch::TooSlow)?;
    let fates = fates::of_all(&graph, &search, heap.is_collector_on);
    let counter = Counter { graph: &graph, search: &search, table, fates: &fates };

    let mut namer = Namer::new(&graph);
    let mut answers = Vec::from_iter(sites.iter().map(|blocks| answer(&counter, &mut namer, blocks)));
    let to_count = |(blocks, answer): (&Vec<Block>, &Option<Answer>)| {
        let births = || blocks.iter().map(|block| block.birth);
        let births = births().min()?..=births().max()?;
        let holder = answer.as_ref()?.holder.as_ref().filter(|holder| holder.identity.cap.is_some());
        let capped = holder.and_then(|holder| Some(Capped::new(&graph, holder.node?, births)));
        Some((Key::of(&blocks[0]), capped))
    };
    if python.is_some() {
        let mut counts = counter.count(&sites.iter().zip(&answers).filter_map(to_count).collect());
        for (blocks, answer) in
            sites.iter().zip(&mut answers).filter_map(|(blocks, answer)| Some((blocks, answer.as_mut()?)))
        {
            answer.counts = counts.remove(&Key::of(&blocks[0])).unwrap_or_default();
        }
    }
    let holders = answers.iter().flatten().filter_map(|answer| answer.holder.as_ref());
    let same_entries = dominator::with_same_entries(&graph, &search, holders);
    let [garbage, unowned] = [Fate::Garbage, Fate::Unowned].map(|fate| {
        let nodes = (0..graph.traced).filter(|node| fates[*node as usize] == fate);
        nodes.filter_map(|node| Some(table.blocks.find(graph.addresses(node).start)?.0 as u32)).collect()
    });
    // Everything in a process that has ended reads as zeros, and would seem lost.
    let is_alive = process.status().is_some() && !mappings.all.is_empty();
    is_alive
        .then_some(Found { answers, same_entries, cells: notebook::cells(&graph), garbage, unowned })
        .ok_or(NoSearch::EndedFirst)
}

/// What has become of a site, going by some of its `blocks`.
fn answer(
    &Counter { graph, search, table, fates }: &Counter,
    namer: &mut Namer,
    blocks: &[Block],
) -> Option<Answer> {
    let is_still_there = |block: &&Block| {
        table.blocks.find(block.address).is_some_and(|(_, now)| now == **block)
            || graph.mappings.contains_key(&block.address)
    };
    let mut nodes = Vec::from_iter(
        blocks.iter().filter(is_still_there).filter_map(|block| graph.containing(block.address)),
    );
    (2 * nodes.len() > blocks.len()).then_some(())?;
    let bytes =
        |nodes: &[NodeId]| nodes.iter().map(|node| graph.addresses(*node).len()).sum::<usize>() as f64;
    let all_bytes = bytes(&nodes);
    nodes.retain(|node| fates[*node as usize] != Fate::Garbage);
    let has_garbage = bytes(&nodes) < HELD_SHARE * all_bytes;
    let fate = common_fate(&Vec::from_iter(nodes.iter().map(|node| fates[*node as usize])));
    nodes.retain(|node| fate == Fate::Held && fates[*node as usize] == fate);

    let sampled = nodes.iter().step_by(nodes.len().div_ceil(PATHS).max(1));
    let paths = Vec::from_iter(sampled.map(|node| search.path(*node)));
    let is_long =
        |path: &[NodeId]| path.split(|node| graph.kind(*node).is_some()).any(|native| native.len() > CHAIN);
    let mut named = Vec::from_iter(paths.iter().map(|(root, path)| namer.steps(root, path)));
    named.iter_mut().for_each(Vec::dedup);
    Some(Answer {
        fate,
        // So no name is given that is of one block alone.
        steps: dominator::common_start(named.iter().map(Vec::as_slice).collect()),
        is_chain: paths.iter().any(|(_, path)| is_long(path)),
        has_garbage,
        holder: dominator::of(graph, namer, &paths),
        counts: Counts::default(),
        may_have_had_another_holder: false,
    })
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
