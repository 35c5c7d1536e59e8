//! The script that Node.js loads, and asking it.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Deserialize;
use tempfile::TempDir;

use super::snapshot::{Scripts, Snapshot};

/// A private folder with the agent, in which each process makes its socket.
pub(crate) struct Agent {
    folder: TempDir,
}

impl Agent {
    pub fn install() -> io::Result<Self> {
        let temporary = std::env::temp_dir().canonicalize()?;
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let agent = Self {
            folder: tempfile::Builder::new().prefix("plateau-").permissions(private).tempdir_in(temporary)?,
        };
        std::fs::write(agent.script(), include_str!("agent.js")).map(|()| agent)
    }

    pub fn script(&self) -> PathBuf {
        self.folder.path().join("agent.cjs")
    }

    pub fn socket(&self, pid: u32) -> PathBuf {
        self.folder.path().join(pid.to_string())
    }
}

#[derive(Deserialize)]
pub(super) struct Call {
    /// An index of an earlier one.
    pub caller: Option<usize>,
    pub function: String,
    pub file: String,
    /// Where the function begins, which is all that V8 records.
    pub line: u32,
    script: u64,
}

/// The samples that are live after a full collection.
#[derive(Deserialize)]
pub(super) struct Profile {
    pub frames: Vec<Call>,
    /// Each with its number, the index of its innermost frame, and the bytes that it stands for.
    pub samples: Vec<(u64, usize, u64)>,
    pub last_sample: u64,
    pub heap_bytes: u64,
    pub has_workers: bool,
}

pub(super) enum Request {
    Samples,
    FirstSnapshot,
    /// Objects with ids above this are new since the first.
    SecondSnapshot(u64),
}

pub(super) struct Reply {
    pub profile: Profile,
    pub snapshot: Option<Snapshot>,
    /// How long the program took over it, and when it had finished.
    pub cost: Duration,
    pub end: Instant,
}

/// Blocks until the program's main thread runs JavaScript or waits for events.
pub(super) fn ask(socket: &Path, request: Request) -> Option<Reply> {
    let (mut stream, began, mut bytes) = (UnixStream::connect(socket).ok()?, Instant::now(), Vec::new());
    let words = match request {
        Request::Samples => "samples",
        Request::FirstSnapshot => "first snapshot",
        Request::SecondSnapshot(_) => "second snapshot",
    };
    stream.write_all(words.as_bytes()).ok()?;
    stream.read_to_end(&mut bytes).ok()?;
    let (end, (rest, line)) = (Instant::now(), bytes.split_at(memchr::memrchr(b'\n', &bytes)?));
    let profile: Profile = serde_json::from_slice(line).ok()?;
    let snapshot = match request {
        Request::Samples => None,
        Request::FirstSnapshot => Snapshot::first(rest),
        // One that cannot be read ends the pair all the same.
        Request::SecondSnapshot(last_id) => {
            Snapshot::second(rest, last_id, &scripts(&profile)).or(Some(Snapshot::Second(Vec::new())))
        }
    };
    Some(Reply { profile, snapshot, cost: end - began, end })
}

fn scripts(profile: &Profile) -> Scripts {
    let files = HashMap::from_iter(profile.frames.iter().map(|frame| (frame.script, frame.file.clone())));
    let on_disk =
        BTreeSet::from_iter(files.values().filter(|file| file.starts_with('/') && !file.ends_with(".json")));
    let sources = on_disk.into_iter().filter_map(|file| std::fs::read_to_string(file).ok());
    let mut names = std::collections::HashSet::new();
    for source in sources {
        let words = source.split(|letter: char| !letter.is_alphanumeric() && !"_$#".contains(letter));
        names.extend(words.map(String::from));
    }
    Scripts { files, names }
}
