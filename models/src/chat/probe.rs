//! Finds out by trial how a template writes calls and thinking, and what it cannot show.
//!
//! Templates refuse what they do not know, or drop it in silence, so nothing but their output can tell.

use std::sync::Arc;

use serde_json::{Value, json};

use super::conversation::{Conversation, Message, Tool, ToolCall};
use super::formats::{CALL_FORMATS, CallFormat, FALLBACK, THINK_TAGS, THINKING_FORMATS};
use super::markup::{Markup, Thought};
use super::reader::{Piece, Reader};
use super::rewrites::{Rewrite, Rewrites, SHORT_ID_LEN};
use super::signature::Signature;

/// Each rewrite, with the conversations that call for it if the template fails to show one of them after the
/// rewrites above it. See [`conversation`] for the letters.
const TRIALS: [(Rewrite, &[&str]); 12] = [
    (Rewrite::SystemAsUser, &["su"]),
    (Rewrite::MergeFirstSystemMessages, &["ssu"]),
    (Rewrite::MergeUserMessages, &["uu"]),
    (Rewrite::MergeAssistantMessages, &["uaau"]),
    (Rewrite::BeginWithUser, &["sau"]),
    (Rewrite::ResultsAsUser, &["ucr", "ucrau"]),
    (Rewrite::SystemAsUserBeforeResult, &["sucr"]),
    (Rewrite::FoldLaterSystemMessages, &["suasu", "ucrs"]),
    (Rewrite::MergeAssistantMessages, &["uacr"]),
    (Rewrite::AnswerResults, &["ucru"]),
    (Rewrite::OneCallAtATime, &["uCrr"]),
    (Rewrite::InsertTextBeforeCalls, &["uxr", "uXr", "uxrau"]),
];

/// Renders a conversation after these rewrites. `None` if the template fails.
pub(super) type Render<'a> = &'a dyn Fn(Conversation, &Rewrites, &Markup) -> Option<String>;

pub(super) fn probe(source: &str, render: Render) -> (Markup, Rewrites) {
    let (mut rewrites, unknown) = (Rewrites::default(), Markup::new(&FALLBACK, &THINK_TAGS, false));
    if render(conversation("uau").0, &rewrites, &unknown).is_none() {
        rewrites.0.push(Rewrite::EmptyThinking);
    }
    let with_thinking = render(conversation("uXr").0, &rewrites, &unknown).unwrap_or_default();
    let has = |sign: &str| source.contains(sign) || with_thinking.contains(sign);
    let thinking = THINKING_FORMATS.iter().chain([&THINK_TAGS]).find(|format| has(format.sign));
    let markup = |calls| Markup::new(calls, thinking.unwrap_or(&THINK_TAGS), thinking.is_some());

    let with_call = render(conversation("ucr").0, &rewrites, &unknown).unwrap_or_default();
    let rendered = format_of(&with_call, &markup);
    let unescaped = source.replace('\\', "");
    let is_asked_for = |format: &&CallFormat| {
        !format.signs.is_empty() && format.signs.iter().all(|sign| unescaped.contains(sign))
    };
    let markup = markup(rendered.or(CALL_FORMATS.iter().find(is_asked_for)).unwrap_or(&FALLBACK));

    let is_fallback = *markup.calls == FALLBACK;
    let shows = |letters: &str, rewrites: &Rewrites| {
        let (conversation, texts) = conversation(letters);
        render(conversation, rewrites, &markup).is_some_and(|prompt| has_in_order(&prompt, &texts))
    };
    let offer = Conversation { tools: vec![tool()], ..conversation("u").0 };
    let shows_tools = render(offer, &rewrites, &markup).is_some_and(|prompt| prompt.contains(TOOL));
    let known = [
        (Rewrite::ShortIds, markup.calls.opener() == "[TOOL_CALLS]"),
        (Rewrite::DescribeTools, is_fallback || !shows_tools),
        (Rewrite::CallsAsText, rendered.is_none()),
        (Rewrite::ResultsAsUser, is_fallback),
    ];
    rewrites.0.extend(known.into_iter().filter(|(_, is_needed)| *is_needed).map(|(rewrite, _)| rewrite));
    for (rewrite, trials) in TRIALS {
        if !trials.iter().all(|letters| shows(letters, &rewrites)) {
            rewrites.0.push(rewrite);
        }
    }

    let shows_thinking = |rewrites: &Rewrites| {
        render(conversation("uXr").0, rewrites, &markup).is_some_and(|prompt| prompt.contains(THINKING))
    };
    let as_part = Rewrites([&rewrites.0[..], &[Rewrite::ThinkingAsPart]].concat());
    // A template that knows nothing of parts may print the whole list.
    let knows_parts = source.contains(markup.thinking.close) && shows_thinking(&as_part);
    let rewrites =
        if !shows_thinking(&rewrites) && knows_parts && shows("uXr", &as_part) { as_part } else { rewrites };
    (markup, rewrites)
}

