//! The tokens that end an answer, and those of fill-in-the-middle prompts.
//!
//! Files often leave these out of their metadata or give them the wrong type, so they are also known by their spelling.

use super::TokenId;

const ENDS: [&str; 20] = [
    "</s>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "▁<EOT>",
    "[EOT]",
    "<｜end▁of▁sentence｜>",
];

/// A spelling of [`ENDS`], and a token that shows it to mean something else in that vocabulary.
const OVERRULED: [(&str, &str); 3] = [
    // In Gemma's it is HTML.
    ("</s>", "<eos>"),
    // It parts the messages within one answer.
    ("<|end|>", "<|return|>"),
    ("<|end|>", "<|flush|>"),
];

/// The spellings that end an answer in a vocabulary that `has` these tokens.
pub(super) fn end_spellings(has: impl Fn(&str) -> bool) -> Vec<&'static str> {
    let is_overruled = |end: &str| OVERRULED.iter().any(|(spelling, sign)| *spelling == end && has(sign));
    ENDS.into_iter().filter(|end| !is_overruled(end)).collect()
}

/// The tokens around the text before and after a gap that the model is to fill.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Infill {
    pub prefix: TokenId,
    pub suffix: TokenId,
    pub middle: TokenId,
    /// What comes before the name of a repository, and before that of each file.
    pub repository: Option<TokenId>,
    pub file: Option<TokenId>,
}

/// A token's names in `tokenizer.ggml.NAME_token_id`, and its spellings.
pub(super) type Role = (&'static [&'static str], &'static [&'static str]);

pub(super) const PREFIX: Role = (
    &["fim_pre", "prefix"],
    &["<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "▁<PRE>"],
);
pub(super) const SUFFIX: Role =
    (&["fim_suf", "suffix"], &["<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "▁<SUF>"]);
pub(super) const MIDDLE: Role =
    (&["fim_mid", "middle"], &["<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "▁<MID>"]);
/// These three also end an answer, since a model that writes one has left the gap.
pub(super) const PADDING: Role = (&["fim_pad"], &["<|fim_pad|>", "<fim_pad>", "<fim-pad>"]);
pub(super) const REPOSITORY: Role =
    (&["fim_rep"], &["<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>", "<repo_name>"]);
pub(super) const FILE: Role = (&["fim_sep"], &["<|file_sep|>", "<file_sep>", "<|file_separator|>"]);
