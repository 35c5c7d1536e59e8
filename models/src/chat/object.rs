//! Follows a JSON object that may be a tool call, a character at a time.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::signature::Signature;

/// The start of an object is parsed again at each key, so only this much of it is.
const MAX_HEAD_BYTES: usize = 1024;
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
const OTHER_KEYS: [&str; 3] = ["name", "type", "id"];

/// What a character turned out to be.
pub(super) enum Finding {
    Nothing,
    /// The first of the arguments of a call to this tool.
    Call(String),
    Argument,
    /// A control character inside a string of the arguments, where JSON wants it escaped.
    Unescaped,
    /// The last of the arguments, and of the object.
    LastArgument,
    /// The end of a call whose arguments could not be given out as they came.
    WholeCall {
        name: String,
        arguments: String,
    },
    End,
    /// Markup, so the call ended before it although its braces are not closed.
    PastEnd,
    /// The object is no call. This is its text so far.
    Text(String),
}

enum Part {
    /// The text before the arguments, or all of it if those come before the name.
    Head(String),
    /// They end when the nesting is back at this depth.
    Arguments(usize),
    Tail,
}

pub(super) struct Object {
    part: Part,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

/// What counts as a call: anything after a mark, and otherwise only a tool's name with arguments.
#[derive(Clone, Copy)]
pub(super) struct Expected<'a> {
    pub is_marked: bool,
    pub tools: &'a [Signature],
}

impl Expected<'_> {
    fn takes(self, name: &str) -> bool {
        self.tools.iter().any(|tool| tool.name == name) || self.is_marked && !name.is_empty()
    }
}

impl Object {
    /// After the brace that opens `{"name": …, "arguments": …}`.
    pub fn call() -> Self {
        Self { part: Part::Head("{".into()), depth: 1, is_in_string: false, is_escaped: false }
    }

    /// After the brace that opens bare arguments.
    pub fn arguments() -> Self {
        Self { part: Part::Arguments(0), ..Self::call() }
    }

    /// The text that has been given out neither as content nor as a call.
    pub fn undecided(self) -> Option<String> {
        if let Part::Head(text) = self.part { Some(text) } else { None }
    }

    pub fn push(&mut self, character: char, expected: Expected) -> Finding {
        let syntax = self.track(character);
        match &mut self.part {
            Part::Head(text) => {
                text.push(character);
                let finding = judge_head(text, syntax, self.depth, expected);
                if let Finding::Call(_) = finding {
                    self.part = Part::Arguments(1);
                }
                finding
            }
            _ if syntax == Some('<') => Finding::PastEnd,
            Part::Arguments(_) if self.depth == 0 => Finding::LastArgument,
            Part::Arguments(_) if syntax.is_none() && character < ' ' => Finding::Unescaped,
            Part::Arguments(outside) => {
                if self.depth == *outside {
                    self.part = Part::Tail;
                }
                Finding::Argument
            }
            Part::Tail if self.depth == 0 => Finding::End,
            Part::Tail => Finding::Nothing,
        }
    }

    /// Returns the character unless it is inside a string.
    fn track(&mut self, character: char) -> Option<char> {
        if self.is_in_string {
            self.is_in_string = self.is_escaped || character != '"';
            self.is_escaped = !self.is_escaped && character == '\\';
            return None;
        }
        match character {
            '"' => self.is_in_string = true,
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth -= 1,
            _ => {}
        }
        Some(character)
    }
}

/// `text` ends with the newest character, which is `syntax` unless it is inside a string.
fn judge_head(text: &mut String, syntax: Option<char>, depth: usize, expected: Expected) -> Finding {
    let is_short = text.len() <= MAX_HEAD_BYTES;
    let verdict = match (syntax, depth) {
        (_, 0) => whole_call(text, expected),
        (Some('<'), _) => None,
        // An answer that is ordinary JSON should not be held back to its end.
        (Some(':'), 1) if is_short && !expected.is_marked => {
            let is_usual = |key: &String| ARGUMENT_KEYS.iter().chain(&OTHER_KEYS).any(|usual| usual == key);
            fields_before_value(text).filter(|fields| fields.keys().all(is_usual)).map(|_| Finding::Nothing)
        }
        (Some('{'), 2) if is_short => {
            Some(start_of_call(&text[..text.len() - 1], expected).map_or(Finding::Nothing, Finding::Call))
        }
        _ => Some(Finding::Nothing),
    };
    verdict.unwrap_or_else(|| Finding::Text(std::mem::take(text)))
}

/// `head` ends after the colon of its last key.
fn fields_before_value(head: &str) -> Option<Map<String, Value>> {
    serde_json::from_str(&format!("{head}null}}")).ok()
}

fn start_of_call(head: &str, expected: Expected) -> Option<String> {
    let fields = fields_before_value(head)?;
    let name = fields.get("name")?.as_str().filter(|name| expected.takes(name))?;
    ARGUMENT_KEYS.contains(&fields.keys().next_back()?.as_str()).then(|| name.into())
}

fn whole_call(text: &str, expected: Expected) -> Option<Finding> {
    /// Any other key may be an argument in the wrong place, which a call would lose.
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Call<'a> {
        #[serde(default, rename = "type")]
        _kind: IgnoredAny,
        #[serde(default, rename = "id")]
        _id: IgnoredAny,
        name: String,
        #[serde(alias = "parameters", borrow)]
        arguments: Option<&'a RawValue>,
    }
    let Call { name, arguments, .. } = serde_json::from_str(text).ok()?;
    let raw = arguments.map(RawValue::get).or(expected.is_marked.then_some("{}"))?;
    // Some models quote their arguments, as OpenAI's API does.
    let arguments = serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned());
    (expected.takes(&name) && arguments.starts_with('{')).then_some(Finding::WholeCall { name, arguments })
}
