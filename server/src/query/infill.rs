//! Prompts that ask a model to fill the gap between two texts, laid out as llama-server does.

use plateau_models::{Infill, Specials, TokenId};
use serde_json::Value;

use super::fields::Fields;
use super::prompt::encode;
use crate::error::ApiError;
use crate::setup::Setup;

/// What parts other files where the vocabulary has no token for that.
const SNIPPET: &str = "\n\n--- snippet ---\n\n";

/// The text before the gap, the text after it, and other files as `{"filename", "text"}`.
pub struct Gap {
    pub before: String,
    pub after: String,
    pub others: Vec<Value>,
}

impl Gap {
    /// Other files are left out, the first first, until there is room for `answer_tokens`. `field` is what is blamed if
    /// the model cannot do this.
    pub fn prompt(
        &self,
        field: &'static str,
        answer_tokens: usize,
        fields: &Fields,
        setup: &Setup,
    ) -> Result<Vec<TokenId>, ApiError> {
        let Infill { prefix, suffix, middle, repository, file } =
            setup.tokenizer.infill().ok_or_else(|| {
                ApiError::field(field, "cannot be used: this model has no tokens for filling in the middle")
            })?;
        let marked = |mark: Option<TokenId>, text: &str| {
            Ok::<_, ApiError>(Vec::from_iter(mark.into_iter().chain(encode(
                text,
                false,
                Specials::AsText,
                setup,
                fields.lease,
            )?)))
        };
        let named = |mark: Option<TokenId>, name: &str| {
            mark.map_or(Ok(Vec::new()), |_| marked(mark, &format!("{name}\n")))
        };
        let (has_others, bos) =
            (!self.others.is_empty(), setup.tokenizer.bos().filter(|_| setup.tokenizer.adds_bos()));
        let start = [Vec::from_iter(bos), named(repository.filter(|_| has_others), "myproject")?].concat();
        let gap = [
            named(file.filter(|_| has_others), "filename")?,
            marked(Some(prefix), &self.before)?,
            marked(Some(suffix), &self.after)?,
            vec![middle],
        ];

        let mut parts = vec![gap.concat()];
        let mut room =
            setup.limit.saturating_sub(start.len() + parts[0].len() + answer_tokens.min(setup.limit / 4));
        for other in self.others.iter().rev() {
            let text = other["text"]
                .as_str()
                .ok_or_else(|| ApiError::field("input_extra", "must each have a text"))?;
            let name = other["filename"].as_str().unwrap_or("tmp");
            let head = if file.is_some() { named(file, name)? } else { marked(None, SNIPPET)? };
            let part = [head, marked(None, text)?].concat();
            let Some(left) = room.checked_sub(part.len()) else { break };
            room = left;
            parts.push(part);
        }
        Ok(start.into_iter().chain(parts.into_iter().rev().flatten()).collect())
    }
}
