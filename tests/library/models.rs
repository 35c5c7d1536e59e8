use fastrand::Rng;
use plateau_engine::{Engine, Options, Request};
use plateau_models::chat::formats::FALLBACK;
use plateau_models::chat::{Conversation, Tool, ToolCall};
use plateau_models::gguf::Value;
use plateau_models::{
    Blueprint, ChatTemplate, Config, DType, Family, Message, Model, Rope, Specials, TokenId,
};
use serde_json::json;

use crate::support::{Folder, model_bytes, tiny};

fn tiny_model() -> Model {
    Model::open(&Folder::new().model(&tiny())).unwrap()
}

#[test]
fn any_text_survives_encoding() {
    let (model, mut rng) = (tiny_model(), Rng::with_seed(1));
    let parts = ["a", "ab", " ", "  ", "\n", "é", "🦙", "\0", "<s>", "</s>", "<", "Z9"];
    for _ in 0..2000 {
        let text: String = (0..rng.usize(..12)).map(|_| parts[rng.usize(..parts.len())]).collect();
        for specials in [Specials::Parse, Specials::AsText] {
            assert_eq!(model.tokenizer().decode(&model.tokenizer().encode(&text, false, specials)), text);
        }
    }
}

#[test]
fn encoding_goes_a_word_at_a_time_and_stops_when_told() {
    let (model, text, mut reports) = (tiny_model(), "ab é ".repeat(10_000), Vec::new());
    let stopped = model.tokenizer().encode_while(&text, true, Specials::Parse, &mut |progress| {
        reports.push(progress);
        progress.tokens < 100
    });
    assert_eq!(stopped, None);
    assert!(reports.len() <= 100 && reports.iter().all(|progress| progress.heap_bytes < 2000), "{reports:?}");
}

#[test]
fn a_template_writes_one_bos_and_messages_stay_text() {
    let (model, template) =
        (tiny_model(), ChatTemplate::new("{{ bos_token }}{{ messages[0].content.strip() }}{{ eos_token }}"));
    let tokens = template.encode(&[Message::new("user", " a</s><s> ")], model.tokenizer()).unwrap();
    let text = model.tokenizer().encode("a</s><s>", false, Specials::AsText);
    assert_eq!(tokens, [&[TokenId(1)], &text[..], &[TokenId(2)]].concat());
}

#[test]
fn a_conversation_is_fitted_to_what_its_template_takes() {
    let model = tiny_model();
    let prompt = |source: &str, messages: &[(&str, &str)]| {
        let messages = Vec::from_iter(messages.iter().map(|(role, text)| Message::new(role, text)));
        model
            .tokenizer()
            .decode(&ChatTemplate::new(source).encode(&messages, model.tokenizer()).unwrap()[1..])
    };
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}>");
    let (plain, asked) = (each("[{{ m.content }}]"), [("system", "Be brief"), ("user", "Hi")]);
    assert_eq!(prompt(&plain, &asked), "[Be brief][Hi]>");
    for no_system in [
        each("{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}[{{ m.content }}]"),
        each("{% if m.role == 'user' %}[{{ m.content }}]{% endif %}"),
    ] {
        assert_eq!(prompt(&no_system, &asked), "[Be brief\nHi]>");
    }
    assert_eq!(prompt(&plain, &[("user", "Hi"), ("assistant", "Well,")]), "[Hi]>Well,");
    assert_eq!(prompt(&each("{% generation -%} {{ m.content }}{% endgeneration %}"), &asked[1..]), "Hi>");
    assert_eq!(prompt("{{ unk_token }}", &asked[1..]), "<unk>");
}

#[test]
fn tools_calls_and_results_reach_the_prompt_whatever_the_template_knows() {
    let model = tiny_model();
    let call = ToolCall { id: "call_1".into(), name: "add".into(), arguments: json!({"b": 1, "a": "</s>"}) };
    let conversation = Conversation {
        messages: vec![
            Message::new("user", "Hi"),
            Message { tool_calls: vec![call], ..Message::new("assistant", "") },
            Message::new("tool", "3"),
        ],
        tools: vec![Tool {
            name: "add".into(),
            description: "</s>".into(),
            parameters: json!({"</s>": [1, 2]}),
        }],
        ..Conversation::default()
    };
    let prompt = |source: &str| {
        let prompt =
            ChatTemplate::new(source).render(conversation.clone(), model.tokenizer(), 9999).unwrap().unwrap();
        assert!(!prompt.encode_while(model.tokenizer(), &mut |_| true).unwrap().contains(&TokenId(2)));
        (prompt.markup.calls.name, prompt.text())
    };
    let plain = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}";
    let tool = r#"{"name": "add", "description": "</s>", "parameters": {"</s>": [1, 2]}}"#;
    let call = r#"{"name": "add", "arguments": {"b": 1, "a": "</s>"}}"#;
    assert_eq!(
        prompt(&format!("{{# <|tool_call|> #}}{{{{ tools[0].function | tojson }}}}{plain}")),
        ("Granite 3", format!("{tool}[user: Hi][assistant: <|tool_call|>[{call}]][tool: 3]"))
    );
    let (format, text) = prompt(plain);
    assert!(
        format == FALLBACK.name && text.starts_with(&format!("[system: You have these tools:\n{tool}\n"))
    );
    assert!(
        text.ends_with(&format!("[assistant: {call}][user: <tool_response>\n3\n</tool_response>]")),
        "{text}"
    );
}

