//! `harness sweep`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use plateau_cli::shared::{EngineArgs, ModelArg, output, positive, report};
use plateau_engine::{Device, Options};
use serde::Serialize;

use crate::report::text::Table;
use crate::report::{KvSize, SCHEMA_VERSION, Stage};
use crate::subject::native::Native;
use crate::targets::Hunt;
use crate::units::{change, number, size};
use crate::workload::Workload;

/// Tabulate memory after each stage of start-up, over sizes of the KV pool
#[derive(Args)]
pub struct Sweep {
    #[command(flatten)]
    model: ModelArg,
    /// The sizes in tokens, such as 2048,4096,8192
    #[arg(long, short, value_name = "A,B,...", required = true, value_delimiter = ',', value_parser = positive)]
    ctx_size: Vec<usize>,
    /// Sequences that share the pool
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = positive)]
    parallel: usize,
    /// Write the figures as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Serialize)]
struct Row {
    ctx_size: usize,
    kv_cache: KvSize,
    stages: Vec<Stage>,
}

#[derive(Serialize)]
struct Figures {
    schema_version: u32,
    /// From the smallest size to the largest; with one size, its KV cache alone.
    bytes_per_1000_tokens: u64,
    rows: Vec<Row>,
}

impl Row {
    fn stage(&self, name: &str) -> &Stage {
        self.stages.iter().find(|stage| stage.name == name).expect("a stage of the native engine")
    }

    /// What was added from the end of one stage to the end of another, in the memory of the engine's device.
    fn added(&self, device: Device, from: &str, to: &str) -> i64 {
        let level = |name| match device {
            Device::Cpu => self.stage(name).rss_bytes as i64,
            Device::Cuda(_) => self.stage(name).gpu_bytes.unwrap_or(0) as i64,
        };
        level(to) - level(from)
    }

    fn kv_bytes(&self, device: Device) -> u64 {
        self.kv_cache
            .resident_bytes
            .unwrap_or_else(|| self.added(device, "load", "KV allocation").max(0) as u64)
    }

    /// Each column's title and cell.
    fn cells(&self, device: Device) -> Vec<(&'static str, String)> {
        let added = |from, to| change(self.added(device, from, to));
        let mut cells = vec![
            ("Tokens", number(self.kv_cache.tokens)),
            ("Load", added("start", "load")),
            ("KV formula", size(self.kv_cache.formula_bytes)),
            ("KV measured", size(self.kv_bytes(device))),
            ("Scratch", added("KV allocation", "scratch")),
        ];
        cells.extend(match device {
            Device::Cpu => vec![("Warm-up", added("scratch", "warm-up"))],
            Device::Cuda(_) => vec![
                ("Graph capture", added("scratch", "graph capture")),
                ("Graph replay", added("graph capture", "graph replay")),
                ("Warm-up", added("graph replay", "warm-up")),
            ],
        });
        cells.push(("Engine", size(self.added(device, "start", "steady state").max(0) as u64)));
        let end = self.stage("steady state");
        cells.extend(end.gpu_bytes.map(|bytes| ("With the driver", size(bytes))));
        cells.push(("Peak RSS", size(end.peak_rss_bytes)));
        cells
    }
}

impl Sweep {
    pub fn run(mut self) -> Result<ExitCode> {
        let json = output(&self.json, &self.model.model.files())?;
        // The kernel's peak only rises, so the smallest goes first.
        self.ctx_size.sort_unstable();
        self.ctx_size.dedup();
        let options = |pool_tokens| Options {
            sequences: self.parallel,
            pool_tokens,
            ..self.engine.options_to_measure()
        };
        self.model.check_load(&options(self.ctx_size[self.ctx_size.len() - 1]), 1, 1)?;
        let (config, path) = (self.model.model.blueprint()?.config, self.model.model.fetch()?);
        let measure = |&ctx_size: &usize| {
            let short = Workload {
                prompt_len: (8..=8).into(),
                gen_len: 2,
                ..Workload::new(config.vocab as u32, config.context)
            };
            let hunt = Hunt {
                others: false,
                rounds: 1,
                ..Hunt::new(Workload { parallel: self.parallel, requests: self.parallel, ..short })
            };
            let report = hunt
                .run(|setup| Native::load(&path, &options(ctx_size), setup.stage))
                .map_err(|error| anyhow!(error))?;
            ensure!(
                self.engine.device == Device::Cpu
                    || report.stages.iter().all(|stage| stage.gpu_bytes.is_some()),
                "the GPU's memory cannot be measured: {}",
                report.gaps.join("; ")
            );
            Ok(Row {
                ctx_size,
                kv_cache: report.kv_cache.expect("the native engine has a pool"),
                stages: report.stages,
            })
        };
        let rows: Vec<Row> = self.ctx_size.iter().map(measure).collect::<Result<_>>()?;

        let (first, last) = (&rows[0], &rows[rows.len() - 1]);
        let device = self.engine.device;
        let kv_and_scratch = |row: &Row| row.added(device, "load", "scratch");
        let bytes_per_1000_tokens = match last.kv_cache.tokens - first.kv_cache.tokens {
            0 => 1000 * first.kv_bytes(device) / first.kv_cache.tokens,
            tokens => 1000 * (kv_and_scratch(last) - kv_and_scratch(first)).max(0) as u64 / tokens,
        };
        let table = Table {
            title: "",
            header: first.cells(device).into_iter().map(|(title, _)| title).collect(),
            rows: rows
                .iter()
                .map(|row| row.cells(device).into_iter().map(|(_, cell)| cell).collect())
                .collect(),
        };
        let place = device.gpu()?.map_or(String::new(), |gpu| format!(" on {}", gpu.name));
        let text = format!("{}\n1,000 tokens cost {}{place}\n", table.to_text(), size(bytes_per_1000_tokens));
        report(
            json.as_ref(),
            &Figures { schema_version: SCHEMA_VERSION, bytes_per_1000_tokens, rows },
            &text,
        )?;
        Ok(ExitCode::SUCCESS)
    }
}
