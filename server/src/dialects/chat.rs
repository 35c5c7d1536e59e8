//! OpenAI's `/v1/chat/completions`.

use std::collections::BTreeSet;

use plateau_models::chat::{Message, ToolCall};
use serde_json::{Value, json};

use super::Dialect;
use super::openai::{Envelope, finish_reason};
use crate::answer::{Answer, Choice, Event, Json, Kind, Output, Part, With, scores};
use crate::error::ApiError;
use crate::grammar::{Format, Language, Schema};
use crate::query::chat::{Chat, ToolChoice, arguments_of, take, take_text, text_of, text_of_result};
use crate::query::tools::{ClientTool, Offered, custom_arguments, custom_input};
use crate::query::{Draft, Fields, MAX_TOP_LOGPROBS, choices_per_prompt};
use crate::setup::Setup;

pub(super) const LIMITS: [&str; 3] = ["max_completion_tokens", "max_tokens", "n_predict"];

const UNSUPPORTED: &[(&str, &str)] = &[
    ("functions", "[]"),
    ("function_call", r#"["none", "auto"]"#),
    ("modalities", r#"[["text"]]"#),
    ("audio", "[]"),
    ("web_search_options", "[]"),
    ("chat_template", "[]"),
    ("echo", "[false]"),
    ("suffix", "[]"),
];

struct Completions(Envelope);

pub fn read(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    let mut draft = Draft::new(fields, setup, &LIMITS, None)?;
    (draft.query.logprobs, draft.query.choices_per_prompt) = (logprobs(fields)?, choices_per_prompt(fields)?);
    draft.set_chat(conversation(fields, setup)?, fields, setup)?;
    let object = if draft.query.is_stream { "chat.completion.chunk" } else { "chat.completion" };
    Ok((draft, Box::new(Completions(Envelope::new("chatcmpl", object, fields)?))))
}

pub fn conversation(fields: &Fields, setup: &Setup) -> Result<Chat, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let mut chat = Chat { format: response_format(fields)?, ..Chat::default() };
    for own in fields.list("messages")? {
        chat.messages.push(message(own, &chat.messages, fields)?);
    }
    if chat.messages.is_empty() {
        return Err(ApiError::field("messages", "must be a list of at least one message"));
    }
    add_tools(&mut chat, fields)?;
    set_reasoning(&mut chat, fields, setup)?;
    Ok(chat)
}

pub(super) fn add_tools(chat: &mut Chat, fields: &Fields) -> Result<(), ApiError> {
    fields.list("tools")?.into_iter().try_for_each(|tool| chat.tools.add_openai(tool, None))?;
    let invalid =
        || ApiError::field("tool_choice", "must be none, auto, required, a function or allowed_tools");
    let mode = |name: &Value| match name.as_str() {
        Some("none") => Ok(ToolChoice::None),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        _ => Err(invalid()),
    };
    chat.tool_choice = match fields.value("tool_choice")? {
        Value::Null => ToolChoice::Auto,
        choice if choice["type"] == "function" || choice["type"] == "custom" => {
            let known = Vec::from_iter(chat.tools.offered.iter().map(|tool| tool.client.clone()));
            ToolChoice::Named(
                ClientTool::called(&full_name(&choice).ok_or_else(invalid)?, &known).full_name(),
            )
        }
        choice if choice["type"] == "allowed_tools" => {
            let allowed = choice.get("allowed_tools").unwrap_or(&choice);
            let tools = allowed["tools"].as_array().ok_or_else(invalid)?;
            let names = BTreeSet::from_iter(tools.iter().filter_map(full_name));
            chat.tools.offered.retain(|Offered { client, function, .. }| {
                [&function.name, &client.name]
                    .into_iter()
                    .chain(&client.namespace)
                    .any(|name| names.contains(name))
            });
            mode(&allowed["mode"])?
        }
        choice => mode(&choice)?,
    };
    chat.is_one_call_at_most = fields.flag("parallel_tool_calls")? == Some(false);
    Ok(())
}

/// The name by which the model knows the tool that a call or a choice names. Chat nests that under its type.
pub(super) fn full_name(reference: &Value) -> Option<String> {
    let named = reference.get("function").or(reference.get("custom")).unwrap_or(reference);
    let (namespace, name) = (named["namespace"].as_str().map(String::from), named["name"].as_str()?.into());
    Some(ClientTool { namespace, name, is_custom: false }.full_name())
}

/// OpenAI's effort, and OpenRouter's `max_tokens` beside it.
pub(super) fn set_reasoning(chat: &mut Chat, fields: &Fields, setup: &Setup) -> Result<(), ApiError> {
    let mut reasoning = fields.value("reasoning")?;
    chat.thinking_budget = reasoning["max_tokens"].as_u64().map(|tokens| tokens as usize);
    let effort = fields.text("reasoning_effort")?.or(take_text(&mut reasoning, "effort"));
    effort.into_iter().for_each(|effort| chat.set_effort(effort, setup));
    Ok(())
}

/// Clients that cannot put an image into a tool's result send it in the user's next message.
pub(super) fn text_after(
    earlier: &[Message],
    role: &str,
    content: Value,
    field: &'static str,
) -> Result<String, ApiError> {
    let is_result =
        role == "tool" || role == "user" && earlier.last().is_some_and(|last| last.role == "tool");
    if is_result { text_of_result(content, field) } else { text_of(content, field) }
}

pub(super) fn role(message: &Value, field: &'static str) -> Result<String, ApiError> {
    match message["role"].as_str() {
        Some("developer") => Ok("system".into()),
        Some(role @ ("system" | "user" | "assistant" | "tool")) => Ok(role.into()),
        _ => {
            Err(ApiError::field(field, "must each have the role system, developer, user, assistant or tool"))
        }
    }
}

fn message(mut message: Value, earlier: &[Message], fields: &Fields) -> Result<Message, ApiError> {
    let role = role(&message, "messages")?;
    let invalid = || ApiError::field("messages", "must have tool_calls as a list of functions with names");
    let call = |mut call: Value| {
        Ok(ToolCall {
            id: take_text(&mut call, "id").unwrap_or_default(),
            name: full_name(&call).ok_or_else(invalid)?,
            arguments: match take(&mut call, "custom") {
                Value::Null => {
                    arguments_of(take(&mut take(&mut call, "function"), "arguments"), fields.lease)?
                }
                mut custom => custom_arguments(take(&mut custom, "input")),
            },
        })
    };
    Ok(Message {
        content: match take(&mut message, "content") {
            Value::Null if role == "assistant" || role == "tool" => String::new(),
            content => text_after(earlier, &role, content, "messages")?,
        },
        tool_calls: match take(&mut message, "tool_calls") {
            Value::Null => Vec::new(),
            Value::Array(calls) => calls.into_iter().map(call).collect::<Result<_, ApiError>>()?,
            _ => return Err(invalid()),
        },
        reasoning: take_text(&mut message, "reasoning_content")
            .or_else(|| take_text(&mut message, "reasoning")),
        tool_call_id: take_text(&mut message, "tool_call_id"),
        name: take_text(&mut message, "name"),
        role,
    })
}

pub(super) fn response_format(fields: &Fields) -> Result<Option<Format>, ApiError> {
    format("response_format", fields.value("response_format")?)
}

/// Chat nests the schema in `json_schema`. Other dialects do not.
pub(super) fn format(field: &'static str, mut format: Value) -> Result<Option<Format>, ApiError> {
    let is_strict = format["strict"] == true || format["json_schema"]["strict"] == true;
    let given = [take(&mut take(&mut format, "json_schema"), "schema"), take(&mut format, "schema")];
    let schema = given.into_iter().find(|schema| !schema.is_null());
    let schema = match format["type"].as_str() {
        None if format.is_null() || format == json!({}) => return Ok(None),
        Some("text") => return Ok(None),
        Some("json_object") => schema.unwrap_or(json!({"type": "object"})),
        Some("json_schema") => schema.ok_or_else(|| ApiError::field(field, "must have a schema"))?,
        _ => return Err(ApiError::field(field, "must have the type text, json_object or json_schema")),
    };
    Ok(Some(Format { field, language: Language::Schema(Schema { value: schema, is_strict }) }))
}

/// Chat asks with a flag and a count, completions with a count, and llama-server with `n_probs`.
pub(super) fn logprobs(fields: &Fields) -> Result<Option<usize>, ApiError> {
    let count = |name| fields.whole(name, 0, MAX_TOP_LOGPROBS);
    let count = match fields.raw("logprobs") {
        Some("true") => Some(count("top_logprobs")?.unwrap_or(0)),
        Some("false") | None => count("n_probs")?.filter(|count| *count > 0),
        Some(_) => count("logprobs")?,
    };
    Ok(count.map(|count| count as usize))
}

fn tool_call(tool: &ClientTool, part: &Part, arguments: &str) -> Value {
    let (id, name) = (format!("call_{}", part.id), tool.full_name());
    match tool.is_custom {
        true => {
            json!({"id": id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}})
        }
        false => json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}),
    }
}

