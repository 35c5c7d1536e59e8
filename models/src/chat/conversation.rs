//! What a chat template is given.

use serde_json::{Map, Value, json};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// What the assistant thought before it answered.
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a message with the role `tool` answers.
    pub tool_call_id: Option<String>,
    pub name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON schema.
    pub parameters: Value,
}

/// What follows the last message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    /// The start of a new message from the assistant.
    #[default]
    NewTurn,
    /// Nothing, not even the end of the last message, which is the assistant's.
    Continue,
    /// Nothing but the end of the last message.
    Closed,
}

#[derive(Debug, Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// Whatever else the template reads, such as `documents` or `enable_thinking`.
    pub variables: Map<String, Value>,
    pub ending: Ending,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Templates test which keys there are, so what is absent has none.
    pub(super) fn into_json(self, is_thinking_a_part: bool) -> Value {
        let call = |ToolCall { id, name, arguments }| {
            let function = Value::from_iter([("name", name.into()), ("arguments", arguments)]);
            Value::from_iter([("id", id.into()), ("type", "function".into()), ("function", function)])
        };
        let calls = (!self.tool_calls.is_empty()).then(|| self.tool_calls.into_iter().map(call).collect());
        let content = match self.reasoning.as_ref().filter(|_| is_thinking_a_part) {
            Some(thinking) => {
                json!([{"type": "thinking", "thinking": thinking}, {"type": "text", "text": self.content}])
            }
            None => self.content.into(),
        };
        let reasoning = self.reasoning.map(Value::from);
        let fields = [
            ("role", Some(self.role.into())),
            ("content", Some(content)),
            // Templates know it by three names.
            ("thinking", reasoning.clone()),
            ("reasoning", reasoning.clone()),
            ("reasoning_content", reasoning),
            ("tool_calls", calls),
            ("tool_call_id", self.tool_call_id.map(Value::from)),
            ("name", self.name.map(Value::from)),
        ];
        fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

impl Tool {
    pub(super) fn to_json(&self) -> Value {
        let Self { name, description, parameters } = self;
        json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
    }
}

impl Ending {
    /// The assistant's own last words are continued, unless they ended in a call.
    pub fn usual(messages: &[Message]) -> Self {
        match messages.last() {
            Some(last) if last.role == "assistant" && last.tool_calls.is_empty() => Self::Continue,
            _ => Self::NewTurn,
        }
    }
}

impl Conversation {
    /// Applies `change` to every text, the keys of objects included.
    pub(super) fn change_texts(&mut self, change: &impl Fn(&mut String)) {
        for Message { role, content, reasoning, tool_calls, tool_call_id, name } in &mut self.messages {
            [role, content].into_iter().chain(reasoning).chain(tool_call_id).chain(name).for_each(change);
            for ToolCall { id, name, arguments } in tool_calls {
                [id, name].into_iter().for_each(change);
                change_json(arguments, change);
            }
        }
        for Tool { name, description, parameters } in &mut self.tools {
            [name, description].into_iter().for_each(change);
            change_json(parameters, change);
        }
        self.variables.values_mut().for_each(|value| change_json(value, change));
    }
}

fn change_json(value: &mut Value, change: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| change_json(item, change)),
        Value::Object(fields) => {
            for (mut key, mut value) in std::mem::take(fields) {
                change(&mut key);
                change_json(&mut value, change);
                fields.insert(key, value);
            }
        }
        _ => {}
    }
}
