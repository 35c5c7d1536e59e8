//! `harness watch` on small programs with known faults. They need a C compiler and Python 3.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Folder, Run, causes, finding, free_port, harness};

const SOURCE: &str = include_str!("subject.c");

/// Optimised, so without frame pointers.
fn compile(folder: &Folder, flags: &[&str]) -> PathBuf {
    let (source, program) = (folder.write("subject.c", SOURCE), folder.path("subject"));
    Command::new("cc")
        .args(["-O2", "-g", "-pthread"])
        .args(flags)
        .arg(source)
        .arg("-o")
        .arg(&program)
        .exits(0);
    program
}

fn watch(options: &str, program: &PathBuf, arguments: &str, code: i32) -> Value {
    harness(&format!("watch --json - {options} --")).arg(program).args(arguments.split(' ')).json(code)
}

#[test]
fn each_fault_of_a_c_program_is_named_with_its_line() {
    let folder = Folder::new();
    let program = compile(&folder, &[]);
    for allocator in ["--allocator jemalloc", "--allocator system"] {
        for (fault, cause, code_on_line, bytes_per) in [
            ("malloc", "leak", "malloc(3000)", Some(3000)),
            ("list", "leak", "calloc(1", Some(208)),
            ("mmap", "mapping-leak", "mmap(NULL", Some(65_536)),
            ("pages", "mapping-leak", "i < 20000", Some(20_000 * 4096)),
            ("thread", "resource-leak", "pthread_create(threads", None),
        ] {
            let report = watch(allocator, &program, fault, 1);
            assert_eq!(causes(&report), [cause], "{fault} {allocator}");
            let (found, line) = (
                finding(&report, cause),
                SOURCE.lines().position(|line| line.contains(code_on_line)).unwrap() + 1,
            );
            assert!(found["stack"][0].as_str().unwrap().ends_with(&format!("subject.c:{line}")), "{found}");
            assert!(
                found["per"] == "round" && bytes_per.is_none_or(|bytes| found["bytes_per"] == bytes),
                "{found}"
            );
        }
    }
    assert_eq!(causes(&watch("", &program, "sbrk", 1)), ["mapping-leak"]);
    assert_eq!(watch("", &program, "arena", 3)["undecided"].as_array().unwrap().len(), 1);
    assert_eq!(causes(&watch("", &program, "zombie", 1)), ["resource-leak"]);
    assert_eq!(causes(&watch("--allocator system", &program, "fragment", 0)), ["allocator-retention"]);
}

#[test]
fn flat_programs_are_clean_even_if_they_fork_from_several_threads() {
    let folder = Folder::new();
    let program = compile(&folder, &[]);
    for (options, arguments) in [
        ("", "flat"),
        ("", "flat clock"),
        ("", "fork"),
        ("--allocator jemalloc", "fork"),
        ("", "fork clock"),
        ("", "signals"),
    ] {
        let report = watch(options, &program, arguments, 0);
        assert_eq!(causes(&report), [""; 0], "{arguments}");
    }
}

#[test]
fn a_child_process_is_followed_and_the_clock_stands_in_for_marks() {
    let folder = Folder::new();
    let script = format!("{} malloc clock; true", compile(&folder, &[]).display());
    let report = harness("watch --json - -- sh -c").arg(script).json(1);
    assert_eq!(finding(&report, "leak")["per"], "second");
    let twice = format!("{0} flat; {0} flat; true", folder.path("subject").display());
    harness("watch -- sh -c").arg(twice).exits(0);
}

#[test]
fn a_static_program_and_a_running_process_are_judged_by_their_rss() {
    let folder = Folder::new();
    let program = compile(&folder, &["-static"]);
    let report = watch("", &program, "large clock", 1);
    assert!(
        causes(&report) == ["leak"] && report["notes"][0].as_str().unwrap().contains("static"),
        "{}",
        report["findings"]
    );
    watch("", &program, "flat clock", 0);

    let mut running = Command::new("sleep").arg("60").spawn().unwrap();
    let report = harness(&format!("watch --pid {} --duration 2s --json -", running.id())).json(0);
    assert!(report["notes"][0].as_str().unwrap().contains("no stacks"));
    assert!(running.try_wait().unwrap().is_none(), "a process that the harness did not start was ended");
    running.kill().and_then(|()| running.wait()).unwrap();
}

