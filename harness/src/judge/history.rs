//! The trend of a site, from when its blocks were born and how long they lived.

use super::trend::{self, Direction, Trend, TrendParameters};
use super::window::Window;
use crate::evidence::Site;
use crate::thresholds::{OUTLIVED, PLATEAU, PLATEAU_WITH_EVICTION, READINGS_IN_FLIGHT, TURNOVER, WARM_UP};

/// What some cohorts did within a window. Each vector has a value for each of its readings.
pub(super) struct History {
    pub bytes: Vec<f64>,
    pub blocks: Vec<f64>,
    /// The bytes born in the window up to each reading that are still live at its end.
    survivors: Vec<f64>,
    /// The longest life of any block that was freed, as a share of the window.
    lifespan: f64,
    /// The blocks that were freed after the warm-up, having lived through more than one reading.
    evicted: f64,
    /// Whether any block lived through more than one reading.
    is_lasting: bool,
}

fn running_total(mut changes: Vec<f64>) -> Vec<f64> {
    (1..changes.len()).for_each(|index| changes[index] += changes[index - 1]);
    changes
}

impl History {
    pub fn new(sites: &[&Site], window: &Window) -> Self {
        let (count, place) =
            (window.len(), |reading: u32| window.indices.partition_point(|index| *index < reading as usize));
        let [mut bytes, mut blocks, mut survivors] = std::array::from_fn(|_| vec![0.0; count]);
        let (mut lifespan, mut evicted, mut is_lasting) = (0.0, 0.0, false);
        // What new code allocates on its first run, and keeps, is start-up whenever that is. That run can span readings.
        let first_run = |site: &Site| {
            let first = site.cohorts.iter().map(|cohort| place(cohort.born)).min().unwrap_or(0).min(count);
            first..first + window.is_novel[first..].iter().take_while(|is_novel| **is_novel).count()
        };
        let cohorts =
            sites.iter().flat_map(|site| site.cohorts.iter().zip(std::iter::repeat(first_run(site))));
        for (cohort, first_run) in cohorts {
            let (born, died) = (place(cohort.born), cohort.died.map_or(count, place));
            if born >= died {
                continue;
            }
            let born = if first_run.contains(&born) && died == count { 0 } else { born };
            bytes[born] += cohort.bytes as f64;
            blocks[born] += cohort.blocks as f64;
            is_lasting |= died > born + 1;
            if died < count {
                bytes[died] -= cohort.bytes as f64;
                blocks[died] -= cohort.blocks as f64;
                lifespan =
                    f64::max(lifespan, window.progress[died] - window.progress[born.saturating_sub(1)]);
                evicted += if died > born + 1 && window.progress[died] > WARM_UP {
                    cohort.blocks as f64
                } else {
                    0.0
                };
            } else if born > 0 {
                survivors[born] += cohort.bytes as f64;
            }
        }
        let [bytes, blocks, survivors] = [bytes, blocks, survivors].map(running_total);
        Self { bytes, blocks, survivors, lifespan, evicted, is_lasting }
    }

    pub fn has_changed(&self) -> bool {
        self.has_freed() || self.survivors[self.survivors.len() - 1] > 0.0
    }

    pub fn has_freed(&self) -> bool {
        self.lifespan > 0.0
    }

    /// Whether it holds many blocks, and frees old ones as it makes new ones.
    pub fn evicts(&self) -> bool {
        let blocks = self.blocks[self.blocks.len() - 1];
        blocks > 2.0 && self.evicted >= (TURNOVER * blocks).max(2.0)
    }

    /// The rate of what it made early in the window and still has, though nothing that it freed lived as long.
    /// `None` if some lived for nearly all of it.
    fn rate_of_oldest(&self, window: &Window) -> Option<f64> {
        let early = trend::index_at(&window.progress, 1.0 - self.lifespan);
        // A level that stands quite still has no swings for a leak to hide in.
        let late = &self.bytes[trend::index_at(&window.progress, 1.0 - PLATEAU)..];
        if late.iter().all(|bytes| *bytes == late[0]) {
            return Some(0.0);
        }
        // It cannot have leaked more than it holds.
        (early >= READINGS_IN_FLIGHT)
            .then(|| (self.survivors[early] / window.progress[early]).min(late[late.len() - 1]))
    }

