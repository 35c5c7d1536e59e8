//! OpenAI's `/v1/completions`.

use serde_json::{Value, json};

use super::openai::{Envelope, finish_reason};
use super::{Dialect, chat};
use crate::answer::{Answer, Event, Json, Kind, Output, With, scores};
use crate::error::ApiError;
use crate::query::infill::Gap;
use crate::query::{Draft, Fields, MAX_CHOICES, choices_per_prompt, prompt};
use crate::setup::Setup;

/// OpenAI's default. A chat goes on until it ends or the context is full.
const USUAL_TOKENS: usize = 16;

struct Completions(Envelope);

pub fn read(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    let mut draft = Draft::new(fields, setup, &chat::LIMITS, Some(USUAL_TOKENS))?;
    draft.query.echo = fields.flag("echo")?.unwrap_or(false);
    draft.query.logprobs = chat::logprobs(fields)?;
    match fields.text("suffix")? {
        Some(after) => {
            fields.refuse(&[("echo", "[false]")])?;
            let before = fields.get("prompt", "text where there is a suffix")?.unwrap_or_default();
            set_gap(&mut draft, "suffix", &Gap { before, after, others: Vec::new() }, fields, setup)?;
        }
        None => set_prompts(&mut draft, fields, setup)?,
    }
    Ok((draft, Box::new(Completions(Envelope::new("cmpl", "text_completion", fields)?))))
}

/// For any endpoint that continues `prompt` as it is.
pub(super) fn set_prompts(draft: &mut Draft, fields: &Fields, setup: &Setup) -> Result<(), ApiError> {
    fields.refuse(&[("suffix", "[]")])?;
    set_answers(draft, fields)?;
    let query = &mut draft.query;
    query.prompts = prompt::prompts(fields, "prompt", MAX_CHOICES / query.choices_per_prompt, setup)?;
    Ok(())
}

/// For any that fills a gap, which `field` has asked for.
pub(super) fn set_gap(
    draft: &mut Draft,
    field: &'static str,
    gap: &Gap,
    fields: &Fields,
    setup: &Setup,
) -> Result<(), ApiError> {
    set_answers(draft, fields)?;
    draft.query.prompts = vec![gap.prompt(field, draft.query.common.max_tokens, fields, setup)?];
    Ok(())
}

fn set_answers(draft: &mut Draft, fields: &Fields) -> Result<(), ApiError> {
    fields.refuse(&[("tools", "[]"), ("functions", "[]"), ("documents", "[]")])?;
    draft.query.choices_per_prompt = choices_per_prompt(fields)?;
    draft.set_format(chat::response_format(fields)?)
}

fn choice<'a>(answer: &'a Answer, index: usize, text: String, reason: Option<&str>) -> Json<'a> {
    let logprobs = answer
        .query
        .logprobs
        .map(|_| scores::columns(answer.choices[index].scores(), &answer.setup.tokenizer));
    json!({"index": index, "text": text, "finish_reason": reason})
        .with("logprobs", logprobs.unwrap_or(Value::Null.into()))
}

impl Dialect for Completions {
    fn whole<'a>(&'a self, answer: &'a Answer) -> Json<'a> {
        let choices = answer.choices.iter().enumerate();
        let choices = choices
            .map(|(index, own)| choice(answer, index, own.text(&Kind::Content), Some(finish_reason(own))));
        self.0.whole(answer, choices.collect())
    }

    fn stream(&self, answer: &mut Answer, index: usize, event: Event, out: &mut Output) {
        let mut send = |answer: &mut Answer, text| {
            out.data(self.0.chunk(answer, choice(answer, index, text, None)));
            answer.mark_sent(index);
        };
        match event {
            Event::Waiting => send(answer, String::new()),
            Event::Progress(tokens) => {
                let chunk =
                    self.0.chunk(answer, json!({"index": index, "text": "", "finish_reason": null}).into());
                out.data(chunk.with("prompt_progress", answer.progress(index, tokens)));
            }
            Event::Grew(_, text) => send(answer, text),
            Event::Ended => {
                if !answer.choices[index].scores().is_empty() {
                    send(answer, String::new());
                }
                let reason = finish_reason(&answer.choices[index]);
                self.0.end_choice(answer, choice(answer, index, String::new(), Some(reason)), out);
            }
            _ => {}
        }
    }
}
