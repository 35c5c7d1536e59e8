//! The machine's limits, measured between the runs since a shared machine's bandwidth drifts, and our share of them.

use std::path::Path;

use plateau_engine::{Benchmark, Options, Peaks};
use plateau_models::Model;

use super::entry::Load;
use super::{Arguments, Result};

pub struct Limits {
    options: Options,
    readings: Vec<Peaks>,
}

impl Limits {
    pub fn new(arguments: &Arguments) -> Self {
        let options = Options { isa: arguments.kernels, threads: arguments.threads, ..Options::default() };
        Self { options, readings: Vec::new() }
    }

    pub fn measure(&mut self) -> Result<()> {
        self.readings.push(Peaks::of(&self.options)?);
        Ok(())
    }

    pub fn median(&self) -> Peaks {
        let median = |limit: fn(&Peaks) -> f64| {
            let mut values = Vec::from_iter(self.readings.iter().map(limit));
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        Peaks {
            matmul_macs: median(|peaks| peaks.matmul_macs),
            attention_macs: median(|peaks| peaks.attention_macs),
            memory_bytes: median(|peaks| peaks.memory_bytes),
        }
    }

    /// The tokens a second that they allow, in prefill and in decoding. The load is run once to count its work.
    pub fn highest_rates(&self, model: &Path, [parallel, prompt_len, gen_len]: Load) -> Result<[f64; 2]> {
        let load = Benchmark { parallel, prompt_len, gen_len };
        let phases = load.run(Model::open(model)?, self.options.clone(), |_| {})?;
        Ok(phases.map(|phase| phase.tokens_per_second() / phase.share_of_limit(&self.median())))
    }
}
