//! What /proc says about a process, this one or another.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use procfs::process::{MemoryMaps, Schedstat, Stat};
use procfs::{FromBufRead, FromRead};

use crate::evidence::Quantity;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Status {
    /// Resident or swapped out, since swapping would hide growth.
    pub anonymous_bytes: u64,
    pub file_bytes: u64,
    /// Mapped from tmpfs, a memfd, a System V segment or a shared anonymous mapping.
    pub shared_bytes: u64,
    pub rss_bytes: u64,
    pub peak_rss_bytes: u64,
    pub address_space_bytes: u64,
    pub threads: u64,
}

pub(crate) struct Process {
    pub pid: u32,
    folder: PathBuf,
    status: File,
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        Self::under(Path::new("/proc"), pid)
    }

    fn under(proc: &Path, pid: u32) -> io::Result<Self> {
        let folder = proc.join(pid.to_string());
        Ok(Self { pid, status: File::open(folder.join("status"))?, folder })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    /// One of its files, through a parser of procfs's. Those take only text, and a path need not be.
    pub fn parse<T: FromBufRead>(&self, name: &str) -> Option<T> {
        self.parse_lines(name, |_| true)
    }

    pub fn parse_lines<T: FromBufRead>(&self, name: &str, is_wanted: impl Fn(&[u8]) -> bool) -> Option<T> {
        let all = fs::read(self.path(name)).ok()?;
        let wanted =
            Vec::from_iter(all.split_inclusive(|byte| *byte == b'\n').filter(|line| is_wanted(line)))
                .concat();
        T::from_buf_read(String::from_utf8_lossy(&wanted).as_bytes()).ok()
    }

    /// `None` once the process has ended. It is read after every step, between two exact counts of the
    /// heap's allocations, so unlike procfs's parser it allocates nothing.
    pub fn status(&self) -> Option<Status> {
        let mut buffer = [0; 8192];
        let length = self.status.read_at(&mut buffer, 0).ok()?;
        let (mut status, mut is_itemized) = (Status::default(), false);
        // The first line is the program's name, which need not be text.
        for line in buffer[..length].split(|byte| *byte == b'\n').filter_map(|line| str::from_utf8(line).ok())
        {
            let Some((name, value)) = line.split_once(':') else { continue };
            is_itemized |= name == "RssAnon";
            let (field, unit) = match name {
                "RssAnon" | "VmSwap" => (&mut status.anonymous_bytes, 1024),
                "RssFile" => (&mut status.file_bytes, 1024),
                "RssShmem" => (&mut status.shared_bytes, 1024),
                "VmRSS" => (&mut status.rss_bytes, 1024),
                "VmHWM" => (&mut status.peak_rss_bytes, 1024),
                "VmSize" => (&mut status.address_space_bytes, 1024),
                "Threads" => (&mut status.threads, 1),
                _ => continue,
            };
            *field += unit * value.split_whitespace().next()?.parse::<u64>().ok()?;
        }
        // gVisor gives only the total.
        if !is_itemized {
            let is_anonymous = |map: &&procfs::process::MemoryMap| map.inode == 0;
            let maps = self.parse::<MemoryMaps>("smaps");
            let anonymous = maps.map(|maps| {
                maps.iter().filter(is_anonymous).filter_map(|map| map.extension.map.get("Rss")).sum()
            });
            status.anonymous_bytes += anonymous.unwrap_or(status.rss_bytes);
            status.file_bytes = status.rss_bytes.saturating_sub(status.anonymous_bytes);
        }
        (status.address_space_bytes > 0).then_some(status)
    }

    /// /proc counts only in ticks.
    #[cfg(feature = "cli")]
    pub fn cpu_seconds(&self) -> Option<f64> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each gets a place for its result.
        let is_read = unsafe {
            libc::clock_getcpuclockid(self.pid as i32, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        is_read.then_some(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
    }

    /// How long its main thread has been ready to run and has had to wait. Not every kernel counts it.
    pub fn delayed_seconds(&self) -> Option<f64> {
        Some(Schedstat::from_file(self.path("schedstat")).ok()?.run_delay as f64 / 1e9)
    }

    /// The faults that needed no disk, which include each copy of a page that was shared.
    pub fn minor_faults(&self) -> Option<u64> {
        Some(Stat::from_file(self.path("stat")).ok()?.minflt)
    }

    pub fn entries(&self, folder: &str) -> Vec<PathBuf> {
        fs::read_dir(self.path(folder)).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }

    pub fn program(&self) -> PathBuf {
        fs::read_link(self.path("exe")).unwrap_or_default()
    }

    pub fn name(&self) -> Option<String> {
        name(&self.folder)
    }

    pub fn parent(&self) -> Option<u32> {
        parent(&self.folder)
    }

    pub fn children(&self) -> Vec<u32> {
        let numbers = |text: &str| Vec::from_iter(text.split_whitespace().filter_map(|pid| pid.parse().ok()));
        if self.path(format!("task/{}/children", self.pid)).exists() {
            let lists = self
                .entries("task")
                .into_iter()
                .filter_map(|task| fs::read_to_string(task.join("children")).ok());
            return lists.flat_map(|list| numbers(&list)).collect();
        }
        // A kernel can be built without those lists, and gVisor has none.
        let processes = self
            .entries("..")
            .into_iter()
            .filter_map(|folder| Some((folder.file_name()?.to_str()?.parse().ok()?, folder)));
        processes.filter(|(_, folder)| parent(folder) == Some(self.pid)).map(|(pid, _)| pid).collect()
    }

    pub fn counts(&self, status: &Status) -> [(Quantity, u64); 3] {
        [
            (Quantity::Threads, status.threads),
            (Quantity::Descriptors, self.entries("fd").len() as u64),
            (Quantity::Children, self.children().len() as u64),
        ]
    }

    /// Names what there is most of, for a count that has grown.
    pub fn describe(&self, count: Quantity) -> Option<String> {
        let target =
            |link: PathBuf| Some(fs::read_link(link).ok()?.to_string_lossy().split(":[").next()?.to_owned());
        Some(match count {
            Quantity::Threads => format!(
                "threads named {:?}",
                commonest(self.entries("task").iter().filter_map(|task| name(task)))?
            ),
            Quantity::Descriptors => {
                format!("descriptors of {}", commonest(self.entries("fd").into_iter().filter_map(target))?)
            }
            _ => {
                let names =
                    self.children().into_iter().filter_map(|pid| name(&self.path(format!("../{pid}"))));
                format!("child processes named {:?}", commonest(names)?)
            }
        })
    }
}

/// What the machine and the cgroup have room for.
pub(crate) fn available_memory() -> Option<u64> {
    plateau_limits::Available::now().map(|available| available.bytes)
}

fn parent(folder: &Path) -> Option<u32> {
    Stat::from_file(folder.join("stat")).ok()?.ppid.try_into().ok()
}

fn name(folder: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(folder.join("comm")).ok()?).trim_end().into())
}

