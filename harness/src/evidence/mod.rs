//! What was recorded of a subject. It is plain data, which sensors fill and the judge reads.

mod holder;
mod ledger;
pub(crate) mod long_series;
mod record;
mod sample;
pub(crate) mod series;
mod stacks;
mod trial;
mod work;

pub(crate) use holder::{Container, Contents, Holder, Holding, Length, LengthProbe, NoSearch};
pub use ledger::{Buffer, KvSize, Ledger, LedgerEntry, MappingKind, MappingTotal, Stage};
pub(crate) use record::{
    Birth, Boundary, Cohort, Domain, Footprint, Gauge, Quantity, Reading, Record, Retention, Runtime, Site,
};
pub use sample::{ClassChange, HeapStats, RoundEnd, Sample, SizeClass, Throughput};
pub(crate) use stacks::{Code, Frame, FrameId, StackId, Stacks};
pub(crate) use trial::{Evidence, Experiment, InconclusiveReason, Trial};
pub use work::{Phase, Unit, Work};
