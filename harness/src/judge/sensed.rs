//! The cases that a sensor states outright, so that they need no trend.

use super::candidates::{Candidate, Source};
use super::cases::{Case, Context};
use super::cause::{Cause, Rule};
use super::trend::Direction;
use crate::evidence::{Gauge, Quantity, Site, Unit};
use crate::thresholds::{DWARFED, NOTABLE, NOTABLE_RETENTION, PAGE_TOLERANCE};

/// The context's window has all the readings.
pub(super) fn cases<'a>(context: &Context<'a, '_>, has_main_work: bool) -> Vec<Case<'a>> {
    let copies = context.record.gauges.iter().filter(|gauge| gauge.quantity == Quantity::Copied);
    let copies = copies.filter_map(|gauge| copy_on_write(context, gauge));
    copies.chain(garbage(context)).chain(retention(context).filter(|_| has_main_work)).collect()
}

/// A case of the size that these candidates had at their peak together, if that is more than `least`.
fn at_peak<'a>(
    context: &Context<'a, '_>,
    mut candidates: Vec<Candidate<'a>>,
    cause: Cause,
    least: u64,
) -> Option<Case<'a>> {
    let total = |index: usize| candidates.iter().map(|candidate| candidate.kept[index]).sum::<f64>();
    let history = Vec::from_iter((0..context.window.len()).map(total));
    let peak = (0..history.len()).max_by(|a, b| history[*a].total_cmp(&history[*b]))?;
    for candidate in &mut candidates {
        (candidate.level, candidate.evicts) = (candidate.kept[peak], true);
    }
    let case = (history[peak] > least as f64).then(|| context.case(&candidates, Direction::Level))?;
    Some(Case {
        kept: history,
        holder: None,
        evicts: false,
        ..case.ruled(Rule::Sensor, Direction::Level, Some(cause))
    })
}

fn copy_on_write<'a>(context: &Context<'a, '_>, gauge: &Gauge) -> Option<Case<'a>> {
    let kept = gauge.values.iter().map(|bytes| *bytes as f64).collect();
    let candidate =
        Candidate { source: Source::Gauge(gauge.quantity), stack: gauge.stack, kept, ..Candidate::default() };
    at_peak(context, vec![candidate], Cause::CopyOnWrite, NOTABLE * PAGE_TOLERANCE)
}

/// Garbage is a leak if it outweighs the rest of the heap, and the program has never collected any to speak of.
fn garbage<'a>(context: &Context<'a, '_>) -> Option<Case<'a>> {
    let (sites, readings) = (&context.record.sites, &context.record.readings);
    let candidate = |site: &'a Site| {
        let mut kept = vec![site.collected_bytes as f64; readings.len()];
        for cohort in &site.garbage {
            let life = cohort.life(readings.len());
            kept[life].iter_mut().for_each(|bytes| *bytes += cohort.bytes as f64);
        }
        Candidate { source: Source::of(site), stack: Some(site.stack), kept, ..Candidate::default() }
    };
    let makers = sites.iter().filter(|site| !site.garbage.is_empty() || site.collected_bytes > 0);
    let case =
        at_peak(context, makers.clone().map(candidate).collect(), Cause::Garbage, NOTABLE * PAGE_TOLERANCE)?;
    let freed = |site: &Site| {
        let early =
            site.garbage.iter().filter(|cohort| cohort.died.is_some_and(|died| died as usize <= context.end));
        site.collected_bytes + early.map(|cohort| cohort.bytes).sum::<u64>()
    };
    let is_never_collected = makers.map(freed).sum::<u64>() * DWARFED < case.bytes;
    let outweighs_the_rest = 2 * case.bytes > readings[context.end].footprint.block_bytes;
    Some(match is_never_collected && outweighs_the_rest {
        true => Case {
            steady_bytes: case.bytes as f64,
            ..case.ruled(Rule::NeverCollected, Direction::Rising, Some(Cause::Leak))
        },
        false => case,
    })
}

fn retention<'a>(context: &Context<'a, '_>) -> Option<Case<'a>> {
    let retention = context.record.retention;
    let least = match retention.purged_bytes {
        Some(_) => PAGE_TOLERANCE,
        None => {
            (NOTABLE * PAGE_TOLERANCE).max((NOTABLE_RETENTION * context.record.peak_bytes() as f64) as u64)
        }
    };
    let kept = vec![retention.bytes as f64; context.window.len()];
    let candidate = Candidate { source: Source::Gauge(Quantity::Heap), kept, ..Candidate::default() };
    Some(Case { kept: Vec::new(), ..at_peak(context, vec![candidate], Cause::AllocatorRetention, least)? })
}

/// With no request left, any block that is still taken is lost.
pub(super) fn lost_kv_blocks<'a>(context: &Context<'a, '_>, pool: Candidate<'a>) -> Option<Case<'a>> {
    let (gauge, bytes) = (pool.gauge?, Some(pool.level as u64).filter(|bytes| *bytes > 0)?);
    let span = (Unit::Request, context.window.readings.last()?.count(Unit::Request));
    let first = gauge.values.iter().position(|value| *value > 0);
    let mut case =
        context.case(&[pool], Direction::Rising).ruled(Rule::Sensor, Direction::Rising, Some(Cause::KvLeak));
    (case.timing.per, case.timing.first_call) =
        (span, first.map(|index| context.record.readings[index].work.steps));
    Some(Case { bytes, steady_bytes: bytes as f64, blocks: bytes / gauge.block_bytes.max(1), span, ..case })
}
