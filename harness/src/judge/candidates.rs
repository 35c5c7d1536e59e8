//! Each site and gauge of a record, with its trend over one phase of the run.

use std::collections::BTreeMap;

use super::cause::{Cause, Rule};
use super::history::History;
use super::trend::{self, Direction, Trend, TrendParameters};
use super::window::{Window, Windows};
use crate::evidence::{Boundary, Domain, Gauge, Quantity, Record, Runtime, Site, StackId, Stacks};
use crate::thresholds::{
    BLOCK_TOLERANCE, COLLECTED_TOLERANCE, HANDLES_IN_FLIGHT, LEAST_COLLECTIONS, LEAST_READINGS, MANY_STEPS,
    NEGLIGIBLE, PAGE_TOLERANCE, SAMPLED_TOLERANCE, WARM_UP,
};

/// The growth over a window that counts as none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Tolerance {
    /// For what is seen block by block.
    pub blocks: u64,
    /// The same for the blocks of `malloc`, which is less where those lie beside a collected heap.
    pub heap: u64,
    /// For what only the kernel counts.
    pub pages: u64,
    /// For what is counted exactly on a device or by a collector.
    pub counted: u64,
    /// For samples of a collected heap.
    pub sampled: u64,
    /// Threads, descriptors or children.
    pub handles: u64,
}

impl Tolerance {
    /// The user's figure is for the finest that is seen of the process.
    pub(super) fn of(record: &Record, given: Option<u64>) -> Self {
        let (blocks, pages) = match record.runtime {
            Runtime::Native if record.is_paused => (0, PAGE_TOLERANCE),
            Runtime::Native | Runtime::Interpreted => (BLOCK_TOLERANCE, PAGE_TOLERANCE),
            Runtime::Collected if record.is_heap_sampled => (SAMPLED_TOLERANCE, COLLECTED_TOLERANCE),
            Runtime::Collected => (COLLECTED_TOLERANCE, COLLECTED_TOLERANCE),
        };
        let (blocks, pages) = match given {
            Some(given)
                if record.sees_heap && (record.runtime != Runtime::Collected || record.is_heap_sampled) =>
            {
                (given, pages.max(given))
            }
            Some(given) => (given, given),
            None => (if record.sees_heap { blocks } else { pages }, pages),
        };
        let counted =
            if record.runtime == Runtime::Collected { given.unwrap_or(PAGE_TOLERANCE) } else { pages };
        let heap =
            if record.has_own_c_heap && record.sees_heap { given.unwrap_or(BLOCK_TOLERANCE) } else { blocks };
        let handles = if record.is_paused { 0 } else { HANDLES_IN_FLIGHT };
        Self { blocks, heap, pages, counted, sampled: given.unwrap_or(SAMPLED_TOLERANCE), handles }
    }

