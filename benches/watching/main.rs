//! What watching costs, beside memray in the same run: `cargo bench --bench watching -- TOOLS CASES`.
//!
//! TOOLS is a folder from `.ci/install-tools`, and CASES has the programs that `tests/reference` runs. With `monitor`
//! after them, it measures that command instead.

mod monitor;
mod service;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

const HARNESS: &str = env!("CARGO_BIN_EXE_harness");
const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/watching");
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

/// A verdict is no failure.
fn run(command: &mut Command) -> Output {
    let output = command.output().expect("the command starts");
    assert!(matches!(output.status.code(), Some(0 | 1 | 3)), "{command:?} ended with {}", output.status);
    output
}

fn cpu_seconds(command: &mut Command) -> f64 {
    let before = children_cpu();
    run(command);
    children_cpu() - before
}

/// The median of each figure over several runs.
fn medians<const FIGURES: usize>(measure: impl Fn() -> [f64; FIGURES]) -> [f64; FIGURES] {
    let runs = [(); RUNS].map(|()| measure());
    std::array::from_fn(|index| {
        let mut figures = runs.map(|run| run[index]);
        figures.sort_by(f64::total_cmp);
        figures[RUNS / 2]
    })
}

fn cpu_time(python: &Path, cases: &Path, folder: &Path) {
    let churn = folder.join("churn");
    assert!(
        run(Command::new("cc").args(["-O2", "-g", "-pthread", &format!("{HERE}/churn.c"), "-o"]).arg(&churn))
            .status
            .success()
    );
    println!(
        "| CPU seconds | Alone | `harness watch` | Ratio | Target | `memray run --native` |\n|---|--:|--:|--:|--:|--:|"
    );
    for (name, target) in
        [("generate.py flat", 1.75), ("loader.py list", 1.75), ("json_loop.py", 2.0), ("churn.c", 2.0)]
    {
        let (program, words): (&Path, Vec<OsString>) = match name {
            "churn.c" => (&churn, Vec::new()),
            _ => (python, name.split(' ').map(Into::into).collect()),
        };
        let under = |command: &mut Command| cpu_seconds(command.args(&words).current_dir(cases));
        let [alone, watched] = medians(|| {
            [
                under(&mut Command::new(program)),
                under(Command::new(HARNESS).args(["watch", "--"]).arg(program)),
            ]
        });
        // It is too far behind to need a median, and takes only Python.
        let memray = (program == python).then(|| {
            let options =
                ["-m", "memray", "run", "--native", "--follow-fork", "--aggregate", "--force", "--output"];
            under(
                Command::new(python)
                    .env("PYTHONMALLOC", "malloc")
                    .args(options)
                    .arg(folder.join("memray.bin")),
            )
        });
        let memray = memray.map_or(String::new(), |seconds| format!("{seconds:.1}"));
        println!("| {name} | {alone:.1} | {watched:.1} | {:.2}× | {target} | {memray} |", watched / alone);
    }
}

fn large_heaps(python: &Path) {
    println!(
        "\n| Live blocks | Longest stall, s | The harness's peak RSS, bytes a block | The tables |\n|---|--:|--:|--:|"
    );
    for millions in [1.0, 10.0] {
        let mut command = Command::new(HARNESS);
        command.args(["watch", "--json", "-", "--"]).arg(python).arg(format!("{HERE}/many_blocks.py"));
        let Output { stdout, stderr, .. } = run(command.arg(millions.to_string()));
        let printed = String::from_utf8_lossy(&stderr);
        let line =
            printed.lines().find_map(|line| line.strip_prefix("figures: ")).expect("it prints its figures");
        let figures = Vec::from_iter(line.split(' ').map(|figure| figure.parse::<f64>().expect("a number")));
        let report: serde_json::Value = serde_json::from_slice(&stdout).expect("a report");
        let [harness, tables] = [figures[1], report["tracer_bytes"].as_f64().expect("a size")]
            .map(|bytes| bytes / millions / 1e6);
        println!("| {millions} million | {:.2} | {harness:.0} | {tables:.0} |", figures[0]);
    }
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let [tools, cases] = match &arguments[..] {
        [command, port, log] if command == "load" => return service::load(port, log.as_ref()),
        [tools, cases, ..] => {
            [tools, cases].map(|path| PathBuf::from(path).canonicalize().expect("the folder is there"))
        }
        _ => return eprintln!("usage: cargo bench --bench watching -- TOOLS CASES [monitor]"),
    };
    let (python, folder) = (tools.join("torch/bin/python"), tempfile::tempdir().expect("a temporary folder"));
    if arguments.len() > 2 {
        return monitor::compare(&tools, &cases, folder.path());
    }
    cpu_time(&python, &cases, folder.path());
    large_heaps(&python);
    service::compare(&tools.join("service/bin/uvicorn"), &cases, folder.path());
}
