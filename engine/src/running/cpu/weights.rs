//! The model's weights, repacked into one buffer.

use std::cmp::Reverse;
use std::ops::Range;

use plateau_models::{Blueprint, Model, Part, Role};

use crate::error::Result;
use crate::footprint::Purpose;
use crate::kernels::matmul::{Form, Layout, Matrix, Norm};
use crate::kernels::{BLOCK, Kernels};
use crate::memory::{Buffer, Memory};
use crate::simd::Isa;

struct Tensor {
    part: Part,
    /// `None` for a norm or a bias, which is held as `f32`.
    layout: Option<Layout>,
    bytes: Range<usize>,
}

pub(crate) struct Weights {
    data: Buffer<u8>,
    /// Sorted by layer and role.
    tensors: Vec<Tensor>,
    norm_eps: f32,
    tied: bool,
}

impl Weights {
    /// Reserves room for every tensor, in the order that a step reads them.
    pub fn new(memory: &mut Memory, blueprint: &Blueprint, isa: Isa) -> Result<Self> {
        let mut end = 0;
        let place = |part: Part| {
            let spec = &part.spec;
            let layout = (!spec.role.is_vector()).then(|| Layout::new(spec, isa));
            let start = end;
            end +=
                layout.map_or(spec.cols.next_multiple_of(BLOCK) * size_of::<f32>(), |layout| layout.bytes());
            Tensor { part, layout, bytes: start..end }
        };
        let mut tensors: Vec<Tensor> = blueprint.parts().map(place).collect();
        tensors.sort_by_key(|tensor| (tensor.part.spec.layer, tensor.part.spec.role));
        let data: Buffer<u8> = memory.reserve("weights", end)?;
        for Tensor { part: Part { spec, .. }, bytes, .. } in &tensors {
            memory.record(
                &spec.name(),
                Purpose::Weights(spec.role),
                data.as_ptr().addr() + bytes.start,
                bytes.len(),
            );
        }
        Ok(Self { data, tensors, norm_eps: blueprint.config.norm_eps, tied: blueprint.config.tied })
    }

    pub fn load(&mut self, model: &Model, kernels: &mut Kernels) -> Result<()> {
        // A tensor is resident twice while it is copied. With the largest first, that never sets the peak.
        let mut order: Vec<&Tensor> = self.tensors.iter().collect();
        order.sort_by_key(|tensor| (tensor.part.spec.layer, Reverse(tensor.bytes.len())));
        for Tensor { part, layout, bytes } in order {
            let packed = &mut self.data[bytes.clone()];
            model.with_tensor(part, |source| match layout {
                Some(layout) => kernels.pack(*layout, |expert, row| source.row(expert, row), packed),
                None => bytemuck::cast_slice_mut(packed)[..part.spec.cols].copy_from_slice(&source.vector()),
            })?;
        }
        Ok(())
    }

    /// The forms of input that the matrices with a `wanted` role take. An embedding counts if it is the head too.
    pub fn forms(&self, wanted: impl Fn(Role) -> bool) -> Vec<Form> {
        let is_wanted = |role| wanted(role) && (self.tied || role != Role::Embedding);
        self.tensors
            .iter()
            .filter(|tensor| is_wanted(tensor.part.spec.role))
            .filter_map(|tensor| Some(tensor.layout?.form()))
            .collect()
    }

    pub fn matrix(&self, layer: Option<usize>, role: Role) -> Matrix<'_> {
        let tensor = self
            .find(layer, if self.tied && role == Role::Output { Role::Embedding } else { role })
            .expect("a tensor of the blueprint");
        Matrix {
            layout: tensor.layout.expect("the role of a matrix"),
            data: &self.data[tensor.bytes.clone()],
        }
    }

    /// `None` if the model has no such norm.
    pub fn norm(&self, layer: Option<usize>, role: Role) -> Option<Norm<'_>> {
        Some(Norm {
            weights: bytemuck::cast_slice(&self.data[self.find(layer, role)?.bytes.clone()]),
            epsilon: self.norm_eps,
        })
    }

    pub fn bias(&self, layer: Option<usize>, role: Role) -> Option<&[f32]> {
        Some(bytemuck::cast_slice(&self.data[self.find(layer, role)?.bytes.clone()]))
    }

    fn find(&self, layer: Option<usize>, role: Role) -> Option<&Tensor> {
        let found = self
            .tensors
            .binary_search_by_key(&(layer, role), |tensor| (tensor.part.spec.layer, tensor.part.spec.role));
        found.ok().map(|index| &self.tensors[index])
    }
}
