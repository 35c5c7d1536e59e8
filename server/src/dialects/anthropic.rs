//! Anthropic's `/v1/messages`.

use plateau_models::chat::{Message, ToolCall};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Dialect, chat};
use crate::answer::{Answer, Event, Json, Kind, Output, Part, With};
use crate::error::ApiError;
use crate::query::chat::{Chat, ToolChoice, arguments_of, take, take_text, text_of, text_of_result};
use crate::query::tools::ClientTool;
use crate::query::{Draft, Fields};
use crate::setup::Setup;

struct Messages;

pub fn read(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    let mut draft = Draft::new(fields, setup, &["max_tokens"], None)?;
    draft.query.common.stop = fields.get("stop_sequences", "a list of strings")?.unwrap_or_default();
    draft.set_chat(conversation(fields, setup)?, fields, setup)?;
    Ok((draft, Box::new(Messages)))
}

pub fn conversation(fields: &Fields, setup: &Setup) -> Result<Chat, ApiError> {
    fields.refuse(&[("mcp_servers", "[]"), ("container", "[]")])?;
    let (mut chat, mut config) = (Chat::default(), fields.value("output_config")?);
    chat.format = chat::format("output_config", take(&mut config, "format"))?
        .or(chat::format("output_format", fields.value("output_format")?)?);
    let system = Some(fields.value("system")?).filter(|system| !system.is_null());
    let system = system.map(|system| text_of(system, "system")).transpose()?.filter(|text| !text.is_empty());
    chat.messages.extend(system.map(|text| Message::new("system", &text)));
    let messages = fields.list("messages")?;
    if messages.is_empty() {
        return Err(ApiError::field("messages", "must be a list of at least one message"));
    }
    messages.into_iter().try_for_each(|message| add_message(message, &mut chat.messages, fields))?;
    add_tools(&mut chat, fields)?;

    // This API's clients send an effort whatever the model, and do not mean it to turn thinking on.
    let effort = take_text(&mut config, "effort").filter(|_| setup.template.reads("reasoning_effort"));
    effort.into_iter().for_each(|effort| chat.set_effort(effort, setup));
    let thinking = fields.value("thinking")?;
    thinking["type"].as_str().into_iter().for_each(|kind| chat.set_thinking(kind != "disabled"));
    chat.thinking_budget = thinking["budget_tokens"].as_u64().map(|tokens| tokens as usize);
    Ok(chat)
}

fn add_tools(chat: &mut Chat, fields: &Fields) -> Result<(), ApiError> {
    for mut tool in fields.list("tools")? {
        match take_text(&mut tool, "type").filter(|kind| kind != "custom") {
            Some(kind) => chat.tools.left_out.push(kind),
            None => chat.tools.add(&mut tool, "input_schema", None, false)?,
        }
    }
    let choice = fields.value("tool_choice")?;
    chat.tool_choice = match (choice["type"].as_str(), choice["name"].as_str()) {
        _ if choice.is_null() => ToolChoice::Auto,
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("any"), _) => ToolChoice::Required,
        (Some("tool"), Some(name)) => ToolChoice::Named(name.into()),
        _ => {
            return Err(ApiError::field(
                "tool_choice",
                "must have the type auto, any, none, or tool with a name",
            ));
        }
    };
    chat.is_one_call_at_most = choice["disable_parallel_tool_use"] == true;
    Ok(())
}

/// The results of tools are blocks of the user's message here, and messages of their own to a template.
fn add_message(mut given: Value, messages: &mut Vec<Message>, fields: &Fields) -> Result<(), ApiError> {
    let (mut message, count) =
        (Message { role: chat::role(&given, "messages")?, ..Message::default() }, messages.len());
    let blocks = match take(&mut given, "content") {
        Value::Array(blocks) => blocks,
        text => vec![Value::from_iter([("text", text)])],
    };
    let mut texts = Vec::new();
    for mut block in blocks {
        match take_text(&mut block, "type").as_deref() {
            Some("thinking") if message.role == "assistant" => {
                message.reasoning.get_or_insert_default().extend(take_text(&mut block, "thinking"));
            }
            Some("redacted_thinking") => {}
            Some("tool_use") => message.tool_calls.push(ToolCall {
                id: take_text(&mut block, "id").unwrap_or_default(),
                name: take_text(&mut block, "name")
                    .ok_or_else(|| ApiError::field("messages", "has a tool_use with no name"))?,
                arguments: arguments_of(take(&mut block, "input"), fields.lease)?,
            }),
            Some("tool_result") => {
                let content = Some(take(&mut block, "content")).filter(|content| !content.is_null());
                let text = content
                    .map(|content| text_of_result(content, "messages"))
                    .transpose()?
                    .unwrap_or_default();
                let content = if block["is_error"] == true { format!("Error: {text}") } else { text };
                let tool_call_id = take_text(&mut block, "tool_use_id");
                messages.push(Message { content, tool_call_id, ..Message::new("tool", "") });
            }
            _ => texts.push(block),
        }
    }
    if !texts.is_empty() || messages.len() == count {
        messages.push(Message {
            content: chat::text_after(messages, &message.role, texts.into(), "messages")?,
            ..message
        });
    }
    Ok(())
}

