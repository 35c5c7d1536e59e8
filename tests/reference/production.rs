//! `harness monitor` and `harness snapshot` beside what a fleet has: Prometheus, pprof, cgroups and namespaces.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::monitored::{Monitored, SERVICE, monitor, report_where, wait_for};
use crate::support::{Folder, Run, free_port, harness, line_of, request};
use crate::{Background, given, outside_file};

fn tool(path: &str) -> Command {
    Command::new(given("PLATEAU_TEST_TOOLS", path))
}

fn leaking_line() -> String {
    line_of("long_running.py", include_str!("../programs/long_running.py"), "reply =")
}

#[test]
#[ignore = "needs Prometheus and Go"]
fn prometheus_fires_the_rule_and_pprof_shows_the_line() {
    let (folder, port, own_port) = (Folder::new(), free_port(), free_port());
    let _running = Monitored::start(&folder, &format!("--listen {port}"), "leak");
    let config = format!(
        "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: [{}/deploy/monitor-alerts.yaml]\n\
         scrape_configs: [{{job_name: service, static_configs: [{{targets: ['127.0.0.1:{port}']}}]}}]",
        env!("CARGO_MANIFEST_DIR")
    );
    folder.write("prometheus.yml", config);
    let address = format!("127.0.0.1:{own_port}");
    let process = tool("observability/bin/prometheus")
        .arg(format!("--web.listen-address={address}"))
        .current_dir(folder.path(""))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let _prometheus = Background { process, address: address.clone() };
    let alerts = || {
        TcpStream::connect(&address)
            .map_or(String::new(), |_| request(&address, "/api/v1/alerts", &[], None).1)
    };
    let alert = wait_for(alerts, || {
        let alerts: Value = serde_json::from_str(&alerts()).ok()?;
        alerts["data"]["alerts"]
            .as_array()?
            .iter()
            .find(|alert| alert["labels"]["alertname"] == "MemoryLeak" && alert["state"] == "firing")
            .cloned()
    });
    let words = alert["annotations"].to_string();
    assert!(words.contains(&leaking_line()) && words.contains("`audit`"), "{alert:#}");

    for source in
        [format!("http://127.0.0.1:{port}/debug/pprof/heap").into(), folder.path("reports/heap.pb.gz")]
    {
        let mut pprof = tool("observability/bin/go");
        pprof.args(["tool", "pprof", "-top", "-lines", "-cum", "-symbolize=none"]).arg(source);
        pprof
            .env("GOCACHE", given("PLATEAU_TEST_TOOLS", "observability/cache"))
            .env("PPROF_TMPDIR", folder.path(""))
            .env("CGO_ENABLED", "0");
        let top = pprof.exits(0);
        assert!(top.contains("Type: inuse_space") && top.contains(&leaking_line()), "{top}");
    }
}

/// A memory cgroup of version 1 inside this process's own, which is removed when this is dropped.
struct Cgroup(PathBuf);

impl Cgroup {
    fn with_limit(bytes: u64) -> Self {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = groups.lines().find_map(|line| line.split_once(":memory:")).unwrap().1;
        let group = Self(format!("/sys/fs/cgroup/memory{own}/plateau-test-{}", fastrand::u32(..)).into());
        fs::create_dir(&group.0).unwrap();
        fs::write(group.0.join("memory.limit_in_bytes"), bytes.to_string()).unwrap();
        fs::write(group.0.join("memory.swappiness"), "0").unwrap();
        group
    }

