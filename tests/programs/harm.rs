//! A program that finishes alone finishes when it is watched, and keeps its secrets.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::{Folder, Ran, Run, finding, harness, line_of};

const SOURCE: &str = include_str!("fragile.c");
const HARNESS: &str = env!("CARGO_BIN_EXE_harness");

/// It is bound at once, since the loader's own lazy binding would overflow its small stacks.
fn fragile(folder: &Folder, flags: &[&str]) -> PathBuf {
    let all = [&["-O1", "-g", "-fPIE", "-pie", "-Wl,-z,now"], flags].concat();
    folder.compile(folder.write("fragile.c", SOURCE), &all, &format!("fragile{}", flags.concat()))
}

#[track_caller]
fn assert_finishes_and_is_traced(command: &mut Command) {
    let Ran { code, out, errors } = command.run();
    assert!(code == 1 && errors.contains("finished"), "{code}: {errors}{out:.2000}");
    let report: Value = serde_json::from_str(&out).unwrap();
    let location = finding(&report, "leak")["location"].as_str().unwrap();
    assert!(location.ends_with(&line_of("fragile.c", SOURCE, "// lost")), "{location}");
}

#[test]
fn small_stacks_and_a_limit_on_address_space_are_enough() {
    let folder = Folder::new();
    let program = fragile(&folder, &[]);
    for way in ["coroutine", "handler", "limit"] {
        assert_finishes_and_is_traced(harness("watch --json - --").arg(&program).arg(way));
    }
    let limited = ["-c", "ulimit -v 2000000; exec \"$@\"", "sh", HARNESS, "watch", "--json", "-", "--"];
    assert_finishes_and_is_traced(Command::new("sh").args(limited).arg(&program).arg("coroutine"));
}

#[test]
fn a_program_that_has_no_room_for_the_tracer_is_not_clean_and_is_told_why() {
    let folder = Folder::new();
    for (limit, reason) in [("-v 20000", "ulimit -v"), ("-f 1000", "ulimit -f")] {
        let mut command = harness("watch --json - -- sh -c");
        let report =
            command.arg(format!("ulimit {limit}; exec $0 coroutine")).arg(fragile(&folder, &[])).json(3);
        assert!(report["gaps"].to_string().contains(reason), "{:#}", report["gaps"]);
    }
}

#[test]
fn free_sized_frees() {
    let folder = Folder::new();
    harness("watch --").arg(fragile(&folder, &[])).arg("sized").exits(0);
}

#[test]
fn pythons_collector_is_not_run_and_its_garbage_is_told_from_a_leak_beside_it() {
    let script = "import gc, sys, time
kept, runs = [], []
gc.set_threshold(10**9)
gc.callbacks.append(lambda *_: runs.append(1))
for number in range(1500):
    cycle = [bytearray(30_000), set()]
    cycle[1].add(lambda cycle=cycle: 0)
    if number % int(sys.argv[1]) == 1:
        kept.append(cycle)
    time.sleep(0.002)
assert not runs
";
    let folder = Folder::new();
    let watch = |every, code| {
        harness("watch --json - -- python3").arg(folder.write("cycles.py", script)).arg(every).json(code)
    };
    // It outweighs the rest of the heap, and this program never collects.
    let garbage = finding(&watch("1", 1), "leak").clone();
    assert!(
        garbage["reachable"] == false && garbage["location"].to_string().contains("cycles.py:6"),
        "{garbage:#}"
    );
    let report = watch("10", 1);
    let leak = &report["findings"][1];
    assert!(
        leak["held_by"][0] == "`kept`, a global of cycles.py" && leak["bytes"].as_u64() < Some(6 << 20),
        "{leak:#}"
    );
}

#[test]
fn a_line_that_made_garbage_and_then_leaks_is_not_clean() {
    let script = "import gc, time
gc.set_threshold(10**9)
kept = []
for number in range(2000):
    cycle = [bytearray(30_000)]
    cycle.append(cycle)
    kept.extend([cycle] * (number > 700))
    time.sleep(0.002)
";
    let folder = Folder::new();
    let ran = harness("watch -- python3").arg(folder.write("turning.py", script)).run();
    assert!([1, 3].contains(&ran.code) && ran.out.contains("turning.py:5"), "{}", ran.out);
}

#[test]
fn native_memory_that_only_garbage_points_to_is_still_a_leak() {
    let script = "import ctypes, gc, time
gc.set_threshold(10**9)
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.POINTER(ctypes.c_char)
for _ in range(1500):
    cycle = [malloc(4000)]
    cycle.append(cycle)
    time.sleep(0.002)
";
    let folder = Folder::new();
    let report = harness("watch --json - -- python3").arg(folder.write("wrappers.py", script)).json(1);
    assert!(finding(&report, "leak")["bytes"].as_u64() > Some(4 << 20));
}

