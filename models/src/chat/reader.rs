//! Parts an answer into thinking, content and tool calls while it is being generated.
//!
//! It decides a character at a time, so the result does not depend on where the stream is cut. What looks
//! like the start of a call and turns out not to be one comes back as content.

use std::mem::{replace, take};
use std::sync::Arc;

use super::markup::{Markup, Thought};
use super::object::{Expected, Finding, Object};

const MAX_NAME_BYTES: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The start of a call to this tool.
    Call(String),
    /// More of the last call's arguments.
    Arguments(String),
}

enum State {
    /// Thinking may begin.
    Start,
    Thinking {
        has_text: bool,
    },
    AfterThought,
    /// Where a call may begin without a mark: at the start, after a mark, or after another call.
    Between {
        follows_call: bool,
    },
    /// Mistral's `name[ARGS]`, which is in `partial`.
    Name,
    Call(Object),
    Text,
}

pub struct Reader {
    markup: Markup,
    /// With none, calls are not looked for.
    tools: Arc<[String]>,
    state: State,
    /// White space and punctuation, which is dropped if markup follows.
    gap: String,
    /// What may be the start of a mark.
    partial: String,
    is_marked: bool,
    leaves_thoughts: bool,
    pieces: Vec<Piece>,
}

impl Reader {
    /// With [`Thought::Over`], thinking is not looked for.
    pub fn new(markup: Markup, thought: Thought, tools: Arc<[String]>) -> Self {
        let (gap, partial, pieces) = Default::default();
        let mut reader = Self {
            markup,
            tools,
            state: State::Start,
            gap,
            partial,
            is_marked: false,
            leaves_thoughts: false,
            pieces,
        };
        match thought {
            Thought::NotBegun => {}
            Thought::Open => reader.state = State::Thinking { has_text: false },
            Thought::Over => reader.begin_answer(),
        }
        reader
    }

    /// Makes thinking come back as content, marks and all. Calls are still not looked for in it.
    pub fn leaving_thoughts(self) -> Self {
        Self { leaves_thoughts: true, ..self }
    }

