//! What will fit and how fast it will run, from a model's shape alone.

mod calibration;
mod device;
mod memory;
mod speed;
mod text;

use anyhow::Result;
pub(crate) use calibration::Calibration;
pub(crate) use device::Device;
use memory::{Capacity, MemoryPlan, Sizer, Spread};
use plateau_engine::{Benchmark, KvType, Options};
use plateau_models::Outline;
use serde::Serialize;
use speed::{Estimate, OpRow};

use crate::report::SCHEMA_VERSION;

pub(crate) struct Question<'a> {
    pub outline: &'a Outline,
    pub load: Benchmark,
    pub options: Options,
    pub device: &'a Device,
    /// Only this machine has one.
    pub calibration: Option<&'a Calibration>,
    /// The memory to fit into, where that figure comes from, and how much of it to leave alone.
    pub room: (u64, String),
    pub reserve_bytes: u64,
    pub host_bytes: Option<u64>,
}

/// For `plateau bench` with the same options.
#[derive(Serialize)]
struct Predicted {
    peak_rss_bytes: u64,
    #[serde(flatten)]
    speed: Estimate,
}

#[derive(Default, Serialize)]
pub(crate) struct Commands {
    pub serve: Option<String>,
    pub convert: Option<String>,
    pub llama_server: String,
    pub harness: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct Plan {
    schema_version: u32,
    pub fits: bool,
    model: String,
    load: String,
    /// Why this engine cannot run the plan, if it cannot.
    pub obstacle: Option<String>,
    predicted: Predicted,
    pub memory: MemoryPlan,
    capacity: Vec<Capacity>,
    spread: Option<Spread>,
    device: Device,
    analytic: Estimate,
    /// `None` without a calibration.
    empirical: Option<Estimate>,
    prefill_operations: Vec<OpRow>,
    decode_operations: Vec<OpRow>,
    pub commands: Commands,
}

impl Plan {
    pub fn new(question: &Question) -> Result<Self> {
        let Question { outline, load, device, .. } = *question;
        load.check_context(outline.blueprint.config.context)?;
        let sizer = Sizer { question };
        let memory = sizer.plan()?;
        let ([prefill_operations, decode_operations], analytic, empirical) = speed::estimate(question);
        let gpu = || device.is_gpu().then(|| "it runs only on CPUs".into());
        Ok(Self {
            schema_version: SCHEMA_VERSION,
            fits: memory.left_bytes >= 0,
            model: outline.blueprint.name.clone(),
            load: format!("{} × ({} + {}) tokens", load.parallel, load.prompt_len, load.gen_len),
            obstacle: outline.obstacle.clone().or_else(gpu),
            predicted: Predicted { peak_rss_bytes: memory.peak_bytes, speed: empirical.unwrap_or(analytic) },
            capacity: KvType::ALL.map(|kv_type| sizer.capacity(kv_type)).into(),
            spread: sizer.spread(&memory),
            memory,
            device: device.clone(),
            analytic,
            empirical,
            prefill_operations,
            decode_operations,
            commands: Commands::default(),
        })
    }
}
