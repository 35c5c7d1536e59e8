use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{hello, serve};
use crate::support::{Server, seeds};

const MIB: u64 = 1 << 20;
const LARGEST_BODY: usize = (8 << 20) - 200;

impl Server {
    /// A line of the process's status, in bytes.
    fn status(&self, name: &str) -> u64 {
        let text = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        1024 * line.trim_matches(|character: char| !character.is_ascii_digit()).parse::<u64>().unwrap()
    }

    /// Waits until no request holds anything, and only the connection that asks is paid for.
    fn wait_until_idle(&self) {
        self.wait_for("request_memory_bytes", 64 << 10);
    }
}

fn filled(unit: &str) -> String {
    unit.repeat(LARGEST_BODY / unit.len())
}

/// Legal requests that take hundreds of times their size if nothing stops them.
fn large_requests() -> Vec<(&'static str, String)> {
    let messages = Value::from(vec![hello()[0].clone(); 100_000]);
    let scored = json!({"prompt": vec![300; 3000], "n": 128, "echo": true, "logprobs": 20, "max_tokens": 1});
    vec![
        ("/tokenize", json!({"content": filled("ab é "), "with_pieces": true}).to_string()),
        ("/tokenize", json!({"content": filled("a")}).to_string()),
        ("/detokenize", format!(r#"{{"tokens": [{}1]}}"#, filled("1,"))),
        ("/v1/completions", format!(r#"{{"prompt": "a", "ignored": [{}0]}}"#, filled(r#"{"a":0},"#))),
        ("/v1/completions", format!(r#"{{"prompt": [{}[1]]}}"#, filled("[],"))),
        ("/v1/completions", json!({"prompt": filled("a")}).to_string()),
        ("/v1/completions", scored.to_string()),
        ("/v1/chat/completions", json!({"messages": messages}).to_string()),
        ("/v1/embeddings", json!({"input": vec!["a b c"; 2048]}).to_string()),
    ]
}

#[test]
fn large_requests_together_stay_in_the_budget_and_small_ones_are_answered_throughout() {
    let (server, requests, upload) = (serve("--embeddings"), large_requests(), filled(" "));
    let small = || server.post("/v1/completions", &json!({"prompt": "a", "max_tokens": 2}), 200);
    small();
    let (idle, is_done) = (server.status("VmRSS"), AtomicBool::new(false));
    for _ in seeds(1) {
        is_done.store(false, Ordering::Relaxed);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    small();
                }
            });
            let ask = |(path, body): &(&str, String)| server.request(path, &[], Some(body)).0;
            let asked = Vec::from_iter(requests.iter().map(|request| scope.spawn(move || ask(request))));
            let unfinished =
                Vec::from_iter((0..150).map(|_| server.send_part("/v1/completions", &upload, 8 << 20)));
            let statuses = Vec::from_iter(asked.into_iter().map(|thread| thread.join()));
            drop(unfinished);
            is_done.store(true, Ordering::Relaxed);
            assert!(
                statuses.iter().all(|status| matches!(status, Ok(200 | 400 | 413 | 429))),
                "{statuses:?}"
            );
        });
    }
    server.wait_until_idle();
    let statuses =
        Vec::from_iter(requests.iter().map(|(path, body)| server.request(path, &[], Some(body)).0));
    assert_eq!(statuses, [413, 413, 413, 200, 413, 400, 413, 413, 200]);
    server.wait_until_idle();
    let [peak, after] = ["VmHWM", "VmRSS"].map(|name| server.status(name).saturating_sub(idle));
    assert!(peak < 128 * MIB && after < 16 * MIB, "{} and {} MiB", peak / MIB, after / MIB);
}

#[test]
fn an_upload_is_charged_for_what_has_come_and_not_for_what_it_declares() {
    let server = serve("");
    let _stalled = Vec::from_iter((0..24).map(|_| server.send_part("/v1/completions", "{", 6_000_000)));
    server.post("/v1/completions", &json!({"prompt": "a", "max_tokens": 1}), 200);
    server.post(
        "/v1/completions",
        &json!({"prompt": "a", "max_tokens": 1, "ignored": "a".repeat(5_000_000)}),
        200,
    );
    assert!(server.metric("request_memory_bytes") < 4 * MIB);
}

#[test]
fn an_answer_that_outgrows_the_budget_ends_with_an_error_and_gives_everything_back() {
    let server = serve("--request-memory 8MiB --parallel 8");
    let body = json!({"messages": hello(), "n": 8, "logprobs": true, "top_logprobs": 20, "ignore_eos": true});
    server.refuses("/v1/chat/completions", &body, 413, "--request-memory");
    server.wait_until_idle();
    server.wait_for("requests_running", 0);
}

#[test]
fn a_connection_that_the_budget_has_no_room_for_waits_its_turn() {
    let server = serve("--request-memory 8MiB");
    let idle = Vec::from_iter((0..125).map(|_| std::net::TcpStream::connect(&server.address).unwrap()));
    thread::scope(|scope| {
        let (asked, start) = (scope.spawn(|| server.request("/health", &[], None).0), Instant::now());
        while start.elapsed() < Duration::from_millis(200) {
            assert!(!asked.is_finished());
        }
        drop(idle);
        assert_eq!(asked.join().unwrap(), 200);
    });
}
