//! From text to tokens, paying for it a word at a time.

use plateau_models::{Progress, Specials, TokenId};
use serde_json::value::RawValue;

use super::fields::{Fields, Size};
use crate::budget::Lease;
use crate::error::ApiError;
use crate::setup::Setup;

/// A prompt is counted this far past the limit, so that the error can say how much to cut.
const COUNTED_BEYOND: usize = 1 << 16;

/// Runs an encoder until it ends, its tokens are more than `most`, or the lease fails. The lease keeps the tokens.
pub fn metered(
    most: usize,
    setup: &Setup,
    lease: &Lease,
    encoder: impl FnOnce(&mut dyn FnMut(Progress) -> bool) -> Option<Vec<TokenId>>,
) -> Result<Vec<TokenId>, ApiError> {
    let (mut paid, mut outcome) = (0, Ok(()));
    let tokens = encoder(&mut |Progress { tokens, heap_bytes }| {
        if tokens > most {
            outcome = Err(setup.too_long(tokens, false));
        } else if heap_bytes > paid {
            outcome = lease.take(heap_bytes - paid).map(|()| paid = heap_bytes);
        }
        outcome.is_ok()
    });
    lease.give_back(paid);
    outcome?;
    let mut tokens = tokens.expect("nothing stopped it");
    tokens.shrink_to_fit();
    lease.take(size_of_val(&*tokens)).map(|()| tokens)
}

/// Refuses a text that would be too long even if every token were the longest.
pub fn check_bytes(bytes: usize, setup: &Setup) -> Result<(), ApiError> {
    let fewest = bytes / setup.longest_piece;
    if fewest > setup.limit { Err(setup.too_long(fewest, false)) } else { Ok(()) }
}

pub fn most_counted(setup: &Setup) -> usize {
    setup.limit + COUNTED_BEYOND
}

pub(super) fn encode(
    text: &str,
    framed: bool,
    specials: Specials,
    setup: &Setup,
    lease: &Lease,
) -> Result<Vec<TokenId>, ApiError> {
    check_bytes(text.len(), setup)?;
    metered(most_counted(setup), setup, lease, |go_on| {
        setup.tokenizer.encode_while(text, framed, specials, go_on)
    })
}

/// A field that holds one prompt or a list of at most `most`. A prompt is text, or a list of token ids with
/// any texts between them.
pub fn prompts(
    fields: &Fields,
    name: &'static str,
    most: usize,
    setup: &Setup,
) -> Result<Vec<Vec<TokenId>>, ApiError> {
    let field = PromptField { name, setup, lease: fields.lease };
    let json = fields.raw(name).ok_or_else(|| ApiError::field(name, "is required"))?;
    let items = field.items(json)?;
    if items.is_empty() || items.iter().any(|item| item.starts_with(|first: char| first.is_ascii_digit())) {
        return Ok(vec![field.join(&items)?]);
    }
    if items.len() > most {
        return Err(ApiError::field(name, format!("has {} items, and may have {most} here", items.len())));
    }
    items.into_iter().map(|item| field.join(&field.items(item)?)).collect()
}

struct PromptField<'a> {
    name: &'static str,
    setup: &'a Setup,
    lease: &'a Lease,
}

impl PromptField<'_> {
    fn invalid(&self) -> ApiError {
        ApiError::field(self.name, "must be text, a list of token ids, or a list of either")
    }

    /// The items of a list, or else the value itself, each as JSON.
    fn items<'a>(&self, json: &'a str) -> Result<Vec<&'a str>, ApiError> {
        if !json.starts_with('[') {
            return if json.starts_with('"') { Ok(vec![json]) } else { Err(self.invalid()) };
        }
        let Size { containers, commas, .. } = Size::of(json);
        if containers == 1 && commas > most_counted(self.setup) {
            return Err(self.setup.too_long(commas + 1, false));
        }
        self.lease.take(2 * (commas + 1) * size_of::<&str>())?;
        let items: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| self.invalid())?;
        Ok(items.into_iter().map(RawValue::get).collect())
    }

    fn join(&self, parts: &[&str]) -> Result<Vec<TokenId>, ApiError> {
        let mut tokens = Vec::with_capacity(parts.len());
        for (index, part) in parts.iter().enumerate() {
            if let Ok(id) = part.parse() {
                tokens.push(TokenId(id));
                continue;
            }
            self.lease.take(2 * part.len())?;
            let text: String = serde_json::from_str(part).map_err(|_| self.invalid())?;
            tokens.extend(encode(&text, index == 0, Specials::Parse, self.setup, self.lease)?);
            self.lease.give_back(2 * part.len());
            if tokens.len() > self.setup.limit {
                return Err(self.setup.too_long(tokens.len(), index + 1 == parts.len()));
            }
        }
        if tokens.is_empty() && !parts.is_empty() {
            // With nothing to continue, a model starts from its BOS token.
            tokens.extend(self.setup.tokenizer.bos());
        }
        Ok(tokens)
    }
}