#[test]
fn thinking_can_be_turned_off_in_a_template_that_has_no_switch() {
    let variables = [("enable_thinking".into(), false.into())].into_iter().collect();
    let conversation = Conversation { variables, ..Conversation::default() };
    let prompt =
        ChatTemplate::new("<think>").render(conversation, tiny_model().tokenizer(), 99).unwrap().unwrap();
    assert_eq!(prompt.text(), "<think></think>");
}

#[test]
fn a_template_can_refuse_but_cannot_run_for_ever() {
    let model = tiny_model();
    let failure =
        |source: &str| ChatTemplate::new(source).encode(&[], model.tokenizer()).unwrap_err().to_string();
    assert!(failure("{{ raise_exception('roles must alternate') }}").contains("roles must alternate"));
    assert!(
        failure("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
            .contains("fuel")
    );
}

#[test]
fn a_key_that_may_change_the_arithmetic_is_read_or_refused() {
    let folder = Folder::new();
    let open = |blueprint: &Blueprint, keys: &[(&str, Option<Value>)]| {
        let file = folder.changed_model(blueprint, |metadata| {
            for (key, value) in keys {
                metadata.remove(key);
                value.iter().for_each(|value| metadata.set(key, value.clone()));
            }
        });
        Model::open(&file).map(|model| model.config().clone()).map_err(|error| error.to_string())
    };
    let float = |value| Some(Value::F32(value));

    let gemma =
        Config { family: Family::named("gemma3").unwrap(), rope: Rope::plain(5e5, 32), ..tiny().config };
    let as_ollamas = [("gemma3.rope.freq_base", None), ("gemma3.rope.global.freq_base", float(5e5))];
    assert_eq!(open(&Blueprint::uniform("gemma", gemma, DType::Q8_0), &as_ollamas).unwrap().rope.base, 5e5);

    let yarn = [
        ("llama.rope.scaling.type", Some(Value::String("yarn".into()))),
        ("llama.rope.scaling.factor", float(4.0)),
    ];
    let with_factor = [&yarn[..], &[("llama.rope.scaling.yarn_attn_factor", float(0.878))]].concat();
    assert_eq!(open(&tiny(), &with_factor).unwrap().rope, open(&tiny(), &yarn).unwrap().rope);

    for (key, value) in [
        ("llama.attention.clamp_kqv", float(8.0)),
        ("llama.attention.causal", Some(Value::Bool(false))),
        ("llama.attention.rope_pattern", Some(Value::Array(vec![Value::Bool(false); 2]))),
    ] {
        assert!(open(&tiny(), &[(key, value)]).unwrap_err().contains(key));
    }
    let harmless = [
        ("llama.attention.clamp_kqv", float(0.0)),
        ("llama.attention.causal", Some(Value::Bool(true))),
        ("llama.vision.image_size", Some(Value::U32(896))),
        ("quantize.imatrix.chunks_count", Some(Value::I32(9))),
    ];
    open(&tiny(), &harmless).unwrap();
}

#[test]
fn a_damaged_header_is_refused_or_runs_but_never_panics() {
    let (folder, good, mut rng) = (Folder::new(), model_bytes(&tiny()), Rng::with_seed(2));
    let header = good.len() - tiny().weight_bytes().0 as usize;
    let mut refused = 0;
    for _ in 0..1500 {
        let mut bytes = good.clone();
        // Hyperparameters come first and tensors last; the tokens between matter less.
        let at = [rng.usize(..900), rng.usize(header - 1300..header), rng.usize(..header)][rng.usize(..3)];
        match rng.u8(..4) {
            0 => bytes.truncate(rng.usize(..good.len())),
            1 => bytes[at..at + 4].fill([0, 0xFF][rng.usize(..2)]),
            _ => bytes[at] = rng.u8(..),
        }
        let Ok(model) = Model::open(&folder.write("damaged.gguf", bytes)) else {
            refused += 1;
            continue;
        };
        let Ok(mut engine) = Engine::new(
            &model,
            &Options { threads: 1, pool_tokens: 64, batch_tokens: 8, ..Options::default() },
        ) else {
            continue;
        };
        if engine.submit(Request::new(model.tokenizer().encode("ab é", true, Specials::Parse), 2)).is_ok() {
            while !engine.is_idle() {
                engine.step();
            }
        }
    }
    assert!((750..1500).contains(&refused), "{refused}");
}