#[test]
fn the_report_survives_a_crash_and_max_rss_stops_the_program() {
    let folder = Folder::new();
    let program = compile(&folder, &[]);
    let report = watch("", &program, "crash", 4);
    assert_eq!(report["failure"], "it was killed by SIGSEGV\nlast words");
    assert_eq!(report["runs"][0]["rounds"].as_array().unwrap().len(), 5);
    assert!(
        watch("--max-rss 20MiB", &program, "large clock", 4)["failure"]
            .as_str()
            .unwrap()
            .contains("over the limit")
    );
    harness("watch -- /no/such/program").is_refused("cannot run /no/such/program");
    harness("watch --pid 4194305").is_refused("no running process");
    harness("watch --json - -- true").exits(3);
}

#[test]
fn nothing_outlives_a_harness_that_is_killed() {
    let folder = Folder::new();
    let script = format!(
        "setsid sh -c 'trap \"\" TERM; echo $$ > {}; while :; do sleep 1; done' & wait",
        folder.path("pid").display()
    );
    let mut watcher = harness("watch -- sh -c").arg(script).stdout(Stdio::null()).spawn().unwrap();
    let wait_until = |condition: &dyn Fn() -> bool| {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_millis(10));
        }
    };
    wait_until(&|| std::fs::read_to_string(folder.path("pid")).is_ok_and(|pid| pid.ends_with('\n')));
    watcher.kill().and_then(|()| watcher.wait()).unwrap();
    wait_until(&|| !PathBuf::from("/proc").join(folder.read("pid").trim()).exists());
}

#[test]
fn a_growing_python_list_is_located_to_its_line_and_each_call_has_a_row() {
    let folder = Folder::new();
    let script = "import ctypes
marks, kept = ctypes.CDLL(None), []
def händle(number):
    scratch = [str(n) for n in range(500)]
    kept.append(bytes(2000))
for number in range(20):
    händle(number)
    marks.plateau_call(b'handle', 7)
    marks.plateau_round()
";
    let report = harness("watch --json - -- python3").arg(folder.write("grow.py", script)).json(1);
    assert_eq!(causes(&report), ["leak"]);
    let stack = &report["findings"][0]["stack"];
    assert!(
        stack[0].as_str().unwrap().starts_with("händle at ")
            && stack[0].as_str().unwrap().ends_with("grow.py:5"),
        "{stack}"
    );
    assert!(stack[1].as_str().unwrap().ends_with("grow.py:7"), "{stack}");
    let calls = report["runs"][0]["calls"].as_array().unwrap();
    assert_eq!(
        calls.iter().filter(|call| call["label"] == "handle" && call["prefill_tokens"] == 7).count(),
        20
    );
}

#[test]
fn pythons_garbage_is_no_leak_unless_its_collector_is_off() {
    let folder = Folder::new();
    let script = "import ctypes, gc, sys
if sys.argv[1] == 'off':
    gc.disable()
for number in range(int(sys.argv[2])):
    cycle = [bytes(1 << 20)]
    cycle.append(cycle)
    ctypes.CDLL(None).plateau_call(b'handle', 7)
    ctypes.CDLL(None).plateau_round()
";
    let script = folder.write("cycles.py", script);
    let watch = |arguments: [&str; 2], code| {
        harness("watch --json - -- python3").arg(&script).args(arguments).json(code)
    };
    assert_eq!(watch(["on", "8"], 0)["verdict"], "clean");
    assert!(watch(["on", "300"], 0)["notes"].to_string().contains("break the cycles"));
    assert_eq!(causes(&watch(["off", "8"], 1))[0], "leak");
}

#[test]
fn a_servers_leak_is_located_and_failures_that_begin_mid_run_are_reported() {
    let watch_server = |fault: &str, code| {
        let (port, script) =
            (free_port(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/mock_server.py"));
        // One at a time, so that replies come in the order they were answered.
        let load = "--workload steady --parallel 1 --requests 4 --budget";
        let load = format!("{load} {}", if fault == "hang" { "1s" } else { "1m" });
        harness(&format!("watch --url 127.0.0.1:{port} {load} --json - -- python3"))
            .args([script, &port.to_string(), fault])
            .json(code)
    };
    let report = watch_server("leak", 1);
    let leak = finding(&report, "leak");
    assert!(
        leak["per"] == "request" && leak["stack"][0].as_str().unwrap().starts_with("do_POST at "),
        "{leak}"
    );

    assert_eq!(causes(&watch_server("doubling", 1))[0], "leak");

    assert!(
        finding(&watch_server("hang", 4), "failing-requests")["summary"].to_string().contains("no reply for")
    );

    let report = watch_server("dry", 4);
    assert!(report["requests"]["completed"] == 6 && report["verdict"] == "inconclusive");
    let failures = finding(&report, "failing-requests")["summary"].as_str().unwrap();
    assert!(failures.ends_with("beginning with request 7: HTTP 500: no free KV space"), "{failures}");
}
