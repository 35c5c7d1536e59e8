//! Naming a cause from a trend and its controls, and putting the result into words.

use serde::{Deserialize, Serialize};

use super::{Cause, Controls, Frame, Gauge, Key, Phase, Suspect, Trend, Trial, Unit, Verdict};
use crate::report::units::{count, size};
use crate::trace::table::Kind;

/// What a garbage-collected runtime may gain before that counts as a leak.
const COLLECTORS_SLACK: i64 = 256 << 20;

/// `None` while the evidence does not settle it.
pub(crate) fn name_cause(key: Key, trend: Trend, controls: Controls) -> Option<Cause> {
    match (trend, controls.rises_on_repeats, controls.rises_after_largest) {
        (Trend::Rising, ..) if key.is_count() => Some(Cause::ResourceLeak),
        (Trend::Rising, Some(true), _) | (Trend::Rising, _, Some(true)) if !key.is_heap() => {
            Some(Cause::MappingLeak)
        }
        (Trend::Rising, Some(true), _) => Some(Cause::Leak),
        (_, _, Some(false)) => Some(Cause::HighWater),
        (Trend::Rising, Some(false), Some(true)) => Some(Cause::GrowingCache),
        (Trend::Level, ..) => Some(Cause::BoundedCache),
        _ => None,
    }
}

/// Where growth comes from.
#[derive(Debug, Clone, Default)]
pub(crate) struct Origin {
    pub stack: Vec<Frame>,
    pub object: Option<String>,
    pub first_call: Option<u64>,
    pub phase: Option<Phase>,
    pub unit: Option<Unit>,
}

impl Origin {
    /// Whether both allocate at one line, called from one line, whatever led there.
    pub fn is_same_place(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|origin| Frame::show(&origin.stack));
        !own.is_empty() && own.iter().take(2).eq(other.iter().take(2))
    }
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Finding {
    /// `None` only among a report's `undecided`.
    pub cause: Option<Cause>,
    /// Set where a cause that is usually a leak could not be settled as one.
    #[serde(skip)]
    pub(crate) doubted: bool,
    /// What grew and how fast, in a sentence.
    pub summary: String,
    /// What the run and its controls showed.
    pub evidence: String,
    pub advice: String,
    /// The growth that was seen.
    pub bytes: u64,
    /// Blocks, mappings, threads or descriptors.
    pub blocks: u64,
    pub per: Option<Unit>,
    /// Rounded up to a whole byte.
    pub bytes_per: Option<u64>,
    /// Innermost first, without allocator and container plumbing.
    pub stack: Vec<String>,
    /// Each stack that is part of it, largest first.
    pub parts: Vec<Part>,
    /// What grew, where there is no stack to say.
    pub object: Option<String>,
    pub first_call: Option<u64>,
    pub phase: Option<Phase>,
    pub workload: Option<String>,
    /// At the rate seen, with the memory that was available.
    pub seconds_until_out_of_memory: Option<u64>,
    /// What its largest site held at each reading of the run that judged it.
    #[serde(skip)]
    pub(crate) history: Vec<i64>,
    #[serde(skip)]
    pub(crate) span: Span,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Part {
    pub stack: Vec<String>,
    pub bytes: u64,
}

/// How much was run while the growth was seen.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Span {
    units: f64,
    seconds: f64,
    /// What is counted, if that matters more than bytes.
    pub(super) noun: Option<&'static str>,
    pub(super) belongs_to_threads: bool,
    pub(super) has_own_frames: bool,
}

impl Finding {
    pub fn verdict(&self) -> Verdict {
        self.cause.filter(|_| !self.doubted).map_or(Verdict::Inconclusive, Cause::verdict)
    }

    /// A finding that is one amount, with no rate and no stack.
    pub(crate) fn plain(cause: Cause, bytes: u64, object: String, summary: String, evidence: String) -> Self {
        let advice = advice(Some(cause)).into();
        Self { cause: Some(cause), bytes, object: Some(object), summary, evidence, advice, ..Self::default() }
    }

