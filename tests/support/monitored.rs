//! A service under `harness monitor`.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::{Folder, harness};

pub const SERVICE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/long_running.py");

pub fn signal(pid: u32, name: &str) {
    assert!(Command::new("sh").arg("-c").arg(format!("kill -{name} {pid}")).status().unwrap().success());
}

pub fn is_running(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains("VmRSS"))
}

#[track_caller]
pub fn wait_for<T>(what: impl Fn() -> String, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(began.elapsed() < Duration::from_secs(110), "{}", what());
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// The first report in a folder's `reports` that is as wanted. Any that is there must be whole.
#[track_caller]
pub fn report_where(folder: &Folder, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let text = || std::fs::read_to_string(folder.path("reports/report.json"));
    wait_for(
        || format!("{:.5000}", text().unwrap_or_default()),
        || Some(serde_json::from_str(&text().ok()?).unwrap()).filter(&is_wanted),
    )
}

/// With an interval of half a second, and its reports in `reports`.
pub fn monitor(folder: &Folder, options: &str) -> Command {
    let mut command = harness(&format!("monitor --interval 0.5s {options} --dir"));
    command.arg(folder.path("reports"));
    command
}

/// long_running.py, which ends when this is dropped.
pub struct Monitored {
    /// What was started, the service, and the service's parent.
    pub started: Child,
    pub service: u32,
    pub parent: u32,
    pub output: Lines<BufReader<ChildStdout>>,
}

impl Monitored {
    pub fn start(folder: &Folder, options: &str, way: &str) -> Self {
        Self::run(monitor(folder, options).args(["--", "python3", SERVICE, way]))
    }

    pub fn run(command: &mut Command) -> Self {
        let mut started = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(started.stdout.take().unwrap()).lines();
        let pids = Vec::from_iter(output.next().unwrap().unwrap().split(' ').map(|pid| pid.parse().unwrap()));
        Self { started, service: pids[0], parent: pids[1], output }
    }
}

impl Drop for Monitored {
    fn drop(&mut self) {
        if is_running(self.service) {
            signal(self.service, "KILL");
        }
        let _ = self.started.wait();
    }
}
