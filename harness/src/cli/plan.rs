//! `harness plan`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use plateau_cli::shared::{BenchmarkArgs, DiskCacheArgs, DraftArg, ModelArg, TuningArgs, output, report};
use plateau_engine::{
    self as engine, Available, Benchmark, Footprint, KvType, Options, Peaks, REQUEST_MEMORY,
};
use plateau_models::{Bytes, Source};

use super::command::quote;
use super::options::size;
use crate::plan::{Calibration, Commands, Device, Plan, Question};

/// Say what will fit and how fast it will run, without loading the weights
#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    load: BenchmarkArgs,
    /// Size the model as this type, such as Q4_K_M, whatever it is now
    #[arg(long, value_name = "TYPE")]
    quant: Option<plateau_models::Quantization>,
    /// The memory to fit into, such as 16G or "16 GiB" [default: the device's, or what is available here]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<Bytes>,
    /// Memory to leave for other things
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = size)]
    reserve: Bytes,
    /// What the requests of plateau serve share
    #[arg(long, value_name = "SIZE", default_value_t = REQUEST_MEMORY, value_parser = size)]
    request_memory: Bytes,
    /// The hardware: this machine's, measured, as cpu, cuda or cuda:N; or a profile's name or TOML file
    #[arg(long, visible_alias = "profile", value_name = "NAME", default_value = "cpu")]
    device: String,
    /// Measure this machine's CPU again, instead of using the saved calibration
    #[arg(long, conflicts_with = "device")]
    recalibrate: bool,
    /// Write the plan as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    engine: TuningArgs,
    #[command(flatten)]
    draft: DraftArg,
    #[command(flatten)]
    disk: DiskCacheArgs,
}

impl PlanArgs {
    pub fn run(self) -> Result<ExitCode> {
        let json = output(&self.json, &self.model.model.files())?;
        let (target, other) = self.hardware()?;
        let (outline, load) = (self.model.model.outline()?, Benchmark::from(self.load));
        let load = if outline.blueprint.config.generates() { load } else { Benchmark { gen_len: 0, ..load } };
        let outline = self.quant.into_iter().fold(outline, plateau_models::Outline::quantized);
        let draft = self.draft.blueprint(&self.engine.options())?;
        let refusal = [&outline.blueprint]
            .into_iter()
            .chain(&draft)
            .find_map(|blueprint| target.check_support(blueprint, self.engine.kv_type).err());
        // What the engine cannot run on a GPU is sized as it is on a CPU.
        let options = Options {
            device: if refusal.is_none() { target } else { engine::Device::Cpu },
            disk_cache: self.disk.planned(),
            ..self.engine.options()
        };
        // What cannot be planned is refused before the seconds that a calibration takes.
        load.check_context(outline.blueprint.config.context)?;
        Footprint::predict(&outline.blueprint, &load.options(options.clone()))?;

        let available = Available::now();
        let here = available.map(|here| {
            (here.bytes, if here.cgroup_limit.is_some() { "the cgroup's limit" } else { "available memory" })
        });
        let is_measured = other.as_ref().is_some_and(|device| device.measured);
        let own = other.as_ref().map(Device::memory_bytes).transpose()?.flatten().map(|bytes| {
            (bytes, if is_measured { "the device's free memory" } else { "the device's memory" })
        });
        let (room, source) = self
            .memory
            .map(|bytes| (bytes.0, "--memory"))
            .or(own)
            .or(here)
            .context("this system does not say how much memory it has: give --memory")?;
        let (device, calibration) = match other {
            Some(device) => (device, None),
            None => {
                let calibration =
                    Calibration::get(&Options { disk_cache: None, ..options.clone() }, self.recalibrate)?;
                (Device::measured(calibration.machine.clone(), calibration.peaks()), Some(calibration))
            }
        };
        let mut plan = Plan::new(&Question {
            outline: &outline,
            draft,
            device_obstacle: refusal.map(|refusal| match refusal {
                engine::Error::NotForGpu(reason) => reason,
                other => other.to_string(),
            }),
            load,
            options,
            device: &device,
            calibration: calibration.as_ref(),
            room: (room, source.into()),
            reserve_bytes: self.reserve.0,
            request_bytes: self.request_memory.0,
            host_bytes: here.map(|here| here.0),
        })?;
        plan.commands = self.commands(&plan, target);
        report(json.as_ref(), &plan, &plan.to_text())?;
        Ok(ExitCode::from(u8::from(!plan.fits)))
    }