fn commonest(names: impl Iterator<Item = String>) -> Option<String> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_insert(0) += 1);
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_works_where_proc_has_no_children_and_no_rss_by_kind() {
        let proc = tempfile::tempdir().unwrap();
        let smaps = "1000-2000 r-xp 00000000 00:05 9 /bin/app\nRss: 300 kB\n4000-9000 rw-p 00000000 00:00 0 \nRss: 700 kB\n";
        for (pid, parent) in [(7, 1), (8, 7), (9, 8), (10, 7)] {
            let folder = proc.path().join(pid.to_string());
            fs::create_dir_all(folder.join(format!("task/{pid}"))).unwrap();
            fs::write(folder.join("stat"), format!("{pid} (a) b) S {parent}{}", " 0".repeat(48))).unwrap();
            fs::write(folder.join("status"), "Name:\tapp\nVmSize:\t9000 kB\nVmRSS:\t1000 kB\nThreads:\t1\n")
                .unwrap();
            fs::write(folder.join("smaps"), smaps).unwrap();
        }
        let process = Process::under(proc.path(), 7).unwrap();
        let (status, mut children) = (process.status().unwrap(), process.children());
        children.sort_unstable();
        assert_eq!(
            (status.anonymous_bytes >> 10, status.file_bytes >> 10, children),
            (700, 300, vec![8, 10])
        );
    }
}
