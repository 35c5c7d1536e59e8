//! The runner for NVIDIA GPUs: Llama models in q8_0, with a step as one CUDA graph.
//!
//! It needs only the driver, which is loaded when a GPU is first asked for. The kernels are in `kernels/`, and are
//! embedded as PTX.

mod batch;
mod buffers;
mod driver;
mod forward;
mod layout;
mod peaks;
mod runner;
mod weights;

pub(crate) use driver::Gpu;
pub(crate) use peaks::measure_peaks;
use plateau_models::{Blueprint, DType, LlamaShape, Scales, gguf};
pub(crate) use runner::CudaRunner;

use crate::error::{Error, Result};
use crate::kv_type::KvType;

pub(crate) fn check_support(Blueprint { config, tensors, .. }: &Blueprint, kv_type: KvType) -> Result<()> {
    let has_plain_scales =
        config.scales == Scales::NONE && config.rope.scaling.is_none_or(|scaling| scaling.temperature == 0.0);
    let other_type = tensors.iter().find(|tensor| !tensor.is_vector() && tensor.dtype != DType::Q8_0);
    let shape = LlamaShape::of(config);
    let obstacle = if config.family.architecture != "llama" {
        format!("its architecture is {}, and the GPU runs only llama", config.family.architecture)
    } else if config.experts().is_some() {
        "it is a mixture of experts".into()
    } else if config.window().is_some() {
        "it has a sliding window".into()
    } else if shape.is_none() || !has_plain_scales || !config.generates() {
        "it has biases, scale factors or layers that Llama lacks".into()
    } else if let Some(head_dim) =
        shape.map(|shape| shape.head_dim).filter(|size| forward::attention_kernel(*size).is_none())
    {
        format!("its head size is {head_dim}, and the GPU takes 32, 64 or 128")
    } else if let Some(tensor) = other_type {
        format!("{} is {}, and the GPU takes only Q8_0", tensor.name(), gguf::type_name(tensor.dtype))
    } else if kv_type != KvType::default() {
        format!("the GPU's KV cache is always f16, and --kv-type is {kv_type}")
    } else {
        return Ok(());
    };
    Err(Error::NotForGpu(obstacle))
}
