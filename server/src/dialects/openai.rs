//! What OpenAI's completions and chat have in common.

use serde_json::{Value, json};

use crate::answer::{Answer, Choice, Json, Output, With};
use crate::error::ApiError;
use crate::query::Fields;

pub(super) struct Envelope {
    id_prefix: &'static str,
    object: &'static str,
    includes_usage: bool,
}

impl Envelope {
    pub fn new(id_prefix: &'static str, object: &'static str, fields: &Fields) -> Result<Self, ApiError> {
        Ok(Self {
            id_prefix,
            object,
            includes_usage: fields.value("stream_options")?["include_usage"] == true,
        })
    }

    pub fn whole<'a>(&self, answer: &Answer, choices: Json<'a>) -> Json<'a> {
        let usage = answer.usage();
        self.around(answer, choices, usage.as_openai()).with("timings", usage.as_timings())
    }

    pub fn chunk<'a>(&self, answer: &Answer, choice: Json<'a>) -> Json<'a> {
        self.around(answer, Json::List(vec![choice]), Value::Null)
    }

    /// Sends a choice's last chunk, and after the last choice's, the end of the stream.
    pub fn end_choice(&self, answer: &Answer, choice: Json, out: &mut Output) {
        if !answer.is_complete() {
            return out.data(self.chunk(answer, choice));
        }
        out.data(self.chunk(answer, choice).with("timings", answer.usage().as_timings()));
        if self.includes_usage {
            out.data(self.whole(answer, Json::List(Vec::new())));
        }
        out.done();
    }

    fn around<'a>(&self, answer: &Answer, choices: Json<'a>, usage: Value) -> Json<'a> {
        let id = format!("{}-{}", self.id_prefix, answer.id);
        json!({"id": id, "object": self.object, "created": answer.created, "model": answer.setup.name})
            .with("choices", choices)
            .with("usage", usage)
    }
}

pub(super) fn finish_reason(choice: &Choice) -> &'static str {
    match choice.calls().next() {
        _ if choice.is_cut_short() => "length",
        Some(_) if choice.end.is_some_and(|end| end.stop_index.is_none()) => "tool_calls",
        _ => "stop",
    }
}
