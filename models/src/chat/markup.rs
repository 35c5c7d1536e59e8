//! How one model marks its thinking and its tool calls: writing that markup, and the patterns by which it is read.

use std::fmt;

use super::conversation::ToolCall;
use super::formats::{Arguments, CallFormat, Pairs, ThinkingFormat, Values};
use super::jinja::spaced_json;
use super::literal::{self, GEMMA_QUOTE};
use super::pairs::Next;
use super::pattern::Fields;
use super::signature::Types;

/// Models put these before a call that has no mark.
const UNMARKED_LEADS: [&str; 6] = ["", "[", "```", "```[", "```json", "```json["];

impl CallFormat {
    /// The first piece of markup in a message's calls, whatever their names.
    pub fn opener(&self) -> &'static str {
        first_mark(if self.begin.is_empty() { self.head } else { self.begin })
    }

    /// The same for each of the other ways in which a call may begin.
    pub fn other_openers(&self) -> impl Iterator<Item = &'static str> {
        self.other_heads
            .iter()
            .map(|head| first_mark(head))
            .filter(|mark| !mark.is_empty() && *mark != self.opener())
    }

    /// Whether its calls are plain JSON, with nothing to announce them.
    pub fn is_unmarked(&self) -> bool {
        self.opener().starts_with('{')
    }

    /// The calls as the model would write them.
    pub fn write(&self, calls: &[ToolCall]) -> String {
        let write = |(index, call): (usize, &ToolCall)| {
            let head = Fields { name: &call.name, id: &call.id, index, ..Fields::default() }.fill(self.head);
            let arguments = match &self.arguments {
                Arguments::Json | Arguments::InObject => spaced_json(&call.arguments),
                Arguments::Pairs(pairs) => pairs.write(call),
            };
            [&head, &arguments, self.tail].concat()
        };
        let calls = Vec::from_iter(calls.iter().enumerate().map(write)).join(self.between);
        [self.begin, &calls, self.end].concat()
    }
}

fn first_mark(pattern: &str) -> &str {
    let markup = pattern.split('$').next().unwrap_or_default();
    let last = if markup.starts_with('{') { markup.find(':') } else { markup.find(['>', ']']) };
    last.map_or(markup, |last| &markup[..=last])
}

impl Pairs {
    fn write(&self, call: &ToolCall) -> String {
        let pairs = call.arguments.as_object().into_iter().flatten().map(|(key, value)| {
            let open = Fields { key, value_type: Types::name_of(value), ..Fields::default() }.fill(self.open);
            [&open, &literal::write(value, self.values), self.close].concat()
        });
        Vec::from_iter(pairs).join(self.separator) + self.end
    }
}

/// What a pattern stands for in an answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    OpenThinking,
    CloseThinking,
    /// It is left out, and a new part of the answer begins.
    Framing,
    /// What closes a call. It is left out.
    Closing,
    /// The same, if the call came in a code block.
    Fence,
    /// A call's head, and the brace that opens its arguments.
    JsonCall,
    /// A call's head, and its first key or the end of its arguments.
    PairsCall(Next),
    /// The brace that opens an object which may be a call.
    Object(Lead),
}

/// What came before an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Lead {
    Opener,
    AnotherCall,
    StartOfAnswer,
    StartOfLine,
}

#[derive(Debug)]
pub struct Markup {
    pub calls: &'static CallFormat,
    pub thinking: &'static ThinkingFormat,
    /// Whether the template knows of thinking.
    pub can_think: bool,
    /// What may begin a call anywhere in an answer.
    pub(super) call_starts: Vec<(String, Mark)>,
    /// What else may follow a call.
    pub(super) after_call: Vec<(String, Mark)>,
    /// What may follow the value of an argument.
    pub(super) value_endings: Vec<(String, Next)>,
}

/// How far the model has come with its thinking where a prompt ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Thought {
    NotBegun,
    Open,
    Over,
}

