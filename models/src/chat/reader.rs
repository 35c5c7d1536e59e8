//! Parts an answer into thinking, content and tool calls while it is being generated.
//!
//! Text is held back until it is certain whether it is markup, so the result does not depend on where the stream is
//! cut. What looks like the start of a call and turns out not to be one comes back as content.

use std::mem::take;
use std::sync::Arc;

use super::formats::Arguments;
use super::markup::{Lead, Mark, Markup, Thought};
use super::object::{Expected, Finding, Object};
use super::pairs::{Next, PairsReader};
use super::pattern::{Fields, Scan, longest};
use super::signature::Signature;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The start of a call to this tool.
    Call(String),
    /// More of the last call's arguments, as JSON.
    Arguments(String),
}

/// Where the reader is, outside a call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// There has been nothing but white space.
    Start,
    /// There has been nothing but white space since thinking or framing.
    AfterMarkup,
    AfterCall,
    Thinking {
        has_text: bool,
    },
    Content,
}

enum Call {
    Json(Object),
    Pairs(PairsReader),
}

pub struct Reader {
    markup: Arc<Markup>,
    /// With none, calls are not looked for.
    tools: Arc<[Signature]>,
    may_think: bool,
    leaves_thoughts: bool,
    place: Place,
    call: Option<Call>,
    /// What may be the start of markup.
    unread: String,
    /// White space, which is dropped if markup follows; or the markup before an object that may be no call.
    held: String,
    /// Whether the last object came after an opener, and whether in a code block.
    is_marked: bool,
    is_fenced: bool,
    pieces: Vec<Piece>,
}

impl Reader {
    /// With [`Thought::Over`], thinking is not looked for.
    pub fn new(markup: Arc<Markup>, thought: Thought, tools: Arc<[Signature]>) -> Self {
        Self {
            markup,
            tools,
            may_think: thought != Thought::Over,
            leaves_thoughts: false,
            place: if thought == Thought::Open { Place::Thinking { has_text: false } } else { Place::Start },
            call: None,
            unread: String::new(),
            held: String::new(),
            is_marked: false,
            is_fenced: false,
            pieces: Vec::new(),
        }
    }

