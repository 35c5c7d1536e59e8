//! The model's weights in one buffer on the GPU, with each matrix as tiles of its size in the file.

use plateau_models::{Blueprint, DType, Model, Part, Role, TensorRows, TensorSpec};

use super::buffers::Allocator;
use super::driver::{DevicePointer, Stream};
use super::layout::{BLOCK_COLUMNS, TILE_ROWS, WARP};

use crate::error::Result;
use crate::footprint::Purpose;
use crate::threads::ThreadPool;

/// A q8_0 block is an f16 scale, and then a byte for each column.
const SCALE_BYTES: usize = 2;
const QUANT_BYTES: usize = WARP * 16;
/// The size of a `WeightTile`.
const TILE_BYTES: usize = QUANT_BYTES + TILE_ROWS * SCALE_BYTES;
/// A matrix is repacked and copied in pieces of about this size, so that the host never holds much of it.
const PIECE_BYTES: usize = 8 << 20;

/// One matrix, or several that follow each other and are multiplied as one.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub start: DevicePointer,
    /// Down and across.
    pub tiles: usize,
    pub blocks: usize,
}

pub struct Weights {
    /// Sorted by layer and role, which is also their order in the buffer.
    tensors: Vec<(Part, DevicePointer)>,
    is_tied: bool,
}

fn packed_bytes(spec: &TensorSpec) -> usize {
    match spec.is_vector() {
        true => spec.cols * size_of::<f32>(),
        false => spec.rows.div_ceil(TILE_ROWS) * (spec.cols / BLOCK_COLUMNS) * TILE_BYTES,
    }
}

impl Weights {
    pub fn new(allocator: &mut Allocator, blueprint: &Blueprint) -> Result<Self> {
        let mut parts = Vec::from_iter(blueprint.parts());
        parts.sort_by_key(|part| (part.spec.layer, part.spec.role));
        let sizes = parts
            .iter()
            .map(|Part { spec, .. }| (spec.name(), Purpose::Weights(spec.role), packed_bytes(spec)));
        let starts = allocator.adjacent(&Vec::from_iter(sizes))?;
        Ok(Self { tensors: parts.into_iter().zip(starts).collect(), is_tied: blueprint.config.tied })
    }

    pub fn load(&self, model: &Model, stream: &Stream, pool: &mut ThreadPool) -> Result<()> {
        let mut piece = Vec::new();
        for (part, start) in &self.tensors {
            let mut copied = Ok(());
            model.with_tensor(part, |source| {
                copied = match part.spec.is_vector() {
                    true => stream.upload(&source.vector(), *start),
                    false => upload_matrix(&part.spec, &source, *start, stream, pool, &mut piece),
                }
            })?;
            copied?;
        }
        Ok(())
    }

    pub fn vector(&self, layer: Option<usize>, role: Role) -> DevicePointer {
        self.find(layer, role).1
    }

    /// The matrices of these roles as one. They must be neighbours in the order of roles.
    pub fn matrix(&self, layer: Option<usize>, roles: &[Role]) -> Matrix {
        let (first, start) = self.find(layer, roles[0]);
        Matrix {
            start: *start,
            tiles: roles.iter().map(|role| self.find(layer, *role).0.spec.rows.div_ceil(TILE_ROWS)).sum(),
            blocks: first.spec.cols / BLOCK_COLUMNS,
        }
    }

    fn find(&self, layer: Option<usize>, role: Role) -> &(Part, DevicePointer) {
        let role = if self.is_tied && role == Role::Output { Role::Embedding } else { role };
        let found =
            self.tensors.binary_search_by_key(&(layer, role), |(part, _)| (part.spec.layer, part.spec.role));
        &self.tensors[found.expect("a tensor of the blueprint")]
    }
}

fn upload_matrix(
    spec: &TensorSpec,
    source: &TensorRows,
    start: DevicePointer,
    stream: &Stream,
    pool: &mut ThreadPool,
    piece: &mut Vec<u8>,
) -> Result<()> {
    let (strips, strip_bytes) = (spec.rows.div_ceil(TILE_ROWS), spec.cols / BLOCK_COLUMNS * TILE_BYTES);
    let strips_in_piece = PIECE_BYTES.div_ceil(strip_bytes);
    for first_strip in (0..strips).step_by(strips_in_piece) {
        piece.resize(strips_in_piece.min(strips - first_strip) * strip_bytes, 0);
        pool.run_chunks(piece, strip_bytes, |index, strip| {
            for place in 0..TILE_ROWS {
                // The last row fills up the last strip. Nothing reads what is computed from those copies.
                let row = ((first_strip + index) * TILE_ROWS + place).min(spec.rows - 1);
                pack_row(source.row(0, row), place, strip);
            }
        });
        stream.upload(piece, start.offset(first_strip * strip_bytes))?;
    }
    Ok(())
}

/// Writes a row of q8_0 blocks as row `place` of a strip of tiles.
fn pack_row(row: &[u8], place: usize, strip: &mut [u8]) {
    let (lane_group, half) = (place % 8, place / 8);
    for (block, tile) in row.chunks_exact(DType::Q8_0.type_size()).zip(strip.as_chunks_mut::<TILE_BYTES>().0)
    {
        let ((scale, quants), (tile_quants, tile_scales)) =
            (block.split_at(SCALE_BYTES), tile.split_at_mut(QUANT_BYTES));
        tile_scales.as_chunks_mut::<SCALE_BYTES>().0[2 * lane_group + half].copy_from_slice(scale);
        for (lane, eight) in (4 * lane_group..).zip(quants.as_chunks::<8>().0) {
            tile_quants.as_chunks_mut().0[2 * lane + half] = eight.map(|quant| quant ^ 0x80);
        }
    }
}