/// A block of content that has this much of its part's text.
fn block<'a>(part: &Part, text: &'a str) -> Json<'a> {
    match &part.kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}).into(),
        Kind::Content => json!({"type": "text", "text": text}).into(),
        Kind::Call(ClientTool { name, .. }) => {
            match serde_json::from_str(if text.is_empty() { "{}" } else { text }) {
                Ok(input) => json!({"type": "tool_use", "id": format!("toolu_{}", part.id), "name": name})
                    .with("input", Json::Raw(input)),
                // This API has no place for arguments that are no JSON, and a call without them would be another.
                Err(_) => json!({"type": "text", "text": format!("{name}({text})")}).into(),
            }
        }
    }
}

fn stop(answer: &Answer) -> Value {
    let (choice, sequence) = (&answer.choices[0], answer.stop_string(0));
    let reason = match (
        choice.calls().find(|(_, part)| serde_json::from_str::<&RawValue>(&part.text).is_ok()),
        sequence,
    ) {
        _ if choice.is_cut_short() => "max_tokens",
        (_, Some(_)) => "stop_sequence",
        (Some(_), _) => "tool_use",
        _ => "end_turn",
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

fn usage(answer: &Answer) -> Value {
    let usage = answer.usage();
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
    })
}

fn message<'a>(answer: &Answer, stop: Value, content: Json<'a>) -> Json<'a> {
    stop.with("id", json!(format!("msg_{}", answer.id)))
        .with("type", json!("message"))
        .with("role", json!("assistant"))
        .with("model", json!(answer.setup.name))
        .with("content", content)
        .with("usage", usage(answer))
}

impl Dialect for Messages {
    fn whole<'a>(&'a self, answer: &'a Answer) -> Json<'a> {
        let content = Json::each(&answer.choices[0].parts, |part| block(part, &part.text));
        message(answer, stop(answer), content)
    }

    fn stream(&self, answer: &mut Answer, _: usize, event: Event, out: &mut Output) {
        let parts = &answer.choices[0].parts;
        let mut delta = |index: usize, delta: Value| {
            out.event("content_block_delta", json!({"index": index, "delta": delta}))
        };
        match event {
            Event::Waiting => out.event("ping", json!({})),
            Event::Progress(tokens) => {
                out.event("ping", json!({"prompt_progress": answer.progress(0, tokens)}))
            }
            Event::Began => {
                let open = message(
                    answer,
                    json!({"stop_reason": null, "stop_sequence": null}),
                    Json::List(Vec::new()),
                );
                out.event("message_start", json!({}).with("message", open));
            }
            Event::Opened(index) => {
                out.event(
                    "content_block_start",
                    json!({"index": index}).with("content_block", block(&parts[index], "")),
                );
            }
            Event::Grew(index, text) => match parts[index].kind {
                Kind::Reasoning => delta(index, json!({"type": "thinking_delta", "thinking": text})),
                Kind::Content => delta(index, json!({"type": "text_delta", "text": text})),
                Kind::Call(_) => delta(index, json!({"type": "input_json_delta", "partial_json": text})),
            },
            Event::Closed(index) => {
                if parts[index].kind == Kind::Reasoning {
                    delta(index, json!({"type": "signature_delta", "signature": ""}));
                }
                out.event("content_block_stop", json!({"index": index}));
            }
            Event::Ended => {
                out.event("message_delta", json!({"delta": stop(answer), "usage": usage(answer)}));
                out.event("message_stop", json!({}));
            }
        }
    }

    fn failure(&self, error: &ApiError) -> String {
        format!("event: error\ndata: {}\n\n", error.as_anthropic())
    }
}
