//! The result of a hunt in words, and its forms: terminal, Markdown, HTML, and JSON through serde.

pub(crate) mod accept;
mod account;
mod advice;
mod balance;
mod balance_summary;
mod chart;
mod describe;
mod facts;
mod finding;
mod flame;
mod gpu_balance;
mod holding;
mod html;
mod location;
mod markdown;
#[cfg(feature = "cli")]
mod metrics;
mod monitoring;
mod packages;
#[cfg(feature = "cli")]
mod pprof;
mod provenance;
mod result;
mod run;
mod stacked_chart;
mod tables;
pub(crate) mod text;
mod wording;

pub use balance::BalanceEntry;
pub(crate) use balance::Moment;
pub use finding::{CallPath, Finding, ObjectCount, Part};
pub use gpu_balance::GpuBalance;
pub use monitoring::{CgroupMemory, Monitoring};
#[cfg(feature = "cli")]
pub(crate) use pprof::heap_profile;
pub use provenance::Provenance;
pub(crate) use result::Rerun;
pub use result::{Report, Requests, SCHEMA_VERSION, Sensitivity, Steps};
pub use run::Run;

pub use crate::evidence::{
    Buffer, ClassChange, KvSize, Ledger, LedgerEntry, MappingKind, MappingTotal, RoundEnd, Sample, Stage,
    Throughput,
};
