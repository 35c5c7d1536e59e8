//! `harness snapshot`.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Folder, Run, harness};

#[test]
fn holders_are_ranked_by_what_they_alone_keep_alive_and_two_snapshots_show_what_grew() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/holdings.py");
    let mut program =
        Command::new("python3").arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (folder, pid, mut output) = (Folder::new(), program.id(), program.stdout.take().unwrap());
    let mut take = |name: &str| -> Value {
        output.read_exact(&mut [0]).unwrap();
        harness(&format!("snapshot --pid {pid} --json")).arg(folder.path(name)).exits(0);
        serde_json::from_str(&folder.read(name)).unwrap()
    };
    let first = take("first");
    // What the list and the index both have is neither's.
    let expected = [
        ("`frames`", 150e6, 1500),
        ("`.by_user`: dict", 9e6, 8000),
        ("`.recent`: collections.deque", 4.1e6, 1000),
    ];
    for (holder, (name, bytes, entries)) in first["holders"].as_array().unwrap().iter().zip(expected) {
        assert!(holder["held_by"].to_string().contains(name) && holder["entries"] == entries, "{first:#}");
        assert!((holder["bytes"].as_f64().unwrap() / bytes - 1.0).abs() < 0.05, "{holder:#}");
    }
    assert_eq!(first["holders"][0]["objects"][0], json!({"type": "bytes", "count": 1500}));
    assert_eq!(first["holders"][2]["cap_entries"], 5000);
    let parts = ["holders", "rest"].into_iter().flat_map(|list| first[list].as_array().unwrap());
    assert_eq!(first["rss_bytes"], parts.map(|part| part["bytes"].as_u64().unwrap()).sum::<u64>());
    assert!(!first.to_string().contains("secret"));

    program.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    take("second");
    let changes = harness("compare").args(["first", "second"].map(|name| folder.path(name))).exits(0);
    let top = changes.lines().nth(2).unwrap();
    assert!(top.contains("+3.9 MiB") && top.ends_with("deque, from 1,000 to 2,000 entries"), "{changes}");
    harness("compare")
        .arg(folder.path("first"))
        .arg(folder.write("other", "{}"))
        .is_refused("only with another");
    assert!(!std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("plateau"));
    assert!(program.wait().unwrap().success());
}

#[test]
fn a_runtime_that_is_not_seen_into_is_said_to_be() {
    let mut program = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    assert!(harness(&format!("snapshot --pid {}", program.id())).exits(0).contains("It is not CPython"));
    assert!(program.wait().unwrap().success());
    harness("snapshot --pid 4000000").is_refused("there is no running process");
}
