//! Who holds the blocks that a site has kept: follows pointers from a process's roots, in a copy of its memory.
//! This file decides which sites call for a search, and runs it.

mod at_exit;
mod budget;
mod containers;
mod contents;
mod dominator;
#[cfg(feature = "cli")]
mod dominator_tree;
mod fates;
mod frames;
mod gpu;
mod graph;
mod known;
#[cfg(feature = "cli")]
pub(crate) mod largest;
mod look;
mod naming;
mod nodes;
mod notebook;
mod onednn;
mod python;
mod roots;
mod search;
#[cfg(feature = "cli")]
mod sizes;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use budget::Budget;
pub(crate) use budget::Moment;
#[cfg(feature = "cli")]
pub(crate) use containers::read_length;
use foldhash::{HashMap, HashMapExt};
use known::Known;
use look::Found;
pub(crate) use look::Heap;
use plateau_tracer::table::{Block, Origin};
#[cfg(feature = "cli")]
pub(crate) use python::{is_interpreter, version as python_version};
pub(crate) use roots::Places;

use super::census::{Census, Kept, Key};
use super::code;
use super::symbols::Resolver;
use crate::evidence::{Code, Holder, NoSearch, Site};
use crate::thresholds::LARGE_BLOCK;
use crate::verbose::verbose;

/// A site is searched again when it has kept this many times as much. A stale pointer counts for less among
/// more blocks, so it takes less where searching is quick, or is the last chance.
const GROWTH: f64 = 4.0;
const GROWTH_IF_QUICK: f64 = 1.25;
/// Growth of no more than this gets a search only if all of it fits in the budget.
const LITTLE_BYTES: u64 = 256 << 10;
/// The search takes some 25 bytes for each.
const MAX_BLOCKS: u64 = 1 << 26;
/// A tensor graph is kept at thousands of sites. About so many blocks of each are followed.
const MAX_SITES: usize = 2000;
const SAMPLES: u64 = 48;

/// A search, with the sites that it asks about and what each had kept.
struct Request {
    sites: Vec<(Key, u64)>,
    /// The last reading before it.
    reading: u32,
    moment: Moment,
    /// Whether the program has run on beside it.
    is_concurrent: bool,
    began: Instant,
    expected_cost: Duration,
}

/// What a search found, and when it ended.
type Outcome = (Result<Found, NoSearch>, Instant);

/// Garbage that a search found while the program ran. All that a program has kept may become garbage as it ends, so
/// this counts only once its site has made more blocks.
#[derive(Default)]
struct Unconfirmed {
    slots: Vec<u32>,
    /// The last reading before that search, and the first after it.
    examined: u32,
    active_since: u32,
}

#[derive(Default)]
pub(crate) struct Holders {
    pid: u32,
    known: Known,
    budget: Budget,
    running: Option<(Request, Receiver<Outcome>)>,
    unconfirmed: Unconfirmed,
    /// Whether the last search found any garbage that was new.
    makes_garbage: bool,
    /// Why the last search failed, if it did.
    pub failure: Option<NoSearch>,
    pub cells: Vec<(String, String)>,
}

