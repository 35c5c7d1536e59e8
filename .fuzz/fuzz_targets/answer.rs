//! A model's answer is read the same wherever it is cut, and text with no thinking and no call comes back whole.
#![no_main]

use std::sync::Arc;

use plateau_models::chat::formats::{CALL_FORMATS, FALLBACK, THINK_TAGS};
use plateau_models::chat::{Markup, PatternFields, Piece, Reader, Signature, Thought, Tool};

const WORDS: [&str; 7] =
    ["{\"name\": \"f\"", ", \"arguments\": ", "\"parameters\":", "{}", "```json", "```", "é"];

libfuzzer_sys::fuzz_target!(|input: (u8, u8, &[u8])| {
    let (cut, format, bytes) = input;
    let calls = CALL_FORMATS.get(usize::from(format) % (CALL_FORMATS.len() + 1)).unwrap_or(&FALLBACK);
    let markup = Arc::new(Markup::new(calls, &THINK_TAGS, true));
    let tool = Tool { name: "f".into(), description: String::new(), parameters: Default::default() };
    // Bytes beyond ASCII stand for marks and phrases, which chance would seldom spell.
    let words: Vec<&str> = markup.thinking_texts().chain(markup.call_texts()).chain(WORDS).collect();
    let fields = PatternFields { name: "f", key: "k", id: "1", ..Default::default() };
    let word = |byte: &u8| match byte.is_ascii() {
        true => char::from(*byte).into(),
        false => fields.fill(words[usize::from(*byte) % words.len()]),
    };
    let text: String = bytes.iter().map(word).collect();
    let (start, end) = text.split_at(text.floor_char_boundary(cut.into()));
    let read = |parts: [&str; 2]| {
        let mut reader = Reader::new(markup.clone(), Thought::NotBegun, [Signature::of(&tool)].into());
        let (found, mut pieces) =
            ([reader.push(parts[0]), reader.push(parts[1]), reader.finish()], Vec::new());
        found.into_iter().flatten().for_each(|piece| piece.append_to(&mut pieces));
        pieces
    };
    let pieces = read([&text, ""]);
    assert_eq!(pieces, read([start, end]));
    let is_call = |piece: &Piece| matches!(piece, Piece::Call(_));
    for (index, piece) in pieces.iter().enumerate() {
        assert_eq!(matches!(piece, Piece::Arguments(_)), index > 0 && is_call(&pieces[index - 1]));
    }
    let has_thinking = text.replace(char::is_whitespace, "").starts_with("<think>");
    if !pieces.iter().any(is_call) && !has_thinking && !text.is_empty() {
        assert_eq!(pieces, [Piece::Content(text.clone())]);
    }
});
