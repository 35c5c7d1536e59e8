use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use plateau_models::chat::formats::FALLBACK;
use plateau_models::chat::{Conversation, Ending, Piece, Reader, Signature, Thought, Tool, ToolCall};
use plateau_models::{ChatTemplate, Message, Model};
use serde_json::{Value, json};

use crate::support::{Folder, Run, Server, TINY, plateau, request, tiny};
use crate::{given, llama_cpp_source};

const TEMPLATES: [(&str, &str); 9] = [
    ("Qwen-Qwen2.5-7B-Instruct", "Hermes"),
    ("Qwen-Qwen3-0.6B", "Hermes"),
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "Hermes"),
    ("ibm-granite-granite-4.0", "Hermes"),
    ("ibm-granite-granite-3.3-2B-Instruct", "Granite 3"),
    ("meta-llama-Llama-3.1-8B-Instruct", "Llama 3"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "Mistral Nemo"),
    ("Mistral-Small-3.2-24B-Instruct-2506", "Mistral"),
    ("Qwen3-Coder", "Qwen XML"),
];

/// Takes a body and the templates' files, and prints their prompts.
const RENDER: &str = "
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template as render
body = json.loads(sys.argv[1])
prompt = lambda path: render(
    [body['messages']], body['tools'], chat_template=open(path).read(), add_generation_prompt=True,
    bos_token='<s>', eos_token='</s>')[0][0]
print(json.dumps([prompt(path) for path in sys.argv[2:]]))
";

#[test]
#[ignore = "needs models' chat templates and transformers"]
fn conversations_with_tools_are_rendered_as_transformers_does() {
    let schema = json!({"type": "object", "properties": {"city": {"type": "string", "description": "<a> é"}}, "required": ["city"]});
    let call = json!({"id": "abcdef123", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}});
    let body = json!({
        "tools": [{"type": "function", "function": {"name": "weather", "description": "It's weather", "parameters": schema}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Is it cold?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "{\"degrees\": 3}", "tool_call_id": "abcdef123"},
        ],
    })
    .to_string();
    let paths = TEMPLATES.map(|(name, _)| llama_cpp_source(&format!("models/templates/{name}.jinja")));
    let expected = Command::new(given("PLATEAU_TEST_TOOLS", "torch/bin/python"))
        .args(["-c", RENDER, &body])
        .args(&paths)
        .json(0);

    for (index, (name, format)) in TEMPLATES.into_iter().enumerate() {
        let template = ChatTemplate::new(&fs::read_to_string(&paths[index]).unwrap());
        assert_eq!(template.markup().unwrap().calls.name, format, "{name}");

        let mut command = plateau(&format!("serve {TINY} --chat-template-file"));
        command.arg(&paths[index]);
        let server = Server::start(command);
        let answer: Value =
            serde_json::from_str(&request(&server.address, "/apply-template", &[], Some(&body)).1).unwrap();
        let prompt = answer["prompt"].as_str().unwrap();
        match format {
            // This template drops calls, so they are written into the message.
            "Granite 3" => {
                let calls = r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Köln"}}]"#;
                assert!(prompt.contains(calls) && prompt.replace(calls, "") == expected[index], "{prompt}");
            }
            // This one drops the system message after a result.
            "Mistral Nemo" => assert!(
                prompt.contains("Be brief.\n") && prompt.replace("Be brief.\n", "") == expected[index],
                "{prompt}"
            ),
            _ => assert_eq!(prompt, expected[index], "{name}"),
        }
    }
}

/// Every template of llama.cpp's, by name.
fn all_templates() -> Vec<(String, ChatTemplate)> {
    let paths =
        fs::read_dir(llama_cpp_source("models/templates")).unwrap().map(|entry| entry.unwrap().path());
    let mut paths =
        Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")));
    paths.sort();
    let named = |path: &PathBuf| {
        (
            path.file_stem().unwrap().to_str().unwrap().into(),
            ChatTemplate::new(&fs::read_to_string(path).unwrap()),
        )
    };
    paths.iter().map(named).collect()
}

