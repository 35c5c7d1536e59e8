//! OpenAI's `/v1/embeddings`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use super::Dialect;
use crate::answer::{Answer, Event, Json, Output, With};
use crate::error::ApiError;
use crate::query::{Draft, Fields, prompt};
use crate::setup::Setup;

/// OpenAI's limit, which clients batch up to.
const MAX_INPUTS: usize = 2048;

struct Embeddings {
    is_base64: bool,
}

pub fn read(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    let pooling = setup
        .pooling
        .as_ref()
        .map_err(|cause| ApiError::field("input", format!("cannot be embedded: {cause}")))?;
    fields.refuse(&[("embd_normalize", "[2]"), ("truncate_prompt_tokens", "[]")])?;
    if fields.whole("dimensions", 1, i64::MAX)?.is_some_and(|count| count != setup.embedding_len as i64) {
        return Err(ApiError::field(
            "dimensions",
            format!("must be {}, as this model has", setup.embedding_len),
        ));
    }
    let is_base64 = match fields.text("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(ApiError::field("encoding_format", "must be float or base64")),
    };
    let mut draft = Draft::embedding(fields, setup, *pooling)?;
    draft.query.prompts = prompt::prompts(fields, "input", MAX_INPUTS, setup)?;
    if draft.query.prompts.iter().any(Vec::is_empty) {
        return Err(ApiError::field("input", "has no tokens"));
    }
    Ok((draft, Box::new(Embeddings { is_base64 })))
}

impl Dialect for Embeddings {
    fn whole<'a>(&'a self, answer: &'a Answer) -> Json<'a> {
        let item = |index: usize| {
            let values = &answer.choices[index].embedding;
            let bytes = || Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
            let embedding =
                if self.is_base64 { json!(STANDARD.encode(bytes())).into() } else { Json::Floats(values) };
            json!({"object": "embedding", "index": index}).with("embedding", embedding)
        };
        let tokens = answer.usage().prompt_tokens;
        json!({"object": "list", "model": answer.setup.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
            .with("data", Json::Each(answer.choices.len(), Box::new(item)))
    }

    fn stream(&self, _: &mut Answer, _: usize, _: Event, _: &mut Output) {
        unreachable!("a draft for embeddings never streams")
    }
}
