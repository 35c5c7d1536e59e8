//! The model's weights, repacked into one buffer.

use std::cmp::Reverse;
use std::ops::Range;

use plateau_models::gguf::dequantize;
use plateau_models::{Blueprint, Model, Role, TensorSpec};

use crate::Result;
use crate::kernels::matmul::{Layout, Matrix, Norm};
use crate::kernels::{BLOCK, Isa, Kernels};
use crate::memory::{Buffer, Memory, Purpose};

struct Tensor {
    spec: TensorSpec,
    /// `None` for a norm, which is held as `f32`.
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
        let place = |spec: &TensorSpec| {
            let layout = (!spec.role.is_norm()).then(|| Layout::new(spec, isa));
            let start = end;
            end +=
                layout.map_or(spec.cols.next_multiple_of(BLOCK) * size_of::<f32>(), |layout| layout.bytes());
            Tensor { spec: *spec, layout, bytes: start..end }
        };
        let mut tensors: Vec<Tensor> = blueprint.tensors.iter().map(place).collect();
        tensors.sort_by_key(|tensor| (tensor.spec.layer, tensor.spec.role));
        let data: Buffer<u8> = memory.reserve("weights", end)?;
        for Tensor { spec, bytes, .. } in &tensors {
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
        order.sort_by_key(|tensor| (tensor.spec.layer, Reverse(tensor.bytes.len())));
        for Tensor { spec, layout, bytes } in order {
            let packed = &mut self.data[bytes.clone()];
            model.with_tensor(spec, |source| match layout {
                Some(layout) => kernels.pack(*layout, source, packed),
                None => bytemuck::cast_slice_mut(packed)[..spec.cols]
                    .copy_from_slice(&dequantize(spec.dtype, source)),
            })?;
        }
        Ok(())
    }

    /// The layouts of the matrices that are multiplied.
    pub fn layouts(&self) -> impl Iterator<Item = Layout> {
        self.tensors
            .iter()
            .filter(|tensor| self.tied || tensor.spec.role != Role::Embedding)
            .filter_map(|t| t.layout)
    }

    pub fn matrix(&self, layer: Option<usize>, role: Role) -> Matrix<'_> {
        let tensor = self.find(layer, if self.tied && role == Role::Output { Role::Embedding } else { role });
        Matrix {
            layout: tensor.layout.expect("the role of a matrix"),
            data: &self.data[tensor.bytes.clone()],
        }
    }

    pub fn norm(&self, layer: Option<usize>, role: Role) -> Norm<'_> {
        let weights = bytemuck::cast_slice(&self.data[self.find(layer, role).bytes.clone()]);
        Norm { weights, epsilon: self.norm_eps }
    }

    fn find(&self, layer: Option<usize>, role: Role) -> &Tensor {
        let found =
            self.tensors.binary_search_by_key(&(layer, role), |tensor| (tensor.spec.layer, tensor.spec.role));
        &self.tensors[found.expect("a tensor of the blueprint")]
    }
}
