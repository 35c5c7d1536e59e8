//! The rows of a file's tensors, read from a checkpoint and rearranged as llama.cpp has them.

use super::sources::Source;
use crate::gguf;
use crate::{Config, Role, RopeLayout, TensorSpec};

/// `bytes` are all of the tensor that `source` is a view of.
pub(super) fn read(
    spec: &TensorSpec,
    config: &Config,
    source: &Source,
    bytes: &[u8],
    row: usize,
) -> Vec<f32> {
    let stored_row = if spec.is_bias || spec.role.is_norm() { row } else { stored_output(spec, config, row) };
    let (start, size) = (source.first + stored_row * source.row_step, source.dtype.type_size());
    let element = |column: usize| &bytes[(start + column * source.col_step) * size..][..size];
    let values = match source.col_step {
        1 => gguf::dequantize(source.dtype, &bytes[start * size..][..spec.cols * size]),
        _ => gguf::dequantize(source.dtype, &Vec::from_iter((0..spec.cols).flat_map(element).copied())),
    };
    let is_zero_centred = config.family.has_zero_centred_norms && spec.role.is_norm();
    let value = |stored: f32| match spec.role {
        _ if is_zero_centred => stored + 1.0,
        _ => stored,
    };
    match spec.role {
        _ if spec.is_vector() && spec.rows == 1 => {
            (0..spec.cols).map(|output| value(values[stored_output(spec, config, output)])).collect()
        }
        _ => values.into_iter().map(value).collect(),
    }
}

/// Where a checkpoint has one of the tensor's outputs.
fn stored_output(spec: &TensorSpec, config: &Config, output: usize) -> usize {
    match config.family.rope_layout {
        RopeLayout::Neighbours => spec.place_in(RopeLayout::Halves, config, output),
        RopeLayout::Halves => output,
    }
}
