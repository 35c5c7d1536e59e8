//! Mixers with a state of fixed size: a causal convolution, and after it the gated delta rule or Mamba-2's scan.
//!
//! Tokens go through the state one at a time, in `f32`, so no chunking of a prompt changes a bit. Draft tokens go through a
//! copy of it, and leave the state itself as it was.

use std::ops::Range;

use plateau_models::limits::{MAX_CONV_KERNEL, MAX_STATE_KEY_DIM};
use plateau_models::{Recurrent, RecurrentKind};

use super::math::{silu, sum_of_squares};
use super::{Kernels, Rows};
use crate::batch::StateRun;
use crate::error::Result;
use crate::footprint::Purpose;
use crate::memory::{Buffer, Memory, touch};
use crate::simd::{Kernel, LANES, Lanes, Simd};
use crate::threads::Disjoint;

/// Vectors of channels in a task of the convolution.
const CONV_VECTORS: usize = 32;
/// Vectors in a task that copies a state, or makes it resident.
const COPY_VECTORS: usize = 1 << 12;
/// It is added to the squared length of a query or key of the delta rule.
const LENGTH_EPSILON: f32 = 1e-6;

/// The states of all slots. A slot has, for each recurrent layer, the convolution's last inputs and then the heads'
/// matrices. A matrix goes by sixteen values, then by dimension of the key.
pub(crate) struct States {
    data: Buffer<Lanes>,
    pub mixer: Recurrent,
    pub layers: usize,
}

/// A layer's projections of each token. The convolution works in place.
pub(crate) struct RecurrentInputs {
    pub channels: Rows,
    /// Before their activations, for each head. Only the delta rule has strengths.
    pub time_steps: Rows,
    pub strengths: Rows,
}

#[derive(Clone, Copy)]
pub(crate) struct RecurrentWeights<'a> {
    /// By tap, the oldest first, each padded like a row.
    pub taps: &'a [Lanes],
    /// Each of these is empty if the mixer has none.
    pub conv_bias: &'a [Lanes],
    pub decay_rates: &'a [f32],
    pub skips: &'a [f32],
}

impl States {
    pub fn new(memory: &mut Memory, mixer: Recurrent, layers: usize, slots: usize) -> Result<Self> {
        let data = memory.untouched(
            "recurrent states",
            Purpose::KvCache,
            slots * layers * mixer.state_len() / LANES,
        )?;
        Ok(Self { data, mixer, layers })
    }

    pub fn slot_bytes(&self) -> usize {
        self.slot_vectors() * size_of::<Lanes>()
    }

    pub fn slot(&mut self, slot: usize) -> &mut [u8] {
        let size = self.slot_vectors();
        bytemuck::cast_slice_mut(&mut self.data[slot * size..][..size])
    }

    fn slot_vectors(&self) -> usize {
        self.layers * self.mixer.state_len() / LANES
    }
}

impl RecurrentInputs {
    pub fn new(memory: &mut Memory, name: &str, mixer: Recurrent, rows: usize) -> Result<Self> {
        Ok(Self {
            channels: Rows::new(memory, name, rows, mixer.conv_dim())?,
            time_steps: Rows::new(memory, name, rows, mixer.heads)?,
            strengths: Rows::new(memory, name, rows, mixer.heads)?,
        })
    }

    /// Copies some `rows` of `source` to its own from `first` on.
    pub fn copy_from(&mut self, first: usize, source: &Self, rows: Range<usize>) {
        for (to, from) in (first..).zip(rows) {
            self.channels.row_mut(to).copy_from_slice(source.channels.row(from));
            self.time_steps.row_mut(to).copy_from_slice(source.time_steps.row(from));
            self.strengths.row_mut(to).copy_from_slice(source.strengths.row(from));
        }
    }
}

impl Kernels {
    pub fn make_states_resident(&mut self, states: &mut States) {
        self.pool.run_chunks(&mut states.data, COPY_VECTORS, |_, part| touch(bytemuck::cast_slice_mut(part)));
    }

    pub fn copy_state(&mut self, states: &mut States, from: usize, to: usize) {
        let size = states.slot_vectors();
        let slots = states.data.get_disjoint_mut([from, to].map(|slot| slot * size..(slot + 1) * size));
        let [source, target] = slots.expect("two different slots");
        self.pool.run_chunks(target, COPY_VECTORS, |index, part| {
            part.copy_from_slice(&source[index * COPY_VECTORS..][..part.len()]);
        });
    }

