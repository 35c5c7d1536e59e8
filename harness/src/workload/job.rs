//! A workload's requests. Each is a pure function of its round and its index, so any round can be run
//! again exactly, and making one allocates nothing.

use fastrand::Rng;
use plateau_tracer::mix;

use super::shape::{Lengths, Pattern, Workload};

/// Rounds that ascending lengths take to reach their top: a warm-up and two judged ones.
const CLIMB_ROUNDS: usize = 3;
/// The tokens that are replaced when a file's prompt comes round again, and what by. These ids are also the
/// characters `a` to `z`, which is how a server's prompts are held.
const NEW_START: usize = 6;
const LETTERS: std::ops::RangeInclusive<u32> = 97..=122;
const MIXTURE: [Pattern; 4] = [Pattern::Steady, Pattern::Tiny, Pattern::Cancels, Pattern::SharedPrefix];

/// Which requests a round has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Round {
    /// The n-th round of new inputs.
    New(usize),
    /// The same again, without prefix reuse.
    Repeat(usize),
    /// Every slot busy with the largest request of the rounds up to the n-th.
    Largest(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cancel {
    Prefilling,
    Queued,
    Decoding,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Job {
    pub prompt_len: usize,
    pub gen_len: usize,
    pub cancel: Option<Cancel>,
    /// Its place among all the requests of the workload.
    pub number: usize,
    /// The seed and the length of a start that it shares with others.
    prefix: (u64, usize),
    seed: u64,
}

impl Workload {
    pub(crate) fn jobs(&self, round: Round) -> impl Iterator<Item = Job> {
        let count = if matches!(round, Round::Largest(_)) { self.parallel } else { self.requests };
        (0..count).map(move |index| match round {
            Round::New(number) | Round::Repeat(number) => self.job(number, index),
            Round::Largest(last) => self.largest(last, index),
        })
    }

    fn job(&self, round: usize, index: usize) -> Job {
        let Lengths { min, max } = self.prompt_len;
        let number = round * self.requests + index;
        let mut rng = Rng::with_seed(mix(mix(1, self.seed), number as u64));
        let prompt_len = rng.usize(min..=max);
        let mut job = Job {
            prompt_len,
            gen_len: self.gen_len,
            cancel: None,
            number,
            prefix: (0, 0),
            seed: rng.u64(..),
        };
        let pattern = match self.pattern {
            Pattern::Mixed => MIXTURE[rng.usize(..MIXTURE.len())],
            pattern => pattern,
        };
        match pattern {
            Pattern::Steady | Pattern::Reload | Pattern::Mixed => {}
            Pattern::Lengths => job.prompt_len = min + number % (self.longest_prompt() - min + 1),
            Pattern::Ascending => {
                let climb = CLIMB_ROUNDS * self.requests;
                job.prompt_len = (max * (number % climb + 1)).div_ceil(climb);
            }
            Pattern::Tiny => {
                (job.prompt_len, job.gen_len) =
                    (rng.usize(1..=max.min(4)), rng.usize(1..=self.gen_len.min(2)))
            }
            Pattern::Cancels => {
                job.cancel = [Cancel::Prefilling, Cancel::Queued, Cancel::Decoding].get(number % 4).copied()
            }
            Pattern::FullPool => job.gen_len = rng.usize(self.gen_len.div_ceil(2)..=self.gen_len),
            Pattern::SharedPrefix => job.prefix = (self.seed, min - min / 16),
            Pattern::Documents => {
                // Even rounds go through as many documents as the pool holds, and odd ones twice as many.
                let document = index % (self.documents() << (round % 2));
                job.prefix = (mix(self.seed, document as u64 + 1), min - min / 32);
            }
        }
        if let Some(prompts) = &self.prompts {
            let added = if self.is_lengthened { number / prompts.len() } else { 0 };
            job.prompt_len = (prompts[number % prompts.len()].len() + added).min(self.longest_prompt());
        }
        job
    }

    fn largest(&self, last_round: usize, index: usize) -> Job {
        let mut job =
            Job { gen_len: self.gen_len, cancel: None, prefix: (0, 0), ..self.job(last_round, index) };
        job.seed = !job.seed;
        job.prompt_len = match self.pattern {
            Pattern::Lengths => {
                (self.prompt_len.min + (last_round + 1) * self.requests).min(self.longest_prompt())
            }
            Pattern::Tiny => self.prompt_len.max.min(4),
            _ => self.prompt_len.max,
        };
        if let Some(prompts) = &self.prompts {
            job.number = (0..prompts.len()).max_by_key(|number| prompts[*number].len()).unwrap_or(0);
            let added = if self.is_lengthened { (last_round + 1) * self.requests / prompts.len() } else { 0 };
            job.prompt_len = (self.prompt_len.max + added).min(self.longest_prompt());
        }
        job
    }

    /// Replaces the contents of `prompt` with the job's tokens.
    pub(crate) fn write_prompt(&self, job: &Job, prompt: &mut Vec<u32>) {
        prompt.clear();
        if let Some(prompts) = &self.prompts {
            let mut rng = Rng::with_seed(job.seed);
            prompt.extend(prompts[job.number % prompts.len()].iter().cycle().take(job.prompt_len));
            let replaced = if job.number < prompts.len() { 0 } else { NEW_START.min(prompt.len()) };
            return prompt[..replaced].fill_with(|| rng.u32(LETTERS) % self.vocab);
        }
        for (seed, end) in [job.prefix, (job.seed, job.prompt_len)] {
            let mut rng = Rng::with_seed(seed);
            prompt.resize_with(end, || rng.u32(..self.vocab));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn prompts(workload: &Workload, round: Round) -> Vec<Vec<u32>> {
        let prompt = |job| {
            let mut prompt = Vec::new();
            workload.write_prompt(&job, &mut prompt);
            prompt
        };
        workload.jobs(round).map(prompt).collect()
    }

    #[test]
    fn rounds_repeat_exactly_and_none_exceeds_the_largest() {
        let asked = Workload::new(1000, 4096);
        for workload in asked
            .brief_others()
            .iter()
            .chain([&asked, &Workload { pattern: Pattern::Mixed, ..asked.clone() }])
        {
            let largest = workload.jobs(Round::Largest(20)).next().unwrap();
            assert!(largest.prompt_len + largest.gen_len <= workload.longest());
            for round in 0..=20 {
                assert_eq!(prompts(workload, Round::New(round)), prompts(workload, Round::Repeat(round)));
                assert_ne!(prompts(workload, Round::New(round)), prompts(workload, Round::New(round + 1)));
                assert!(
                    workload
                        .jobs(Round::New(round))
                        .all(|job| (1..=largest.prompt_len).contains(&job.prompt_len))
                );
            }
        }
    }

    #[test]
    fn a_files_prompts_are_new_each_time_round() {
        let file = vec![vec![1; 20], vec![2; 30]];
        let asked = Workload {
            prompts: Some(file.clone().into()),
            prompt_len: (20..=30).into(),
            requests: 2,
            ..Workload::new(1000, 4096)
        };
        for (workload, lengths) in [(asked.ever_new(), 60), (asked, 2)] {
            assert_eq!(prompts(&workload, Round::New(0)), file);
            let all = Vec::from_iter((0..50).flat_map(|round| prompts(&workload, Round::New(round))));
            assert_eq!(HashSet::<_>::from_iter(&all).len(), 100);
            assert_eq!(HashSet::<_>::from_iter(all.iter().map(Vec::len)).len(), lengths);
        }
    }

    #[test]
    fn lengths_never_repeat_while_rounds_are_new() {
        let workload = Workload { pattern: Pattern::Lengths, ..Workload::new(1000, 1000) };
        let jobs = (0..workload.new_rounds()).flat_map(|round| workload.jobs(Round::New(round)));
        let lengths: HashSet<usize> = jobs.map(|job| job.prompt_len).collect();
        assert_eq!(lengths.len(), 680);
        assert!(lengths.iter().all(|length| length + 64 <= 1000));
    }
}
