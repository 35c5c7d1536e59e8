//! Values that are written almost as JSON is: Python's literals, and Gemma's.

use serde_json::{Number, Value};

use super::formats::Values;
use super::pattern::{Scan, after};

#[derive(Debug, Clone, Copy)]
pub(super) struct Quote {
    pub open: &'static str,
    pub close: &'static str,
    pub has_escapes: bool,
}

pub const GEMMA_QUOTE: &str = "<|\"|>";
const DOUBLE: Quote = Quote { open: "\"", close: "\"", has_escapes: true };
const SINGLE: Quote = Quote { open: "'", close: "'", has_escapes: true };
const GEMMA: Quote = Quote { open: GEMMA_QUOTE, close: GEMMA_QUOTE, has_escapes: false };

/// Rewrites one value as JSON while it is being read.
#[derive(Default)]
pub(super) struct Literal {
    /// What opened the string that is being read.
    quote: Option<Quote>,
    depth: usize,
    /// A number, a keyword or an unquoted key.
    word: String,
}

impl Literal {
    /// A string that `quote` has just opened.
    pub fn string(quote: Quote, json: &mut String) -> Self {
        json.push('"');
        Self { quote: Some(quote), ..Self::default() }
    }

    /// What must be read for the value to end here, or `None` inside brackets.
    ///
    /// The caller ends the value, since templates do not escape the quotes in an outermost string, and only what follows a
    /// quote shows whether it is the last.
    pub fn closing(&self) -> Option<&'static str> {
        (self.depth == 0).then(|| self.quote.map_or("", |quote| quote.close))
    }

    pub fn end(mut self, json: &mut String) {
        if self.quote.is_some() { json.push('"') } else { self.end_word(json) }
    }

    /// Reads a character, a quote or an escape, and returns the rest. `None` if more text is needed to tell which.
    pub fn read<'a>(&mut self, text: &'a str, is_whole: bool, json: &mut String) -> Option<&'a str> {
        let character = text.chars().next()?;
        let rest = &text[character.len_utf8()..];
        if let Some(quote) = self.quote {
            match after(quote.close, text, is_whole) {
                Scan::Found(rest) if self.depth > 0 => {
                    self.quote = None;
                    json.push('"');
                    return Some(rest);
                }
                Scan::Undecided => return None,
                _ if character == '\\' && quote.has_escapes => return unescape(rest, is_whole, json),
                _ => escape(character, json),
            }
            return Some(rest);
        }
        for quote in [DOUBLE, SINGLE, GEMMA].into_iter().filter(|_| self.word.trim().is_empty()) {
            match after(quote.open, text, is_whole) {
                Scan::Found(rest) => {
                    *self = Self { depth: self.depth, ..Self::string(quote, json) };
                    return Some(rest);
                }
                Scan::Undecided => return None,
                Scan::Nothing => {}
            }
        }
        let (punctuation, depth) = match character {
            '{' | '[' => (character, self.depth + 1),
            '(' => ('[', self.depth + 1),
            '}' | ']' if self.depth > 0 => (character, self.depth - 1),
            ')' if self.depth > 0 => (']', self.depth - 1),
            ',' | ':' if self.depth > 0 => (character, self.depth),
            _ => {
                self.word.extend(Some(character).filter(|c| !c.is_whitespace() || !self.word.is_empty()));
                return Some(rest);
            }
        };
        if punctuation == ':' && !self.word.is_empty() {
            *json += &Value::from(std::mem::take(&mut self.word).trim()).to_string();
        }
        self.end_word(json);
        self.depth = depth;
        json.push(punctuation);
        Some(rest)
    }

    fn end_word(&mut self, json: &mut String) {
        match std::mem::take(&mut self.word).trim() {
            "" => {}
            "true" | "True" => *json += "true",
            "false" | "False" => *json += "false",
            "null" | "None" => *json += "null",
            number if number.parse::<Number>().is_ok() => *json += number,
            word => *json += &Value::from(word).to_string(),
        }
    }

    /// The whole of `text` as JSON, which may not be valid.
    pub fn to_json(mut text: &str) -> String {
        let (mut literal, mut json) = (Self::default(), String::new());
        while let Some(rest) = literal.read(text, true, &mut json) {
            text = rest;
        }
        literal.end(&mut json);
        json
    }
}

/// Adds a character to a JSON string.
pub(super) fn escape(character: char, json: &mut String) {
    match character {
        '"' | '\\' => json.extend(['\\', character]),
        '\n' => *json += "\\n",
        ..' ' => *json += &format!("\\u{:04x}", u32::from(character)),
        _ => json.push(character),
    }
}

/// `text` follows a backslash. As in Python, one that starts no escape stands for itself.
fn unescape<'a>(text: &'a str, is_whole: bool, json: &mut String) -> Option<&'a str> {
    let digits = match text.chars().next() {
        Some(character @ ('"' | '\\' | 'b' | 'f' | 'n' | 'r' | 't')) => {
            json.extend(['\\', character]);
            return Some(&text[1..]);
        }
        Some('\'') => {
            json.push('\'');
            return Some(&text[1..]);
        }
        Some('x') => 2,
        Some('u') => 4,
        Some('U') => 8,
        _ => 0,
    };
    if text.len() <= digits && !is_whole {
        return None;
    }
    let hex = text.get(1..=digits).filter(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let Some(code) = hex.and_then(|hex| u32::from_str_radix(hex, 16).ok()) else {
        *json += "\\\\";
        return Some(text);
    };
    match char::from_u32(code) {
        Some(character) => escape(character, json),
        // Half of a surrogate pair, which JSON spells the same way.
        None => *json += &format!("\\u{:04x}", code as u16),
    }
    Some(&text[1 + digits..])
}

/// A value as a model of this syntax writes it.
pub(super) fn write(value: &Value, syntax: Values) -> String {
    let separator = if syntax == Values::Gemma { "," } else { ", " };
    match (value, syntax) {
        (Value::String(text), Values::Bare | Values::BareOrCdata) => text.clone(),
        (_, Values::Bare | Values::BareOrCdata) => super::jinja::spaced_json(value),
        (Value::String(text), Values::Gemma) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        (Value::Null, Values::Python) => "None".into(),
        (Value::Bool(flag), Values::Python) => if *flag { "True" } else { "False" }.into(),
        (Value::Array(items), _) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| write(item, syntax))).join(separator))
        }
        (Value::Object(members), _) => {
            let member = |(key, value): (&String, &Value)| match syntax {
                Values::Gemma => format!("{key}:{}", write(value, syntax)),
                _ => format!("{}: {}", Value::from(key.as_str()), write(value, syntax)),
            };
            format!("{{{}}}", Vec::from_iter(members.iter().map(member)).join(separator))
        }
        _ => value.to_string(),
    }
}
