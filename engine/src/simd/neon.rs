use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Logic, Simd, byte_mask, intrinsics};

/// NEON, which every aarch64 has, and with `sdot` if `DOT`.
#[derive(Clone, Copy)]
pub(crate) struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        (!DOT || is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }
}

type F = [float32x4_t; 4];
type I = [int32x4_t; 4];

/// Evaluates an expression for each four lanes.
macro_rules! quarters {
    ($quarter:ident => $value:expr) => {
        quarters!(@ $quarter, $value, 0 1 2 3)
    };
    (@ $quarter:ident, $value:expr, $($index:literal)*) => {
        [$({
            let $quarter = $index;
            $value
        }),*]
    };
}

impl<const DOT: bool> Simd for Neon<DOT> {
    type F = F;
    type I = I;
    const WIDE: bool = false;

    #[inline(never)]
    fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "dotprod")]
        fn with_dot(simd: impl Simd, kernel: impl Kernel) {
            kernel.run(simd);
        }
        if const { DOT } {
            // SAFETY: `detect` found this feature.
            unsafe { with_dot(self, kernel) }
        } else {
            kernel.run(self);
        }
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
        splat(value: f32) -> F { [vdupq_n_f32(value); 4] }
        load(values: &Lanes) -> F { quarters!(q => vld1q_f32(values.as_ptr().add(4 * q))) }
        load_f16(values: &[f16; LANES]) -> F { quarters!(q => from_halves(vld1_u16(values.as_ptr().add(4 * q).cast()))) }
        load_bf16(values: &[bf16; LANES]) -> F { quarters!(q => cast(vshll_n_u16::<16>(vld1_u16(values.as_ptr().add(4 * q).cast())))) }
        round_f16(a: F) -> [f16; LANES] { std::mem::transmute::<[uint16x4_t; 4], [f16; LANES]>(quarters!(q => to_halves(a[q]))) }
        add(a: F, b: F) -> F { quarters!(q => vaddq_f32(a[q], b[q])) }
        sub(a: F, b: F) -> F { quarters!(q => vsubq_f32(a[q], b[q])) }
        mul(a: F, b: F) -> F { quarters!(q => vmulq_f32(a[q], b[q])) }
        div(a: F, b: F) -> F { quarters!(q => vdivq_f32(a[q], b[q])) }
        mul_add(a: F, b: F, c: F) -> F { quarters!(q => vfmaq_f32(c[q], a[q], b[q])) }
        max(a: F, b: F) -> F { quarters!(q => vmaxnmq_f32(a[q], b[q])) }
        abs(a: F) -> F { quarters!(q => vabsq_f32(a[q])) }
        unzip(a: F, b: F) -> [F; 2] {
            let pairs: [[float32x4_t; 2]; 4] = cast([a, b]);
            [quarters!(q => vuzp1q_f32(pairs[q][0], pairs[q][1])), quarters!(q => vuzp2q_f32(pairs[q][0], pairs[q][1]))]
        }
        sum_lanes(a: F) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(a[2], a[3]))) }
        max_lane(a: F) -> f32 { vmaxnmvq_f32(vmaxnmq_f32(vmaxnmq_f32(a[0], a[1]), vmaxnmq_f32(a[2], a[3]))) }
        into_exponent(a: F) -> F { quarters!(q => cast(vshlq_n_u32::<23>(cast(a[q])))) }
        round_i16(a: F) -> [i16; LANES] { cast(quarters!(q => vqmovn_s32(vcvtnq_s32_f32(a[q])))) }
        round_i8(a: F) -> [i8; LANES] {
            let [low, high] = cast(quarters!(q => vqmovn_s32(vcvtnq_s32_f32(a[q]))));
            cast([vqmovn_s16(low), vqmovn_s16(high)])
        }

        splat_int(value: i32) -> I { [vdupq_n_s32(value); 4] }
        load_bytes(bytes: &[u8; 4 * LANES]) -> I { quarters!(q => cast(vld1q_u8(bytes.as_ptr().add(16 * q)))) }
        look_up(table: &[u8; 16], indices: I) -> I {
            quarters!(q => cast(vqtbl1q_u8(vld1q_u8(table.as_ptr()), cast(indices[q]))))
        }
        logic(logic: Logic, a: I, b: I) -> I {
            quarters!(q => match logic {
                Logic::And => vandq_s32(a[q], b[q]),
                Logic::Or => vorrq_s32(a[q], b[q]),
                Logic::Xor => veorq_s32(a[q], b[q]),
            })
        }
        shift_words(a: I, bits: i32) -> I {
            quarters!(q => vreinterpretq_s32_u16(vshlq_u16(vreinterpretq_u16_s32(a[q]), vdupq_n_s16(bits as i16))))
        }
        pair_words(a: I, b: I, odd: bool) -> I {
            quarters!(q => {
                let (a, b) = (vreinterpretq_u16_s32(a[q]), vreinterpretq_u16_s32(b[q]));
                vreinterpretq_s32_u16(if odd { vtrn2q_u16(a, b) } else { vtrn1q_u16(a, b) })
            })
        }
        widen(bytes: &[i8; 2 * LANES]) -> I { quarters!(q => cast(vmovl_s8(vld1_s8(bytes.as_ptr().add(8 * q))))) }
        to_float(a: I) -> F { quarters!(q => vcvtq_f32_s32(a[q])) }
        as_float(a: I) -> F { quarters!(q => vreinterpretq_f32_s32(a[q])) }
        // Parting the first of each pair from the second is work that a tile's rows share.
        dot_pairs(sum: I, a: I, b: I) -> I {
            let [a, b]: [[int16x8_t; 4]; 2] = cast([a, b]);
            quarters!(q => {
                let (low, high) = (q / 2 * 2, q / 2 * 2 + 1);
                let firsts = (vuzp1q_s16(a[low], a[high]), vuzp1q_s16(b[low], b[high]));
                let seconds = (vuzp2q_s16(a[low], a[high]), vuzp2q_s16(b[low], b[high]));
                add_products(add_products(sum[q], firsts, q == high), seconds, q == high)
            })
        }
        dot_quads(sum: I, a: I, b: I) -> I {
            quarters!(q => if DOT { fused_quads(sum[q], a[q], b[q]) } else {
                let [a, b]: [int8x16_t; 2] = cast([a[q], b[q]]);
                vpadalq_s16(sum[q], vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)))
            })
        }
        insert_bits(into: I, source: &[u8; 4 * LANES], from: u32, to: u32, width: u32) -> I {
            let (distance, mask) = (vdupq_n_s8(to as i8 - from as i8), vdupq_n_s32(byte_mask(to, width)));
            quarters!(q => vorrq_s32(into[q], vandq_s32(cast(vshlq_u8(vld1q_u8(source.as_ptr().add(16 * q)), distance)), mask)))
        }
        signed_words(a: I, odd: bool) -> I {
            quarters!(q => cast(vshrq_n_s16::<8>(if odd { cast(a[q]) } else { vshlq_n_s16::<8>(cast(a[q])) })))
        }
    }
}

/// Of the low four words, or the `high` ones. Written as assembly so that LLVM cannot reorder a tile's sums.
#[inline(always)]
fn add_products(mut sum: int32x4_t, (a, b): (int16x8_t, int16x8_t), high: bool) -> int32x4_t {
    // SAFETY: the instructions touch only these registers.
    unsafe {
        match high {
            true => {
                asm!("smlal2 {:v}.4s, {:v}.8h, {:v}.8h", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
            }
            false => {
                asm!("smlal {:v}.4s, {:v}.4h, {:v}.4h", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
            }
        }
    }
    sum
}

/// The intrinsics of this and the next are not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn fused_quads(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    }
    sum
}

#[inline(always)]
fn from_halves(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack))
    }
    floats
}

#[inline(always)]
fn to_halves(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: every aarch64 has the instruction, and it touches only these registers.
    unsafe {
        asm!("fcvtn {0:v}.4h, {1:v}.4s", out(vreg) halves, in(vreg) floats, options(pure, nomem, nostack, preserves_flags));
    }
    halves
}
