//! What /proc says about a process, this one or another.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::diagnose::{Gauge, Key};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Status {
    /// Resident or swapped out, since swapping would hide growth.
    pub anonymous_bytes: u64,
    pub file_bytes: u64,
    pub rss_bytes: u64,
    pub peak_rss_bytes: u64,
    pub address_space_bytes: u64,
    pub threads: u64,
}

/// One entry of smaps.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub addresses: Range<usize>,
    pub permissions: String,
    pub offset: u64,
    /// A path, a name such as `[stack]`, or nothing.
    pub name: String,
    pub rss_bytes: u64,
}

impl Mapping {
    pub fn is_file(&self) -> bool {
        self.name.starts_with('/') && !self.name.starts_with("/dev/zero")
    }
}

pub(crate) struct Process {
    folder: PathBuf,
    status: File,
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let folder = PathBuf::from(format!("/proc/{pid}"));
        Ok(Self { status: File::open(folder.join("status"))?, folder })
    }

    /// It allocates nothing. `None` once the process has ended.
    pub fn status(&self) -> Option<Status> {
        let mut buffer = [0; 8192];
        let length = self.status.read_at(&mut buffer, 0).ok()?;
        let mut status = Status::default();
        // The first line is the program's name, which need not be text.
        for line in buffer[..length].split(|byte| *byte == b'\n').filter_map(|line| str::from_utf8(line).ok())
        {
            let (field, unit) = match line.split_once(':').map(|(name, _)| name) {
                Some("RssAnon" | "VmSwap") => (&mut status.anonymous_bytes, 1024),
                Some("RssFile") => (&mut status.file_bytes, 1024),
                Some("VmRSS") => (&mut status.rss_bytes, 1024),
                Some("VmHWM") => (&mut status.peak_rss_bytes, 1024),
                Some("VmSize") => (&mut status.address_space_bytes, 1024),
                Some("Threads") => (&mut status.threads, 1),
                _ => continue,
            };
            *field += unit * second_word(line)?;
        }
        (status.address_space_bytes > 0).then_some(status)
    }

    /// The number of open descriptors.
    pub fn descriptors(&self) -> Option<u64> {
        Some(self.entries("fd")?.len() as u64)
    }

    pub fn parent(&self) -> Option<u32> {
        self.stat_field(4)?.try_into().ok()
    }

    pub fn is_older_than_a_second(&self) -> bool {
        const TICKS_PER_SECOND: f64 = 100.0;
        let uptime = || fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse::<f64>().ok();
        uptime()
            .zip(self.stat_field(22))
            .is_some_and(|(now, start)| now - start as f64 / TICKS_PER_SECOND > 1.0)
    }

    /// Numbered as in proc(5). The second field is a name in brackets, which may hold anything.
    fn stat_field(&self, number: usize) -> Option<u64> {
        let stat = fs::read(self.folder.join("stat")).ok()?;
        String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
    }

    pub fn children(&self) -> Vec<u32> {
        let lists = self
            .entries("task")
            .into_iter()
            .flatten()
            .filter_map(|task| fs::read_to_string(task.join("children")).ok());
        lists
            .flat_map(|list| list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect::<Vec<_>>())
            .collect()
    }

    pub fn counts(&self, status: &Status) -> [(Gauge, i64); 3] {
        [
            (Gauge::Threads, status.threads as i64),
            (Gauge::Descriptors, self.descriptors().unwrap_or(0) as i64),
            (Gauge::Children, self.children().len() as i64),
        ]
    }

    /// Names what there is most of, for a gauge that has grown.
    pub fn describe(&self, key: Key) -> Option<String> {
        let Key::Gauge(gauge) = key else { return None };
        let target =
            |link: PathBuf| Some(fs::read_link(link).ok()?.to_string_lossy().split(":[").next()?.to_owned());
        let child = |pid: u32| name(format!("/proc/{pid}").into());
        Some(match gauge {
            Gauge::Threads => {
                format!("threads named {:?}", commonest(self.entries("task")?.into_iter().filter_map(name))?)
            }
            Gauge::Descriptors => {
                format!("descriptors of {}", commonest(self.entries("fd")?.into_iter().filter_map(target))?)
            }
            Gauge::Children => format!(
                "child processes named {:?}",
                commonest(self.children().into_iter().filter_map(child))?
            ),
            Gauge::OtherMappings | Gauge::Anonymous => {
                let mappings =
                    self.mappings(true).ok()?.into_iter().filter(|mapping| !mapping.name.starts_with('/'));
                let Mapping { addresses, name, .. } = mappings.max_by_key(|mapping| mapping.rss_bytes)?;
                format!(
                    "anonymous memory; the largest region is {name}{}{addresses:#x?}",
                    if name.is_empty() { "" } else { " " }
                )
            }
        })
    }

    /// With `measure`, the kernel walks the page tables to fill in each mapping's RSS.
    pub fn mappings(&self, measure: bool) -> io::Result<Vec<Mapping>> {
        let text = fs::read(self.folder.join(if measure { "smaps" } else { "maps" }))?;
        let mut mappings: Vec<Mapping> = Vec::new();
        for line in String::from_utf8_lossy(&text).lines() {
            match (parse_mapping(line), mappings.last_mut()) {
                (Some(mapping), _) => mappings.push(mapping),
                (None, Some(last)) if line.starts_with("Rss:") => {
                    last.rss_bytes = 1024 * second_word(line).unwrap_or(0)
                }
                _ => {}
            }
        }
        Ok(mappings)
    }

    fn entries(&self, folder: &str) -> Option<Vec<PathBuf>> {
        Some(fs::read_dir(self.folder.join(folder)).ok()?.flatten().map(|entry| entry.path()).collect())
    }
}

/// What the machine and the cgroup have room for.
pub(crate) fn available_memory() -> Option<u64> {
    plateau_limits::Available::now().map(|available| available.bytes)
}

fn second_word(line: &str) -> Option<u64> {
    line.split_whitespace().nth(1)?.parse().ok()
}

fn parse_mapping(line: &str) -> Option<Mapping> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    Some(Mapping {
        addresses: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        permissions: fields.next()?.into(),
        offset: u64::from_str_radix(fields.next()?, 16).ok()?,
        name: fields.nth(2).unwrap_or_default().trim_start().into(),
        rss_bytes: 0,
    })
}

fn name(folder: PathBuf) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(folder.join("comm")).ok()?).trim_end().into())
}

fn commonest(names: impl Iterator<Item = String>) -> Option<String> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_insert(0) += 1);
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(name, _)| name)
}
