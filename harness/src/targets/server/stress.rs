//! Requests that a server may refuse, and must survive without keeping what they took.

use serde_json::Value;

use crate::workload::Pattern;

/// Just under a common limit on bodies, so that a server reads them.
const LARGE_BYTES: usize = (8 << 20) - 1024;
const MALFORMED_EVERY: usize = 16;
/// They are slow, so they are rare. Each kind comes once in 384 requests.
const LARGE_EVERY: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stress {
    /// A body that is not JSON.
    Malformed,
    Pieces,
    IgnoredField,
    ManyMessages,
    /// A small request for a huge answer.
    ManyScores,
    OneWord,
    UnfinishedUpload,
}

impl Stress {
    const LARGE: [Self; 6] = [
        Self::Pieces,
        Self::IgnoredField,
        Self::ManyMessages,
        Self::ManyScores,
        Self::OneWord,
        Self::UnfinishedUpload,
    ];

    /// What takes the place of a workload's request, if anything does.
    pub fn of(pattern: Pattern, number: usize) -> Option<Self> {
        match pattern {
            Pattern::Mixed if number % LARGE_EVERY == LARGE_EVERY / 2 => {
                Some(Self::LARGE[number / LARGE_EVERY % Self::LARGE.len()])
            }
            Pattern::Mixed | Pattern::Tiny if number % MALFORMED_EVERY == MALFORMED_EVERY - 1 => {
                Some(Self::Malformed)
            }
            _ => None,
        }
    }

    /// The path and the body.
    pub fn request(self, model: &Value) -> (&'static str, String) {
        let filled = |unit: &str| unit.repeat(LARGE_BYTES / unit.len());
        let (path, fields) = match self {
            Self::Malformed => ("v1/completions", r#""prompt": ["#.into()),
            Self::Pieces => ("tokenize", format!(r#""with_pieces": true, "content": "{}""#, filled("the "))),
            Self::IgnoredField => {
                ("v1/completions", format!(r#""prompt": "the", "ignored": [{}0]"#, filled(r#"{"a":0},"#)))
            }
            Self::ManyMessages => {
                let messages = [r#"{"role": "user", "content": "the"}"#].repeat(100_000).join(",");
                ("v1/chat/completions", format!(r#""messages": [{messages}]"#))
            }
            Self::ManyScores => (
                "v1/completions",
                format!(r#""n": 128, "echo": true, "logprobs": 20, "prompt": "{}""#, "the ".repeat(3000)),
            ),
            Self::OneWord | Self::UnfinishedUpload => {
                ("v1/completions", format!(r#""prompt": "{}""#, filled("a")))
            }
        };
        (path, format!(r#"{{"model": {model}, "max_tokens": 1, {fields}}}"#))
    }
}
