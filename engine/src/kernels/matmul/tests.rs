//! Every format on every instruction set, against sums in `f64` of what the weights decode to.

use fastrand::Rng;
use plateau_models::gguf::dequantize;
use plateau_models::synthetic::random_row;
use plateau_models::{Activation, DType, Role, TensorSpec};

use super::format::Form;
use super::{Input, Layout, Matrix, Norm};
use crate::kernels::{Kernels, Rows};
use crate::memory::{Buffer, Memory};
use crate::simd::Isa;

struct Packed {
    layout: Layout,
    data: Buffer<u8>,
    rows: Vec<Vec<f32>>,
}

impl Packed {
    fn random(
        kernels: &mut Kernels,
        isa: Isa,
        dtype: DType,
        [rows, cols]: [usize; 2],
        rng: &mut Rng,
    ) -> Self {
        let spec = TensorSpec::matrix(Role::Up, "", [rows, cols], dtype);
        Self::with_layout(kernels, &spec, Layout::new(&spec, isa), rng)
    }

    fn with_layout(kernels: &mut Kernels, spec: &TensorSpec, layout: Layout, rng: &mut Rng) -> Self {
        let source: Vec<Vec<u8>> = (0..spec.rows).map(|_| random_row(spec, rng)).collect();
        let mut data = Memory::new(false).scratch("matrix", layout.bytes()).unwrap();
        kernels.pack(layout, |_, row| &source[row], &mut data);
        Self { layout, data, rows: source.iter().map(|row| dequantize(spec.dtype, row)).collect() }
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix { layout: self.layout, data: &self.data, bias: &[] }
    }

    fn times(&self, input: &[f32]) -> Vec<f64> {
        self.rows
            .iter()
            .map(|row| row.iter().zip(input).map(|(w, x)| f64::from(*w) * f64::from(*x)).sum())
            .collect()
    }
}

fn assert_close(found: &[f32], expected: impl IntoIterator<Item = f64>, tolerance: f64, case: &str) {
    let expected: Vec<f64> = expected.into_iter().collect();
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!((f64::from(*found) - expected).abs() <= tolerance, "{case}: {found} for {expected}");
    }
}

#[test]
fn products_match_a_naive_reference_at_ragged_sizes() {
    let mut rng = Rng::with_seed(1);
    for (isa, dtype) in Isa::available().flat_map(|isa| DType::all().map(move |dtype| (isa, dtype))) {
        for tokens in (1..=13).chain([41]) {
            let mut kernels = Kernels::new(isa, rng.usize(1..4)).unwrap();
            let (rows, cols) = (rng.usize(1..100), rng.usize(1..300).next_multiple_of(dtype.block_size()));
            let case = format!("{isa} {dtype:?} {rows} × {cols} × {tokens}");
            let [a, b] = [(); 2].map(|()| Packed::random(&mut kernels, isa, dtype, [rows, cols], &mut rng));
            let memory = &mut Memory::new(false);
            let mut source = Rows::new(memory, "source", tokens, cols).unwrap();
            (0..tokens).for_each(|token| source.row_mut(token).fill_with(|| 2.0 * rng.f32() - 1.0));
            let mut input = Input::new(memory, &[a.layout], tokens, 3).unwrap();
            let [mut first, mut second, mut gated] =
                [(); 3].map(|()| Rows::new(memory, "out", tokens, rows).unwrap());

            kernels.prepare(&source, tokens, None, &mut input);
            kernels.project(&input, [(a.matrix(), &mut first), (b.matrix(), &mut second)]);
            kernels.project_add(&input, a.matrix(), &mut second);
            kernels.project_gated(&input, a.matrix(), Activation::Silu, Some(b.matrix()), &mut gated);

            // Rounding activations to 8 bits moves an output by about 0.002.
            let tolerance = if dtype.block_size() > 1 { 0.03 } else { 2e-4 };
            for token in 0..tokens {
                let (x, y) = (a.times(source.row(token)), b.times(source.row(token)));
                assert_close(first.row(token), x.clone(), tolerance, &case);
                assert_close(second.row(token), x.iter().zip(&y).map(|(x, y)| x + y), tolerance, &case);
                assert_close(
                    gated.row(token),
                    x.iter().zip(&y).map(|(x, y)| x / (1.0 + (-x).exp()) * y),
                    tolerance,
                    &case,
                );
            }
            let (row, mut read) = (rng.usize(..rows), vec![0.0; cols]);
            a.matrix().read_row(row, &mut read);
            assert_close(
                &read,
                a.rows[row].iter().copied().map(f64::from),
                match dtype {
                    DType::Q8_0 => 0.0,
                    // Its scales are rounded to f16.
                    DType::Iq4Xs => 2e-4,
                    _ => 1e-7,
                },
                &case,
            );
        }
    }
}