    pub(super) fn for_source(self, source: Source) -> f64 {
        match source {
            Source::Gauge(quantity) if quantity.is_count() => self.handles as f64,
            Source::Gauge(Quantity::Survivors | Quantity::Device) => self.counted as f64,
            _ if source.is_of_pages() => self.pages as f64,
            Source::Heap => self.heap as f64,
            Source::Sampled => self.sampled as f64,
            _ => self.blocks as f64,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    #[default]
    Heap,
    Mapping,
    /// Blocks on the GPU of this number.
    Gpu(u8),
    Sampled,
    Gauge(Quantity),
}

impl Source {
    pub fn of(site: &Site) -> Self {
        match site.domain {
            Domain::Heap => Self::Heap,
            Domain::Mapping => Self::Mapping,
            Domain::Gpu(number) => Self::Gpu(number),
            Domain::Sampled => Self::Sampled,
        }
    }

    pub fn is_on_a_gpu(self) -> bool {
        matches!(self, Self::Gpu(_) | Self::Gauge(Quantity::Device))
    }

    /// The cause of blocks that were lost here.
    pub fn leak(self) -> Cause {
        if self.is_on_a_gpu() { Cause::GpuLeak } else { Cause::Leak }
    }

    pub fn is_count(self) -> bool {
        matches!(self, Self::Gauge(quantity) if quantity.is_count())
    }

    pub fn is_of_pages(self) -> bool {
        use Quantity::{Arena, Device, Peaks, Resident, StrayFiles, Survivors, Touched, Unexplained};
        matches!(
            self,
            Self::Gauge(Arena | Resident | Peaks | Unexplained | Touched | StrayFiles | Device | Survivors)
        )
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Candidate<'a> {
    pub source: Source,
    pub stack: Option<StackId>,
    /// The largest first. A gauge has none.
    pub sites: Vec<&'a Site>,
    pub gauge: Option<&'a Gauge>,
    pub trend: Trend,
    /// What it had kept for good at each reading, since the first.
    pub kept: Vec<f64>,
    pub blocks: f64,
    /// All that it held at the end.
    pub level: f64,
    pub evicts: bool,
    /// The rule that has overruled its trend, if one has.
    pub rule: Option<Rule>,
}

impl Candidate<'_> {
    pub fn bytes(&self) -> f64 {
        self.kept[self.kept.len() - 1]
    }
}

/// Whether something stepped up only at the readings that are `is_marked`, and was flat through some later one.
pub(super) fn follows(kept: &[f64], is_marked: impl Fn(usize) -> bool) -> bool {
    let Some(first) = trend::steps(kept).into_iter().find(|index| is_marked(*index)) else { return false };
    let others = || (1..kept.len()).filter(|index| !is_marked(*index));
    let besides: f64 = others().map(|index| kept[index] - kept[index - 1]).sum();
    let expected = kept[kept.len() - 1] * others().count() as f64 / kept.len() as f64;
    others().any(|index| index > first) && besides <= NEGLIGIBLE * expected
}

/// `measure` makes a candidate from a window. If `values` collapse at the end, it is judged up to there too.
fn measured<'a>(
    window: &Window,
    values: &[f64],
    measure: impl Fn(&Window) -> Candidate<'a>,
) -> Candidate<'a> {
    let before = trend::before_collapse(&window.progress, values).map(|last| measure(&window.until(last)));
    let mut candidate = before
        .filter(|before| before.trend.direction == Direction::Rising)
        .unwrap_or_else(|| measure(window));
    candidate.kept.resize(window.len(), candidate.bytes());
    // A program that drives itself allows no control, but its marks may show a buffer that follows the largest call.
    let is_largest =
        |index: usize| window.readings[index].largest_call > window.readings[index - 1].largest_call;
    if candidate.blocks < MANY_STEPS as f64 && follows(&candidate.kept, is_largest) {
        (candidate.trend, candidate.rule) = (Trend::default(), Some(Rule::LargestCall));
    }
    candidate
}

/// The sites as one, under the stack of the first.
pub(super) fn of_sites<'a>(sites: &[&'a Site], window: &Window) -> Candidate<'a> {
    measured(window, &History::new(sites, window).bytes, |window| {
        let history = History::new(sites, window);
        let ((trend, kept), last) = (history.trend(window), window.len() - 1);
        let blocks = trend::floor(&history.blocks);
        Candidate {
            source: Source::of(sites[0]),
            stack: Some(sites[0].stack),
            sites: sites.into(),
            trend,
            kept,
            blocks: blocks[last] - blocks[0],
            level: history.bytes[last],
            evicts: history.evicts(),
            ..Candidate::default()
        }
    })
}

fn of_gauge<'a>(gauge: &'a Gauge, window: &Window) -> Candidate<'a> {
    let values = Vec::from_iter(window.indices.iter().map(|index| gauge.values[*index] as f64));
    measured(window, &values, |window| {
        let (values, last) = (&values[..window.len()], window.len() - 1 - window.in_flight);
        let floor = trend::floor(values);
        let settled = [&values[..last], &floor[last..=last]].concat();
        let parameters = TrendParameters { epoch_readings: window.in_flight + 1, ..TrendParameters::EXACT };
        let trend = trend::series(&window.until(last).progress, &settled, parameters);
        let kept =
            Vec::from_iter(floor.iter().map(|value| (value - floor[0]).min(trend.gain.unwrap_or(f64::MAX))));
        let total = kept[kept.len() - 1];
        Candidate {
            source: Source::Gauge(gauge.quantity),
            stack: gauge.stack,
            gauge: Some(gauge),
            trend,
            blocks: if gauge.quantity.is_count() { total } else { 0.0 },
            kept,
            level: values[values.len() - 1],
            ..Candidate::default()
        }
    })
}

