//! Where, when and how a run was made.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What a run needs to be repeated or compared. It holds no prompt and nothing from the environment.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    pub version: String,
    pub date: String,
    pub cpu: String,
    pub cores: usize,
    /// The GPU that the built-in engine ran on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
    pub kernel: String,
    pub command: Option<String>,
    /// The backend, or the program that was watched.
    pub subject: Option<String>,
    pub model: Option<String>,
    pub model_sha256: Option<String>,
    /// What a watched command was run on.
    pub allocator: Option<String>,
    /// A watched program's interpreter, and the versions of the packages that are in the findings' stacks.
    pub python: Option<String>,
    pub packages: BTreeMap<String, String>,
    pub threads: Option<usize>,
    pub kernels: Option<String>,
    pub seed: Option<u64>,
    /// Every option that decides how much memory the run takes.
    pub load: Option<String>,
}

impl Provenance {
    pub(crate) fn date_now() -> String {
        humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()
    }

    pub fn here() -> Self {
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        let cpuinfo = read("/proc/cpuinfo");
        let field = |name: &str| {
            cpuinfo.lines().filter_map(|line| line.split_once(':')).find(|line| line.0.trim() == name)
        };
        // Virtual machines give many generations the same name.
        let parts =
            [("", "model name"), ("family ", "cpu family"), ("model ", "model"), ("part ", "CPU part")];
        let cpu: Vec<_> = parts
            .into_iter()
            .filter_map(|(label, name)| Some(format!("{label}{}", field(name)?.1.trim())))
            .collect();
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            date: Self::date_now(),
            cpu: cpu.join(", "),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            kernel: read("/proc/sys/kernel/osrelease").trim().into(),
            ..Self::default()
        }
    }
}
