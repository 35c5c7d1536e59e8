//! Gathers the engine's tokens into parts, and tells of that in the one stream of events that every dialect
//! is translated from.

mod json;
pub mod scores;
mod update;
mod usage;

use std::sync::Arc;

pub use json::{Json, Output, With};
use plateau_models::TokenId;
use plateau_models::chat::{Piece, Reader};
use scores::{Logprobs, Score, Scores};
pub use update::{End, TokenEvent, Update};
pub use usage::{Times, Usage};

use super::budget::Lease;
use super::error::ApiError;
use super::query::Query;
use super::query::tools::ClientTool;
use super::setup::Setup;
use plateau_engine::Finish;

/// Text is kept in strings that may be half empty, and copied once or twice on its way into a reply.
const TEXT_COPIES: usize = 4;
/// A part, and its share of a reply's structure.
const PART_BYTES: usize = 2 << 10;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Content,
    /// To this tool. The text is its arguments, as JSON.
    Call(ClientTool),
}

pub struct Part {
    pub kind: Kind,
    pub id: String,
    pub text: String,
}

/// What happens to one choice. Numbers are those of its parts.
pub enum Event {
    /// Nothing has happened for a while, and a client would take a silent stream for a dead one.
    Waiting,
    /// So many tokens of its prompt have been read.
    Progress(usize),
    /// Its prompt has been read, and its first token has come.
    Began,
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
    Ended,
}

#[derive(Default)]
pub struct Choice {
    pub parts: Vec<Part>,
    /// Those generated. The first `sent_tokens` have been streamed.
    pub tokens: Vec<TokenId>,
    sent_tokens: usize,
    pub embedding: Box<[f32]>,
    pub end: Option<End>,
    pub usage: Usage,
    /// How many had been generated when its thinking last grew.
    pub reasoning_tokens: usize,
    reader: Option<Reader>,
    scores: Scores,
    has_news: bool,
}

pub struct Answer {
    pub id: String,
    pub created: u64,
    pub query: Arc<Query>,
    pub setup: Arc<Setup>,
    pub lease: Arc<Lease>,
    pub choices: Vec<Choice>,
    unfinished: usize,
}

pub fn unix_time() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub fn random_id() -> String {
    format!("{:024x}", fastrand::u128(..) >> 32)
}

impl Answer {
    /// Fails if what is certain to be needed for it cannot be had.
    pub fn new(
        id: String,
        query: Arc<Query>,
        setup: Arc<Setup>,
        lease: Arc<Lease>,
    ) -> Result<Self, ApiError> {
        lease.promise((0..query.choices()).map(|choice| foreseen_bytes(&query, choice, &setup)).sum())?;
        let choice = |index| Choice {
            reader: query.reader(),
            usage: Usage { prompt_tokens: query.prompt(index).len(), ..Usage::default() },
            ..Choice::default()
        };
        let (choices, unfinished) = ((0..query.choices()).map(choice).collect(), query.choices());
        Ok(Self { id, created: unix_time(), query, setup, lease, choices, unfinished })
    }

    pub fn is_complete(&self) -> bool {
        self.unfinished == 0
    }

    /// A prompt counts once, however many choices it has.
    pub fn usage(&self) -> Usage {
        let usage = |(index, choice): (usize, &Choice)| match index % self.query.choices_per_prompt {
            0 => choice.usage,
            _ => Usage { prompt_tokens: 0, cached_tokens: 0, ..choice.usage },
        };
        self.choices.iter().enumerate().map(usage).fold(Usage::default(), Usage::and)
    }

    /// llama-server's `prompt_progress`.
    pub fn progress(&self, choice: usize, done_tokens: usize) -> serde_json::Value {
        let Usage { prompt_tokens, cached_tokens, times, .. } = self.choices[choice].usage;
        let time_ms = times.prompt.as_millis() as u64;
        serde_json::json!({"total": prompt_tokens, "cache": cached_tokens, "processed": done_tokens, "time_ms": time_ms})
    }

