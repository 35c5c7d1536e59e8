//! How long the real kernels take on this machine, from short runs on a small synthetic model.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufWriter, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use plateau_cli::shared::write_json;
use plateau_engine::{Benchmark, Cost, CostModel, Op, Options, Peaks, Step, StepShape};
use plateau_models::{Blueprint, Config, DType, LlamaShape, Model, OutputFile, cache_folder, synthetic};
use serde::{Deserialize, Serialize};

use crate::report::Provenance;

/// Sequences, prompt tokens and decode steps, chosen to cover batch sizes and depths.
const LOADS: [[usize; 3]; 6] =
    [[1, 16, 64], [1, 2400, 48], [3, 240, 32], [6, 600, 24], [12, 400, 16], [40, 24, 8]];

/// A shared machine can be slow for a second or two, so the loads are run again within these bounds, and
/// medians are kept.
const PASSES: usize = 3;
const PATIENCE: Duration = Duration::from_secs(12);

/// A rate, as a function of the one size that it mostly depends on.
type Curve = Vec<(f64, f64)>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Calibration {
    pub machine: String,
    peaks: [f64; 3],
    curves: BTreeMap<String, Curve>,
}

/// An operation's curve, its place on it, and the amount that the curve gives seconds for.
fn locate(op: Op, shape: &StepShape, cost: &Cost) -> (&'static str, f64, f64) {
    match op {
        // The place is how many rows meet each weight, which for an expert is only those that choose it.
        Op::Qkv | Op::AttentionOutput | Op::GateUp | Op::Down | Op::Logits => {
            let weights = cost.bytes / DType::Q8_0.type_size() as f64 * DType::Q8_0.block_size() as f64;
            ("products", (cost.macs / weights).round(), cost.bytes)
        }
        Op::Attention => {
            let depth = shape.attended as f64 / shape.rows as f64;
            match shape.attended > shape.history {
                true => ("prefill attention", depth, cost.macs),
                false => ("decode attention", depth, cost.bytes),
            }
        }
        Op::Schedule => (op.name(), shape.rows as f64, cost.calls),
        _ => (op.name(), cost.bytes / cost.calls, cost.bytes),
    }
}

impl Calibration {
    /// The saved calibration for this machine, this build and these options, or a new one if there is none or `again`.
    pub fn get(options: &Options, again: bool) -> Result<Self> {
        let Provenance { cpu, .. } = Provenance::here();
        let machine = format!("{cpu}; {} threads, {} kernels", options.threads, options.isa);
        let mut hasher = DefaultHasher::new();
        // Kernels change between builds of one version.
        let build = fs::metadata(std::env::current_exe()?)?.modified()?;
        (&machine, build, options.kv_type.to_string()).hash(&mut hasher);
        let folder = cache_folder()?;
        let path = folder.join(format!("calibration-{:016x}.json", hasher.finish()));
        // A saved calibration that does not open is only a cache, and is made again.
        if let Some(saved) =
            fs::read(&path).ok().filter(|_| !again).and_then(|json| serde_json::from_slice(&json).ok())
        {
            return Ok(saved);
        }
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let file = OutputFile::check(&path, &[])?;
        eprintln!("calibrating the kernels, which is done once and takes about a quarter of a minute");
        let calibration = Self::measure(machine, options, &folder)?;
        write_json(&file, &calibration).map(|()| calibration)
    }

    fn measure(machine: String, options: &Options, folder: &std::path::Path) -> Result<Self> {
        // Its 120 MB of weights do not fit a cache, and its matrices are of middling size.
        let shape = LlamaShape {
            layers: 8,
            dim: 1024,
            ffn_dim: 2816,
            heads: 16,
            kv_heads: 8,
            vocab: 16_384,
            ..synthetic::SMOLLM2_135M
        };
        let config = Config { tied: true, ..shape.config() };
        let (blueprint, model) = (
            Blueprint::uniform("calibration", config, DType::Q8_0),
            tempfile::NamedTempFile::new_in(folder)?,
        );
        let mut out = BufWriter::new(File::create(&model)?);
        synthetic::write(&blueprint, &mut out).and_then(|()| out.flush())?;

        // For each curve and each power of two along it: the place and the rate of each step.
        let (costs, mut points) = (CostModel::new(&blueprint, options.kv_type), BTreeMap::<_, Curve>::new());
        let mut observe = |step: &Step| {
            for op in Op::ALL {
                let seconds = step
                    .spans
                    .iter()
                    .filter(|span| span.op == op)
                    .map(|span| span.duration.as_secs_f64())
                    .sum::<f64>();
                let (curve, place, amount) = locate(op, &step.shape, &costs.cost(op, &step.shape));
                if amount > 0.0 {
                    points.entry((curve, place.log2() as u32)).or_default().push((place, seconds / amount));
                }
            }
        };
        let options =
            Options { profile: true, batch_tokens: Options::default().batch_tokens, ..options.clone() };
        let (mut peaks, start) = ([0.0; 3], Instant::now());
        for _ in (0..PASSES).take_while(|pass| *pass == 0 || start.elapsed() < PATIENCE) {
            for [parallel, prompt_len, gen_len] in LOADS {
                Benchmark { parallel, prompt_len, gen_len }.run(
                    Model::open(model.path())?,
                    options.clone(),
                    &mut observe,
                )?;
            }
            let Peaks { matmul_macs, attention_macs, memory_bytes } =
                Peaks::measure(options.isa, options.threads)?;
            let measured = [matmul_macs, attention_macs, memory_bytes];
            peaks = std::array::from_fn(|index| measured[index].max(peaks[index]));
        }
        let mut curves = BTreeMap::<String, Curve>::new();
        for ((curve, _), mut steps) in points {
            steps.sort_by(|a, b| a.1.total_cmp(&b.1));
            curves.entry(curve.into()).or_default().push(steps[steps.len() / 2]);
        }
        Ok(Self { machine, peaks, curves })
    }

    pub fn peaks(&self) -> Peaks {
        Peaks { matmul_macs: self.peaks[0], attention_macs: self.peaks[1], memory_bytes: self.peaks[2] }
    }

    /// `None` where there is no data, as for products with weights other than q8_0.
    pub fn seconds(&self, op: Op, shape: &StepShape, cost: &Cost, is_q8: bool) -> Option<f64> {
        let (name, place, amount) = locate(op, shape, cost);
        let curve = self.curves.get(name).filter(|_| is_q8 || name != "products")?;
        let after = curve.partition_point(|point| point.0 < place);
        let rate = match (curve[..after].last(), curve.get(after)) {
            _ if amount == 0.0 => 0.0,
            (Some(low), Some(high)) => low.1 + (high.1 - low.1) * (place - low.0) / (high.0 - low.0),
            // Past the largest batch, products are bound by compute.
            (Some(last), None) if name == "products" => last.1 * place / last.0,
            (end, other) => end.or(other)?.1,
        };
        Some(rate * amount)
    }
}