/// Types with a table, and K-quants on AVX2, take another path for a few tokens than for many.
#[test]
fn a_token_gets_the_same_bits_in_a_batch_of_any_size() {
    let mut rng = Rng::with_seed(4);
    for (isa, dtype) in Isa::available().flat_map(|isa| DType::all().map(move |dtype| (isa, dtype))) {
        let (mut kernels, memory) = (Kernels::new(isa, 1).unwrap(), &mut Memory::new(false));
        let packed = Packed::random(&mut kernels, isa, dtype, [160, 1280], &mut rng);
        let [mut source, mut out] = [1280, 160].map(|width| Rows::new(memory, "row", 20, width).unwrap());
        source.first_mut(20).fill_with(|| 2.0 * rng.f32() - 1.0);
        let mut input = Input::new(memory, &[packed.layout], 20, 1).unwrap();
        let results = [1, 2, 3, 4, 8, 13, 20].map(|tokens| {
            kernels.prepare(&source, tokens, None, &mut input);
            kernels.project(&input, [(packed.matrix(), &mut out)]);
            out.row(0).to_vec()
        });
        assert_close(&results[0], packed.times(source.row(0)), 0.03, &format!("{isa} {dtype:?}"));
        assert!(results.iter().all(|result| *result == results[0]), "{isa} {dtype:?}");
    }
}

#[test]
fn the_norm_matches_its_formula_and_survives_a_row_of_zeros() {
    let mut rng = Rng::with_seed(2);
    for isa in Isa::available() {
        let (mut kernels, memory) = (Kernels::new(isa, 1).unwrap(), &mut Memory::new(false));
        for (dtype, cols, tolerance) in [(DType::F32, 45, 1e-5), (DType::Q8_0, 64, 0.03)] {
            let packed = Packed::random(&mut kernels, isa, dtype, [20, cols], &mut rng);
            let [mut source, mut weights] = [(); 2].map(|()| Rows::new(memory, "row", 2, cols).unwrap());
            source.row_mut(0).fill_with(|| 50.0 * rng.f32());
            weights.row_mut(0).fill_with(|| rng.f32());
            let mut input = Input::new(memory, &[packed.layout], 2, 1).unwrap();
            let mut out = Rows::new(memory, "out", 2, 20).unwrap();
            kernels.prepare(&source, 2, Some(Norm { weights: weights.padded(0), epsilon: 0.5 }), &mut input);
            kernels.project(&input, [(packed.matrix(), &mut out)]);

            let rms = (source.row(0).iter().map(|x| x * x).sum::<f32>() / cols as f32 + 0.5).sqrt();
            let normalised: Vec<f32> =
                source.row(0).iter().zip(weights.row(0)).map(|(x, w)| x / rms * w).collect();
            assert_close(out.row(0), packed.times(&normalised), tolerance, &isa.to_string());
            assert_eq!(out.row(1), [0.0; 20]);
        }
    }
}

#[test]
fn every_type_is_held_at_its_size_in_the_file() {
    for dtype in DType::all() {
        let spec = TensorSpec::matrix(Role::Up, "", [64, 512], dtype);
        assert_eq!(Layout::new(&spec, Isa::best()).bytes() as u64, spec.bytes().0, "{dtype:?}");
    }
}

#[test]
fn the_largest_weights_by_the_largest_activations_overflow_no_sum() {
    let types = || {
        DType::all().filter(|dtype| dtype.block_size() > 1 && *dtype != DType::Q8_0 && !dtype.has_levels())
    };
    for (isa, dtype) in Isa::available().flat_map(|isa| types().map(move |dtype| (isa, dtype))) {
        let spec = TensorSpec::matrix(Role::Up, "", [1, 256], dtype);
        // Every bit of the integers is set.
        let mut row = vec![0xFF; spec.bytes().0 as usize];
        for block in row.chunks_mut(dtype.type_size()) {
            let floats = match dtype {
                DType::Q2K => 80..84,
                DType::Q3K | DType::Q6K => block.len() - 2..block.len(),
                DType::Iq1M => 55..56,
                DType::Q4_1 | DType::Q5_1 | DType::Q4K | DType::Q5K => 0..4,
                _ => 0..2,
            };
            block[floats].fill(0x20);
        }
        let (mut kernels, memory, layout) =
            (Kernels::new(isa, 1).unwrap(), &mut Memory::new(false), Layout::new(&spec, isa));
        let mut data = memory.scratch("matrix", layout.bytes()).unwrap();
        kernels.pack(layout, |_, _| &row, &mut data);
        let expected = -dequantize(dtype, &row).into_iter().map(f64::from).sum::<f64>();
        for tokens in [1, 18] {
            let [mut source, mut out] =
                [256, 1].map(|width| Rows::new(memory, "row", tokens, width).unwrap());
            let mut input = Input::new(memory, &[layout], tokens, 1).unwrap();
            source.first_mut(tokens).fill(-1.0);
            kernels.prepare(&source, tokens, None, &mut input);
            kernels.project(&input, [(Matrix { layout, data: &data, bias: &[] }, &mut out)]);
            assert_close(
                out.row(0),
                [expected],
                1e-4 * expected.abs(),
                &format!("{isa} {dtype:?} × {tokens}"),
            );
        }
    }
}

