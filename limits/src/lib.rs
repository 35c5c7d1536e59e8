//! How much memory this process can still take before the system or its cgroup kills something.

mod cgroup;

use std::path::Path;
use std::{fmt, fs};

use bytesize::ByteSize;
use cgroup::field;
pub use cgroup::{Cgroup, Usage};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Available {
    pub bytes: u64,
    /// The cgroup's limit in bytes, if that is the tighter bound.
    pub cgroup_limit: Option<u64>,
}

impl fmt::Display for Available {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is available", ByteSize(self.bytes))?;
        self.cgroup_limit
            .map_or(Ok(()), |limit| write!(f, " under the cgroup's limit of {}", ByteSize(limit)))
    }
}

impl Available {
    /// `None` where the system does not say, as without /proc. Swap does not count.
    pub fn now() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    /// The same for a process in another cgroup.
    pub fn within(cgroup: Option<&Cgroup>) -> Option<Self> {
        Self::least(Path::new("/"), cgroup)
    }

    fn under(root: &Path) -> Option<Self> {
        let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        Self::least(root, Cgroup::of(root, &groups).as_ref())
    }

    fn least(root: &Path, cgroup: Option<&Cgroup>) -> Option<Self> {
        let system = field(&fs::read_to_string(root.join("proc/meminfo")).ok()?, "MemAvailable:")? * 1024;
        let limited =
            cgroup.and_then(Cgroup::room).map(|(bytes, limit)| Self { bytes, cgroup_limit: Some(limit) });
        limited
            .into_iter()
            .chain([Self { bytes: system, cgroup_limit: None }])
            .min_by_key(|available| available.bytes)
    }
}

/// The most bytes that this process has had resident.
pub fn peak_rss() -> Option<u64> {
    field(&fs::read_to_string("/proc/self/status").ok()?, "VmHWM:").map(|kib| kib * 1024)
}

/// All the memory that the machine has.
pub fn machine_bytes() -> Option<u64> {
    field(&fs::read_to_string("/proc/meminfo").ok()?, "MemTotal:").map(|kib| kib * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> (u64, Option<u64>) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   50 kB\n")].iter().chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let found = Available::under(root.path()).unwrap();
        (found.bytes, found.cgroup_limit)
    }

    #[test]
    fn the_tightest_bound_counts() {
        assert_eq!(available(&[]), (51_200, None));
        let version_2 = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "4000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 500\n"),
        ];
        assert_eq!(available(&version_2), (7500, Some(9000)));
        let version_1_in_a_container = [
            ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(available(&version_1_in_a_container), (7000, Some(8000)));
    }
}
