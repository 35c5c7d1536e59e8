//! What a model can be asked to do.

use plateau_models::Config;

use crate::error::{Error, Result};
use crate::pooling::Pooling;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelKind {
    /// It generates text, and can give embeddings too.
    Decoder,
    /// It only gives embeddings.
    Encoder,
    /// It only gives scores, for [`Pooling::Rank`].
    Reranker,
}

impl ModelKind {
    pub fn of(config: &Config) -> Self {
        match config.classifier {
            Some(_) => Self::Reranker,
            None if config.family.is_encoder() => Self::Encoder,
            None => Self::Decoder,
        }
    }

    /// Refuses a request with this [`embed`](crate::Request::embed), if the model cannot serve it.
    pub fn check(self, embed: Option<Pooling>) -> Result<()> {
        let problem = match (self, embed) {
            (Self::Reranker, Some(Pooling::Rank)) => return Ok(()),
            (Self::Reranker, _) => "is a reranker, which only scores documents against a query",
            (_, Some(Pooling::Rank)) => "is not a reranker: it has no classifier",
            (Self::Encoder, None) => "is an encoder, which makes embeddings and cannot generate text",
            (Self::Decoder, Some(Pooling::Cls)) => {
                "is a decoder, whose first token sees no others, so CLS pooling is of no use"
            }
            _ => return Ok(()),
        };
        Err(Error::Request { field: "model", problem: problem.into() })
    }

    /// The [`embed`](crate::Request::embed) of a request that does this model's usual work.
    pub fn usual_pooling(self) -> Option<Pooling> {
        match self {
            Self::Decoder => None,
            Self::Encoder => Some(Pooling::Mean),
            Self::Reranker => Some(Pooling::Rank),
        }
    }
}
