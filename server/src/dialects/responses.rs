//! OpenAI's `/v1/responses`, without stored state: the client sends the whole conversation each time.

use std::cell::Cell;

use plateau_models::chat::{Message, ToolCall};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Dialect, chat};
use crate::answer::{Answer, Event, Json, Kind, Output, Part, With};
use crate::error::ApiError;
use crate::query::chat::{Chat, arguments_of, take, take_text, text_of, text_of_result};
use crate::query::tools::{custom_arguments, custom_input};
use crate::query::{Draft, Fields};
use crate::setup::Setup;

const UNSUPPORTED: &[(&str, &str)] = &[("background", "[false]"), ("prompt", "[]"), ("top_logprobs", "[0]")];

struct Responses {
    /// The API's clients require these three back.
    tools: Box<RawValue>,
    tool_choice: Box<RawValue>,
    parallel_tool_calls: bool,
    events: Cell<usize>,
}

pub fn read(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    let mut draft = Draft::new(fields, setup, &["max_output_tokens"], None)?;
    draft.set_chat(conversation(fields, setup)?, fields, setup)?;
    // Line breaks would end an event, and in JSON they are only ever white space.
    let copy = |name, usual: &str| {
        RawValue::from_string(fields.raw(name).unwrap_or(usual).replace(['\r', '\n'], " "))
            .expect("it is JSON")
    };
    let (tools, tool_choice) = (copy("tools", "[]"), copy("tool_choice", "\"auto\""));
    draft.query.dialect_bytes = tools.get().len() + tool_choice.get().len();
    let parallel_tool_calls = fields.flag("parallel_tool_calls")?.unwrap_or(true);
    Ok((draft, Box::new(Responses { tools, tool_choice, parallel_tool_calls, events: Cell::new(0) })))
}

pub fn conversation(fields: &Fields, setup: &Setup) -> Result<Chat, ApiError> {
    if let Some(name) =
        ["previous_response_id", "conversation"].into_iter().find(|name| fields.raw(name).is_some())
    {
        return Err(ApiError::field(
            name,
            "is not supported: this server stores nothing, so send the whole input",
        ));
    }
    fields.refuse(UNSUPPORTED)?;
    if fields.list("include")?.contains(&json!("message.output_text.logprobs")) {
        return Err(ApiError::field("include", "cannot have logprobs; chat completions give them"));
    }
    let mut chat =
        Chat { format: chat::format("text", take(&mut fields.value("text")?, "format"))?, ..Chat::default() };
    chat.messages.extend(fields.text("instructions")?.map(|text| Message::new("system", &text)));
    match fields.value("input")? {
        Value::String(text) => chat.messages.push(Message::new("user", &text)),
        Value::Array(items) if !items.is_empty() => {
            items.into_iter().try_for_each(|item| add_item(item, &mut chat.messages, fields))?;
        }
        _ => return Err(ApiError::field("input", "must be text or a list of at least one item")),
    }
    chat::add_tools(&mut chat, fields)?;
    chat::set_reasoning(&mut chat, fields, setup)?;
    Ok(chat)
}

