//! What requests are read against: the model and the server's defaults. It never changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use plateau_engine::{Engine, ModelKind, Pooling, Sampling};
use plateau_models::{ChatTemplate, Reranker, Specials, TokenId, Tokenizer};
use serde_json::{Map, Value};

use super::error::ApiError;
use super::grammar::Grammars;
use super::heap::Heap;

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
    /// How documents are ranked, or why they cannot be.
    pub reranker: Result<Reranker, String>,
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
    /// The most tokens of thinking in an answer.
    pub thinking_budget: Option<usize>,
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
            thinking_budget: None,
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
    pub reranker: Result<Reranker, String>,
    pub model_kind: ModelKind,
    pub defaults: Defaults,
    pub grammars: Grammars,
    /// The control tokens in the markup of thinking, and those together with the ones in the markup of calls.
    pub thinking_marks: Vec<TokenId>,
    pub marks: Vec<TokenId>,
    /// The tokens that end thinking.
    pub end_of_thinking: Arc<[TokenId]>,
    pub longest_piece: usize,
    pub embedding_len: usize,
    /// The most tokens in one request.
    pub limit: usize,
    /// The model's context. Where it is more than `limit`, the pool is what limits.
    pub trained: usize,
}

impl Setup {
    pub fn new(
        Loaded { engine, name, file_name, template, pooling, reranker, defaults }: Loaded,
        heap: Heap,
    ) -> (Self, Engine) {
        let tokenizer = engine.tokenizer().clone();
        let markup = template.markup().ok();
        let marks_in = |texts: Vec<&str>| {
            let controls =
                BTreeSet::from_iter(texts.into_iter().flat_map(|text| tokenizer.controls_in(text)));
            Vec::from_iter(controls.into_iter().filter(|token| !tokenizer.ends().contains(token)))
        };
        let thinking_marks = marks_in(markup.iter().flat_map(|markup| markup.thinking_texts()).collect());
        let marks = marks_in(
            markup.iter().flat_map(|markup| markup.thinking_texts().chain(markup.call_texts())).collect(),
        );
        let close = markup.map_or("", |markup| markup.thinking.close);
        let end_of_thinking = tokenizer.encode(close, false, Specials::Parse).into();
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
            reranker,
            model_kind: engine.model_kind(),
            defaults,
            thinking_marks,
            marks,
            end_of_thinking,
        };
        (setup, engine)
    }

    pub fn too_long(&self, tokens: usize, is_exact: bool) -> ApiError {
        if self.model_kind != ModelKind::Decoder {
            return ApiError::input_too_long(tokens, is_exact, self.limit, self.limit < self.trained);
        }
        ApiError::too_long(tokens, is_exact, self.limit, self.limit < self.trained)
    }
}
