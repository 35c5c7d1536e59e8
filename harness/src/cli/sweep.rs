//! `harness sweep`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Args;
use plateau_engine::Options;
use plateau_engine::cli::shared::{EngineArgs, ModelArg, output, positive, report};
use serde::Serialize;

use crate::report::text::Table;
use crate::report::{KvSize, SCHEMA_VERSION, Stage};
use crate::subject::native::Native;
use crate::targets::Hunt;
use crate::units::{change, known, number, size};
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

    /// What the engine added to the process.
    fn engine_bytes(&self) -> u64 {
        self.stage("steady state").rss_bytes.saturating_sub(self.stage("start").rss_bytes)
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
            Ok(Row {
                ctx_size,
                kv_cache: report.kv_cache.expect("the native engine has a pool"),
                stages: report.stages,
            })
        };
        let rows: Vec<Row> = self.ctx_size.iter().map(measure).collect::<Result<_>>()?;

        let (first, last) = (&rows[0], &rows[rows.len() - 1]);
        let kv_and_scratch =
            |row: &Row| row.stage("KV allocation").change_bytes + row.stage("scratch").change_bytes;
        let bytes_per_1000_tokens = match last.kv_cache.tokens - first.kv_cache.tokens {
            0 => 1000 * first.kv_cache.resident_bytes.unwrap_or(0) / first.kv_cache.tokens,
            tokens => 1000 * (kv_and_scratch(last) - kv_and_scratch(first)).max(0) as u64 / tokens,
        };
        let cells = |row: &Row| {
            let step = |name| change(row.stage(name).change_bytes);
            let (kv, peak) = (&row.kv_cache, size(row.stage("steady state").peak_rss_bytes));
            [
                number(kv.tokens),
                step("load"),
                size(kv.formula_bytes),
                known(kv.resident_bytes),
                step("scratch"),
                step("warm-up"),
                size(row.engine_bytes()),
                peak,
            ]
        };
        let header =
            ["Tokens", "Load", "KV formula", "KV measured", "Scratch", "Warm-up", "Engine", "Peak RSS"];
        let text = format!(
            "{}\n1,000 tokens cost {}\n",
            Table::new("", header, rows.iter().map(cells)).to_text(),
            size(bytes_per_1000_tokens)
        );
        report(
            json.as_ref(),
            &Figures { schema_version: SCHEMA_VERSION, bytes_per_1000_tokens, rows },
            &text,
        )?;
        Ok(ExitCode::SUCCESS)
    }
}
