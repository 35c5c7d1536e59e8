//! A conversation as every dialect gives it, and the prompt that it makes.

use std::sync::Arc;

use plateau_models::TokenId;
use plateau_models::chat::{Conversation, Ending, Message, Prompt, Signature};
use serde_json::{Map, Value, json};

use super::fields::{Fields, Size};
use super::prompt::{check_bytes, metered, most_counted};
use super::tools::{ClientTool, Offered, Tools};
use crate::budget::Lease;
use crate::error::ApiError;
use crate::grammar::{Calls, Format, Language, Schema};
use crate::setup::{Defaults, Setup};

/// The fields, of any dialect, whose contents reach the template.
const TEMPLATE_FIELDS: [&str; 7] =
    ["messages", "input", "system", "instructions", "tools", "documents", "chat_template_kwargs"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Tools,
    pub tool_choice: ToolChoice,
    pub is_one_call_at_most: bool,
    pub variables: Map<String, Value>,
    pub format: Option<Format>,
    /// The most tokens of thinking.
    pub thinking_budget: Option<usize>,
}

/// A chat after its template.
pub struct Rendered {
    pub prompt: Prompt,
    pub signatures: Arc<[Signature]>,
    pub client_tools: Vec<ClientTool>,
    /// The types of the tools that the model is not shown.
    pub left_out_tools: Vec<String>,
    pub thinking_budget: Option<usize>,
    /// Set if calls are to be constrained.
    pub calls: Option<Calls>,
    pub format: Option<Format>,
}

impl Chat {
    pub fn set_thinking(&mut self, is_on: bool) {
        self.variables.append(&mut Defaults::thinking(is_on));
    }

    /// It is a hint. A template that has only a switch for thinking gets that, and one that has neither gets nothing.
    pub fn set_effort(&mut self, effort: String, setup: &Setup) {
        self.set_thinking(effort != "none");
        if setup.template.reads("reasoning_effort") && effort != "none" {
            self.variables.insert("reasoning_effort".into(), effort.into());
        }
    }

    pub fn render(mut self, fields: &Fields, setup: &Setup) -> Result<Rendered, ApiError> {
        let (ending, calls) = (self.ending(fields, setup)?, self.calls()?);
        let is_begun =
            ending == Ending::Continue && self.messages.last().is_some_and(|last| !last.content.is_empty());
        let has_schema = matches!(self.format, Some(Format { language: Language::Schema(_), .. }));
        if is_begun && has_schema {
            return Err(ApiError::field(
                "messages",
                "must not end with the assistant's text where the answer has a schema",
            ));
        }
        // Templates may drop the assistant's old thinking, but nobody else's words.
        let kept = self.messages.iter().filter(|message| message.role != "assistant");
        check_bytes(kept.map(|message| message.content.trim().len()).sum(), setup)?;

        let system = self.messages.iter_mut().filter(|message| message.role == "system");
        system.for_each(|message| remove_billing_stamp(&mut message.content));
        let thinking_budget = self.thinking_budget(fields, setup)?;
        if thinking_budget == Some(0) {
            self.set_thinking(false);
        }

        let mut variables = setup.defaults.template_variables.clone();
        variables.append(&mut self.variables);
        variables.extend(fields.get::<Map<_, _>>("chat_template_kwargs", "an object")?.unwrap_or_default());
        let documents = fields.list("documents")?;
        if !documents.is_empty() {
            if !setup.template.reads("documents") {
                let problem = "is not supported: this model's chat template has no place for it; put the text in a message";
                return Err(ApiError::field("documents", problem));
            }
            variables.insert("documents".into(), documents.into());
        }

        let max_bytes = pay_for_rendering(fields, setup)?;
        self.tools.offered.retain(|_| self.tool_choice != ToolChoice::None);
        let signatures = self.tools.signatures().collect();
        let (client_tools, tools) =
            self.tools.offered.into_iter().map(|tool| (tool.client, tool.function)).unzip();
        let conversation = Conversation { messages: self.messages, tools, variables, ending };
        let unusable = |cause: String| ApiError::field("messages", format!("cannot be used: {cause}"));
        let prompt = (setup.template.render(conversation, &setup.tokenizer, max_bytes))
            .map_err(|cause| unusable(cause.to_string()))?
            .ok_or_else(|| {
                unusable(format!("the chat template makes more than {max_bytes} bytes of them"))
            })?;
        let (left_out_tools, format) = (self.tools.left_out, self.format);
        Ok(Rendered { prompt, signatures, client_tools, left_out_tools, thinking_budget, calls, format })
    }

    /// llama-server's and vLLM's fields work in every dialect. -1 is no limit.
    fn thinking_budget(&self, fields: &Fields, setup: &Setup) -> Result<Option<usize>, ApiError> {
        let names = ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"];
        let asked =
            names.into_iter().find_map(|name| fields.whole(name, -1, i64::MAX).transpose()).transpose()?;
        Ok(asked
            .map_or(self.thinking_budget.or(setup.defaults.thinking_budget), |tokens| tokens.try_into().ok()))
    }

    fn ending(&self, fields: &Fields, setup: &Setup) -> Result<Ending, ApiError> {
        let usual = Ending::usual(&self.messages);
        match (fields.flag("continue_final_message")?, fields.flag("add_generation_prompt")?) {
            (Some(true), Some(true)) => Err(ApiError::field(
                "continue_final_message",
                "and add_generation_prompt cannot both be true",
            )),
            (Some(true), _) if usual != Ending::Continue => Err(ApiError::field(
                "continue_final_message",
                "needs a last message with text from the assistant",
            )),
            (Some(true), _) => Ok(Ending::Continue),
            (_, Some(false)) => Ok(Ending::Closed),
            (None, None) if setup.defaults.continues_assistant => Ok(usual),
            _ => Ok(Ending::NewTurn),
        }
    }

