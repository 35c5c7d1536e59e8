//! Options and conventions that `plateau` and `harness` have in common.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use plateau_models::{Blueprint, Bytes, DEFAULT_MODEL, Model, OutputFile, Source};
use serde::Serialize;

use plateau_engine::{Benchmark, Device, DiskCacheOptions, Footprint, Isa, KvType, Options, check_context};

#[derive(Args, Clone)]
pub struct ModelArg {
    /// A GGUF file, a folder of safetensors, hf:OWNER/REPO[:Q4_K_M|/FILE.gguf] or synthetic:NAME
    #[arg(long, short, default_value = DEFAULT_MODEL)]
    pub model: Source,
}

impl ModelArg {
    /// Refuses a load that cannot run, before anything large is downloaded, generated or allocated.
    pub fn check_load(&self, options: &Options, prompt: usize, output: usize) -> Result<()> {
        let blueprint = self.model.blueprint()?;
        check_context(prompt, output, blueprint.config.context)?;
        Ok(Footprint::predict(&blueprint, options)?.check_available()?)
    }

    pub fn open(&self) -> Result<Model> {
        Ok(Model::open(&self.model.fetch()?)?)
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine")]
pub struct EngineArgs {
    /// Where to run the model: cpu, or an NVIDIA GPU as cuda or cuda:N
    #[arg(long, value_name = "NAME", default_value_t)]
    pub device: Device,
    #[command(flatten)]
    pub tuning: TuningArgs,
}

impl EngineArgs {
    pub fn options(&self) -> Options {
        Options { device: self.device, ..self.tuning.options() }
    }

    /// Random prompts lead to repeats, which speculation would make look fast.
    pub fn options_to_measure(&self) -> Options {
        Options { draft_max: self.tuning.draft_max.unwrap_or(0), ..self.options() }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine")]
pub struct TuningArgs {
    /// Threads to compute on [default: the physical cores this process may use]
    #[arg(long, short, value_name = "N", value_parser = positive)]
    pub threads: Option<usize>,
    /// The KV cache's elements on a CPU: i16 or q8_0. A GPU's are f16
    #[arg(long, value_name = "TYPE", default_value_t)]
    pub kv_type: KvType,
    /// The most tokens in one step, or --parallel if that is more
    #[arg(long, value_name = "N", default_value_t = Options::default().batch_tokens, value_parser = positive)]
    pub batch_size: usize,
    /// The most tokens to guess ahead in a step; 0 turns speculation off [default: 11 to answer, 0 to measure]
    #[arg(long, value_name = "N")]
    pub draft_max: Option<usize>,
    /// For a model with recurrent layers, the states that the prefix cache keeps [default: 7 for each of --parallel]
    #[arg(long, value_name = "N")]
    pub state_checkpoints: Option<usize>,
    /// avx512-vnni, avx-vnni, avx2, neon-dot, neon or portable [default: the fastest that the CPU has]
    #[arg(long, value_name = "NAME", env = "PLATEAU_KERNELS")]
    pub kernels: Option<Isa>,
}

impl TuningArgs {
    pub fn options(&self) -> Options {
        let defaults = Options::default();
        Options {
            threads: self.threads.unwrap_or(defaults.threads),
            isa: self.kernels.unwrap_or(defaults.isa),
            kv_type: self.kv_type,
            batch_tokens: self.batch_size,
            state_checkpoints: self.state_checkpoints,
            draft_max: self.draft_max.unwrap_or(defaults.draft_max),
            ..defaults
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine")]
pub struct DraftArg {
    /// A small model of the same vocabulary that guesses ahead, named as --model is
    #[arg(long, value_name = "MODEL")]
    pub draft_model: Option<Source>,
}

impl DraftArg {
    pub fn blueprint(&self, options: &Options) -> Result<Option<Blueprint>> {
        Ok(options.use_of(self.draft_model.as_ref()).map(Source::blueprint).transpose()?)
    }

    pub fn open(&self, options: &Options) -> Result<Option<Model>> {
        Ok(options
            .use_of(self.draft_model.as_ref())
            .map(|source| Model::open(&source.fetch()?))
            .transpose()?)
    }
}

const USUAL_CACHE_DISK: Bytes = Bytes::mib(10 << 10);

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine")]
pub struct DiskCacheArgs {
    /// Keep the prefix cache in this folder too, so that it outlasts evictions and restarts. It stores what users wrote
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// The most that --cache-dir takes [default: 10 GiB]
    #[arg(long, value_name = "SIZE")]
    pub cache_disk: Option<Bytes>,
}

impl DiskCacheArgs {
    pub fn options(&self) -> Result<Option<DiskCacheOptions>> {
        ensure!(self.cache_dir.is_some() || self.cache_disk.is_none(), "--cache-disk needs --cache-dir");
        Ok(self.planned())
    }

    /// A plan needs no folder, so either option turns the cache on.
    pub fn planned(&self) -> Option<DiskCacheOptions> {
        (self.cache_dir.is_some() || self.cache_disk.is_some()).then(|| DiskCacheOptions {
            folder: self.cache_dir.clone().unwrap_or("prefix-cache".into()),
            size: self.cache_disk.unwrap_or(USUAL_CACHE_DISK),
        })
    }
}

#[derive(Args, Clone, Copy)]
pub struct BenchmarkArgs {
    /// Sequences, each with a prompt of its own
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = positive)]
    parallel: usize,
    /// Tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = positive)]
    prompt_len: usize,
    /// Tokens to generate for each
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = positive)]
    gen_len: usize,
}

impl From<BenchmarkArgs> for Benchmark {
    fn from(BenchmarkArgs { parallel, prompt_len, gen_len }: BenchmarkArgs) -> Self {
        Self { parallel, prompt_len, gen_len }
    }
}

/// Parses a count. The bound keeps sums and products of counts from overflowing.
pub fn positive(text: &str) -> Result<usize, String> {
    match text.trim().parse::<u32>() {
        Ok(count @ 1..) => Ok(count as usize),
        _ => Err(format!("expected a whole number from 1 to {}", u32::MAX)),
    }
}

/// Checks an optional report path before the work that fills it.
pub fn output(path: &Option<PathBuf>, inputs: &[PathBuf]) -> Result<Option<OutputFile>> {
    Ok(path.as_deref().map(|path| OutputFile::check(path, inputs)).transpose()?)
}

pub fn write_json(file: &OutputFile, value: &impl Serialize) -> Result<()> {
    Ok(file.write(|out| {
        serde_json::to_writer(&mut *out, value)?;
        writeln!(out)
    })?)
}

/// Writes `value` to `json` if that is given, and `text` to standard output unless the JSON went there.
pub fn report(json: Option<&OutputFile>, value: &impl Serialize, text: &str) -> Result<()> {
    json.map_or(Ok(()), |file| write_json(file, value))?;
    if !json.is_some_and(OutputFile::is_stdout) {
        io::Write::write_all(&mut io::stdout(), text.as_bytes())?;
    }
    Ok(())
}

/// Prints an error and gives status 2. A reader that has gone away, as `head` does, needs no message.
pub fn exit_code(outcome: Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        let cause = match error.downcast_ref() {
            Some(plateau_models::Error::Io { cause, .. }) => Some(cause),
            _ => error.downcast_ref::<io::Error>(),
        };
        if cause.is_none_or(|cause| cause.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("error: {error:#}");
        }
        ExitCode::from(2)
    })
}
