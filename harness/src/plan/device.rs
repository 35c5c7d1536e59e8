//! Hardware profiles: this machine as measured, a shipped data sheet, or a user's TOML file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use plateau_engine::{GpuInfo, Peaks};
use plateau_models::{Bytes, read_text};
use serde::{Deserialize, Serialize};

macro_rules! shipped {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*] };
}

const SHIPPED: [(&str, &str); 7] =
    shipped!["ryzen-9-7950x", "epyc-9654", "xeon-8480", "l4", "rtx-4090", "a100-80gb", "h100-sxm"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Cpu,
    Gpu,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Device {
    pub description: String,
    kind: Kind,
    /// A size such as "24 GiB". A CPU has whatever its machine has.
    memory: Option<String>,
    bandwidth_gb_per_s: f64,
    /// Dense, counting a multiply-accumulate as two operations. Products use the first, attention the second.
    int8_tops: f64,
    fp16_tflops: f64,
    #[serde(skip_deserializing)]
    pub measured: bool,
}

impl Device {
    pub fn measured(description: String, peaks: Peaks) -> Self {
        let [int8_tops, fp16_tflops] =
            [peaks.matmul_macs, peaks.attention_macs].map(|macs| 2.0 * macs / 1e12);
        Self {
            description,
            kind: Kind::Cpu,
            memory: None,
            bandwidth_gb_per_s: peaks.memory_bytes / 1e9,
            int8_tops,
            fp16_tflops,
            measured: true,
        }
    }

    /// Its memory is what is free, after the driver has taken its own.
    pub fn measured_gpu(gpu: GpuInfo, peaks: Peaks) -> Self {
        Self {
            kind: Kind::Gpu,
            memory: Some(format!("{} B", gpu.free_bytes)),
            ..Self::measured(gpu.name, peaks)
        }
    }

    /// A shipped profile's name, or the path of a file.
    pub fn named(name: &str) -> Result<Self> {
        let text = match SHIPPED.iter().find(|shipped| shipped.0.eq_ignore_ascii_case(name)) {
            Some((_, text)) => (*text).into(),
            None if Path::new(name).is_file() => read_text(name.as_ref())?,
            None => {
                return Err(anyhow!(
                    "there is no profile {name:?}: give cpu, cuda, a TOML file, or one of {}",
                    SHIPPED.map(|shipped| shipped.0).join(", ")
                ));
            }
        };
        let device: Self =
            toml::from_str(&text).map_err(|cause| anyhow!("{name} is not a profile: {}", cause.message()))?;
        let rates = [device.bandwidth_gb_per_s, device.int8_tops, device.fp16_tflops];
        ensure!(
            rates.iter().all(|rate| (1e-6..1e9).contains(rate)),
            "{name}: bandwidth_gb_per_s, int8_tops and fp16_tflops must be positive"
        );
        ensure!(
            device.memory_bytes().with_context(|| name.to_owned())?.is_some() || !device.is_gpu(),
            "{name}: a GPU's profile needs its memory"
        );
        Ok(device)
    }

    pub fn is_gpu(&self) -> bool {
        self.kind == Kind::Gpu
    }

    pub fn memory_bytes(&self) -> Result<Option<u64>> {
        let parse = |text: &String| {
            text.parse::<Bytes>()
                .map(|bytes| bytes.0)
                .map_err(|_| anyhow!("memory must be a size such as \"24 GiB\""))
        };
        self.memory.as_ref().map(parse).transpose()
    }

    pub fn peaks(&self) -> Peaks {
        Peaks {
            matmul_macs: self.int8_tops * 0.5e12,
            attention_macs: self.fp16_tflops * 0.5e12,
            memory_bytes: self.bandwidth_gb_per_s * 1e9,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_shipped_profile_opens_and_is_marked_unmeasured() {
        assert!(super::SHIPPED.iter().all(|(name, _)| !super::Device::named(name).unwrap().measured));
    }
}
