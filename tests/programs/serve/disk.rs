//! `--cache-dir`, across restarts and kills.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::serve;
use crate::support::{Folder, Run, Server, TINY, harness, plateau, seeds};

fn serve_from(folder: &Folder, options: &str) -> Server {
    let mut command = plateau(&format!("serve {TINY} --threads 1 {options} --cache-dir"));
    command.arg(folder.path("cache"));
    Server::start(command)
}

fn question(seed: u64, tokens: usize) -> Value {
    let mut rng = fastrand::Rng::with_seed(seed);
    let prompt = Vec::from_iter((0..tokens).map(|_| rng.u32(3..512)));
    json!({"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 3})
}

/// The cached tokens, and the answer with its log-probabilities.
fn ask(server: &Server, key: &str, body: &Value) -> (u64, Value) {
    let (_, text) = server.request("/v1/completions", &[("x-api-key", key)], Some(&body.to_string()));
    let mut answer: Value = serde_json::from_str(&text).unwrap();
    (
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().expect(&text),
        answer["choices"].take(),
    )
}

fn stop(mut server: Server) {
    // SAFETY: the process is this test's child, and has not been waited for.
    unsafe { libc::kill(server.process.id() as i32, libc::SIGTERM) };
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_prompt_outlasts_a_restart_for_its_own_key_and_salt_alone() {
    let (folder, mut body) = (Folder::new(), question(1, 300));
    body["cache_salt"] = "pepper".into();
    let server = serve_from(&folder, "--api-key one,two");
    let (_, answer) = ask(&server, "one", &body);
    stop(server);
    let server = serve_from(&folder, "--api-key two,one");
    assert_eq!([ask(&server, "two", &body).0, ask(&server, "one", &question(1, 300)).0], [0, 0]);
    assert_eq!(ask(&server, "one", &body), (256, answer));
    assert!(
        server.request("/metrics", &[("x-api-key", "one")], None).1.contains("restored_tokens_total 256")
    );
}

#[test]
fn a_kill_at_any_moment_changes_no_later_answer() {
    let (folder, plain) = (Folder::new(), serve(""));
    let mut cached_tokens = 0;
    for seed in seeds(8) {
        let (mut server, body) = (serve_from(&folder, "--cache-disk 3MiB"), question(seed, 2000));
        let sent = body.to_string();
        let mut stream = std::net::TcpStream::connect(&server.address).unwrap();
        let head =
            format!("POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", sent.len());
        std::io::Write::write_all(&mut stream, (head + &sent).as_bytes()).unwrap();
        let last_write =
            || std::fs::metadata(folder.path("cache/prefix-cache.index")).unwrap().modified().unwrap();
        let before = last_write();
        (0..2000)
            .take_while(|_| last_write() == before)
            .for_each(|_| std::thread::sleep(Duration::from_millis(1)));
        std::thread::sleep(Duration::from_micros(fastrand::Rng::with_seed(seed).u64(..20_000)));
        server.process.kill().and_then(|()| server.process.wait()).unwrap();
        let (cached, answer) = ask(&serve_from(&folder, "--cache-disk 3MiB"), "", &body);
        assert_eq!(answer, ask(&plain, "", &body).1, "seed {seed}");
        cached_tokens += cached;
    }
    assert!(cached_tokens > 0);
}

#[test]
fn a_limit_on_the_size_of_files_only_makes_the_cache_smaller() {
    let (folder, mut command) = (Folder::new(), Command::new("sh"));
    let server = plateau(&format!("serve {TINY} --threads 1 --cache-dir"));
    // The model is made first, since it is larger than the limit.
    let expected = ask(&serve(""), "", &question(1, 2000));
    command
        .args(["-c", "ulimit -f 400; exec \"$@\"", "sh"])
        .arg(server.get_program())
        .args(server.get_args());
    command
        .arg(folder.path("cache"))
        .envs(server.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let server = Server::start(command);
    assert_eq!(ask(&server, "", &question(1, 2000)), expected);
    stop(server);
}

#[test]
fn a_hunt_is_clean_with_no_allocation_in_a_step_and_documents_come_from_disk() {
    let (folder, load) =
        (Folder::new(), "--workload documents --parallel 2 --prompt-len 300 --gen-len 4 -c 1024 --rounds 5");
    let report =
        harness(&format!("{TINY} --threads 1 {load} --json - --cache-dir")).arg(folder.path("cache")).json(0);
    assert_eq!(report["steps"]["allocations"], 0);
    let last = report["runs"][0]["rounds"].as_array().unwrap().last().unwrap();
    assert!(last["tokens_from_disk"].as_u64() > Some(0), "{last:#}");
}

#[test]
fn a_plan_sizes_the_cache_and_bad_options_are_refused() {
    let plan = harness(&format!(
        "plan {TINY} --device epyc-9654 --memory 1G --prompt-len 640 --cache-disk 4MiB --json -"
    ))
    .json(0);
    // Two layers have two heads of 32, with keys and values of two bytes each and a scale of four.
    assert_eq!([&plan["disk_cache"]["bytes_per_token"], &plan["disk_cache"]["prompts"]], [544, 12]);
    plateau(&format!("serve {TINY} --port 0 --cache-disk 1GiB")).is_refused("needs --cache-dir");
    plateau(&format!("serve {TINY} --port 0 --cache-dir /dev/null/cache")).is_refused("/dev/null/cache");
}
