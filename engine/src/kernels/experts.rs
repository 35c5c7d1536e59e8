//! A mixture of experts. The rows of a batch are sorted by expert, so that each expert's weights are read once.

use plateau_models::Experts;

use super::matmul::Group;
use super::{Kernels, Rows, TILE};

/// One expert's part in a token.
#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its row among the sorted ones.
    place: usize,
}

pub(crate) struct Routing {
    used: usize,
    /// For each token, its experts from the best down.
    choices: Box<[Choice]>,
    /// For each expert: how many tokens it has, and then its next free row.
    counts: Box<[usize]>,
    pub groups: Vec<Group>,
    /// The token of each sorted row. There are gaps, since each group begins a tile.
    pub tokens: Vec<Option<usize>>,
}

impl Routing {
    pub fn new(experts: Experts, tokens: usize) -> Self {
        Self {
            used: experts.used,
            choices: vec![Choice::default(); tokens * experts.used].into(),
            counts: vec![0; experts.count].into(),
            groups: Vec::with_capacity(experts.count),
            tokens: Vec::with_capacity(Self::most_rows(experts, tokens)),
        }
    }

    pub fn most_rows(Experts { count, used, .. }: Experts, tokens: usize) -> usize {
        tokens * used + count.min(tokens * used) * (TILE - 1)
    }

    /// Gives each token its best experts, weighted by the softmax of their scores. It uses up the scores.
    pub fn choose(&mut self, scores: &mut Rows, tokens: usize) {
        let Self { used, choices, counts, groups, tokens: sorted } = self;
        let choices = &mut choices[..tokens * *used];
        counts.fill(0);
        for (token, own) in choices.chunks_mut(*used).enumerate() {
            let scores = scores.row_mut(token);
            for choice in own.iter_mut() {
                let expert = (0..scores.len())
                    .fold(0, |best, expert| if scores[expert] > scores[best] { expert } else { best });
                *choice = Choice {
                    expert,
                    weight: std::mem::replace(&mut scores[expert], f32::NEG_INFINITY),
                    place: 0,
                };
                counts[expert] += 1;
            }
            let top = own[0].weight;
            own.iter_mut().for_each(|choice| choice.weight = (choice.weight - top).exp());
            let total: f32 = own.iter().map(|choice| choice.weight).sum();
            own.iter_mut().for_each(|choice| choice.weight /= total);
        }

        groups.clear();
        for (expert, count) in counts.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            let start = groups.last().map_or(0, |last| last.rows.end.next_multiple_of(TILE));
            groups.push(Group { expert, rows: start..start + std::mem::replace(count, start) });
        }
        sorted.clear();
        sorted.resize(groups.last().map_or(0, |last| last.rows.end), None);
        for (index, choice) in choices.iter_mut().enumerate() {
            choice.place = counts[choice.expert];
            counts[choice.expert] += 1;
            sorted[choice.place] = Some(index / *used);
        }
    }

    /// Multiplies the weight of each choice by its expert's factor.
    pub fn scale(&mut self, tokens: usize, factors: &[f32]) {
        self.choices[..tokens * self.used]
            .iter_mut()
            .for_each(|choice| choice.weight *= factors[choice.expert]);
    }
}

impl Kernels {
    /// Adds each token's experts to its row, in an order that depends on that token alone.
    pub fn mix(&mut self, routing: &Routing, results: &Rows, tokens: usize, scale: f32, out: &mut Rows) {
        self.each_row(out, tokens, |token, row| {
            for Choice { weight, place, .. } in &routing.choices[token * routing.used..][..routing.used] {
                row.iter_mut()
                    .zip(results.row(*place))
                    .for_each(|(sum, value)| *sum += scale * weight * value);
            }
        });
    }
}
