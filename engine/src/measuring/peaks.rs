//! What this machine can do at best, measured with loops that do nothing else.
#![allow(clippy::needless_range_loop, reason = "tiles index arrays of registers by constant bounds")]

use std::hint::black_box;
use std::time::Instant;

use super::cost::Cost;
use crate::device::Device;
use crate::error::Result;
use crate::kernels::{Kernels, TILE};
use crate::memory::Memory;
use crate::options::Options;
use crate::running::cuda;
use crate::running::profile::Op;
use crate::simd::{Isa, Kernel, LANES, Simd, prefetch};
use plateau_limits::Available;

/// Several times the last-level cache that a core can reach.
const STREAM_BYTES: usize = 512 << 20;
const ITERATIONS: usize = 1 << 20;
const TRIES: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Peaks {
    /// Multiply-accumulates a second, with the instructions that q8_0 products use.
    pub matmul_macs: f64,
    /// The same with 16-bit operands, as attention has.
    pub attention_macs: f64,
    /// Bytes read from memory a second.
    pub memory_bytes: f64,
}

impl Peaks {
    /// Of the device and the threads that an engine with these options would use.
    pub fn of(options: &Options) -> Result<Self> {
        match options.device {
            Device::Cpu => Self::measure(options.isa, options.threads),
            Device::Cuda(number) => cuda::measure_peaks(number).map(|gpu| Self {
                matmul_macs: gpu.matmul_macs,
                attention_macs: gpu.attention_macs,
                memory_bytes: gpu.memory_bytes,
            }),
        }
    }

    /// Of the CPU. It takes a fraction of a second, and up to 512 MiB meanwhile.
    pub fn measure(isa: Isa, threads: usize) -> Result<Self> {
        let Kernels { cpu, mut pool } = Kernels::new(isa, threads)?;
        let mut best = |amount: usize, job: &(dyn Fn(usize) + Sync)| {
            let rate = |_| {
                let start = Instant::now();
                pool.run(threads, |task, _| job(task));
                amount as f64 / start.elapsed().as_secs_f64()
            };
            (0..TRIES).map(rate).fold(0.0, f64::max)
        };
        let products = threads * ITERATIONS * TILE * LANES * if isa == Isa::Avx512Vnni { 2 } else { 1 };
        let attention_macs = best(2 * products, &|_| cpu.run(Dots::<false>));
        let matmul_macs =
            best(if isa.has_narrow_sums() { 8 } else { 4 } * products, &|_| cpu.run(Dots::<true>));
        let bytes =
            Available::now().map_or(STREAM_BYTES, |available| STREAM_BYTES.min(available.bytes as usize / 2));
        let stream = Memory::new(false)
            .scratch::<[f32; LANES]>("bandwidth test", bytes / size_of::<[f32; LANES]>())?;
        let share = stream.len() / threads;
        let in_streams = best(bytes, &|task| cpu.run(ReadStreams(&stream[task * share..][..share])));
        let in_sequence = best(bytes, &|task| cpu.run(ReadSequence(&stream[task * share..][..share])));
        Ok(Self { matmul_macs, attention_macs, memory_bytes: in_streams.max(in_sequence) })
    }

    /// The least time that compute alone, and memory alone, would take for this cost.
    pub fn seconds(&self, op: Op, cost: &Cost) -> [f64; 2] {
        [
            cost.macs / if op == Op::Attention { self.attention_macs } else { self.matmul_macs },
            cost.bytes / self.memory_bytes,
        ]
    }
}

impl std::fmt::Display for Peaks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [matmul, attention, memory] =
            [self.matmul_macs, self.attention_macs, self.memory_bytes].map(|rate| rate / 1e9);
        write!(f, "products {matmul:.0} GMAC/s, attention {attention:.0} GMAC/s, memory {memory:.1} GB/s")
    }
}

/// Twelve registers of independent sums.
struct Dots<const QUADS: bool>;

impl<const QUADS: bool> Kernel for Dots<QUADS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (a, b) = (s.splat_int(black_box(1)), s.splat_int(black_box(2)));
        let mut sums = black_box([[a; 2]; TILE]);
        for _ in 0..ITERATIONS {
            for row in 0..TILE {
                for w in 0..if S::WIDE { 2 } else { 1 } {
                    let sum = sums[row][w];
                    // Unless each sum is an operand too, the compiler replaces the portable loop by one product.
                    let a = if S::IS_NATIVE { a } else { sum };
                    sums[row][w] = match (QUADS, S::HAS_NARROW_SUMS) {
                        (true, true) => {
                            s.dot_pairs(sum, s.dot_narrow(Some(s.dot_narrow(None, a, a)), a, a), a)
                        }
                        (true, false) => s.dot_quads(sum, a, b),
                        (false, _) => s.dot_pairs(sum, a, b),
                    };
                }
            }
        }
        for row in 0..TILE {
            black_box([s.store(s.to_float(sums[row][0])), s.store(s.to_float(sums[row][1]))]);
        }
    }
}

/// Reads eight streams at once, which an Intel core does faster than a single one.
struct ReadStreams<'a>(&'a [[f32; LANES]]);

impl Kernel for ReadStreams<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Streams that are a power of two apart would compete for one set of each cache.
        let (mut sums, length) = ([s.splat(0.0); 4], (self.0.len() / 8).saturating_sub(9));
        for index in 0..length {
            for stream in 0..8 {
                sums[stream % 4] = s.add(sums[stream % 4], s.load(&self.0[stream * length + index]));
            }
        }
        black_box(s.store(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))));
    }
}

/// Reads one stream and prefetches a page ahead, which suits an AMD core.
struct ReadSequence<'a>(&'a [[f32; LANES]]);

impl Kernel for ReadSequence<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut sums = [s.splat(0.0); 4];
        for lines in self.0.as_chunks::<4>().0 {
            for (sum, line) in sums.iter_mut().zip(lines) {
                prefetch(line.as_ptr().cast::<u8>().wrapping_add(4 << 10));
                *sum = s.add(*sum, s.load(line));
            }
        }
        black_box(s.store(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))));
    }
}
