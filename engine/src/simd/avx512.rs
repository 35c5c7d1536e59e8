use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::words::Words;
use super::{Kernel, LANES, Lanes, Logic, Simd, WordArray, byte_mask, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type F = __m512;
    type I = __m512i;
    const MOST_WORDS_IN_REGISTERS: usize = 512;
    const WIDE: bool = true;

    fn run(self, kernel: impl Kernel) {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled(simd: Avx512, kernel: impl Kernel) {
            kernel.run(simd);
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn store(self, vector: __m512) -> Lanes {
        // SAFETY: both are sixteen floats.
        unsafe { std::mem::transmute(vector) }
    }

    #[inline(always)]
    fn store_bytes(self, vector: __m512i) -> [u8; 4 * LANES] {
        // SAFETY: both are 64 bytes.
        unsafe { std::mem::transmute(vector) }
    }

    /// One permutation reads 64 entries. The indices' higher bits then choose among the results, by halves.
    #[inline(always)]
    fn look_up_words(self, table: &[u16], words: &mut WordArray) {
        let indices = Words::load(self, words).1;
        let (mut found, mut count) = ([indices; 32], table.len() / 64);
        // SAFETY: `self` exists only where the CPU has these instructions.
        unsafe {
            for (found, [low, high]) in found.iter_mut().zip(table.as_chunks().0.as_chunks().0) {
                *found =
                    _mm512_permutex2var_epi16(Words::load(self, low).1, indices, Words::load(self, high).1);
            }
            for bit in 6..table.len().ilog2() {
                let is_later = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(1 << bit));
                count /= 2;
                for pair in 0..count {
                    found[pair] = _mm512_mask_blend_epi16(is_later, found[2 * pair], found[2 * pair + 1]);
                }
            }
        }
        *words = Words(self, found[0]).store();
    }

    intrinsics! {
        splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        load(values: &Lanes) -> __m512 { _mm512_loadu_ps(values.as_ptr()) }
        load_f16(values: &[f16; LANES]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(values.as_ptr().cast())) }
        load_bf16(values: &[bf16; LANES]) -> __m512 {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(values.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        }
        add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        abs(a: __m512) -> __m512 { _mm512_abs_ps(a) }
        unzip(a: __m512, b: __m512) -> [__m512; 2] {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            [_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, _mm512_add_epi32(even, _mm512_set1_epi32(1)), b)]
        }
        sum_lanes(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        max_lane(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        into_exponent(a: __m512) -> __m512 { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a))) }
        round_f16(a: __m512) -> [f16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
        round_i16(a: __m512) -> [i16; LANES] { cast(_mm512_cvtepi32_epi16(_mm512_cvtps_epi32(a))) }
        round_i8(a: __m512) -> [i8; LANES] { cast(_mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a))) }

        splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        load_bytes(bytes: &[u8; 4 * LANES]) -> __m512i { _mm512_loadu_si512(bytes.as_ptr().cast()) }
        look_up(table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        logic(logic: Logic, a: __m512i, b: __m512i) -> __m512i {
            match logic {
                Logic::And => _mm512_and_si512(a, b),
                Logic::Or => _mm512_or_si512(a, b),
                Logic::Xor => _mm512_xor_si512(a, b),
            }
        }
        shift_words(a: __m512i, bits: i32) -> __m512i {
            let distance = _mm_cvtsi32_si128(bits.abs());
            if bits < 0 { _mm512_srl_epi16(a, distance) } else { _mm512_sll_epi16(a, distance) }
        }
        pair_words(a: __m512i, b: __m512i, odd: bool) -> __m512i {
            let (a, b) = if odd { (_mm512_srli_epi32::<16>(a), b) } else { (a, _mm512_slli_epi32::<16>(b)) };
            _mm512_mask_blend_epi16(0xAAAA_AAAA, a, b)
        }
        widen(bytes: &[i8; 2 * LANES]) -> __m512i { _mm512_cvtepi8_epi16(_mm256_loadu_si256(bytes.as_ptr().cast())) }
        to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        as_float(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        dot_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i { dot_pairs(sum, a, b) }
        dot_quads(sum: __m512i, a: __m512i, b: __m512i) -> __m512i { _mm512_dpbusd_epi32(sum, a, b) }
        signed_words(a: __m512i, odd: bool) -> __m512i { _mm512_srai_epi16::<8>(if odd { a } else { _mm512_slli_epi16::<8>(a) }) }
        insert_bits(into: __m512i, source: &[u8; 4 * LANES], from: u32, to: u32, width: u32) -> __m512i {
            let moved = _mm512_rolv_epi32(_mm512_loadu_si512(source.as_ptr().cast()), _mm512_set1_epi32(to as i32 - from as i32));
            _mm512_or_si512(into, _mm512_and_si512(moved, _mm512_set1_epi32(byte_mask(to, width))))
        }
    }
}

/// LLVM splits the intrinsic into a multiply and an add to shorten the dependency chain. A tile has
/// chains enough, and the split doubles the work.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_pairs(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}
