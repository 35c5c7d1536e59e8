//! The rows of a file's tensors, read from a checkpoint and rearranged as llama.cpp has them.

use super::sources::Source;
use crate::{Config, RecurrentKind, Role, RopeLayout, TensorSpec, gguf};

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
    let is_zero_centred =
        config.family.has_zero_centred_norms && spec.role.is_norm() && spec.role != Role::RecurrentNorm;
    let value = |stored: f32| match spec.role {
        _ if is_zero_centred => stored + 1.0,
        Role::DecayRate => -stored.exp(),
        _ => stored,
    };
    match spec.role {
        _ if spec.is_vector() && spec.rows == 1 => {
            (0..spec.cols).map(|output| value(values[stored_output(spec, config, output)])).collect()
        }
        Role::AttentionOutput if delta_rule(spec, config).is_some() => {
            (0..spec.cols).map(|input| values[stored_value(spec, config, input)]).collect()
        }
        _ => values.into_iter().map(value).collect(),
    }
}

/// Where a checkpoint has one of the tensor's outputs.
fn stored_output(spec: &TensorSpec, config: &Config, output: usize) -> usize {
    if let Some(mixer) = delta_rule(spec, config) {
        let first_value = mixer.conv_dim() - mixer.inner_dim;
        return match spec.role {
            Role::ConvInput | Role::Convolution if output >= first_value => {
                first_value + stored_value(spec, config, output - first_value)
            }
            Role::OutputGate => stored_value(spec, config, output),
            Role::WriteStrength | Role::TimeStep | Role::DecayRate => {
                stored_value(spec, config, output * mixer.value_dim()) / mixer.value_dim()
            }
            _ => output,
        };
    }
    match config.family.rope_layout {
        RopeLayout::Neighbours => spec.place_in(RopeLayout::Halves, config, output),
        RopeLayout::Halves => output,
    }
}

fn delta_rule(spec: &TensorSpec, config: &Config) -> Option<crate::Recurrent> {
    config.layers[spec.layer?].recurrent().filter(|mixer| mixer.kind == RecurrentKind::DeltaRule)
}

/// A checkpoint has the value heads that share a key next to each other. In a file, neighbouring heads take the keys in turn.
fn stored_value(spec: &TensorSpec, config: &Config, index: usize) -> usize {
    let mixer = delta_rule(spec, config).expect("it is of a delta rule");
    let (head, element) = (index / mixer.value_dim(), index % mixer.value_dim());
    let stored_head = head % mixer.key_heads * (mixer.heads / mixer.key_heads) + head / mixer.key_heads;
    stored_head * mixer.value_dim() + element
}

/// A row of MXFP4 blocks, from a checkpoint's tensors of 4-bit values and of exponents. Nothing is rounded.
pub(super) fn read_mxfp4(
    spec: &TensorSpec,
    source: &Source,
    nibbles: &[u8],
    exponents: &[u8],
    row: usize,
) -> Vec<u8> {
    let first = (source.first + row * source.row_step) / 32;
    let block = |index: usize| {
        // A checkpoint has neighbours in one byte. A file has value n of a block with value n + 16.
        let nibble = move |n: usize| nibbles[16 * index + n / 2] >> (n % 2 * 4) & 15;
        [exponents[index]].into_iter().chain((0..16).map(move |n| nibble(n) | nibble(n + 16) << 4))
    };
    (first..first + spec.cols / 32).flat_map(block).collect()
}
