//! How a subject is driven: the pattern of a load, its sizes, and its requests.

mod job;
mod shape;

pub(crate) use job::{Cancel, Job, Round};
pub use shape::{Lengths, Pattern, Workload};