    /// Takes each run of rows through its slot's state in the recurrent layer `layer`, counted among those alone.
    pub fn recur(
        &mut self,
        runs: &[StateRun],
        (states, layer): (&mut States, usize),
        weights: RecurrentWeights,
        inputs: &mut RecurrentInputs,
        out: &mut Rows,
    ) {
        let (cpu, mixer, slot_vectors) = (self.cpu, states.mixer, states.slot_vectors());
        let start = |run: &StateRun| run.slot * slot_vectors + layer * mixer.state_len() / LANES;
        let states = &Disjoint::new(&mut states.data);
        out.set_width(mixer.inner_dim);

        let (stride, vectors) = (inputs.channels.stride, mixer.conv_dim() / LANES);
        let (channels, parts) = (&Disjoint::new(&mut inputs.channels.data), vectors.div_ceil(CONV_VECTORS));
        self.pool.run(runs.len() * parts, |task, _| {
            let (run, first) = (&runs[task / parts], task % parts * CONV_VECTORS);
            let (own, taps) = (first..vectors.min(first + CONV_VECTORS), mixer.conv_kernel - 1);
            // SAFETY: each run has a slot of its own, and each of its tasks has other channels.
            let earlier = unsafe { states.slice(start(run) + taps * own.start..start(run) + taps * own.end) };
            cpu.run(Convolve { mixer, run, weights, own, earlier, channels, stride });
        });
        let inputs = &*inputs;
        if mixer.kind == RecurrentKind::Convolution {
            let rows = runs.last().map_or(0, |last| last.rows.end);
            return self.each_row(out, rows, |index, row| row.copy_from_slice(inputs.channels.row(index)));
        }

        let (stride, out) = (out.stride, &Disjoint::new(&mut out.data));
        let size = mixer.key_dim * mixer.value_dim() / LANES;
        self.pool.run(runs.len() * mixer.heads, |task, _| {
            let (run, head) = (&runs[task / mixer.heads], task % mixer.heads);
            let first = start(run) + mixer.conv_state_len() / LANES + head * size;
            // SAFETY: each run has a slot of its own, and each of its tasks has another head.
            let matrix = unsafe { states.slice(first..first + size) };
            cpu.run(Scan { head: Head { mixer, number: head, weights, inputs, out, stride }, run, matrix });
        });
    }
}

struct Convolve<'a> {
    mixer: Recurrent,
    run: &'a StateRun,
    weights: RecurrentWeights<'a>,
    /// Its vectors of each row.
    own: Range<usize>,
    /// For each of them the last inputs, the oldest first.
    earlier: &'a mut [Lanes],
    channels: &'a Disjoint<'a, Lanes>,
    stride: usize,
}

impl Kernel for Convolve<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { mixer, run, weights, own, earlier, channels, stride } = self;
        let past = mixer.conv_kernel - 1;
        let mut copy = None;
        if run.is_start {
            earlier.fill([0.0; LANES]);
        }
        for (rows, are_drafts) in [(run.certain_rows(), false), (run.draft_rows(), true)] {
            if are_drafts && !rows.is_empty() {
                let copy = copy.get_or_insert([[0.0; LANES]; CONV_VECTORS * (MAX_CONV_KERNEL - 1)]);
                copy[..earlier.len()].copy_from_slice(earlier);
            }
            let earlier = copy.as_mut().map_or(&mut *earlier, |copy| &mut copy[..]);
            for row in rows {
                // SAFETY: this task alone has these channels of this row.
                let places = unsafe { channels.slice(row * stride + own.start..row * stride + own.end) };
                for (index, place) in places.iter_mut().enumerate() {
                    let (vector, inputs) = (own.start + index, &mut earlier[index * past..][..past]);
                    let mut sum = s.load(weights.conv_bias.get(vector).unwrap_or(&[0.0; LANES]));
                    for tap in 0..past {
                        sum = s.mul_add(
                            s.load(&inputs[tap]),
                            s.load(&weights.taps[tap * stride + vector]),
                            sum,
                        );
                        inputs[tap] = if tap + 1 < past { inputs[tap + 1] } else { *place };
                    }
                    sum = s.mul_add(s.load(place), s.load(&weights.taps[past * stride + vector]), sum);
                    *place =
                        s.store(if mixer.kind == RecurrentKind::Convolution { sum } else { silu(s, sum) });
                }
            }
        }
    }
}

struct Head<'a> {
    mixer: Recurrent,
    number: usize,
    weights: RecurrentWeights<'a>,
    inputs: &'a RecurrentInputs,
    out: &'a Disjoint<'a, Lanes>,
    stride: usize,
}

/// What one token does to one head.
struct Token<'a> {
    row: usize,
    query: &'a [f32],
    key: &'a [f32],
    /// What makes those two the right length.
    query_scale: f32,
    key_scale: f32,
    values: &'a [Lanes],
    decay: f32,
    strength: f32,
}

struct Scan<'a> {
    head: Head<'a>,
    run: &'a StateRun,
    matrix: &'a mut [Lanes],
}

