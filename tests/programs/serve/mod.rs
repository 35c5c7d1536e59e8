//! `plateau serve` over HTTP, on a tiny model of random weights.

mod agents;
mod basics;
mod constraints;
mod dialects;
mod disk;
mod editors;
mod encoders;
mod formats;
mod memory;
mod operations;
mod tools;

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use plateau_models::gguf::Metadata;
use serde_json::{Value, json};

use crate::support::{Folder, Server, TINY, plateau, request, tiny};

fn serve(options: &str) -> Server {
    Server::start(plateau(&format!("serve {TINY} --threads 1 {options}")))
}

/// With a chat template that knows thinking, documents and Hermes' tool calls.
fn serve_agent(options: &str) -> Server {
    const TEMPLATE: &str = "{# <think></think> #}\
        {% for tool in tools %}({{ tool.function.name }}){% endfor %}{% for d in documents %}({{ d.text }}){% endfor %}\
        {% for m in messages %}[{{ m.role }} {{ m.reasoning_content }}|{{ m.content }}|\
        {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ m.tool_call_id }}]{% endfor %}\
        {% if add_generation_prompt %}>{% if enable_thinking is defined %}<think>\
        {% if not enable_thinking %}</think>{% endif %}{% endif %}{% endif %}";
    let mut command = plateau(&format!("serve {TINY} --threads 1 {options}"));
    let folder = Folder::new();
    command.arg("--chat-template-file").arg(folder.write("template", TEMPLATE));
    Server::start(command)
}

fn serve_with_template(template: &str, options: &str) -> Server {
    let mut command = plateau(&format!("serve {TINY} --threads 1 {options} --chat-template"));
    command.arg(template);
    Server::start(command)
}

/// Serves the tiny model with its metadata changed.
fn serve_changed(options: &str, change: impl FnOnce(&mut Metadata)) -> Server {
    let (folder, mut command) = (Folder::new(), plateau(&format!("serve --threads 1 {options} --model")));
    command.arg(folder.changed_model(&tiny(), change));
    Server::start(command)
}

/// A grammar that leaves the model no choice.
fn dictated(text: &str) -> String {
    format!("root ::= {}", json!(text))
}

fn hello() -> Value {
    json!([{"role": "user", "content": "Hi"}])
}

impl Server {
    /// The JSON of each event of the answer to `body` as a stream.
    #[track_caller]
    fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let (status, text) = self.request(path, &[], Some(&body.to_string()));
        assert_eq!(status, 200, "{text}");
        let data =
            text.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|data| *data != "[DONE]");
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// Asserts an error of this status whose message has `words`.
    #[track_caller]
    fn refuses(&self, path: &str, body: &Value, status: u16, words: &str) {
        let error = &self.post(path, body, status)["error"];
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the process is this test's child, and has not been waited for.
        unsafe { libc::kill(self.process.id() as i32, signal) };
    }

    fn request(&self, path: &str, headers: &[(&str, &str)], body: Option<&str>) -> (u16, String) {
        request(&self.address, path, headers, body)
    }

    #[track_caller]
    fn post(&self, path: &str, body: &Value, status: u16) -> Value {
        let (found, text) = self.request(path, &[], Some(&body.to_string()));
        assert_eq!(found, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// Sends a long request, and reads nothing of the answer.
    fn open(&self, stream: bool) -> TcpStream {
        let body = json!({"prompt": "a", "max_tokens": 16_000, "ignore_eos": true, "logprobs": 20, "stream": stream});
        self.send("/v1/completions", &body.to_string())
    }

    fn send(&self, path: &str, body: &str) -> TcpStream {
        self.send_part(path, body, body.len())
    }

    /// Sends the start of a body of `length` bytes.
    fn send_part(&self, path: &str, start: &str, length: usize) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        write!(
            connection,
            "POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{start}"
        )
        .unwrap();
        connection
    }

    fn metric(&self, name: &str) -> u64 {
        let (_, text) = self.request("/metrics", &[], None);
        text.lines().find_map(|line| line.strip_prefix(&format!("plateau_{name} "))).unwrap().parse().unwrap()
    }

    #[track_caller]
    fn wait_for(&self, name: &str, value: u64) {
        let start = Instant::now();
        while self.metric(name) != value {
            assert!(start.elapsed() < Duration::from_secs(60), "{name} is {}", self.metric(name));
        }
    }
}
