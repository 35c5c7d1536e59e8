//! Rewrites arguments that come as pairs of a key and a value, such as XML's or Python's, as one JSON object.

use serde_json::Value;

use super::formats::{Pairs, Values};
use super::literal::{Literal, Quote, escape};
use super::pattern::{Fields, Match, Scan, after, longest};
use super::signature::{Signature, Types};

const UNQUOTED: Quote = Quote { open: "", close: "", has_escapes: false };
const CDATA: Quote = Quote { open: "<![CDATA[", close: "]]>", has_escapes: false };

/// What follows a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    Argument,
    End,
}

enum State {
    /// Before a bare value of these types.
    Opened(Types),
    /// It is given out as it comes.
    Streamed(Literal),
    /// A bare value whose type shows only at its end.
    Collected(Types, String),
}

pub(super) struct PairsReader {
    syntax: &'static Pairs,
    tool: Option<usize>,
    state: State,
    /// Whether a line break has been held back, since it may be the markup's.
    has_line_break: bool,
}

impl PairsReader {
    /// After the `open` of the first argument, which had these fields.
    pub fn new(syntax: &'static Pairs, fields: Fields, tools: &[Signature], json: &mut String) -> Self {
        let tool = tools.iter().position(|tool| tool.name == fields.name);
        let mut reader = Self { syntax, tool, state: State::Opened(Types::ANY), has_line_break: false };
        reader.open('{', fields, tools, json);
        reader
    }

    fn open(&mut self, punctuation: char, fields: Fields, tools: &[Signature], json: &mut String) {
        let key = fields.key.trim();
        *json += &format!("{punctuation}{}:", Value::from(key));
        let types = match fields.value_type {
            "" => self.tool.and_then(|tool| tools[tool].types(key)).unwrap_or(Types::ANY),
            declared => Types::named(declared),
        };
        self.has_line_break = false;
        self.state = match self.syntax.values {
            Values::Bare | Values::BareOrCdata => State::Opened(types),
            Values::Python | Values::Gemma => State::Streamed(Literal::default()),
        };
    }

    /// Reads a little of `text`. Returns the rest and whether the arguments have ended, or `None` if more text is
    /// needed. `endings` are the patterns that can end a value.
    pub fn read<'a>(
        &mut self,
        text: &'a str,
        is_whole: bool,
        (endings, tools): (&[(String, Next)], &[Signature]),
        json: &mut String,
    ) -> Option<(&'a str, bool)> {
        let closing = match &self.state {
            State::Opened(types) => return Some((self.begin_value(*types, text, is_whole, json)?, false)),
            State::Streamed(literal) => literal.closing(),
            State::Collected(..) => Some(""),
        };
        let character = text.chars().next()?;
        let endings = endings.iter().map(|(pattern, next)| (pattern.as_str(), *next));
        let ending =
            match closing.filter(|_| !character.is_whitespace()).map(|mark| after(mark, text, is_whole)) {
                Some(Scan::Found(rest)) => longest(endings, rest, is_whole),
                Some(Scan::Undecided) => Scan::Undecided,
                Some(Scan::Nothing) | None => Scan::Nothing,
            };
        match ending {
            Scan::Undecided => None,
            Scan::Nothing => Some((self.add(character, text, is_whole, json)?, false)),
            Scan::Found((next, Match { fields, rest })) => {
                self.end_value(json);
                match next {
                    Next::Argument => self.open(',', fields, tools, json),
                    Next::End => json.push('}'),
                }
                Some((rest, next == Next::End))
            }
        }
    }

    fn begin_value<'a>(
        &mut self,
        types: Types,
        text: &'a str,
        is_whole: bool,
        json: &mut String,
    ) -> Option<&'a str> {
        let padding = if self.syntax.open.ends_with('\n') { "\n" } else { "" };
        let mut rest = text.strip_prefix(padding).unwrap_or(text);
        let wrapped = if self.syntax.values == Values::BareOrCdata {
            after(CDATA.open, text, is_whole)
        } else {
            Scan::Nothing
        };
        self.state = match wrapped {
            Scan::Undecided => return None,
            Scan::Found(inside) => {
                rest = inside;
                State::Streamed(Literal::string(CDATA, json))
            }
            _ if types == Types::STRING => State::Streamed(Literal::string(UNQUOTED, json)),
            _ => State::Collected(types, String::new()),
        };
        Some(rest)
    }

    /// `text` starts with `character`, which is part of the value unless it is the line break before `close`.
    fn add<'a>(
        &mut self,
        character: char,
        text: &'a str,
        is_whole: bool,
        json: &mut String,
    ) -> Option<&'a str> {
        let (rest, is_held) =
            (&text[character.len_utf8()..], character == '\n' && self.syntax.close.starts_with('\n'));
        let released = std::mem::replace(&mut self.has_line_break, is_held).then_some('\n');
        match &mut self.state {
            State::Collected(_, value) => {
                value.extend(released.into_iter().chain((!is_held).then_some(character)))
            }
            State::Streamed(literal) => {
                released.into_iter().for_each(|line_break| escape(line_break, json));
                if !is_held {
                    return literal.read(text, is_whole, json);
                }
            }
            State::Opened(_) => {}
        }
        Some(rest)
    }

    fn end_value(&mut self, json: &mut String) {
        match std::mem::replace(&mut self.state, State::Opened(Types::ANY)) {
            State::Streamed(literal) => literal.end(json),
            State::Collected(types, text) => *json += &bare_value(&text, types),
            State::Opened(_) => {}
        }
    }

    /// What has been held back of a value that the answer ended in.
    pub fn unfinished(self) -> String {
        if let State::Collected(_, text) = self.state { text } else { String::new() }
    }
}

/// Text is a string unless it spells a value of another type, as JSON or as Python, and the schema may mean that.
fn bare_value(text: &str, types: Types) -> String {
    let is_meant = |json: &String| {
        serde_json::from_str::<Value>(json).is_ok_and(|value| {
            let is_allowed = types.includes(Types::named(Types::name_of(&value)));
            !value.is_string() && (is_allowed || !types.includes(Types::STRING))
        })
    };
    let spellings = [text.trim().to_owned(), Literal::to_json(text)];
    spellings.into_iter().find(is_meant).unwrap_or_else(|| Value::from(text).to_string())
}
