//! When to look closer. A look attaches the tracer for a short while, which slows the service, so looks are few.

use super::watchlist::Watchlist;
use crate::thresholds::FOLLOW_UP_MINUTES;

const FIRST_LOOK_MINUTES: f64 = FOLLOW_UP_MINUTES + 1.0;
const LOOK_MINUTES: f64 = 2.0 / 3.0;
/// The judge needs this long, whatever the interval.
const SHORTEST_LOOK_SECONDS: f64 = 6.0;
/// After a look that explained nothing the next is twice as long, up to so many times.
const MOST_DOUBLINGS: u32 = 3;
/// The first look may see only a service that is still warming up, so the second may come this soon.
const SECOND_LOOK_MINUTES: f64 = 3.0;
/// Later waits are this many times a look's length, and double up to the longest.
const WAIT_IN_LOOKS: f64 = 30.0;
const LONGEST_WAIT_MINUTES: f64 = 6.0 * 60.0;
/// Memory is near its limit when less than this share of it is left, or little more than a look takes.
const NEAR_LIMIT: f64 = 0.15;
/// What a look takes in the service and in the monitor together: this much, and a share of the service's memory up to a most.
const LEAST_ROOM_BYTES: u64 = 48 << 20;
const ROOM_SHARE: f64 = 0.5;
const MOST_ROOM_BYTES: u64 = 512 << 20;

/// The memory that is left, and the limit.
#[derive(Debug, Clone, Copy)]
pub(super) struct Room {
    pub left_bytes: u64,
    pub limit_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Decision {
    Wait,
    Look {
        seconds: f64,
    },
    /// A look is due, and could push the service over its limit.
    NoRoom,
}

#[derive(Default)]
pub(super) struct Looks {
    pub count: u32,
    pub last_end: f64,
    last_seconds: f64,
    has_looked_near_limit: bool,
}

pub(super) fn room_needed(watchlist: &Watchlist) -> u64 {
    (LEAST_ROOM_BYTES + (ROOM_SHARE * watchlist.last.resident_bytes as f64) as u64).min(MOST_ROOM_BYTES)
}

impl Looks {
    pub fn decide(&mut self, watchlist: &Watchlist, room: Option<Room>) -> Decision {
        let (clock, now, needed) = (watchlist.clock, watchlist.last.seconds, room_needed(watchlist));
        let margin = |room: &Room| (NEAR_LIMIT * room.limit_bytes as f64).max(1.5 * needed as f64);
        let is_near_limit = room.is_some_and(|room| (room.left_bytes as f64) < margin(&room));
        self.has_looked_near_limit &= room.is_none_or(|room| (room.left_bytes as f64) < 2.0 * margin(&room));
        let wait = match self.count {
            0 => clock.seconds(FIRST_LOOK_MINUTES),
            1 if !watchlist.is_explained() => clock.seconds(SECOND_LOOK_MINUTES),
            _ if watchlist.is_explained() => clock.seconds(LONGEST_WAIT_MINUTES),
            count => (WAIT_IN_LOOKS * self.last_seconds * 2f64.powi(count.min(16) as i32 - 2))
                .min(clock.seconds(LONGEST_WAIT_MINUTES)),
        };
        let wait = wait.max(if self.count > 1 { WAIT_IN_LOOKS * self.last_seconds } else { 0.0 });
        let is_last_chance = is_near_limit && !self.has_looked_near_limit;
        if !(is_last_chance || now >= self.last_end + wait) || !watchlist.is_climbing_since(self.last_end) {
            return Decision::Wait;
        }
        if room.is_some_and(|room| room.left_bytes < needed) {
            return Decision::NoRoom;
        }
        self.has_looked_near_limit |= is_near_limit;
        let doublings = if is_last_chance || watchlist.is_explained() {
            0
        } else {
            self.count.saturating_sub(1).min(MOST_DOUBLINGS)
        };
        Decision::Look {
            seconds: clock.seconds(LOOK_MINUTES).max(SHORTEST_LOOK_SECONDS) * f64::from(1 << doublings),
        }
    }

    /// Notes a look that has ended, whether or not it saw anything.
    pub fn note(&mut self, seconds: f64, now: f64) {
        (self.count, self.last_seconds, self.last_end) = (self.count + 1, seconds, now);
    }
}