    /// Where the engine would run, and what is known of that hardware. This machine's CPU is calibrated later.
    fn hardware(&self) -> Result<(engine::Device, Option<Device>)> {
        let Ok(local) = self.device.parse::<engine::Device>() else {
            let profile = Device::named(&self.device)?;
            let target = if profile.is_gpu() { engine::Device::Cuda(0) } else { engine::Device::Cpu };
            return Ok((target, Some(profile)));
        };
        let Some(gpu) = local.gpu()? else { return Ok((local, None)) };
        let peaks = Peaks::of(&Options { device: local, ..Options::default() })?;
        Ok((local, Some(Device::measured_gpu(gpu, peaks))))
    }

    fn commands(&self, plan: &Plan, target: engine::Device) -> Commands {
        let is_gpu = target != engine::Device::Cpu;
        let (Benchmark { parallel, prompt_len, gen_len }, engine) = (self.load.into(), &self.engine);
        let (source, pool) = (&self.model.model, plan.memory.pool_tokens);
        let model = quote([source.to_string().as_str()]);
        // That file has yet to be downloaded or made, so the commands can only stand a name in for it.
        let quantized = self.quant.map(|quant| Source::Path(format!("model-{quant}.gguf").into()));
        let model = quantized.as_ref().map_or(model, Source::to_string);
        let threads = engine.threads.map_or(String::new(), |threads| format!(" --threads {threads}"));
        let (ours, theirs) = match engine.kv_type {
            KvType::I16 => ("", ""),
            KvType::Q8 => (" --kv-type q8_0", " --cache-type-k q8_0 --cache-type-v q8_0"),
        };
        let ours = match engine.batch_size == Options::default().batch_tokens {
            true => ours.into(),
            false => format!("{ours} --batch-size {}", engine.batch_size),
        };
        let ours = ours
            + &engine
                .state_checkpoints
                .map_or(String::new(), |count| format!(" --state-checkpoints {count}"));
        let ours = if is_gpu { format!("{ours} --device {target}") } else { ours };
        let disk = self.disk.planned().map(|disk| {
            format!(" --cache-dir {} --cache-disk {}", quote([&*disk.folder.to_string_lossy()]), disk.size.0)
        });
        let ours = ours + &disk.unwrap_or_default();
        let sizes = format!("--parallel {parallel} --ctx-size {pool}{threads}");
        let budget = match self.request_memory {
            REQUEST_MEMORY => String::new(),
            other => format!(" --request-memory {}", other.0),
        };
        let draft = self
            .draft
            .draft_model
            .iter()
            .map(|draft| format!(" --draft-model {}", quote([draft.to_string().as_str()])));
        let draft =
            String::from_iter(draft.chain(engine.draft_max.map(|tokens| format!(" --draft-max {tokens}"))));
        let is_runnable = plan.obstacle.is_none() && plan.fits;
        let file = match source {
            _ if quantized.is_some() => Some(format!("--model {model}")),
            Source::Path(path) if path.is_file() => Some(format!("--model {model}")),
            Source::Hub { repo, file: Some(file) } => Some(format!("--hf-repo {repo} --hf-file {file}")),
            Source::Quantised { .. } => Some(format!("--hf-repo {}", &source.to_string()["hf:".len()..])),
            _ => None,
        };
        let layers = if is_gpu { " --n-gpu-layers 999" } else { "" };
        Commands {
            serve: is_runnable.then(|| format!("plateau serve --model {model} {sizes}{ours}{draft}{budget}")),
            convert: (file.is_none() && plan.obstacle.is_none()).then(|| format!("plateau convert {model} --out model.gguf")),
            // Its prompt cache would take up to 8 GiB beyond the plan.
            llama_server: format!("llama-server {} {sizes}{theirs}{layers} --kv-unified --cache-ram 0", file.unwrap_or("--model model.gguf".into())),
            harness: (is_runnable && plan.has_decode()).then(|| format!("harness --model {model} {sizes}{ours} --workload documents --prompt-len {prompt_len} --gen-len {gen_len}")),
        }
    }
}
