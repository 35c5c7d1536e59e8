//! From the final hidden states of a text's tokens to one vector.

use std::str::FromStr;

use crate::kernels::matmul::Norm;

/// Which tokens an embedding is made of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    Mean,
    Last,
}

impl FromStr for Pooling {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "mean" => Ok(Self::Mean),
            "last" => Ok(Self::Last),
            _ => Err(format!("the pooling {name:?} is not supported; mean and last are")),
        }
    }
}

/// A token's row of the residual stream after the last layer, and the norm that makes it a hidden state.
pub(crate) struct HiddenState<'a> {
    pub residual: &'a [f32],
    pub norm: Norm<'a>,
}

impl HiddenState<'_> {
    pub fn add_to(&self, sum: &mut [f32]) {
        let squares: f32 = self.residual.iter().map(|value| value * value).sum();
        let scale = (squares / self.residual.len() as f32 + self.norm.epsilon).sqrt().recip();
        for ((sum, value), weight) in sum.iter_mut().zip(self.residual).zip(self.norm.weights.as_flattened())
        {
            *sum += value * scale * weight;
        }
    }
}
