//! Chooses a token from logits, in llama.cpp's order: bias, penalties, mask, top-k, top-p, min-p, temperature.

use bytemuck::{Pod, Zeroable};
use fastrand::Rng;
use plateau_models::TokenId;

use crate::error::{Error, Result};
use crate::memory::{Buffer, Memory};

/// The default is greedy, with every filter and penalty off.
#[derive(Debug, Clone, PartialEq)]
pub struct Sampling {
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities reach this sum.
    pub top_p: f32,
    /// Keeps the tokens with at least this share of the likeliest one's probability.
    pub min_p: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones.
    pub repeat_penalty: f32,
    /// How many tokens, prompt included, are recent.
    pub repeat_window: usize,
    /// Subtracted from a token's logit for each time it has been generated.
    pub frequency_penalty: f32,
    /// Subtracted from a token's logit if it has been generated at all.
    pub presence_penalty: f32,
    pub logit_bias: Vec<(TokenId, f32)>,
    /// With the same seed a request gives the same tokens, whatever runs beside it.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            repeat_window: 64,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

impl Sampling {
    /// Refuses settings that are out of range, for a vocabulary of `vocab` tokens.
    pub fn check(&self, vocab: usize) -> Result<()> {
        for (field, value, range) in [
            ("temperature", self.temperature, 0.0..=100.0),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("repeat_penalty", self.repeat_penalty, 0.01..=100.0),
            ("frequency_penalty", self.frequency_penalty, -100.0..=100.0),
            ("presence_penalty", self.presence_penalty, -100.0..=100.0),
        ] {
            if !range.contains(&value) {
                let problem = format!("is {value}; it must be from {} to {}", range.start(), range.end());
                return Err(Error::Request { field, problem });
            }
        }
        let valid = |(token, bias): &&(TokenId, f32)| token.index() < vocab && *bias < f32::INFINITY;
        self.logit_bias.iter().find(|entry| !valid(entry)).map_or(Ok(()), |(token, bias)| {
            let problem = format!("gives {bias} to the token {}, in a vocabulary of {vocab}", token.0);
            Err(Error::Request { field: "logit_bias", problem })
        })
    }

