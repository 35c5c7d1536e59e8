//! Who holds the blocks that a site has kept: follows pointers from a process's roots, in a copy of its memory.
//! This file decides when to look, and keeps what was found.

mod fates;
mod frames;
mod gpu;
mod graph;
mod look;
mod naming;
mod nodes;
mod python;
mod roots;
mod search;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use fates::Fate;
use foldhash::{HashMap, HashMapExt};
pub(crate) use look::Heap;
use look::{Answer, Found};
use naming::Step;
use plateau_tracer::table::Block;
pub(crate) use roots::Places;

use super::census::{Census, Kept, Key};
use super::symbols::Resolver;
use crate::evidence::Holding;
use crate::verbose::verbose;

/// A site is looked at again when it has kept this many times as much. A stale pointer counts for less among
/// more blocks, so it takes less where looking is quick.
const GROWTH: f64 = 4.0;
const GROWTH_IF_QUICK: f64 = 1.25;
const QUICK: Duration = Duration::from_millis(100);
/// Searches of a program that runs on take no more than this, and one part in so many of its time.
const FREE_TIME: Duration = Duration::from_millis(500);
const TIME_SHARE: u32 = 5;
/// Garbage that has not been found is taken for a leak, so a small heap that has some gets more.
const FREE_TIME_FOR_GARBAGE: Duration = Duration::from_secs(3);
/// The first look sees few blocks and may settle nothing, so a second is due however slow the machine is.
const FREE_LOOKS: u32 = 2;
/// For growth of no more than this, even those must fit in that share. A block from before the tracer takes several times as
/// long as one in its table.
const LITTLE_BYTES: u64 = 256 << 10;
const LEAST_COST: Duration = Duration::from_millis(30);
const COST_OF_A_BLOCK: Duration = Duration::from_micros(1);
const COST_OF_AN_OLDER_BLOCK: u64 = 3;
/// The program waits for a search for this long, and for so much more for each million blocks, up to the most. Then it
/// runs on beside it until its next reading.
const LEAST_WAIT: Duration = Duration::from_millis(100);
const WAIT_FOR_A_MILLION: Duration = Duration::from_millis(55);
const LONGEST_WAIT: Duration = Duration::from_millis(650);
/// The search takes some 25 bytes for each.
const MAX_BLOCKS: u64 = 1 << 26;
/// A tensor graph is kept at thousands of sites. About so many blocks of each are followed.
const MAX_SITES: usize = 2000;
const SAMPLES: u64 = 48;

/// What a program is doing when it is looked at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moment {
    /// It has been stopped at any point of its work, and may be about to end.
    Running,
    /// It waits at a mark of its own.
    AtMark,
    /// Its work is over for now, so there is time for a whole search.
    AtRest,
}

impl Moment {
    /// How long a program with so many blocks waits for a search at a time.
    fn patience(self, blocks: u64) -> Duration {
        match self {
            Self::Running => (LEAST_WAIT + WAIT_FOR_A_MILLION.mul_f64(blocks as f64 / 1e6)).min(LONGEST_WAIT),
            // A mark is a wait that the program has asked for, and its next may be its last.
            Self::AtMark => LONGEST_WAIT,
            Self::AtRest => Duration::MAX,
        }
    }
}

/// A search, with the sites that it asks about and what each had kept.
struct Request {
    pid: u32,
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
type Outcome = (Option<Found>, Instant);

#[derive(Default)]
pub(crate) struct Holders {
    /// With the bytes that the site had kept then.
    known: HashMap<Key, (u64, Option<Answer>)>,
    running: Option<(Request, Receiver<Outcome>)>,
    /// Slots of garbage, the last reading before their search, and the first after it. All that a program has kept may
    /// become garbage as it ends, so this counts only once its site has made more blocks.
    unconfirmed: (Vec<u32>, u32, u32),
    spent: Duration,
    looks: u32,
    /// Whether the last search found any that was new.
    makes_garbage: bool,
    last: Option<(Instant, Duration)>,
}

impl Holders {
    /// Looks, if sites that are not known at their present size have kept more than `least_bytes`.
    pub fn update(&mut self, heap: &Heap, census: &mut Census, least_bytes: u64, moment: Moment) {
        let (blocks, was_running) = ((*heap.table).as_ref().blocks.heap_blocks(), self.running.is_some());
        // A program could end before its search does, so it waits again at each reading.
        self.wait(census, moment.patience(blocks));
        let expected_cost =
            LEAST_COST + COST_OF_A_BLOCK * (blocks + COST_OF_AN_OLDER_BLOCK * heap.older_blocks) as u32;
        let is_for_garbage = self.makes_garbage && expected_cost < FREE_TIME;
        let allowed = if is_for_garbage { FREE_TIME_FOR_GARBAGE } else { FREE_TIME } + heap.age / TIME_SHARE;
        // Time that was saved up is not spent all at once.
        let has_time = !was_running
            && (self.looks < FREE_LOOKS || self.spent < allowed)
            && self.last.is_none_or(|(end, cost)| cost < FREE_TIME + 2 * end.elapsed());
        if blocks > MAX_BLOCKS || moment != Moment::AtRest && !has_time {
            return;
        }
        let (began, kept) = (Instant::now(), census.kept(moment == Moment::AtRest, self.unconfirmed.1));
        let growth = if self.last.is_none_or(|(_, cost)| cost < QUICK) { GROWTH_IF_QUICK } else { GROWTH };
        let is_news = |(key, kept): &(&Key, &Kept)| {
            self.known.get(key).is_none_or(|(bytes, _)| kept.bytes as f64 >= growth * *bytes as f64)
        };
        // Neither start-up nor work in flight is a reason to stop a program.
        let recent =
            |(_, kept): (&Key, &Kept)| if moment == Moment::AtRest { kept.bytes } else { kept.rising_bytes };
        let news: u64 = kept.iter().filter(is_news).map(recent).sum();
        // In a program that makes garbage, whatever has not been looked at may be more of it.
        let new: u64 = kept.values().map(|kept| kept.new_bytes).sum();
        let is_much = new as f64
            >= (GROWTH_IF_QUICK - 1.0) * census.garbage().map(|(_, bytes)| bytes).sum::<u64>() as f64;
        let news = news.max(if self.makes_garbage && is_much { new } else { 0 });
        let is_worth_it =
            news > LITTLE_BYTES || moment != Moment::Running || self.spent + expected_cost < allowed;
        if news <= least_bytes || !is_worth_it {
            return;
        }

        let mut sites = Vec::from_iter(kept.into_iter().map(|(key, kept)| (key, kept.bytes)));
        // One that has shrunk is being torn down, and was seen better before.
        sites.retain(|(key, bytes)| self.known.get(key).is_none_or(|(known, _)| bytes >= known));
        sites.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let samples = samples(heap, census, &sites[..sites.len().min(MAX_SITES)], moment);
        let request = Request {
            pid: heap.pid,
            sites,
            reading: census.readings() - 1,
            moment,
            is_concurrent: false,
            began,
            expected_cost,
        };
        if moment == Moment::AtRest {
            return self.learn(request, (look::look(heap, &samples), Instant::now()), census);
        }
        let ((sender, receiver), heap) = (mpsc::channel(), heap.clone());
        if std::thread::Builder::new()
            .spawn(move || sender.send((look::look(&heap, &samples), Instant::now())))
            .is_ok()
        {
            self.running = Some((request, receiver));
            self.wait(census, moment.patience(blocks).saturating_sub(began.elapsed()));
        }
    }

