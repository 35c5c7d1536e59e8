//! `harness` with no subcommand: a hunt on one of the built-in subjects.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use plateau_cli::shared::{DiskCacheArgs, EngineArgs, ModelArg, positive};
use plateau_engine::{BLOCK_TOKENS, Device, Options, check_context};
use plateau_models::{Specials, Tokenizer, sha256};

use super::options::{LoadArgs, names};
use super::outputs::ReportArgs;
use super::prompts;
use crate::judge::Cause;
use crate::report::Provenance;
use crate::subject::Setup;
use crate::subject::candle::{Candle, MAX_SEQ_LEN};
use crate::subject::native::Native;
use crate::subject::plant::{Planted, SPARE_BLOCKS};
use crate::workload::Workload;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Backend {
    /// The plateau engine
    Native,
    /// Stock candle-transformers
    Candle,
}

#[derive(Args)]
pub struct HuntArgs {
    #[command(flatten)]
    model: ModelArg,
    /// The engine to hunt
    #[arg(long, value_name = "NAME", default_value = "native")]
    backend: Backend,
    /// Plant a real fault around the engine, to see it found; may be repeated
    #[arg(long, value_name = "CAUSE", value_delimiter = ',', value_parser = names(Cause::OF_GROWTH, Cause::name))]
    inject: Vec<Cause>,
    /// The KV pool in tokens [default: what the load needs]
    #[arg(long, short, value_name = "N", value_parser = positive)]
    ctx_size: Option<usize>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    disk: DiskCacheArgs,
}

impl HuntArgs {
    pub fn run(self) -> Result<ExitCode> {
        let outputs =
            self.reports.check(self.model.model.files().into_iter().chain(self.load.prompts.clone()))?;
        let is_native = self.backend == Backend::Native;
        ensure!(
            is_native || !self.inject.contains(&Cause::KvLeak),
            "--inject kv-leak needs a KV pool, and candle has none"
        );
        ensure!(is_native || self.engine.device == Device::Cpu, "--backend candle runs only on the CPU");
        let base = Options { disk_cache: self.disk.options()?, ..self.engine.options_to_measure() };
        ensure!(
            is_native || base.disk_cache.is_none(),
            "--backend candle has no prefix cache for --cache-dir"
        );
        let blueprint = self.model.model.blueprint()?;
        let context = blueprint.config.context.min(if is_native { usize::MAX } else { MAX_SEQ_LEN });
        let mut workload = Workload {
            pool_tokens: self.ctx_size,
            ..self.load.workload(blueprint.config.vocab as u32, context)
        };
        self.load.ask_about_each_document(&mut workload);
        if let Some(file) = &self.load.prompts {
            self.load.use_prompts(&mut workload, self.tokenize(file, context)?);
        }
        workload.check().map_err(|message| anyhow!(message))?;
        self.model.check_load(
            &self.options(&base, &workload.setup(&mut |_| {})),
            workload.prompt_len.max,
            workload.gen_len,
        )?;

        let path = self.model.model.fetch()?;
        let model_sha256 = sha256(&path)?;
        let hunt = self.load.hunt(workload)?;
        let report = match self.backend {
            Backend::Native => hunt.run(|setup| {
                let native = Native::load(&path, &self.options(&base, setup), setup.stage)?;
                Planted::around(
                    native,
                    &self.inject,
                    &path,
                    Some(|native| _ = native.engine.withhold_block()),
                )
            }),
            Backend::Candle => {
                for name in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"] {
                    // SAFETY: the program has no other thread yet.
                    unsafe { std::env::set_var(name, base.threads.to_string()) };
                }
                hunt.run(|setup| Planted::around(Candle::load(&path, setup)?, &self.inject, &path, None))
            }
        };
        let mut report = report.map_err(|error| anyhow!(error))?;
        self.load.suggest_next_command(&mut report, false);
        let (workload, others) = (&hunt.workload, if hunt.others { " and the others" } else { "" });
        report.provenance = Provenance {
            subject: Some(if is_native { "plateau" } else { "candle-transformers" }.into()),
            model: Some(blueprint.name),
            model_sha256: Some(model_sha256),
            threads: Some(base.threads),
            kernels: is_native.then(|| base.kernels_name()),
            gpu: base.device.gpu()?.map(|gpu| gpu.name),
            seed: Some(workload.seed),
            load: Some(format!(
                "{workload}{others}, {} requests, {} rounds, {} KV of {} tokens, batch {}",
                workload.requests,
                hunt.rounds,
                base.kv_name(),
                workload.pool().map_or("enough".into(), |tokens| tokens.to_string()),
                base.batch_tokens
            )),
            ..report.provenance
        };
        outputs.write(report)
    }

    fn options(&self, base: &Options, setup: &Setup) -> Options {
        let options = Native::options(base, setup);
        let spare = if self.inject.contains(&Cause::KvLeak) { SPARE_BLOCKS * BLOCK_TOKENS } else { 0 };
        Options { pool_tokens: options.pool_tokens.saturating_add(spare), ..options }
    }

    fn tokenize(&self, file: &Path, context: usize) -> Result<Vec<Vec<u32>>> {
        let texts = prompts::read(file)?;
        let tokenizer = Tokenizer::open(&self.model.model.fetch()?)?;
        let encode = |(line, text): (usize, String)| {
            let tokens = tokenizer.encode(&text, true, Specials::AsText);
            let place = || format!("{}, line {line}", file.display());
            ensure!(!tokens.is_empty(), "{}: the prompt has no tokens", place());
            check_context(tokens.len(), self.load.gen_len, context)
                .map_err(|error| anyhow!("{}: {error}", place()))?;
            Ok(tokens.into_iter().map(|token| token.0).collect())
        };
        texts.into_iter().map(encode).collect()
    }
}
