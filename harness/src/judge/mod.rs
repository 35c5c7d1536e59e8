//! From evidence to a judgement, by one pure function. It knows no program, library or runtime.
//!
//! `phases` finds the main work of each process, and `window` the readings to judge it by. `trend` and `history`
//! give each gauge and site a trend, and `candidates` collects them. `cases` groups those by holder, where `structure`
//! may overrule their trends. `sensed` adds those that need no trend, and `controls` names their causes. `balance` then places every byte, and makes cases
//! of what is left, and `audit` checks its sums. `trial` does this for each process, `merge` makes one finding of each cause, and `verdict` decides.
//! `long_run` judges the monitor's readings, which span days.

mod audit;
mod balance;
mod candidates;
mod cases;
mod cause;
mod controls;
mod history;
mod long_run;
mod merge;
mod phases;
mod sensed;
#[cfg(test)]
pub(crate) mod simulator;
mod structure;
#[cfg(test)]
mod tests;
mod trend;
mod trial;
mod unit;
mod verdict;
mod window;

pub(crate) use balance::Balance;
pub(crate) use candidates::Source;
pub(crate) use cases::{Case, Settings, Share};
pub use cause::{Cause, Kind, Rule, Verdict};
pub(crate) use long_run::{Course, LongRun, load};
pub(crate) use trend::Direction;
pub(crate) use trial::Sensitivity;
pub(crate) use verdict::{Judgement, judge};
