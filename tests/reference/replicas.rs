//! Two replicas behind nginx, with the configuration in deploy/.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde_json::{Value, json};

use crate::Background;
use crate::support::{Folder, Server, TINY, free_port, plateau, request};

fn nginx(folder: &Folder, replicas: &[Server; 2]) -> Background {
    let (port, mut site) = (free_port(), include_str!("../../deploy/nginx.conf").to_owned());
    for (shipped, here) in [
        ("10.0.0.1:8080", &replicas[0].address),
        ("10.0.0.2:8080", &replicas[1].address),
        ("127.0.0.1:8000", &format!("127.0.0.1:{port}")),
    ] {
        assert!(site.contains(shipped));
        site = site.replace(shipped, here);
    }
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"))
        .concat();
    let main = "daemon off; master_process off; pid pid; error_log stderr; events {}";
    let configuration =
        folder.write("nginx.conf", format!("{main} http {{ access_log off; {paths} {site} }}"));
    Background::start(
        Command::new("/usr/sbin/nginx")
            .args(["-e", "stderr", "-p"])
            .arg(folder.path(""))
            .arg("-c")
            .arg(configuration),
        port,
    )
}

fn metric(replica: &Server, name: &str) -> u64 {
    let (_, page) = request(&replica.address, "/metrics", &[], None);
    page.lines().find_map(|line| line.strip_prefix(&format!("plateau_{name} "))).unwrap().parse().unwrap()
}

/// Holds three turns, and returns the cached tokens of each. Clients differ in the order of a message's keys.
fn converse(address: &str, number: usize) -> [u64; 3] {
    let message = |role: &str, text: String| match number % 2 {
        0 => json!({"role": role, "content": text}),
        _ => json!({"content": text, "role": role}),
    };
    let mut messages = vec![message("system", "Be brief.".into())];
    [0, 1, 2].map(|turn| {
        messages.push(message("user", format!("{number} \"{turn}\" {}", "é ".repeat(60))));
        let body = json!({"messages": messages, "max_tokens": 30, "stream": true, "stream_options": {"include_usage": true}});
        let (status, text) = request(address, "/v1/chat/completions", &[], Some(&body.to_string()));
        assert!(status == 200 && text.ends_with("data: [DONE]\n\n"), "{status}: {text}");
        messages.push(message("assistant", "Yes.".into()));
        let usage: Value = serde_json::from_str(text.rsplit("data: ").nth(1).unwrap()).unwrap();
        usage["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    })
}

#[test]
#[ignore = "needs nginx"]
fn replicas_stream_keep_their_conversations_and_lose_no_request_to_a_drain() {
    let (folder, mut replicas) = (
        Folder::new(),
        [(); 2].map(|()| Server::start(plateau(&format!("serve {TINY} -t 1 -c 16384 --log-disable")))),
    );
    let proxy = nginx(&folder, &replicas);
    for number in 0..40 {
        let cached = converse(&proxy.address, number);
        assert!(cached[0] == 0 && cached[1] >= 64 && cached[2] > cached[1], "{number}: {cached:?}");
    }
    assert!(replicas.iter().all(|replica| metric(replica, "cached_tokens_total") > 0));

    let (mut connection, body) = (
        TcpStream::connect(&proxy.address).unwrap(),
        r#"{"prompt": "a", "max_tokens": -1, "ignore_eos": true, "stream": true}"#,
    );
    write!(
        connection,
        "POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    assert!(BufReader::new(&connection).lines().any(|line| line.unwrap().starts_with("data: ")));
    assert_eq!(replicas.iter().map(|replica| metric(replica, "requests_running")).sum::<u64>(), 1);
    drop(connection);

    let (next, drained) = (AtomicUsize::new(40), replicas[0].process.id());
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                while let number @ ..400 = next.fetch_add(1, Ordering::Relaxed) {
                    if number == 150 {
                        // SAFETY: the process is this test's child, and has not been waited for.
                        unsafe { libc::kill(drained as i32, libc::SIGTERM) };
                    }
                    converse(&proxy.address, number);
                }
            });
        }
    });
    assert!(replicas[0].process.wait().unwrap().success());
}