fn whole_message(choice: &Choice) -> Value {
    let (content, reasoning) = (choice.text(&Kind::Content), choice.text(&Kind::Reasoning));
    let calls: Vec<Value> = choice.calls().map(|(tool, part)| tool_call(tool, part, &part.text)).collect();
    let mut message =
        json!({"role": "assistant", "content": (!content.is_empty() || calls.is_empty()).then_some(content)});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

/// `head` with the choice's log-probabilities.
fn scored<'a>(head: Value, answer: &'a Answer, index: usize) -> Json<'a> {
    let entries = scores::entries(answer.choices[index].scores(), &answer.setup.tokenizer);
    head.with(
        "logprobs",
        answer.query.logprobs.map_or(Value::Null.into(), |_| json!({}).with("content", entries)),
    )
}

impl Completions {
    fn send(&self, answer: &mut Answer, index: usize, delta: Value, out: &mut Output) {
        let head = json!({"index": index, "delta": delta, "finish_reason": null});
        out.data(self.0.chunk(answer, scored(head, answer, index)));
        answer.mark_sent(index);
    }
}

impl Dialect for Completions {
    fn whole<'a>(&'a self, answer: &'a Answer) -> Json<'a> {
        let choice = |(index, choice): (usize, &Choice)| {
            let head = json!({"index": index, "message": whole_message(choice), "finish_reason": finish_reason(choice)});
            scored(head, answer, index)
        };
        self.0.whole(answer, answer.choices.iter().enumerate().map(choice).collect())
    }

