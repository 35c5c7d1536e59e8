//! Turns a conversation into tokens with the model's own Jinja template.

use std::io::{self, Write};

use minijinja::value::{Kwargs, Serde, Value};
use minijinja::{Environment, ErrorKind, context, syntax::SyntaxConfig};
use serde::Serialize;

use crate::error::{Result, invalid};
use crate::{TokenId, Tokenizer};

// A template comes with a downloaded file, so its time and output are bounded. Real ones take a few
// hundred instructions for each message.
const FUEL: u64 = 5_000_000;
const MAX_OUTPUT_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

#[derive(Debug, Clone)]
pub struct ChatTemplate(String);

impl ChatTemplate {
    pub fn new(source: &str) -> Self {
        // transformers' `generation` block only marks text for training.
        let plain = |tag: &str| match tag.split_once("%}").map(|(name, _)| name.trim_matches(['-', '+', ' ']))
        {
            Some("generation") => tag.replacen("generation", "if true", 1),
            Some("endgeneration") => tag.replacen("endgeneration", "endif", 1),
            _ => tag.into(),
        };
        Self(source.split("{%").map(plain).collect::<Vec<_>>().join("{%"))
    }

    /// What llama.cpp uses for a model that has no template.
    pub fn chat_ml() -> Self {
        Self::new(
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}",
        )
    }

    /// Fails if it is not valid Jinja.
    pub fn check(&self) -> Result<()> {
        let parsed = Environment::new().template_from_str(&self.0).map(drop);
        parsed.map_err(|cause| invalid!("the chat template is not valid: {cause}"))
    }

    /// The prompt that asks for the assistant's next message, or for the rest of the last if that is the
    /// assistant's. Only the template can write control tokens: a message that spells one stays text.
    pub fn encode(&self, messages: &[Message], tokenizer: &Tokenizer) -> Result<Vec<TokenId>> {
        let guard =
            |m: &Message| Message { role: tokenizer.guard(&m.role), content: tokenizer.guard(&m.content) };
        let mut messages: Vec<Message> = messages.iter().map(guard).collect();
        let begun =
            messages.pop_if(|last| last.role == "assistant").map_or(String::new(), |last| last.content);
        if messages.iter().any(|message| message.role == "system") && !self.has_system_role(tokenizer) {
            messages = fold_system_messages(messages);
        }
        let text = self
            .render(&messages, tokenizer)
            .map_err(|cause| invalid!("the chat template failed: {cause}"))?;
        let text = String::from_utf8_lossy(&text) + begun.as_str();
        Ok(tokenizer.encode_guarded(&text, &mut |_| true).expect("it was not stopped"))
    }

    /// Some templates, such as Mistral's first, refuse a system message, and others leave it out.
    fn has_system_role(&self, tokenizer: &Tokenizer) -> bool {
        const SAMPLE: &str = "a system message to look for";
        let text = self.render(&[Message::new("system", SAMPLE), Message::new("user", "Hello")], tokenizer);
        text.is_ok_and(|text| String::from_utf8_lossy(&text).contains(SAMPLE))
    }

    /// Renders with the settings and helpers that transformers gives a template.
    fn render(
        &self,
        messages: &[Message],
        tokenizer: &Tokenizer,
    ) -> std::result::Result<Vec<u8>, minijinja::Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        jinja.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
        });
        // The built-in filter escapes HTML, which would change the prompt.
        jinja.add_filter("tojson", |value: Value, _options: Kwargs| {
            serde_json::to_string(&value).map_err(failure)
        });

        for (name, token) in tokenizer.named_tokens() {
            jinja.add_global(name, tokenizer.decode(token.as_slice()));
        }
        let variables = context! { messages => Serde(messages), add_generation_prompt => true };
        let mut output = Bounded(Vec::new());
        jinja.template_from_str(&self.0)?.render_captured_to(variables, &mut output)?;
        Ok(output.0)
    }
}

/// Makes each system message the user's, and joins it to a user's message that follows.
fn fold_system_messages(messages: Vec<Message>) -> Vec<Message> {
    let (mut folded, mut is_open) = (Vec::<Message>::new(), false);
    for Message { role, content } in messages {
        let is_system = role == "system";
        match folded.last_mut().filter(|_| is_open && (is_system || role == "user")) {
            Some(last) => last.content.extend(["\n", &content]),
            None => folded.push(Message { role: if is_system { "user".into() } else { role }, content }),
        }
        is_open = is_system;
    }
    folded
}

fn failure(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::Error::other("the prompt is too long"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
