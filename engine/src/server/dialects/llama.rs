//! llama-server's own `/completion` and `/props`.

use serde_json::{Value, json};

use super::{Dialect, chat, completions};
use crate::server::answer::{Answer, Event, Json, Kind, Output, With, scores};
use crate::server::error::ApiError;
use crate::server::query::{Draft, Fields};
use crate::server::setup::Setup;
use crate::{Finish, Sampling};

struct Completion {
    returns_tokens: bool,
}

pub fn read(fields: &Fields, setup: &Setup) -> Result<(Draft, Box<dyn Dialect>), ApiError> {
    fields.refuse(&[("response_fields", "[]"), ("image_data", "[]")])?;
    let mut draft = Draft::new(fields, setup, &["n_predict", "max_completion_tokens", "max_tokens"], None)?;
    draft.query.logprobs = chat::logprobs(fields)?;
    completions::set_prompts(&mut draft, fields, setup)?;
    Ok((draft, Box::new(Completion { returns_tokens: fields.flag("return_tokens")?.unwrap_or(false) })))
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
