//! `harness watch` on small programs with known faults. They need a C compiler and Python 3.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Folder, Run, causes, finding, free_port, harness};

const SOURCE: &str = include_str!("subject.c");

/// Optimised, so without frame pointers.
pub fn compile(folder: &Folder, flags: &[&str]) -> PathBuf {
    folder.compile(
        folder.write("subject.c", SOURCE),
        &[&["-O2", "-g", "-pthread"], flags].concat(),
        "subject",
    )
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
    assert_eq!(causes(&watch("", &program, "fragment", 0)), ["allocator-retention"]);
    assert_eq!(causes(&watch("", &program, "reserved", 0)), [""; 0]);
}

#[test]
fn memory_that_is_in_no_anonymous_rss_is_seen() {
    let (folder, in_memory) = (Folder::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    let program = compile(&folder, &[]);
    let shared = &watch("", &program, "shared", 3)["undecided"][0];
    assert!(shared["location"].as_str().unwrap().starts_with("one_round at "), "{shared}");
    assert!(watch("--max-rss 20MiB", &program, "shared clock", 4)["failure"].is_string());
    assert_eq!(finding(&watch("", &program, "memfd", 1), "leak")["object"], "a memfd");

    let report =
        harness("watch --json - --").arg(&program).arg("files").env("FOLDER", in_memory.path()).json(1);
    let line = SOURCE.lines().position(|line| line.contains("close(fd)")).unwrap() + 1;
    assert!(
        causes(&report) == ["leak"] && report["findings"][0]["bytes_per"] == 1 << 20,
        "{}",
        report["findings"]
    );
    assert!(report["findings"][0]["location"].as_str().unwrap().ends_with(&format!("subject.c:{line}")));
}

#[test]
fn a_library_that_binds_to_glibc_directly_runs_and_its_leak_is_not_clean() {
    let (folder, other) = (Folder::new(), Folder::new());
    let mut command = harness("watch --json - --");
    command.arg(compile(&folder, &[])).arg("deepbind").env("LIBRARY", compile(&other, &["-shared", "-fPIC"]));
    assert_eq!(causes(&command.json(1)), ["mapping-leak"]);
}

#[test]
fn a_child_is_traced_whatever_its_parent_does_to_the_environment() {
    let folder = Folder::new();
    let program = compile(&folder, &[]);
    for wrapper in ["env -i", "env LD_PRELOAD=libm.so.6"] {
        let report = harness(&format!("watch --json - -- {wrapper}")).arg(&program).arg("malloc").json(1);
        assert_eq!(finding(&report, "leak")["bytes_per"], 3000);
    }
}

#[test]
fn a_server_outside_the_watched_processes_is_not_called_clean() {
    let (port, folder) = (free_port(), Folder::new());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/mock_server.py");
    // It starts only once the harness has started its own command, as a container does.
    let wait = format!(
        "until [ -e {} ]; do sleep 0.1; done; exec python3 {script} {port} 0",
        folder.path("go").display()
    );
    let mut server = Command::new("sh").args(["-c", &wait]).stderr(Stdio::null()).spawn().unwrap();
    let mut command = harness(&format!("watch --url 127.0.0.1:{port} -- sh -c"));
    let ran = command.arg(format!("touch {}; sleep 600", folder.path("go").display())).run();
    server.kill().and_then(|()| server.wait()).unwrap();
    assert!(ran.code == 3 && ran.out.contains("answered by a process that is not watched"), "{}", ran.out);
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
    assert_eq!(report["failure"], "it was killed by SIGSEGV");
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
fn an_unmarked_script_leads_to_its_own_line_through_any_depth_of_library() {
    let folder = Folder::new();
    let script = "import copy, json
kept, template = [], json.loads('[' * 20 + ']' * 20)
def handle():
    kept.append((copy.deepcopy(template), 'secret'))
for _ in range(1000):
    handle()
";
    let mut command = harness("watch --json");
    command
        .arg(folder.path("report.json"))
        .args(["--", "python3", "-I"])
        .arg(folder.write("deep.py", script));
    let (screen, report) = (command.exits(1), folder.read("report.json"));
    let lines = Vec::from_iter(screen.lines().skip(1).map(str::trim));
    assert!(
        lines[0].ends_with("deep.py:4 in handle")
            && lines[1].ends_with("'secret'))")
            && lines[2].contains("copy.py:"),
        "{screen}"
    );
    assert!(!report.contains("secret"));
    let report: Value = serde_json::from_str(&report).unwrap();
    let is_whole = |part: &Value| {
        part["stack"].as_array().unwrap().last().unwrap().as_str().unwrap().ends_with("deep.py:6")
    };
    let parts = report["findings"][0]["parts"].as_array().unwrap();
    assert!(causes(&report) == ["leak"] && parts.iter().all(is_whole) && parts.len() >= 20, "{screen}");
}

#[test]
fn neither_a_table_built_at_start_up_nor_the_garbage_of_worker_threads_is_a_leak() {
    let folder = Folder::new();
    let script = "import gc, threading, time
table = [str(number) for number in range(300_000)]
def work():
    for _ in range(300):
        cycle = [[str(number) for number in range(300)]]
        cycle.append(cycle)
        gc.collect(1)
        time.sleep(0.01)
worker = threading.Thread(target=work)
worker.start()
worker.join()
";
    harness("watch -- python3").arg(folder.write("workers.py", script)).exits(0);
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
    assert_eq!(causes(&watch(["on", "300"], 0)), ["garbage"]);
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
