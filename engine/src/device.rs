//! Where an engine keeps its model and does its arithmetic.

use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Device {
    #[default]
    Cpu,
    /// An NVIDIA GPU, by its number among those that CUDA shows this process.
    Cuda(u8),
}

/// A GPU as it is now.
#[derive(Debug, Clone)]
pub struct GpuInfo {
    pub name: String,
    /// What is left for an engine, after the driver has taken what it needs for this process.
    pub free_bytes: u64,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
        }
    }
}

impl FromStr for Device {
    type Err = &'static str;

    /// It takes PyTorch's names, and llama.cpp's `none` and `CUDA0`.
    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let device = match text.strip_prefix("cuda") {
            Some("") => Some(Self::Cuda(0)),
            Some(number) => number.strip_prefix(':').unwrap_or(number).parse().ok().map(Self::Cuda),
            None => ["cpu", "none"].contains(&text.as_str()).then_some(Self::Cpu),
        };
        device.ok_or("expected cpu, or one GPU as cuda or cuda:N")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_pytorch_and_llama_cpp_write_them() {
        for (text, device) in [
            ("cpu", Some(Device::Cpu)),
            ("none", Some(Device::Cpu)),
            ("cuda", Some(Device::Cuda(0))),
            ("cuda:3", Some(Device::Cuda(3))),
            (" CUDA1", Some(Device::Cuda(1))),
            ("cuda:", None),
            ("CUDA0,CUDA1", None),
            ("Vulkan0", None),
        ] {
            assert_eq!(text.parse().ok(), device, "{text}");
        }
    }
}
