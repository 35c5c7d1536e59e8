//! How a model marks its thinking and its tool calls.

use serde_json::{Value, json};

use super::conversation::ToolCall;
use super::jinja::spaced_json;

/// Every mark that a [`Reader`](super::Reader) looks for. A vocabulary may have any of them as a control token.
pub const MARKS: [&str; 11] = [
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>` for each call: Hermes, Qwen, SmolLM3, Granite 4.
    Hermes,
    /// `{"name": …, "parameters": …}`, perhaps after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS]` and a list.
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{…}` for each call.
    MistralNamed,
    /// `<|tool_call|>` and a list.
    Granite,
    /// An object or a list, as a system message of ours asks. For templates with none of the above.
    Json,
}

impl CallFormat {
    pub const ALL: [Self; 6] =
        [Self::Hermes, Self::Llama3, Self::MistralList, Self::MistralNamed, Self::Granite, Self::Json];

    /// The format that a template which shows tools teaches its model.
    pub(super) fn of(source: &str) -> Self {
        let has = |text| source.contains(text);
        // Other families put XML or Python between the same marks.
        let has_json_calls =
            (has("arguments\\\"") || has("arguments\"")) && !has("<function=") && !has("<arg_key>");
        if has("[TOOL_CALLS]") {
            if has("[ARGS]") { Self::MistralNamed } else { Self::MistralList }
        } else if has("<|tool_call|>") {
            Self::Granite
        } else if has("</tool_call>") && has_json_calls {
            Self::Hermes
        } else if has("<|start_header_id|>ipython") && has("\"parameters\": ") {
            Self::Llama3
        } else {
            Self::Json
        }
    }

    /// The mark that announces calls. Models without a format of their own tend to borrow Hermes'.
    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes | Self::Json => "<tool_call>",
            Self::Llama3 => "<|python_tag|>",
            Self::MistralList | Self::MistralNamed => "[TOOL_CALLS]",
            Self::Granite => "<|tool_call|>",
        }
    }

    /// All that it may be read by. Granite 3.1 writes Hermes' mark, though its template asks for its own.
    pub(super) fn openers(self) -> [&'static str; 2] {
        [self.opener(), if self == Self::Granite { Self::Hermes.opener() } else { self.opener() }]
    }

    pub fn arguments_key(self) -> &'static str {
        if self == Self::Llama3 { "parameters" } else { "arguments" }
    }

    pub(super) fn is_mistral(self) -> bool {
        matches!(self, Self::MistralList | Self::MistralNamed)
    }

    /// The calls as the model would write them.
    pub fn write(self, calls: &[ToolCall]) -> String {
        let object = |call: &ToolCall| json!({"name": call.name, self.arguments_key(): call.arguments});
        let each = |write: &dyn Fn(&ToolCall) -> String| Vec::from_iter(calls.iter().map(write));
        let (opener, list) = (self.opener(), || spaced_json(&Value::from_iter(calls.iter().map(object))));
        match self {
            Self::Hermes => {
                each(&|call| format!("{opener}\n{}\n</tool_call>", spaced_json(&object(call)))).join("\n")
            }
            Self::MistralNamed => {
                each(&|call| format!("{opener}{}[ARGS]{}", call.name, spaced_json(&call.arguments))).concat()
            }
            Self::MistralList | Self::Granite => format!("{opener}{}", list()),
            Self::Json if calls.len() > 1 => list(),
            Self::Llama3 | Self::Json => each(&|call| spaced_json(&object(call))).join("; "),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Markup {
    pub calls: CallFormat,
    /// What starts and ends the thinking before an answer.
    pub think: [&'static str; 2],
    /// Whether the template knows of thinking.
    pub can_think: bool,
}

/// How far the model has come with its thinking where a prompt ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Thought {
    NotBegun,
    Open,
    Over,
}

impl Markup {
    pub(super) fn new(source: &str, calls: CallFormat) -> Self {
        let think =
            if source.contains("[THINK]") { ["[THINK]", "[/THINK]"] } else { ["<think>", "</think>"] };
        Self { calls, think, can_think: think.iter().any(|mark| source.contains(mark)) }
    }

    /// `rendered` is what the template wrote, and `begun` the start of the assistant's message.
    pub(super) fn thought_after(&self, rendered: &str, begun: &str) -> Thought {
        let ([open, close], rendered, begun) = (self.think, rendered.trim_end(), begun.trim_start());
        if (rendered.ends_with(open) || begun.starts_with(open)) && !begun.contains(close) {
            Thought::Open
        } else if rendered.ends_with(close) || !begun.is_empty() {
            Thought::Over
        } else {
            Thought::NotBegun
        }
    }
}
