//! `harness watch --pid --attach`. These need the right to trace a process that is not a child.
#![cfg(target_arch = "x86_64")]

use std::fs;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use crate::services::SERVICE;
use crate::support::{Folder, Run, finding, free_port, harness, request, seeds};

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Running {
    fn busy(folder: &Folder, flags: &[&str], arguments: &[&str]) -> Self {
        let flags = [&["-O2", "-march=native", "-pthread", "-ldl"], flags].concat();
        let program = folder.compile(folder.write("busy.c", include_str!("busy.c")), &flags, "busy");
        Self(
            Command::new(program)
                .args(arguments)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    fn attach(&self, options: &str) -> Command {
        harness(&format!("watch --attach --pid {} {options}", self.0.id()))
    }

    fn answers(&mut self) -> bool {
        let mut byte = [0];
        self.0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(b"?")
            .and_then(|()| self.0.stdout.as_mut().unwrap().read_exact(&mut byte))
            .is_ok()
    }

    fn has_visitor(&self) -> bool {
        let mut tasks = fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap();
        tasks.any(|task| fs::read(task.unwrap().path().join("comm")).is_ok_and(|name| name == b"plateau\n"))
    }
}

/// `PLATEAU_SEEDS=5` makes it a hundred.
#[test]
fn a_busy_program_is_unharmed_whenever_the_harness_is_killed() {
    let folder = Folder::new();
    let mut program = Running::busy(&folder, &[], &[]);
    for seed in seeds(20) {
        let mut visit = program.attach("--duration 0.2s");
        if seed % 4 == 3 {
            let ran = visit.run();
            assert!(ran.code == 3 && !ran.out.contains("/proc alone"), "{}{}", ran.out, ran.errors);
        } else {
            let _killed = Running(visit.stdout(Stdio::null()).spawn().unwrap());
            sleep(Duration::from_millis(fastrand::Rng::with_seed(seed).u64(..8 << (seed % 6))));
        }
        assert!(program.answers(), "visit {seed}: {:?}", program.0.try_wait());
    }
    assert!((0..600).any(|_| !program.has_visitor() || (sleep(Duration::from_millis(100)), false).1));
}

#[test]
fn a_thread_that_never_waits_keeps_its_registers() {
    let folder = Folder::new();
    let mut program = Running::busy(&folder, &[], &["alone"]);
    for _ in 0..3 {
        assert!(program.attach("--duration 0.1s --json -").json(3)["tracer_bytes"].as_u64() > Some(0));
    }
    assert!(program.0.try_wait().unwrap().is_none());
}

#[test]
fn what_cannot_be_attached_to_is_told_why() {
    let mut program = Running::busy(&Folder::new(), &["-static"], &[]);
    assert!(program.answers());
    program.attach("").is_refused("does not use glibc as a library");
}

fn attach_under_load(fault: &str) -> Value {
    let port = free_port();
    let service = Running(Command::new("python3").args([SERVICE, &port.to_string(), fault]).spawn().unwrap());
    while std::net::TcpStream::connect(("127.0.0.1", port)).is_err() {
        sleep(Duration::from_millis(50));
    }
    let post = || {
        assert_eq!(request(&format!("127.0.0.1:{port}"), "/embed?v=2", &[], Some(r#"{"text": "a"}"#)).0, 201)
    };
    post();
    std::thread::scope(|scope| {
        let visit = scope.spawn(|| service.attach("--duration 12s --json -").run());
        while !visit.is_finished() {
            post();
        }
        post();
        serde_json::from_str(&visit.join().unwrap().out).unwrap()
    })
}

#[test]
fn a_running_python_service_gives_its_line_and_its_holder() {
    let report = attach_under_load("leak");
    let (leak, source) = (finding(&report, "leak"), include_str!("own_service.py"));
    let line = source.lines().position(|line| line.contains("audit.append(bytes")).unwrap() + 1;
    assert!(leak["location"].as_str().unwrap().ends_with(&format!("own_service.py:{line}")), "{leak:#}");
    assert_eq!(leak["held_by"][0], "`audit`, a global of own_service.py");
}

#[test]
fn a_full_cache_that_replaces_older_entries_is_not_called_a_leak() {
    let report = attach_under_load("ring");
    let cache = finding(&report, "bounded-cache");
    assert!(report["verdict"] == "clean" && cache["entries"] == cache["cap_entries"], "{cache:#}");
}

#[test]
fn without_attaching_what_glibc_keeps_is_not_called_a_leak() {
    let folder = Folder::new();
    let program = crate::watch::compile(&folder, &[]);
    let watch = |fault, code| {
        let running = Running(
            Command::new(&program)
                .args([fault, "clock"])
                .env("RATE", if fault == "holes" { "0" } else { "8e6" })
                .env("MALLOC_MMAP_THRESHOLD_", "8000000")
                .spawn()
                .unwrap(),
        );
        harness(&format!("watch --pid {}", running.0.id())).exits(code)
    };
    assert!(watch("holes", 3).contains("freed memory that glibc keeps"));
    assert!(watch("none", 1).contains("--attach"));
}

#[test]
fn a_leak_that_is_spread_over_workers_counts_as_one() {
    let folder = Folder::new();
    let mut workers = Command::new("sh");
    workers
        .args(["-c", "for _ in 1 2 3 4 5 6; do $0 none clock & done; wait"])
        .arg(crate::watch::compile(&folder, &[]));
    let running = Running(workers.env("RATE", "6e5").spawn().unwrap());
    let report = harness(&format!("watch --json - --pid {}", running.0.id())).json(1);
    assert!(finding(&report, "leak")["processes"].as_array().unwrap().len() > 1);
}
