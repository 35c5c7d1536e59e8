//! What Python's containers say of themselves decides verdicts, and one holder is one finding.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Folder, Run, assert_balanced, causes, finding, harness, line_of};

const SOURCE: &str = include_str!("containers.py");

pub fn watch(options: &str, way: &str) -> Command {
    let mut command = harness(&format!("watch --json - {options}"));
    command.args([
        "--",
        "python3",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/containers.py"),
        way,
    ]);
    command
}

#[track_caller]
fn report(way: &str, code: i32) -> Value {
    let report = watch("", way).json(code);
    assert_balanced(&report);
    report
}

fn count_of(finding: &Value, kind: &str) -> Option<u64> {
    finding["objects"].as_array().unwrap().iter().find(|object| object["type"] == kind)?["count"].as_u64()
}

#[test]
fn a_container_with_a_cap_is_bounded_while_it_fills() {
    for way in ["deque", "lru", "queue", "asyncio"] {
        let report = report(way, 0);
        let cache = finding(&report, "bounded-cache");
        assert_eq!([&cache["entries"], &cache["cap_entries"]], [40, 100], "{way}");
        assert!((5_000_000..5_200_000).contains(&cache["bytes_when_full"].as_u64().unwrap()), "{cache:#}");
        let is_its_entry = |entry: &Value| entry["kind"] == "bounded" && entry["rule"] == "cap";
        assert!(report["balance"].as_array().unwrap().iter().any(is_its_entry), "{:#}", report["balance"]);
    }
}

/// Its middle is a thousand blocks away from either end.
#[test]
fn a_long_deque_bounds_all_of_its_entries() {
    let report = report("long", 0);
    let cache = finding(&report, "bounded-cache");
    assert_eq!([&cache["entries"], &cache["cap_entries"]], [120_000, 200_000]);
}

#[test]
fn a_container_whose_length_stands_still_is_full() {
    let report = report("turnover", 0);
    assert_eq!(finding(&report, "bounded-cache")["entries"], 28);
}

#[test]
fn a_cap_excuses_only_what_it_bounds() {
    for way in ["huge", "some", "inside", "swelling"] {
        assert_eq!(causes(&report(way, 1))[0], "leak", "{way}");
    }
    let report = report("both", 1);
    assert_eq!(finding(&report, "leak")["held_by"][0], "`log`, a global of containers.py");
}

#[test]
fn two_lists_of_one_constructors_objects_are_two_findings_and_a_weak_set_beside_a_list_is_none() {
    let two = report("two", 1);
    let mut holders =
        Vec::from_iter(two["findings"].as_array().unwrap().iter().map(|leak| &leak["held_by"][0]));
    holders.sort_by_key(|holder| holder.as_str());
    assert_eq!(
        json!(holders),
        json!(["`log`, a global of containers.py", "`other_log`, a global of containers.py"])
    );

    let weak = report("weak", 1);
    let leak = finding(&weak, "leak");
    assert_eq!((causes(&weak), &weak["undecided"]), (vec!["leak"], &json!([])));
    assert_eq!(
        (&leak["entries"], &leak["cap_entries"], count_of(leak, "Job")),
        (&json!(800), &json!(null), Some(800))
    );
}

#[test]
fn tasks_are_counted_by_where_they_wait_and_threads_by_where_they_were_started() {
    let tasks = report("tasks", 1);
    let kind = format!("task serve, waiting at {}", line_of("containers.py", SOURCE, "# waits"));
    assert_eq!(
        (causes(&tasks), count_of(&tasks["findings"][0], &kind)),
        (vec!["leak"], Some(40)),
        "{:#}",
        tasks["findings"][0]["objects"]
    );

    let threads = report("threads", 1);
    let kind = format!("thread started at {}", line_of("containers.py", SOURCE, "# starts"));
    assert_eq!(
        (causes(&threads), count_of(&threads["findings"][0], &kind)),
        (vec!["resource-leak"], Some(40))
    );
}

#[test]
fn a_pool_that_starts_its_second_thread_is_no_leak() {
    report("pool", 0);
}

#[test]
fn a_package_is_a_library_in_any_folder_unless_it_is_declared_the_users() {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("store-1.0.dist-info")).unwrap();
    folder.write("store-1.0.dist-info/RECORD", "store.py,,\n");
    let package = folder.write("store.py", "kept = []\ndef keep():\n    kept.append(bytearray(9000))\n");
    let script =
        "import ctypes, store\nfor _ in range(9):\n    store.keep()\n    ctypes.CDLL(None).plateau_round()\n";
    let script = folder.write("app.py", script);
    for (options, line) in
        [(String::new(), "app.py:3"), (format!("--own-code {}", package.display()), "store.py:3")]
    {
        let report = harness(&format!("watch --json - {options} -- python3")).arg(&script).json(1);
        assert!(finding(&report, "leak")["location"].as_str().unwrap().ends_with(line), "{options}");
    }
    harness("watch --own-code /no/such/folder -- true").is_refused("cannot find --own-code");
}
