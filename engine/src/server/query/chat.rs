//! A conversation as every dialect gives it, and the prompt that it makes.

use std::sync::Arc;

use plateau_models::TokenId;
use plateau_models::chat::{Conversation, Ending, Message, Prompt, Tool};
use serde_json::{Map, Value, json};

use super::fields::{Fields, Size};
use super::prompt::{check_bytes, metered, most_counted};
use crate::server::budget::Lease;
use crate::server::error::ApiError;
use crate::server::grammar::{Calls, Format, Language};
use crate::server::setup::{Defaults, Setup};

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
    /// Each with whether it is strict.
    pub tools: Vec<(Tool, bool)>,
    pub tool_choice: ToolChoice,
    pub is_one_call_at_most: bool,
    pub variables: Map<String, Value>,
    pub format: Option<Format>,
}

/// A chat after its template.
pub struct Rendered {
    pub prompt: Prompt,
    pub tool_names: Arc<[String]>,
    /// Set if calls are to be constrained.
    pub calls: Option<Calls>,
    pub format: Option<Format>,
}

impl Chat {
    /// `function` has OpenAI's `name`, `description` and `strict`, and a schema under `schema_key`.
    pub fn add_tool(&mut self, function: &mut Value, schema_key: &str) -> Result<(), ApiError> {
        let is_usable = |name: &&str| {
            (1..=128).contains(&name.len())
                && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
        };
        let unnamed =
            || ApiError::field("tools", "must each have a name of up to 128 letters, digits and _-.:/");
        let name = function["name"].as_str().filter(is_usable).ok_or_else(unnamed)?.to_owned();
        let parameters = match function[schema_key].take() {
            Value::Null => json!({"type": "object", "properties": {}}),
            schema @ Value::Object(_) => schema,
            _ => {
                return Err(ApiError::field(
                    "tools",
                    format!("must each have a JSON schema as {schema_key}"),
                ));
            }
        };
        let description = function["description"].as_str().unwrap_or_default().into();
        self.tools.push((Tool { name, description, parameters }, function["strict"] == true));
        Ok(())
    }

    pub fn set_thinking(&mut self, is_on: bool) {
        self.variables.append(&mut Defaults::thinking(is_on));
    }

    /// A template that has only a switch for thinking gets that. One that has neither cannot honour an effort.
    pub fn set_effort(&mut self, field: &'static str, effort: String, setup: &Setup) -> Result<(), ApiError> {
        let (is_on, template) = (effort != "none", &setup.template);
        if template.reads("reasoning_effort") && is_on {
            self.variables.insert("reasoning_effort".into(), effort.into());
        } else if is_on && !Defaults::thinking(true).keys().any(|name| template.reads(name)) {
            return Err(ApiError::field(
                field,
                "is not supported: this model's chat template has no setting for it",
            ));
        }
        self.set_thinking(is_on);
        Ok(())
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
        let offered = self.tools.into_iter().filter(|_| self.tool_choice != ToolChoice::None);
        let tools: Vec<Tool> = offered.map(|(tool, _)| tool).collect();
        let tool_names = tools.iter().map(|tool| tool.name.clone()).collect();
        let conversation = Conversation { messages: self.messages, tools, variables, ending };
        let unusable = |cause: String| ApiError::field("messages", format!("cannot be used: {cause}"));
        let prompt = (setup.template.render(conversation, &setup.tokenizer, max_bytes))
            .map_err(|cause| unusable(cause.to_string()))?
            .ok_or_else(|| {
                unusable(format!("the chat template makes more than {max_bytes} bytes of them"))
            })?;
        Ok(Rendered { prompt, tool_names, calls, format: self.format })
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
        let chosen = || self.tools.iter().filter(|(tool, _)| named.is_none_or(|name| *name == tool.name));
        if is_required && chosen().next().is_none() {
            return Err(ApiError::field("tool_choice", "asks for a tool that is not in tools"));
        }
        let is_constrained = is_required || self.is_one_call_at_most || self.format.is_some();
        let schema = |(tool, is_strict): &(Tool, bool)| {
            (tool.name.clone(), if is_required || *is_strict { tool.parameters.clone() } else { json!({}) })
        };
        Ok(chosen().any(|(_, is_strict)| is_constrained || *is_strict).then(|| Calls {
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
    let invalid =
        || ApiError::field(field, "must have text as content; images, audio and files are not supported");
    match content {
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            let texts: Option<Vec<&str>> = parts
                .iter()
                .map(|part| ["text", "refusal", "tool_name"].iter().find_map(|key| part[key].as_str()))
                .collect();
            Ok(texts.ok_or_else(invalid)?.join("\n"))
        }
        _ => Err(invalid()),
    }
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
