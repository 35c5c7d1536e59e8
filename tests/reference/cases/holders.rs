//! Cases whose verdict and number of findings depend on what their holders say of themselves.

use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use super::watch::{CLEAN, LEAK, MIB, Seen, Watch, case, line_of, tool};
use crate::support::{Run, finding, free_port, harness};

#[test]
#[ignore = "needs the cases"]
fn a_cap_is_read_while_its_container_fills() {
    let watch = |container| Watch::new("").python("service", "capped.py", container);
    for container in ["deque", "lru"] {
        let seen = watch(container).ends(CLEAN);
        let first = &seen.leads_with("bounded-cache", 1500 * 20_000).report["findings"][0];
        assert_eq!(first["cap_entries"], 5000);
        assert!((1400..=1500).contains(&first["entries"].as_u64().unwrap()), "{}", seen.screen);
        assert!((93..99).contains(&(first["bytes_when_full"].as_u64().unwrap() / MIB)), "{}", seen.screen);
    }
    watch("none").ends(LEAK).has_leaks(1).leads_with("leak", 1500 * 20_000).shows("maxsize");
}

#[test]
#[ignore = "needs langchain-core 0.3.51"]
fn a_librarys_full_cache_is_bounded() {
    let seen = Watch::new("").python("reported", "langchain_lru.py", "").ends(CLEAN);
    seen.leads_with("bounded-cache", 124 * MIB).is_located_at(&line_of("langchain_lru.py", "self.context ="));
}

#[test]
#[ignore = "needs two releases of mcp"]
fn leaked_tasks_are_one_finding_that_counts_them() {
    let load = format!("python3 {}", case("mcp_load.py").display());
    let watch = |environment| {
        Watch::with("--requests 100", &["--load", &load]).python(environment, "mcp_stateless.py", "")
    };
    let seen = watch("reported").ends(LEAK);
    let leak = finding(&seen.has_leaks(1).shows("run_stateless_server").report, "leak");
    let is_the_task =
        |object: &&Value| object["type"].as_str().unwrap().starts_with("task run_stateless_server");
    let tasks =
        leak["objects"].as_array().unwrap().iter().find(is_the_task).unwrap()["count"].as_f64().unwrap();
    let requests = seen.report["runs"][0]["work"]["requests"].as_f64().unwrap();
    assert!(leak["per"] == "request" && (0.85..1.15).contains(&(tasks / requests)), "{}", seen.screen);
    watch("reported-fixed").ends(CLEAN);
}

fn search_load(port: u16) -> String {
    format!("python3 {} {port} 60", case("search_load.py").display())
}

fn watch_search(bug: &str, codes: &[i32]) -> Seen {
    let port = free_port();
    let watch = Watch::with("", &["--load", &search_load(port)]).env("BUG", bug);
    let mut watch = watch.program(tool("search/bin/uvicorn"), &format!("search_service:app --port {port}"));
    watch.command.current_dir(case(""));
    watch.ends(codes)
}

#[test]
#[ignore = "needs PyTorch, FastAPI, faiss and a model"]
fn a_search_service_is_clean_and_its_capped_cache_is_bounded() {
    watch_search("", CLEAN);
    let seen = watch_search("lru", CLEAN);
    let is_the_cache =
        |finding: &Value| finding["cause"] == "bounded-cache" && finding["cap_entries"] == 10_000;
    assert!(seen.report["findings"].as_array().unwrap().iter().any(is_the_cache), "{}", seen.screen);
}

#[test]
#[ignore = "needs PyTorch, FastAPI, faiss and a model"]
fn one_list_of_failed_jobs_is_one_finding() {
    let seen = watch_search("future", LEAK);
    seen.has_leaks(1).is_held_by("`failed_jobs`").shows(&line_of("search_service.py", "failed_jobs.append"));
    assert_eq!(seen.report["undecided"], json!([]), "{}", seen.screen);
}

#[test]
#[ignore = "needs PyTorch, FastAPI, faiss and a model"]
#[cfg(target_arch = "x86_64")]
fn a_holder_is_found_under_attach_to_pytorch() {
    let (port, mut command) = (free_port(), Command::new(tool("search/bin/uvicorn")));
    command
        .args(["search_service:app", "--port", &port.to_string()])
        .current_dir(case(""))
        .env("BUG", "upload");
    let mut service = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        assert_eq!(service.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(100));
    }
    let ran = harness(&format!("watch --attach --pid {} --load", service.id())).arg(search_load(port)).run();
    service.kill().and_then(|()| service.wait()).unwrap();
    assert!(ran.code == 1 && ran.out.contains("held by `thumbs`"), "{}", ran.out);
}
