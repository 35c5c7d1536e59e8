//! The prefix cache's second tier, on disk.
//!
//! An entry is written as soon as it is in the prefix cache, so it outlasts a kill as well as an eviction. A step only copies
//! entries to and from a few buffers, and never waits for the thread that has the files. An entry that is evicted before a
//! buffer is free for it is not saved.

mod digest;
mod files;
mod index;
mod restore;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use digest::Digest;
use files::{Action, CHECKSUM_BYTES, Files, Job};
use index::Index;
use plateau_models::{Bytes, TokenId};
use restore::Restore;

use super::cache::{Cache, Holdings, Prefix};
use crate::capacity::{BLOCK_TOKENS, BlockId, CacheKind, Capacity};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Memory};
use crate::options::DiskCacheOptions;
use crate::request::RequestId;

/// Each kind of entry has buffers of about this much together, and of a number within these limits.
const BUFFER_BYTES: usize = 64 << 20;
const FEWEST_BUFFERS: usize = 2;
const MOST_BUFFERS: usize = 16;
/// If the disk gives a request nothing for this long, the request computes its prompt.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long a step that has nothing to compute waits for the disk, so that its caller does not spin.
const IDLE_WAIT: Duration = Duration::from_millis(5);

/// Visits the pieces of memory that an entry of a pool consists of.
pub(crate) type VisitEntry<'a> = &'a mut dyn FnMut(CacheKind, BlockId, &mut dyn FnMut(&mut [u8]));

/// How far a sequence has come with the disk.
pub(crate) struct DiskProgress {
    scope: u64,
    /// How many of its blocks have been offered for saving, and their digest once there are any.
    offered: (usize, Option<Digest>),
    /// Whether it has had what the disk has of its prompt.
    is_restored: bool,
}