    fn stream(&self, answer: &mut Answer, index: usize, event: Event, out: &mut Output) {
        let choice = &answer.choices[index];
        let bare = |delta: Value, reason: Option<&str>| {
            Json::from(json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": reason}))
        };
        let call_index = |part: usize| choice.parts[..part].iter().filter_map(Part::tool).count();
        let custom = |part: usize| choice.parts[part].tool().filter(|tool| tool.is_custom);
        let delta = match event {
            Event::Waiting => return out.data(self.0.chunk(answer, bare(json!({}), None))),
            Event::Progress(tokens) => {
                let chunk = self.0.chunk(answer, bare(json!({}), None));
                return out.data(chunk.with("prompt_progress", answer.progress(index, tokens)));
            }
            // A custom tool's input is sent whole, once it is known to be a string in the arguments.
            Event::Grew(number, _) if custom(number).is_some() => return,
            Event::Closed(number) if custom(number).is_some() => {
                let input = custom_input(&choice.parts[number].text);
                json!({"tool_calls": [{"index": call_index(number), "custom": {"input": input}}]})
            }
            Event::Began => {
                return out
                    .data(self.0.chunk(answer, bare(json!({"role": "assistant", "content": null}), None)));
            }
            Event::Opened(number) => {
                let part = &choice.parts[number];
                let Some(mut call) = part.tool().map(|tool| tool_call(tool, part, "")) else { return };
                call["index"] = call_index(number).into();
                json!({"tool_calls": [call]})
            }
            Event::Grew(number, text) => match choice.parts[number].kind {
                Kind::Reasoning => json!({"reasoning_content": text}),
                Kind::Content => json!({"content": text}),
                Kind::Call(_) => {
                    json!({"tool_calls": [{"index": call_index(number), "function": {"arguments": text}}]})
                }
            },
            Event::Closed(_) => return,
            Event::Ended => {
                let reason = finish_reason(choice);
                if !choice.scores().is_empty() || choice.parts.is_empty() {
                    self.send(answer, index, json!({"content": ""}), out);
                }
                return self.0.end_choice(answer, bare(json!({}), Some(reason)), out);
            }
        };
        self.send(answer, index, delta, out);
    }
}
