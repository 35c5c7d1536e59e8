//! Writes what an answer must look like in llguidance's dialect of Lark.

use plateau_models::chat::{CallFormat, Markup, Thought};
use serde_json::{Value, json};

use super::schema::Weight;
use super::{gbnf, schema};
use crate::server::error::ApiError;

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// Its copies, its lexemes and its syntax tree.
const BYTES_PER_GRAMMAR_BYTE: usize = 64;
const ANY_TEXT: &str = r"/(.|\n)*/";

/// What the content of an answer must be, and the field that says so.
pub struct Format {
    pub field: &'static str,
    pub language: Language,
}

pub enum Language {
    Schema(Value),
    Gbnf(String),
}

pub struct Calls {
    /// Each tool's name, and the schema of its arguments.
    pub tools: Vec<(String, Value)>,
    pub is_required: bool,
    pub are_many: bool,
}

#[derive(Default)]
pub struct Shape {
    pub format: Option<Format>,
    pub calls: Option<Calls>,
    pub chat: Option<(Markup, Thought)>,
}

/// A grammar that has yet to be compiled.
pub struct Source {
    /// The field to blame for its faults.
    pub field: &'static str,
    pub lark: String,
    /// The heap that compiling takes, besides that for regular expressions.
    pub(super) compiling_bytes: usize,
}

/// Rules, to which each part adds its own.
#[derive(Default)]
struct Rules {
    text: String,
    schemas: Weight,
}

impl Rules {
    /// Returns the rule's name.
    fn add(&mut self, head: &str, body: &str) -> String {
        self.text.extend([head, ": ", body, "\n"]);
        head.trim_end_matches("[lazy]").into()
    }
}

pub(super) fn literal(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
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
        if let Some((calls, (markup, _))) = calls.zip(chat) {
            answers.push(
                calls.write(markup, has_free_text, &mut rules).map_err(|cause| invalid("tools", cause))?,
            );
        }
        let content = format.map(|format| match format.language {
            Language::Schema(schema) => schema::expression(schema, &mut rules.schemas),
            Language::Gbnf(source) if source.len() > MAX_GRAMMAR_BYTES => Err(too_large(source.len())),
            Language::Gbnf(source) => gbnf::translate(&source, &mut rules.text),
        });
        answers.extend(
            content
                .transpose()
                .map_err(|cause| invalid(field, cause))?
                .map(|body| rules.add("content", &body)),
        );

        let thinking = chat.map(|(markup, thought)| thinking(markup, thought, !is_gbnf, &mut rules));
        rules.add("start", &format!("{} ({})", thinking.unwrap_or_default(), answers.join(" | ")));
        if rules.text.len() > MAX_GRAMMAR_BYTES {
            return Err(invalid(field, too_large(rules.text.len())));
        }
        let compiling_bytes = rules.schemas.compiling_bytes() + rules.text.len() * BYTES_PER_GRAMMAR_BYTE;
        Ok(Some(Source { field, lark: rules.text, compiling_bytes }))
    }
}

fn too_large(bytes: usize) -> String {
    format!("it is too large: its grammar has {bytes} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
}

/// What may come before the answer. Thinking that the prompt began must be ended first.
fn thinking(markup: Markup, thought: Thought, may_begin: bool, rules: &mut Rules) -> String {
    let [open, close] = markup.think.map(literal);
    let mut rest = || rules.add("thought[lazy]", &format!("{ANY_TEXT} {close}")) + r" /\n\n?/?";
    match thought {
        Thought::Open => rest(),
        Thought::NotBegun if markup.can_think && may_begin => format!("({open} {})?", rest()),
        _ => String::new(),
    }
}

impl Calls {
    fn write(self, markup: Markup, has_free_text: bool, rules: &mut Rules) -> Result<String, String> {
        let (format, mut alternatives) = (markup.calls, Vec::new());
        for (index, (name, mut parameters)) in self.tools.into_iter().enumerate() {
            parameters["type"] = "object".into();
            let schema = schema::expression(parameters, &mut rules.schemas)
                .map_err(|cause| format!("{name}: {cause}"))?;
            let arguments = rules.add(&format!("arguments_{index}"), &schema);
            alternatives.push(match format {
                CallFormat::MistralNamed => format!("{} {arguments}", literal(&format!("{name}[ARGS]"))),
                _ => {
                    let head = format!("{{\"name\": \"{name}\", \"{}\": ", format.arguments_key());
                    format!("{} {arguments} \"}}\"", literal(&head))
                }
            });
        }
        rules.add("call", &alternatives.join(" | "));

        let calls = |separator: &str| match self.are_many {
            true => format!("call ({} call)*", literal(separator)),
            false => "call".into(),
        };
        let list = || format!("\"[\" {} \"]\"", calls(", "));
        // What follows the mark, and whether the mark is the model's habit.
        let (body, is_marked) = match format {
            CallFormat::Hermes => {
                (format!(r#""\n" {} "\n</tool_call>""#, calls("\n</tool_call>\n<tool_call>\n")), true)
            }
            CallFormat::MistralList | CallFormat::Granite => (list(), true),
            CallFormat::MistralNamed => (calls(format.opener()), true),
            CallFormat::Llama3 => (calls("; "), false),
            CallFormat::Json => (format!("call | {}", list()), false),
        };
        let (body, opener) = (rules.add("calls", &body), literal(format.opener()));
        if !has_free_text {
            return Ok(if is_marked { format!("{opener} {body}") } else { body });
        }
        // A reader would take any of these starts for a call, or for thinking that a call may follow.
        let unchecked =
            format!(r"(/([\[\],;\s]|```json)*\{{/ | /\s*/ {}) {ANY_TEXT}", literal(markup.think[0]));
        let text = rules.add("TEXT", &format!(r"/(.|\n)+/ & ~({unchecked})"));
        let lead = rules.add("lead[lazy]", &format!("{text}? {opener}"));
        Ok(format!("{text} | {lead} {body}{}", if is_marked { String::new() } else { format!(" | {body}") }))
    }
}
