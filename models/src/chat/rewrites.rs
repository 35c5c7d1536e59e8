//! Rewrites a conversation into one that a template can show, so that no text of it is refused or left out.
//!
//! Each rewrite changes a message only by what stands beside it, so a longer conversation still starts with the same
//! tokens, and the prefix cache has them.

use std::mem::take;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::conversation::{Conversation, Message, Tool, ToolCall};
use super::formats::{Arguments, FALLBACK};
use super::jinja::spaced_json;
use super::markup::Markup;

/// Mistral's templates refuse any other length of id.
pub(super) const SHORT_ID_LEN: usize = 9;
const PARAGRAPH: &str = "\n\n";
/// Around a number in a call's name, until [`Insertions::complete`] has found the call by it. Unicode reserves it for such
/// internal uses.
pub(super) const PLACEHOLDER: char = '\u{FDD1}';

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Rewrite {
    ShortIds,
    /// An assistant's message with no thinking gets an empty one.
    EmptyThinking,
    /// The tools are listed in the system message.
    DescribeTools,
    MergeFirstSystemMessages,
    /// A later system message joins the result before it, or else is the user's.
    FoldLaterSystemMessages,
    SystemAsUser,
    /// The same, where a result comes last.
    SystemAsUserBeforeResult,
    MergeUserMessages,
    MergeAssistantMessages,
    /// An empty message from the user comes before a first one from the assistant.
    BeginWithUser,
    /// An empty message from the assistant comes between a result and the user's next.
    AnswerResults,
    /// Each call gets a message of its own, followed by its result.
    OneCallAtATime,
    /// Calls are written into their message's text.
    CallsAsText,
    ResultsAsUser,
    /// The text beside a call is put before the call once the template has run.
    InsertTextBeforeCalls,
    /// Thinking is a part of the content, and not a field.
    ThinkingAsPart,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Rewrites(pub Vec<Rewrite>);

/// A conversation for the template, and the texts that are to be put into what the template makes of it.
pub(super) struct Fitted {
    pub conversation: Conversation,
    pub insertions: Insertions,
}

#[derive(Default)]
pub(super) struct Insertions(Vec<String>);

impl Rewrites {
    pub fn has(&self, rewrite: Rewrite) -> bool {
        self.0.contains(&rewrite)
    }

    pub fn apply(&self, mut conversation: Conversation, markup: &Markup) -> Fitted {
        let Conversation { messages, tools, .. } = &mut conversation;
        if self.has(Rewrite::DescribeTools) && !tools.is_empty() {
            describe_in_system_message(&take(tools), messages, markup);
        }
        self.place_system_messages(messages);
        if self.has(Rewrite::MergeAssistantMessages) {
            merge(messages, |first, next| first.is_plain_answer() && next.role == "assistant");
        }
        if self.has(Rewrite::OneCallAtATime) {
            *messages = one_call_at_a_time(take(messages));
        }
        messages.iter_mut().for_each(|message| self.fit_calls(message, markup));
        if self.has(Rewrite::ResultsAsUser) {
            give_to_user("tool", messages);
        }
        if self.has(Rewrite::MergeUserMessages) {
            merge(messages, |first, next| first.role == "user" && next.role == "user");
        }
        *messages = self.with_empty_turns(take(messages));
        if self.has(Rewrite::EmptyThinking) {
            let answers = messages.iter_mut().filter(|message| message.role == "assistant");
            answers.for_each(|message| _ = message.reasoning.get_or_insert_default());
        }
        let insertions = match self.has(Rewrite::InsertTextBeforeCalls) {
            true => Insertions::take_from(messages),
            false => Insertions::default(),
        };
        Fitted { conversation, insertions }
    }

    fn place_system_messages(&self, messages: &mut Vec<Message>) {
        let first_count = messages.iter().take_while(|message| message.role == "system").count();
        let mut later = messages.split_off(first_count);
        if self.has(Rewrite::MergeFirstSystemMessages) {
            merge(messages, |_, _| true);
        }
        if self.has(Rewrite::FoldLaterSystemMessages) {
            // As the user's it would end the tool loop, and templates would drop the thinking in it.
            merge(&mut later, |first, next| first.role == "tool" && next.role == "system");
            give_to_user("system", &mut later);
        }
        messages.append(&mut later);
        let ends_with_result = messages.last().is_some_and(|last| last.role == "tool");
        if self.has(Rewrite::SystemAsUser) || self.has(Rewrite::SystemAsUserBeforeResult) && ends_with_result
        {
            give_to_user("system", messages);
        }
    }

    fn fit_calls(&self, message: &mut Message, markup: &Markup) {
        if self.has(Rewrite::ShortIds) {
            let ids = message.tool_calls.iter_mut().map(|call| &mut call.id);
            ids.chain(&mut message.tool_call_id).for_each(shorten_id);
        }
        if let Arguments::Pairs(_) = markup.calls.arguments {
            // A call that was cut short has text that is no JSON.
            for call in message.tool_calls.iter_mut().filter(|call| !call.arguments.is_object()) {
                call.arguments = json!({"arguments": call.arguments.take()});
            }
        }
        if self.has(Rewrite::CallsAsText) && !message.tool_calls.is_empty() {
            append(&mut message.content, "\n", &markup.calls.write(&take(&mut message.tool_calls)));
        }
        if self.has(Rewrite::ResultsAsUser) && message.role == "tool" {
            message.content = format!("<tool_response>\n{}\n</tool_response>", message.content);
        }
    }

    fn with_empty_turns(&self, messages: Vec<Message>) -> Vec<Message> {
        let (mut filled, mut has_begun) = (Vec::<Message>::new(), false);
        for message in messages {
            let follows_result = filled.last().is_some_and(|last| last.role == "tool");
            match message.role.as_str() {
                "assistant" if !has_begun && self.has(Rewrite::BeginWithUser) => {
                    filled.push(Message::new("user", ""));
                }
                // Mistral's templates refuse one with no text at all.
                "user" if follows_result && self.has(Rewrite::AnswerResults) => {
                    filled.push(Message::new("assistant", " "));
                }
                _ => {}
            }
            has_begun |= message.role != "system";
            filled.push(message);
        }
        filled
    }
}

impl Message {
    fn is_plain_answer(&self) -> bool {
        self.role == "assistant" && self.tool_calls.is_empty()
    }
}

fn describe_in_system_message(tools: &[Tool], messages: &mut Vec<Message>, markup: &Markup) {
    if messages.first().is_none_or(|first| first.role != "system") {
        messages.insert(0, Message::new("system", ""));
    }
    let list: String = tools.iter().map(|tool| spaced_json(&tool.to_json()["function"]) + "\n").collect();
    let how = if *markup.calls == FALLBACK {
        "answer with nothing but a JSON object of the form {\"name\": the tool's name, \"arguments\": an object}. \
         To call several, write one such object on each line."
            .into()
    } else {
        let example =
            ToolCall { id: "1".into(), name: "tool_name".into(), arguments: json!({"key": "value"}) };
        format!("write:\n{}\n", markup.calls.write(&[example]))
    };
    let text = format!(
        "You have these tools:\n{list}\nTo call a tool, {how} If no tool is needed, answer as usual."
    );
    append(&mut messages[0].content, PARAGRAPH, &text);
}

fn append(text: &mut String, separator: &str, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { separator }, more]);
}

