use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Logic, Simd, byte_mask, intrinsics};

/// AVX2 with FMA and F16C, and with the 256-bit dot products of AVX-VNNI if `VNNI`.
#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

type F = [__m256; 2];
type I = [__m256i; 2];

/// Evaluates an expression for the low and the high eight lanes.
macro_rules! halves {
    ($half:ident => $value:expr) => {
        [
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]
    };
}

/// Combines all lanes, given the operation on eight and on four.
macro_rules! reduce {
    ($vector:expr, $eight:ident, $four:ident) => {{
        let eight = $eight($vector[0], $vector[1]);
        let four = $four(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $four(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($four(two, _mm_movehdup_ps(two)))
    }};
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = F;
    type I = I;
    const WIDE: bool = false;
    const HAS_NARROW_SUMS: bool = !VNNI;

    fn run(self, kernel: impl Kernel) {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(simd: impl Simd, kernel: impl Kernel) {
            kernel.run(simd);
        }
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni(simd: impl Simd, kernel: impl Kernel) {
            kernel.run(simd);
        }
        // SAFETY: `detect` found these features.
        unsafe { if const { VNNI } { with_vnni(self, kernel) } else { enabled(self, kernel) } }
    }

    #[inline(always)]
    fn store(self, vector: F) -> Lanes {
        cast(vector)
    }

    #[inline(always)]
    fn store_bytes(self, vector: I) -> [u8; 4 * LANES] {
        cast(vector)
    }

    intrinsics! {
        splat(value: f32) -> F { [_mm256_set1_ps(value); 2] }
        load(values: &Lanes) -> F { halves!(h => _mm256_loadu_ps(values.as_ptr().add(8 * h))) }
        load_f16(values: &[f16; LANES]) -> F {
            halves!(h => _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().add(8 * h).cast())))
        }
        load_bf16(values: &[bf16; LANES]) -> F {
            let words = halves!(h => _mm256_cvtepu16_epi32(_mm_loadu_si128(values.as_ptr().add(8 * h).cast())));
            halves!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words[h])))
        }
        add(a: F, b: F) -> F { halves!(h => _mm256_add_ps(a[h], b[h])) }
        sub(a: F, b: F) -> F { halves!(h => _mm256_sub_ps(a[h], b[h])) }
        mul(a: F, b: F) -> F { halves!(h => _mm256_mul_ps(a[h], b[h])) }
        div(a: F, b: F) -> F { halves!(h => _mm256_div_ps(a[h], b[h])) }
        mul_add(a: F, b: F, c: F) -> F { halves!(h => _mm256_fmadd_ps(a[h], b[h], c[h])) }
        max(a: F, b: F) -> F { halves!(h => _mm256_max_ps(a[h], b[h])) }
        abs(a: F) -> F { halves!(h => _mm256_andnot_ps(_mm256_set1_ps(-0.0), a[h])) }
        unzip(a: F, b: F) -> [F; 2] {
            let even = halves!(h => _mm256_shuffle_ps::<0b10_00_10_00>([a, b][h][0], [a, b][h][1]));
            let odd = halves!(h => _mm256_shuffle_ps::<0b11_01_11_01>([a, b][h][0], [a, b][h][1]));
            halves!(which => halves!(h => cast(_mm256_permute4x64_pd::<0b11_01_10_00>(cast([even, odd][which][h])))))
        }
        sum_lanes(a: F) -> f32 { reduce!(a, _mm256_add_ps, _mm_add_ps) }
        max_lane(a: F) -> f32 { reduce!(a, _mm256_max_ps, _mm_max_ps) }
        into_exponent(a: F) -> F { halves!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a[h])))) }
        round_f16(a: F) -> [f16; LANES] { cast(halves!(h => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[h]))) }
        round_i16(a: F) -> [i16; LANES] {
            let interleaved = _mm256_packs_epi32(_mm256_cvtps_epi32(a[0]), _mm256_cvtps_epi32(a[1]));
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved))
        }
        round_i8(a: F) -> [i8; LANES] {
            let interleaved = _mm256_packs_epi32(_mm256_cvtps_epi32(a[0]), _mm256_cvtps_epi32(a[1]));
            let [low, high] = cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved));
            cast(_mm_packs_epi16(low, high))
        }

        splat_int(value: i32) -> I { [_mm256_set1_epi32(value); 2] }
        load_bytes(bytes: &[u8; 4 * LANES]) -> I { halves!(h => _mm256_loadu_si256(bytes.as_ptr().add(32 * h).cast())) }
        look_up(table: &[u8; 16], indices: I) -> I {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            halves!(h => _mm256_shuffle_epi8(table, indices[h]))
        }
        logic(logic: Logic, a: I, b: I) -> I {
            halves!(h => match logic {
                Logic::And => _mm256_and_si256(a[h], b[h]),
                Logic::Or => _mm256_or_si256(a[h], b[h]),
                Logic::Xor => _mm256_xor_si256(a[h], b[h]),
            })
        }
        shift_words(a: I, bits: i32) -> I {
            let distance = _mm_cvtsi32_si128(bits.abs());
            halves!(h => if bits < 0 { _mm256_srl_epi16(a[h], distance) } else { _mm256_sll_epi16(a[h], distance) })
        }
        pair_words(a: I, b: I, odd: bool) -> I {
            halves!(h => match odd {
                true => _mm256_blend_epi16::<0xAA>(_mm256_srli_epi32::<16>(a[h]), b[h]),
                false => _mm256_blend_epi16::<0xAA>(a[h], _mm256_slli_epi32::<16>(b[h])),
            })
        }
        widen(bytes: &[i8; 2 * LANES]) -> I {
            halves!(h => _mm256_cvtepi8_epi16(_mm_loadu_si128(bytes.as_ptr().add(16 * h).cast())))
        }
        to_float(a: I) -> F { halves!(h => _mm256_cvtepi32_ps(a[h])) }
        as_float(a: I) -> F { halves!(h => _mm256_castsi256_ps(a[h])) }
        dot_pairs(sum: I, a: I, b: I) -> I {
            halves!(h => if VNNI { fused_pairs(sum[h], a[h], b[h]) } else { split_pairs(sum[h], a[h], b[h]) })
        }
        dot_quads(sum: I, a: I, b: I) -> I {
            halves!(h => match VNNI {
                true => _mm256_dpbusd_avx_epi32(sum[h], a[h], b[h]),
                false => split_pairs(sum[h], _mm256_maddubs_epi16(a[h], b[h]), _mm256_set1_epi16(1)),
            })
        }
        dot_narrow(sum: Option<I>, a: I, b: I) -> I {
            halves!(h => match sum {
                Some(sum) => narrow_pairs(sum[h], a[h], b[h]),
                None => first_narrow_pairs(a[h], b[h]),
            })
        }
        swap_pairs(a: F) -> F { halves!(h => _mm256_permute_ps::<0b10_11_00_01>(a[h])) }
        signed_words(a: I, odd: bool) -> I {
            halves!(h => _mm256_srai_epi16::<8>(if odd { a[h] } else { _mm256_slli_epi16::<8>(a[h]) }))
        }
        repeat_word(a: I, word: usize) -> I {
            let first = 0x0100_0100 + 0x0202_0202 * word as i32;
            let order = _mm_setr_epi32(first, first + 0x0404_0404, first + 0x0808_0808, first + 0x0C0C_0C0C);
            halves!(h => _mm256_shuffle_epi8(a[h], _mm256_broadcastsi128_si256(order)))
        }
        insert_bits(into: I, source: &[u8; 4 * LANES], from: u32, to: u32, width: u32) -> I {
            let distance = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            halves!(h => {
                let bits = load_again(&source.as_chunks().0[h]);
                let moved = if from > to { _mm256_srl_epi32(bits, distance) } else { _mm256_sll_epi32(bits, distance) };
                _mm256_or_si256(into[h], masked(moved, &MASKS.0[to as usize][width as usize]))
            })
        }
    }
}