/// Weights at both ends of their range meet activations of every sign and of sizes far apart.
#[test]
fn no_q8_sum_overflows() {
    let mut rng = Rng::with_seed(3);
    for isa in Isa::available() {
        let spec = TensorSpec::matrix(Role::Up, "", [1, 32], DType::Q8_0);
        let (mut kernels, memory, layout) =
            (Kernels::new(isa, 1).unwrap(), &mut Memory::new(false), Layout::new(&spec, isa));
        let mut data = memory.scratch("matrix", layout.bytes()).unwrap();
        let [mut source, mut out] = [32, 1].map(|width| Rows::new(memory, "row", 1, width).unwrap());
        let mut input = Input::new(memory, &[layout], 1, 1).unwrap();
        for _ in 0..2000 {
            let (negative, spread, against) =
                (rng.choice([0.0, 0.5, 1.0]).unwrap(), rng.choice([0, 0, 3, 12]).unwrap(), rng.bool());
            source.row_mut(0).fill_with(|| {
                (0.98 + 0.02 * rng.f32()).copysign(rng.f32() - negative) * 0.5f32.powi(rng.i32(0..=spread))
            });
            let weights = source.row(0).iter().map(|x| if (*x < 0.0) == against { i8::MAX } else { i8::MIN });
            let row = Vec::from_iter(
                half::f16::ONE.to_le_bytes().into_iter().chain(weights.clone().map(i8::cast_unsigned)),
            );
            kernels.pack(layout, |_, _| &row, &mut data);
            kernels.prepare(&source, 1, None, &mut input);
            kernels.project(&input, [(Matrix { layout, data: &data, bias: &[] }, &mut out)]);
            let expected: f64 = weights.zip(source.row(0)).map(|(w, x)| f64::from(w) * f64::from(*x)).sum();
            assert_close(out.row(0), [expected], 0.1 * expected.abs(), &format!("{isa} {:?}", source.row(0)));
        }
    }
}

/// The first token's activations are the first row's weights, which gives the largest sum that their lengths allow.
#[test]
fn products_in_words_are_as_close_as_rounding_to_f16_and_overflow_no_sum() {
    let mut rng = Rng::with_seed(5);
    for (isa, dtype) in Isa::available().flat_map(|isa| [(isa, DType::F16), (isa, DType::BF16)]) {
        for tokens in 1..=13 {
            let (mut kernels, memory) = (Kernels::new(isa, 2).unwrap(), &mut Memory::new(false));
            let (rows, cols) = (rng.usize(1..100), 128 * rng.usize(1..10));
            let spec = TensorSpec::matrix(Role::Up, "", [rows, cols], dtype);
            let packed =
                Packed::with_layout(&mut kernels, &spec, Layout::new(&spec, isa).in_words(), &mut rng);
            assert_eq!(packed.layout.form(), Form::Words);
            let [mut source, mut out] =
                [cols, rows].map(|width| Rows::new(memory, "row", tokens, width).unwrap());
            source.row_mut(0).copy_from_slice(&packed.rows[0]);
            for token in 1..tokens {
                source.row_mut(token).fill_with(|| 2.0 * rng.f32() - 1.0);
                source.row_mut(token)[rng.usize(..cols)] = rng.choice([0.0, -30.0, 1e4]).unwrap();
            }
            let mut input = Input::new(memory, &[packed.layout], tokens, 2).unwrap();
            kernels.prepare(&source, tokens, None, &mut input);
            kernels.project(&input, [(packed.matrix(), &mut out)]);

            let length = |values: &[f32]| f64::from(values.iter().map(|x| x * x).sum::<f32>().sqrt());
            let typical_weight = length(&packed.rows[0]) / (cols as f64).sqrt();
            for token in 0..tokens {
                let tolerance = 2f64.powi(-11) * typical_weight * length(source.row(token));
                assert_close(
                    out.row(token),
                    packed.times(source.row(token)),
                    tolerance,
                    &format!("{isa} {dtype:?}"),
                );
            }
        }
    }
}
