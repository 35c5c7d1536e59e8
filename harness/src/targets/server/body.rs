//! The user's own body for requests, with a place for the prompt.

use anyhow::{Result, bail};
use serde::de::IgnoredAny;

const PLACE: &str = "{prompt}";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Form {
    /// The prompt goes into a string of JSON, or is one.
    InString,
    AsString,
    Text,
}

#[derive(Debug, Clone)]
pub(crate) struct Body {
    template: String,
    form: Form,
}

impl Body {
    pub fn new(template: &str) -> Result<Self> {
        let of = |form| Self { template: template.into(), form };
        let parse = |form| serde_json::from_str::<IgnoredAny>(&of(form).with("a b"));
        let is_meant_as_json = template.trim_start().starts_with(['{', '[']) && !template.starts_with(PLACE);
        Ok(of(match parse(Form::InString) {
            Ok(_) => Form::InString,
            Err(_) if !is_meant_as_json => Form::Text,
            Err(_) if parse(Form::AsString).is_ok() => Form::AsString,
            Err(cause) => {
                bail!("--body begins as JSON, but is not: {cause}. In a shell, put it between single quotes")
            }
        }))
    }

    pub fn varies(&self) -> bool {
        self.template.contains(PLACE)
    }

    pub(super) fn content_type(&self) -> &'static str {
        if self.form == Form::Text { "text/plain; charset=utf-8" } else { "application/json" }
    }

    pub(super) fn with(&self, prompt: &str) -> String {
        let string = serde_json::Value::from(prompt).to_string();
        let text = match self.form {
            Form::InString => &string[1..string.len() - 1],
            Form::AsString => &string,
            Form::Text => prompt,
        };
        self.template.replace(PLACE, text)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn any_prompt_stays_text_wherever_its_place_is() {
        let (mut rng, characters) = (fastrand::Rng::with_seed(1), Vec::from_iter("\"\\\n\0{}é😀 a".chars()));
        let body = |template| Body::new(template).unwrap();
        for _ in 0..200 {
            let prompt =
                String::from_iter((0..rng.usize(..9)).map(|_| rng.choice(&characters).unwrap())) + PLACE;
            let sent = |template| serde_json::from_str::<Value>(&body(template).with(&prompt)).unwrap();
            assert_eq!(sent(r#"{"a": "Q: {prompt}", "n": 1}"#), json!({"a": format!("Q: {prompt}"), "n": 1}));
            assert_eq!(sent(r#"[{prompt}, {prompt}]"#), json!([prompt, prompt]));
            assert_eq!(body("{prompt}!").with(&prompt), prompt + "!");
        }
        assert!(Body::new("{text: {prompt}}").unwrap_err().to_string().contains("single quotes"));
    }
}