    fn parameters(&self, window: &Window) -> TrendParameters {
        TrendParameters {
            plateau: if self.evicts() { PLATEAU_WITH_EVICTION } else { PLATEAU },
            may_be_one_buffer: true,
            epoch_readings: window.in_flight + 1,
            // Survivors show what lies under a site's swings, so its level need not be searched for that.
            least_noise: trend::deepest_dip(&self.bytes) / 2.0,
        }
    }

    /// Blocks that are never freed show among the old survivors, whatever else the site does. `None` if
    /// those that are freed live too long for any to count as old.
    fn of_survivors(&self, window: &Window) -> Option<(Trend, f64)> {
        let last_settled = window.len() - 1 - window.in_flight;
        let last = trend::index_at(&window.progress, 1.0 - OUTLIVED * self.lifespan).min(last_settled);
        let length = window.progress[last];
        if length < PLATEAU || last < READINGS_IN_FLIGHT {
            return None;
        }
        let parameters = TrendParameters { may_be_one_buffer: false, ..TrendParameters::EXACT };
        let trend = trend::staircase(&window.until(last).progress, &self.survivors[..=last], parameters);
        Some((Trend { rate: trend.rate / length, ..trend }, self.survivors[last] / length))
    }

    /// A buffer that grows by being replaced has no old survivors, and shows in the level.
    fn of_level(&self, window: &Window) -> Trend {
        let last = window.len() - 1 - window.in_flight;
        let mut settled = self.bytes[..=last].to_vec();
        settled[last] = trend::floor(&self.bytes)[last];
        let trend = trend::series(&window.until(last).progress, &settled, self.parameters(window));
        // What never lasts until the next reading is whatever the program happened to be working on.
        let is_chance = !self.is_lasting
            && trend.direction == Direction::Undecided
            && trend::steps(&settled).len() < last;
        let trend = if is_chance { trend.dismissed(trend.rate) } else { trend };
        // No more can be hiding in it than it holds at its lowest.
        let lowest = trend::floor(&self.bytes)[trend::index_at(&window.progress, 1.0 - PLATEAU)];
        Trend { hidden: trend.hidden.min(2.0 * lowest / (1.0 - PLATEAU)), ..trend }
    }

    /// Where blocks live long, only the very first survivors tell. If none is left, it has turned over.
    fn of_long_lives(&self, window: &Window) -> Trend {
        let trend = self.of_level(window);
        let trend = match (self.rate_of_oldest(window), trend.direction) {
            // It has only just begun to free its oldest, as a cache does whose entries expire.
            (None, Direction::Rising) if self.evicts() => {
                return Trend { direction: Direction::Undecided, ..trend };
            }
            (Some(0.0), _) if self.evicts() => trend.dismissed(trend.rate),
            (Some(rate), _) if self.evicts() => Trend {
                direction: Direction::Undecided,
                rate,
                is_estimate: true,
                ..trend.dismissed(trend.rate)
            },
            (None, _) | (_, Direction::Rising) => return trend,
            (Some(0.0), _) => trend,
            (Some(rate), _) => Trend {
                direction: Direction::Undecided,
                rate: rate.max(trend.rate),
                is_estimate: rate > trend.rate,
                ..trend
            },
        };
        Trend { sees_survivors: true, ..trend }
    }

    /// Its trend, and what it had kept for good at each reading.
    pub fn trend(&self, window: &Window) -> (Trend, Vec<f64>) {
        let floor = trend::floor(&self.bytes);
        let kept = Vec::from_iter(floor.iter().map(|bytes| bytes - floor[0]));
        let of_level = || self.of_level(window);
        match self.of_survivors(window) {
            Some((trend, _)) if !self.has_freed() => (trend, kept),
            Some((trend, total)) if trend.direction >= of_level().direction && trend.is_open() => {
                (trend, self.survivors.iter().map(|bytes| bytes.min(total)).collect())
            }
            Some(_) => (Trend { sees_survivors: true, ..of_level() }, kept),
            None => {
                let trend = self.of_long_lives(window);
                let oldest = self.rate_of_oldest(window).unwrap_or(0.0);
                (
                    trend,
                    kept.iter().zip(&window.progress).map(|(kept, share)| kept.max(oldest * share)).collect(),
                )
            }
        }
    }

    /// How fast it is shrinking, beyond its swings.
    pub fn rate_of_fall(&self, window: &Window) -> f64 {
        let peak = self.bytes.iter().copied().fold(0.0, f64::max);
        let fallen = Vec::from_iter(self.bytes.iter().map(|bytes| peak - bytes));
        trend::series(&window.progress, &fallen, self.parameters(window)).rate
    }
}