impl Markup {
    pub fn new(calls: &'static CallFormat, thinking: &'static ThinkingFormat, can_think: bool) -> Self {
        let CallFormat { begin, head, tail, between, end, .. } = *calls;
        let mut heads = Vec::from_iter(calls.other_heads.iter().map(|head| head.to_string()));
        let (mut closings, mut value_endings) = (vec![tail, end], Vec::new());
        let (next_heads, follows): (Vec<String>, Vec<(&str, Mark)>) = match &calls.arguments {
            Arguments::InObject => {
                heads.extend((!calls.is_unmarked()).then(|| calls.opener().trim_end_matches('[').into()));
                closings = vec![&tail[1..], end.trim_start_matches(']'), "]", "</tool_call>"];
                (Vec::new(), vec![("{", Mark::Object(Lead::Opener)), ("[{", Mark::Object(Lead::Opener))])
            }
            Arguments::Json => {
                heads.push([begin, head].concat());
                (vec![[between, head].concat()], vec![("{", Mark::JsonCall)])
            }
            Arguments::Pairs(pairs) => {
                heads.push([begin, head].concat());
                value_endings = pairs.endings();
                let follows = [(pairs.open, Next::Argument), (pairs.end, Next::End)];
                (
                    vec![[between, head].concat()],
                    follows.map(|(text, next)| (text, Mark::PairsCall(next))).into(),
                )
            }
        };
        let followed = |heads: &[String]| {
            let all = heads
                .iter()
                .flat_map(|head| follows.iter().map(move |(text, mark)| (head.clone() + text, *mark)));
            Vec::from_iter(all)
        };

        let (mut call_starts, mut after_call) = (followed(&heads), followed(&next_heads));
        for lead in UNMARKED_LEADS {
            call_starts.push((format!("{lead}{{"), Mark::Object(Lead::StartOfAnswer)));
            if calls.is_unmarked() {
                call_starts.push((format!("{lead}{{$ahead\"name\""), Mark::Object(Lead::StartOfLine)));
            }
        }
        after_call.extend(["{", ",{", ";{"].map(|text| (text.into(), Mark::Object(Lead::AnotherCall))));
        closings.retain(|text| !text.trim().is_empty());
        after_call.extend(closings.into_iter().map(|text| (text.into(), Mark::Closing)));
        after_call.extend(["```", "]```"].map(|text| (text.into(), Mark::Fence)));
        Self { calls, thinking, can_think, call_starts, after_call, value_endings }
    }

    /// Whether thinking, content and calls are each a message of their own, with a header.
    pub fn has_messages(&self) -> bool {
        !self.thinking.next_message.is_empty()
    }

    /// The markup of thinking, and around the parts of an answer. A vocabulary may have control tokens for some of it.
    pub fn thinking_texts(&self) -> impl Iterator<Item = &str> {
        [self.thinking.open, self.thinking.close].into_iter().chain(self.thinking.framing.iter().copied())
    }

    /// The same for calls.
    pub fn call_texts(&self) -> impl Iterator<Item = &str> {
        let patterns = self.call_starts.iter().chain(&self.after_call).map(|(text, _)| text.as_str());
        let has_gemma_strings =
            matches!(self.calls.arguments, Arguments::Pairs(Pairs { values: Values::Gemma, .. }));
        let endings = self.value_endings.iter().map(|(text, _)| text.as_str());
        patterns.chain(endings).chain(has_gemma_strings.then_some(GEMMA_QUOTE))
    }

    /// `rendered` is what the template wrote, and `begun` the start of the assistant's message.
    pub(super) fn thought_after(&self, rendered: &str, begun: &str) -> Thought {
        let ThinkingFormat { open, close, .. } = *self.thinking;
        let (open, rendered, begun) = (open.trim(), rendered.trim_end(), begun.trim_start());
        // Where thinking is a message of its own, `close` ends every other message too.
        let is_closed = !self.has_messages() && rendered.ends_with(close);
        if (rendered.ends_with(open) || begun.starts_with(open)) && !begun.contains(close) {
            Thought::Open
        } else if is_closed || !begun.is_empty() {
            Thought::Over
        } else {
            Thought::NotBegun
        }
    }
}

impl fmt::Display for Markup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tool calls: {}; thinking: ", self.calls.name)?;
        match self.can_think {
            true => write!(f, "{} … {}", self.thinking.open.trim(), self.thinking.close),
            false => f.write_str("none in the template"),
        }
    }
}

impl Pairs {
    /// `close` ends a value only if more markup follows it, so a value may contain it.
    fn endings(&self) -> Vec<(String, Next)> {
        let Self { open, close, separator, end, values } = *self;
        // A bracket is common in strings, so Python's needs the rest of its list after it.
        let ahead: &[&str] = if values == Values::Python { &["$ahead]", "$ahead,$name("] } else { &[""] };
        let ends = ahead.iter().map(|ahead| ([close, end, ahead].concat(), Next::End));
        ends.chain([([close, separator, open].concat(), Next::Argument)]).collect()
    }
}
