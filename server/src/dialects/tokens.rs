//! The endpoints that need a tokenizer and a template, but not the engine.

use std::sync::Arc;

use axum::body::Bytes;
use plateau_models::{Specials, TokenId};
use serde_json::json;

use super::{anthropic, chat, responses};
use crate::answer::{Json, Output, With};
use crate::budget::Lease;
use crate::error::ApiError;
use crate::query::chat::Chat;
use crate::query::{Fields, prompt};
use crate::setup::Setup;

/// About what a token takes in a reply, with its piece.
const PIECE_BYTES: usize = 32;

/// Gives the whole reply.
pub type Handler = fn(&Fields, &Setup, Arc<Lease>) -> Result<Bytes, ApiError>;

pub const ENDPOINTS: [(&[&str], Handler); 6] = [
    (&["/tokenize"], tokenize),
    (&["/detokenize"], detokenize),
    (&["/apply-template"], apply_template),
    (&["/v1/messages/count_tokens"], |fields, setup, lease| {
        count(anthropic::conversation(fields, setup)?, fields, setup, lease)
    }),
    (&["/v1/responses/input_tokens", "/responses/input_tokens"], |fields, setup, lease| {
        count(responses::conversation(fields, setup)?, fields, setup, lease)
    }),
    (&["/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"], |fields, setup, lease| {
        count(chat::conversation(fields, setup)?, fields, setup, lease)
    }),
];

fn tokenize(fields: &Fields, setup: &Setup, lease: Arc<Lease>) -> Result<Bytes, ApiError> {
    let text: String =
        fields.get("content", "text")?.ok_or_else(|| ApiError::field("content", "is required"))?;
    let specials =
        if fields.flag("parse_special")?.unwrap_or(true) { Specials::Parse } else { Specials::AsText };
    let [framed, with_pieces] =
        [fields.flag("add_special")?, fields.flag("with_pieces")?].map(Option::unwrap_or_default);
    let tokenizer = &setup.tokenizer;
    let tokens = prompt::metered(usize::MAX, setup, &lease, |go_on| {
        tokenizer.encode_while(&text, framed, specials, go_on)
    })?;
    lease.promise(usize::from(with_pieces) * tokens.len() * PIECE_BYTES)?;
    let describe = |token: &TokenId| match str::from_utf8(tokenizer.spelling(*token)) {
        _ if !with_pieces => json!(token),
        Ok(piece) => json!({"id": token, "piece": piece}),
        Err(_) => json!({"id": token, "piece": tokenizer.piece(*token)}),
    };
    Output::whole(lease, json!({}).with("tokens", Json::each(&tokens, describe)))
}

fn detokenize(
    fields: &Fields,
    Setup { tokenizer, .. }: &Setup,
    lease: Arc<Lease>,
) -> Result<Bytes, ApiError> {
    let json = fields.raw("tokens").ok_or_else(|| ApiError::field("tokens", "is required"))?;
    // An id takes two bytes of text at least, and a vector may be half empty.
    lease.take(json.len() * size_of::<TokenId>())?;
    let tokens: Vec<TokenId> =
        serde_json::from_str(json).map_err(|_| ApiError::field("tokens", "must be a list of token ids"))?;
    if let Some(token) = tokens.iter().find(|token| token.index() >= tokenizer.len()) {
        return Err(ApiError::field(
            "tokens",
            format!("has {}, but the vocabulary has {}", token.0, tokenizer.len()),
        ));
    }
    let pieces = || tokens.iter().map(|token| tokenizer.spelling(*token));
    // The bytes, and their text, in which each that is invalid becomes three.
    lease.take(5 * pieces().map(<[u8]>::len).sum::<usize>())?;
    let text = String::from_utf8_lossy(&Vec::from_iter(pieces().flatten().copied())).into_owned();
    Output::whole(lease, serde_json::Value::from_iter([("content", text)]))
}

fn apply_template(fields: &Fields, setup: &Setup, lease: Arc<Lease>) -> Result<Bytes, ApiError> {
    let rendered = chat::conversation(fields, setup)?.render(fields, setup)?;
    Output::whole(lease, json!({"prompt": rendered.prompt.text()}))
}

fn count(chat: Chat, fields: &Fields, setup: &Setup, lease: Arc<Lease>) -> Result<Bytes, ApiError> {
    let tokens = chat.render(fields, setup)?.count_tokens(setup, &lease)?;
    Output::whole(lease, json!({"input_tokens": tokens}))
}
