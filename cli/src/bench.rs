//! `plateau bench`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use plateau_models::TokenId;
use serde::Serialize;
use serde_json::json;

use super::shared::{BenchmarkArgs, DraftArg, EngineArgs, ModelArg, output, report, write_json};
use plateau_engine::{
    Benchmark, Cost, Device, Engine, Footprint, Op, Options, Peaks, Profile, Request, Scaling, Span, Step,
};

const SHORT_PROMPT_TOKENS: usize = 16;

/// Time all prompts, then all decoding, as llama-batched-bench does
#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    load: BenchmarkArgs,
    /// Print time, calls, MACs and bytes for each kind of operation, beside the machine's limits, and for a CPU
    /// estimate the speed-up on 16 and 64 threads
    #[arg(long)]
    profile: bool,
    /// Also time the gaps between the tokens of a sequence that decodes while the prompts prefill, and the
    /// wait of a short prompt that comes then
    #[arg(long)]
    gaps: bool,
    /// Write a Chrome trace of every operation, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write the figures as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    draft: DraftArg,
}

#[derive(Serialize)]
struct Figures {
    prefill_tokens_per_s: f64,
    decode_tokens_per_s: f64,
    peak_rss_bytes: Option<u64>,
    threads: usize,
    kernels: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu: Option<GpuFigures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gaps: Option<Gaps>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<serde_json::Value>,
}

#[derive(Serialize)]
struct GpuFigures {
    name: String,
    /// What a kernel that only reads achieves.
    bandwidth_bytes_per_s: f64,
    /// The weights, keys and values that decoding must read, over the time that it took.
    decode_bytes_per_s: f64,
}

#[derive(Serialize)]
struct Gaps {
    /// Steps with prompt tokens, and those of them in which the sequence got a token.
    steps: usize,
    tokens: usize,
    p50_seconds: f64,
    p99_seconds: f64,
    /// The wait of a short prompt, sent after the first step of prefill, for its first token.
    short_prompt_steps: usize,
    short_prompt_seconds: f64,
}

/// A complete event of the Chrome trace format, in microseconds.
#[derive(Serialize)]
struct TraceEvent {
    name: &'static str,
    ph: char,
    pid: u8,
    tid: u8,
    ts: f64,
    dur: f64,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let inputs = self.model.model.files();
        let (json, trace_file) = (output(&self.json, &inputs)?, output(&self.trace, &inputs)?);
        let load = Benchmark::from(self.load);
        let base = if self.draft.draft_model.is_some() {
            self.engine.options()
        } else {
            self.engine.options_to_measure()
        };
        let options = Options { profile: self.profile || trace_file.is_some(), ..base };
        let (blueprint, draft) = (self.model.model.blueprint()?, self.draft.blueprint(&options)?);
        load.check_context(blueprint.config.context)?;
        Footprint::predict_with_draft(&blueprint, draft.as_ref(), &load.options(options.clone()))?
            .check_available()?;

        let (origin, mut trace) = (Instant::now(), Vec::new());
        let phases =
            load.run_with_draft(self.model.open()?, self.draft.open(&options)?, options.clone(), |step| {
                trace.extend(trace_file.iter().flat_map(|_| trace_events(step, origin)));
            })?;
        let [prefill, decode] = phases.each_ref().map(|phase| phase.tokens_per_second());
        let (peak_rss_bytes, threads) = (plateau_engine::peak_rss(), options.threads);
        let mut text = format!("prefill {prefill:9.1} tokens/s\ndecode  {decode:9.1} tokens/s\n");
        trace_file.map_or(Ok(()), |file| write_json(&file, &trace))?;
        let gpu = gpu_figures(&options, &phases[1], &mut text)?;

