//! A plan: the memory and the speed that a question comes to.

use anyhow::Result;
use plateau_engine::KvType;
use serde::Serialize;

use super::device::Device;
use super::disk::DiskPlan;
use super::memory::{Capacity, MemoryPlan, Sizer, Spread};
use super::question::Question;
use super::speed::{self, Estimate, OpRow};
use crate::report::SCHEMA_VERSION;

/// For `plateau bench` with the same options.
#[derive(Serialize)]
pub(super) struct Predicted {
    /// On a GPU this is the peak in its memory, not the host's.
    pub peak_rss_bytes: u64,
    #[serde(flatten)]
    pub speed: Estimate,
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
    pub(super) has_headroom: bool,
    pub(super) model: String,
    pub(super) load: String,
    /// Why this engine cannot run the plan, if it cannot.
    pub obstacle: Option<String>,
    #[serde(skip)]
    pub(super) is_model_supported: bool,
    pub(super) predicted: Predicted,
    pub memory: MemoryPlan,
    pub(super) capacity: Vec<Capacity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) disk_cache: Option<DiskPlan>,
    pub(super) spread: Option<Spread>,
    pub(super) device: Device,
    pub(super) analytic: Estimate,
    /// `None` without a calibration.
    pub(super) empirical: Option<Estimate>,
    pub(super) prefill_operations: Vec<OpRow>,
    /// Empty for a model that generates nothing.
    pub(super) decode_operations: Vec<OpRow>,
    pub commands: Commands,
}

impl Plan {
    pub fn has_decode(&self) -> bool {
        !self.decode_operations.is_empty()
    }

    pub fn new(question: &Question) -> Result<Self> {
        let Question { outline, load, device, .. } = *question;
        load.check_context(outline.blueprint.config.context)?;
        let sizer = Sizer { question };
        let memory = sizer.plan()?;
        let ([prefill_operations, decode_operations], analytic, empirical) = speed::estimate(question);
        Ok(Self {
            schema_version: SCHEMA_VERSION,
            fits: memory.left_bytes >= 0,
            has_headroom: memory.left_bytes >= 0 && memory.has_headroom(),
            model: outline.blueprint.name.clone(),
            load: match load.gen_len {
                0 => format!("{} × {} tokens", load.parallel, load.prompt_len),
                _ => format!("{} × ({} + {}) tokens", load.parallel, load.prompt_len, load.gen_len),
            },
            obstacle: outline.obstacle.clone().or_else(|| question.device_obstacle.clone()),
            is_model_supported: outline.obstacle.is_none(),
            predicted: Predicted { peak_rss_bytes: memory.peak_bytes, speed: empirical.unwrap_or(analytic) },
            capacity: KvType::ALL
                .into_iter()
                .filter(|kv_type| kv_type.suits(&outline.blueprint.config))
                .filter(|kv_type| question.options.device.check_support(&outline.blueprint, *kv_type).is_ok())
                .map(|kv_type| sizer.capacity(kv_type))
                .collect(),
            disk_cache: DiskPlan::new(question),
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
