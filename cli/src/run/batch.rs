//! `plateau run --batch`: a JSON Lines file of prompts, answered several at a time.
//!
//! Answers are written in the prompts' order, a line each, so the lines of an earlier run's file say where to resume.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use plateau_models::{Message, TokenId, read_text};
use serde_json::{Value, json};

use super::answerer::{Answerer, Written};
use plateau_engine::Finish;

/// How far answers may run ahead of one that is slow, for each sequence. They are lost if the run is killed.
const AHEAD_PER_SEQUENCE: usize = 16;

pub(super) struct Prompt {
    /// Its line in the file, from 1.
    pub line: usize,
    /// The line's JSON, which its answer repeats.
    given: Value,
    pub messages: Vec<Message>,
}

/// A line is a JSON string, or an object with `prompt` or `messages`.
pub(super) fn read_prompts(path: &Path) -> Result<Vec<Prompt>> {
    let text = read_text(path)?.replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r'])).filter(|(_, text)| !text.trim().is_empty());
    let prompt = |(line, text): (usize, &str)| {
        let parse = || {
            let given: Value = serde_json::from_str(text).context("it is not JSON")?;
            anyhow::Ok(Prompt { line, messages: messages_of(&given)?, given })
        };
        parse().with_context(|| format!("{}, line {line}", path.display()))
    };
    let prompts: Vec<Prompt> = lines.map(prompt).collect::<Result<_>>()?;
    ensure!(!prompts.is_empty(), "{} has no prompts", path.display());
    Ok(prompts)
}

fn messages_of(given: &Value) -> Result<Vec<Message>> {
    let message = |message: &Value| match (message["role"].as_str(), message["content"].as_str()) {
        (Some(role @ ("system" | "user" | "assistant")), Some(content)) => Ok(Message::new(role, content)),
        _ => bail!("each message must have the role system, user or assistant, and text as its content"),
    };
    match (given.as_str().or(given["prompt"].as_str()), given["messages"].as_array()) {
        (Some(""), _) => bail!("the prompt is empty"),
        (Some(text), None) => Ok(vec![Message::new("user", text)]),
        (None, Some(messages)) if !messages.is_empty() => messages.iter().map(message).collect(),
        _ => bail!("it must be a string, or an object with either \"prompt\" or \"messages\""),
    }
}

/// Opens the file for answers, and gives how many it has. A last line that was cut short is removed.
pub(super) fn resume(path: &Path, prompts: &[Prompt]) -> Result<(File, usize)> {
    let unusable = || format!("cannot use {}", path.display());
    let file = File::options().create(true).append(true).open(path).with_context(unusable)?;
    if !file.metadata()?.is_file() {
        return Ok((file, 0));
    }
    ensure!(file.try_lock().is_ok(), "another run is writing to {}", path.display());
    let bytes = std::fs::read(path).with_context(unusable)?;
    let (mut whole_bytes, mut count) = (0, 0);
    for line in bytes.split_inclusive(|byte| *byte == b'\n') {
        let start = prompts.get(count).map(start_of_answer).unwrap_or_default();
        let is_whole = line.ends_with(b"\n");
        ensure!(
            !start.is_empty()
                && (line.starts_with(start.as_bytes()) || !is_whole && start.as_bytes().starts_with(line)),
            "line {} of {} is not the answer to that prompt; give --out a new file, or the prompts that it was begun with",
            count + 1,
            path.display()
        );
        if is_whole {
            (whole_bytes, count) = (whole_bytes + line.len(), count + 1);
        }
    }
    file.set_len(whole_bytes as u64).with_context(unusable)?;
    Ok((file, count))
}

fn start_of_answer(prompt: &Prompt) -> String {
    format!("{{\"input\":{},", prompt.given)
}

fn answer_line(prompt: &Prompt, prompt_tokens: usize, written: &Written) -> String {
    let answer = json!({
        "input": prompt.given,
        "text": written.text,
        "finish_reason": if written.finish == Some(Finish::Length) { "length" } else { "stop" },
        "prompt_tokens": prompt_tokens,
        "generated_tokens": written.tokens,
    });
    format!("{answer}\n")
}

/// Answers the prompts from `done` on. `encoded` has the tokens of those.
pub(super) fn answer(
    answerer: &mut Answerer,
    (prompts, done): (&[Prompt], usize),
    encoded: Vec<Vec<TokenId>>,
    out: &mut dyn Write,
) -> Result<()> {
    let (sequences, mut unsent) = (answerer.sequences(), (done..).zip(encoded).peekable());
    let (mut running, mut finished, mut next) = (BTreeMap::new(), BTreeMap::new(), done);
    let mut progress = Progress::new(prompts.len(), done);
    while next < prompts.len() {
        while running.len() < sequences
            && let Some((index, tokens)) =
                unsent.next_if(|(index, _)| *index < next + AHEAD_PER_SEQUENCE * sequences)
        {
            let length = tokens.len();
            running.insert(answerer.submit(tokens, index as u64)?, (index, length));
        }
        for (id, written) in answerer.step(|_| Ok(()))? {
            let (index, length) = running.remove(&id).expect("it was submitted");
            progress.tokens += written.tokens;
            finished.insert(index, answer_line(&prompts[index], length, &written));
        }
        while let Some(line) = finished.remove(&next) {
            out.write_all(line.as_bytes()).and_then(|()| out.flush()).context("cannot write an answer")?;
            next += 1;
        }
        progress.show(next);
    }
    Ok(())
}

struct Progress {
    total: usize,
    resumed: usize,
    tokens: usize,
    began: Instant,
    shown: Instant,
    /// Whether each line replaces the last.
    is_in_place: bool,
}

impl Progress {
    fn new(total: usize, resumed: usize) -> Self {
        let (began, is_in_place) = (Instant::now(), io::stderr().is_terminal());
        Self { total, resumed, tokens: 0, began, shown: began, is_in_place }
    }

    fn show(&mut self, done: usize) {
        let interval = Duration::from_millis(if self.is_in_place { 200 } else { 10_000 });
        if self.shown.elapsed() < interval && done < self.total {
            return;
        }
        let seconds = self.began.elapsed().as_secs_f64();
        let mut line =
            format!("{done} of {} answered, {:.0} tokens/s", self.total, self.tokens as f64 / seconds);
        if (self.resumed + 1..self.total).contains(&done) {
            line += &format!(
                ", about {:.0} s left",
                seconds * (self.total - done) as f64 / (done - self.resumed) as f64
            );
        }
        // The cursor goes back to the start, so that an answer on the same terminal overwrites it.
        let end = if self.is_in_place && done < self.total { "\x1b[K\r" } else { "\n" };
        eprint!("{}{line}{end}", if self.is_in_place { "\x1b[K" } else { "" });
        self.shown = Instant::now();
    }
}
