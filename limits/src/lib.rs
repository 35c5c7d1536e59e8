//! How much memory this process can still take before the system or its cgroup kills something.

use std::path::Path;
use std::{fmt, fs};

use bytesize::ByteSize;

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

    fn under(root: &Path) -> Option<Self> {
        let system = field(&fs::read_to_string(root.join("proc/meminfo")).ok()?, "MemAvailable:")? * 1024;
        let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let limited = groups.lines().filter_map(|line| tightest_cgroup(&root.join("sys/fs/cgroup"), line));
        limited.chain([Self { bytes: system, cgroup_limit: None }]).min_by_key(|available| available.bytes)
    }
}

/// The most bytes that this process has had resident.
pub fn peak_rss() -> Option<u64> {
    field(&fs::read_to_string("/proc/self/status").ok()?, "VmHWM:").map(|kib| kib * 1024)
}

/// The least room in the group that a line of /proc/self/cgroup names, or in any group above it.
fn tightest_cgroup(mount: &Path, line: &str) -> Option<Available> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    let (mount, [limit, usage, active, inactive]) = match controllers {
        "" => (mount.into(), ["memory.max", "memory.current", "active_file", "inactive_file"]),
        _ if controllers.split(',').any(|name| name == "memory") => (
            mount.join("memory"),
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"],
        ),
        _ => return None,
    };
    let room = |group: &Path| {
        let read = |name: &str| fs::read_to_string(mount.join(group).join(name)).ok();
        let number = |name: &str| read(name)?.trim().parse::<u64>().ok();
        let (limit, stat) = (number(limit)?, read("memory.stat").unwrap_or_default());
        // The page cache counts as usage, but gives way.
        let cache = field(&stat, active).unwrap_or(0) + field(&stat, inactive).unwrap_or(0);
        let used = number(usage)?.saturating_sub(cache);
        Some(Available { bytes: limit.saturating_sub(used), cgroup_limit: Some(limit) })
    };
    Path::new(path.trim_start_matches('/'))
        .ancestors()
        .filter_map(room)
        .min_by_key(|available| available.bytes)
}

fn field(text: &str, name: &str) -> Option<u64> {
    let value = |line: &str| {
        line.strip_prefix(name)?.strip_prefix([' ', '\t'])?.split_whitespace().next()?.parse().ok()
    };
    text.lines().find_map(value)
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
