//! Reading a model's answer into thinking, content and tool calls.

use std::sync::Arc;

use fastrand::Rng;
use plateau_models::chat::Piece::{self, Arguments, Call, Content, Reasoning};
use plateau_models::chat::formats::{CALL_FORMATS, CallFormat, FALLBACK, THINK_TAGS, THINKING_FORMATS};
use plateau_models::chat::{Markup, Reader, Signature, Thought, Tool, ToolCall};
use serde_json::{Value, json};

fn all_formats() -> impl Iterator<Item = &'static CallFormat> {
    CALL_FORMATS.iter().chain([&FALLBACK])
}

/// By the name of its format of calls, and the sign of its format of thinking.
fn markup(calls: &str, thinking: &str) -> Arc<Markup> {
    let calls = all_formats().find(|format| format.name == calls).unwrap();
    let thinking = THINKING_FORMATS.iter().find(|format| format.sign == thinking).unwrap_or(&THINK_TAGS);
    Arc::new(Markup::new(calls, thinking, true))
}

fn family(calls: &str) -> Arc<Markup> {
    markup(calls, "")
}

/// `f` has a string `text`, a number `n`, and an `optional` string. `g` declares nothing.
fn tools() -> Arc<[Signature]> {
    let optional = json!({"anyOf": [{"$ref": "#/$defs/name"}, {"type": "null"}]});
    let properties = json!({"text": {"type": "string"}, "n": {"type": "integer"}, "optional": optional});
    let tool = |name: &str, parameters| {
        Signature::of(&Tool { name: name.into(), description: String::new(), parameters })
    };
    [
        tool("f", json!({"properties": properties, "$defs": {"name": {"type": "string"}}})),
        tool("g", json!({})),
    ]
    .into()
}

fn read(markup: &Arc<Markup>, thought: Thought, parts: &[&str]) -> Vec<Piece> {
    let (mut reader, mut pieces) = (Reader::new(markup.clone(), thought, tools()), Vec::new());
    let pushed: Vec<Piece> = parts.iter().flat_map(|part| reader.push(part)).collect();
    pushed.into_iter().chain(reader.finish()).for_each(|piece| piece.append_to(&mut pieces));
    pieces
}