    pub fn stop_string(&self, choice: usize) -> Option<&str> {
        Some(&self.query.common.stop[self.choices[choice].end?.stop_index?])
    }

    pub fn add(&mut self, update: Update) -> Result<Vec<Event>, ApiError> {
        self.lease.give_back(update.bytes());
        self.unfinished -= usize::from(update.is_last());
        let Update { choice: index, token_event, cached_tokens, times } = update;
        let is_first = !matches!(token_event, TokenEvent::Progress(_))
            && !std::mem::replace(&mut self.choices[index].has_news, true);
        if is_first && self.query.common.score_prompt {
            self.begin_scoring(index)?;
        }
        let choice = &mut self.choices[index];
        choice.usage = Usage { cached_tokens, times, ..choice.usage };
        match token_event {
            TokenEvent::Progress(tokens) => return Ok(vec![Event::Progress(tokens)]),
            TokenEvent::Embedding(values) => {
                self.lease.spend(size_of_val(&*values)).map(|()| choice.embedding = values)?
            }
            TokenEvent::Scored(token, logprobs) => self.score(index, token, Some(logprobs))?,
            TokenEvent::Generated { token, text, logprobs, end } => {
                return self.add_token(index, token, &text, logprobs, end);
            }
        }
        Ok(Vec::new())
    }

    /// Drops the tokens and scores of a choice that a stream has just sent.
    pub fn mark_sent(&mut self, index: usize) {
        let choice = &mut self.choices[index];
        choice.sent_tokens = choice.tokens.len();
        self.lease.give_back(choice.scores.forget_certain() * Score::bytes(self.query.logprobs.unwrap_or(0)));
    }

    /// The tokens of a prompt that an echo shows: all but a BOS that the tokenizer added.
    fn echoed(&self, index: usize) -> &[TokenId] {
        let (prompt, tokenizer) = (self.query.prompt(index), &self.setup.tokenizer);
        &prompt[usize::from(prompt.first().copied() == tokenizer.bos() && tokenizer.adds_bos())..]
    }

    fn begin_scoring(&mut self, index: usize) -> Result<(), ApiError> {
        let (prompt, shown, mut scores) = (self.query.prompt(index), self.echoed(index), Scores::default());
        let hidden = std::iter::repeat_n(&[][..], prompt.len() - shown.len());
        self.lease.spend(prompt.len() * 2 * size_of::<usize>())?;
        scores.expect_echo(hidden.chain(self.setup.tokenizer.decode_each(shown)));
        self.choices[index].scores = scores;
        self.score(index, self.query.prompt(index)[0], None)
    }

    fn score(&mut self, index: usize, token: TokenId, logprobs: Option<Logprobs>) -> Result<(), ApiError> {
        self.lease.spend(Score::bytes(self.query.logprobs.unwrap_or(0)))?;
        let (tokenizer, is_spelled) = (&self.setup.tokenizer, self.query.common.spelled.contains(&token));
        let piece = if is_spelled { tokenizer.spelling(token) } else { tokenizer.piece(token) };
        self.choices[index].scores.add(token, piece, logprobs);
        Ok(())
    }

    fn add_token(
        &mut self,
        index: usize,
        token: TokenId,
        text: &str,
        logprobs: Option<Logprobs>,
        mut end: Option<End>,
    ) -> Result<Vec<Event>, ApiError> {
        let (mut events, mut all_text) = (Vec::new(), String::new());
        if self.choices[index].tokens.is_empty() {
            events.push(Event::Began);
            all_text.extend(self.query.echo.then(|| self.setup.tokenizer.decode(self.echoed(index))));
        }
        if self.query.common.max_tokens == 0 {
            end = Some(End { finish: Finish::Length, stop_index: None });
        } else {
            logprobs.map_or(Ok(()), |logprobs| self.score(index, token, Some(logprobs)))?;
            all_text.push_str(text);
            self.choices[index].tokens.push(token);
            self.choices[index].usage.generated_tokens += 1;
        }
        let choice = &mut self.choices[index];
        let old_parts = choice.parts.len();
        choice.add_text(&all_text, end, &self.query.client_tools, &mut events);
        let new_parts = choice.parts.len() - old_parts;
        self.lease.spend(TEXT_COPIES * all_text.len() + 2 * size_of::<TokenId>() + new_parts * PART_BYTES)?;
        Ok(events)
    }
}

