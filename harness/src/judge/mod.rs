//! From evidence to a judgement, by one pure function. It knows no program, library or runtime.
//!
//! `window` picks the readings to judge. `curve` and `survivors` give each gauge and site a course, and
//! `suspects` collects them. `cases` groups those by line, for each process of a `trial`. `controls` names
//! their causes, `merge` makes one finding of each, and `verdict` puts it all together.

mod cases;
mod cause;
mod controls;
mod curve;
mod merge;
#[cfg(test)]
pub(crate) mod simulator;
mod survivors;
mod suspects;
#[cfg(test)]
mod tests;
mod trial;
mod unit;
mod verdict;
mod window;

pub(crate) use cases::{Case, Share};
pub use cause::{Cause, Verdict};
pub(crate) use curve::Trend;
pub(crate) use suspects::Source;
pub(crate) use trial::Sensitivity;
pub(crate) use verdict::{Judgement, Settings, judge};