impl Holders {
    /// Searches, if sites that are not known at their present size have kept more than `least_bytes`.
    pub fn update(&mut self, heap: &Heap, census: &mut Census, least_bytes: u64, moment: Moment) {
        let (blocks, was_running) = ((*heap.table).as_ref().blocks.heap_blocks(), self.running.is_some());
        self.pid = heap.pid;
        // A program could end before its search does, so it waits again at each reading.
        self.wait(census, moment.patience(blocks));
        let expected_cost = budget::expected_cost(blocks, heap.older_blocks);
        let time_left = self.budget.left(heap.age, expected_cost, self.makes_garbage);
        if blocks > MAX_BLOCKS {
            self.failure = Some(NoSearch::TooLarge);
            return;
        }
        if moment.is_at_work() && (was_running || !self.budget.allows_another(time_left)) {
            return;
        }
        let (began, kept) = (Instant::now(), census.kept(!moment.is_at_work(), self.unconfirmed.examined));
        let unexplained = self.unexplained_bytes(heap, census, &kept, moment);
        let is_worth_it =
            unexplained > LITTLE_BYTES || moment != Moment::Running || expected_cost < time_left;
        if unexplained <= least_bytes || !is_worth_it {
            return;
        }

        let mut sites = Vec::from_iter(kept.into_iter().map(|(key, kept)| (key, kept.bytes)));
        // One that has shrunk is being torn down, and was seen better before.
        sites.retain(|(key, bytes)| self.known.bytes_when_searched(key).is_none_or(|known| *bytes >= known));
        sites.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let samples = samples(heap, census, &sites[..sites.len().min(MAX_SITES)], moment);
        let reading = census.readings() - 1;
        let request = Request { sites, reading, moment, is_concurrent: false, began, expected_cost };
        if !moment.is_at_work() {
            return self.learn(request, (look::look(heap, &samples), Instant::now()), census);
        }
        let ((sender, receiver), heap) = (mpsc::channel(), heap.clone());
        let search = move || sender.send((look::look(&heap, &samples), Instant::now())).is_ok();
        if std::thread::Builder::new().spawn(search).is_ok() {
            self.running = Some((request, receiver));
            self.wait(census, moment.patience(blocks).saturating_sub(began.elapsed()));
        }
    }

    /// The bytes that a search could tell something new about.
    fn unexplained_bytes(
        &self,
        heap: &Heap,
        census: &Census,
        kept: &HashMap<Key, Kept>,
        moment: Moment,
    ) -> u64 {
        let is_cheap = self.budget.are_searches_quick() || moment == Moment::AtExit;
        let growth = if is_cheap { GROWTH_IF_QUICK } else { GROWTH };
        let has_grown = |(key, kept): &(&Key, &Kept)| {
            self.known.bytes_when_searched(key).is_none_or(|bytes| kept.bytes as f64 >= growth * bytes as f64)
                || kept.bytes >= LARGE_BLOCK as u64 && self.known.is_worth_retrying(key, census.readings())
        };
        // Neither a library's start-up nor work in flight is a reason to stop a program.
        let of_interest = |(key, kept): (&Key, &Kept)| match moment {
            _ if kept.bytes >= LARGE_BLOCK as u64 && is_of_the_users_line(heap, key.origin) => kept.bytes,
            Moment::AtRest => kept.bytes.saturating_sub(kept.early_bytes),
            _ => kept.rising_bytes,
        };
        let grown: u64 = kept.iter().filter(has_grown).map(of_interest).sum();
        // In a program that makes garbage, whatever has not been searched may be more of it.
        let new: u64 = kept.values().map(|kept| kept.new_bytes).sum();
        let is_much = new as f64 >= (GROWTH_IF_QUICK - 1.0) * census.garbage_bytes() as f64;
        grown.max(if self.makes_garbage && is_much && moment != Moment::AtExit { new } else { 0 })
    }

    /// Takes in a search that is under way, if it ends in this time.
    pub fn wait(&mut self, census: &mut Census, patience: Duration) {
        if let Some((request, receiver)) = self.running.take() {
            match receiver.recv_timeout(patience) {
                Ok(outcome) => self.learn(request, outcome, census),
                Err(RecvTimeoutError::Timeout) => {
                    self.running = Some((Request { is_concurrent: true, ..request }, receiver))
                }
                Err(RecvTimeoutError::Disconnected) => {}
            }
        }
        let Unconfirmed { slots, examined, active_since } = &mut self.unconfirmed;
        census.discard(slots, *examined, *active_since);
    }