fn edit_tool() -> Tool {
    let property = |kind: &str| json!({"type": kind, "description": "a"});
    let lines = json!({"type": "array", "description": "a", "items": {"type": "string"}});
    let properties = json!({"count": property("integer"), "force": property("boolean"), "lines": lines, "path": property("string"), "text": property("string")});
    let parameters = json!({"type": "object", "properties": properties, "required": ["path"]});
    Tool { name: "edit_file".into(), description: "TOOL_DESCRIPTION".into(), parameters }
}

fn edit_call(number: usize) -> ToolCall {
    let text = "print(\"Köln\")\n  <b>1, 2</b>";
    let arguments =
        json!({"count": 3, "force": true, "lines": ["a", "7"], "path": format!("{number}24"), "text": text});
    ToolCall { id: format!("call_{number}"), name: "edit_file".into(), arguments }
}

/// A message for each letter: `s`ystem, `u`ser, `a`ssistant, a `c`all with text beside it, two `C`alls with text and
/// thinking, and a `r`esult. Each text is `TEXT_` and its message's number.
fn conversation(letters: &str) -> Conversation {
    let (mut messages, mut unanswered) = (Vec::new(), Vec::new());
    for (index, letter) in letters.char_indices() {
        let role =
            [('s', "system"), ('u', "user"), ('r', "tool")].into_iter().find(|(own, _)| *own == letter);
        let mut message = Message::new(role.map_or("assistant", |(_, role)| role), &format!("TEXT_{index}_"));
        let calls = "cC".find(letter).map_or(0, |place| place + 1);
        message.tool_calls.extend((0..calls).map(|number| edit_call(10 * index + number)));
        message.reasoning = (letter == 'C').then(|| "THINKING".into());
        unanswered.splice(..0, message.tool_calls.iter().rev().map(|call| call.id.clone()));
        message.tool_call_id = unanswered.pop_if(|_| letter == 'r');
        messages.push(message);
    }
    Conversation { messages, tools: vec![edit_tool()], ..Conversation::default() }
}

fn render(template: &ChatTemplate, conversation: Conversation) -> Result<String, String> {
    static MODEL: LazyLock<Model> = LazyLock::new(|| Model::open(&Folder::new().model(&tiny())).unwrap());
    let prompt =
        template.render(conversation, MODEL.tokenizer(), 1 << 20).map_err(|error| error.to_string())?;
    Ok(prompt.unwrap().text())
}

/// Those that take a plain question. The others are for speech or translation.
fn chat_templates() -> Vec<(String, ChatTemplate)> {
    let (usable, others): (Vec<_>, Vec<_>) = all_templates().into_iter().partition(|(_, template)| {
        render(template, conversation("u")).is_ok_and(|prompt| prompt.contains("TEXT_0_"))
    });
    let others = Vec::from_iter(others.into_iter().map(|(name, _)| name));
    println!("{} templates render; these do not: {others:?}", usable.len());
    assert_eq!(others, NOT_RENDERED);
    usable
}

/// FireFunction's wants its tools in a variable of its own, even if there are none.
const NOT_RENDERED: [&str; 6] = [
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "fireworks-ai-llama-3-firefunction-v2",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
];

