//! A model's answer is read the same wherever it is cut, and text with no thinking and no call comes back whole.
#![no_main]

use plateau_models::chat::{CallFormat, MARKS, Markup, Piece, Reader, Thought};

const WORDS: [&str; 7] =
    ["{\"name\": \"f\"", ", \"arguments\": ", "\"parameters\":", "{}", "```json", "```", "é"];

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    // Bytes beyond ASCII stand for marks and phrases, which chance would seldom spell.
    let words: Vec<&str> = MARKS.into_iter().chain(WORDS).collect();
    let word = |byte: &u8| {
        if byte.is_ascii() {
            char::from(*byte).into()
        } else {
            words[usize::from(*byte) % words.len()].to_owned()
        }
    };
    let text: String = input.1.iter().map(word).collect();
    let (start, end) = text.split_at(text.floor_char_boundary(input.0.into()));
    for calls in CallFormat::ALL {
        let read = |parts: [&str; 2]| {
            let markup = Markup { calls, think: ["<think>", "</think>"], can_think: true };
            let (mut reader, mut pieces) =
                (Reader::new(markup, Thought::NotBegun, ["f".into()].into()), Vec::new());
            let found = [reader.push(parts[0]), reader.push(parts[1]), reader.finish()];
            found.into_iter().flatten().for_each(|piece| piece.append_to(&mut pieces));
            pieces
        };
        let pieces = read([&text, ""]);
        assert_eq!(pieces, read([start, end]));
        let is_call = |piece: &Piece| matches!(piece, Piece::Call(_));
        for (index, piece) in pieces.iter().enumerate() {
            assert_eq!(matches!(piece, Piece::Arguments(_)), index > 0 && is_call(&pieces[index - 1]));
        }
        if !pieces.iter().any(is_call) && !text.trim_start().starts_with("<think>") && !text.is_empty() {
            assert_eq!(pieces, [Piece::Content(text.clone())]);
        }
    }
});
