use std::fs;
use std::process::Command;

use plateau_models::chat::{CallFormat, Conversation};
use plateau_models::{ChatTemplate, Model};
use serde_json::{Value, json};

use crate::support::{Folder, Run, Server, TINY, plateau, request, tiny};
use crate::{given, llama_cpp_source};

const TEMPLATES: [(&str, CallFormat); 9] = [
    ("Qwen-Qwen2.5-7B-Instruct", CallFormat::Hermes),
    ("Qwen-Qwen3-0.6B", CallFormat::Hermes),
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", CallFormat::Hermes),
    ("ibm-granite-granite-4.0", CallFormat::Hermes),
    ("ibm-granite-granite-3.3-2B-Instruct", CallFormat::Granite),
    ("meta-llama-Llama-3.1-8B-Instruct", CallFormat::Llama3),
    ("mistralai-Mistral-Nemo-Instruct-2407", CallFormat::MistralList),
    ("Mistral-Small-3.2-24B-Instruct-2506", CallFormat::MistralNamed),
    // Its calls are XML.
    ("Qwen3-Coder", CallFormat::Json),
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
    let model = Model::open(&Folder::new().model(&tiny())).unwrap();

    for (index, (name, format)) in TEMPLATES.into_iter().enumerate() {
        let template = ChatTemplate::new(&fs::read_to_string(&paths[index]).unwrap());
        let greeting =
            Conversation { messages: vec![plateau_models::Message::new("user", "Hi")], ..Default::default() };
        assert_eq!(
            template.render(greeting, model.tokenizer(), 1 << 20).unwrap().unwrap().markup.calls,
            format,
            "{name}"
        );

        let mut command = plateau(&format!("serve {TINY} --chat-template-file"));
        command.arg(&paths[index]);
        let server = Server::start(command);
        let answer: Value =
            serde_json::from_str(&request(&server.address, "/apply-template", &[], Some(&body)).1).unwrap();
        let prompt = answer["prompt"].as_str().unwrap();
        match format {
            CallFormat::Json => {
                assert!(prompt.contains(r#"{"name": "weather", "arguments": {"city": "Köln"}}"#), "{prompt}")
            }
            // This template drops calls, so they are written into the message.
            CallFormat::Granite => {
                let calls = r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Köln"}}]"#;
                assert!(prompt.contains(calls) && prompt.replace(calls, "") == expected[index], "{prompt}");
            }
            // This one drops the system message after a result.
            CallFormat::MistralList => assert!(
                prompt.contains("Be brief.\n") && prompt.replace("Be brief.\n", "") == expected[index],
                "{prompt}"
            ),
            _ => assert_eq!(prompt, expected[index], "{name}"),
        }
    }
}
