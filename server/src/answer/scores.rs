//! Log-probabilities: which tokens of an answer are certain, and how each dialect spells them.

use std::collections::VecDeque;

use plateau_models::{TokenId, Tokenizer};
use serde_json::{Value, json};

use super::json::{Json, With};

/// A token's own log-probability, and those of the likeliest in its place.
#[derive(Debug)]
pub struct Logprobs {
    pub own: f32,
    pub likeliest: Box<[(TokenId, f32)]>,
}

pub struct Score {
    token: TokenId,
    start: Extent,
    /// The first token of a prompt has none.
    logprobs: Option<Logprobs>,
}

/// A length of text.
#[derive(Clone, Copy, Default)]
struct Extent {
    bytes: usize,
    characters: usize,
}

impl Extent {
    fn of(piece: &[u8]) -> Self {
        Self { bytes: piece.len(), characters: piece.iter().filter(|byte| *byte & 0xC0 != 0x80).count() }
    }
}

impl Score {
    /// Its heap, in a vector that may be half empty.
    pub fn bytes(alternatives: usize) -> usize {
        2 * size_of::<Self>() + (alternatives + 1) * size_of::<(TokenId, f32)>()
    }

    /// About what it takes in a reply.
    pub fn written_bytes(alternatives: usize) -> usize {
        80 * (alternatives + 1)
    }
}

/// The scores of one choice that have yet to be sent. A token whose text is held back waits with it.
#[derive(Default)]
pub(super) struct Scores {
    unsent: Vec<Score>,
    end: Extent,
    certain_bytes: usize,
    /// The extents of the echoed prompt's tokens that have yet to be scored.
    echoed: VecDeque<Extent>,
}

impl Scores {
    pub fn expect_echo<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) {
        self.echoed.extend(pieces.map(Extent::of));
    }

    pub fn add(&mut self, token: TokenId, piece: &[u8], logprobs: Option<Logprobs>) {
        self.unsent.push(Score { token, start: self.end, logprobs });
        let Extent { bytes, characters } = self.echoed.pop_front().unwrap_or_else(|| Extent::of(piece));
        self.end = Extent { bytes: self.end.bytes + bytes, characters: self.end.characters + characters };
    }

    pub fn confirm(&mut self, bytes: usize) {
        self.certain_bytes += bytes;
    }

    /// For an answer that no stop string cut short. This includes its end token, which has no text.
    pub fn confirm_all(&mut self) {
        self.certain_bytes = usize::MAX;
    }

    pub fn certain(&self) -> &[Score] {
        &self.unsent[..self.unsent.partition_point(|score| score.start.bytes < self.certain_bytes)]
    }

    /// Returns how many.
    pub fn forget_certain(&mut self) -> usize {
        let count = self.certain().len();
        self.unsent = self.unsent.split_off(count);
        count
    }
}

fn spelled(token: TokenId, tokenizer: &Tokenizer) -> String {
    let bytes = tokenizer.spelling(token);
    let escaped = |_| bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escaped, String::from)
}

/// As OpenAI's chat has them, with llama-server's ids.
pub fn entries<'a>(scores: &'a [Score], tokenizer: &'a Tokenizer) -> Json<'a> {
    let entry = |token: TokenId, logprob: Option<f32>| json!({"id": token, "token": spelled(token, tokenizer), "logprob": logprob, "bytes": tokenizer.piece(token)});
    Json::each(scores, move |Score { token, logprobs, .. }| {
        let likeliest = logprobs.as_ref().map_or(&[][..], |logprobs| &logprobs.likeliest);
        let likeliest = Json::each(likeliest, move |(token, logprob)| entry(*token, Some(*logprob)));
        entry(*token, logprobs.as_ref().map(|logprobs| logprobs.own)).with("top_logprobs", likeliest)
    })
}

/// As OpenAI's completions have them, where the chosen token is always among the alternatives.
pub fn columns<'a>(scores: &'a [Score], tokenizer: &'a Tokenizer) -> Json<'a> {
    let likeliest = |score: &Score| {
        score.logprobs.as_ref().map_or(Value::Null, |Logprobs { own, likeliest }| {
            let all = likeliest.iter().copied().chain([(score.token, *own)]);
            // Two tokens can be spelled alike, and clients look for the greatest value.
            all.fold(json!({}), |mut table, (token, logprob)| {
                let entry = &mut table[spelled(token, tokenizer)];
                *entry = if entry.is_null() { logprob.into() } else { entry.take() };
                table
            })
        })
    };
    json!({})
        .with("tokens", Json::each(scores, |score| json!(spelled(score.token, tokenizer))))
        .with(
            "token_logprobs",
            Json::each(scores, |score| json!(score.logprobs.as_ref().map(|logprobs| logprobs.own))),
        )
        .with("top_logprobs", Json::each(scores, likeliest))
        .with("text_offset", Json::each(scores, |score| json!(score.start.characters)))
}
