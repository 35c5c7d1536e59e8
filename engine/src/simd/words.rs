//! A vector as 32 `u16`, with the operators of one.

use std::ops::{BitAnd, BitOr, BitXor, Shl, Shr};

use super::{Logic, Simd, WordArray};

#[derive(Clone, Copy)]
pub(crate) struct Words<S: Simd>(pub S, pub S::I);

impl<S: Simd> Words<S> {
    #[inline(always)]
    pub fn load(s: S, words: &WordArray) -> Self {
        Self(s, s.load_bytes(bytemuck::cast_ref(words)))
    }

    #[inline(always)]
    pub fn store(self) -> WordArray {
        bytemuck::cast(self.0.store_bytes(self.1))
    }

    /// See [`Simd::pair_words`].
    #[inline(always)]
    pub fn pair(self, other: Self, odd: bool) -> Self {
        Self(self.0, self.0.pair_words(self.1, other.1, odd))
    }
}

/// As [`Simd::look_up_words`], a word at a time.
#[inline(always)]
pub(crate) fn look_up_each(table: &[u16], words: &mut WordArray) {
    for word in words {
        // LLVM would load the words as a vector and extract each, which takes twice as long.
        // SAFETY: it is read through a reference.
        let index = unsafe { std::ptr::read_volatile(word) };
        *word = table[usize::from(index) & (table.len() - 1)];
    }
}

macro_rules! operators {
    ($($name:ident<$other:ty>::$method:ident = |$s:ident, $a:ident, $b:ident| $value:expr;)*) => {$(
        impl<S: Simd> $name<$other> for Words<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $b: $other) -> Self {
                let Self($s, $a) = self;
                Self($s, $value)
            }
        }
    )*};
}

operators! {
    BitAnd<u16>::bitand = |s, a, word| s.logic(Logic::And, a, s.splat_int(i32::from(word).wrapping_mul(0x1_0001)));
    BitOr<u16>::bitor = |s, a, word| s.logic(Logic::Or, a, s.splat_int(i32::from(word).wrapping_mul(0x1_0001)));
    BitOr<Self>::bitor = |s, a, other| s.logic(Logic::Or, a, other.1);
    BitXor<Self>::bitxor = |s, a, other| s.logic(Logic::Xor, a, other.1);
    Shl<usize>::shl = |s, a, bits| s.shift_words(a, bits as i32);
    Shr<usize>::shr = |s, a, bits| s.shift_words(a, -(bits as i32));
}

impl<S: Simd> plateau_models::gguf::codebooks::Word for Words<S> {}
