//! A leak of twice what a clean report says it would see is never clean. tests/library has the same for a hunt.

use std::process::Command;

use crate::support::{Folder, Run, free_port, harness};
use crate::watch::compile;

/// `run` gets the bytes to leak for each of the report's own units.
fn assert_promise_is_kept(unit: &str, run: impl Fn(u64) -> Command) {
    let stated = run(0).json(0)["sensitivity"].take();
    assert_eq!(stated["per"], unit);
    let ran = run(2 * stated["bytes_per"].as_u64().unwrap()).run();
    assert!([1, 3].contains(&ran.code), "{stated}\n{:.2000}", ran.out);
}

fn c_program(flags: &[&str], arguments: &str, unit: &str) {
    let folder = Folder::new();
    let program = compile(&folder, flags);
    assert_promise_is_kept(unit, |rate| {
        let mut command = harness("watch --json - --");
        command.arg(&program).args(arguments.split(' ')).env("RATE", rate.to_string());
        command
    });
}

#[test]
fn with_marks() {
    c_program(&[], "flat", "round");
}

#[test]
fn without_marks() {
    c_program(&[], "flat clock", "second");
}

#[test]
fn from_proc() {
    c_program(&["-static"], "flat clock", "second");
}

#[test]
fn in_python() {
    let script = "import ctypes, sys
kept = None
for _ in range(10):
    if size := int(sys.argv[1]):
        kept = (kept, bytes(size - sys.getsizeof((0, 0)) - sys.getsizeof(b'')))
    ctypes.CDLL(None).plateau_round()
";
    assert_promise_is_kept("round", |rate| {
        let mut command = harness("watch --json - -- python3 -c");
        command.args([script, &rate.to_string()]);
        command
    });
}

#[test]
fn in_a_server() {
    assert_promise_is_kept("request", |rate| {
        let (port, script) =
            (free_port(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/mock_server.py"));
        let mut command = harness(&format!(
            "watch --url 127.0.0.1:{port} --workload steady --budget 2m --json - -- python3"
        ));
        command.args([script, &port.to_string(), &rate.to_string()]);
        command
    });
}