const TOOL: &str = "probed_tool";
const THINKING: &str = "probed_thinking";

fn tool() -> Tool {
    let parameters = json!({"type": "object", "properties": {"key": {"type": "string", "description": "a"}}, "required": ["key"]});
    Tool { name: TOOL.into(), description: "a".into(), parameters }
}

/// A message for each letter: `s`ystem, `u`ser, `a`ssistant, a `c`all, two `C`alls, a call with te`x`t beside it, one
/// with te`X`t and thinking, and a `r`esult. Also returns the texts that a prompt must have, in groups that must come
/// in this order.
fn conversation(letters: &str) -> (Conversation, Vec<Vec<String>>) {
    let (mut messages, mut groups, mut unanswered) = (Vec::new(), Vec::<Vec<String>>::new(), Vec::new());
    for (index, letter) in letters.char_indices() {
        let (text, mut texts) = (format!("probed_text_{index}"), Vec::new());
        let role = match letter {
            's' => "system",
            'u' => "user",
            'r' => "tool",
            _ => "assistant",
        };
        let mut message = Message::new(role, if "cC".contains(letter) { "" } else { &text });
        for number in 0..usize::from("cCxX".contains(letter)) + usize::from(letter == 'C') {
            let (id, value) = (format!("{number:0SHORT_ID_LEN$}"), format!("probed_value_{number}"));
            message.tool_calls.push(ToolCall {
                id: id.clone(),
                name: TOOL.into(),
                arguments: json!({"key": value}),
            });
            unanswered.insert(0, id);
            texts.push(value);
        }
        message.reasoning = (letter == 'X').then(|| THINKING.into());
        message.tool_call_id = unanswered.pop_if(|_| letter == 'r');
        texts.extend(Some(text).filter(|text| *text == message.content));
        // Templates move the first system messages about, and may put a result right after its call.
        match groups
            .last_mut()
            .filter(|_| letter == 'r' || letters[..index].chars().all(|other| other == 's'))
        {
            Some(last) => last.append(&mut texts),
            None => groups.push(texts),
        }
        messages.push(message);
    }
    let tools = Vec::from_iter(letters.contains('r').then(tool));
    (Conversation { messages, tools, ..Conversation::default() }, groups)
}

fn has_in_order(prompt: &str, groups: &[Vec<String>]) -> bool {
    let places = |group: &Vec<String>| group.iter().map(|text| prompt.find(text)).collect::<Option<Vec<_>>>();
    let firsts = groups.iter().map(|group| places(group)?.into_iter().min());
    firsts.collect::<Option<Vec<_>>>().is_some_and(|firsts| firsts.is_sorted())
}

/// The format that reads the call of the conversation `ucr` back from its prompt. Of several, the one that also writes
/// it the same way.
fn format_of(prompt: &str, markup: &dyn Fn(&'static CallFormat) -> Markup) -> Option<&'static CallFormat> {
    let (Conversation { messages, .. }, texts) = conversation("ucr");
    let (calls, answer) = (&messages[1].tool_calls, prompt.split_once(&texts[0][0])?.1);
    let reads_back = |format: &'static CallFormat| {
        let mut reader =
            Reader::new(Arc::new(markup(format)), Thought::Over, [Signature::of(&tool())].into());
        let mut pieces = reader.push(answer);
        reader.finish().into_iter().for_each(|piece| piece.append_to(&mut pieces));
        pieces.windows(2).any(|pair| match pair {
            [Piece::Call(name), Piece::Arguments(text)] => {
                name == TOOL
                    && serde_json::from_str::<Value>(text).is_ok_and(|value| value == calls[0].arguments)
            }
            _ => false,
        })
    };
    // A reader is lenient, so the format's own opener must be there too.
    let fits = |format: &&'static CallFormat| match format.is_unmarked() {
        true => answer.contains(&format.write(calls)),
        false => answer.contains(format.opener()) && reads_back(format),
    };
    let likeness = |format: &&CallFormat| {
        [&format.write(calls), format.begin].map(|text| Some(text.len()).filter(|_| answer.contains(text)))
    };
    CALL_FORMATS.iter().rev().filter(fits).max_by_key(likeness)
}
