//! What requests are read against: the model and the server's defaults. It never changes.

use std::sync::Arc;

use plateau_models::chat::MARKS;
use plateau_models::{ChatTemplate, TokenId, Tokenizer};
use serde_json::{Map, Value};

use super::error::ApiError;
use super::grammar::Grammars;
use super::heap::Heap;
use crate::{Engine, Pooling, Sampling};

/// A model that is ready to be served.
pub struct Loaded {
    pub engine: Engine,
    /// The name that clients see.
    pub name: String,
    /// The name of its GGUF file.
    pub file_name: String,
    pub template: ChatTemplate,
    /// How embeddings are made, or why they cannot be.
    pub pooling: Result<Pooling, String>,
    pub defaults: Defaults,
}

/// What a request gets where it says nothing.
#[derive(Debug, Clone)]
pub struct Defaults {
    pub sampling: Sampling,
    /// With none, each request draws its own.
    pub seed: Option<u64>,
    pub max_tokens: Option<usize>,
    pub cache_prompt: bool,
    pub template_variables: Map<String, Value>,
    /// Whether thinking is taken out of the content.
    pub parts_reasoning: bool,
    /// Whether a last message from the assistant is continued.
    pub continues_assistant: bool,
}

impl Default for Defaults {
    /// llama-server's.
    fn default() -> Self {
        Self {
            sampling: Sampling {
                temperature: 0.8,
                top_k: 40,
                top_p: 0.95,
                min_p: 0.05,
                ..Sampling::default()
            },
            seed: None,
            max_tokens: None,
            cache_prompt: true,
            template_variables: Map::new(),
            parts_reasoning: true,
            continues_assistant: true,
        }
    }
}

impl Defaults {
    /// The variables by which templates switch thinking on or off.
    pub fn thinking(is_on: bool) -> Map<String, Value> {
        ["enable_thinking", "thinking"].into_iter().map(|name| (name.into(), is_on.into())).collect()
    }
}

pub struct Setup {
    pub name: String,
    pub file_name: String,
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub pooling: Result<Pooling, String>,
    pub defaults: Defaults,
    pub grammars: Grammars,
    /// The marks of thinking and of tool calls that are control tokens here.
    pub marks: Vec<TokenId>,
    pub longest_piece: usize,
    pub embedding_len: usize,
    /// The most tokens in one request.
    pub limit: usize,
    /// The model's context. Where it is more than `limit`, the pool is what limits.
    pub trained: usize,
}

impl Setup {
    pub fn new(
        Loaded { engine, name, file_name, template, pooling, defaults }: Loaded,
        heap: Heap,
    ) -> (Self, Engine) {
        let tokenizer = engine.tokenizer().clone();
        let marks: Vec<TokenId> = MARKS.iter().filter_map(|mark| tokenizer.control(mark)).collect();
        let setup = Self {
            grammars: Grammars::new(&tokenizer, &marks, heap),
            longest_piece: tokenizer.longest_piece().max(1),
            embedding_len: engine.embedding_len(),
            limit: engine.max_request_tokens(),
            trained: engine.context(),
            name,
            file_name,
            tokenizer,
            template,
            pooling,
            defaults,
            marks,
        };
        (setup, engine)
    }

    pub fn too_long(&self, tokens: usize, is_exact: bool) -> ApiError {
        ApiError::too_long(tokens, is_exact, self.limit, self.limit < self.trained)
    }
}
