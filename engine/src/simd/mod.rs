//! Vectors of sixteen lanes, on whatever the CPU has.
//!
//! A value of a [`Simd`] type can be made only where its instructions exist, so its methods are safe.
//! Kernels are generic and `#[inline(always)]`, and get their instructions from the function in
//! [`Simd::run`] that they are inlined into. They avoid closures, which would be compiled without them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
pub(crate) mod words;

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

pub(crate) const LANES: usize = 16;
pub(crate) type Lanes = [f32; LANES];

/// What a byte dot product wants added to signed weights: x86 takes one side unsigned, and `sdot` neither.
pub(crate) const BYTE_BIAS: u8 = if cfg!(target_arch = "aarch64") { 0 } else { 128 };

pub(crate) trait Simd: Copy {
    type F: Copy;
    type I: Copy;
    /// The longest table for which [`Self::look_up_words`] is faster than [`words::look_up_each`].
    const MOST_WORDS_IN_REGISTERS: usize = 0;
    /// Whether a vector is one register of 32, rather than two of 16.
    const WIDE: bool;
    /// Whether an operation is a few instructions. If it is dozens, unrolling only makes the program large.
    const IS_NATIVE: bool = true;
    /// Whether sums of bytes' products are quicker in 16 bits, with the last three methods.
    const HAS_NARROW_SUMS: bool = false;

    /// Runs a kernel in a function of its own, which has these instructions. The time to compile one function grows with
    /// the square of its size, so a kernel with many variants runs each of them this way.
    fn run(self, kernel: impl Kernel);

    fn splat(self, value: f32) -> Self::F;
    fn load(self, values: &Lanes) -> Self::F;
    fn load_f16(self, values: &[f16; LANES]) -> Self::F;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::F;
    fn store(self, vector: Self::F) -> Lanes;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn abs(self, a: Self::F) -> Self::F;
    /// The even lanes of `a` and then of `b`, and the odd ones.
    fn unzip(self, a: Self::F, b: Self::F) -> [Self::F; 2];
    fn sum_lanes(self, a: Self::F) -> f32;
    fn max_lane(self, a: Self::F) -> f32;
    /// Moves each lane's lowest nine bits into its sign and exponent.
    fn into_exponent(self, a: Self::F) -> Self::F;
    /// Rounds to nearest. The values must fit.
    fn round_i16(self, a: Self::F) -> [i16; LANES];
    fn round_i8(self, a: Self::F) -> [i8; LANES];
    fn round_f16(self, a: Self::F) -> [f16; LANES];

    fn splat_int(self, value: i32) -> Self::I;
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::I;
    fn store_bytes(self, vector: Self::I) -> [u8; 4 * LANES];
    /// Replaces each byte, which must be below 16, with that entry of the table.
    fn look_up(self, table: &[u8; 16], indices: Self::I) -> Self::I;
    /// Sign-extends to a pair of `i16` in each lane.
    fn widen(self, bytes: &[i8; 2 * LANES]) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    fn as_float(self, a: Self::I) -> Self::F;
    /// Adds to each lane the dot product of its two `i16` in `a` and in `b`.
    fn dot_pairs(self, sum: Self::I, a: Self::I, b: Self::I) -> Self::I;
    /// Adds to each lane the dot product of its four `u8` in `a` and four `i8` in `b`.
    /// With narrow sums, those in `a` must be below 128. Otherwise see [`BYTE_BIAS`].
    fn dot_quads(self, sum: Self::I, a: Self::I, b: Self::I) -> Self::I;
    /// In each byte, ORs `width` bits of `source` into `into`, moved from bit `from` to bit `to`.
    fn insert_bits(self, into: Self::I, source: &[u8; 4 * LANES], from: u32, to: u32, width: u32) -> Self::I;
    /// Sign-extends the even bytes, or the `odd` ones, to `i16`.
    fn signed_words(self, a: Self::I, odd: bool) -> Self::I;

    fn logic(self, logic: Logic, a: Self::I, b: Self::I) -> Self::I;
    /// Shifts each `u16` left, or right if `bits` is negative.
    fn shift_words(self, a: Self::I, bits: i32) -> Self::I;
    /// Each lane gets its first `u16` in `a` and in `b`, or with `odd` its second.
    fn pair_words(self, a: Self::I, b: Self::I, odd: bool) -> Self::I;

    /// Replaces each word with that entry of the table, whose length is a power of two from 64 to 2,048.
    #[inline(always)]
    fn look_up_words(self, table: &[u16], words: &mut WordArray) {
        words::look_up_each(table, words);
    }

    /// Adds to each `i16` the dot product of its two `u8` in `a` and two `i8` in `b`.
    fn dot_narrow(self, _sum: Option<Self::I>, _a: Self::I, _b: Self::I) -> Self::I {
        unreachable!("it has no narrow sums")
    }

    /// Exchanges each even lane with the next.
    fn swap_pairs(self, _a: Self::F) -> Self::F {
        unreachable!("it has no narrow sums")
    }

    /// Fills each lane with its first or its second `i16`.
    fn repeat_word(self, _a: Self::I, _word: usize) -> Self::I {
        unreachable!("it has no narrow sums")
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Logic {
    And,
    Or,
    Xor,
}

type WordArray = [u16; 2 * LANES];

/// In each byte, `width` bits from bit `first` up.
#[inline(always)]
const fn byte_mask(first: u32, width: u32) -> i32 {
    (0x0101_0101_u32 * (((1 << width) - 1) << first)).cast_signed()
}

/// A computation that can be compiled for any instruction set.
pub(crate) trait Kernel {
    fn run<S: Simd>(self, simd: S);
}

/// The instruction sets that have kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isa {
    Avx512Vnni,
    AvxVnni,
    Avx2,
    NeonDot,
    Neon,
    Portable,
}

impl Isa {
    const NAMED: [(Self, &str); 6] = [
        (Self::Avx512Vnni, "avx512-vnni"),
        (Self::AvxVnni, "avx-vnni"),
        (Self::Avx2, "avx2"),
        (Self::NeonDot, "neon-dot"),
        (Self::Neon, "neon"),
        (Self::Portable, "portable"),
    ];

    /// Those that this CPU runs, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::NAMED.into_iter().map(|(isa, _)| isa).filter(|isa| Cpu::new(*isa).is_some())
    }

    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }

    /// The one that `PLATEAU_KERNELS` names, or else the best.
    pub fn preferred() -> Self {
        std::env::var("PLATEAU_KERNELS").ok().and_then(|name| name.parse().ok()).unwrap_or_else(Self::best)
    }

    pub(crate) fn has_narrow_sums(self) -> bool {
        self == Self::Avx2
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].1)
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::NAMED.into_iter().find(|(_, name)| *name == text);
        found.map(|(isa, _)| isa).ok_or_else(|| format!("expected {}", Self::NAMED.map(|n| n.1).join(", ")))
    }
}

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy)]
pub(crate) enum Cpu {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::Neon<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    Portable,
}

impl Cpu {
    pub fn new(isa: Isa) -> Option<Self> {
        match isa {
            Isa::Portable => Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni => avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => avx2::Avx2::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot => neon::Neon::detect().map(Self::NeonDot),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => neon::Neon::detect().map(Self::Neon),
            _ => None,
        }
    }

    #[inline]
    pub fn run(self, kernel: impl Kernel) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(simd) => simd.run(kernel),
            Self::Portable => portable::Portable.run(kernel),
        }
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// Defines methods of [`Simd`] as expressions of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` exists only where the CPU has these instructions, and every load is from a
            // reference to an array of the size loaded.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
