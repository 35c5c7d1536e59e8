//! Turns a conversation into tokens with the model's own Jinja template, and reads the model's answer.

mod conversation;
pub mod formats;
mod jinja;
mod literal;
mod markup;
mod object;
mod pairs;
mod pattern;
mod probe;
mod reader;
mod rewrites;
mod signature;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

pub use conversation::{Conversation, Ending, Message, Tool, ToolCall};
use jinja::Jinja;
pub use literal::GEMMA_QUOTE;
pub use markup::{Markup, Thought};
pub use pattern::Fields as PatternFields;
pub use reader::{Piece, Reader};
use rewrites::{Fitted, PLACEHOLDER, Rewrite, Rewrites};
use serde_json::Value;
pub use signature::{Signature, Types};

use crate::error::{Result, invalid};
use crate::{Progress, TokenId, Tokenizer};

/// The bound on a prompt for callers that set none.
const MAX_PROMPT_BYTES: usize = 64 << 20;

#[derive(Debug, Clone)]
pub struct ChatTemplate {
    source: String,
    /// Made on first use, since most commands never chat.
    compiled: OnceLock<std::result::Result<Arc<Compiled>, String>>,
}

#[derive(Debug)]
struct Compiled {
    jinja: Jinja,
    variables: HashSet<String>,
    rewrites: Rewrites,
    markup: Arc<Markup>,
}

/// A rendered conversation. Only the template can write control tokens: a message that spells one stays text.
pub struct Prompt {
    guarded: String,
    pub markup: Arc<Markup>,
    pub thought: Thought,
}

impl Prompt {
    pub fn text(&self) -> String {
        Tokenizer::unguard(&self.guarded)
    }

    /// See [`Tokenizer::encode_while`].
    pub fn encode_while(
        &self,
        tokenizer: &Tokenizer,
        go_on: &mut dyn FnMut(Progress) -> bool,
    ) -> Option<Vec<TokenId>> {
        tokenizer.encode_guarded(&self.guarded, go_on)
    }
}

impl ChatTemplate {
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), compiled: OnceLock::new() }
    }

    /// What llama.cpp uses for a model that has no template.
    pub fn chat_ml() -> Self {
        Self::new(
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
             {% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}",
        )
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Fails if it is not valid Jinja.
    pub fn check(&self) -> Result<()> {
        self.compiled().map(drop)
    }

    /// How the model writes its thinking and its calls. Fails as [`Self::check`] does.
    pub fn markup(&self) -> Result<&Arc<Markup>> {
        self.compiled().map(|compiled| &compiled.markup)
    }

    /// Whether the template looks at this variable.
    pub fn reads(&self, variable: &str) -> bool {
        self.compiled().is_ok_and(|compiled| compiled.variables.contains(variable))
    }

    /// The prompt that asks for the assistant's next message, or for the rest of the last if that is the
    /// assistant's.
    pub fn encode(&self, messages: &[Message], tokenizer: &Tokenizer) -> Result<Vec<TokenId>> {
        let conversation =
            Conversation { messages: messages.into(), ending: Ending::usual(messages), ..Default::default() };
        self.encode_conversation(conversation, tokenizer)
    }

    /// The same, for a conversation that also has tools or variables.
    pub fn encode_conversation(
        &self,
        conversation: Conversation,
        tokenizer: &Tokenizer,
    ) -> Result<Vec<TokenId>> {
        let prompt = self.render(conversation, tokenizer, MAX_PROMPT_BYTES)?;
        let tokens = prompt.and_then(|prompt| prompt.encode_while(tokenizer, &mut |_| true));
        tokens.ok_or_else(|| invalid!("the chat template failed: the prompt is too long"))
    }

    /// `None` if the template writes more than `max_bytes`.
    pub fn render(
        &self,
        mut conversation: Conversation,
        tokenizer: &Tokenizer,
        max_bytes: usize,
    ) -> Result<Option<Prompt>> {
        let Compiled { jinja, rewrites, markup, .. } = self.compiled()?;
        conversation.change_texts(&|text| *text = tokenizer.guard(&text.replace(PLACEHOLDER, "")));
        let is_continued = conversation.ending == Ending::Continue;
        let begun = conversation.messages.pop_if(|_| is_continued).map_or(String::new(), |last| last.content);
        let must_not_think = conversation.variables.get("enable_thinking") == Some(&Value::Bool(false));
        let tokens = tokenizer.named_tokens().map(|(name, token)| (name, tokenizer.decode(token.as_slice())));
        conversation.variables.extend(tokens.map(|(name, text)| (name.into(), text.into())));
        let rendered = render(jinja, conversation, rewrites, markup, max_bytes);
        let Some(mut text) = rendered.map_err(|cause| invalid!("the chat template failed: {cause}"))? else {
            return Ok(None);
        };
        // Some templates begin a thought whatever they are told.
        if must_not_think && markup.thought_after(&text, "") == Thought::Open {
            text.extend([markup.thinking.close, markup.thinking.next_message]);
        }
        let thought = markup.thought_after(&text, &begun);
        if !begun.is_empty() && thought == Thought::Over {
            text.push_str(markup.thinking.before_content);
        }
        Ok(Some(Prompt { thought, guarded: text + &begun, markup: markup.clone() }))
    }

    fn compiled(&self) -> Result<&Compiled> {
        let compiled = self.compiled.get_or_init(|| {
            let jinja = Jinja::new(&self.source).map_err(|cause| cause.to_string())?;
            let (markup, rewrites) = probe::probe(&self.source, &|mut conversation, rewrites, markup| {
                conversation
                    .variables
                    .extend(["bos_token", "eos_token"].map(|name| (name.into(), "".into())));
                render(&jinja, conversation, rewrites, markup, MAX_PROMPT_BYTES).ok()?
            });
            Ok(Arc::new(Compiled { variables: jinja.variables(), jinja, rewrites, markup: markup.into() }))
        });
        compiled.as_deref().map_err(|cause| invalid!("the chat template is not valid: {cause}"))
    }
}

fn render(
    jinja: &Jinja,
    conversation: Conversation,
    rewrites: &Rewrites,
    markup: &Markup,
    max_bytes: usize,
) -> std::result::Result<Option<String>, minijinja::Error> {
    let Fitted { conversation, insertions } = rewrites.apply(conversation, markup);
    let Conversation { messages, tools, mut variables, ending } = conversation;
    let messages =
        messages.into_iter().map(|message| message.into_json(rewrites.has(Rewrite::ThinkingAsPart)));
    variables.insert("messages".into(), messages.collect());
    variables.insert("add_generation_prompt".into(), (ending != Ending::Closed).into());
    if !tools.is_empty() {
        variables.insert("tools".into(), tools.iter().map(Tool::to_json).collect());
    }
    Ok(jinja.render(variables, max_bytes)?.map(|rendered| insertions.complete(rendered, markup)))
}
