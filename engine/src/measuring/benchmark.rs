//! A timed load with all prompts first and all decoding after, and the account of where its time went.

use std::fmt::Write;
use std::time::{Duration, Instant};

use plateau_models::{Model, TokenId};

use super::cost::{Cost, CostModel};
use super::peaks::Peaks;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::request::{Request, check_context};
use crate::running::profile::Op;
use crate::scheduling::step::Step;

#[derive(Debug, Clone, Copy)]
pub struct Benchmark {
    pub parallel: usize,
    pub prompt_len: usize,
    /// Decode steps. The token that comes with the prompt is not one.
    pub gen_len: usize,
}

/// The steps of one phase, added up.
#[derive(Debug, Clone, Default)]
pub struct Profile {
    pub tokens: usize,
    pub time: Duration,
    /// By [`Op`]; times are zero unless [`Options::profile`] is set.
    pub ops: [(Duration, Cost); Op::ALL.len()],
}

impl Benchmark {
    pub fn options(&self, base: Options) -> Options {
        Options { prefill_first: true, ..base }.sized_for(self.parallel, self.prompt_len + self.gen_len)
    }

    pub fn check_context(&self, context: usize) -> Result<()> {
        let Self { prompt_len: prompt, gen_len: output, .. } = *self;
        check_context(prompt, output + 1, context).map_err(|_| Error::BeyondContext {
            prompt,
            output,
            context,
        })
    }

    /// Distinct random prompts, with no prefix reuse.
    pub fn submit(&self, engine: &mut Engine) -> Result<()> {
        let (mut rng, vocab) = (fastrand::Rng::with_seed(0), engine.tokenizer().len() as u32);
        for _ in 0..self.parallel {
            let prompt = (0..self.prompt_len).map(|_| TokenId(rng.u32(..vocab))).collect();
            engine.submit(Request {
                ignore_end: true,
                reuse_prefix: false,
                ..Request::new(prompt, self.gen_len + 1)
            })?;
        }
        Ok(())
    }

    /// Gives the prefill and the decode. `observe` sees each step, outside the timing.
    pub fn run(&self, model: Model, base: Options, observe: impl FnMut(&Step)) -> Result<[Profile; 2]> {
        self.run_with_draft(model, None, Options { draft_max: 0, ..base }, observe)
    }

    /// The same, with speculation as `base` says.
    pub fn run_with_draft(
        &self,
        model: Model,
        draft: Option<Model>,
        base: Options,
        mut observe: impl FnMut(&Step),
    ) -> Result<[Profile; 2]> {
        let costs = CostModel::on(base.device, model.blueprint(), base.kv_type);
        let mut engine = Engine::with_draft(&model, draft.as_ref(), &self.options(base))?;
        drop((model, draft));
        self.submit(&mut engine)?;
        let mut phases = [Profile::default(), Profile::default()];
        while !engine.is_idle() {
            let start = Instant::now();
            let step = engine.step();
            phases[usize::from(step.decode_tokens > 0)].add(&step, start.elapsed(), &costs);
            observe(&step);
        }
        Ok(phases)
    }
}

impl Profile {
    pub fn add(&mut self, step: &Step, time: Duration, costs: &CostModel) {
        self.tokens += step.prefill_tokens + step.decode_tokens;
        self.time += time;
        step.spans.iter().for_each(|span| self.ops[span.op as usize].0 += span.duration);
        Op::ALL.into_iter().for_each(|op| self.ops[op as usize].1 += costs.cost(op, &step.shape));
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.time.as_secs_f64()
    }

    /// The weights and the cached keys and values that its steps must read, over the time taken.
    pub fn bytes_per_second(&self) -> f64 {
        let bytes = self.ops.iter().filter(|(_, cost)| cost.macs > 0.0).map(|(_, cost)| cost.bytes);
        bytes.sum::<f64>() / self.time.as_secs_f64()
    }

    /// The time that the products and attention would take at the machine's limits, over the time taken.
    pub fn share_of_limit(&self, peaks: &Peaks) -> f64 {
        let least = |op: Op| peaks.seconds(op, &self.ops[op as usize].1).into_iter().fold(0.0, f64::max);
        Op::ALL.into_iter().filter(|op| self.ops[*op as usize].1.macs > 0.0).map(least).sum::<f64>()
            / self.time.as_secs_f64()
    }

    /// A row for each kind of operation, with what bounds it and how near it came to that bound.
    pub fn table(&self, title: &str, peaks: &Peaks) -> String {
        let mut table = format!(
            "{title:14}{:>10}{:>7}{:>9}{:>10}{:>9}  {:8}{:>9}\n",
            "ms", "time", "calls", "GMAC", "GB", "bound", "of limit"
        );
        for (op, (time, cost)) in Op::ALL.into_iter().zip(&self.ops) {
            let (seconds, [compute, memory]) = (time.as_secs_f64(), peaks.seconds(op, cost));
            let (share, Cost { calls, macs, bytes }) = (100.0 * seconds / self.time.as_secs_f64(), *cost);
            let _ = write!(
                table,
                "{:14}{:10.1}{share:6.1}%{calls:9}{:10.2}{:9.3}",
                op.name(),
                seconds * 1e3,
                macs / 1e9,
                bytes / 1e9
            );
            let bound = if compute > memory { "compute" } else { "memory" };
            let _ = if macs > 0.0 {
                writeln!(table, "  {bound:8}{:8.0}%", 100.0 * compute.max(memory) / seconds)
            } else {
                writeln!(table)
            };
        }
        table
            + &format!(
                "{:14}{:10.1}{:53.0}%\n",
                "all",
                self.time.as_secs_f64() * 1e3,
                100.0 * self.share_of_limit(peaks)
            )
    }
}
