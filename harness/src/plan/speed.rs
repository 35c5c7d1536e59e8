//! Speed, from the cost of each step that `plateau bench` would take.

use plateau_engine::{Benchmark, Cost, CostModel, Op, StepShape};
use plateau_models::DType;
use serde::Serialize;

use super::question::Question;

#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct Estimate {
    pub prefill_tokens_per_s: f64,
    pub decode_tokens_per_s: f64,
    /// For the first prompt and for the last, which waits for all the others.
    pub seconds_to_first_token: f64,
    pub seconds_to_first_token_of_last: f64,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct OpRow {
    pub op: &'static str,
    pub macs: f64,
    pub bytes: f64,
    /// The analytic time, by what bounded each step.
    pub compute_bound_seconds: f64,
    pub memory_bound_seconds: f64,
    pub empirical_seconds: Option<f64>,
    /// False if the empirical time had to be taken from the analytic model.
    pub calibrated: bool,
}

impl OpRow {
    pub fn analytic_seconds(&self) -> f64 {
        self.compute_bound_seconds + self.memory_bound_seconds
    }
}

/// Prompts fill each step's budget in turn, as the scheduler has them do.
fn prefill_steps(load: Benchmark, batch_tokens: usize) -> impl Iterator<Item = StepShape> {
    let (prompt, batch) = (load.prompt_len as u64, batch_tokens.max(load.parallel) as u64);
    let total = load.parallel as u64 * prompt;
    (0..total).step_by(batch as usize).map(move |start| {
        let (mut shape, mut at, end) = (StepShape::default(), start, total.min(start + batch));
        while at < end {
            let tokens = (prompt - at % prompt).min(end - at);
            shape.add(at % prompt, tokens, u64::from((at + tokens).is_multiple_of(prompt)));
            at += tokens;
        }
        shape
    })
}

fn decode_steps(load: Benchmark) -> impl Iterator<Item = StepShape> {
    let rows = load.parallel as u64;
    (1..=load.gen_len as u64).map(move |step| {
        let history = rows * (load.prompt_len as u64 + step);
        StepShape { rows, outputs: rows, attended: history, history }
    })
}

/// The operations of the prefill and of the decode, then the analytic and the empirical estimate.
pub(super) fn estimate(question: &Question) -> ([Vec<OpRow>; 2], Estimate, Option<Estimate>) {
    let Question { outline, load, calibration, .. } = *question;
    let (costs, peaks) = (
        CostModel::on(question.options.device, &outline.blueprint, question.options.kv_type),
        question.device.peaks(),
    );
    let is_q8 = outline
        .blueprint
        .tensors
        .iter()
        .all(|tensor| tensor.dtype == DType::Q8_0 || tensor.stored_as(DType::Q8_0).dtype == DType::F32);
    let add_up = |steps: &mut dyn Iterator<Item = StepShape>| {
        let empty = |op: Op| OpRow {
            op: op.name(),
            macs: 0.0,
            bytes: 0.0,
            compute_bound_seconds: 0.0,
            memory_bound_seconds: 0.0,
            empirical_seconds: calibration.map(|_| 0.0),
            calibrated: calibration.is_some(),
        };
        let mut rows = Op::ALL.map(empty);
        for shape in steps {
            for (op, row) in Op::ALL.into_iter().zip(&mut rows) {
                let cost @ Cost { macs, bytes, .. } = costs.cost(op, &shape);
                let [compute, memory] = peaks.seconds(op, &cost);
                *if compute > memory {
                    &mut row.compute_bound_seconds
                } else {
                    &mut row.memory_bound_seconds
                } += compute.max(memory);
                (row.macs, row.bytes) = (row.macs + macs, row.bytes + bytes);
                let measured =
                    calibration.and_then(|calibration| calibration.seconds(op, &shape, &cost, is_q8));
                row.calibrated &= measured.is_some();
                row.empirical_seconds
                    .iter_mut()
                    .for_each(|seconds| *seconds += measured.unwrap_or(memory).max(compute));
            }
        }
        Vec::from(rows)
    };
    let batch = question.options.batch_tokens.max(load.parallel);
    let (prefill, decode) = (add_up(&mut prefill_steps(load, batch)), add_up(&mut decode_steps(load)));
    let first = add_up(&mut prefill_steps(load, batch).take(load.prompt_len.div_ceil(batch)));
    let by = |seconds: fn(&OpRow) -> Option<f64>| {
        let total = |rows: &[OpRow]| rows.iter().map(seconds).sum::<Option<f64>>();
        Some(Estimate {
            prefill_tokens_per_s: (load.parallel * load.prompt_len) as f64 / total(&prefill)?,
            decode_tokens_per_s: (load.parallel * load.gen_len) as f64 / total(&decode)?,
            seconds_to_first_token: total(&first)?,
            seconds_to_first_token_of_last: total(&prefill)?,
        })
    };
    let (analytic, empirical) =
        (by(|row| Some(row.analytic_seconds())).expect("every row has one"), by(|row| row.empirical_seconds));
    ([prefill, if load.gen_len > 0 { decode } else { Vec::new() }], analytic, empirical)
}

#[cfg(test)]
mod tests {
    use plateau_engine::Options;
    use plateau_models::{Model, synthetic};

    use super::*;

    #[test]
    fn the_planned_steps_are_the_ones_the_engine_takes() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        synthetic::write(&synthetic::blueprint("tiny").unwrap(), &mut file).unwrap();
        for [parallel, prompt_len, batch_tokens] in [[3, 500, 240], [9, 7, 16], [20, 30, 8]] {
            let (load, mut taken) = (Benchmark { parallel, prompt_len, gen_len: 5 }, Vec::new());
            load.run(
                Model::open(file.path()).unwrap(),
                Options { batch_tokens, ..Options::default() },
                |step| taken.push(step.shape),
            )
            .unwrap();
            assert_eq!(taken, Vec::from_iter(prefill_steps(load, batch_tokens).chain(decode_steps(load))));
        }
    }
}
