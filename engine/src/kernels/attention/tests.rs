//! Rotation, the cache and attention together, against the textbook formula in `f64`.

use fastrand::Rng;
use plateau_models::{Config, LlamaShape, Rope, Rotation, TokenId, synthetic};

use super::{AttentionInputs, AttentionScratch, KvCache, Rotations};
use crate::batch::{Batch, KvLayer, Output};
use crate::capacity::{BLOCK_TOKENS, BlockId};
use crate::kernels::{Kernels, Rows};
use crate::kv_type::{KvGroup, KvType};
use crate::memory::Memory;
use crate::simd::Isa;

/// Queries, keys and values, by position.
type History = Vec<[Vec<f32>; 3]>;

fn reference(config: &Config, frequencies: &[f64], history: &History, head: usize) -> Vec<f64> {
    let attention = config.layers[0].attention().unwrap();
    let size = attention.head_dim;
    let read = |position: usize, which: usize, head: usize| -> Vec<f64> {
        let mut values: Vec<f64> =
            history[position][which][head * size..][..size].iter().copied().map(f64::from).collect();
        for (pair, frequency) in values.chunks_mut(2).zip(frequencies).filter(|_| which < 2) {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            (pair[0], pair[1]) = (pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos);
        }
        values
    };
    let (query, shared) = (read(history.len() - 1, 0, head), head / attention.group());
    let (mut sum, mut total) = (vec![0.0; size], 0.0);
    for position in history.len().saturating_sub(attention.window.unwrap_or(usize::MAX))..history.len() {
        let weight = (query.iter().zip(read(position, 1, shared)).map(|(q, k)| q * k).sum::<f64>()
            / (size as f64).sqrt())
        .exp();
        sum.iter_mut().zip(read(position, 2, shared)).for_each(|(sum, value)| *sum += weight * value);
        total += weight;
    }
    sum.into_iter().map(|sum| sum / total).collect()
}

/// Feeds one sequence in random chunks, and checks the last row of each.
fn check(isa: Isa, kind: KvType, config: &Config, mut value: impl FnMut(usize) -> f32, rng: &mut Rng) {
    const LENGTH: usize = 600;
    const ROWS: usize = 70;
    let (memory, threads) = (&mut Memory::new(false), rng.usize(1..4));
    let mut kernels = Kernels::new(isa, threads).unwrap();
    let mut blocks: Vec<BlockId> = (0..LENGTH.div_ceil(BLOCK_TOKENS) as u32).map(BlockId).collect();
    rng.shuffle(&mut blocks);
    let attention = config.layers[0].attention().unwrap();
    let layer = KvLayer { window: attention.window, place: 1, is_causal: true };
    let mut cache =
        KvCache::new(memory, config, KvGroup { attention, layers: 2 }, blocks.len(), kind).unwrap();
    let mut scratch = AttentionScratch::new(memory, config, [ROWS, 1, LENGTH], [threads; 2]).unwrap();
    let mut rotations = Rotations::new(memory, ROWS, config.rope.dims).unwrap();
    let frequencies: Vec<f64> = (0..config.rope.dims / 2).map(|pair| 0.7f64.powi(pair as i32)).collect();
    let widths =
        [attention.heads, attention.kv_heads, attention.kv_heads].map(|heads| heads * attention.head_dim);
    let mut new = widths.map(|width| Rows::new(memory, "new", ROWS, width).unwrap());
    let (mut out, mut history) = (Rows::new(memory, "out", ROWS, widths[0]).unwrap(), History::new());

    while history.len() < LENGTH {
        let (start, most) = (history.len(), if rng.bool() { 1 } else { ROWS });
        let rows = rng.usize(1..=most.min(LENGTH - start));
        for row in 0..rows {
            (0..3).for_each(|which| new[which].row_mut(row).fill_with(|| value(which)));
            history.push(new.each_ref().map(|rows| rows.row(row).to_vec()));
        }
        let mut batch = Batch::with_capacity(None);
        batch.push(
            &vec![TokenId(0); rows],
            start,
            (Output::Logits, 0..0),
            [&blocks[..history.len().div_ceil(BLOCK_TOKENS)]; 2],
        );
        kernels.rotations(
            &batch,
            &Rotation { frequencies: frequencies.clone().into(), gain: 1.0 },
            &mut rotations,
        );
        kernels.store_kv(&batch, layer, [&new[1], &new[2]], Some(&rotations), &mut cache);
        kernels.attend(
            AttentionInputs {
                batch: &batch,
                layer,
                queries: &new[0],
                rotations: Some(&rotations),
                cache: &cache,
                sinks: &[],
            },
            &mut scratch,
            &mut out,
        );

        let head = rng.usize(..attention.heads);
        let tolerance = if kind == KvType::I16 { 2e-3 } else { 4e-2 };
        for (found, expected) in out.row(rows - 1)[head * attention.head_dim..].iter().zip(reference(
            config,
            &frequencies,
            &history,
            head,
        )) {
            assert!(
                (f64::from(*found) - expected).abs() < tolerance,
                "{isa} {kind} {config:?} at {start}: {found} for {expected}"
            );
        }
    }
}

fn config(heads: usize, kv_heads: usize, head_dim: usize, rope_dims: usize) -> Config {
    Config {
        rope: Rope::plain(1e4, rope_dims),
        ..LlamaShape { heads, kv_heads, head_dim, ..synthetic::TINY }.config()
    }
}

#[test]
fn attention_matches_a_naive_reference_at_ragged_sizes() {
    let (mut rng, mut values) = (Rng::with_seed(1), Rng::with_seed(2));
    for (isa, kind) in Isa::available().flat_map(|isa| KvType::ALL.map(|kind| (isa, kind))) {
        for config in [
            config(9, 3, 64, 64),
            config(2, 2, 128, 128),
            config(4, 1, 100, 50),
            config(5, 1, 8, 8),
            config(50, 1, 16, 16),
        ]
        .into_iter()
        .chain(
            [1, 17, 300]
                .map(|tokens| config(4, 2, 32, 32).with_attention(|_, layer| layer.window = Some(tokens))),
        ) {
            check(isa, kind, &config, |_| 4.0 * values.f32() - 2.0, &mut rng);
        }
    }
}

/// Equal scores over equal values give every integer sum its largest value.
#[test]
fn the_largest_sums_do_not_overflow() {
    for isa in Isa::available() {
        check(
            isa,
            KvType::I16,
            &config(2, 1, 512, 2),
            |which| [0.0, 1.0, -3.0][which],
            &mut Rng::with_seed(3),
        );
        check(isa, KvType::I16, &config(2, 1, 512, 2), |_| 1.0, &mut Rng::with_seed(4));
    }
}