fn shorten_id(id: &mut String) {
    if id.len() != SHORT_ID_LEN || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let hash = Sha256::digest(&id);
        *id = hash[..SHORT_ID_LEN].iter().map(|byte| char::from(b'a' + byte % 26)).collect();
    }
}

/// Joins each message to the one before it where `belong_together` says so.
fn merge(messages: &mut Vec<Message>, belong_together: impl Fn(&Message, &Message) -> bool) {
    messages.dedup_by(|next, first| {
        let is_joined = belong_together(first, next);
        if is_joined {
            append(&mut first.content, PARAGRAPH, &next.content);
            next.reasoning
                .iter()
                .for_each(|more| append(first.reasoning.get_or_insert_default(), PARAGRAPH, more));
            first.tool_calls.append(&mut next.tool_calls);
        }
        is_joined
    });
}

/// Makes each message of this role the user's, and joins it to a user's message that follows.
fn give_to_user(role: &str, messages: &mut Vec<Message>) {
    let mut is_open = false;
    for message in take(messages) {
        let is_given = message.role == role;
        match messages.last_mut().filter(|_| is_open && (is_given || message.role == "user")) {
            Some(last) => last.content.extend(["\n", &message.content]),
            None if is_given => {
                messages.push(Message { content: message.content, ..Message::new("user", "") })
            }
            None => messages.push(message),
        }
        is_open = is_given;
    }
}

fn one_call_at_a_time(messages: Vec<Message>) -> Vec<Message> {
    let (mut split, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            split.push(message);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| messages.next_if(|next| next.role == "tool")));
        for call in take(&mut message.tool_calls) {
            let own = results
                .iter()
                .position(|result| result.tool_call_id.as_ref().is_none_or(|id| *id == call.id));
            // The first call keeps the text and the thinking.
            let first = std::mem::replace(&mut message, Message::new("assistant", ""));
            split.push(Message { tool_calls: vec![call], ..first });
            split.extend(own.map(|index| results.remove(index)));
        }
        split.append(&mut results);
    }
    split
}

impl Insertions {
    fn take_from(messages: &mut [Message]) -> Self {
        let mut texts = Vec::new();
        for message in messages.iter_mut().filter(|message| !message.content.is_empty()) {
            if let Some(call) = message.tool_calls.first_mut() {
                call.name += &format!("{PLACEHOLDER}{}{PLACEHOLDER}", texts.len());
                texts.push(take(&mut message.content));
            }
        }
        Self(texts)
    }

    /// Puts each text before the opener of its calls.
    pub fn complete(mut self, rendered: String, markup: &Markup) -> String {
        if self.0.is_empty() {
            return rendered;
        }
        let (mut prompt, mut parts) = (String::with_capacity(rendered.len()), rendered.split(PLACEHOLDER));
        while let Some(part) = parts.next() {
            let number = parts.next().and_then(|number| number.parse::<usize>().ok());
            // A template may repeat the name, as beside the result, and then the text is gone already.
            let text = number.and_then(|number| self.0.get_mut(number)).map(take).unwrap_or_default();
            let (before, call) = part.split_at(part.rfind(markup.calls.opener()).unwrap_or(part.len()));
            let thinking = markup.thinking;
            match text.as_str() {
                "" => prompt += before,
                text if markup.has_messages() => {
                    let (before, recipient) =
                        before.rsplit_once(thinking.next_message).unwrap_or((before, ""));
                    let message = [thinking.before_preamble, text, thinking.close];
                    prompt.extend([before, thinking.next_message].into_iter().chain(message));
                    prompt.extend([thinking.next_message, recipient]);
                }
                text => prompt.extend([before, text, "\n"]),
            }
            prompt += call;
        }
        prompt
    }
}
