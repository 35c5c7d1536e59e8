//! Writes what an answer must look like in llguidance's dialect of Lark.

use std::collections::BTreeSet;
use std::sync::Arc;

use plateau_models::chat::{Markup, Thought};
use serde_json::json;

use super::calls::Calls;
use super::gbnf;
use super::schema::{Schema, Weight};
use crate::error::ApiError;

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// Its copies, its lexemes and its syntax tree.
const BYTES_PER_GRAMMAR_BYTE: usize = 64;
pub(super) const ANY_TEXT: &str = r"/(.|\n)*/";

/// What the content of an answer must be, and the field that says so.
pub struct Format {
    pub field: &'static str,
    pub language: Language,
}

pub enum Language {
    Schema(Schema),
    Gbnf(String),
}

#[derive(Default)]
pub struct Shape {
    pub format: Option<Format>,
    pub calls: Option<Calls>,
    pub chat: Option<(Arc<Markup>, Thought)>,
}

/// A grammar that has yet to be compiled.
pub struct Source {
    /// The field to blame for its faults.
    pub field: &'static str,
    pub lark: String,
    /// The keywords of its schemas that it does not enforce.
    pub not_enforced: BTreeSet<&'static str>,
    /// The heap that compiling takes, besides that for regular expressions.
    pub(super) compiling_bytes: usize,
}

/// Rules, to which each part adds its own.
#[derive(Default)]
pub(super) struct Rules {
    text: String,
    count: usize,
    schemas: Weight,
    not_enforced: BTreeSet<&'static str>,
}

impl Rules {
    /// Returns the rule's name.
    pub fn add(&mut self, head: &str, body: &str) -> String {
        self.text.extend([head, ": ", body, "\n"]);
        head.trim_end_matches("[lazy]").into()
    }

    /// One of many of its kind.
    pub fn add_numbered(&mut self, kind: &str, body: &str) -> String {
        self.count += 1;
        self.add(&format!("{kind}_{}", self.count), body)
    }

    /// Leaves only what llguidance enforces.
    pub fn prepare(&mut self, schema: Schema) -> Result<Schema, String> {
        let (prepared, dropped) = schema.prepared(&mut self.schemas)?;
        dropped.into_iter().try_for_each(|keyword| self.cannot_enforce(keyword, prepared.is_strict))?;
        Ok(prepared)
    }

    pub fn cannot_enforce(&mut self, keyword: &'static str, is_strict: bool) -> Result<(), String> {
        self.not_enforced.insert(keyword);
        if is_strict { Err(format!("{keyword} cannot be enforced here, as strict demands")) } else { Ok(()) }
    }

    /// The name of a rule for the JSON that fits a schema.
    pub fn schema(&mut self, schema: Schema) -> Result<String, String> {
        let prepared = self.prepare(schema)?;
        Ok(self.json(prepared))
    }

    /// The same, for one that has been prepared.
    pub fn json(&mut self, prepared: Schema) -> String {
        self.add_numbered("json", &prepared.expression())
    }
}

/// Empty for empty text, which Lark has no literal for.
pub(super) fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { json!(text).to_string().replace('\x7f', "\\u007f") }
}

impl Shape {
    /// `None` if nothing is constrained.
    pub fn into_source(self) -> Result<Option<Source>, ApiError> {
        let Self { format, calls, chat } = self;
        let is_call_required = calls.as_ref().is_some_and(|calls| calls.is_required);
        let is_gbnf = matches!(format, Some(Format { language: Language::Gbnf(_), .. }));
        if is_gbnf && is_call_required {
            return Err(ApiError::field("grammar", "cannot be used with a required tool"));
        }
        // A grammar of the client's own describes the whole answer, calls included.
        let (format, calls) = (format.filter(|_| !is_call_required), calls.filter(|_| !is_gbnf));
        let Some(field) = format.as_ref().map(|format| format.field).or(calls.as_ref().map(|_| "tools"))
        else {
            return Ok(None);
        };
        let invalid = |field, cause| ApiError::field(field, format!("cannot be used: {cause}"));
        let (mut rules, mut answers) = (Rules::default(), Vec::new());
        let has_free_text = format.is_none() && !is_call_required;
        if let Some((calls, (markup, _))) = calls.zip(chat.as_ref()) {
            answers.push(
                calls.write(markup, has_free_text, &mut rules).map_err(|cause| invalid("tools", cause))?,
            );
        }
        let content = format.map(|format| match format.language {
            Language::Schema(schema) => {
                let before = chat.as_ref().map_or("", |(markup, _)| markup.thinking.before_content);
                rules.schema(schema).map(|json| format!("{} {json}", literal(before)))
            }
            Language::Gbnf(source) if source.len() > MAX_GRAMMAR_BYTES => Err(too_large(source.len())),
            Language::Gbnf(source) => gbnf::translate(&source, &mut rules.text),
        });
        answers.extend(
            content
                .transpose()
                .map_err(|cause| invalid(field, cause))?
                .map(|body| rules.add("content", &body)),
        );

        let thinking = chat.map(|(markup, thought)| thinking(&markup, thought, !is_gbnf, &mut rules));
        rules.add("start", &format!("{} ({})", thinking.unwrap_or_default(), answers.join(" | ")));
        if rules.text.len() > MAX_GRAMMAR_BYTES {
            return Err(invalid(field, too_large(rules.text.len())));
        }
        let compiling_bytes = rules.schemas.compiling_bytes() + rules.text.len() * BYTES_PER_GRAMMAR_BYTE;
        Ok(Some(Source { field, lark: rules.text, not_enforced: rules.not_enforced, compiling_bytes }))
    }
}

fn too_large(bytes: usize) -> String {
    format!("it is too large: its grammar has {bytes} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
}

/// What may come before the answer. Thinking that the prompt began must be ended first.
fn thinking(markup: &Markup, thought: Thought, may_begin: bool, rules: &mut Rules) -> String {
    let format = markup.thinking;
    let [open, close] = [format.open, format.close].map(literal);
    let after = if markup.has_messages() { literal(format.next_message) } else { r"/\n\n?/?".into() };
    // A call that ended the thinking would escape its constraint.
    let without_calls = format!("({ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT}))", literal(markup.calls.opener()));
    let text = if markup.calls.ends_thinking { &without_calls } else { ANY_TEXT };
    let mut rest = || format!("{} {after}", rules.add("thought[lazy]", &format!("{text} {close}")));
    match thought {
        Thought::Open => rest(),
        Thought::NotBegun if markup.can_think && may_begin => format!("({open} {})?", rest()),
        _ => String::new(),
    }
}