    /// `measure` is what the length of the trial is told in.
    pub(crate) fn new(
        cause: Option<Cause>,
        trial: &Trial,
        suspect: &Suspect,
        controls: Controls,
        origin: Origin,
        measure: Unit,
    ) -> Self {
        let growth = trial.growth(&suspect.keys);
        let elapsed = |unit| trial.span(unit);
        let is_collected = cause.is_some_and(|cause| cause.verdict() == Verdict::Leak)
            && growth.bytes < COLLECTORS_SLACK
            && origin
                .stack
                .iter()
                .find(|frame| !frame.is_plumbing())
                .is_some_and(Frame::is_of_a_collected_runtime);
        let cause = cause.filter(|_| !is_collected);
        let is_bounded = cause.is_some_and(|cause| cause.verdict() == Verdict::Clean);
        let per = Some(origin.unit.unwrap_or(measure)).filter(|unit| !is_bounded && elapsed(*unit) > 0.0);
        let length = count(elapsed(measure).round() as u64, measure.name());
        let repeats = match controls.rises_on_repeats {
            Some(true) => "; it still rises when the same inputs repeat",
            Some(false) => "; repeats are flat, so it follows new inputs only",
            None => "",
        };
        let evidence = match cause {
            Some(Cause::HighWater) => {
                "it steps up only at a new largest batch: after the largest, it is flat".into()
            }
            Some(Cause::BoundedCache) => {
                format!("it levelled off and stayed level for twice as long as it had risen, in {length}")
            }
            Some(_) => format!("no plateau in {length}{repeats}"),
            None if is_collected => format!(
                "no plateau in {length}, but it is the memory of a garbage-collected runtime, which may grow by {} without a leak",
                size(COLLECTORS_SLACK as u64)
            ),
            None => format!("too little to tell a leak from a cache in {length}{repeats}"),
        };
        let noun = match suspect.key() {
            Key::Gauge(Gauge::Threads) => Some("thread"),
            Key::Gauge(Gauge::Descriptors) => Some("descriptor"),
            Key::Gauge(Gauge::Children) => Some("child process"),
            Key::Site(..) if growth.bytes <= 0 => Some("block"),
            _ => None,
        };
        let belongs_to_threads =
            Frame::starts_a_thread(&origin.stack) || suspect.key() == Key::Gauge(Gauge::OtherMappings);
        let has_own_frames = !origin.stack.iter().all(Frame::is_plumbing);
        let (stack, bytes) = (Frame::show(&origin.stack), growth.bytes.max(0) as u64);
        let is_mapping = matches!(suspect.key(), Key::Site(Kind::Mapping, _));
        Self {
            cause,
            evidence,
            advice: advice(cause).into(),
            bytes,
            blocks: growth.count.max(0) as u64,
            per,
            parts: Vec::from_iter((!stack.is_empty()).then(|| Part { stack: stack.clone(), bytes })),
            stack,
            object: origin.object.or(is_mapping.then(|| "mappings made with mmap".into())),
            history: trial.values(&suspect.keys),
            first_call: origin.first_call,
            phase: origin.phase,
            span: Span {
                units: per.map_or(0.0, elapsed),
                seconds: elapsed(Unit::Second),
                noun,
                belongs_to_threads,
                has_own_frames,
            },
            ..Self::default()
        }
    }

    pub(super) fn describe(&mut self, available_bytes: Option<u64>) {
        let Span { units, seconds, noun, .. } = self.span;
        let total = noun.map_or_else(|| size(self.bytes), |noun| count(self.blocks, noun));
        let Some(unit) = self.per.filter(|_| units > 0.0) else {
            self.summary = format!("{total} kept");
            return;
        };
        let (bytes, blocks) = (self.bytes as f64, self.blocks as f64);
        self.bytes_per = Some((bytes / units).ceil() as u64);
        let every = (units / blocks).round() as u64;
        let rate = match noun {
            Some(noun) if every > 1 => format!("1 {noun} every {}", count(every, unit.name())),
            Some(noun) => format!("{} per {unit}", count((blocks / units).round() as u64, noun)),
            None if self.blocks > 2 && every > 1 => {
                format!("{} every {}", size((bytes / blocks) as u64), count(every, unit.name()))
            }
            None => format!("{} per {unit}", size((bytes / units).ceil() as u64)),
        };
        self.summary = format!("{rate}, {total} in all");
        if self.verdict() == Verdict::Leak && self.bytes > 0 && noun.is_none() {
            self.seconds_until_out_of_memory =
                available_bytes.map(|room| (room as f64 * seconds / bytes) as u64);
        }
    }
}