/// With so large a heap the searches are few, and the last is at exit, when `log` is gone and `recent` is left.
#[test]
fn a_local_list_that_leaks_is_not_excused_by_a_capped_global_with_the_same_entries() {
    let script = "import collections, time
recent, index = collections.deque(maxlen=100), [[row] for row in range(500_000)]
class Request:
    def __init__(self):
        self.itself, self.buffer = self, bytearray(b'x') * 100_000
def main():
    log = []
    for _ in range(900):
        log.append(Request())
        recent.append(log[-1])
        time.sleep(0.004)
main()
";
    let folder = Folder::new();
    let ran = harness("watch -- python3").arg(folder.write("local.py", script)).run();
    assert!(ran.code == 1 && !ran.out.contains("`recent`"), "{}", ran.out);
}

/// Building `index` uses up the time for searches, so the work is first searched at exit, unless the machine is slow.
#[test]
fn a_capped_global_that_is_first_seen_at_exit_is_believed_only_if_no_growing_local_is_gone() {
    let script = "import collections, sys, time
recent, index = collections.deque(maxlen=int(sys.argv[1])), [[row] for row in range(1_000_000)]
def main():
    log = []
    for _ in range(600):
        log.append(bytearray(b'x') * 100_000)
        recent.append(log[-1] if sys.argv[2] == 'keep' else log.pop())
        time.sleep(0.004)
main()
";
    let folder = Folder::new();
    let script = folder.write("local.py", script);
    for (arguments, is_clean) in [(["5000", "keep"], false), (["5000", "pop"], true)] {
        let ran = harness("watch -- python3").arg(&script).args(arguments).run();
        assert!(
            if is_clean { ran.code == 0 } else { [1, 3].contains(&ran.code) },
            "{arguments:?}: {}",
            ran.out
        );
    }
}

#[test]
fn a_leak_that_becomes_garbage_as_the_program_ends_is_still_one() {
    let script = "import time
class Trainer:
    def run(self):
        self.itself, self.history = self, []
        for _ in range(1000):
            entry = [str(number) for number in range(100)]
            self.history.append(entry)
            time.sleep(0.002)
Trainer().run()
for number in range(50):
    [str(number) for _ in range(100)]
    time.sleep(0.002)
";
    let folder = Folder::new();
    let report = harness("watch --json - -- python3").arg(folder.write("trainer.py", script)).json(1);
    assert_eq!(finding(&report, "leak")["held_by"][0], "`self`, a local of run in trainer.py");
}

#[test]
fn python_keeps_the_allocator_that_it_would_have_had_and_its_objects_are_seen() {
    let script = "import ctypes, sys
assert (sys.getallocatedblocks() > 0) == (sys.argv[1] == 'pools')
kept = []
for _ in range(12):
    kept.append([str(number) for number in range(1000, 2000)])
    ctypes.CDLL(None).plateau_round()
";
    let folder = Folder::new();
    let script = folder.write("small.py", script);
    for (options, allocator) in
        [("", "pools"), ("-X dev", "pools"), ("-X tracemalloc", "pools"), ("", "malloc")]
    {
        let mut command = harness(&format!("watch --json - -- python3 {options}"));
        command
            .arg(&script)
            .arg(allocator)
            .envs((allocator == "malloc").then_some(("PYTHONMALLOC", "malloc")));
        assert!(
            finding(&command.json(1), "leak")["location"].as_str().unwrap().ends_with("small.py:5"),
            "{options}"
        );
    }
}

#[test]
fn a_rare_path_under_the_same_inner_frames_gets_its_own_line() {
    let source = "#include <stdlib.h>
#include <unistd.h>
void *volatile sink;
void *deep(int levels) { return sink = levels ? deep(levels - 1) : malloc(4000); }
int main(void) {
    for (int step = 0; step < 2000; step++) {
        for (int scratch = 0; scratch < 20; scratch++) free(deep(10));
        deep(10);
        usleep(500);
    }
}
";
    let folder = Folder::new();
    let program = folder.compile(folder.write("deep.c", source), &["-g"], "deep");
    let report = harness("watch --json - --").arg(program).json(1);
    let stack = finding(&report, "leak")["stack"].to_string();
    assert!(stack.contains("deep.c:8") && !stack.contains("deep.c:7"), "{stack}");
}

#[test]
fn the_terminal_has_the_key_and_the_last_output_and_no_report_does() {
    let folder = Folder::new();
    let mut command = harness("watch");
    for format in ["json", "html", "markdown"] {
        command.arg(format!("--{format}")).arg(folder.path(format));
    }
    let screen = command
        .args(["--", "sh", "-c", "true --api-key sk-1234; echo $PROMPT; exit 5"])
        .env("PROMPT", "dear diary")
        .exits(4);
    assert!(screen.contains("--api-key sk-1234") && screen.contains("dear diary"), "{screen}");
    for report in ["json", "html", "markdown"].map(|format| folder.read(format)) {
        assert!(report.contains("status 5") && !report.contains("sk-1234") && !report.contains("diary"));
    }
}