/// One cache may be filled by way of several callers, and once it is full one of them gains what the others
/// lose. So sites with the same allocating frame are judged as one where their falls make up for their rises.
fn of_one_allocator<'a>(mut sites: Vec<(&'a Site, History)>, window: &Window) -> Vec<Candidate<'a>> {
    sites.sort_by(|a, b| b.1.bytes[window.len() - 1].total_cmp(&a.1.bytes[window.len() - 1]));
    let apart = Vec::from_iter(sites.iter().map(|(site, _)| of_sites(&[site], window)));
    let rise: f64 = apart.iter().map(|candidate| candidate.trend.rate).sum();
    let fall = |(_, history): &(&Site, History)| {
        if history.has_freed() { history.rate_of_fall(window) } else { 0.0 }
    };
    if rise == 0.0 || 2.0 * sites.iter().map(fall).sum::<f64>() < rise {
        return apart;
    }
    let together = of_sites(&Vec::from_iter(sites.iter().map(|(site, _)| *site)), window);
    let hidden = together.trend.hidden.max(rise - together.trend.rate);
    vec![Candidate { trend: Trend { hidden, sees_survivors: false, ..together.trend }, ..together }]
}

pub(super) fn sites<'a>(record: &'a Record, windows: &Windows, stacks: &Stacks) -> Vec<Candidate<'a>> {
    let window = windows.for_sites();
    let mut by_allocator: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for site in &record.sites {
        let history = History::new(&[site], window);
        if history.has_changed() {
            by_allocator
                .entry((Source::of(site), site.holder, stacks.allocator(site.stack)))
                .or_default()
                .push((site, history));
        }
    }
    let mut candidates =
        Vec::from_iter(by_allocator.into_values().flat_map(|sites| of_one_allocator(sites, window)));

    // A burst of allocations can be most of the work, so what a site never frees must have levelled off by the clock too.
    if let Some(by_time) = windows.by_time.as_ref().filter(|_| windows.by_work.is_some()) {
        let is_in_doubt = |candidate: &&mut Candidate| {
            !candidate.trend.is_open() && !candidate.evicts && candidate.bytes() > PAGE_TOLERANCE as f64
        };
        for candidate in candidates.iter_mut().filter(is_in_doubt) {
            candidate.trend = Some(of_sites(&candidate.sites, by_time).trend)
                .filter(Trend::is_open)
                .unwrap_or(candidate.trend);
        }
    }

    // A growing table that is rebuilt by different callers moves between sites, and is level at each.
    let mut level = Vec::from_iter(
        candidates.iter().filter(|candidate| !candidate.trend.is_open() && candidate.rule.is_none()),
    );
    level.sort_by(|a, b| b.level.total_cmp(&a.level));
    let mut swinging: BTreeMap<Option<u8>, Vec<&Site>> = BTreeMap::new();
    for site in level.iter().flat_map(|candidate| &candidate.sites) {
        if History::new(&[site], window).has_freed() {
            swinging.entry(site.domain.gpu()).or_default().push(site);
        }
    }
    let together = swinging.values().filter(|sites| sites.len() > 1).map(|sites| of_sites(sites, window));
    candidates.extend(together.filter(|together| {
        together.trend.direction == Direction::Rising && together.bytes() >= together.level / 2.0
    }));
    candidates
}

/// Leaked blocks can settle in the pages that an allocator keeps at each trough, so that only the peaks rise.
/// So do the peaks of ever larger inputs, and this is never certain. `None` unless they rise time after time.
fn of_peaks<'a>(gauge: &'a Gauge, window: &Window) -> Option<Candidate<'a>> {
    let mut highest = Vec::from_iter(window.indices.iter().map(|index| gauge.values[*index] as f64));
    (1..highest.len()).for_each(|index| highest[index] = highest[index].max(highest[index - 1]));
    let warm = trend::index_at(&window.progress, WARM_UP);
    let kept = Vec::from_iter(highest.iter().map(|bytes| (bytes - highest[warm]).max(0.0)));
    let rate = kept[kept.len() - 1] / (1.0 - window.progress[warm]);
    let is_notable = |step: &usize| kept[*step] - kept[step - 1] > NEGLIGIBLE * rate;
    (trend::steps(&kept).into_iter().filter(is_notable).count() >= MANY_STEPS / 2).then(|| Candidate {
        trend: Trend { direction: Direction::Undecided, rate, ..Trend::default() },
        kept,
        ..of_gauge(gauge, window)
    })
}

