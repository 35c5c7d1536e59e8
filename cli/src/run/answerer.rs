//! An engine with the settings of `plateau run`, which follows a schema if there is one.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use plateau_models::{TokenId, Tokenizer};
use serde_json::Value;

use plateau_engine::{Engine, Finish, Request, RequestId};
use plateau_server::Heap;
use plateau_server::budget::{Budget, Lease};
use plateau_server::error::ApiError;
use plateau_server::grammar::{Constraint, Format, Grammars, Language, Schema, Shape};

/// A compiled `--json-schema`.
pub(super) struct AnswerSchema {
    constraint: Constraint,
    /// Nothing limits it, since the only client is the user.
    lease: Arc<Lease>,
}

fn failure(error: ApiError) -> anyhow::Error {
    anyhow!("{}", error.message())
}

impl AnswerSchema {
    pub fn compile(schema: Value, tokenizer: &Tokenizer) -> Result<Self> {
        let format = Format { field: "--json-schema", language: Language::Schema(Schema::lenient(schema)) };
        let source = Shape { format: Some(format), ..Shape::default() }.into_source().map_err(failure)?;
        let (source, lease) = (source.expect("it has a format"), Budget::new(usize::MAX).lease());
        let constraint =
            Grammars::new(tokenizer, &[], Heap::OPAQUE).compile(&source, &lease).map_err(failure)?;
        let loose = Vec::from_iter(
            source.not_enforced.into_iter().chain(constraint.has_loose_one_of.then_some("oneOf")),
        );
        if !loose.is_empty() {
            eprintln!("the schema is enforced but for {}", loose.join(", "));
        }
        Ok(Self { constraint, lease })
    }
}

/// An answer so far.
#[derive(Default)]
pub(super) struct Written {
    pub text: String,
    pub tokens: usize,
    pub finish: Option<Finish>,
    constraint: Option<Constraint>,
}

pub(super) struct Answerer {
    engine: Engine,
    /// What each request is made from.
    common: Request,
    schema: Option<AnswerSchema>,
    open: BTreeMap<RequestId, Written>,
}

impl Answerer {
    pub fn new(engine: Engine, mut common: Request, schema: Option<AnswerSchema>) -> Self {
        common.mask = schema.as_ref().map(|schema| schema.constraint.first_mask.clone());
        Self { engine, common, schema, open: BTreeMap::new() }
    }

    pub fn sequences(&self) -> usize {
        self.engine.max_running()
    }

    /// The most tokens in a prompt and its answer.
    pub fn limit(&self) -> usize {
        self.engine.max_request_tokens()
    }

    /// Prompts with different numbers are sampled with different seeds.
    pub fn submit(&mut self, prompt: Vec<TokenId>, number: u64) -> plateau_engine::Result<RequestId> {
        let max_tokens = self.common.max_tokens.min(self.limit().saturating_sub(prompt.len())).max(1);
        let mut request = Request { prompt, max_tokens, ..self.common.clone() };
        request.sampling.seed = request.sampling.seed.wrapping_add(number << 32);
        let id = self.engine.submit(request)?;
        let constraint = self.schema.as_ref().map(|schema| schema.constraint.clone());
        self.open.insert(id, Written { constraint, ..Written::default() });
        Ok(id)
    }

    /// Runs a step, lends `show` each new text, and gives the answers that have ended.
    pub fn step(
        &mut self,
        mut show: impl FnMut(&str) -> io::Result<()>,
    ) -> Result<Vec<(RequestId, Written)>> {
        let mut masks = Vec::new();
        for event in self.engine.step().events() {
            let written = self.open.get_mut(&event.request).expect("it was submitted");
            show(event.text)?;
            written.text.push_str(event.text);
            (written.tokens, written.finish) = (written.tokens + 1, event.finish);
            if let (Some(constraint), Some(schema), None) =
                (&mut written.constraint, &self.schema, event.finish)
            {
                masks.push((event.request, constraint.advance(event.token, &schema.lease).map_err(failure)?));
            }
        }
        masks.into_iter().for_each(|(id, mask)| self.engine.allow(id, &mask));
        Ok(self.open.extract_if(.., |_, written| written.finish.is_some()).collect())
    }

    /// Gives what had been written.
    pub fn cancel(&mut self, id: RequestId) -> Written {
        self.engine.cancel(id);
        self.open.remove(&id).unwrap_or_default()
    }
}
