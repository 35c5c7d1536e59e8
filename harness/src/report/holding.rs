//! Who holds a finding's blocks, from what is known of each of its sites.

use std::collections::{BTreeMap, HashMap};

use super::finding::{Finding, ObjectCount};
use crate::evidence::{Holding, NoSearch, Quantity, StackId, Stacks};
use crate::judge::{Case, Source};
use crate::units::number;

/// Of a longer path, the start says most.
const MAX_STEPS: usize = 10;
/// What is in a holder is told only so far.
const STEPS_PAST_HOLDER: usize = 2;
/// One part in this many.
const PARTLY: u64 = 16;
/// The types that a report stores, and that its text names.
const STORED_TYPES: usize = 20;
const NAMED_TYPES: usize = 4;
/// A type that is this many times rarer than the commonest is chance, as a loop's own counter is.
const RAREST_TYPE: u64 = 200;

/// What is true of most of its bytes, if anything is.
pub(super) fn of(case: &Case) -> Option<Holding> {
    // What a worker has copied is held in its parent.
    let known: HashMap<StackId, &Holding> = (case.trial.records.iter())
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
    let holdings = || shares.iter().map(|(holding, _)| *holding);
    // Several containers may have the same entries, and then the case's holder speaks for all.
    let of_holder = case.holder.filter(|_| is_of_most(&Holding::is_reachable)).map(|holder| {
        let longer = holdings().find(|holding| holding.steps().starts_with(&holder.steps));
        let steps = longer.map_or(&holder.steps[..], Holding::steps);
        held(steps[..steps.len().min(holder.steps.len() + STEPS_PAST_HOLDER)].into())
    });
    match of_holder.as_ref().or_else(|| holdings().find(is_usual)) {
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

/// Why a finding of blocks has no holder.
pub(super) fn why_unknown(case: &Case) -> Option<&'static str> {
    let was_searched = case.record.sites.iter().any(|site| site.holding.is_some());
    (!case.sites.is_empty() && !case.source.is_count() && case.source != Source::Gauge(Quantity::Arena))
        .then_some(match case.record.no_search {
            Some(NoSearch::CollectedHeap) => "no holder: pointers in a collected heap cannot be followed",
            Some(NoSearch::UnknownPython) => "no holder: this Python's objects cannot be read",
            Some(NoSearch::TooLarge) => "no holder: the heap has too many blocks to search",
            Some(NoSearch::TooSlow) => {
                "no holder: the search of the heap took too long or too much memory, and was given up"
            }
            Some(NoSearch::Unreadable) => "no holder: the process's memory may not be read",
            None if case.source.is_on_a_gpu() => "no holder: no pointer to these was found, but a program may know them by a handle or a number",
            None if was_searched || case.source == Source::Sampled => "no holder: the search could not tell what points to most of these",
            _ => "no holder: the process ended before its heap could be searched",
        })
}

/// A search may have counted a site when it was smaller, so its counts are scaled to what it has kept in the end.
pub(super) fn objects(case: &Case, stacks: &Stacks) -> Vec<ObjectCount> {
    let mut counts: BTreeMap<String, f64> = BTreeMap::new();
    for site in &case.sites {
        let live = site.cohorts.iter().filter(|cohort| cohort.is_live_at(case.last_reading));
        let blocks = live.map(|cohort| cohort.blocks).sum::<u64>() as f64;
        for (name, count) in &site.contents.objects {
            *counts.entry(name.clone()).or_default() += *count as f64 * blocks / site.contents.blocks as f64;
        }
        // A thread has several blocks, each from a site of its own.
        let is_a_leaked_thread = site.is_of_a_thread && case.source == Source::Gauge(Quantity::Threads);
        if let Some(line) =
            stacks.line(site.stack).filter(|_| is_a_leaked_thread).map(|line| stacks.frame(line))
        {
            let place = line.source.as_ref().map_or(line.function.clone(), |(file, number)| {
                format!("{}:{number}", file.rsplit('/').next().unwrap_or(file))
            });
            let count = counts.entry(format!("thread started at {place}")).or_default();
            *count = count.max(blocks);
        }
    }
    let mut objects = Vec::from_iter(
        counts.into_iter().map(|(name, count)| ObjectCount { r#type: name, count: count.round() as u64 }),
    );
    objects.sort_by_key(|object| std::cmp::Reverse(object.count));
    let (mut rank, most) = (0, objects.first().map_or(0, |object| object.count));
    objects.retain(|object| {
        rank += 1;
        object.count > 0 && (rank <= STORED_TYPES && object.count * RAREST_TYPE > most || object.is_running())
    });
    objects
}

impl ObjectCount {
    pub(super) fn is_running(&self) -> bool {
        self.r#type.starts_with("task ") || self.r#type.starts_with("thread started at ")
    }
}

/// The lines that follow the holder. Tasks and threads are few beside the objects that they keep, and say most.
pub(super) fn contents(finding: &Finding) -> Vec<String> {
    let length = finding.entries.map(|entries| match finding.cap_entries {
        Some(cap) => format!("it has {} of at most {} entries", number(entries), number(cap)),
        None => format!(
            "it has {} {}, and no cap",
            number(entries),
            if entries == 1 { "entry" } else { "entries" }
        ),
    });
    let (running, others): (Vec<_>, Vec<_>) = finding.objects.iter().partition(|object| object.is_running());
    let words = |object: &&ObjectCount| format!("{} × {}", number(object.count), object.r#type);
    let others = others.iter().take(NAMED_TYPES).map(words).reduce(|all, next| format!("{all}, {next}"));
    length
        .into_iter()
        .chain(running.iter().take(NAMED_TYPES).map(words))
        .chain(others.map(|all| format!("objects: {all}")))
        .collect()
}