/// Thinking, text and calls are items of their own here, and one message to a template.
fn add_item(mut item: Value, messages: &mut Vec<Message>, fields: &Fields) -> Result<(), ApiError> {
    fn assistant(messages: &mut Vec<Message>, may_join: fn(&Message) -> bool) -> &mut Message {
        if messages.last().is_none_or(|last| last.role != "assistant" || !may_join(last)) {
            messages.push(Message::new("assistant", ""));
        }
        messages.last_mut().expect("there is one")
    }
    match take_text(&mut item, "type").as_deref().unwrap_or("message") {
        "message" => {
            let role = chat::role(&item, "input")?;
            let content = chat::text_after(messages, &role, take(&mut item, "content"), "input")?;
            match role.as_str() {
                "assistant" => {
                    let last =
                        assistant(messages, |last| last.content.is_empty() || !last.tool_calls.is_empty());
                    last.content.extend([if last.content.is_empty() { "" } else { "\n\n" }, &content]);
                }
                _ => messages.push(Message { role, content, ..Message::default() }),
            }
        }
        "reasoning" => {
            let parts = ["content", "summary"]
                .map(|key| take(&mut item, key))
                .into_iter()
                .find(|parts| !parts[0].is_null());
            assistant(messages, |_| false).reasoning =
                parts.map(|parts| text_of(parts, "input")).transpose()?;
        }
        kind @ ("function_call" | "custom_tool_call") => {
            assistant(messages, |_| true).tool_calls.push(ToolCall {
                id: take_text(&mut item, "call_id").unwrap_or_default(),
                name: chat::full_name(&item)
                    .ok_or_else(|| ApiError::field("input", format!("has a {kind} with no name")))?,
                arguments: match kind {
                    "function_call" => arguments_of(take(&mut item, "arguments"), fields.lease)?,
                    _ => custom_arguments(take(&mut item, "input")),
                },
            })
        }
        "function_call_output" | "custom_tool_call_output" => messages.push(Message {
            content: text_of_result(take(&mut item, "output"), "input")?,
            tool_call_id: take_text(&mut item, "call_id"),
            ..Message::new("tool", "")
        }),
        // Another provider ran these, and what they found is in its answer.
        "web_search_call" | "file_search_call" => {}
        other => {
            return Err(ApiError::field(
                "input",
                format!("has an item of the type {other}, which is not supported"),
            ));
        }
    }
    Ok(())
}

fn item_id(part: &Part) -> String {
    let prefix = match &part.kind {
        Kind::Reasoning => "rs",
        Kind::Content => "msg",
        Kind::Call(tool) if tool.is_custom => "ctc",
        Kind::Call(_) => "fc",
    };
    format!("{prefix}_{}", part.id)
}

fn content(part: &Part, text: &str) -> Value {
    match part.kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

/// An output item, as it opens or when it is done.
fn item(answer: &Answer, number: usize, is_done: bool) -> Value {
    let choice = &answer.choices[0];
    let (part, is_cut) = (&choice.parts[number], choice.is_cut_short() && number + 1 == choice.parts.len());
    let status = if is_done { status(is_cut) } else { "in_progress" };
    let (id, content) = (item_id(part), Vec::from_iter(is_done.then(|| content(part, &part.text))));
    match &part.kind {
        Kind::Reasoning => {
            json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content})
        }
        Kind::Content => {
            json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
        }
        Kind::Call(tool) => {
            let kind = if tool.is_custom { "custom_tool_call" } else { "function_call" };
            let call_id = format!("call_{}", part.id);
            let mut item =
                json!({"type": kind, "id": id, "status": status, "call_id": call_id, "name": tool.name});
            item[text_names(&part.kind).1] = if is_done { whole_text(part) } else { String::new() }.into();
            tool.namespace.iter().for_each(|namespace| item["namespace"] = namespace.as_str().into());
            item
        }
    }
}

fn is_custom_call(part: &Part) -> bool {
    part.tool().is_some_and(|tool| tool.is_custom)
}

fn whole_text(part: &Part) -> String {
    if is_custom_call(part) { custom_input(&part.text) } else { part.text.clone() }
}

fn status(is_cut_short: bool) -> &'static str {
    if is_cut_short { "incomplete" } else { "completed" }
}

impl Responses {
    fn response<'a>(&'a self, answer: &Answer, is_done: bool) -> Json<'a> {
        let (choice, common) = (&answer.choices[0], &answer.query.common);
        json!({
            "id": format!("resp_{}", answer.id),
            "object": "response",
            "created_at": answer.created,
            "model": answer.setup.name,
            "status": if is_done { status(choice.is_cut_short()) } else { "in_progress" },
            "error": null,
            "incomplete_details": (is_done && choice.is_cut_short()).then(|| json!({"reason": "max_output_tokens"})),
            "output": Vec::from_iter((0..choice.parts.len()).filter(|_| is_done).map(|number| item(answer, number, true))),
            "usage": is_done.then(|| usage(answer)),
            "store": false,
            "max_output_tokens": (common.max_tokens != usize::MAX).then_some(common.max_tokens),
            "parallel_tool_calls": self.parallel_tool_calls,
        })
        .with("tool_choice", Json::Raw(&self.tool_choice))
        .with("tools", Json::Raw(&self.tools))
    }

    fn send<'a>(&self, name: &str, members: impl With<'a>, out: &mut Output) {
        let number = self.events.replace(self.events.get() + 1);
        out.event(&format!("response.{name}"), members.with("sequence_number", json!(number)));
    }

    /// Says that the response is in progress, and first that it has been created if that is news.
    fn send_status(&self, answer: &Answer, members: Value, out: &mut Output) {
        if self.events.get() == 0 {
            self.send("created", json!({}).with("response", self.response(answer, false)), out);
        }
        self.send("in_progress", members.with("response", self.response(answer, false)), out);
    }

    /// An event about the text of an item.
    fn send_about(&self, answer: &Answer, number: usize, name: &str, mut members: Value, out: &mut Output) {
        let part = &answer.choices[0].parts[number];
        (members["item_id"], members["output_index"]) = (item_id(part).into(), number.into());
        if part.tool().is_none() {
            members["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            members["logprobs"] = json!([]);
        }
        self.send(name, members, out);
    }
}

