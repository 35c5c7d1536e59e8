//! Finds out what a template can show, and rewrites a conversation so that its system messages, tools, calls and
//! results are not left out.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::conversation::{Conversation, Message, Tool, ToolCall};
use super::jinja::spaced_json;
use super::markup::CallFormat;

/// Mistral's templates refuse any other length of id.
const MISTRAL_ID_LEN: usize = 9;
const HOW_TO_CALL: &str = "To call a tool, answer with nothing but a JSON object of the form \
    {\"name\": the tool's name, \"arguments\": an object}. To call several, answer with a list of such objects. \
    If no tool is needed, answer as usual.";

/// Templates refuse what they do not know, or drop it in silence, so each part is tried once.
#[derive(Debug, Clone, Copy)]
pub(super) struct Abilities {
    pub format: CallFormat,
    shows_system: bool,
    /// Mistral Nemo's shows it only with a last message that is the user's.
    shows_system_with_results: bool,
    shows_calls: bool,
    shows_results: bool,
}

impl Abilities {
    pub fn probe(source: &str, render: impl Fn(Conversation) -> Option<String>) -> Self {
        const SOUGHT: &str = "a_text_to_look_for";
        let shows = |messages: Vec<Message>, tool: Option<&str>| {
            let parameters =
                json!({"type": "object", "properties": {"a": {"type": "string", "description": "a"}}});
            let tool = tool.map(|name| Tool { name: name.into(), description: "a".into(), parameters });
            let conversation =
                Conversation { messages, tools: tool.into_iter().collect(), ..Default::default() };
            render(conversation).is_some_and(|text| text.contains(SOUGHT))
        };
        let hello = || Message::new("user", "Hello");
        let exchange = |arguments: &[&str], result: &str| {
            let id = || "1".repeat(MISTRAL_ID_LEN);
            let call = |value| ToolCall { id: id(), name: "f".into(), arguments: json!({"a": value}) };
            let calls =
                Message { tool_calls: arguments.iter().map(call).collect(), ..Message::new("assistant", "") };
            vec![hello(), calls, Message { tool_call_id: Some(id()), ..Message::new("tool", result) }]
        };
        let format =
            if shows(vec![hello()], Some(SOUGHT)) { CallFormat::of(source) } else { CallFormat::Json };
        let is_native = format != CallFormat::Json;
        Self {
            format,
            shows_system: shows(vec![Message::new("system", SOUGHT), hello()], None),
            shows_system_with_results: !is_native
                || shows([vec![Message::new("system", SOUGHT)], exchange(&["a"], "a")].concat(), Some("f")),
            shows_calls: is_native && shows(exchange(&["a", SOUGHT], "a"), Some("f")),
            shows_results: is_native && shows(exchange(&["a"], SOUGHT), Some("f")),
        }
    }

    pub fn fit(&self, mut conversation: Conversation) -> Conversation {
        let Conversation { messages, tools, .. } = &mut conversation;
        if self.format == CallFormat::Json && !tools.is_empty() {
            describe_in_system_message(&std::mem::take(tools), messages);
        }
        for message in messages.iter_mut() {
            if self.format.is_mistral() {
                let ids = message.tool_calls.iter_mut().map(|call| &mut call.id);
                ids.chain(&mut message.tool_call_id).for_each(shorten_id);
            }
            if !self.shows_calls && !message.tool_calls.is_empty() {
                append(
                    &mut message.content,
                    "\n",
                    &self.format.write(&std::mem::take(&mut message.tool_calls)),
                );
            }
            if !self.shows_results && message.role == "tool" {
                message.content = format!("<tool_response>\n{}\n</tool_response>", message.content);
            }
        }
        let ends_with_result = self.shows_results && messages.last().is_some_and(|last| last.role == "tool");
        let shows_system = self.shows_system && (self.shows_system_with_results || !ends_with_result);
        for (role, is_shown) in [("tool", self.shows_results), ("system", shows_system)] {
            if !is_shown {
                *messages = give_to_user(role, std::mem::take(messages));
            }
        }
        conversation
    }
}

fn describe_in_system_message(tools: &[Tool], messages: &mut Vec<Message>) {
    if messages.first().is_none_or(|first| first.role != "system") {
        messages.insert(0, Message::new("system", ""));
    }
    let list: String = tools.iter().map(|tool| spaced_json(&tool.to_json()["function"]) + "\n").collect();
    append(&mut messages[0].content, "\n\n", &format!("You have these tools:\n{list}\n{HOW_TO_CALL}"));
}

fn append(text: &mut String, separator: &str, more: &str) {
    text.extend([if text.is_empty() { "" } else { separator }, more]);
}

fn shorten_id(id: &mut String) {
    if id.len() != MISTRAL_ID_LEN || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let hash = Sha256::digest(&id);
        *id = hash[..MISTRAL_ID_LEN].iter().map(|byte| char::from(b'a' + byte % 26)).collect();
    }
}

/// Makes each message of this role the user's, and joins it to a user's message that follows.
fn give_to_user(role: &str, messages: Vec<Message>) -> Vec<Message> {
    let (mut folded, mut is_open) = (Vec::<Message>::new(), false);
    for message in messages {
        let is_given = message.role == role;
        match folded.last_mut().filter(|_| is_open && (is_given || message.role == "user")) {
            Some(last) => last.content.extend(["\n", &message.content]),
            None if is_given => folded.push(Message { content: message.content, ..Message::new("user", "") }),
            None => folded.push(message),
        }
        is_open = is_given;
    }
    folded
}
