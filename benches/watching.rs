//! What watching a Python program costs, beside memray in the same run.
//!
//! `cargo bench --bench watching -- PYTHON SCRIPT [ARGUMENT...]`, where that Python has memray.

use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::Value;

const RUNS: usize = 3;

/// The CPU seconds of every child that has been waited for.
fn children_cpu() -> f64 {
    let mut usage = std::mem::MaybeUninit::uninit();
    // SAFETY: `getrusage` fills the structure in.
    let usage: libc::rusage = unsafe {
        libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr());
        usage.assume_init()
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum()
}

/// Its CPU seconds, its wall seconds and its output.
fn measure(command: &mut Command) -> (f64, f64, Vec<u8>) {
    let (cpu, start) = (children_cpu(), Instant::now());
    let output = command.stderr(Stdio::null()).output().expect("the command starts");
    assert!(output.status.code().is_some_and(|code| code <= 1), "{command:?} ended with {}", output.status);
    (children_cpu() - cpu, start.elapsed().as_secs_f64(), output.stdout)
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let [python, script @ ..] = &arguments[..] else {
        return eprintln!("usage: cargo bench --bench watching -- PYTHON SCRIPT [ARGUMENT...]");
    };
    let folder = tempfile::tempdir().expect("a temporary folder");
    let run = |_| {
        let (alone, ..) = measure(Command::new(python).args(script));
        let mut harness = Command::new(env!("CARGO_BIN_EXE_harness"));
        let (watched, wall, report) =
            measure(harness.args(["watch", "--json", "-", "--", python]).args(script));
        let mut memray = Command::new(python);
        memray.env("PYTHONMALLOC", "malloc").args(["-m", "memray", "run", "--native", "--force", "--output"]);
        let (peer, ..) = measure(memray.arg(folder.path().join("memray.bin")).args(script));

        let report: Value = serde_json::from_slice(&report).expect("a report");
        let figure = |value: &Value| value.as_f64().expect("a figure");
        let tables = figure(&report["tracer_bytes"]) / f64::from(1 << 20);
        [alone, watched, peer, watched / peer, tables, wall - figure(&report["runs"][0]["seconds"])]
    };
    let runs = Vec::from_iter((0..RUNS).map(run));
    let rows = [
        "CPU seconds alone",
        "CPU seconds under `harness watch`",
        "CPU seconds under `memray run --native`",
        "Ratio to memray (target: at most 1)",
        "MiB of tables (target: at most 150)",
        "Seconds from the program's end to the report (target: at most 10)",
    ];
    println!("| | Median of {RUNS} |\n|---|--:|");
    for (index, name) in rows.iter().enumerate() {
        let mut figures = Vec::from_iter(runs.iter().map(|run| run[index]));
        figures.sort_by(f64::total_cmp);
        println!("| {name} | {:.2} |", figures[RUNS / 2]);
    }
}
