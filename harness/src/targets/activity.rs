//! Whether a load reaches a program, or the program only does what it would do anyway.
//!
//! A service has timers, of any period. If they are slower than a round, some round has no tick; if not, a rest of
//! a few rounds has its share of them. So the quietest round is compared with such a rest.

use std::time::Duration;

/// A load has reached a program that it makes this many times as busy, or busy for this share more of the time.
const BUSIER: f64 = 2.0;
const BUSY_SHARE: f64 = 0.05;
const ROUNDS_OF_REST: f64 = 3.0;

/// What a program did in a stretch of time.
#[derive(Clone, Copy)]
pub(super) struct Activity {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub allocations: f64,
}

impl Activity {
    /// A process that ends takes its counts with it, which is activity too.
    pub fn since(self, before: Self) -> Self {
        Self {
            seconds: self.seconds - before.seconds,
            cpu_seconds: (self.cpu_seconds - before.cpu_seconds).abs(),
            allocations: (self.allocations - before.allocations).abs(),
        }
    }

    pub fn is_busy(self) -> bool {
        self.rates()[0] > BUSY_SHARE
    }

    fn rates(self) -> [f64; 2] {
        [self.cpu_seconds, self.allocations].map(|amount| amount / self.seconds)
    }
}

/// The runs of a load so far.
#[derive(Default)]
pub(super) struct Rounds {
    count: f64,
    seconds: f64,
    least_rates: Option<[f64; 2]>,
}

impl Rounds {
    pub fn add(&mut self, round: Activity) {
        let (rates, least) = (round.rates(), self.least_rates.unwrap_or([f64::INFINITY; 2]));
        (self.count, self.seconds) = (self.count + 1.0, self.seconds + round.seconds);
        self.least_rates = Some([0, 1].map(|index| rates[index].min(least[index])));
    }

    /// How long to watch the program without a load.
    pub fn rest(&self) -> Duration {
        Duration::from_secs_f64(ROUNDS_OF_REST * self.seconds / self.count.max(1.0))
    }

    pub fn are_busier_than(&self, rest: Activity) -> bool {
        let ([cpu, allocations], [own_cpu, own_allocations]) =
            (self.least_rates.unwrap_or_default(), rest.rates());
        cpu > own_cpu + BUSY_SHARE || cpu > BUSIER * own_cpu || allocations > BUSIER * own_allocations
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_of_any_period_is_not_taken_for_the_load() {
        let mut rng = fastrand::Rng::with_seed(1);
        for case in 0..20_000 {
            let [period, length] = [(); 2].map(|()| 0.01 * 10f64.powf(4.0 * rng.f64()));
            let (tick, mut now) = (period * 0.03 * rng.f64(), period * rng.f64());
            let mut pass = |seconds: f64, work: f64| {
                let ticks = ((now + seconds) / period).floor() - (now / period).floor();
                now += seconds;
                Activity { seconds, cpu_seconds: ticks * tick + work * seconds, allocations: ticks }
            };
            let (mut missing, mut reaching) = (Rounds::default(), Rounds::default());
            (0..8).for_each(|_| reaching.add(pass(length, 0.3)));
            (0..8).for_each(|_| missing.add(pass(length, 0.0)));
            let rest = pass(missing.rest().as_secs_f64(), 0.0);
            assert!(!missing.are_busier_than(rest), "case {case}");
            assert!(reaching.are_busier_than(rest) || tick > 0.5 * length, "case {case}");
        }
    }
}
