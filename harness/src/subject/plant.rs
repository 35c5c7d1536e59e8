//! Real faults, planted around a subject so that anyone can see each check fail.
//! The hunt sees only a [`Subject`], and never learns what is inside.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::hint::black_box;
use std::path::Path;

use memmap2::{Mmap, MmapMut};

use super::{Error, Holding, KvPool, Progress, Request, Subject};
use crate::judge::Cause;

/// The KV blocks that a planted leak takes at most. The pool needs this many to spare.
pub const SPARE_BLOCKS: usize = 32;
const PAGE: usize = 4096;

enum Fault<S> {
    Leak,
    GrowingCache(HashMap<u64, Vec<u8>>),
    MappingLeak,
    ResourceLeak,
    /// A way to take a block from the subject's pool, and how many it has taken.
    KvLeak(fn(&mut S), usize),
    BoundedCache(VecDeque<(u64, Vec<u8>)>),
    HighWater(Vec<f32>),
    FirstTouch(MmapMut),
    AllocatorRetention,
    PageCache(Mmap),
}

pub struct Planted<S> {
    subject: S,
    faults: Vec<Fault<S>>,
    requests: usize,
}

impl<S: Subject + 'static> Planted<S> {
    /// With no causes it is the subject itself. `take_block` is how a KV block is lost, if the subject has a pool.
    pub fn around(
        subject: S,
        causes: &[Cause],
        model: &Path,
        take_block: Option<fn(&mut S)>,
    ) -> Result<Box<dyn Subject>, Error> {
        if causes.is_empty() {
            return Ok(Box::new(subject));
        }
        let fault = |cause: &Cause| -> Result<_, Error> {
            Ok(match cause {
                Cause::Leak => Fault::Leak,
                Cause::GrowingCache => Fault::GrowingCache(HashMap::new()),
                Cause::MappingLeak => Fault::MappingLeak,
                Cause::ResourceLeak => Fault::ResourceLeak,
                Cause::KvLeak => {
                    Fault::KvLeak(take_block.ok_or("this backend has no KV pool to leak from")?, 0)
                }
                Cause::BoundedCache => Fault::BoundedCache(VecDeque::with_capacity(24)),
                Cause::HighWater => Fault::HighWater(Vec::new()),
                Cause::FirstTouch => Fault::FirstTouch(MmapMut::map_anon(16 << 20)?),
                Cause::AllocatorRetention => Fault::AllocatorRetention,
                // SAFETY: the mapping is only read, and models are never changed in place.
                Cause::PageCache => Fault::PageCache(unsafe { Mmap::map(&File::open(model)?) }?),
                Cause::FailingRequests
                | Cause::GpuLeak
                | Cause::Kept
                | Cause::Garbage
                | Cause::CopyOnWrite => {
                    Err("only a cause of growth in this process's memory can be planted")?
                }
            })
        };
        Ok(Box::new(Self {
            subject,
            faults: causes.iter().map(fault).collect::<Result<_, _>>()?,
            requests: 0,
        }))
    }
}

impl<S: Subject> Subject for Planted<S> {
    fn submit(&mut self, request: &Request) -> Result<(), Error> {
        let mut hasher = DefaultHasher::new();
        request.prompt.hash(&mut hasher);
        let (key, nth) = (hasher.finish(), self.requests);
        self.requests += 1;
        for fault in &mut self.faults {
            match fault {
                Fault::GrowingCache(entries) => _ = entries.entry(key).or_insert_with(|| vec![1; 2048]),
                Fault::BoundedCache(entries) if entries.iter().all(|entry| entry.0 != key) => {
                    entries.truncate(entries.capacity() - 1);
                    entries.push_front((key, vec![1; 16 << 10]));
                }
                Fault::MappingLeak => {
                    let mut mapping = MmapMut::map_anon(2 * PAGE)?;
                    mapping.fill(1);
                    std::mem::forget(mapping);
                }
                Fault::ResourceLeak if nth.is_multiple_of(4) => std::mem::forget(File::open("/dev/null")?),
                Fault::KvLeak(take, taken) if *taken < SPARE_BLOCKS => {
                    take(&mut self.subject);
                    *taken += 1;
                }
                // A ring that was reserved at start-up, and is written for the first time as it goes round.
                Fault::FirstTouch(ring) => ring
                    .chunks_mut(4 << 20)
                    .nth(nth % 4)
                    .into_iter()
                    .flatten()
                    .step_by(PAGE)
                    .for_each(|b| *b = 1),
                Fault::AllocatorRetention if nth.is_multiple_of(4) => {
                    drop(black_box((0..256).map(|_| vec![1u8; 64 << 10]).collect::<Vec<_>>()));
                }
                Fault::PageCache(file) => {
                    let part =
                        file.chunks(file.len().div_ceil(4).min(16 << 20)).nth(nth % 4).unwrap_or_default();
                    black_box(part.iter().step_by(PAGE).max());
                }
                _ => {}
            }
        }
        self.subject.submit(request)
    }

    fn step(&mut self, progress: &mut Progress) -> Result<(), Error> {
        self.subject.step(progress)?;
        let batch = progress.tokens();
        for fault in &mut self.faults {
            match fault {
                Fault::Leak => _ = black_box(Box::leak(Box::new([1u8; 64]))),
                Fault::HighWater(logits) if logits.len() < batch * 512 => logits.resize(batch * 512, 1.0),
                _ => {}
            }
        }
        Ok(())
    }

    fn cancel(&mut self, id: u64) {
        self.subject.cancel(id);
    }

    fn kv_pool(&self) -> Option<KvPool> {
        self.subject.kv_pool()
    }

    fn tokens_from_disk(&self) -> Option<u64> {
        self.subject.tokens_from_disk()
    }

    fn holdings(&self) -> Vec<Holding> {
        self.subject.holdings()
    }

    fn gpu_holdings(&self) -> Vec<Holding> {
        self.subject.gpu_holdings()
    }
}
