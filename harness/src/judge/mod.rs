//! From evidence to a judgement, by one pure function. It knows no program, library or runtime.
//!
//! `window` picks the readings to judge. `curve` and `survivors` give each gauge and site a trend, and
//! `candidates` collects them. `cases` groups those by line, for each process of a `trial`. `controls` names
//! their causes, `merge` makes one finding of each, and `verdict` puts it all together.

mod candidates;
mod cases;
mod cause;
mod controls;
mod history;
mod merge;
#[cfg(test)]
pub(crate) mod simulator;
#[cfg(test)]
mod tests;
mod trend;
mod trial;
mod unit;
mod verdict;
mod window;

pub(crate) use candidates::Source;
pub(crate) use cases::{Case, Share};
pub use cause::{Cause, Verdict};
pub(crate) use trend::Direction;
pub(crate) use trial::Sensitivity;
pub(crate) use verdict::{Judgement, Settings, judge};
