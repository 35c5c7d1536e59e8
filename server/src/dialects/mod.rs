//! The HTTP APIs. Each is a thin translation: from its body to a [`Draft`], and from [`Event`]s to its replies.

pub mod anthropic;
pub mod chat;
pub mod completions;
pub mod embeddings;
pub mod llama;
mod openai;
pub mod rerank;
pub mod responses;
pub mod tokens;

use super::answer::{Answer, Event, Json, Output};
use super::error::ApiError;
use super::query::{Draft, Fields};
use super::setup::Setup;

/// Reads a body.
pub type Reading = fn(&Fields, &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError>;

/// Every endpoint that needs the engine.
pub const ENDPOINTS: [(&[&str], Reading); 8] = [
    (&["/v1/completions"], completions::read),
    (&["/v1/chat/completions", "/chat/completions"], chat::read),
    (&["/v1/responses", "/responses"], responses::read),
    (&["/v1/embeddings"], embeddings::read),
    (&["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"], rerank::read),
    (&["/v1/messages"], anthropic::read),
    (&["/completion", "/completions"], llama::read),
    (&["/infill"], llama::read_infill),
];

/// Writes the reply to one request.
pub trait Dialect: Send {
    fn whole<'a>(&'a self, answer: &'a Answer) -> Json<'a>;

    /// Streams what has happened to a choice.
    fn stream(&self, answer: &mut Answer, choice: usize, event: Event, out: &mut Output);

    /// The event that ends a stream which cannot go on.
    fn failure(&self, error: &ApiError) -> String {
        format!("data: {}\n\n", error.as_openai())
    }
}
