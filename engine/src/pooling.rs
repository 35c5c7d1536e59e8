//! From the final hidden states of a text's tokens to one vector.

use std::str::FromStr;

use crate::kernels::matmul::Norm;

/// Which tokens an embedding is made of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    Mean,
    Last,
    /// The first, which in an encoder has seen all the others.
    Cls,
    /// No embedding, but the scores of a reranker's labels.
    Rank,
}

impl FromStr for Pooling {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "mean" => Ok(Self::Mean),
            "last" => Ok(Self::Last),
            "cls" => Ok(Self::Cls),
            "rank" => Ok(Self::Rank),
            _ => Err(format!("the pooling {name:?} is not supported; mean, cls, last and rank are")),
        }
    }
}

/// A token's row after the last layer, and the norm that makes it a hidden state if it is not one yet.
pub(crate) struct HiddenState<'a> {
    pub values: &'a [f32],
    pub norm: Option<Norm<'a>>,
}

impl HiddenState<'_> {
    pub fn add_to(&self, sum: &mut [f32]) {
        let pairs = sum.iter_mut().zip(self.values);
        let Some(norm) = self.norm else { return pairs.for_each(|(sum, value)| *sum += value) };
        let squares: f32 = self.values.iter().map(|value| value * value).sum();
        let scale = (squares / self.values.len() as f32 + norm.epsilon).sqrt().recip();
        pairs
            .zip(norm.weights.as_flattened())
            .for_each(|((sum, value), weight)| *sum += value * scale * weight);
    }
}