fn usage(answer: &Answer) -> Value {
    let usage = answer.usage();
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.choices[0].reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    })
}

/// What the events about a part's text are called, and the key of the whole text.
fn text_names(kind: &Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::Reasoning => ("reasoning_text", "text"),
        Kind::Content => ("output_text", "text"),
        Kind::Call(tool) if tool.is_custom => ("custom_tool_call_input", "input"),
        Kind::Call(_) => ("function_call_arguments", "arguments"),
    }
}

impl Dialect for Responses {
    fn whole<'a>(&'a self, answer: &'a Answer) -> Json<'a> {
        self.response(answer, true).with("timings", answer.usage().as_timings())
    }

    fn stream(&self, answer: &mut Answer, _: usize, event: Event, out: &mut Output) {
        let choice = &answer.choices[0];
        match event {
            Event::Began if self.events.get() > 0 => {}
            Event::Began | Event::Waiting => self.send_status(answer, json!({}), out),
            Event::Progress(tokens) => {
                self.send_status(answer, json!({"prompt_progress": answer.progress(0, tokens)}), out)
            }
            // A custom tool's input is sent whole, once it is known to be a string in the arguments.
            Event::Grew(number, _) if is_custom_call(&choice.parts[number]) => {}
            Event::Opened(number) => {
                let part = &choice.parts[number];
                self.send(
                    "output_item.added",
                    json!({"output_index": number, "item": item(answer, number, false)}),
                    out,
                );
                if part.tool().is_none() {
                    self.send_about(
                        answer,
                        number,
                        "content_part.added",
                        json!({"part": content(part, "")}),
                        out,
                    );
                }
            }
            Event::Grew(number, text) => {
                let (name, _) = text_names(&choice.parts[number].kind);
                self.send_about(answer, number, &format!("{name}.delta"), json!({"delta": text}), out);
            }
            Event::Closed(number) => {
                let part = &choice.parts[number];
                let (name, key) = text_names(&part.kind);
                let mut members = json!({key: whole_text(part)});
                if is_custom_call(part) {
                    self.send_about(
                        answer,
                        number,
                        &format!("{name}.delta"),
                        json!({"delta": members[key]}),
                        out,
                    );
                } else if let Some(tool) = part.tool() {
                    members["name"] = tool.name.as_str().into();
                }
                self.send_about(answer, number, &format!("{name}.done"), members, out);
                if part.tool().is_none() {
                    self.send_about(
                        answer,
                        number,
                        "content_part.done",
                        json!({"part": content(part, &part.text)}),
                        out,
                    );
                }
                self.send(
                    "output_item.done",
                    json!({"output_index": number, "item": item(answer, number, true)}),
                    out,
                );
            }
            Event::Ended => {
                let members = json!({"timings": answer.usage().as_timings()})
                    .with("response", self.response(answer, true));
                self.send(status(choice.is_cut_short()), members, out);
            }
        }
    }

    fn failure(&self, error: &ApiError) -> String {
        // The API has the error's fields in the event, and its clients look for them under `error`.
        let mut event = error.as_openai()["error"].take();
        (event["error"], event["type"], event["sequence_number"]) =
            (event.clone(), "error".into(), self.events.get().into());
        format!("event: error\ndata: {event}\n\n")
    }
}