    fn adjusts_logits(&self) -> bool {
        let penalties = (self.repeat_penalty, self.frequency_penalty, self.presence_penalty);
        penalties != (1.0, 0.0, 0.0) || !self.logit_bias.is_empty()
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Candidate {
    token: u32,
    logit: f32,
    weight: f32,
}

fn likeliest_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Room to sample in, which all requests share.
pub(crate) struct Sampler {
    adjusted: Buffer<f32>,
    /// All zero between calls.
    counts: Buffer<u32>,
    candidates: Buffer<Candidate>,
}

impl Sampler {
    pub fn new(memory: &mut Memory, vocab: usize) -> Result<Self> {
        Ok(Self {
            adjusted: memory.scratch("penalised logits", vocab)?,
            counts: memory.scratch("token counts", vocab)?,
            candidates: memory.scratch("sampling candidates", vocab)?,
        })
    }

    /// `history` is the prompt, of `prompt_len` tokens, and what has been generated since.
    pub fn sample(
        &mut self,
        logits: &[f32],
        settings: &Sampling,
        mask: Option<&[u32]>,
        history: &[TokenId],
        prompt_len: usize,
        rng: &mut Rng,
    ) -> TokenId {
        let is_adjusted = settings.adjusts_logits() || mask.is_some();
        if is_adjusted {
            self.adjust(logits, settings, history, prompt_len);
        }
        for (logits, allowed) in self.adjusted.chunks_mut(32).zip(mask.unwrap_or_default()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if allowed >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        let logits = if is_adjusted { &self.adjusted } else { logits };
        let keep = match settings.top_k {
            _ if settings.temperature == 0.0 => 1,
            0 => logits.len(),
            top_k => top_k.min(logits.len()),
        };
        let candidates = nucleus(top_k(logits, keep, &mut self.candidates), settings.top_p);
        let top = candidates.iter().map(|candidate| candidate.logit).fold(f32::NEG_INFINITY, f32::max);
        let floor = top + settings.min_p.ln();
        let mut total = 0.0;
        for Candidate { logit, weight, .. } in candidates.iter_mut() {
            *weight = if *logit == top {
                1.0
            } else {
                f32::from(*logit >= floor) * ((*logit - top) / settings.temperature).exp()
            };
            total += f64::from(*weight);
        }
        let mut left = rng.f64() * total;
        let chosen = candidates.iter().find(|candidate| {
            left -= f64::from(candidate.weight);
            left < 0.0
        });
        // There is no candidate if every token is banned, or if broken weights made the logits NaN.
        TokenId(chosen.or(candidates.first()).map_or(0, |candidate| candidate.token))
    }

    fn adjust(&mut self, logits: &[f32], settings: &Sampling, history: &[TokenId], prompt_len: usize) {
        self.adjusted.copy_from_slice(logits);
        for (token, bias) in &settings.logit_bias {
            self.adjusted[token.index()] += bias;
        }
        let (penalty, recent) =
            (settings.repeat_penalty, history.len().saturating_sub(settings.repeat_window));
        self.for_each_distinct(&history[recent..], |logit, _| {
            if logit > 0.0 { logit / penalty } else { logit * penalty }
        });
        self.for_each_distinct(&history[prompt_len..], |logit, count| {
            logit - count as f32 * settings.frequency_penalty - settings.presence_penalty
        });
    }

    fn for_each_distinct(&mut self, tokens: &[TokenId], change: impl Fn(f32, u32) -> f32) {
        tokens.iter().for_each(|token| self.counts[token.index()] += 1);
        for index in tokens.iter().map(|token| token.index()) {
            if let count @ 1.. = std::mem::take(&mut self.counts[index]) {
                self.adjusted[index] = change(self.adjusted[index], count);
            }
        }
    }
}

/// The `keep` likeliest tokens, in no order. A rising floor lets most logits be skipped sixteen at a time.
fn top_k<'a>(logits: &[f32], keep: usize, room: &'a mut [Candidate]) -> &'a mut [Candidate] {
    const CHUNK: usize = 16;
    let (mut floor, mut count) = (f32::NEG_INFINITY, 0);
    for (number, chunk) in logits.chunks(CHUNK).enumerate() {
        if !chunk.iter().fold(false, |any, logit| any | (*logit > floor)) {
            continue;
        }
        for (token, &logit) in ((number * CHUNK) as u32..).zip(chunk).filter(|(_, logit)| **logit > floor) {
            room[count] = Candidate { token, logit, weight: 0.0 };
            count += 1;
        }
        if count >= 2 * keep {
            floor = room[..count].select_nth_unstable_by(keep - 1, likeliest_first).1.logit;
            count = keep;
        }
    }
    if count > keep {
        room[..count].select_nth_unstable_by(keep - 1, likeliest_first);
    }
    &mut room[..count.min(keep)]
}

/// The fewest of the likeliest candidates that hold `share` of the probability.
fn nucleus(candidates: &mut [Candidate], share: f32) -> &mut [Candidate] {
    if share >= 1.0 || candidates.len() <= 1 {
        return candidates;
    }
    let top = candidates.iter().map(|candidate| candidate.logit).fold(f32::NEG_INFINITY, f32::max);
    candidates.iter_mut().for_each(|candidate| candidate.weight = (candidate.logit - top).exp());
    let total: f64 = candidates.iter().map(|candidate| f64::from(candidate.weight)).sum();
    // All tokens below this together hold less than what is cut, so they need no sorting.
    let negligible = (total * f64::from(1.0 - share) / candidates.len() as f64).min(1.0) as f32;
    let mut count = 0;
    for index in 0..candidates.len() {
        candidates[count] = candidates[index];
        count += usize::from(candidates[count].weight >= negligible);
    }
    candidates[..count].sort_unstable_by(likeliest_first);
    let mut missing = total * f64::from(share);
    let last = candidates[..count].iter().position(|candidate| {
        missing -= f64::from(candidate.weight);
        missing <= 0.0
    });
    &mut candidates[..last.map_or(count, |last| last + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens is drawn, when their probabilities are 0.1, 0.4, 0.3 and 0.2.
    fn frequencies(settings: Sampling, history: &[u32], prompt_len: usize) -> Vec<f32> {
        let logits = [0.1f32, 0.4, 0.3, 0.2].map(|probability| probability.ln() + 5.0);
        let history: Vec<TokenId> = history.iter().copied().map(TokenId).collect();
        let (mut sampler, mut rng) = (Sampler::new(&mut Memory::new(false), 4).unwrap(), Rng::with_seed(1));
        let mut frequencies = vec![0.0; 4];
        for _ in 0..20_000 {
            frequencies[sampler.sample(&logits, &settings, None, &history, prompt_len, &mut rng).index()] +=
                1.0 / 20_000.0;
        }
        frequencies
    }

    #[test]
    fn filters_give_the_expected_distributions() {
        let warm = || Sampling { temperature: 1.0, ..Sampling::default() };
        for (settings, weights) in [
            (Sampling::default(), [0.0, 1.0, 0.0, 0.0]),
            (warm(), [1.0, 4.0, 3.0, 2.0]),
            (Sampling { temperature: 0.5, ..warm() }, [1.0, 16.0, 9.0, 4.0]),
            (Sampling { top_k: 2, ..warm() }, [0.0, 4.0, 3.0, 0.0]),
            (Sampling { top_p: 0.75, ..warm() }, [0.0, 4.0, 3.0, 2.0]),
            (Sampling { top_p: 0.0, ..warm() }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { min_p: 0.6, ..warm() }, [0.0, 4.0, 3.0, 0.0]),
            (Sampling { logit_bias: vec![(TokenId(1), f32::NEG_INFINITY)], ..warm() }, [1.0, 0.0, 3.0, 2.0]),
            (Sampling { frequency_penalty: 2f32.ln(), ..warm() }, [1.0, 1.0, 3.0, 2.0]),
            (Sampling { presence_penalty: 2f32.ln(), ..warm() }, [1.0, 2.0, 3.0, 2.0]),
            (Sampling { repeat_penalty: 2.0, ..Sampling::default() }, [0.0, 0.0, 0.0, 1.0]),
            (Sampling { repeat_penalty: 2.0, repeat_window: 2, ..Sampling::default() }, [0.0, 0.0, 1.0, 0.0]),
        ] {
            let total: f32 = weights.iter().sum();
            for (seen, weight) in frequencies(settings.clone(), &[2, 1, 1], 1).into_iter().zip(weights) {
                let tolerance = if weight == 0.0 { 0.0 } else { 0.015 };
                assert!((seen - weight / total).abs() <= tolerance, "{settings:?}: {seen}");
            }
        }
    }

    #[test]
    fn top_k_agrees_with_a_full_sort() {
        let mut rng = Rng::with_seed(2);
        for _ in 0..300 {
            let logits: Vec<f32> = (0..rng.usize(1..400)).map(|_| f32::from(rng.i8(-40..40))).collect();
            let keep = rng.usize(1..=logits.len());
            let mut room = vec![Candidate::zeroed(); logits.len()];
            let found = top_k(&logits, keep, &mut room);
            found.sort_by(likeliest_first);
            let mut expected: Vec<usize> = (0..logits.len()).collect();
            expected.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
            assert_eq!(found.iter().map(|c| c.token as usize).collect::<Vec<_>>(), expected[..keep]);
        }
    }
}