    fn around(&self, inner: &Command) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ > "$0" && exec "$@""#]).arg(self.0.join("cgroup.procs"));
        command.arg(inner.get_program()).args(inner.get_args());
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
#[ignore = "needs the right to make a cgroup"]
fn in_a_cgroup_a_death_by_the_oom_killer_is_called_that_and_the_leak_has_its_line() {
    let (folder, cgroup) = (Folder::new(), Cgroup::with_limit(128 << 20));
    let mut running =
        Monitored::run(&mut cgroup.around(monitor(&folder, "").args(["--", "python3", SERVICE, "leak"])));
    let early = report_where(&folder, |report| report["verdict"] == "leak");
    running.started.wait().unwrap();
    let last = report_where(&folder, |_| true);
    assert_eq!(last["failure"], "it was killed by the OOM killer, at the limit of 128.0 MiB", "{last:#}");
    assert!(last["findings"][0]["location"].as_str().unwrap().ends_with(&leaking_line()), "{last:#}");
    let [then, left, end] =
        [&early["monitor"]["seconds"], &early["monitor"]["seconds_until_limit"], &last["monitor"]["seconds"]]
            .map(|seconds| seconds.as_f64().unwrap());
    assert!(
        (0.5..2.0).contains(&(left / (end - then))),
        "{left} s were foretold at {then} s, and it died at {end} s"
    );
}

#[test]
#[ignore = "needs the right to make a cgroup"]
fn in_a_cgroup_files_that_no_process_has_open_are_seen_and_named() {
    let (folder, cgroup, files) =
        (Folder::new(), Cgroup::with_limit(1 << 30), tempfile::tempdir_in("/dev/shm").unwrap());
    let _running = Monitored::run(
        &mut cgroup.around(monitor(&folder, "").args(["--", "python3", SERVICE, "files"]).arg(files.path())),
    );
    let report = report_where(&folder, |report| report["verdict"] == "leak");
    assert!(
        report["findings"][0]["object"].as_str().unwrap().starts_with("shared memory of the cgroup"),
        "{report:#}"
    );
}

/// The service is its namespace's first process, and its source is on a file system that only it has.
#[test]
#[ignore = "needs the right to make namespaces"]
fn in_namespaces_a_sidecar_gets_the_line_and_its_text() {
    let (folder, mut command) = (Folder::new(), Command::new("unshare"));
    let script = r#"mount -t tmpfs none "$0" && cp "$1" "$0" && exec python3 "$0/long_running.py" leak"#;
    fs::create_dir(folder.path("app")).unwrap();
    command
        .args(["--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script])
        .arg(folder.path("app"))
        .arg(SERVICE);
    let mut container =
        Background { process: command.stdout(Stdio::piped()).spawn().unwrap(), address: String::new() };
    std::io::Read::read_exact(container.process.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let service = fs::read_to_string(format!("/proc/{0}/task/{0}/children", container.process.id())).unwrap();
    let _sidecar = Background {
        process: monitor(&folder, &format!("--pid {service}")).spawn().unwrap(),
        address: String::new(),
    };
    let report = report_where(&folder, |report| report["verdict"] == "leak");
    assert!(
        report["findings"][0]["paths"][0]["code"].as_str().unwrap().starts_with("reply = bytearray("),
        "{report:#}"
    );
}

#[test]
#[ignore = "needs the right to make namespaces"]
fn in_namespaces_the_monitor_as_first_process_passes_on_the_status_of_a_signal() {
    let (folder, mut command) = (Folder::new(), Command::new("unshare"));
    let inner = monitor(&folder, "");
    command.args(["--pid", "--fork", "--mount-proc"]).arg(inner.get_program()).args(inner.get_args());
    command.args(["--", "sh", "-c", "kill -TERM 1; exec sleep 60"]).exits(128 + 15);
}

#[test]
#[ignore = "takes half a minute"]
fn the_monitor_is_clean_under_the_harness() {
    let (folder, running) = (Folder::new(), Monitored::run(Command::new("python3").args([SERVICE, "flat"])));
    let inner = monitor(&folder, &format!("--pid {}", running.service));
    let report =
        harness("watch --duration 40s --json - --").arg(inner.get_program()).args(inner.get_args()).json(0);
    assert_eq!(report["verdict"], "clean");
}

#[test]
#[ignore = "needs PyTorch, FastAPI, faiss and a model"]
fn a_snapshot_puts_500_mib_of_thumbnails_first() {
    const IMAGES: u64 = 3483;
    let (port, mut command) = (free_port(), tool("search/bin/uvicorn"));
    command
        .args(["search_service:app", "--port", &port.to_string()])
        .current_dir(outside_file("cases"))
        .env("BUG", "upload");
    let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let service = Background { process, address: format!("127.0.0.1:{port}") };
    wait_for(|| "it does not listen".into(), || TcpStream::connect(&service.address).ok());
    let uploads = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/uploads.py");
    tool("search/bin/python").args([uploads, &port.to_string(), &IMAGES.to_string()]).exits(0);
    let first = &harness(&format!("snapshot --pid {} --json -", service.process.id())).json(0)["holders"][0];
    assert!(
        first["held_by"][0] == "`thumbs`, a global of search_service.py" && first["entries"] == IMAGES,
        "{first:#}"
    );
    assert!(
        (first["bytes"].as_f64().unwrap() / (IMAGES * 224 * 224 * 3) as f64 - 1.0).abs() < 0.02,
        "{first:#}"
    );
}
