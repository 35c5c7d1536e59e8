//! A process's memory cgroup, of either version: its limit, and what it is charged for.

use std::fs;
use std::path::{Path, PathBuf};

/// The value of a line such as `anon 4096`.
pub(crate) fn field(text: &str, name: &str) -> Option<u64> {
    let value = |line: &str| {
        line.strip_prefix(name)?.strip_prefix([' ', '\t'])?.split_whitespace().next()?.parse().ok()
    };
    text.lines().find_map(value)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub anonymous_bytes: u64,
    /// The page cache, without shared memory.
    pub file_bytes: u64,
    pub shared_bytes: u64,
    pub kernel_bytes: u64,
    /// The part of that which is no cache. Version 1 does not tell them apart.
    pub unreclaimable_kernel_bytes: Option<u64>,
    pub socket_bytes: u64,
    pub oom_kills: u64,
}

#[derive(Debug, Clone)]
pub struct Cgroup {
    /// Its own folder, and those of the groups above it that can be seen.
    folders: Vec<PathBuf>,
    is_version_1: bool,
}

fn read(folder: &Path, name: &str) -> Option<String> {
    fs::read_to_string(folder.join(name)).ok()
}

fn number(folder: &Path, name: &str) -> Option<u64> {
    read(folder, name)?.trim().parse().ok()
}

impl Cgroup {
    /// `groups` is the text of /proc/PID/cgroup, and `root` is that process's root folder.
    pub fn of(root: &Path, groups: &str) -> Option<Self> {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_version_1 = controllers.split(',').any(|name| name == "memory");
            let mount = root.join(if is_version_1 { "sys/fs/cgroup/memory" } else { "sys/fs/cgroup" });
            // In a container the mount is the group's own folder, whatever its path is.
            let folders = Path::new(path.trim_start_matches('/')).ancestors().map(|group| mount.join(group));
            let has_memory = |folder: &PathBuf| {
                ["memory.stat", "memory.limit_in_bytes"].iter().any(|name| folder.join(name).exists())
            };
            let folders = Vec::from_iter(folders.filter(has_memory));
            ((is_version_1 || controllers.is_empty()) && !folders.is_empty())
                .then_some(Self { folders, is_version_1 })
        })
    }

    /// The least room in this group or any above it, and that one's limit.
    pub(crate) fn room(&self) -> Option<(u64, u64)> {
        let [limit, usage, active, inactive] = match self.is_version_1 {
            true => {
                ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"]
            }
            false => ["memory.max", "memory.current", "active_file", "inactive_file"],
        };
        let room = |folder: &PathBuf| {
            let (limit, stat) = (number(folder, limit)?, read(folder, "memory.stat").unwrap_or_default());
            // The page cache counts as usage, but gives way.
            let cache = field(&stat, active).unwrap_or(0) + field(&stat, inactive).unwrap_or(0);
            Some((limit.saturating_sub(number(folder, usage)?.saturating_sub(cache)), limit))
        };
        self.folders.iter().filter_map(room).min()
    }

    /// `None` once the group has been removed.
    pub fn usage(&self) -> Option<Usage> {
        let folder = &self.folders[0];
        let stat = read(folder, "memory.stat")?;
        let figure = |name: &str| field(&stat, name).unwrap_or(0);
        let events = read(folder, if self.is_version_1 { "memory.oom_control" } else { "memory.events" });
        let oom_kills = events.and_then(|events| field(&events, "oom_kill")).unwrap_or(0);
        if self.is_version_1 {
            return Some(Usage {
                anonymous_bytes: figure("total_rss"),
                file_bytes: figure("total_cache").saturating_sub(figure("total_shmem")),
                shared_bytes: figure("total_shmem"),
                kernel_bytes: number(folder, "memory.kmem.usage_in_bytes").unwrap_or(0),
                unreclaimable_kernel_bytes: None,
                socket_bytes: number(folder, "memory.kmem.tcp.usage_in_bytes").unwrap_or(0),
                oom_kills,
            });
        }
        // The sum has a line of its own since Linux 5.18.
        let kernel_bytes = field(&stat, "kernel")
            .unwrap_or_else(|| ["kernel_stack", "pagetables", "percpu", "slab"].map(figure).iter().sum());
        Some(Usage {
            anonymous_bytes: figure("anon"),
            file_bytes: figure("file").saturating_sub(figure("shmem")),
            shared_bytes: figure("shmem"),
            kernel_bytes,
            unreclaimable_kernel_bytes: Some(kernel_bytes.saturating_sub(figure("slab_reclaimable"))),
            socket_bytes: figure("sock"),
            oom_kills,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sidecar_reads_the_kinds_of_version_2_from_the_services_own_mount() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("sys/fs/cgroup");
        fs::create_dir_all(&folder).unwrap();
        let stat = "anon 700\nfile 500\nkernel 90\nkernel_stack 10\nsock 30\nshmem 200\nfile_mapped 7\nslab_reclaimable 40\n";
        fs::write(folder.join("memory.stat"), stat).unwrap();
        fs::write(folder.join("memory.events"), "max 9\noom 3\noom_kill 2\noom_group_kill 0\n").unwrap();
        let expected = Usage {
            anonymous_bytes: 700,
            file_bytes: 300,
            shared_bytes: 200,
            kernel_bytes: 90,
            unreclaimable_kernel_bytes: Some(50),
            socket_bytes: 30,
            oom_kills: 2,
        };
        assert_eq!(
            Cgroup::of(root.path(), "0::/../cri-containerd-1f.scope\n").unwrap().usage(),
            Some(expected)
        );
    }
}
