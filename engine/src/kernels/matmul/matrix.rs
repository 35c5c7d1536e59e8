//! A weight matrix in strips: which format it takes, its size, and packing it from a file's rows.

use crate::kernels::{BLOCK, Kernels};
use crate::simd::{Isa, Lanes};
use plateau_models::gguf::row_bytes;
use plateau_models::{DType, TensorSpec};

use super::expanded::ExpandedBlock;
use super::format::{Encoding, Form, Format};
use super::long_block::PIECES;
use super::{codebooks, levels, words};

/// Evaluates an expression with `$format` standing for the [`Format`] that a [`Layout`] is multiplied in. The types with
/// a codebook have none: see [`ExpandedBlock`].
macro_rules! with_format {
    ($layout:expr, $format:ident => $value:expr) => {{
        use plateau_models::DType::*;
        use $crate::kernels::matmul::matrix::Arithmetic;
        use $crate::kernels::matmul::{floats::Floats, k_quants, q8::*, small::Small, words::WordPairs};
        with_format!(@match ($layout.dtype, $layout.arithmetic), $format, $value,
            (Q8_0 | Iq4Nl | Iq4Xs | Mxfp4, Arithmetic::NarrowSums) => Q8Narrow,
            (Q8_0 | Iq4Nl | Iq4Xs | Mxfp4, _) => Q8Quads,
            (F32, _) => Floats<f32>,
            (F16 | BF16, Arithmetic::Words) => WordPairs,
            (F16, _) => Floats<half::f16>,
            (BF16, _) => Floats<half::bf16>,
            (Q4_0, _) => Small<4, false, 9>,
            (Q4_1, _) => Small<4, true, 10>,
            (Q5_0, _) => Small<5, false, 11>,
            (Q5_1, _) => Small<5, true, 12>,
            (Q2K, _) => k_quants::Q2K,
            (Q3K, _) => k_quants::Q3K,
            (Q4K, _) => k_quants::Q4K,
            (Q5K, _) => k_quants::Q5K,
            (Q6K, _) => k_quants::Q6K)
    }};
    (@match $key:expr, $format:ident, $value:expr, $($pattern:pat => $type:ty),*) => {
        match $key {
            $($pattern => {
                type $format = $type;
                $value
            })*
            (Iq1S | Iq1M | Iq2Xxs | Iq2Xs | Iq2S | Iq3Xxs | Iq3S, _) => unreachable!("a codebook has no format"),
        }
    };
}
pub(super) use with_format;

/// A strip is filled so many columns at a time, since each row writes a little to all their cache lines.
const PACKED_COLUMNS: usize = 512;

/// For the types that can be multiplied in more than one way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Arithmetic {
    Usual,
    NarrowSums,
    Words,
}

/// The shape and format of a packed matrix.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    pub(super) dtype: DType,
    pub(super) arithmetic: Arithmetic,
    pub(super) rows: usize,
    pub(super) cols: usize,
    /// How many such matrices follow each other.
    experts: usize,
}

impl Layout {
    pub fn new(spec: &TensorSpec, isa: Isa) -> Self {
        Self {
            dtype: spec.dtype,
            arithmetic: if isa.has_narrow_sums() { Arithmetic::NarrowSums } else { Arithmetic::Usual },
            rows: spec.rows,
            cols: spec.cols,
            experts: spec.experts.unwrap_or(1),
        }
    }

    /// The same matrix, multiplied in 16-bit integers if it is of 16-bit floats and its width allows.
    pub fn in_words(self) -> Self {
        let fits = matches!(self.dtype, DType::F16 | DType::BF16) && self.cols.is_multiple_of(words::COLUMNS);
        if fits { Self { arithmetic: Arithmetic::Words, ..self } } else { self }
    }

    /// The form that its input must take.
    pub fn form(&self) -> Form {
        match self.dtype.has_codebook() {
            true => Form::LongBytes,
            false => with_format!(self, F => <F as Format>::Input::FORM),
        }
    }

    pub fn bytes(&self) -> usize {
        self.experts * self.strips() * self.strip_bytes()
    }

    pub(super) fn strips(&self) -> usize {
        self.rows.div_ceil(BLOCK)
    }