    /// Makes thinking come back as content, marks and all. Calls are still not looked for in it.
    pub fn leaving_thoughts(self) -> Self {
        Self { leaves_thoughts: true, ..self }
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.place, Place::Thinking { .. }) && self.call.is_none()
    }

    /// What `text` makes certain.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.unread.push_str(text);
        self.read(false);
        take(&mut self.pieces)
    }

    /// What was held back, now that nothing more comes.
    pub fn finish(&mut self) -> Vec<Piece> {
        self.read(true);
        let held = take(&mut self.held);
        match (self.call.take(), self.place) {
            (Some(Call::Json(object)), _) => {
                self.give(Piece::Content(object.undecided().map(|text| held + &text).unwrap_or_default()));
            }
            (Some(Call::Pairs(pairs)), _) => self.give(Piece::Arguments(pairs.unfinished())),
            (None, Place::Start | Place::Content) => self.give(Piece::Content(held)),
            (None, _) => {}
        }
        take(&mut self.pieces)
    }

    fn read(&mut self, is_whole: bool) {
        let (mut unread, markup) = (take(&mut self.unread), self.markup.clone());
        let mut text = unread.as_str();
        while let Some(character) = text.chars().next() {
            let rest = match self.call.take() {
                Some(Call::Json(object)) => Some(self.read_json(object, character, text)),
                Some(Call::Pairs(pairs)) => self.read_pairs(pairs, text, is_whole),
                None => self.read_outside_call(&markup, character, text, is_whole),
            };
            let Some(rest) = rest else { break };
            text = rest;
        }
        unread.drain(..unread.len() - text.len());
        self.unread = unread;
    }

    /// This and the other `read_` methods return the rest of `text`, or `None` if they need more of it.
    fn read_outside_call<'a>(
        &mut self,
        markup: &Markup,
        character: char,
        text: &'a str,
        is_whole: bool,
    ) -> Option<&'a str> {
        let rest = &text[character.len_utf8()..];
        let is_plain_text =
            matches!(self.place, Place::Start | Place::Content) && self.marks(markup).next().is_none();
        if character.is_whitespace() && !is_plain_text {
            self.add_space(character);
            return Some(rest);
        }
        match longest(self.marks(markup), text, is_whole) {
            Scan::Undecided => return None,
            Scan::Found((mark, found)) => {
                self.take_mark(mark, found.fields, &text[..text.len() - found.rest.len()]);
                return Some(found.rest);
            }
            Scan::Nothing => {}
        }
        // An answer may be cut short in the markup that closes a call.
        let closings = || self.marks(markup).filter(|(_, mark)| *mark == Mark::Closing);
        if is_whole && longest(closings(), text, false) == Scan::Undecided {
            return Some("");
        }
        self.add_text(character);
        Some(rest)
    }

    /// The patterns that may come next.
    fn marks<'a>(&self, markup: &'a Markup) -> impl Iterator<Item = (&'a str, Mark)> {
        let (thinking, has_tools) = (markup.thinking, !self.tools.is_empty());
        let of_thinking = [(thinking.open, Mark::OpenThinking), (thinking.close, Mark::CloseThinking)];
        let framing = thinking.framing.iter().map(|pattern| (*pattern, Mark::Framing));
        let after_call = markup.after_call.iter().filter(|_| self.place == Place::AfterCall);
        let of_calls = markup.call_starts.iter().chain(after_call).filter(move |_| has_tools);
        let of_calls = of_calls.map(|(pattern, mark)| (pattern.as_str(), *mark));
        of_thinking
            .into_iter()
            .chain(framing)
            .chain(of_calls)
            .filter(|(pattern, mark)| self.expects(pattern, *mark))
    }

    fn expects(&self, pattern: &str, mark: Mark) -> bool {
        let is_at_start = matches!(self.place, Place::Start | Place::AfterMarkup);
        match mark {
            Mark::OpenThinking => is_at_start && self.may_think,
            Mark::CloseThinking => self.is_thinking(),
            Mark::Object(Lead::StartOfAnswer) => is_at_start,
            Mark::Object(Lead::StartOfLine) => !self.is_thinking() && self.held.contains('\n'),
            Mark::Fence => self.is_fenced,
            _ if self.is_thinking() => mark != Mark::Framing && self.markup.calls.ends_thinking,
            // The header of a message, which would hold back every word of content.
            _ if self.markup.has_messages() && !pattern.starts_with('<') => self.place != Place::Content,
            _ => true,
        }
    }

    fn add_space(&mut self, space: char) {
        match self.place {
            Place::Thinking { .. } | Place::AfterMarkup if self.leaves_thoughts => {
                self.give(Piece::Content(space.into()));
            }
            Place::Thinking { has_text: false } | Place::AfterMarkup | Place::AfterCall => {}
            Place::Start | Place::Thinking { has_text: true } | Place::Content => self.held.push(space),
        }
    }

    fn add_text(&mut self, character: char) {
        self.held.push(character);
        let (text, is_thinking) = (take(&mut self.held), self.is_thinking());
        self.place = if is_thinking { Place::Thinking { has_text: true } } else { Place::Content };
        self.give(if is_thinking && !self.leaves_thoughts {
            Piece::Reasoning(text)
        } else {
            Piece::Content(text)
        });
    }

    /// `text` is what matched.
    fn take_mark(&mut self, mark: Mark, fields: Fields, text: &str) {
        let space = take(&mut self.held);
        match mark {
            Mark::OpenThinking | Mark::CloseThinking => {
                if self.leaves_thoughts {
                    self.give(Piece::Content(space + text));
                }
                // Thinking comes again only in a message of its own.
                self.may_think = self.markup.has_messages();
                let is_open = mark == Mark::OpenThinking;
                self.place = if is_open { Place::Thinking { has_text: false } } else { Place::AfterMarkup };
            }
            Mark::Framing => self.place = Place::AfterMarkup,
            Mark::Closing => {}
            Mark::Fence => self.is_fenced = false,
            Mark::Object(lead) => {
                if lead != Lead::AnotherCall {
                    (self.is_marked, self.is_fenced) = (lead == Lead::Opener, text.starts_with("```"));
                }
                self.held = space + text.strip_suffix('{').unwrap_or(text);
                self.call = Some(Call::Json(Object::call()));
            }
            Mark::JsonCall => {
                self.begin_call(fields.name.into(), "{".into());
                self.call = Some(Call::Json(Object::arguments()));
            }
            Mark::PairsCall(next) => {
                let mut json = String::new();
                match (&self.markup.calls.arguments, next) {
                    (Arguments::Pairs(syntax), Next::Argument) => {
                        self.call =
                            Some(Call::Pairs(PairsReader::new(syntax, fields, &self.tools, &mut json)));
                    }
                    _ => json += "{}",
                }
                self.begin_call(fields.name.into(), json);
            }
        }
    }

    fn read_json<'a>(&mut self, mut object: Object, character: char, text: &'a str) -> &'a str {
        let rest = &text[character.len_utf8()..];
        match object.push(character, Expected { is_marked: self.is_marked, tools: &self.tools }) {
            Finding::Nothing => {}
            Finding::Call(name) => self.begin_call(name, character.into()),
            Finding::Argument => self.give(Piece::Arguments(character.into())),
            Finding::Unescaped => self.give(Piece::Arguments(format!("\\u{:04x}", u32::from(character)))),
            Finding::LastArgument => {
                self.give(Piece::Arguments(character.into()));
                return rest;
            }
            Finding::WholeCall { name, arguments } => {
                self.begin_call(name, arguments);
                return rest;
            }
            Finding::End => return rest,
            Finding::PastEnd => return text,
            // Its last character is read again, since it may start markup.
            Finding::Text(read) => {
                let content = take(&mut self.held) + &read[..read.len() - character.len_utf8()];
                self.give(Piece::Content(content));
                self.place = Place::Content;
                return text;
            }
        }
        self.call = Some(Call::Json(object));
        rest
    }

    fn read_pairs<'a>(&mut self, mut pairs: PairsReader, text: &'a str, is_whole: bool) -> Option<&'a str> {
        let mut json = String::new();
        let outcome = pairs.read(text, is_whole, (&self.markup.value_endings, &self.tools), &mut json);
        self.give(Piece::Arguments(json));
        let (rest, has_ended) = outcome.unzip();
        self.call = (has_ended != Some(true)).then_some(Call::Pairs(pairs));
        rest
    }

    fn begin_call(&mut self, name: String, arguments: String) {
        self.held.clear();
        self.place = Place::AfterCall;
        self.give(Piece::Call(name));
        self.give(Piece::Arguments(arguments));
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