    /// What `text` makes certain.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.read(text);
        take(&mut self.pieces)
    }

    /// What was held back, now that nothing more comes.
    pub fn finish(&mut self) -> Vec<Piece> {
        let held = take(&mut self.gap) + &take(&mut self.partial);
        match replace(&mut self.state, State::Text) {
            State::Thinking { .. } if self.leaves_thoughts => {}
            State::Thinking { has_text } => {
                let text = if has_text { held.trim_end() } else { held.trim() };
                self.give(Piece::Reasoning(text.into()));
            }
            State::Between { follows_call: true } => {}
            State::Call(object) => {
                self.give(Piece::Content(object.undecided().map(|text| held + &text).unwrap_or_default()))
            }
            _ => self.give(Piece::Content(held)),
        }
        take(&mut self.pieces)
    }

    fn read(&mut self, text: &str) {
        text.chars().for_each(|character| self.step(character));
    }

    fn step(&mut self, character: char) {
        match &mut self.state {
            State::Start => self.start(character),
            State::Thinking { .. } => self.think(character),
            State::AfterThought if character.is_whitespace() => self.give_if_left(character.into()),
            State::AfterThought => {
                self.begin_answer();
                self.step(character);
            }
            &mut State::Between { follows_call } => self.between(character, follows_call),
            State::Name => self.name(character),
            State::Call(object) => {
                let finding =
                    object.push(character, Expected { is_marked: self.is_marked, tools: &self.tools });
                self.found(finding, character);
            }
            State::Text if self.tools.is_empty() => self.give(Piece::Content(character.into())),
            State::Text => self.text(character),
        }
    }

    fn begin_answer(&mut self) {
        self.state = if self.tools.is_empty() { State::Text } else { State::Between { follows_call: false } };
    }

    fn start(&mut self, character: char) {
        if self.partial.is_empty() && character.is_whitespace() {
            return self.gap.push(character);
        }
        self.partial.push(character);
        let [open, _] = self.markup.think;
        if self.partial == open {
            self.give_if_left(format!("{}{open}", self.gap));
            (self.gap, self.partial, self.state) =
                (String::new(), String::new(), State::Thinking { has_text: false });
        } else if !open.starts_with(&self.partial) {
            let held = take(&mut self.gap) + &take(&mut self.partial);
            self.begin_answer();
            self.read(&held);
        }
    }

    fn think(&mut self, character: char) {
        let (text, end) = self.look_for(&[self.markup.think[1]], character);
        let had_text = matches!(self.state, State::Thinking { has_text: true });
        let text = if had_text { &text } else { text.trim_start() };
        self.state = State::Thinking { has_text: had_text || !text.is_empty() };
        self.give(if self.leaves_thoughts {
            Piece::Content(character.into())
        } else {
            Piece::Reasoning(text.into())
        });
        if end.is_some() {
            (self.gap, self.state) = (String::new(), State::AfterThought);
        }
    }

    fn text(&mut self, character: char) {
        let (text, opener) = self.look_for(&self.markup.calls.openers(), character);
        self.give(Piece::Content(text));
        if let Some(opener) = opener {
            self.gap.push_str(&opener);
            (self.is_marked, self.state) = (true, State::Between { follows_call: false });
        }
    }

    /// Returns the text that can no longer be one of `marks` or the space before it, and the mark if it has come.
    fn look_for(&mut self, marks: &[&str], character: char) -> (String, Option<String>) {
        let mut text = String::new();
        self.partial.push(character);
        while !marks.iter().any(|mark| mark.starts_with(&self.partial)) {
            let first = self.partial.remove(0);
            self.gap.push(first);
            if !first.is_whitespace() {
                text += &take(&mut self.gap);
            }
        }
        (text, marks.contains(&self.partial.as_str()).then(|| take(&mut self.partial)))
    }

    fn between(&mut self, character: char, follows_call: bool) {
        let openers @ [own, other] = self.markup.calls.openers();
        let marks: &[&str] =
            if follows_call { &[own, other, "</tool_call>", "```"] } else { &[own, other, "```json"] };
        self.partial.push(character);
        if openers.contains(&self.partial.as_str()) {
            if follows_call {
                self.gap.clear();
            }
            (self.is_marked, self.state) = (true, State::Between { follows_call: false });
        }
        if marks.contains(&self.partial.as_str()) {
            self.gap += &take(&mut self.partial);
        } else if !marks.iter().any(|mark| mark.starts_with(&self.partial)) {
            let rest = take(&mut self.partial);
            self.after_marks(&rest, follows_call);
        }
    }

    /// `rest` has turned out to be no mark.
    fn after_marks(&mut self, rest: &str, follows_call: bool) {
        let first = rest.chars().next().expect("it has the newest character");
        let is_punctuation = first.is_whitespace() || "[],;".contains(first);
        if follows_call && !is_punctuation {
            // What closed the call goes, but a bracket or a fence that touches the text opens that.
            let opening = ["[", "```"].into_iter().find(|opening| self.gap.ends_with(opening));
            self.gap = opening.unwrap_or_default().into();
        }
        if is_punctuation {
            self.gap.push(first);
            self.read(&rest[first.len_utf8()..]);
        } else if first == '{' {
            self.state = State::Call(Object::call());
        } else if self.markup.calls.is_mistral() && self.gap.trim_end().ends_with(self.markup.calls.opener())
        {
            self.state = State::Name;
            self.read(rest);
        } else {
            self.give_up(rest);
        }
    }

    fn name(&mut self, character: char) {
        let name = self.partial.split('[').next().unwrap_or_default();
        if character == '{' && !name.is_empty() {
            self.give(Piece::Call(name.into()));
            self.give(Piece::Arguments("{".into()));
            (self.gap, self.partial, self.state) =
                (String::new(), String::new(), State::Call(Object::arguments()));
        } else if character.is_whitespace() && !self.partial.ends_with(']')
            || self.partial.len() > MAX_NAME_BYTES
        {
            let rest = format!("{}{character}", take(&mut self.partial));
            self.give_up(&rest);
        } else {
            self.partial.push(character);
        }
    }

    fn found(&mut self, finding: Finding, character: char) {
        let after_call = State::Between { follows_call: true };
        match finding {
            Finding::Nothing => {}
            Finding::Call(name) => self.call(name, character.into()),
            Finding::Argument => self.give(Piece::Arguments(character.into())),
            Finding::Unescaped => self.give(Piece::Arguments(format!("\\u{:04x}", u32::from(character)))),
            Finding::LastArgument => {
                self.give(Piece::Arguments(character.into()));
                self.state = after_call;
            }
            Finding::WholeCall { name, arguments } => {
                self.call(name, arguments);
                self.state = after_call;
            }
            Finding::End => self.state = after_call,
            Finding::PastEnd => {
                self.state = after_call;
                self.step(character);
            }
            Finding::Text(text) => {
                // Its last character may start a mark.
                let (text, last) = text.split_at(text.len() - character.len_utf8());
                self.gap.push_str(text);
                self.give_up(last);
            }
        }
    }

    fn call(&mut self, name: String, arguments: String) {
        self.gap.clear();
        self.give(Piece::Call(name));
        self.give(Piece::Arguments(arguments));
    }

    /// What was held is content after all, and `rest` is read as text.
    fn give_up(&mut self, rest: &str) {
        let held = take(&mut self.gap);
        self.give(Piece::Content(held));
        (self.is_marked, self.state) = (false, State::Text);
        self.read(rest);
    }

    fn give_if_left(&mut self, markup: String) {
        if self.leaves_thoughts {
            self.give(Piece::Content(markup));
        }
    }

    fn give(&mut self, piece: Piece) {
        piece.append_to(&mut self.pieces);
    }
}

impl Piece {
    /// Joins it to the last of `pieces` if it continues that one. Empty text is dropped.
    pub fn append_to(self, pieces: &mut Vec<Self>) {
        use Piece::{Arguments, Content, Reasoning};
        match (pieces.last_mut(), self) {
            (_, Reasoning(text) | Content(text) | Arguments(text)) if text.is_empty() => {}
            (Some(Reasoning(last)), Reasoning(text))
            | (Some(Content(last)), Content(text))
            | (Some(Arguments(last)), Arguments(text)) => last.push_str(&text),
            (_, piece) => pieces.push(piece),
        }
    }
}
