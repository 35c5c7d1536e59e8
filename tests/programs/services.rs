//! `harness watch` on a service with an API of its own: `--body` and `--load`.

use std::process::Command;

use crate::support::{Folder, Run, causes, finding, free_port, harness};

pub const SERVICE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/own_service.py");
const BODY: &str = r#"{"text": "private: {prompt}"}"#;

fn with_body(path: &str, body: &str, fault: &str) -> Command {
    with_options_and_body("", path, body, fault)
}

fn with_options_and_body(options: &str, path: &str, body: &str, fault: &str) -> Command {
    let port = free_port();
    let mut command = harness(&format!(
        "watch --json - --budget 30s {options} --workload steady --url 127.0.0.1:{port}{path} --body"
    ));
    command.args([body, "--", "python3", SERVICE, &port.to_string(), fault]);
    command
}

fn with_load(load: &str, fault: &str) -> Command {
    let (port, mut command) = (free_port().to_string(), harness("watch --json - --budget 60s --load"));
    command.arg(load.replace("LOAD", &format!("python3 {SERVICE} {port} load")));
    command.args(["--", "python3", SERVICE, &port, fault]);
    command
}

#[test]
fn any_endpoint_gets_the_controls_that_tell_a_leak_from_a_cache() {
    let folder = Folder::new();
    let file = format!("@{}", folder.write("body.json", format!("\u{FEFF}{BODY}\r\n")).display());
    for (fault, body, cause, holder) in
        [("leak", BODY, "leak", "`audit`"), ("cache", &file, "growing-cache", "`by_text`")]
    {
        let report = with_body("/embed?v=2", body, fault).json(1);
        let found = finding(&report, cause);
        assert!(
            found["per"] == "request" && found["held_by"][0].as_str().unwrap().starts_with(holder),
            "{found:#}"
        );
        assert!(!report.to_string().contains("private"));
    }
    assert_eq!(with_body("/embed?v=2", BODY, "flat").json(0)["requests"]["failed"], 0);
}

#[test]
fn a_server_that_drops_the_connection_on_a_body_that_is_cut_short_has_not_failed() {
    let port = free_port();
    let mut command =
        harness(&format!("watch --json - --workload tiny --url 127.0.0.1:{port}/embed?v=2 --body"));
    command.args([BODY, "--", "python3", SERVICE, &port.to_string(), "flat"]);
    assert_eq!(command.json(0)["requests"]["failed"], 0);
}

#[test]
fn a_few_failures_do_not_take_the_headline_from_a_leak() {
    // One request in 300 fails, so there must be that many however slow the machine is.
    let report = with_options_and_body("--requests 100 --rounds 8", "/embed?v=2", BODY, "flaky").json(1);
    assert!(
        causes(&report) == ["leak", "failing-requests"] && report["failure"].is_null(),
        "{:?}",
        causes(&report)
    );
}

#[test]
fn the_servers_own_words_explain_a_failure() {
    with_body("/other", BODY, "flat").is_refused("HTTP 404: no such route");
    with_body("/embed?v=2", "{text: {prompt}}", "flat").is_refused("--body begins as JSON");
    let report = with_body("/embed?v=2", r#"{"text": {prompt}}"#, "fail").json(4);
    assert!(
        report["failure"].as_str().unwrap().ends_with("HTTP 500: out of device memory for"),
        "{}",
        report["failure"]
    );
}

#[test]
fn each_run_of_the_users_load_is_a_round() {
    let report = with_load("LOAD 20", "leak").json(1);
    let leak = finding(&report, "leak");
    assert!(
        leak["per"] == "round" && leak["bytes_per"].as_u64().unwrap().abs_diff(101_000) < 5000,
        "{leak:#}"
    );
    assert_eq!(causes(&with_load("LOAD 20", "flat").json(0)), [""; 0]);
}

#[test]
fn a_load_that_misses_the_service_is_never_clean() {
    assert!(with_load("sleep 0.1", "leak").json(3)["gaps"].to_string().contains("no busier under the load"));
    with_load("no-such-load-tool", "leak").is_refused("no-such-load-tool");
}
