//! What the engine's thread sends about one choice.

use plateau_models::TokenId;

use super::scores::Logprobs;
use super::usage::Times;
use plateau_engine::Finish;

#[derive(Debug)]
pub struct Update {
    pub choice: usize,
    pub token_event: TokenEvent,
    pub cached_tokens: usize,
    pub times: Times,
}

#[derive(Debug)]
pub enum TokenEvent {
    /// So many tokens of the prompt have been read.
    Progress(usize),
    /// A token of a prompt that is being scored.
    Scored(TokenId, Logprobs),
    Generated {
        token: TokenId,
        text: Box<str>,
        logprobs: Option<Logprobs>,
        end: Option<End>,
    },
    Embedding(Box<[f32]>),
}

#[derive(Debug, Clone, Copy)]
pub struct End {
    pub finish: Finish,
    pub stop_index: Option<usize>,
}

impl Update {
    /// What it holds while it waits to be read.
    pub fn bytes(&self) -> usize {
        let likeliest = |logprobs: &Logprobs| size_of_val(&*logprobs.likeliest);
        size_of::<Self>()
            + match &self.token_event {
                TokenEvent::Progress(_) => 0,
                TokenEvent::Scored(_, logprobs) => likeliest(logprobs),
                TokenEvent::Generated { text, logprobs, .. } => {
                    text.len().max(16) + logprobs.as_ref().map_or(0, likeliest)
                }
                TokenEvent::Embedding(values) => size_of_val(&**values),
            }
    }

    pub fn is_last(&self) -> bool {
        matches!(self.token_event, TokenEvent::Embedding(_) | TokenEvent::Generated { end: Some(_), .. })
    }
}