/// By first bit and width.
#[repr(align(32))]
struct Masks([[[i32; 8]; 5]; 8]);

static MASKS: Masks = {
    let (mut masks, mut index) = ([[[0; _]; _]; _], 0);
    while index < 8 * 5 {
        if index / 5 + index % 5 <= 8 {
            masks[index / 5][index % 5] = [byte_mask(index as u32 / 5, index as u32 % 5); _];
        }
        index += 1;
    }
    Masks(masks)
};

// A tile needs all sixteen registers. LLVM would keep a mask in one, and packed bytes until their next use, and spill
// sums for that. It would also reorder the products and keep them apart. Assembly that is not `pure` prevents both.

#[inline]
#[target_feature(enable = "avx2")]
fn load_again(bytes: &[u8; 32]) -> __m256i {
    let vector;
    // SAFETY: the instruction reads only these bytes.
    unsafe {
        std::arch::asm!("vmovdqu {}, [{}]", out(ymm_reg) vector, in(reg) bytes, options(readonly, nostack, preserves_flags));
    }
    vector
}

#[inline]
#[target_feature(enable = "avx2")]
fn masked(mut bits: __m256i, mask: &[i32; 8]) -> __m256i {
    // SAFETY: the instruction reads only the mask.
    unsafe {
        std::arch::asm!("vpand {0}, {0}, [{1}]", inout(ymm_reg) bits, in(reg) mask, options(readonly, nostack, preserves_flags));
    }
    bits
}

#[inline]
#[target_feature(enable = "avx2")]
fn split_pairs(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the instructions touch only these registers.
    unsafe {
        std::arch::asm!(
            "vpmaddwd {product}, {a}, {b}", "vpaddd {sum}, {sum}, {product}",
            sum = inout(ymm_reg) sum, a = in(ymm_reg) a, b = in(ymm_reg) b, product = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "avx2")]
fn narrow_pairs(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the instructions touch only these registers.
    unsafe {
        std::arch::asm!(
            "vpmaddubsw {product}, {a}, {b}", "vpaddw {sum}, {sum}, {product}",
            sum = inout(ymm_reg) sum, a = in(ymm_reg) a, b = in(ymm_reg) b, product = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "avx2")]
fn first_narrow_pairs(a: __m256i, b: __m256i) -> __m256i {
    let sum;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!("vpmaddubsw {}, {}, {}", lateout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(nomem, nostack, preserves_flags));
    }
    sum
}

/// LLVM would split the intrinsic into a multiply and an add, which doubles the work.
#[inline]
#[target_feature(enable = "avxvnni")]
fn fused_pairs(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}
