//! `harness monitor`, with its minutes shortened to half a second.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::support::monitored::{Monitored, SERVICE, is_running, monitor, report_where, signal, wait_for};
use crate::support::{Folder, Run, assert_balanced, free_port, harness, line_of, request, seeds};

#[test]
#[cfg(target_arch = "x86_64")]
fn a_leak_gets_its_line_its_holder_and_its_time_left_and_a_restart_keeps_that() {
    let (folder, port) = (Folder::new(), free_port());
    let mut running = Monitored::start(&folder, &format!("--listen {port}"), "leak");
    let report = report_where(&folder, |report| report["verdict"] == "leak");
    let (leak, line) =
        (&report["findings"][0], line_of("long_running.py", include_str!("long_running.py"), "reply ="));
    assert!(leak["location"].as_str().unwrap().ends_with(&line), "{report:#}");
    assert_eq!(leak["held_by"][0], "`audit`, a global of long_running.py");
    assert!(report["monitor"]["seconds_until_limit"].as_u64() > Some(0), "{report:#}");
    assert_balanced(&report);

    let metrics = || request(&format!("127.0.0.1:{port}"), "/metrics", &[], None).1;
    let text = wait_for(metrics, || {
        Some(metrics()).filter(|text| text.contains("harness_verdict{verdict=\"leak\"} 1"))
    });
    assert!(text.contains(&line) && !(text + &report.to_string()).contains("secret"));

    signal(running.started.id(), "TERM");
    assert_eq!(running.started.wait().unwrap().signal(), Some(15));
    let last = folder.read("reports/report.json");
    monitor(&folder, "").args(["--", "sleep", "0.2"]).exits(0);
    assert_eq!(folder.read("reports/previous-1/report.json"), last);
    assert!(folder.read("reports/previous-1/report.html").contains("<b>leak:</b>"));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_cache_that_is_filling_to_its_cap_is_clean() {
    let folder = Folder::new();
    let _running = Monitored::start(&folder, "", "cap");
    let report = report_where(&folder, |report| report["verdict"] != "inconclusive");
    assert!(report["verdict"] == "clean" && report["findings"][0]["cap_entries"] == 100_000, "{report:#}");
}

#[test]
fn a_flat_service_that_is_joined_is_clean_and_nothing_is_loaded_into_it() {
    let (folder, running) = (Folder::new(), Monitored::run(Command::new("python3").args([SERVICE, "flat"])));
    let joined =
        monitor(&folder, &format!("--pid {}", running.service)).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(report_where(&folder, |report| report["verdict"] == "clean")["monitor"]["looks"], 0);
    monitor(&folder, &format!("--pid {}", running.service)).is_refused("another monitor is writing there");
    signal(joined.id(), "INT");
    let ended = joined.wait_with_output().unwrap();
    assert!(ended.status.success() && ended.stdout.starts_with(b"clean"), "{ended:?}");
    assert!(!fs::read_to_string(format!("/proc/{}/maps", running.service)).unwrap().contains("plateau_shim"));
}

#[test]
fn input_output_signals_and_the_exit_status_pass_through() {
    let folder = Folder::new();
    let script = "cat; echo b >&2; grep SigBlk /proc/self/status; exit 9";
    let run = |command: &mut Command| {
        let ran =
            command.args(["-c", script]).stdin(fs::File::open(folder.write("input", "a")).unwrap()).run();
        (ran.code, ran.out, ran.errors)
    };
    assert_eq!(run(monitor(&folder, "").args(["--", "sh"])), run(&mut Command::new("sh")));
    let missing = monitor(&folder, "").args(["--", "no-such-program"]).run();
    assert!(missing.code == 127 && missing.errors.contains("no-such-program"), "{}", missing.errors);

    let mut running = Monitored::start(&folder, "", "signals");
    signal(running.started.id(), "USR1");
    assert_eq!(running.output.next().unwrap().unwrap(), "SIGUSR1");
    signal(running.started.id(), "TERM");
    assert_eq!((running.started.wait().unwrap().code(), running.output.next().is_none()), (Some(7), true));
}

#[test]
fn the_service_goes_on_when_the_monitor_cannot_write_cannot_listen_dies_or_hangs() {
    let (folder, taken) = (Folder::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    fs::create_dir(folder.path("reports")).unwrap();
    std::os::unix::fs::symlink("/dev/full", folder.path("reports/.next")).unwrap();
    let ran = monitor(&folder, &format!("--listen {}", taken.local_addr().unwrap()))
        .args(["--", "sh", "-c", "until [ -e $0 ]; do sleep 0.1; done; exit 5"])
        .arg(folder.path("reports/report.json"))
        .run();
    assert!(
        ran.code == 5
            && ran.errors.contains("No space left")
            && ran.errors.matches("cannot listen").count() == 1,
        "{}",
        ran.errors
    );

    for name in ["KILL", "STOP"] {
        let mut running = Monitored::start(&folder, "", "signals");
        signal(running.parent, name);
        signal(running.started.id(), "USR1");
        assert_eq!(running.output.next().unwrap().unwrap(), "SIGUSR1");
        signal(running.started.id(), "TERM");
        assert_eq!(running.started.wait().unwrap().code(), Some(7));
    }
}

/// The later moments fall within a look.
#[test]
fn whatever_is_killed_at_any_moment_the_report_is_whole_and_a_service_that_was_spared_goes_on() {
    let kill_at_some_moment = |seed: u64| {
        let folder = Folder::new();
        let running = Monitored::start(&folder, "", "leak");
        let seconds = |report: &Value| report["monitor"]["seconds"].as_f64().unwrap();
        let earlier = seconds(&report_where(&folder, |_| true));
        std::thread::sleep(Duration::from_millis(fastrand::Rng::with_seed(seed).u64(..5000)));
        let victims = [
            vec![running.parent],
            vec![running.started.id()],
            vec![running.service],
            vec![running.parent, running.service],
        ];
        let victims = &victims[seed as usize % victims.len()];
        victims.iter().for_each(|pid| signal(*pid, "KILL"));
        wait_for(
            || format!("seed {seed}: the monitor lives on"),
            || (!is_running(running.parent)).then_some(()),
        );

        let report: Value = serde_json::from_str(&folder.read("reports/report.json")).unwrap();
        assert!(
            seconds(&report) >= earlier && folder.read("reports/report.html").trim_end().ends_with("</html>")
        );
        if victims == &[running.service] {
            assert!(report["failure"].as_str().unwrap().contains("SIGKILL"), "{report:#}");
        } else if !victims.contains(&running.service) {
            let switches = || {
                fs::read_to_string(format!("/proc/{}/sched", running.service)).unwrap_or_default()
                    + &fs::read_to_string(format!("/proc/{}/status", running.service)).unwrap()
            };
            for _ in 0..3 {
                let before = switches();
                std::thread::sleep(Duration::from_millis(100));
                wait_for(switches, || (switches() != before).then_some(()));
            }
            assert!(is_running(running.service), "seed {seed}");
        }
    };
    for batch in seeds(1) {
        std::thread::scope(|scope| {
            (8 * batch..8 * batch + 8).for_each(|seed| _ = scope.spawn(move || kill_at_some_moment(seed)))
        });
    }
}

#[test]
fn bad_options_are_refused_before_anything_starts() {
    let folder = Folder::new();
    monitor(&folder, "--pid 4000000").is_refused("there is no running process");
    monitor(&folder, "--pid 1 --listen nine").is_refused("expected a port");
    harness("monitor --dir x --pid 1 --interval 0").is_refused("at least half a second");
    harness(&format!("monitor --pid {} --dir", std::process::id()))
        .arg(folder.write("file", ""))
        .is_refused("cannot write reports");
}
