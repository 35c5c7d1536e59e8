//! The model's weights, repacked into one buffer.

use std::cmp::Reverse;
use std::ops::Range;

use plateau_models::{Blueprint, Model, Part, Role};

use crate::error::Result;
use crate::footprint::Purpose;
use crate::kernels::matmul::{Layout, Matrix, Norm};
use crate::kernels::{BLOCK, Kernels};
use crate::memory::{Buffer, Memory};
use crate::simd::{Isa, Lanes};

struct Tensor {
    part: Part,
    /// `None` for vectors, which are held as `f32`, each padded to whole blocks.
    layout: Option<Layout>,
    bytes: Range<usize>,
}

/// For each role, the numbers of the tensors that are its weights and its bias.
type Index = [[Option<u32>; 2]; Role::COUNT];

pub(crate) struct Weights {
    data: Buffer<u8>,
    tensors: Vec<Tensor>,
    /// One for the tensors outside the layers, and then one for each layer.
    indices: Vec<Index>,
    norm_eps: f32,
}

/// The tensors of one layer, or those outside the layers.
#[derive(Clone, Copy)]
pub(crate) struct LayerWeights<'a> {
    all: &'a Weights,
    index: &'a Index,
}

impl Weights {
    /// Reserves room for every tensor, in the order of a file.
    pub fn new(memory: &mut Memory, blueprint: &Blueprint, isa: Isa) -> Result<Self> {
        let (mut tensors, mut end) = (Vec::new(), 0_usize);
        let mut indices = vec![[[None; 2]; Role::COUNT]; 1 + blueprint.config.layers.len()];
        for part in blueprint.parts() {
            let (spec, start) = (&part.spec, end.next_multiple_of(size_of::<Lanes>()));
            // An encoder always has many tokens at once, so it is bound by arithmetic, and never by memory.
            let is_in_words = blueprint.config.family.is_encoder() && spec.layer.is_some();
            let layout = (!spec.is_vector()).then(|| Layout::new(spec, isa));
            let layout = if is_in_words { layout.map(Layout::in_words) } else { layout };
            let (count, length) = spec.vectors();
            end = start
                + layout.map_or(count * length.next_multiple_of(BLOCK) * size_of::<f32>(), |layout| {
                    layout.bytes()
                });
            let index = &mut indices[spec.layer.map_or(0, |layer| layer + 1)];
            index[spec.role as usize][usize::from(spec.is_bias)] = Some(tensors.len() as u32);
            tensors.push(Tensor { part, layout, bytes: start..end });
        }
        let data: Buffer<u8> = memory.reserve("weights", end)?;
        for Tensor { part: Part { spec, .. }, bytes, .. } in &tensors {
            memory.record(
                &spec.name(),
                Purpose::Weights(spec.role),
                data.as_ptr().addr() + bytes.start,
                bytes.len(),
            );
        }
        Ok(Self { data, tensors, indices, norm_eps: blueprint.config.norm_eps })
    }

    pub fn load(&mut self, model: &Model, kernels: &mut Kernels) -> Result<()> {
        // A tensor is resident twice while it is copied. With the largest first, that never sets the peak.
        let mut order: Vec<&Tensor> = self.tensors.iter().collect();
        order.sort_by_key(|tensor| (tensor.part.spec.layer, Reverse(tensor.bytes.len())));
        for Tensor { part, layout, bytes } in order {
            let packed = &mut self.data[bytes.clone()];
            model.with_tensor(part, |source| match layout {
                Some(layout) => kernels.pack(*layout, |expert, row| source.row(expert, row), packed),
                None => {
                    let length = part.spec.vectors().1;
                    let padded = bytemuck::cast_slice_mut(packed).chunks_mut(length.next_multiple_of(BLOCK));
                    padded
                        .zip(source.vector().chunks(length))
                        .for_each(|(place, vector)| place[..length].copy_from_slice(vector));
                }
            })?;
        }
        Ok(())
    }

    /// Those of the matrices with a `wanted` role.
    pub fn layouts(&self, wanted: impl Fn(Role) -> bool) -> Vec<Layout> {
        self.tensors
            .iter()
            .filter(|tensor| wanted(tensor.part.spec.role))
            .filter_map(|tensor| tensor.layout)
            .collect()
    }

    /// The rows of the tallest matrix with this role, or 0 if there is none.
    pub fn most_outputs(&self, role: Role) -> usize {
        let specs = self.tensors.iter().map(|tensor| tensor.part.spec);
        specs.filter(|spec| spec.role == role && !spec.is_bias).map(|spec| spec.rows).max().unwrap_or(0)
    }

    pub fn of_layer(&self, layer: usize) -> LayerWeights<'_> {
        LayerWeights { all: self, index: &self.indices[layer + 1] }
    }

    pub fn outside_layers(&self) -> LayerWeights<'_> {
        LayerWeights { all: self, index: &self.indices[0] }
    }
}

impl<'a> LayerWeights<'a> {
    pub fn has(self, role: Role) -> bool {
        self.find(role, false).is_some()
    }

    /// With its bias, if it has one. It panics if there is no such matrix.
    pub fn matrix(self, role: Role) -> Matrix<'a> {
        self.optional_matrix(role).expect("a tensor of the blueprint")
    }

    pub fn optional_matrix(self, role: Role) -> Option<Matrix<'a>> {
        let (tensor, data) = self.find(role, false)?;
        Some(Matrix { layout: tensor.layout.expect("the role of a matrix"), data, bias: self.bias(role) })
    }

    pub fn norm(self, role: Role) -> Option<Norm<'a>> {
        Some(Norm { weights: bytemuck::cast_slice(self.find(role, false)?.1), epsilon: self.all.norm_eps })
    }

    /// With its padding. It is empty if there is none.
    pub fn vector(self, role: Role) -> &'a [f32] {
        self.find(role, false).map_or(&[], |(_, data)| bytemuck::cast_slice(data))
    }

    /// As [`Self::vector`].
    pub fn bias(self, role: Role) -> &'a [Lanes] {
        self.find(role, true).map_or(&[], |(_, data)| bytemuck::cast_slice(data))
    }

    fn find(self, role: Role, is_bias: bool) -> Option<(&'a Tensor, &'a [u8])> {
        let tensor = &self.all.tensors[self.index[role as usize][usize::from(is_bias)]? as usize];
        Some((tensor, &self.all.data[tensor.bytes.clone()]))
    }
}
