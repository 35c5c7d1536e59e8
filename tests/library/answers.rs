//! Reading a model's answer into thinking, content and tool calls.

use fastrand::Rng;
use plateau_models::chat::CallFormat::{self, Granite, Hermes, Json, Llama3, MistralList, MistralNamed};
use plateau_models::chat::Piece::{self, Arguments, Call, Content, Reasoning};
use plateau_models::chat::{MARKS, Markup, Reader, Thought, ToolCall};
use serde_json::{Value, json};

fn read(calls: CallFormat, thought: Thought, parts: &[&str]) -> Vec<Piece> {
    let markup = Markup { calls, think: ["<think>", "</think>"], can_think: true };
    let (mut reader, mut pieces) =
        (Reader::new(markup, thought, ["f".into(), "g".into()].into()), Vec::new());
    let pushed: Vec<Piece> = parts.iter().flat_map(|part| reader.push(part)).collect();
    pushed.into_iter().chain(reader.finish()).for_each(|piece| piece.append_to(&mut pieces));
    pieces
}

/// The pieces of `text`, given that they are the same wherever it is cut.
#[track_caller]
fn pieces(format: CallFormat, text: &str) -> Vec<Piece> {
    let whole = read(format, Thought::NotBegun, &[text]);
    for (at, _) in text.char_indices() {
        assert_eq!(read(format, Thought::NotBegun, &[&text[..at], &text[at..]]), whole, "{text:?} at {at}");
    }
    whole
}

fn call(name: &str, arguments: &str) -> Vec<Piece> {
    vec![Call(name.into()), Arguments(arguments.into())]
}

#[test]
fn calls_are_read_as_each_family_writes_them() {
    let both = [call("f", r#"{"a": "}\"<"}"#), call("g", "{}")].concat();
    for (format, text) in [
        (
            Hermes,
            "<tool_call>\n{\"name\": \"f\", \"arguments\": A}\n</tool_call>\n<tool_call>{\"name\":\"g\"}</tool_call>\n",
        ),
        (
            Hermes,
            r#"<tool_call>{"arguments": A, "name": "f"}</tool_call><tool_call>{"name": "g", "arguments": "{}"}"#,
        ),
        (
            Hermes,
            r#"<tool_call>{"name": "f", "arguments": A</tool_call><tool_call>{"name": "g", "arguments": {}}"#,
        ),
        (Llama3, r#"{"name": "f", "parameters": A}; {"type": "function", "name": "g", "parameters": {}}"#),
        (Llama3, r#"<|python_tag|>{"name": "f", "parameters": A}{"name": "g", "parameters": {}}"#),
        (
            MistralList,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": A, "id": "123456789"}, {"name": "g", "arguments": {}}]"#,
        ),
        (MistralNamed, "[TOOL_CALLS]f[CALL_ID]123456789[ARGS]A[TOOL_CALLS]g[ARGS]{}"),
        (Granite, r#"<|tool_call|>[{"name": "f", "arguments": A}, {"arguments": {}, "name": "g"}]"#),
        (Granite, r#"<tool_call>[{"arguments": A, "name": "f"}, {"arguments": {}, "name": "g"}]"#),
        (Json, "```json\n[{\"name\": \"f\", \"arguments\": A},\n {\"name\": \"g\", \"arguments\": {}}]\n```"),
    ] {
        let text = text.replace(" A", r#" {"a": "}\"<"}"#).replace("]A", r#"]{"a": "}\"<"}"#);
        assert_eq!(pieces(format, &text), both, "{text}");
    }
}

#[test]
fn thinking_and_content_are_parted_from_calls() {
    let text = "\n<think>\nHm, <tool_call>\n\nno.\n</think>\n\nLook: \n<tool_call>{\"name\": \"h\"}</tool_call>\nDone. ";
    let around =
        [Reasoning("Hm, <tool_call>\n\nno.".into()), Content("Look:".into()), Content("Done. ".into())];
    assert_eq!(pieces(Hermes, text), [&around[..2], &call("h", "{}"), &around[2..]].concat());
    assert_eq!(read(Hermes, Thought::Open, &["a</think>b"]), [Reasoning("a".into()), Content("b".into())]);
    assert_eq!(read(Hermes, Thought::Over, &["<think>a"]), [Content("<think>a".into())]);
    assert_eq!(pieces(Hermes, "<think>cut </th"), [Reasoning("cut </th".into())]);
    assert_eq!(pieces(Hermes, r#"<tool_call>{"name": "f", "arguments": {"cut"#), call("f", r#"{"cut"#));
}

#[test]
fn nothing_is_lost_around_a_call() {
    let written = "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"\n\"}}</tool_call>";
    for after in ["[1] is the source", "```py"] {
        let expected = [call("f", r#"{"a": "\u000a"}"#), vec![Content(after.into())]].concat();
        assert_eq!(pieces(Hermes, &format!("{written}\n{after}")), expected);
    }
    let (markup, text) = (
        Markup { calls: Hermes, think: ["<think>", "</think>"], can_think: true },
        format!(" <think> {written} </think>\nNo"),
    );
    assert_eq!(
        Reader::new(markup, Thought::NotBegun, ["f".into()].into()).leaving_thoughts().push(&text),
        [Content(text)]
    );
}

#[test]
fn what_is_no_call_stays_content() {
    for text in [
        " <thin <tool_cal [TOOL_CALLS] is a mark \n",
        r#"{"name": "Ann", "arguments": {}}"#,
        r#"{"name": "f", "age": 3}"#,
        r#"[1, {"name": "f", "arguments": {}}]"#,
        r#"Say {"name": "f", "arguments": {}}"#,
        r#"<tool_call>{"name": 3}</tool_call>"#,
        "<tool_call>{name: f</tool_call>",
        r#"<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>"#,
        "```json\n{\"a\": 1}\n```",
        "<|tool_call|>[{\"na",
    ] {
        CallFormat::ALL
            .into_iter()
            .for_each(|format| assert_eq!(pieces(format, text), [Content(text.into())]));
    }
}

fn random_json(rng: &mut Rng, depth: usize) -> Value {
    let text = |rng: &mut Rng| -> String {
        let parts = MARKS.iter().chain(&["\"", "\\", "}", "{", "é", "\n", "name", " "]);
        rng.choose_multiple(parts.copied(), 3).concat()
    };
    match if depth == 0 { 0 } else { rng.usize(..6 - depth) } {
        0 if depth < 3 => (0..rng.usize(..3)).map(|_| (text(rng), random_json(rng, depth + 1))).collect(),
        1 if depth < 3 => (0..rng.usize(..3)).map(|_| random_json(rng, depth + 1)).collect(),
        2 => text(rng).into(),
        _ => json!(rng.i8(..)),
    }
}

#[test]
fn whatever_calls_are_written_are_read_back() {
    let mut rng = Rng::with_seed(1);
    for format in CallFormat::ALL.repeat(40) {
        let random = |name: &&str| ToolCall {
            id: String::new(),
            name: (*name).into(),
            arguments: random_json(&mut rng, 0),
        };
        let calls: Vec<ToolCall> = ["f", "g", "f"].iter().map(random).collect();
        let calls = &calls[rng.usize(..3)..];
        let found = pieces(format, &format.write(calls));
        assert_eq!(found.len(), 2 * calls.len(), "{found:?}");
        for (pair, call) in found.chunks(2).zip(calls) {
            let [Call(name), Arguments(text)] = pair else { panic!("{found:?}") };
            assert_eq!((name, &serde_json::from_str::<Value>(text).unwrap()), (&call.name, &call.arguments));
        }
    }
}
