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
use plateau_models::{Blueprint, Config, DType, gguf};
pub(crate) use runner::CudaRunner;

use crate::error::{Error, Result};
use crate::kv_type::KvType;

pub(crate) fn check_support(Blueprint { config, tensors, .. }: &Blueprint, kv_type: KvType) -> Result<()> {
    let has_plain_scales = config.scales == Config::PLAIN.scales
        && config.stretch.is_none_or(|stretch| stretch.temperature == 0.0);
    let other_type = tensors.iter().find(|tensor| !tensor.role.is_vector() && tensor.dtype != DType::Q8_0);
    let obstacle = if config.family != Config::PLAIN.family {
        format!("its architecture is {}, and the GPU runs only llama", config.family.architecture)
    } else if config.experts.is_some() {
        "it is a mixture of experts".into()
    } else if config.window.is_some() {
        "it has a sliding window".into()
    } else if config.has_biases || !has_plain_scales {
        "it has biases or scale factors that Llama lacks".into()
    } else if forward::attention_kernel(config.head_dim).is_none() {
        format!("its head size is {}, and the GPU takes 32, 64 or 128", config.head_dim)
    } else if let Some(tensor) = other_type {
        format!("{} is {}, and the GPU takes only Q8_0", tensor.name(), gguf::type_name(tensor.dtype))
    } else if kv_type != KvType::default() {
        format!("the GPU's KV cache is always f16, and --kv-type is {kv_type}")
    } else {
        return Ok(());
    };
    Err(Error::NotForGpu(obstacle))
}