#[test]
#[ignore = "needs models' chat templates"]
fn no_template_loses_any_text_of_an_agents_conversation() {
    let mut faults = Vec::new();
    for (name, template) in chat_templates() {
        for letters in ["ssuucr", "ssuucrau", "suCrrscrsauu", "auacrusaau", "ucrcrcrau"] {
            let conversation = conversation(letters);
            let calls = conversation.messages.iter().flat_map(|message| &message.tool_calls);
            let mut texts =
                Vec::from_iter(calls.map(|call| call.arguments["path"].as_str().unwrap().to_owned()));
            texts.extend(
                conversation
                    .messages
                    .iter()
                    .map(|message| message.content.clone())
                    .chain(["TOOL_DESCRIPTION".into()]),
            );
            let lost = render(&template, conversation)
                .map(|prompt| Vec::from_iter(texts.into_iter().filter(|text| !prompt.contains(text))));
            faults.extend((lost != Ok(Vec::new())).then(|| format!("{name}, {letters}: {lost:?}")));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
#[ignore = "needs models' chat templates"]
fn every_templates_own_call_is_read_back_wherever_it_is_cut() {
    let (mut faults, mut in_fallback) = (Vec::new(), Vec::new());
    for (name, template) in chat_templates() {
        let (markup, expected) = (template.markup().unwrap(), edit_call(10));
        println!("{name}: {markup}");
        in_fallback.extend((*markup.calls == FALLBACK).then(|| name.clone()));
        let prompt =
            render(&template, Conversation { ending: Ending::Closed, ..conversation("uc") }).unwrap();
        // What the model would write begins with the text beside the call, or with the call if that comes first.
        let after_question = prompt.split_once("TEXT_0_").unwrap().1;
        let answer = match markup.has_messages() {
            true => &after_question[after_question.find(markup.thinking.next_message).unwrap()..],
            false => after_question,
        };
        let read = |parts: [&str; 2]| {
            let mut reader =
                Reader::new(markup.clone(), Thought::NotBegun, [Signature::of(&edit_tool())].into());
            let mut pieces = Vec::new();
            let all = [reader.push(parts[0]), reader.push(parts[1]), reader.finish()];
            all.into_iter().flatten().for_each(|piece| piece.append_to(&mut pieces));
            pieces
        };
        let whole = read([answer, ""]);
        let is_expected = |pair: &[Piece]| match pair {
            [Piece::Call(name), Piece::Arguments(json)] => {
                *name == expected.name
                    && serde_json::from_str::<Value>(json).is_ok_and(|found| found == expected.arguments)
            }
            _ => false,
        };
        let is_stable = answer.char_indices().all(|(at, _)| read([&answer[..at], &answer[at..]]) == whole);
        faults
            .extend((!whole.windows(2).any(is_expected) || !is_stable).then(|| format!("{name}: {whole:?}")));
    }
    assert!(faults.is_empty(), "{faults:#?}");
    assert_eq!(in_fallback, IN_FALLBACK);
}

/// GigaChat 3, MiniMax M3 and Functionary 3.2 have formats that patterns cannot describe. The others have none.
const IN_FALLBACK: [&str; 8] = [
    "GigaChat3-10B-A1.8B",
    "HuggingFaceTB-SmolLM3-3B",
    "MiniMax-M3",
    "Qwen3-ASR",
    "google-gemma-2-2b-it",
    "llama-cpp-rwkv-world",
    "meetkai-functionary-medium-v3.2",
    "microsoft-Phi-3.5-mini-instruct",
];

fn template(name: &str) -> ChatTemplate {
    ChatTemplate::new(
        &fs::read_to_string(llama_cpp_source(&format!("models/templates/{name}.jinja"))).unwrap(),
    )
}

#[test]
#[ignore = "needs models' chat templates"]
fn a_later_system_message_leaves_the_start_of_the_prompt_as_it_was() {
    for name in [
        "Qwen3.5-4B",
        "HuggingFaceTB-SmolLM3-3B",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "openai-gpt-oss-120b",
        "google-gemma-2-2b-it",
    ] {
        let [before, after] =
            ["suCrr", "suCrrcrs"].map(|letters| render(&template(name), conversation(letters)).unwrap());
        let end = before.find("TEXT_4_").unwrap();
        assert_eq!(before[..end], after[..end], "{name}");
    }
}

#[test]
#[ignore = "needs models' chat templates"]
fn thinking_inside_a_tool_loop_is_shown_again() {
    for name in [
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "Qwen3.5-4B",
        "openai-gpt-oss-120b",
        "google-gemma-4-31B-it",
    ] {
        let prompt = render(&template(name), conversation("uCrr")).unwrap();
        assert!(prompt.contains("THINKING"), "{name}: {prompt}");
    }
}