pub(super) fn advice(cause: Option<Cause>) -> &'static str {
    match cause {
        Some(Cause::Leak) => "Free it, or stop keeping it, when the work that made it ends.",
        Some(Cause::GrowingCache) => {
            "Give the cache a cap or clear it. If it has a cap that this run did not reach, declare that with --cache-limit."
        }
        Some(Cause::MappingLeak) => "Unmap it when the work that made it ends.",
        Some(Cause::ResourceLeak) => "Close, join or wait for it when the work that made it ends.",
        Some(Cause::KvLeak) => "Return a request's blocks on every path that ends it, cancellation included.",
        Some(Cause::BoundedCache) => "Not a leak. Budget for the full cache, or lower its cap.",
        Some(Cause::HighWater) => "Not a leak. Budget for the largest batch, or limit its size.",
        Some(Cause::FirstTouch) => {
            "Not a leak. Budget for the whole buffer; touching it at start-up makes RSS flat."
        }
        Some(Cause::AllocatorRetention) => {
            "Not a leak. The allocator reuses these pages; purge or trim it if RSS matters."
        }
        Some(Cause::PageCache) => "Not a leak. The kernel drops these pages when it needs the memory.",
        Some(Cause::FailingRequests) => {
            "Read the server's log from that request on: a pool that runs dry often shows this way."
        }
        None => "Run for longer, with a larger --budget.",
    }
}

/// The findings of one cause, if together they are still under a declared cap, and so may yet level off.
/// Their evidence now says so.
pub(crate) fn under_cap(findings: &mut [Finding], cause: Cause, cap: Option<u64>) -> Vec<&mut Finding> {
    let mut found: Vec<_> = findings.iter_mut().filter(|finding| finding.cause == Some(cause)).collect();
    let grown: u64 = found.iter().map(|finding| finding.bytes).sum();
    let Some(cap) = cap.filter(|cap| grown < *cap) else { return Vec::new() };
    for finding in &mut found {
        (finding.doubted, finding.seconds_until_out_of_memory) = (true, None);
        finding.evidence += &format!("; it is still under the declared cap of {}", size(cap));
    }
    found
}

pub(crate) fn verdict<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Verdict {
    findings.into_iter().map(Finding::verdict).max().unwrap_or(Verdict::Clean)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::{Live, Reading};

    #[test]
    fn a_collected_runtime_may_grow_a_little_but_what_it_calls_may_not() {
        let cause = |modules: [&str; 2], bytes: i64| {
            let (key, mut trial) = (Key::Site(Kind::Heap, 1), Trial::default());
            for bytes in [0, bytes] {
                trial.push(&Reading { live: vec![(key, Live { bytes, count: 1 })], ..Reading::default() });
            }
            let stack = modules.map(|module| Frame { module: module.into(), ..Frame::default() }).into();
            let (suspect, origin) = (Suspect { keys: vec![key] }, Origin { stack, ..Origin::default() });
            Finding::new(Some(Cause::Leak), &trial, &suspect, Controls::default(), origin, Unit::Round).cause
        };
        assert_eq!(cause(["libjvm.so", "java"], 1 << 20), None);
        assert_eq!(cause(["libjvm.so", "java"], 1 << 30), Some(Cause::Leak));
        assert_eq!(cause(["libllama.so", "libjvm.so"], 1 << 20), Some(Cause::Leak));
    }

    #[test]
    fn a_cause_is_named_only_when_its_control_has_run() {
        let (heap, yes, no) = (Key::Site(Kind::Heap, 1), Some(true), Some(false));
        for (key, trend, rises_on_repeats, rises_after_largest, cause) in [
            (heap, Trend::Rising, yes, None, Some(Cause::Leak)),
            (heap, Trend::Rising, no, yes, Some(Cause::GrowingCache)),
            (heap, Trend::Rising, no, no, Some(Cause::HighWater)),
            (heap, Trend::Rising, no, None, None),
            (heap, Trend::Rising, None, None, None),
            (heap, Trend::Level, None, yes, Some(Cause::BoundedCache)),
            (heap, Trend::Level, None, no, Some(Cause::HighWater)),
            (heap, Trend::Undecided, None, yes, None),
            (Key::Site(Kind::Mapping, 1), Trend::Rising, yes, None, Some(Cause::MappingLeak)),
            (Key::Site(Kind::Mapping, 1), Trend::Rising, no, no, Some(Cause::HighWater)),
            (Key::Gauge(Gauge::Descriptors), Trend::Rising, None, None, Some(Cause::ResourceLeak)),
        ] {
            assert_eq!(name_cause(key, trend, Controls { rises_on_repeats, rises_after_largest }), cause);
        }
    }
}
