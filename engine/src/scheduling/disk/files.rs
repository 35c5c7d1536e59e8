//! The cache's two files, and the thread that reads and writes them. It allocates nothing once it has started.
//!
//! Nothing is synced. Each entry ends with a checksum of itself and its key, so whatever a crash or a stranger has left is a miss.

use std::collections::VecDeque;
use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, Barrier, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::index::{Index, Record};
use crate::capacity::CacheKind;
use crate::memory::Buffer;

pub(super) const CHECKSUM_BYTES: usize = size_of::<u64>();
const UNPOISONED: &str = "nothing panics under the lock";

pub(super) enum Action {
    /// With the slot of its record.
    Write { slot: usize },
    /// For this block of the restore that has this number.
    Read { restore: u64, block: usize },
}

pub(super) struct Job {
    pub action: Action,
    pub kind: CacheKind,
    pub record: Record,
    /// An entry and its checksum.
    pub buffer: Buffer<u8>,
    pub has_failed: bool,
}

struct Queues {
    waiting: VecDeque<Job>,
    done: VecDeque<Job>,
    is_closed: bool,
}

struct Shared {
    queues: Mutex<Queues>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().expect(UNPOISONED)
    }
}

/// Jobs are done in order, so an entry can be read as soon as its write has been asked for.
pub(super) struct Files {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Files {
    /// Fills the index from the folder. No more than `most_jobs` are under way at once.
    pub fn open(folder: &Path, index: &mut Index, most_jobs: usize) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let records = open_private(&folder.join("prefix-cache.index"))?;
        records.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => {
                io::Error::other("another engine is using it; give each a folder of its own")
            }
            TryLockError::Error(cause) => cause,
        })?;
        let entries = open_private(&folder.join("prefix-cache.entries"))?;
        let mut unread: &mut [u8] = bytemuck::cast_slice_mut(&mut index.records);
        for (file, most_bytes) in [(&records, unread.len() as u64), (&entries, index.ring_bytes)] {
            file.set_len(file.metadata()?.len().min(most_bytes))?;
        }
        io::copy(&mut (&records).take(unread.len() as u64), &mut unread)?;
        index.adopt_records();

        let [waiting, done] = [(); 2].map(|()| VecDeque::with_capacity(most_jobs));
        let shared = Arc::new(Shared {
            queues: Mutex::new(Queues { waiting, done, is_closed: false }),
            changed: Condvar::new(),
        });
        // A thread allocates as it starts, which must not happen during a step.
        let started = Arc::new(Barrier::new(2));
        let (own, has_started) = (shared.clone(), started.clone());
        let thread = std::thread::Builder::new().name("plateau-disk".into()).spawn(move || {
            has_started.wait();
            serve(&own, &records, &entries);
        })?;
        started.wait();
        Ok(Self { shared, thread: Some(thread) })
    }

    pub fn start(&self, job: Job) {
        self.shared.lock().waiting.push_back(job);
        self.shared.changed.notify_all();
    }

    pub fn finished(&self) -> Option<Job> {
        self.shared.lock().done.pop_front()
    }

    /// Until a job has finished, or the time has passed.
    pub fn wait(&self, time: Duration) {
        drop(
            self.shared.changed.wait_timeout_while(self.shared.lock(), time, |queues| queues.done.is_empty()),
        );
    }
}

impl Drop for Files {
    /// It finishes the jobs that it has, and gives up the folder.
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.changed.notify_all();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Keys and values give away the text that they were computed from.
fn open_private(path: &Path) -> io::Result<File> {
    let no_link = rustix::fs::OFlags::NOFOLLOW.bits() as i32;
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .custom_flags(no_link)
        .open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("{} is not a plain file of this user's", path.display())));
    }
    file.set_permissions(Permissions::from_mode(0o600)).map(|()| file)
}

fn serve(shared: &Shared, records: &File, entries: &File) {
    loop {
        let is_idle = |queues: &mut Queues| queues.waiting.is_empty() && !queues.is_closed;
        let next = shared.changed.wait_while(shared.lock(), is_idle).expect(UNPOISONED).waiting.pop_front();
        let Some(mut job) = next else { return };
        job.has_failed = run(&mut job, records, entries).is_none();
        shared.lock().done.push_back(job);
        shared.changed.notify_all();
    }
}

fn run(Job { action, record, buffer, .. }: &mut Job, records: &File, entries: &File) -> Option<()> {
    let length = buffer.len() - CHECKSUM_BYTES;
    let checksum = |buffer: &[u8]| xxh3_64_with_seed(&buffer[..length], record.key.short()).to_le_bytes();
    match *action {
        Action::Write { slot } => {
            let checksum = checksum(buffer);
            buffer[length..].copy_from_slice(&checksum);
            entries.write_all_at(buffer, record.offset()).ok()?;
            records.write_all_at(bytemuck::bytes_of(record), (slot * size_of::<Record>()) as u64).ok()
        }
        Action::Read { .. } => {
            entries.read_exact_at(buffer, record.offset()).ok()?;
            (buffer[length..] == checksum(buffer)).then_some(())
        }
    }
}
