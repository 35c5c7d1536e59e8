//! Who holds a finding's blocks, from what is known of each of its sites.

use std::collections::HashMap;

use crate::evidence::{Evidence, Holding, StackId};
use crate::judge::Case;

/// Of a longer way, the start says most.
const MAX_STEPS: usize = 10;
/// One part in this many.
const PARTLY: u64 = 16;

/// What is true of most of its bytes, if anything is.
pub(super) fn of(case: &Case, evidence: &Evidence) -> Option<Holding> {
    let records = evidence.trial(case.workload, case.experiment)?.records.iter();
    let known: HashMap<StackId, &Holding> = records
        .flat_map(|record| &record.sites)
        .filter_map(|site| Some((site.stack, site.holding.as_ref()?)))
        .collect();
    // The largest comes first.
    let mut shares =
        Vec::from_iter(case.shares.iter().filter_map(|share| Some((*known.get(&share.stack)?, share.bytes))));
    let total: u64 = case.shares.iter().map(|share| share.bytes).sum();
    let lost: u64 =
        shares.iter().filter(|(holding, _)| !holding.is_reachable()).map(|(_, bytes)| bytes).sum();
    // What a real list holds is not partly lost.
    shares.retain(|(holding, _)| {
        lost * PARTLY < total || !matches!(holding, Holding::Held { is_chain: true, .. })
    });
    let is_of_most = |is_alike: &dyn Fn(&Holding) -> bool| {
        2 * shares.iter().filter(|(holding, _)| is_alike(holding)).map(|(_, bytes)| bytes).sum::<u64>()
            > total
    };
    let is_usual = |holding: &&Holding| {
        is_of_most(&|other| {
            other.is_reachable() == holding.is_reachable() && other.steps().first() == holding.steps().first()
        })
    };
    let held = |steps| Holding::Held { steps, is_chain: false };
    match shares.iter().map(|(holding, _)| *holding).find(is_usual) {
        Some(holding) if holding.steps().len() > MAX_STEPS => {
            Some(held([&holding.steps()[..MAX_STEPS], &["…".into()]].concat()))
        }
        Some(holding) => Some(holding.clone()),
        None => is_of_most(&Holding::is_reachable).then(|| held(Vec::new())),
    }
}

/// The line that follows a finding's place.
pub(super) fn words(holding: &Holding) -> String {
    match holding {
        Holding::Held { steps, .. } if steps.is_empty() => "still reachable, but its holder could not be told".into(),
        Holding::Held { steps, .. } => format!("held by {}", steps.join(" → ")),
        Holding::Lost => "lost: nothing points to these".into(),
        Holding::LostReference => {
            "lost: nothing points to these, and only their reference counts keep them, so native code has lost a reference".into()
        }
        Holding::Cycle => "garbage: these are in reference cycles that wait for Python's collector".into(),
    }
}

/// What to do, where who holds it changes that.
pub(super) fn advice(holding: &Holding) -> Option<&'static str> {
    match holding {
        Holding::Held { .. } => None,
        Holding::Lost => Some(
            "No cache can be using it. Free it before the last pointer goes; if a library made it, try a newer version.",
        ),
        Holding::LostReference => Some(
            "An extension that was given these lacks a Py_DECREF. Try a newer version of it, or report this.",
        ),
        Holding::Cycle => Some("Break the cycle, or let the collector run: gc.enable() or gc.collect()."),
    }
}