        let gaps = self.gaps.then(|| self.time_gaps(&load, options.clone())).transpose()?;
        if let Some(Gaps {
            steps,
            tokens,
            p50_seconds,
            p99_seconds,
            short_prompt_steps,
            short_prompt_seconds,
        }) = &gaps
        {
            let (p50, p99) = (p50_seconds * 1e3, p99_seconds * 1e3);
            text += &format!(
                "a decoding sequence got {tokens} tokens in {steps} prefill steps: gaps p50 {p50:.1} ms, p99 {p99:.1} ms\n"
            );
            text += &format!(
                "a prompt of {SHORT_PROMPT_TOKENS} tokens got its first token in step {short_prompt_steps}, after {:.1} ms\n",
                short_prompt_seconds * 1e3
            );
        }
        let profile = self.profile.then(|| self.profile(&phases, &options, &mut text)).transpose()?;
        let kernels = options.kernels_name();
        report(
            json.as_ref(),
            &Figures {
                prefill_tokens_per_s: prefill,
                decode_tokens_per_s: decode,
                peak_rss_bytes,
                threads,
                kernels,
                gpu,
                gaps,
                profile,
            },
            &text,
        )
    }

    /// Adds the tables to `text`, and gives the same as JSON.
    fn profile(
        &self,
        phases: &[Profile; 2],
        options: &Options,
        text: &mut String,
    ) -> Result<serde_json::Value> {
        let (peaks, titles) = (Peaks::of(options)?, ["prefill", "decode"]);
        *text +=
            &format!("\n{}\n{}\n", phases[0].table(titles[0], &peaks), phases[1].table(titles[1], &peaks));
        let mut scalings = Vec::new();
        if options.device == Device::Cpu {
            scalings = Benchmark::from(self.load).scaling(self.model.open()?, options.clone())?;
            *text += &format!("limits on {} threads of {}: {peaks}\n", options.threads, options.isa);
            *text += &format!(
                "\nAn estimate from one step cut for {} threads, if memory bandwidth grew with them:\n",
                scalings[0][0].threads
            );
        } else {
            *text += &format!("limits on {}: {peaks}\n", options.device);
            *text += "Each kernel was run alone to be timed, which adds some microseconds to it.\n";
        }
        let of_phase = |index: usize| {
            if let Some(first) = scalings.first() {
                *text += &format!("\n{}", first[index].table(titles[index]));
            }
            let estimate = |scaling: &[Scaling; 2]| {
                let (scaling, [alone, shared]) = (&scaling[index], scaling[index].serial_shares());
                *text += &format!("estimate: {scaling}\n");
                json!({"threads": scaling.threads, "speed_up": scaling.speed_up(), "serial_share": alone, "serial_share_on_threads": shared})
            };
            let op = |(op, (time, cost)): (Op, &(Duration, Cost))| json!({"op": op.name(), "seconds": time.as_secs_f64(), "calls": cost.calls as u64, "macs": cost.macs as u64, "bytes": cost.bytes as u64});
            json!({
                "share_of_limit": phases[index].share_of_limit(&peaks),
                "ops": Vec::from_iter(Op::ALL.into_iter().zip(&phases[index].ops).map(op)),
                "estimates": Vec::from_iter(scalings.iter().map(estimate)),
            })
        };
        let [prefill, decode] = [0, 1].map(of_phase);
        Ok(json!({"prefill": prefill, "decode": decode}))
    }

    /// Prefills the prompts again, this time beside a sequence that is already decoding.
    fn time_gaps(&self, load: &Benchmark, base: Options) -> Result<Gaps> {
        let model = self.model.open()?;
        let steps = (load.parallel * load.prompt_len + SHORT_PROMPT_TOKENS)
            .div_ceil(base.batch_tokens.saturating_sub(load.parallel).max(1))
            + 1;
        let length = steps.min(model.config().context);
        let mut engine = Engine::new(
            &model,
            &base.sized_for(load.parallel + 2, length.max(load.prompt_len + load.gen_len)),
        )?;
        let watched =
            engine.submit(Request { ignore_end: true, ..Request::new(vec![TokenId(0)], length) })?;
        engine.step();
        load.submit(&mut engine)?;
        let (mut gaps, mut steps, mut last) = (Vec::new(), 0, Instant::now());
        let (mut short, mut short_wait) = (None, (0, Duration::ZERO));
        while let step = engine.step()
            && step.prefill_tokens > 0
        {
            if step.events().any(|event| event.request == watched) {
                gaps.push(std::mem::replace(&mut last, Instant::now()).elapsed());
            }
            match short {
                None => {
                    short = Some((
                        engine.submit(Request::new(vec![TokenId(0); SHORT_PROMPT_TOKENS], 1))?,
                        Instant::now(),
                    ))
                }
                Some((id, sent)) if step.events().any(|event| event.request == id) => {
                    short_wait = (steps, sent.elapsed())
                }
                Some(_) => {}
            }
            steps += 1;
        }
        gaps.sort_unstable();
        let percentile = |percent: usize| {
            gaps.get((gaps.len() * percent).div_ceil(100).saturating_sub(1))
                .map_or(0.0, Duration::as_secs_f64)
        };
        Ok(Gaps {
            steps,
            tokens: gaps.len(),
            p50_seconds: percentile(50),
            p99_seconds: percentile(99),
            short_prompt_steps: short_wait.0,
            short_prompt_seconds: short_wait.1.as_secs_f64(),
        })
    }
}

/// How near decoding on a GPU came to that GPU's bandwidth, which is also added to `text`.
fn gpu_figures(options: &Options, decode: &Profile, text: &mut String) -> Result<Option<GpuFigures>> {
    let Some(gpu) = options.device.gpu()? else { return Ok(None) };
    let (bandwidth, read) = (Peaks::of(options)?.memory_bytes, decode.bytes_per_second());
    *text += &format!(
        "decoding read {:.0} GB/s, which is {:.0}% of the {:.0} GB/s measured on {}\n",
        read / 1e9,
        100.0 * read / bandwidth,
        bandwidth / 1e9,
        gpu.name
    );
    Ok(Some(GpuFigures { name: gpu.name, bandwidth_bytes_per_s: bandwidth, decode_bytes_per_s: read }))
}

/// The step, then its operations, which a viewer nests inside it.
fn trace_events<'a>(step: &Step<'a>, origin: Instant) -> impl Iterator<Item = TraceEvent> + use<'a> {
    // Whole eighths of a microsecond are exact in floating point, so neighbours never seem to overlap.
    let microseconds = move |time: Instant| ((time - origin).as_nanos() / 125) as f64 / 8.0;
    let event = move |name, first: &Span, last: &Span| {
        let ts = microseconds(first.start);
        TraceEvent { name, ph: 'X', pid: 1, tid: 1, ts, dur: microseconds(last.start + last.duration) - ts }
    };
    let name = if step.decode_tokens > 0 { "decode step" } else { "prefill step" };
    let whole = step.spans.first().zip(step.spans.last()).map(|(first, last)| event(name, first, last));
    whole.into_iter().chain(step.spans.iter().map(move |span| event(span.op.name(), span, span)))
}
