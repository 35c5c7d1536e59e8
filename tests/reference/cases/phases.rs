//! Cases whose verdict depends on when memory was kept, or on what a sensor shows of it.

use std::process::Command;

use super::watch::{CLEAN, LEAK, MIB, NOT_CLEAN, NOT_LEAK, Watch, case, compile, line_of, onnx_model, tool};
use crate::support::{Folder, Run, causes, harness};

fn script(name: &str, arguments: &str) -> Watch {
    let package = concat!(env!("CARGO_MANIFEST_DIR"), "/python");
    Watch::new("").env("PYTHONPATH", package).python("service", name, arguments)
}

#[test]
#[ignore = "needs the cases"]
fn a_second_of_other_work_does_not_hide_the_main_loops_leak() {
    for when in ["before", "after"] {
        let seen = script("then_report.py", when).ends(LEAK);
        seen.has_leaks(1).leads_with("leak", 1200 * 150_000).is_held_by("`results`");
    }
}

#[test]
#[ignore = "takes 10 s"]
fn a_leak_before_a_long_sleep_is_found_and_its_global_is_named() {
    let folder = Folder::new();
    let script = "import time\nkept = []\nfor _ in range(300):\n    kept.append(bytearray(b'x') * 100_000)\n    \
                  time.sleep(0.005)\ntime.sleep(8)\nprint('done')\n";
    let seen =
        Watch::new("").program("python3", "").program(folder.write("sleeps.py", script), "").ends(LEAK);
    seen.leads_with("leak", 300 * 100_000).is_held_by("`kept`");
}

#[test]
#[ignore = "takes 10 s"]
fn threads_that_end_one_after_another_are_no_swing() {
    let folder = Folder::new();
    let script = "import threading, time\nready = threading.Barrier(100)\ndef work(seconds):\n    \
                  buffer = bytearray(b'x') * 200_000\n    ready.wait()\n    end = time.monotonic() + seconds\n    \
                  while time.monotonic() < end:\n        [str(n) for n in range(20)]\n        time.sleep(0.05)\n\
                  for n in range(100):\n    threading.Thread(target=work, args=[7 + n / 50]).start()\n";
    Watch::new("").program("python3", "").program(folder.write("threads.py", script), "").ends(CLEAN);
}

#[test]
#[ignore = "needs the cases"]
fn the_last_marks_count_and_sorted_inputs_excuse_nothing() {
    script("marked.py", "late").ends(NOT_CLEAN).shows(&line_of("marked.py", "10 << 20"));
    script("marked.py", "sorted").ends(LEAK).leads_with("leak", 200 * MIB).is_held_by("`kept`");
}

#[test]
#[ignore = "needs the cases"]
fn a_table_that_is_built_once_is_kept() {
    let row_bytes = |digits: u64| 49 + 150 * digits;
    let bytes = 200_000 * row_bytes(6) + 100_000 * row_bytes(5);
    let seen = script("load_once.py", "").ends(CLEAN);
    seen.leads_with("kept", bytes).is_located_at(&line_of("load_once.py", "table = "));
}

#[test]
#[ignore = "needs Python 3.13"]
fn garbage_comes_first_with_its_line_and_its_peak() {
    let seen = Watch::new("").python("python3.13", "garbage.py", "").ends(CLEAN);
    let peak = seen.report["peak_anonymous_bytes"].as_u64().unwrap();
    // Its index and the requests in flight are the rest of the peak.
    seen.leads_with("garbage", peak - 120 * MIB).is_located_at(&line_of("garbage.py", "self.buffer"));
}

#[test]
#[ignore = "needs PyTorch"]
fn workers_copy_the_pages_of_a_list_and_not_of_an_array() {
    let watch = |rows| Watch::new("").python("torch", "loader.py", rows).ends(CLEAN);
    // Each of the two workers reads half of the rows, and a page has rows of both.
    watch("list").finds("copy-on-write", 85..200).is_held_by("`.rows`");
    assert!(!causes(&watch("array").report).contains(&"copy-on-write"));
}

#[test]
#[ignore = "needs Python 3.13"]
fn the_frame_that_python_puts_under_a_constructor_is_not_the_users() {
    Watch::new("")
        .python("python3.13", "constructor.py", "")
        .ends(LEAK)
        .has_leaks(1)
        .is_located_at("constructor.py:7");
}

#[test]
#[ignore = "needs the cases"]
fn free_chunks_in_a_forked_worker_are_no_leak() {
    let folder = Folder::new();
    let mut running = Command::new(compile(&folder, "fragile", "")).arg("holes").spawn().unwrap();
    let ran = harness(&format!("watch --duration 12s --pid {}", running.id())).run();
    running.wait().unwrap();
    assert!(NOT_LEAK.contains(&ran.code), "{}", ran.out);
}

#[test]
#[ignore = "needs onnxruntime 1.20.1 and a model"]
fn an_arena_that_follows_the_largest_shape_comes_before_numpys_small_cache() {
    let watch = Watch::new("").program(tool("reported/bin/python"), "").program(case("ort_arena.py"), "");
    let seen = watch.program(onnx_model(), "").ends(NOT_LEAK);
    let first = seen.screen.lines().find(|line| line.contains("ort_arena.py:"));
    assert!(
        first.is_some_and(|line| line.contains(&line_of("ort_arena.py", "session.run"))),
        "{}",
        seen.screen
    );
}

#[test]
#[ignore = "needs a C compiler"]
fn generated_programs_keep_the_promises() {
    let generator = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/cases/generated.py");
    let arguments = [generator, env!("CARGO_BIN_EXE_harness"), "0", "9", "--properties"];
    Command::new("python3").args(arguments).exits(0);
}