    /// Takes in a search that is under path, if it ends in this time.
    pub fn wait(&mut self, census: &mut Census, patience: Duration) {
        match self
            .running
            .take()
            .map(|(request, receiver)| (receiver.recv_timeout(patience), request, receiver))
        {
            Some((Ok(outcome), request, _)) => self.learn(request, outcome, census),
            Some((Err(RecvTimeoutError::Timeout), request, receiver)) => {
                self.running = Some((Request { is_concurrent: true, ..request }, receiver))
            }
            _ => {}
        }
        let (slots, examined, active_since) = &mut self.unconfirmed;
        census.discard(slots, *examined, *active_since);
    }

    fn learn(&mut self, request: Request, (found, end): Outcome, census: &mut Census) {
        // A busy machine gets as many searches as an idle one.
        let (cost, counted) = (end - request.began, (end - request.began).min(request.expected_cost));
        (self.looks, self.spent, self.last) = (self.looks + 1, self.spent + counted, Some((end, counted)));
        let outcome = found
            .as_ref()
            .map_or("it was given up".into(), |found| format!("{} blocks are garbage", found.garbage.len()));
        verbose!(
            "process {} was searched for holders in {:.2} s; {outcome}",
            request.pid,
            cost.as_secs_f64()
        );
        let Some(Found { answers, mut garbage, unowned }) = found else { return };
        // A site that has freed blocks before has a finalizer for them.
        garbage.extend(unowned.into_iter().filter(|slot| census.is_of_a_site_that_frees(*slot)));
        self.makes_garbage = census.has_any_born_after(&garbage, self.unconfirmed.1);
        let mut answers = answers.into_iter();
        for (key, bytes) in request.sites {
            let before = self.known.remove(&key).and_then(|(_, answer)| answer);
            // A pointer that moves under a search is missed, and a program that is ending lets go of everything.
            let was_held =
                request.is_concurrent && before.as_ref().is_some_and(|before| before.fate == Fate::Held);
            let answer = answers.next().flatten().filter(|answer| answer.fate == Fate::Held || !was_held);
            self.known.insert(key, (bytes, answer.or(before)));
        }
        let has_run_on = request.moment == Moment::Running || request.is_concurrent;
        let active_since = if has_run_on { census.readings() } else { 0 };
        census.discard(&mut garbage, request.reading, active_since);
        self.unconfirmed = (garbage, request.reading, active_since);
    }

    /// `None` if it cannot be told.
    pub fn of(&self, key: Key, resolver: &mut Resolver) -> Option<Holding> {
        let Answer { fate, steps, is_chain } = self.known.get(&key)?.1.as_ref()?;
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
            Fate::Unknown | Fate::Garbage | Fate::Unowned => None,
        }
    }
}

/// Some blocks of each site, of all ages but the oldest: the first that a site made may have been for another purpose.
fn samples(heap: &Heap, census: &Census, sites: &[(Key, u64)], moment: Moment) -> Vec<Vec<Block>> {
    let ranks = HashMap::from_iter(sites.iter().enumerate().map(|(rank, (key, _))| (*key, rank)));
    let mut groups = vec![Vec::new(); sites.len()];
    for (number, group, _) in census.kept_groups(moment == Moment::AtRest) {
        ranks.get(&group.key).inspect(|rank| groups[**rank].push((group.born, group.blocks, number)));
    }
    // For each group, its site and how many more of its blocks are wanted.
    let mut wanted = HashMap::new();
    for (rank, groups) in groups.iter_mut().enumerate() {
        groups.sort_unstable();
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