impl Kernel for Scan<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { head, run, matrix } = self;
        let key_dim = head.mixer.key_dim;
        if run.is_start {
            matrix.fill([0.0; LANES]);
        }
        for row in run.certain_rows() {
            let token = head.token(s, row);
            for (vector, columns) in matrix.chunks_exact_mut(key_dim).enumerate() {
                head.advance(s, &token, vector, columns);
            }
        }
        if run.drafts > 0 {
            let copy = &mut [[0.0; LANES]; MAX_STATE_KEY_DIM][..key_dim];
            for (vector, columns) in matrix.chunks_exact(key_dim).enumerate() {
                copy.copy_from_slice(columns);
                for row in run.draft_rows() {
                    head.advance(s, &head.token(s, row), vector, copy);
                }
            }
        }
    }
}

impl Head<'_> {
    #[inline(always)]
    fn token<S: Simd>(&self, s: S, row: usize) -> Token<'_> {
        let Recurrent { kind, heads, key_heads, key_dim, inner_dim, .. } = self.mixer;
        let (keys_dim, value_dim, is_delta) =
            (key_heads * key_dim, self.mixer.value_dim(), kind == RecurrentKind::DeltaRule);
        // The delta rule's channels are queries, keys and values. Mamba's are values, keys and queries.
        let (queries, keys, values, key_head) = match is_delta {
            true => (0, keys_dim, 2 * keys_dim, self.number % key_heads),
            false => (inner_dim + keys_dim, inner_dim, 0, self.number / (heads / key_heads)),
        };
        let channels = self.inputs.channels.padded(row);
        let query = &channels[(queries + key_head * key_dim) / LANES..][..key_dim / LANES];
        let key = &channels[(keys + key_head * key_dim) / LANES..][..key_dim / LANES];
        let time = softplus(self.inputs.time_steps.row(row)[self.number]);
        let mut token = Token {
            row,
            query: query.as_flattened(),
            key: key.as_flattened(),
            query_scale: 1.0,
            key_scale: 1.0,
            values: &channels[(values + self.number * value_dim) / LANES..][..value_dim / LANES],
            decay: (time * self.weights.decay_rates[self.number]).exp(),
            strength: time,
        };
        if is_delta {
            token.query_scale = ((sum_of_squares(s, query) + LENGTH_EPSILON) * key_dim as f32).sqrt().recip();
            token.key_scale = (sum_of_squares(s, key) + LENGTH_EPSILON).sqrt().recip();
            token.strength = (1.0 + (-self.inputs.strengths.row(row)[self.number]).exp()).recip();
        }
        token
    }

    /// Decays sixteen columns of the matrix, writes the token's value under its key, and reads them with its query.
    #[inline(always)]
    fn advance<S: Simd>(&self, s: S, token: &Token, vector: usize, columns: &mut [Lanes]) {
        let (columns, keys, queries) =
            (columns.as_chunks_mut::<4>().0, token.key.as_chunks::<4>().0, token.query.as_chunks::<4>().0);
        let value = s.load(&token.values[vector]);
        let mut written = value;
        if self.mixer.kind == RecurrentKind::DeltaRule {
            // Only the difference from what the state already holds under this key is written.
            let mut sums = [s.splat(0.0); 4];
            for (rows, keys) in columns.iter().zip(keys) {
                for index in 0..4 {
                    sums[index] = s.mul_add(s.load(&rows[index]), s.splat(keys[index]), sums[index]);
                }
            }
            written = s.mul_add(total(s, sums), s.splat(-token.decay * token.key_scale), value);
        }
        let (written, decay) =
            (s.mul(written, s.splat(token.strength * token.key_scale)), s.splat(token.decay));
        let mut sums = [s.splat(0.0); 4];
        for ((rows, keys), queries) in columns.iter_mut().zip(keys).zip(queries) {
            for index in 0..4 {
                let state = s.mul_add(written, s.splat(keys[index]), s.mul(s.load(&rows[index]), decay));
                sums[index] = s.mul_add(state, s.splat(queries[index]), sums[index]);
                rows[index] = s.store(state);
            }
        }
        let skip = s.mul(value, s.splat(self.weights.skips.get(self.number).copied().unwrap_or(0.0)));
        let place = token.row * self.stride + self.number * token.values.len() + vector;
        // SAFETY: this task alone has this head of this row.
        let out = unsafe { self.out.slice(place..place + 1) };
        out[0] = s.store(s.mul_add(total(s, sums), s.splat(token.query_scale), skip));
    }
}

#[inline(always)]
fn total<S: Simd>(s: S, [a, b, c, d]: [S::F; 4]) -> S::F {
    s.add(s.add(a, b), s.add(c, d))
}

/// ln(1 + eˣ).
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