    fn learn(&mut self, request: Request, (found, end): Outcome, census: &mut Census) {
        let cost = end - request.began;
        self.budget.charge(end, cost.min(request.expected_cost));
        self.failure = found.as_ref().err().copied();
        let outcome = found
            .as_ref()
            .map_or("it was given up".into(), |found| format!("{} blocks are garbage", found.garbage.len()));
        verbose!("process {} was searched for holders in {:.2} s; {outcome}", self.pid, cost.as_secs_f64());
        let Ok(Found { mut answers, same_entries, cells, mut garbage, unowned }) = found else { return };

        if request.moment == Moment::AtExit {
            let sites = request.sites.iter().map(|(key, _)| *key).zip(&mut answers);
            at_exit::settle(sites, &self.known, &mut garbage, census);
        }
        // A pointer that moves under a search is missed, and a program that is ending lets go of everything.
        let may_miss_pointers = request.is_concurrent || request.moment == Moment::AtExit;
        if may_miss_pointers {
            let sites = request.sites.iter().map(|(key, _)| *key).zip(&mut answers);
            at_exit::doubt_caps(sites, &self.known, census, request.reading);
        }
        let answers = answers.into_iter().chain(std::iter::repeat_with(|| None));
        self.known.learn(
            request.sites.into_iter().zip(answers),
            &same_entries,
            request.reading,
            may_miss_pointers,
        );
        self.cells = cells;
        self.read_lengths(census);
        if request.moment == Moment::AtExit {
            return;
        }
        // A site that has freed blocks before has a finalizer for them.
        garbage.extend(unowned.into_iter().filter(|slot| census.is_of_a_site_that_frees(*slot)));
        self.makes_garbage = census.has_any_born_after(&garbage, self.unconfirmed.examined);
        let has_run_on = request.moment == Moment::Running || request.is_concurrent;
        let active_since = if has_run_on { census.readings() } else { 0 };
        census.discard(&mut garbage, request.reading, active_since);
        self.unconfirmed = Unconfirmed { slots: garbage, examined: request.reading, active_since };
    }

    /// For the census's last reading.
    pub fn read_lengths(&mut self, census: &Census) {
        self.known.read_lengths(self.pid, census.readings() - 1);
    }

    pub fn all(&self, resolver: &mut Resolver) -> Vec<Holder> {
        self.known.holders(resolver)
    }

    /// A site with only the fields that a search fills.
    pub fn site(&self, key: Key, resolver: &mut Resolver) -> Site {
        self.known.site(key, resolver)
    }
}

/// Reading symbols would keep the program waiting, so every line of a native program counts.
fn is_of_the_users_line(heap: &Heap, origin: Origin) -> bool {
    let stacks = &(*heap.table).as_ref().stacks;
    let is_own = |frame: plateau_tracer::table::Frame| {
        let text = String::from_utf8_lossy(&Vec::from_iter(stacks.text(frame.text()))).into_owned();
        text.split_once('\0').is_some_and(|(function, file)| code::of_python(function, file) == Code::Own)
    };
    heap.python.is_none() || stacks.frames(stacks.parts(origin)[1]).next().is_some_and(is_own)
}

/// Some blocks of each site, of all ages but the oldest: the first that a site made may have been for another purpose.
fn samples(heap: &Heap, census: &Census, sites: &[(Key, u64)], moment: Moment) -> Vec<Vec<Block>> {
    let ranks = HashMap::from_iter(sites.iter().enumerate().map(|(rank, (key, _))| (*key, rank)));
    let mut groups = vec![Vec::new(); sites.len()];
    for (number, group, _) in census.kept_groups(!moment.is_at_work()) {
        ranks.get(&group.key).inspect(|rank| groups[**rank].push((group.born, group.blocks, number)));
    }
    // For each group, its site and how many more of its blocks are wanted.
    let mut wanted = HashMap::new();
    for (rank, groups) in groups.iter_mut().enumerate() {
        groups.sort_unstable();
        // What a site made at start-up is left out if it has made more since.
        if groups.last().is_some_and(|(born, ..)| *born > 0) {
            groups.retain(|(born, ..)| *born > 0);
        }
        let (total, mut older) = (groups.iter().map(|(_, blocks, _)| blocks).sum::<u64>(), 0);
        for (_, blocks, number) in groups {
            let taken = |blocks: u64| (blocks.saturating_sub(total / 4) * SAMPLES).div_ceil(total);
            wanted.extend(
                Some(taken(older + *blocks) - taken(older))
                    .filter(|count| *count > 0)
                    .map(|count| (*number, (rank, count))),
            );
            older += *blocks;
        }
    }
    let (mut samples, table) = (vec![Vec::new(); sites.len()], (*heap.table).as_ref());
    for (slot, group) in census.slots() {
        if let Some((rank, count @ 1..)) = wanted.get_mut(&group) {
            *count -= 1;
            samples[*rank]
                .extend(table.blocks.in_slot(slot).filter(|block| block.origin == sites[*rank].0.origin));
        }
    }
    samples
}
