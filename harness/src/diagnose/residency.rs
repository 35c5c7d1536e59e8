//! Why RSS rose when the live heap did not.

use std::collections::BTreeMap;

use super::{Cause, Finding};
use crate::report::units::size;

/// Stacks and small buffers move anonymous RSS by less than this.
const ANONYMOUS_FLOOR: i64 = 2 << 20;
/// A fault on a mapped file brings in its neighbours too, up to this much.
const FILE_FLOOR: i64 = 64 << 10;

/// A process's memory at one moment, before and after a purge of its allocator.
#[derive(Debug, Clone, Default)]
pub(crate) struct Residency {
    pub anonymous_bytes: i64,
    /// What remained after the purge; `None` if there could be none.
    pub purged_bytes: Option<i64>,
    /// What the program has asked for: live blocks, and mappings outside the heap.
    pub allocated_bytes: i64,
    /// Free space between live blocks, and the allocator's own tables, which no purge returns.
    pub fragmented_bytes: i64,
    /// The resident bytes of each anonymous region, by its description.
    pub regions: BTreeMap<String, i64>,
    /// The same for each mapped file that is not code.
    pub files: BTreeMap<String, i64>,
}

impl Residency {
    /// What the pages in use have gained since `start`, beyond what was newly allocated.
    pub fn touched_since(&self, start: &Self) -> i64 {
        let in_use = |at: &Self| at.purged_bytes.unwrap_or(at.anonymous_bytes) - at.fragmented_bytes;
        in_use(self) - in_use(start) - (self.allocated_bytes - start.allocated_bytes).max(0)
    }
}

fn gains<'a>(
    start: &BTreeMap<String, i64>,
    end: &'a BTreeMap<String, i64>,
) -> impl Iterator<Item = (&'a String, i64)> {
    end.iter().map(|(name, bytes)| (name, bytes - start.get(name).unwrap_or(&0)))
}

/// `second_pass` is what the same work touched when it was done again.
pub(crate) fn residency_findings(
    start: &Residency,
    end: &Residency,
    second_pass: Option<i64>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let touched = end.touched_since(start);
    if touched > ANONYMOUS_FLOOR {
        let region = gains(&start.regions, &end.regions)
            .max_by_key(|gain| gain.1)
            .map_or("anonymous memory", |gain| gain.0);
        let again = match second_pass {
            Some(bytes) if bytes <= ANONYMOUS_FLOOR / 4 => "a second pass is flat".into(),
            Some(bytes) => format!(
                "a second pass touched {} more, but it cannot pass what is allocated",
                size(bytes as u64)
            ),
            None => "it cannot pass what is allocated".into(),
        };
        let summary =
            format!("{} became resident in memory that was already allocated", size(touched as u64));
        let evidence = format!("RSS rose without new allocations; {again}");
        findings.push(Finding::plain(Cause::FirstTouch, touched as u64, region.into(), summary, evidence));
    }

    let released = end.purged_bytes.map_or(0, |purged| end.anonymous_bytes - purged).max(0);
    let trapped = (end.fragmented_bytes - start.fragmented_bytes).max(0);
    if released + trapped > ANONYMOUS_FLOOR {
        let summary =
            format!("the allocator holds {} that the program has freed", size((released + trapped) as u64));
        let evidence = match (released > ANONYMOUS_FLOOR / 4, trapped > ANONYMOUS_FLOOR / 4) {
            (true, false) => format!("a purge lowered RSS by {}", size(released as u64)),
            (true, true) => {
                format!("a purge lowered RSS by {}; the rest lies between live blocks", size(released as u64))
            }
            (false, _) => "it is free space between live blocks, which a purge did not return".into(),
        };
        let bytes = (released + trapped) as u64;
        findings.push(Finding::plain(
            Cause::AllocatorRetention,
            bytes,
            "the allocator's free pages".into(),
            summary,
            evidence,
        ));
    }

    for (file, bytes) in gains(&start.files, &end.files).filter(|gain| gain.1 > FILE_FLOOR) {
        let summary = format!("{} of a mapped file became resident", size(bytes as u64));
        let evidence = "the pages are file-backed, and no part of anonymous RSS".into();
        findings.push(Finding::plain(Cause::PageCache, bytes as u64, file.clone(), summary, evidence));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn causes(anonymous: i64, purged: i64, allocated: i64, file: i64) -> Vec<(Cause, u64)> {
        let end = Residency {
            anonymous_bytes: anonymous << 20,
            purged_bytes: Some(purged << 20),
            allocated_bytes: allocated << 20,
            files: [("model.gguf".into(), file << 20)].into(),
            ..Residency::default()
        };
        let findings = residency_findings(&Residency::default(), &end, Some(0));
        findings.iter().map(|finding| (finding.cause.unwrap(), finding.bytes >> 20)).collect()
    }

    #[test]
    fn each_part_of_a_rise_goes_to_its_own_cause() {
        assert_eq!(causes(40, 40, 40, 0), []);
        let all = [(Cause::FirstTouch, 20), (Cause::AllocatorRetention, 10), (Cause::PageCache, 5)];
        assert_eq!(causes(70, 60, 40, 5), all);
    }
}
