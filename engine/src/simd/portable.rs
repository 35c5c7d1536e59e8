//! Plain arrays, which the compiler vectorises with whatever the target always has.

use std::array::from_fn;

use bytemuck::cast;
use half::{bf16, f16};

use super::{BYTE_BIAS, Kernel, LANES, Lanes, Logic, Simd, WordArray, byte_mask};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type Ints = [i32; LANES];

macro_rules! methods {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $kind),*) -> $result $body
    )*};
}

impl Simd for Portable {
    type F = Lanes;
    type I = Ints;
    const WIDE: bool = false;
    const IS_NATIVE: bool = false;

    #[inline(never)]
    fn run(self, kernel: impl Kernel) {
        kernel.run(self);
    }

    methods! {
        splat(value: f32) -> Lanes { [value; LANES] }
        load(values: &Lanes) -> Lanes { *values }
        load_f16(values: &[f16; LANES]) -> Lanes { values.map(f16::to_f32) }
        load_bf16(values: &[bf16; LANES]) -> Lanes { values.map(bf16::to_f32) }
        store(vector: Lanes) -> Lanes { vector }
        add(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] + b[i]) }
        sub(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] - b[i]) }
        mul(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] * b[i]) }
        div(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] / b[i]) }
        // Not fused: where the target lacks the instruction, that is a slow library call.
        mul_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes { from_fn(|i| a[i] * b[i] + c[i]) }
        max(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] }) }
        abs(a: Lanes) -> Lanes { a.map(f32::abs) }
        unzip(a: Lanes, b: Lanes) -> [Lanes; 2] { from_fn(|odd| from_fn(|i| [a, b].as_flattened()[2 * i + odd])) }
        sum_lanes(a: Lanes) -> f32 { a.iter().sum() }
        max_lane(a: Lanes) -> f32 { a.into_iter().fold(f32::NEG_INFINITY, f32::max) }
        into_exponent(a: Lanes) -> Lanes { a.map(|lane| f32::from_bits(lane.to_bits() << 23)) }
        round_i16(a: Lanes) -> [i16; LANES] { a.map(|lane| lane.round_ties_even() as i16) }
        round_i8(a: Lanes) -> [i8; LANES] { a.map(|lane| lane.round_ties_even() as i8) }
        round_f16(a: Lanes) -> [f16; LANES] { a.map(f16::from_f32) }

        splat_int(value: i32) -> Ints { [value; LANES] }
        load_bytes(bytes: &[u8; 4 * LANES]) -> Ints { cast(*bytes) }
        store_bytes(vector: Ints) -> [u8; 4 * LANES] { cast(vector) }
        look_up(table: &[u8; 16], indices: Ints) -> Ints {
            cast(cast::<_, [u8; 4 * LANES]>(indices).map(|index| table[usize::from(index & 15)]))
        }
        logic(logic: Logic, a: Ints, b: Ints) -> Ints {
            from_fn(|i| match logic {
                Logic::And => a[i] & b[i],
                Logic::Or => a[i] | b[i],
                Logic::Xor => a[i] ^ b[i],
            })
        }
        shift_words(a: Ints, bits: i32) -> Ints {
            cast(cast::<_, WordArray>(a).map(|word| word << bits.max(0) >> (-bits).max(0)))
        }
        pair_words(a: Ints, b: Ints, odd: bool) -> Ints {
            let words: [WordArray; 2] = cast([a, b]);
            cast::<WordArray, _>(from_fn(|i| words[i % 2][i / 2 * 2 + usize::from(odd)]))
        }
        widen(bytes: &[i8; 2 * LANES]) -> Ints { cast(bytes.map(i16::from)) }
        to_float(a: Ints) -> Lanes { a.map(|lane| lane as f32) }
        as_float(a: Ints) -> Lanes { cast(a) }
        dot_quads(sum: Ints, a: Ints, b: Ints) -> Ints {
            let (a, b): ([u8; 4 * LANES], [i8; 4 * LANES]) = (cast(a), cast(b));
            let weight = |j: usize| if BYTE_BIAS == 0 { i32::from(a[j].cast_signed()) } else { i32::from(a[j]) };
            from_fn(|i| (4 * i..4 * i + 4).fold(sum[i], |sum, j| sum.wrapping_add(weight(j) * i32::from(b[j]))))
        }
        insert_bits(into: Ints, source: &[u8; 4 * LANES], from: u32, to: u32, width: u32) -> Ints {
            let source: Ints = cast(*source);
            from_fn(|i| into[i] | (source[i] >> from << to & byte_mask(to, width)))
        }
        signed_words(a: Ints, odd: bool) -> Ints {
            cast(cast::<_, [i16; 2 * LANES]>(a).map(|word| if odd { word >> 8 } else { word << 8 >> 8 }))
        }
        dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
            let (a, b): ([i16; 2 * LANES], [i16; 2 * LANES]) = (cast(a), cast(b));
            let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
            from_fn(|i| sum[i].wrapping_add(product(2 * i)).wrapping_add(product(2 * i + 1)))
        }
    }
}