    #[inline]
    fn strip_bytes(&self) -> usize {
        if self.dtype.uses_table() {
            BLOCK * row_bytes(self.dtype, self.cols)
        } else {
            self.formatted_strip_bytes()
        }
    }

    /// Whether a strip is expanded into a buffer when it meets many tokens.
    #[inline]
    pub(super) fn is_expanded(&self) -> bool {
        self.dtype.uses_table() || self.arithmetic == Arithmetic::NarrowSums && self.form() == Form::LongBytes
    }

    #[inline]
    pub(super) fn expanded_strip_bytes(&self) -> usize {
        match self.form() {
            Form::LongBytes => self.cols / (PIECES * BLOCK) * size_of::<ExpandedBlock>(),
            _ => self.formatted_strip_bytes(),
        }
    }

    #[inline]
    fn formatted_strip_bytes(&self) -> usize {
        with_format!(self, F => self.cols.div_ceil(BLOCK * <F as Format>::Input::SPAN) * size_of::<<F as Format>::Weights>())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub layout: Layout,
    pub data: &'a [u8],
    /// For each expert, padded like a row of outputs. It is empty if the matrix has no bias.
    pub bias: &'a [Lanes],
}

impl Matrix<'_> {
    #[inline(always)]
    pub(super) fn strip(&self, strip: usize) -> &[u8] {
        let size = self.layout.strip_bytes();
        &self.data[strip * size..][..size]
    }

    #[inline]
    pub(super) fn of_expert(&self, expert: usize) -> Self {
        let first_strip = expert * self.layout.strips();
        let bias = self.bias.get(2 * first_strip..).unwrap_or_default();
        Self { data: &self.data[first_strip * self.layout.strip_bytes()..], bias, ..*self }
    }

    /// Decodes one row, which is how an embedding is looked up.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let strip = self.strip(row / BLOCK);
        match self.layout.dtype {
            dtype if dtype.has_levels() => return levels::read_row(dtype, strip, row % BLOCK, out),
            dtype if dtype.has_codebook() => return codebooks::read_row(dtype, strip, row % BLOCK, out),
            _ => {}
        }
        with_format!(self.layout, F => {
            let (strip, span) = (bytemuck::cast_slice(strip), <F as Format>::Input::SPAN);
            for (index, values) in out.chunks_mut(BLOCK).enumerate() {
                values.copy_from_slice(&F::unpack(&strip[index / span], row % BLOCK, index % span)[..values.len()]);
            }
        });
    }
}

impl Kernels {
    /// Rearranges a GGUF tensor into `packed`, which must be zeroed and of the layout's size. `source` gives an
    /// expert's row.
    pub fn pack<'a>(
        &mut self,
        layout: Layout,
        source: impl Fn(usize, usize) -> &'a [u8] + Sync,
        packed: &mut [u8],
    ) {
        let dtype = layout.dtype;
        let pack_row: fn(DType, &[u8], usize, &mut [u8]) = match dtype {
            _ if dtype.has_levels() => levels::pack,
            _ if dtype.has_codebook() => |_, source, row, strip| codebooks::pack(source, row, strip),
            _ => {
                with_format!(layout, F => |dtype, source, row, strip| F::pack(dtype, source, row, bytemuck::cast_slice_mut(strip)))
            }
        };
        let span = row_bytes(dtype, PACKED_COLUMNS);
        let packed_span = Layout { cols: PACKED_COLUMNS, ..layout }.strip_bytes();
        self.pool.run_chunks(packed, layout.strip_bytes(), |index, packed| {
            let (expert, first) = (index / layout.strips(), index % layout.strips() * BLOCK);
            let rows: [&[u8]; BLOCK] = std::array::from_fn(|row| {
                if first + row < layout.rows { source(expert, first + row) } else { &[] }
            });
            for (index, packed) in packed.chunks_mut(packed_span).enumerate() {
                for (row, source) in rows.iter().enumerate().filter(|(_, source)| !source.is_empty()) {
                    pack_row(dtype, &source[index * span..source.len().min((index + 1) * span)], row, packed);
                }
            }
        });
    }
}
