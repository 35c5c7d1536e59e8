//! llama-server's own `/completion`, `/infill` and `/props`.

use serde_json::{Value, json};

use super::{Dialect, chat, completions};
use crate::answer::{Answer, Event, Json, Kind, Output, With, scores};
use crate::error::ApiError;
use crate::query::infill::Gap;
use crate::query::{Draft, Fields};
use crate::setup::Setup;
use plateau_engine::{Finish, Sampling};

struct Completion {
    returns_tokens: bool,
    /// If there are any, a result has only these members. A name such as `timings/prompt_n` reaches into an object.
    response_fields: Vec<String>,
}

pub fn read(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    let (mut draft, dialect) = read_settings(fields, setup)?;
    completions::set_prompts(&mut draft, fields, setup)?;
    Ok((draft, dialect))
}

/// `prompt` is the start of the line that is being completed.
pub fn read_infill(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    let (mut draft, dialect) = read_settings(fields, setup)?;
    let required =
        |name| fields.get::<String>(name, "text")?.ok_or_else(|| ApiError::field(name, "is required"));
    let before = required("input_prefix")? + &fields.text("prompt")?.unwrap_or_default();
    let gap = Gap { before, after: required("input_suffix")?, others: fields.list("input_extra")? };
    completions::set_gap(&mut draft, "input_prefix", &gap, fields, setup)?;
    Ok((draft, dialect))
}

fn read_settings(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    const MAX_RESPONSE_FIELDS: usize = 64;
    fields.refuse(&[("image_data", "[]")])?;
    let mut draft = Draft::new(fields, setup, &["n_predict", "max_completion_tokens", "max_tokens"], None)?;
    draft.query.logprobs = chat::logprobs(fields)?;
    let mut response_fields: Vec<String> =
        fields.get("response_fields", "a list of names")?.unwrap_or_default();
    response_fields.sort_unstable();
    response_fields.dedup();
    if response_fields.len() > MAX_RESPONSE_FIELDS {
        return Err(ApiError::field("response_fields", format!("may have {MAX_RESPONSE_FIELDS} names")));
    }
    draft.query.dialect_bytes = response_fields.iter().map(|name| name.len() + size_of::<String>()).sum();
    let returns_tokens = fields.flag("return_tokens")?.unwrap_or(false);
    Ok((draft, Box::new(Completion { returns_tokens, response_fields })))
}

fn settings(sampling: &Sampling, seed: Option<u64>, max_tokens: Option<usize>) -> Value {
    let max_tokens = max_tokens.map_or(json!(-1), Value::from);
    json!({
        "seed": seed.unwrap_or(u32::MAX.into()),
        "n_predict": max_tokens,
        "max_tokens": max_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repeat_penalty,
        "repeat_last_n": i64::try_from(sampling.repeat_window).unwrap_or(-1),
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
    })
}

pub fn props(setup: &Setup, slots: usize) -> Value {
    let (defaults, tokenizer) = (&setup.defaults, &setup.tokenizer);
    json!({
        "default_generation_settings": {"n_ctx": setup.limit, "params": settings(&defaults.sampling, defaults.seed, defaults.max_tokens)},
        "total_slots": slots,
        "model_alias": setup.name,
        "model_path": setup.file_name,
        "modalities": {"vision": false, "audio": false},
        "chat_template": setup.template.source(),
        "bos_token": tokenizer.decode(tokenizer.bos().as_slice()),
        "eos_token": tokenizer.decode(&tokenizer.ends()[..tokenizer.ends().len().min(1)]),
        "build_info": concat!("plateau-", env!("CARGO_PKG_VERSION")),
    })
}

/// `head`, with the log-probabilities that have yet to be sent, if there are any.
fn scored<'a>(head: Json<'a>, answer: &'a Answer, index: usize) -> Json<'a> {
    match answer.choices[index].scores() {
        [] => head,
        unsent => head.with("completion_probabilities", scores::entries(unsent, &answer.setup.tokenizer)),
    }
}

impl Completion {
    /// A choice's whole result, or the last event of its stream.
    fn result<'a>(&self, answer: &'a Answer, index: usize) -> Json<'a> {
        let (choice, query) = (&answer.choices[index], &answer.query);
        let (text, usage, common) = (choice.text(&Kind::Content), choice.usage, &query.common);
        let biases =
            Json::each(&common.sampling.logit_bias, |(token, bias)| json!({"token": token, "bias": bias}));
        let limit = Some(common.max_tokens).filter(|limit| *limit != usize::MAX);
        let settings =
            settings(&common.sampling, Some(common.sampling.seed), limit).with("logit_bias", biases);
        let tokens = if self.returns_tokens { choice.unsent_tokens() } else { &[] };
        let head = json!({
            "index": index,
            "content": if query.is_stream { "" } else { &text },
            "stop": true,
            "model": answer.setup.name,
            "tokens_predicted": usage.generated_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "prompt": answer.setup.tokenizer.decode(query.prompt(index)),
            "has_new_line": text.contains('\n'),
            "truncated": choice.is_cut_short() && query.max_tokens(index) < common.max_tokens,
            "stop_type": choice.end.map(|end| match end.finish {
                Finish::EndToken => "eos",
                Finish::StopString => "word",
                Finish::Length => "limit",
            }),
            "stopping_word": answer.stop_string(index).unwrap_or_default(),
            "timings": usage.as_timings(),
        });
        if !self.response_fields.is_empty() {
            let member = |name: &String| Some((name.clone(), head.pointer(&format!("/{name}"))?.clone()));
            let members = Json::from(Value::from_iter(self.response_fields.iter().filter_map(member)));
            let is_asked_for = |name: &str| self.response_fields.iter().any(|asked| asked == name);
            let members = if is_asked_for("tokens") {
                members.with("tokens", Json::each(tokens, |token| json!(token)))
            } else {
                members
            };
            let members = if is_asked_for("generation_settings") {
                members.with("generation_settings", settings)
            } else {
                members
            };
            return if is_asked_for("completion_probabilities") {
                scored(members, answer, index)
            } else {
                members
            };
        }
        let head = head.with("tokens", Json::each(tokens, |token| json!(token)));
        scored(head.with("generation_settings", settings), answer, index)
    }
}

impl Dialect for Completion {
    fn whole<'a>(&'a self, answer: &'a Answer) -> Json<'a> {
        match answer.choices.len() {
            1 => self.result(answer, 0),
            count => Json::Each(count, Box::new(|index| self.result(answer, index))),
        }
    }

    fn stream(&self, answer: &mut Answer, index: usize, event: Event, out: &mut Output) {
        let mut send = |answer: &mut Answer, text: &str| {
            let choice = &answer.choices[index];
            let head = json!({
                "index": index, "content": text, "tokens": choice.unsent_tokens(), "stop": false,
                "tokens_predicted": choice.usage.generated_tokens, "tokens_evaluated": choice.usage.prompt_tokens,
            });
            out.data(scored(head.into(), answer, index));
            answer.mark_sent(index);
        };
        match event {
            Event::Waiting => send(answer, ""),
            Event::Progress(tokens) => {
                let progress = answer.progress(index, tokens);
                out.data(json!({"index": index, "content": "", "tokens": [], "stop": false, "prompt_progress": progress}));
            }
            Event::Grew(_, text) => send(answer, &text),
            Event::Ended => {
                if !answer.choices[index].unsent_tokens().is_empty() {
                    send(answer, "");
                }
                out.data(self.result(answer, index));
            }
            _ => {}
        }
    }
}