#[test]
fn the_command_to_settle_a_run_can_be_pasted() {
    let screen = harness("watch --duration 0.1s -- sh -c").arg("true --api-key 'sk 1'; sleep 5").exits(3);
    let command = screen.lines().find_map(|line| line.strip_prefix("To settle")).unwrap();
    let again = Command::new("sh").args(["-c", command]).run();
    assert!(
        command.contains("--duration 3s") && again.out.contains("sk 1"),
        "{command}\n{}{}",
        again.out,
        again.errors
    );
}

#[test]
fn a_program_that_would_have_had_a_terminal_has_it() {
    let on_a_terminal = "import pty, sys; pty.spawn(sys.argv[1:])";
    let mut command = Command::new("python3");
    command.args([
        "-c",
        on_a_terminal,
        HARNESS,
        "watch",
        "--",
        "sh",
        "-c",
        "test -t 1 && test -t 2 && echo $((6 * 7))!",
    ]);
    assert!(command.exits(0).contains("42!"));
}

#[test]
fn a_long_script_shows_its_progress_and_verbose_says_what_is_traced() {
    let errors = harness("watch --verbose -- sleep 11").run().errors;
    assert!(errors.contains("(sleep) is traced: the malloc and mmap families"), "{errors}");
    assert!(errors.contains("harness: watching for 10 s") && errors.contains("0% CPU"), "{errors}");
}

struct Running(std::process::Child, BufReader<std::process::ChildStdout>);

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut running = Self(child, output);
        assert_eq!(running.line(), "started");
        running
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    #[cfg(target_arch = "x86_64")]
    fn finishes(mut self) -> bool {
        drop(self.0.stdin.take());
        self.line() == "finished" && self.0.wait().unwrap().success()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_running_process_that_is_killed_is_not_clean() {
    let folder = Folder::new();
    let options = ["", "--attach"].into_iter().take(if cfg!(target_arch = "x86_64") { 2 } else { 1 });
    for option in options {
        let mut program = Running::start(Command::new(fragile(&folder, &[])).arg("flat"));
        let mut watch = harness(&format!("watch --json - {option} --pid {}", program.0.id()));
        let mut watch = watch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // Its first line of progress.
        BufReader::new(watch.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        program.0.kill().unwrap();
        let Ran { code, out, .. } = watch.wait_with_output().unwrap().into();
        let report: Value = serde_json::from_str(&out).unwrap();
        assert!(code == 4 && report["verdict"] == "inconclusive", "{out:.1000}");
        assert!(report["failure"].as_str().unwrap().contains("SIGKILL"));
    }
}

/// `PLATEAU_SEEDS=10` makes it 240 attaches.
#[test]
#[cfg(target_arch = "x86_64")]
fn attaching_harms_none_and_what_it_might_harm_is_refused() {
    let folder = Folder::new();
    for (way, flags, refusal) in [
        ("seccomp", &[][..], Some("seccomp filter")),
        ("flat", &["-DOWN_MALLOC"], Some("malloc of its own")),
        ("coroutine", &[], None),
        ("handler", &[], None),
        ("forks", &[], None),
        ("slow-forks", &[], None),
    ] {
        let program = Running::start(Command::new(fragile(&folder, flags)).arg(way));
        let read = |file: &str| std::fs::read_to_string(format!("/proc/{}/{file}", program.0.id())).unwrap();
        let mut tables = Vec::new();
        for _ in crate::support::seeds(4) {
            let mut attach =
                harness(&format!("watch --attach --duration 0.2s --json - --pid {}", program.0.id()));
            match refusal {
                Some(reason) => attach.is_refused(reason),
                None => {
                    let Ran { out, errors, .. } = attach.run();
                    let report: Value = serde_json::from_str(&out).unwrap_or_default();
                    assert!(report["tracer_bytes"].as_u64() > Some(0), "{way}: {errors}");
                }
            }
            let maps = read("maps");
            let files = maps
                .lines()
                .filter(|line| line.contains("plateau_shim"))
                .map(|line| line.split(' ').nth(4).unwrap());
            tables.push(std::collections::BTreeSet::from_iter(files).len());
        }
        // The library and one table stay, however often it is visited.
        assert!(
            tables.iter().all(|files| *files == if refusal.is_some() { 0 } else { 2 }),
            "{way}: {tables:?}"
        );
        assert!(program.finishes(), "{way}");
    }
}