impl DiskProgress {
    pub fn new(scope: u64) -> Self {
        Self { scope, offered: (0, None), is_restored: false }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DiskCounters {
    /// Prompt tokens whose keys and values have come back from disk.
    pub restored_tokens: u64,
    /// Entries that have yet to be written. Steps write them, even while no request is running.
    pub unsaved_entries: usize,
    /// Entries that could not be written, or did not read back as they were written.
    pub failures: u64,
}

/// An entry of a pool, as long as its block has this name.
struct Unsaved {
    kind: CacheKind,
    block: BlockId,
    name: Prefix,
    key: Digest,
}

pub(crate) struct DiskCache {
    folder: PathBuf,
    /// `None` in a dry run.
    files: Option<Files>,
    index: Index,
    engine: Digest,
    /// The free ones, for each kind.
    buffers: [Vec<Buffer<u8>>; CacheKind::ALL.len()],
    unsaved: VecDeque<Unsaved>,
    writes_under_way: usize,
    restore: Option<Restore>,
    restores: u64,
    /// The request whose restore has ended, until it has been told.
    restored: Option<RequestId>,
    counters: DiskCounters,
}

impl DiskCache {
    /// `entry_bytes` is `None` for a kind that the model lacks.
    pub fn new(
        memory: &mut Memory,
        options: &DiskCacheOptions,
        capacity: &Capacity,
        entry_bytes: impl Fn(CacheKind) -> Option<usize>,
    ) -> Result<Self> {
        // Writing past this limit would kill the process.
        let largest_file = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        let index = Index::new(memory, options.size.0.min(largest_file.unwrap_or(u64::MAX)))?;
        let mut buffers = CacheKind::ALL.map(|_| Vec::new());
        for (kind, bytes) in
            CacheKind::ALL.into_iter().filter_map(|kind| Some((kind, entry_bytes(kind)? + CHECKSUM_BYTES)))
        {
            if 2 * bytes as u64 > index.ring_bytes {
                return Err(Error::SmallDiskCache { size: options.size, entry: Bytes(bytes as u64) });
            }
            let count = (BUFFER_BYTES / bytes).clamp(FEWEST_BUFFERS, MOST_BUFFERS);
            buffers[kind as usize] =
                (0..count).map(|_| memory.scratch("disk cache's buffer", bytes)).collect::<Result<_>>()?;
        }
        let entries = capacity.blocks + capacity.window_blocks + capacity.checkpoints.unwrap_or(0);
        Ok(Self {
            folder: options.folder.clone(),
            files: None,
            index,
            engine: Digest::zeroed(),
            buffers,
            unsaved: VecDeque::with_capacity(if memory.dry_run { 0 } else { entries }),
            writes_under_way: 0,
            restore: None,
            restores: 0,
            restored: None,
            counters: DiskCounters::default(),
        })
    }

    /// `engine` describes all that the bytes of an entry depend on, besides its tokens and its scope.
    pub fn open(&mut self, engine: &str) -> Result<()> {
        let files = Files::open(&self.folder, &mut self.index, CacheKind::ALL.len() * MOST_BUFFERS);
        self.files = Some(files.map_err(|cause| Error::DiskCache { folder: self.folder.clone(), cause })?);
        self.engine = Digest::zeroed().and(engine.as_bytes());
        Ok(())
    }

    pub fn counters(&self) -> DiskCounters {
        DiskCounters { unsaved_entries: self.unsaved.len() + self.writes_under_way, ..self.counters }
    }

    fn root(&self, progress: &DiskProgress) -> Digest {
        self.engine.and(&progress.scope.to_le_bytes())
    }

    /// Notes the entries of the blocks that a sequence has computed or skipped since the last time.
    pub fn offer(
        &mut self,
        progress: &mut DiskProgress,
        own: &Holdings,
        tokens: &[TokenId],
        cache: &mut Cache,
    ) {
        for block in progress.offered.0..own.published.map_or(0, |(blocks, _)| blocks) {
            let tokens = &tokens[block * BLOCK_TOKENS..];
            let digest = progress.offered.1.unwrap_or_else(|| self.root(progress)).and_block(tokens);
            progress.offered = (block + 1, Some(digest));
            let in_history = (own.history[block], cache.history.name_of(own.history[block]));
            for kind in CacheKind::ALL {
                let entry = match kind {
                    CacheKind::History => Some(in_history),
                    _ => cache.pool(kind).and_then(|pool| pool.find(in_history.1, tokens)),
                };
                if let Some(((block, name), key)) = entry.map(|entry| (entry, digest.key(kind)))
                    && !self.index.is_fresh(key)
                {
                    // If it is full, most of the oldest have left their pools.
                    if self.unsaved.len() == self.unsaved.capacity() {
                        self.unsaved.pop_front();
                    }
                    self.unsaved.push_back(Unsaved { kind, block, name, key });
                }
            }
        }
    }

    /// Whether a request that could start should wait for more of its prompt to come from disk. `tokens` are those that it may skip.
    pub fn holds_back(
        &mut self,
        request: RequestId,
        progress: &mut DiskProgress,
        own: &Holdings,
        tokens: &[TokenId],
        cache: &mut Cache,
    ) -> bool {
        progress.is_restored |= self.restored.take_if(|restored| *restored == request).is_some();
        let Some((first, name)) = own.published.filter(|_| !progress.is_restored) else { return false };
        if self.restoring() == Some(request) {
            return true;
        }
        let digest =
            tokens.chunks_exact(BLOCK_TOKENS).take(first).fold(self.root(progress), Digest::and_block);
        let plan = Restore::plan((request, self.restores), tokens, (first, name, digest), cache, &self.index);
        progress.is_restored = plan.is_none();
        // One is restored at a time, and the others wait for their turn.
        if plan.is_some() && self.restore.is_none() {
            (self.restore, self.restores) = (plan, self.restores + 1);
        }
        !progress.is_restored
    }

    pub fn restoring(&self) -> Option<RequestId> {
        self.restore.as_ref().map(|restore| restore.request)
    }

    /// Takes in what the thread has done, and gives it more to do. `tokens` are those of the request that is being restored, unless
    /// that has been cancelled.
    pub fn exchange(&mut self, tokens: Option<&[TokenId]>, cache: &mut Cache, visit: VisitEntry) {
        self.restore.take_if(|_| tokens.is_none());
        let tokens = tokens.unwrap_or_default();
        while let Some(job) = self.files.as_ref().and_then(Files::finished) {
            if job.has_failed {
                self.index.forget(job.record.key);
                self.counters.failures += 1;
            }
            match job.action {
                Action::Write { .. } => self.writes_under_way -= 1,
                Action::Read { restore, block }
                    if self.restore.as_ref().is_some_and(|own| own.number == restore) =>
                {
                    if self.put_in_pool(&job, block, tokens, cache, visit).is_none() {
                        self.end_restore();
                    }
                }
                Action::Read { .. } => {}
            }
            self.buffers[job.kind as usize].push(job.buffer);
        }
        if self.restore.is_some() && self.start_reads(tokens, cache).is_none() {
            self.end_restore();
        }
        // A request is waiting for the reads, so they get the buffers.
        if self.restore.is_none() {
            self.start_writes(cache, visit);
        }
    }

    /// For a step that has computed nothing.
    pub fn wait(&self) {
        let is_busy = self.restore.is_some() || self.writes_under_way > 0;
        self.files.iter().filter(|_| is_busy).for_each(|files| files.wait(IDLE_WAIT));
    }

    fn end_restore(&mut self) {
        self.restored = self.restore.take().map(|restore| restore.request);
    }

    /// `None` if the restore cannot go on.
    fn put_in_pool(
        &mut self,
        job: &Job,
        block: usize,
        tokens: &[TokenId],
        cache: &mut Cache,
        visit: VisitEntry,
    ) -> Option<()> {
        let restore = self.restore.as_mut().filter(|_| !job.has_failed)?;
        (restore.reads_under_way, restore.last_progress) = (restore.reads_under_way - 1, Instant::now());
        let name = restore.name_for(block, job.kind, tokens, cache)?;
        let (pool, mut unread) = (cache.pool(job.kind)?, &job.buffer[..]);
        let place = pool.allocate()?;
        visit(job.kind, place, &mut |piece| {
            piece.copy_from_slice(unread.split_off(..piece.len()).expect("it has the entry's size"))
        });
        let (place, _) = pool.publish(place, name, &tokens[block * BLOCK_TOKENS..]);
        pool.release(place);
        self.counters.restored_tokens += if job.kind == CacheKind::History { BLOCK_TOKENS as u64 } else { 0 };
        Some(())
    }

    /// `None` if the restore is complete, or is given up.
    fn start_reads(&mut self, tokens: &[TokenId], cache: &Cache) -> Option<()> {
        let (restore, files) = (self.restore.as_mut()?, self.files.as_ref()?);
        while let Some((block, kind, key)) = restore.next_entry(tokens, cache) {
            let record = self.index.find(key)?;
            let Some(buffer) = self.buffers[kind as usize].pop() else { break };
            let action = Action::Read { restore: restore.number, block };
            files.start(Job { action, kind, record, buffer, has_failed: false });
            restore.reads_under_way += 1;
            restore.advance(tokens);
        }
        let is_complete = restore.reads_under_way == 0 && restore.next_entry(tokens, cache).is_none();
        (!is_complete && restore.last_progress.elapsed() < PATIENCE).then_some(())
    }

    fn start_writes(&mut self, cache: &mut Cache, visit: VisitEntry) {
        let Self { files: Some(files), index, buffers, unsaved, writes_under_way, .. } = self else { return };
        unsaved.retain(|&Unsaved { kind, block, name, key }| {
            if cache.pool(kind).is_none_or(|pool| pool.name_of(block) != name) || index.is_fresh(key) {
                return false;
            }
            let Some(mut buffer) = buffers[kind as usize].pop() else { return true };
            let mut unwritten = &mut buffer[..];
            visit(kind, block, &mut |piece| {
                unwritten
                    .split_off_mut(..piece.len())
                    .expect("it has the entry's size")
                    .copy_from_slice(piece)
            });
            let (slot, record) = index.append(key, buffer.len() as u64);
            files.start(Job { action: Action::Write { slot }, kind, record, buffer, has_failed: false });
            *writes_under_way += 1;
            false
        });
    }
}