    /// A call that the model is free to make is constrained only as far as the request insists.
    fn calls(&self) -> Result<Option<Calls>, ApiError> {
        let is_required = match &self.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto => false,
            ToolChoice::Required | ToolChoice::Named(_) => true,
        };
        let named = if let ToolChoice::Named(name) = &self.tool_choice { Some(name) } else { None };
        let chosen =
            || self.tools.offered.iter().filter(|tool| named.is_none_or(|name| *name == tool.function.name));
        if is_required && chosen().next().is_none() {
            return Err(ApiError::field("tool_choice", "asks for a tool that is not in tools"));
        }
        let is_constrained = is_required || self.is_one_call_at_most || self.format.is_some();
        let schema = |tool: &Offered| {
            let (function, is_strict) = (&tool.function, tool.is_strict);
            let value = if is_required || is_strict { function.parameters.clone() } else { json!({}) };
            (function.name.clone(), Schema { value, is_strict })
        };
        Ok(chosen().any(|tool| is_constrained || tool.is_strict).then(|| Calls {
            tools: chosen().map(schema).collect(),
            is_required,
            are_many: !self.is_one_call_at_most && named.is_none(),
        }))
    }
}

/// Returns the most bytes that the template may write: its input twice over, and markup for each part.
fn pay_for_rendering(fields: &Fields, setup: &Setup) -> Result<usize, ApiError> {
    const MARKUP_BYTES: usize = 128;
    let sizes: Vec<Size> = TEMPLATE_FIELDS.iter().filter_map(|name| fields.raw(name)).map(Size::of).collect();
    let written = |size: &Size| 2 * size.bytes + MARKUP_BYTES * (size.containers + size.commas);
    let own = setup.template.source().len()
        + Value::from(setup.defaults.template_variables.clone()).to_string().len();
    let max_bytes = sizes.iter().map(written).sum::<usize>() + 2 * own + (16 << 10);
    // The template has its own copy of each value, and builds strings before it writes them.
    fields.lease.take(sizes.iter().map(|size| size.as_value()).sum::<usize>() + 2 * max_bytes)?;
    Ok(max_bytes)
}

impl Rendered {
    pub fn tokens(&self, setup: &Setup, lease: &Lease) -> Result<Vec<TokenId>, ApiError> {
        metered(most_counted(setup), setup, lease, |go_on| self.prompt.encode_while(&setup.tokenizer, go_on))
    }

    /// For clients that ask beforehand, so with no limit but memory.
    pub fn count_tokens(&self, setup: &Setup, lease: &Lease) -> Result<usize, ApiError> {
        Ok(metered(usize::MAX, setup, lease, |go_on| self.prompt.encode_while(&setup.tokenizer, go_on))?
            .len())
    }
}

/// Text, or a list of parts that each have text.
pub fn text_of(content: Value, field: &'static str) -> Result<String, ApiError> {
    joined(content, field, |_| None)
}

/// The same for what a tool has returned. A client cannot take back an image there, so refusing one would end the
/// conversation for good.
pub fn text_of_result(content: Value, field: &'static str) -> Result<String, ApiError> {
    joined(content, field, |part| {
        let kind = if part["type"].as_str()?.contains("image") { "An image" } else { "A file" };
        Some(format!("[{kind} is left out here, since this model reads only text.]"))
    })
}

fn joined(
    content: Value,
    field: &'static str,
    stand_in: fn(&Value) -> Option<String>,
) -> Result<String, ApiError> {
    let invalid =
        || ApiError::field(field, "must have text as content; images, audio and files are not supported");
    let text = |mut part: Value| {
        ["text", "refusal", "tool_name"]
            .iter()
            .find_map(|key| take_text(&mut part, key))
            .or_else(|| stand_in(&part))
    };
    match content {
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            Ok(parts.into_iter().map(text).collect::<Option<Vec<_>>>().ok_or_else(invalid)?.join("\n"))
        }
        _ => Err(invalid()),
    }
}

/// Claude Code starts its system message with `x-anthropic-billing-header: name=value; …`, whose values change with each
/// request. It is not meant for the model, and nothing after it would come from the prefix cache.
fn remove_billing_stamp(text: &mut String) {
    let Some(mut rest) = text.strip_prefix("x-anthropic-billing-header:") else { return };
    while let Some((pair, after)) = rest.trim_start_matches(' ').split_once(';')
        && pair.contains('=')
        && !pair.contains(char::is_whitespace)
    {
        rest = after;
    }
    *text = rest.trim_start().into();
}

/// Templates take a call's arguments as an object, where OpenAI's API has them as JSON text.
pub fn arguments_of(arguments: Value, lease: &Lease) -> Result<Value, ApiError> {
    let Value::String(text) = arguments else {
        return Ok(if arguments.is_null() { json!({}) } else { arguments });
    };
    lease.take(2 * Size::of(&text).as_value())?;
    Ok(if text.trim().is_empty() { json!({}) } else { serde_json::from_str(&text).unwrap_or(text.into()) })
}

/// Moves a member out of what may be any value. Null if there is none.
pub fn take(value: &mut Value, key: &str) -> Value {
    value.get_mut(key).map(Value::take).unwrap_or_default()
}

pub fn take_text(value: &mut Value, key: &str) -> Option<String> {
    if let Value::String(text) = take(value, key) { Some(text) } else { None }
}