pub(super) fn gauges<'a>(record: &'a Record, windows: &Windows) -> Vec<Candidate<'a>> {
    let window = windows.for_gauges();
    let judge = |gauge: &'a Gauge| {
        let mut candidate = of_gauge(gauge, window);
        // A server that has gone idle is flat by the clock, and not by its work. A collected runtime's calls of
        // `malloc` are mostly its compiler's, and no measure of work.
        let by_work = windows
            .by_work
            .as_ref()
            .filter(|_| windows.by_time.is_some() && record.runtime != Runtime::Collected)
            .map(|window| of_gauge(gauge, window).trend);
        candidate.trend =
            by_work.filter(|trend| trend.direction == Direction::Rising).unwrap_or(candidate.trend);
        // An exact total can hide a leak behind something that shrinks, so any rise is worth tracing.
        if record.is_survey() && !candidate.source.is_of_pages() {
            let values = window.indices.iter().map(|index| gauge.values[*index] as f64);
            let rate =
                values.clone().zip(values.skip(1)).map(|(before, after)| (after - before).max(0.0)).sum();
            let direction = if rate > 0.0 { Direction::Undecided } else { Direction::Level };
            candidate.trend = Trend { direction, rate, ..Trend::default() };
        }
        // Garbage that has grown old is not told from a leak until the whole heap has been collected.
        if gauge.quantity == Quantity::Survivors && window.collections()[1] < LEAST_COLLECTIONS {
            candidate.trend.direction = candidate.trend.direction.min(Direction::Undecided);
        }
        // Pages that the warm-up touched are part of the story, though not of the trend.
        if matches!(gauge.quantity, Quantity::Touched | Quantity::MappedFile)
            && record.readings[0].boundary == Boundary::Start
        {
            let before = (gauge.values[window.indices[0]] - gauge.values[0]) as f64;
            candidate.kept.iter_mut().for_each(|kept| *kept = (*kept + before).max(0.0));
        }
        candidate
    };
    let mut candidates = Vec::from_iter(
        record
            .gauges
            .iter()
            .filter(|gauge| {
                !matches!(gauge.quantity, Quantity::Peaks | Quantity::FreeChunks | Quantity::Copied)
            })
            .map(judge),
    );
    let are_troughs_level = candidates
        .iter()
        .any(|candidate| candidate.source == Source::Gauge(Quantity::Resident) && !candidate.trend.is_open());
    let peaks = record.gauge(Quantity::Peaks).filter(|_| are_troughs_level && !record.sees_heap);
    candidates.extend(peaks.and_then(|peaks| of_peaks(peaks, window)));

    // A pool starts another thread when two jobs first overlap.
    let is_a_pool = |threads: &&mut Candidate| {
        let is_rare =
            trend::steps(&threads.kept).len() < LEAST_READINGS && threads.bytes() <= HANDLES_IN_FLIGHT as f64;
        threads.source == Source::Gauge(Quantity::Threads) && is_rare && !record.is_survey()
    };
    candidates.iter_mut().filter(is_a_pool).for_each(|threads| threads.trend = Trend::default());

    // Growth that is mostly free chunks is fragmentation, or else a leak that leaves holes.
    let freed = record.gauge(Quantity::FreeChunks).map_or(0.0, |free| of_gauge(free, window).bytes());
    for candidate in
        candidates.iter_mut().filter(|candidate| candidate.source == Source::Gauge(Quantity::Resident))
    {
        if candidate.trend.is_open() && 2.0 * freed > candidate.bytes() {
            (candidate.trend.direction, candidate.rule) = (Direction::Undecided, Some(Rule::FreeChunks));
        }
    }

    // Where the heap is seen, RSS only confirms that what is left unexplained is real.
    let resident = candidates
        .extract_if(.., |candidate| record.sees_heap && candidate.source == Source::Gauge(Quantity::Resident))
        .next();
    let unexplained =
        candidates.iter_mut().find(|candidate| candidate.source == Source::Gauge(Quantity::Unexplained));
    if let Some((unexplained, resident)) = unexplained.zip(resident) {
        let [own, other] = [unexplained.trend, resident.trend];
        let hidden = own.hidden.max(if own.is_open() { other.hidden } else { 0.0 });
        unexplained.trend = Trend {
            direction: own.direction.min(other.direction),
            rate: own.rate.min(other.rate),
            hidden,
            ..own
        };
        // Pages that the allocator calls free may never have been touched, and seem to come from nowhere when they are.
        if unexplained.bytes() <= record.retention.bytes as f64 {
            unexplained.trend = match unexplained.trend {
                trend @ Trend { direction: Direction::Rising, .. } => {
                    Trend { direction: Direction::Undecided, ..trend }
                }
                trend => trend.dismissed(trend.rate),
            };
        }
    }
    candidates
}
