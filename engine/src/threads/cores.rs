//! How many threads to compute on. Two on one core share its vector units, and only wait for each other.

use std::collections::HashSet;
use std::num::NonZero;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The physical cores that this process may use, within its cgroup's quota.
pub(crate) fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
    let Ok(set) = sched_getaffinity(None) else { return allowed };
    let cpus = (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu));
    cores_of(cpus, Path::new("/sys/devices/system/cpu")).unwrap_or(allowed).min(allowed)
}

fn cores_of(cpus: impl Iterator<Item = usize>, folder: &Path) -> Option<usize> {
    let siblings = |cpu| std::fs::read(folder.join(format!("cpu{cpu}/topology/thread_siblings_list"))).ok();
    Some(cpus.map(siblings).collect::<Option<HashSet<_>>>()?.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_of_one_core_count_once() {
        let root = tempfile::tempdir().unwrap();
        for (cpu, siblings) in ["0,2", "1,3", "0,2", "1,3", "4"].into_iter().enumerate() {
            let folder = root.path().join(format!("cpu{cpu}/topology"));
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("thread_siblings_list"), siblings).unwrap();
        }
        let count = |cpus: &[usize]| cores_of(cpus.iter().copied(), root.path());
        assert_eq!([count(&[0, 1, 2, 3, 4]), count(&[0, 2]), count(&[0, 5])], [Some(3), Some(1), None]);
    }
}
