//! A finding, as reports hold it.

use serde::{Deserialize, Serialize};

use crate::evidence::{LengthProbe, Phase, Unit};
use crate::judge::{Cause, Verdict};

#[derive(Debug, Clone, Default, Serialize)]
pub struct Finding {
    /// `None` only among a report's `undecided`.
    pub cause: Option<Cause>,
    /// `None` is inconclusive. A cause that is usually a leak may not have been settled as one.
    #[serde(skip)]
    pub(crate) verdict: Option<Verdict>,
    /// Whether it may be a cache that has yet to reach a declared cap.
    #[serde(skip)]
    pub(crate) is_under_cap: bool,
    /// Whether `--accept` has taken it out of the verdict.
    pub accepted: bool,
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
    /// The line to open first: the innermost of the user's own code, or else the innermost that is not plumbing.
    pub location: Option<String>,
    /// Innermost first, without allocator and container plumbing.
    pub stack: Vec<String>,
    /// Whether anything still points to its blocks; `None` if that could not be told.
    pub reachable: Option<bool>,
    /// From the root to the block: names where there are any, and otherwise the line that allocated each holder.
    pub held_by: Option<Vec<String>>,
    /// The same in a line, or why it is not known.
    #[serde(skip)]
    pub(crate) holder: Option<String>,
    /// The holder's length at the end, and its cap.
    pub entries: Option<u64>,
    pub cap_entries: Option<u64>,
    /// What it will take when it has reached that cap.
    pub bytes_when_full: Option<u64>,
    /// What grew, largest count first. Tasks and threads are types.
    pub objects: Vec<ObjectCount>,
    /// Each way through the user's own code that is part of it, largest first.
    pub paths: Vec<CallPath>,
    /// Each stack that is part of it, largest first.
    pub parts: Vec<Part>,
    /// What grew, where there is no stack to say.
    pub object: Option<String>,
    /// The GPU that its blocks are on, such as `cuda:0`. It is not known of a finding that has no stack.
    pub device: Option<String>,
    /// Empty unless there were several.
    pub processes: Vec<String>,
    pub first_call: Option<u64>,
    pub phase: Option<Phase>,
    pub workload: Option<String>,
    /// At the rate seen, with the memory that was available.
    pub seconds_until_out_of_memory: Option<u64>,
    /// The lines of libraries under the location that hold most, with their bytes.
    #[serde(skip)]
    pub(crate) library_lines: Vec<(String, u64)>,
    /// The line that adds entries to its holder, if that is not the location.
    #[serde(skip)]
    pub(crate) container: Option<String>,
    /// What it had kept by each share of the run that judged it.
    #[serde(skip)]
    pub(crate) history: Vec<(f64, f64)>,
    /// The process of its largest part, and where the length of its holder can be read in that.
    #[serde(skip)]
    pub(crate) pid: u32,
    #[serde(skip)]
    pub(crate) probes: Vec<LengthProbe>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ObjectCount {
    pub r#type: String,
    pub count: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Part {
    pub stack: Vec<String>,
    pub bytes: u64,
}

/// The sites that were reached by the same calls in the user's own code.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CallPath {
    /// Those calls, innermost first; or a library's, if the user's code is not on the stack.
    pub frames: Vec<String>,
    /// The text of the innermost line, with its strings left out.
    pub code: Option<String>,
    /// The same as it is in the file, which only the terminal shows.
    #[serde(skip)]
    pub(super) verbatim: Option<String>,
    /// The whole stack of the largest site.
    pub stack: Vec<String>,
    pub bytes: u64,
}

impl Finding {
    pub fn verdict(&self) -> Verdict {
        self.verdict.unwrap_or(Verdict::Inconclusive)
    }

    /// Requests that began to fail after a server had answered so many.
    pub(crate) fn of_failures(summary: String, answered: u64) -> Self {
        Self {
            cause: Some(Cause::FailingRequests),
            summary,
            evidence: format!(
                "the server had answered {} until then",
                crate::units::count(answered, "request")
            ),
            advice: "Read the server's log from that request on: a pool that runs dry often shows this way."
                .into(),
            first_call: Some(answered + 1),
            ..Self::default()
        }
    }
}
