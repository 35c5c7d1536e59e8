//! A weight matrix in strips: which format it takes, its size, and packing it from a file's rows.

use plateau_models::gguf::row_bytes;
use plateau_models::{DType, TensorSpec};

use super::format::Format;
use super::input::Form;
use crate::kernels::{BLOCK, Isa, Kernels};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Q8Quads,
    Q8Pairs,
    F32,
    F16,
    Bf16,
}

/// Evaluates an expression with `$format` standing for the [`Format`] of a [`Kind`].
macro_rules! with_format {
    ($kind:expr, $format:ident => $value:expr) => {{
        use $crate::kernels::matmul::format::*;
        use $crate::kernels::matmul::matrix::Kind;
        with_format!(@match $kind, $format, $value,
            Q8Quads: Q8Quads, Q8Pairs: Q8Pairs, F32: Floats<f32>, F16: Floats<half::f16>, Bf16: Floats<half::bf16>)
    }};
    (@match $kind:expr, $format:ident, $value:expr, $($name:ident: $type:ty),*) => {
        match $kind {
            $(Kind::$name => {
                type $format = $type;
                $value
            })*
        }
    };
}
pub(super) use with_format;

/// The shape and format of a packed matrix.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    pub(super) kind: Kind,
    dtype: DType,
    rows: usize,
    cols: usize,
}

impl Layout {
    /// `None` if there is no kernel for the tensor's type.
    pub fn new(spec: &TensorSpec, isa: Isa) -> Option<Self> {
        let kind = match spec.dtype {
            DType::Q8_0 if isa.has_byte_dot() => Kind::Q8Quads,
            DType::Q8_0 => Kind::Q8Pairs,
            DType::F32 => Kind::F32,
            DType::F16 => Kind::F16,
            DType::BF16 => Kind::Bf16,
            _ => return None,
        };
        Some(Self { kind, dtype: spec.dtype, rows: spec.rows, cols: spec.cols })
    }

    /// The form that its input must take.
    pub fn form(&self) -> Form {
        with_format!(self.kind, F => <F as Format>::Input::FORM)
    }

    pub fn bytes(&self) -> usize {
        self.strips() * self.strip_bytes()
    }

    pub(super) fn strips(&self) -> usize {
        self.rows.div_ceil(BLOCK)
    }

    #[inline]
    fn strip_bytes(&self) -> usize {
        self.cols.div_ceil(BLOCK) * with_format!(self.kind, F => size_of::<<F as Format>::Weights>())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub layout: Layout,
    pub data: &'a [u8],
}

impl Matrix<'_> {
    #[inline(always)]
    pub(super) fn strip<F: Format>(&self, strip: usize) -> &[F::Weights] {
        let size = self.layout.strip_bytes();
        bytemuck::cast_slice(&self.data[strip * size..][..size])
    }

    /// Decodes one row, which is how an embedding is looked up.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        with_format!(self.layout.kind, F => {
            for (values, block) in out.chunks_mut(BLOCK).zip(self.strip::<F>(row / BLOCK)) {
                values.copy_from_slice(&F::unpack(block, row % BLOCK)[..values.len()]);
            }
        });
    }
}

impl Kernels {
    /// Rearranges a GGUF tensor's rows into `packed`, which must be zeroed and of the layout's size.
    pub fn pack(&mut self, layout: Layout, source: &[u8], packed: &mut [u8]) {
        let width = row_bytes(layout.dtype, layout.cols);
        self.pool.run_chunks(packed, layout.strip_bytes(), |strip, packed| {
            for (row, source) in source[strip * BLOCK * width..].chunks_exact(width).take(BLOCK).enumerate() {
                with_format!(layout.kind, F => F::pack(source, row, bytemuck::cast_slice_mut(packed)));
            }
        });
    }
}
