//! What a plan is asked for.

use plateau_engine::{Benchmark, Options};
use plateau_models::{Blueprint, Outline};

use super::calibration::Calibration;
use super::device::Device;

pub(crate) struct Question<'a> {
    pub outline: &'a Outline,
    pub draft: Option<Blueprint>,
    /// Why the engine cannot run on the device a model that it runs on a CPU.
    pub device_obstacle: Option<String>,
    pub load: Benchmark,
    pub options: Options,
    pub device: &'a Device,
    /// Only this machine has one.
    pub calibration: Option<&'a Calibration>,
    /// The memory to fit into, where that figure comes from, and how much of it to leave alone.
    pub room: (u64, String),
    pub reserve_bytes: u64,
    /// The budget of the server's requests.
    pub request_bytes: u64,
    pub host_bytes: Option<u64>,
}