/// The pieces of `text`, given that they are the same wherever it is cut.
#[track_caller]
fn pieces(format: &Arc<Markup>, text: &str) -> Vec<Piece> {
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
            "Hermes",
            "<tool_call>\n{\"name\": \"f\", \"arguments\": A}\n</tool_call>\n<tool_call>{\"name\":\"g\"}</tool_call>\n",
        ),
        (
            "Hermes",
            r#"<tool_call>{"arguments": A, "name": "f"}</tool_call><tool_call>{"name": "g", "arguments": "{}"}"#,
        ),
        (
            "Hermes",
            r#"<tool_call>{"name": "f", "arguments": A</tool_call><tool_call>{"name": "g", "arguments": {}}"#,
        ),
        ("Llama 3", r#"{"name": "f", "parameters": A}; {"type": "function", "name": "g", "parameters": {}}"#),
        ("Llama 3", r#"<|python_tag|>{"name": "f", "parameters": A}{"name": "g", "parameters": {}}"#),
        (
            "Mistral Nemo",
            r#"[TOOL_CALLS] [{"name": "f", "arguments": A, "id": "123456789"}, {"name": "g", "arguments": {}}]"#,
        ),
        ("Mistral", "[TOOL_CALLS]f[CALL_ID]123456789[ARGS]A[TOOL_CALLS]g[ARGS]{}"),
        ("Granite 3", r#"<|tool_call|>[{"name": "f", "arguments": A}, {"arguments": {}, "name": "g"}]"#),
        ("Granite 3", r#"<tool_call>[{"arguments": A, "name": "f"}, {"arguments": {}, "name": "g"}]"#),
        (
            FALLBACK.name,
            "```json\n[{\"name\": \"f\", \"arguments\": A},\n {\"name\": \"g\", \"arguments\": {}}]\n```",
        ),
    ] {
        let text = text.replace(" A", r#" {"a": "}\"<"}"#).replace("]A", r#"]{"a": "}\"<"}"#);
        assert_eq!(pieces(&family(format), &text), both, "{text}");
    }
}

#[test]
fn thinking_and_content_are_parted_from_calls() {
    let text = "\n<think>\nHm, <tool_call>\n\nno.\n</think>\n\nLook: \n<tool_call>{\"name\": \"h\"}</tool_call>\nDone. ";
    let around =
        [Reasoning("Hm, <tool_call>\n\nno.".into()), Content("Look:".into()), Content("Done. ".into())];
    assert_eq!(pieces(&family("Hermes"), text), [&around[..2], &call("h", "{}"), &around[2..]].concat());
    assert_eq!(
        read(&family("Hermes"), Thought::Open, &["a</think>b"]),
        [Reasoning("a".into()), Content("b".into())]
    );
    assert_eq!(read(&family("Hermes"), Thought::Over, &["<think>a"]), [Content("<think>a".into())]);
    assert_eq!(pieces(&family("Hermes"), "<think>cut </th"), [Reasoning("cut </th".into())]);
    assert_eq!(
        pieces(&family("Hermes"), r#"<tool_call>{"name": "f", "arguments": {"cut"#),
        call("f", r#"{"cut"#)
    );
}

#[test]
fn nothing_is_lost_around_a_call() {
    let written = "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"\n\"}}</tool_call>";
    for after in ["[1] is the source", "```py"] {
        let expected = [call("f", r#"{"a": "\u000a"}"#), vec![Content(after.into())]].concat();
        assert_eq!(pieces(&family("Hermes"), &format!("{written}\n{after}")), expected);
    }
    let (markup, text) = (family("Hermes"), format!(" <think> {written} </think>\nNo"));
    assert_eq!(
        Reader::new(markup, Thought::NotBegun, tools()).leaving_thoughts().push(&text),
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
        "<tool_call>\n<function=f>\nno",
    ] {
        for format in all_formats() {
            assert_eq!(pieces(&family(format.name), text), [Content(text.into())], "{}", format.name);
        }
    }
}

#[test]
fn a_call_without_a_mark_may_follow_text_on_a_line_of_its_own() {
    for format in [FALLBACK.name, "Llama 3"] {
        for written in
            [r#"{"name": "f", "arguments": {}}"#, "```json\n{\"name\": \"f\", \"arguments\": {}}\n```"]
        {
            let expected = [vec![Content("Let me look.".into())], call("f", "{}")].concat();
            assert_eq!(pieces(&family(format), &format!("Let me look.\n{written}")), expected);
        }
    }
}

#[test]
fn a_bare_value_gets_its_type_from_the_schema() {
    let read_as = |key: &str, value: &str| {
        let text = format!(
            "<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
        );
        let [_, Arguments(json)] = &pieces(&family("Qwen XML"), &text)[..] else { panic!("{text}") };
        serde_json::from_str::<Value>(json).unwrap()[key].take()
    };
    for (key, value, expected) in [
        ("text", "7", json!("7")),
        ("text", "\n  a </parameter> b\n", json!("\n  a </parameter> b\n")),
        ("n", "7", json!(7)),
        ("n", "seven", json!("seven")),
        ("optional", "7", json!("7")),
        ("optional", "None", Value::Null),
        ("undeclared", "{'a': [True, (1, 'it\\'s')]}", json!({"a": [true, [1, "it's"]]})),
    ] {
        assert_eq!(read_as(key, value), expected);
    }
}

#[test]
fn a_string_is_streamed_as_it_comes_in_every_format() {
    let calls = [ToolCall { id: "1".into(), name: "f".into(), arguments: json!({"text": "one two"}) }];
    for format in all_formats() {
        let written = format.write(&calls);
        let start = &written[..written.find("two").unwrap()];
        let found = Reader::new(family(format.name), Thought::Over, tools()).push(start);
        assert!(
            matches!(&found[..], [Call(_), Arguments(json)] if json.ends_with("\"one ")),
            "{}: {found:?}",
            format.name
        );
    }
}

#[test]
fn thinking_is_read_as_each_family_writes_it() {
    let (thought, said) = (|| vec![Reasoning("Hm.".into())], || vec![Content("So.".into())]);
    let harmony = markup("Harmony", "<|channel|>");
    let analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    for (markup, text, expected) in [
        (&harmony, format!("{analysis}<|channel|>final<|message|>So."), [thought(), said(), vec![]]),
        (
            &harmony,
            format!("{analysis}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{}}"),
            [thought(), vec![], call("f", "{}")],
        ),
        (
            &harmony,
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}".into(),
            [vec![], said(), call("f", "{}")],
        ),
        (
            &markup("Gemma 4", "<channel|>"),
            "<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:f{n:1}<tool_call|>".into(),
            [thought(), said(), call("f", r#"{"n":1}"#)],
        ),
        // Ministral calls a tool without closing its thinking.
        (&markup("Mistral", "[/THINK]"), "[THINK]Hm.[TOOL_CALLS]f[ARGS]{}".into(), [thought(), vec![], call("f", "{}")]),
    ] {
        assert_eq!(pieces(markup, &text), expected.concat(), "{text}");
    }
}

fn random_text(rng: &mut Rng) -> String {
    let parts = [
        "<think>",
        "<tool_call>",
        "[ARGS]",
        "\"",
        "'",
        "\\",
        "}",
        "{",
        ")",
        ",",
        "é",
        "\n",
        "name",
        " ",
        "7",
        "<",
    ];
    rng.choose_multiple(parts, 3).concat()
}

fn random_json(rng: &mut Rng, depth: usize) -> Value {
    match rng.usize(..6) {
        0 if depth < 2 => {
            (0..rng.usize(..3)).map(|key| (format!("key{key}"), random_json(rng, depth + 1))).collect()
        }
        1 if depth < 2 => (0..rng.usize(..3)).map(|_| random_json(rng, depth + 1)).collect(),
        // Only a schema could tell a string from a value that it spells.
        2 if depth > 0 => random_text(rng).into(),
        3 => rng.choice([json!(null), json!(true), json!(-1.5)]).unwrap(),
        _ => json!(rng.i8(..)),
    }
}

#[test]
fn whatever_calls_are_written_are_read_back() {
    let mut rng = Rng::with_seed(1);
    for format in all_formats().flat_map(|format| [format; 8]) {
        let random = |name: &&str| {
            let arguments = match *name {
                "f" => json!({"other": random_json(&mut rng, 0), "text": random_text(&mut rng)}),
                _ => json!({}),
            };
            ToolCall { id: "1".into(), name: (*name).into(), arguments }
        };
        let calls: Vec<ToolCall> = ["f", "g", "f"].iter().map(random).collect();
        let (calls, thinking) = (
            &calls[rng.usize(..3)..],
            THINKING_FORMATS.iter().find(|thinking| {
                !thinking.next_message.is_empty()
                    && format.between.starts_with(thinking.close)
                    && format.between.contains(thinking.next_message)
            }),
        );
        let written = format.write(calls);
        let found = pieces(&markup(format.name, thinking.map_or("", |thinking| thinking.sign)), &written);
        assert_eq!(found.len(), 2 * calls.len(), "{written}: {found:?}");
        for (pair, call) in found.chunks(2).zip(calls) {
            let [Call(name), Arguments(text)] = pair else { panic!("{written}: {found:?}") };
            let arguments = serde_json::from_str::<Value>(text).unwrap_or_default();
            assert_eq!((name, &arguments), (&call.name, &call.arguments), "{written}: {text}");
        }
    }
}