/// What a choice is known to need. How much text it will generate is not known.
fn foreseen_bytes(query: &Query, choice: usize, setup: &Setup) -> usize {
    if query.common.embed.is_some() {
        // Four bytes to keep a value, and up to fourteen to write it.
        return 18 * setup.embedding_len;
    }
    let echoed = if query.echo { query.prompt(choice) } else { &[] };
    let text: usize = echoed.iter().map(|token| setup.tokenizer.spelling(*token).len()).sum();
    let is_kept_whole = !query.is_stream && query.common.max_tokens != usize::MAX;
    let scored = echoed.len() + if is_kept_whole { query.max_tokens(choice) } else { 0 };
    TEXT_COPIES * text
        + query.logprobs.map_or(0, |count| scored * (Score::bytes(count) + Score::written_bytes(count)))
}

impl Choice {
    fn add_text(&mut self, text: &str, end: Option<End>, tools: &[ClientTool], events: &mut Vec<Event>) {
        self.scores.confirm(text.len());
        let mut pieces = Vec::new();
        match &mut self.reader {
            Some(reader) => {
                pieces = reader.push(text);
                end.iter().flat_map(|_| reader.finish()).for_each(|piece| piece.append_to(&mut pieces));
            }
            None => Piece::Content(text.into()).append_to(&mut pieces),
        }
        pieces.into_iter().for_each(|piece| self.add_piece(piece, tools, events));
        if let Some(End { finish, .. }) = end {
            if finish != Finish::StopString {
                self.scores.confirm_all();
            }
            self.end = end;
            events
                .extend(self.parts.len().checked_sub(1).map(Event::Closed).into_iter().chain([Event::Ended]));
        }
    }

    fn add_piece(&mut self, piece: Piece, tools: &[ClientTool], events: &mut Vec<Event>) {
        let unless_open =
            |kind| Some(kind).filter(|kind| self.parts.last().is_none_or(|last| last.kind != *kind));
        let (opened, text) = match piece {
            Piece::Reasoning(text) => (unless_open(Kind::Reasoning), text),
            Piece::Content(text) => (unless_open(Kind::Content), text),
            Piece::Call(name) => (Some(Kind::Call(ClientTool::called(&name, tools))), String::new()),
            Piece::Arguments(text) => (None, text),
        };
        if let Some(kind) = opened {
            events.extend(self.parts.len().checked_sub(1).map(Event::Closed));
            events.push(Event::Opened(self.parts.len()));
            self.parts.push(Part { kind, id: random_id(), text: String::new() });
        }
        if !text.is_empty() {
            let last = self.parts.len() - 1;
            self.parts[last].text.push_str(&text);
            if self.parts[last].kind == Kind::Reasoning {
                self.reasoning_tokens = self.tokens.len();
            }
            events.push(Event::Grew(last, text));
        }
    }

    /// The text of all parts of one kind.
    pub fn text(&self, kind: &Kind) -> String {
        self.parts.iter().filter(|part| part.kind == *kind).map(|part| part.text.as_str()).collect()
    }

    /// Each call, with its tool.
    pub fn calls(&self) -> impl Iterator<Item = (&ClientTool, &Part)> {
        self.parts.iter().filter_map(|part| Some((part.tool()?, part)))
    }

    pub fn is_cut_short(&self) -> bool {
        self.end.is_some_and(|end| end.finish == Finish::Length)
    }

    /// Those that are certain, and that no stream has sent yet.
    pub fn scores(&self) -> &[Score] {
        self.scores.certain()
    }

    pub fn unsent_tokens(&self) -> &[TokenId] {
        &self.tokens[self.sent_tokens..]
    }
}

impl Part {
    pub fn tool(&self) -> Option<&ClientTool> {
        if let Kind::Call(tool) = &self.kind { Some(tool) } else { None }
    }
}
