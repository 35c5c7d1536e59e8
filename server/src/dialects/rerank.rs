//! `/v1/rerank`, as llama-server, Jina and Cohere have it.

use plateau_engine::Pooling;
use plateau_models::Reranker;
use serde_json::{Value, json};

use super::Dialect;
use crate::answer::{Answer, Event, Json, Output, With};
use crate::error::ApiError;
use crate::query::{Draft, Fields, prompt};
use crate::setup::Setup;

const MAX_DOCUMENTS: usize = 2048;

struct Rerank {
    reranker: Reranker,
    top_n: usize,
    /// Only if the reply is to repeat them.
    documents: Option<Vec<String>>,
}

pub fn read(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    let reranker = setup
        .reranker
        .clone()
        .map_err(|cause| ApiError::field("documents", format!("cannot be ranked: {cause}")))?;
    fields.refuse(&[
        ("max_chunks_per_doc", "[]"),
        ("max_tokens_per_doc", "[]"),
        ("truncate_prompt_tokens", "[]"),
        ("instruction", "[]"),
    ])?;
    let query = fields.text("query")?.ok_or_else(|| ApiError::field("query", "is required"))?;
    let documents = documents(fields)?;
    let mut draft = Draft::embedding(fields, setup, Pooling::Rank)?;
    for document in &documents {
        let text_bytes = query.len() + document.len();
        prompt::check_bytes(text_bytes, setup)?;
        // A decoder's prompt is a copy of both texts.
        fields.lease.take(2 * text_bytes)?;
        let tokens = prompt::metered(prompt::most_counted(setup), setup, fields.lease, |go_on| {
            let pair = reranker.encode_while(&setup.tokenizer, &query, document, go_on)?;
            draft.query.common.second_text_start = pair.second_text_start;
            Some(pair.tokens)
        })?;
        fields.lease.give_back(2 * text_bytes);
        if tokens.len() > setup.limit {
            return Err(setup.too_long(tokens.len(), true));
        }
        draft.query.prompts.push(tokens);
    }
    let top_n = fields
        .whole("top_n", 0, i64::MAX)?
        .filter(|count| *count > 0)
        .map_or(usize::MAX, |count| count as usize);
    let documents = (fields.flag("return_documents")? == Some(true)).then_some(documents);
    draft.query.dialect_bytes = documents.iter().flatten().map(|text| text.len() + size_of::<String>()).sum();
    Ok((draft, Box::new(Rerank { reranker, top_n, documents })))
}

fn documents(fields: &Fields) -> Result<Vec<String>, ApiError> {
    let listed = fields.list("documents")?;
    if !(1..=MAX_DOCUMENTS).contains(&listed.len()) {
        return Err(ApiError::field(
            "documents",
            format!("has {} items, and must have from 1 to {MAX_DOCUMENTS}", listed.len()),
        ));
    }
    let text = |mut document: Value| match document.get_mut("text").map(Value::take).unwrap_or(document) {
        Value::String(text) => Ok(text),
        _ => Err(ApiError::field("documents", "must be a list of strings, or of objects with a text")),
    };
    listed.into_iter().map(text).collect()
}

impl Dialect for Rerank {
    fn whole<'a>(&'a self, answer: &'a Answer) -> Json<'a> {
        let scores = answer.choices.iter().map(|choice| self.reranker.relevance(&choice.embedding));
        let mut ranked = Vec::from_iter(scores.enumerate());
        ranked.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        let count = ranked.len().min(self.top_n);
        let result = move |place: usize| {
            let (index, score) = ranked[place];
            let mut result = json!({"index": index, "relevance_score": score});
            if let Some(documents) = &self.documents {
                result["document"] = json!({"text": documents[index]});
            }
            result.into()
        };
        let tokens = answer.usage().prompt_tokens;
        json!({"id": answer.id, "object": "list", "model": answer.setup.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
            .with("results", Json::Each(count, Box::new(result)))
    }

    fn stream(&self, _: &mut Answer, _: usize, _: Event, _: &mut Output) {
        unreachable!("a draft for reranking never streams")
    }
}
