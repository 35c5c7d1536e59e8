//! What to do about a finding, by its holder where that is known, and otherwise by its cause.

use super::finding::ObjectCount;
use crate::evidence::{Container, Experiment, Holding, Quantity};
use crate::judge::{Case, Cause, Rule, Source, Verdict};

pub(super) fn of(case: &Case, holding: Option<&Holding>, objects: &[ObjectCount]) -> String {
    let is_in_pages = case.source.is_of_pages() || case.source == Source::Mapping;
    let heap_tools = case
        .record
        .heap_tools
        .clone()
        .filter(|_| case.is_open() && is_in_pages && case.cause != Some(Cause::GpuLeak));
    let is_of_blocks =
        matches!(case.source, Source::Heap | Source::Gpu(_)) && case.verdict() != Verdict::Clean;
    let of_holder = holding.filter(|_| is_of_blocks).and_then(|holding| of_holder(case, holding, objects));
    heap_tools.or(of_holder.map(String::from)).unwrap_or_else(|| of_cause(case))
}

fn of_holder(case: &Case, holding: &Holding, objects: &[ObjectCount]) -> Option<&'static str> {
    let holder = case.holder.filter(|_| case.verdict() == Verdict::Leak && case.source == Source::Heap);
    Some(match holding {
        Holding::Lost => {
            "No cache can be using it. Free it before the last pointer goes; if a library made it, try a newer version."
        }
        Holding::LostReference => {
            "An extension that was given these lacks a Py_DECREF. Try a newer version of it, or report this."
        }
        Holding::Cycle => "Break the cycle, or let the collector run: gc.enable() or gc.collect().",
        _ if holder.is_some() && objects.iter().any(|object| object.r#type.starts_with("task ")) => {
            "These tasks never end. Cancel each when the request that started it ends; if a library starts them, try a newer version."
        }
        _ if holder?.steps[0].starts_with("`Out`") => {
            "A notebook keeps the value of each cell. End the cell with a semicolon, or run %reset out."
        }
        _ if holder?.cap.is_some() => {
            "Its cap does not bound it: it is too large to be reached, or the entries themselves grow."
        }
        _ if !holder?.is_own => None?,
        _ if holder?.container == Container::Cache => {
            "Give the cache a maxsize. On a method, a cache also keeps each `self` alive."
        }
        _ => match holder?.container {
            Container::Sequence => {
                "Remove each entry when the work that made it ends, or keep only the latest in a deque with a maxlen."
            }
            Container::Table => {
                "Delete each entry when the work that made it ends. If it is a cache, give it a cap, or declare the one it has \
                 with --cache-limit."
            }
            Container::Queue => {
                "It is filled faster than it is emptied. Give it a maxsize, so that what fills it has to wait."
            }
            _ => None?,
        },
    })
}

fn of_cause(case: &Case) -> String {
    let is_observed = case.trial.experiment == Experiment::Observed;
    if case.under_cap.is_some() {
        let smaller = (case.bytes >> 22).max(1);
        return format!(
            "To settle it, lower the cache's cap to {smaller} MiB and run again with --cache-limit {smaller}MiB, or \
             run for long enough to pass the cap."
        );
    }
    match case.cause {
        Some(Cause::Leak) if case.source == Source::Gauge(Quantity::SharedFiles) => "Unlink or truncate each one when the work that made it ends.",
        Some(Cause::Leak) | None if case.source == Source::Gauge(Quantity::Arena) => {
            "This library has an allocator of its own, so its blocks and their holder are not seen. Look for its objects that are kept; a small \
             slice or view can pin a large buffer."
        }
        Some(Cause::Leak) if case.source == Source::Sampled => {
            "Remove each entry, listener or timer when the work that made it ends. If it is a cache, give it a cap, or declare the one it \
             has with --cache-limit."
        }
        Some(Cause::GpuLeak) if matches!(case.source, Source::Gpu(_)) => {
            "Free it, or stop keeping it, when the work that made it ends. Of a PyTorch tensor, keep .item() or \
             .detach().cpu() instead."
        }
        Some(Cause::GpuLeak) => {
            "Tensors and cudaMalloc get their lines in a program that harness watch starts. If they do not explain it, \
             look for graphs, streams or libraries' handles that are never destroyed, or a pool that fragments."
        }
        None if case.rule == Rule::FreeChunks => "Set MALLOC_ARENA_MAX=2, or call malloc_trim(0) when idle. --attach shows whether any of it is still in use.",
        Some(Cause::Leak) if case.source == Source::Gauge(Quantity::Resident) => "For the line and the holder, start it under the harness, or add --attach to --pid.",
        Some(Cause::Leak) if is_observed => {
            "Stop keeping it when the work that made it ends; if a library keeps it, try a newer version. If it is \
             a cache, give it a cap, or declare the one it has with --cache-limit."
        }
        Some(Cause::Leak) => "Free it, or stop keeping it, when the work that made it ends.",
        Some(Cause::GrowingCache) => {
            "Give the cache a cap or clear it. If it has a cap that this run did not reach, declare that with --cache-limit."
        }
        Some(Cause::MappingLeak) => "Unmap it, or stop keeping what is in it, when the work that made it ends.",
        Some(Cause::ResourceLeak) => "Close, join or wait for it when the work that made it ends.",
        Some(Cause::KvLeak) => "Return a request's blocks on every path that ends it, cancellation included.",
        Some(Cause::BoundedCache) if case.over_cap.is_some() => "Not a leak, but the cap does not count all that an entry holds. Budget for the real size.",
        Some(Cause::BoundedCache) => "Not a leak. Budget for the full cache, or lower its cap.",
        Some(Cause::HighWater) => "Not a leak. Budget for the largest batch, or limit its size.",
        Some(Cause::FirstTouch) => "Not a leak. Budget for the whole buffer; touching it at start-up makes RSS flat.",
        Some(Cause::AllocatorRetention) if case.record.retention.purged_bytes.is_some() => "Not a leak. The allocator reuses these pages; purge it if RSS matters.",
        Some(Cause::AllocatorRetention) => {
            "Not a leak. If RSS matters under glibc, set MALLOC_ARENA_MAX=2, call malloc_trim(0) when idle, or use \
             jemalloc: --allocator jemalloc shows what that would keep."
        }
        Some(Cause::Kept) => "Not a leak as it ran. If it is not needed later, drop it; if that phase can run for longer, it grows with it.",
        Some(Cause::Garbage) => "Not a leak, but it raises the peak: break the cycles, or call gc.collect() now and then.",
        Some(Cause::CopyOnWrite) => "Not a leak: each worker stops at a whole copy. Keep the data in a NumPy or Arrow array, or in a tensor.",
        None if case.rule == Rule::RivalPhase || case.rule == Rule::LateRise => {
            "If this is the work that matters, let the program do more of it. If it only loads or reports, accept it with --accept."
        }
        Some(Cause::PageCache) => "Not a leak. The kernel drops these pages when it needs the memory.",
        None if case.source == Source::Gauge(Quantity::Touched) => {
            "Run until it levels off. If it never does, this is an arena or a collected heap with a leak inside."
        }
        None if case.source == Source::Gauge(Quantity::StrayFiles) => "Start the program under the harness, which then sees whose they are.",
        None if is_observed => "Let the program do three times as much of this work.",
        None | Some(Cause::FailingRequests) => "Run for longer, with a larger --budget.",
    }
    .into()
}
