//! Running a batch through a model, on the CPU or on a GPU.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod profile;
pub(crate) mod runner;

use plateau_models::Blueprint;

use crate::capacity::Capacity;
use crate::device::{Device, GpuInfo};
use crate::error::Result;
use crate::kv_type::KvType;
use crate::memory::Memory;
use crate::options::Options;
use cpu::CpuRunner;
use cuda::{CudaRunner, Gpu};
use runner::{Loading, Runner, Stage};

pub(crate) fn new_runner(
    memory: &mut Memory,
    blueprint: &Blueprint,
    options: &Options,
    capacity: &Capacity,
    loading: Option<Loading>,
    reached: impl FnMut(Stage),
) -> Result<Box<dyn Runner>> {
    options.device.check_support(blueprint, options.kv_type)?;
    Ok(match options.device {
        Device::Cpu => Box::new(CpuRunner::new(memory, blueprint, options, capacity, loading, reached)?),
        Device::Cuda(number) => {
            Box::new(CudaRunner::new(memory, blueprint, options, capacity, number, loading, reached)?)
        }
    })
}

impl Device {
    /// Starts the driver, if this is a GPU.
    pub fn gpu(self) -> Result<Option<GpuInfo>> {
        let Self::Cuda(number) = self else { return Ok(None) };
        let gpu = Gpu::open(number)?;
        Ok(Some(GpuInfo { name: gpu.name.clone(), free_bytes: gpu.free_bytes()? }))
    }

    /// Refuses a model that this kind of device cannot run. It needs no device to be present.
    pub fn check_support(self, blueprint: &Blueprint, kv_type: KvType) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda(_) => cuda::check_support(blueprint, kv_type),
        }
    }
}
