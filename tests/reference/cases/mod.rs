//! Unmodified programs with known answers, under `harness watch` with its default options.

mod gpu;
mod holders;
mod node;
mod other_heaps;
mod phases;
mod pythons;
mod watch;

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use watch::{CLEAN, LEAK, NOT_CLEAN, NOT_LEAK, Seen, Watch, case, compile, line_of, tool};

use crate::outside_file;
use crate::support::{Folder, Run, finding, free_port, harness};

/// Ways in which generate.py keeps tensors, each with the code of its line and its holder.
const KEPT_TENSORS: [(&str, &str, &str); 3] = [
    ("graph", ".loss", "`history`, a global of generate.py"),
    ("cache", "model.generate(", "`history`, a global of generate.py"),
    ("method", "torch.ones(64, 1024)", "`.prefix`: functools.cache"),
];

fn generate(mistake: &str) -> Watch {
    Watch::new("").python("torch", "generate.py", mistake)
}

#[test]
#[ignore = "needs PyTorch and transformers"]
fn a_flat_transformers_loop_is_clean() {
    generate("flat").ends(CLEAN);
}

#[test]
#[ignore = "needs PyTorch and transformers"]
fn each_way_to_keep_tensors_is_one_leak_at_its_line() {
    let hooks = ("hooks", "register_forward_hook", "`._forward_hooks`");
    for (mistake, code, holder) in KEPT_TENSORS.into_iter().chain([hooks]) {
        generate(mistake)
            .ends(LEAK)
            .has_leaks(1)
            .is_located_at(&line_of("generate.py", code))
            .shows(code)
            .is_held_by(holder);
    }
}

#[test]
#[ignore = "needs PyTorch and transformers"]
fn onednns_cache_is_bounded() {
    let line = line_of("generate.py", "front_end(torch");
    // Its entries hold generated code, whose size depends on the CPU.
    let seen = generate("shapes").ends(CLEAN);
    let location =
        &finding(&seen.finds("bounded-cache", 10..70).shows(&line).report, "bounded-cache")["location"];
    assert!(location.as_str().unwrap().ends_with(&line), "{location}");
}

#[test]
#[ignore = "needs PyTorch"]
fn onednns_cache_is_bounded_while_it_fills() {
    let watch = Watch::new("").env("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "900");
    let source = "import ctypes, torch
for length in range(100, 140):
    torch.nn.functional.gelu(torch.ones(length, 64))
    ctypes.CDLL(None).plateau_round()
";
    let seen = watch.script("torch", source, "").ends(CLEAN);
    let cache = finding(&seen.report, "bounded-cache");
    assert_eq!(cache["cap_entries"], 900, "{}", seen.screen);
    // On a busy machine the length that is reported can be that of the round before the last.
    assert!(matches!(cache["entries"].as_u64(), Some(39 | 40)), "{}", seen.screen);
}

#[test]
#[ignore = "needs two releases of pydantic"]
fn pydantic_leaks_type_adapters_until_2_5_3() {
    let watch = |environment| Watch::new("").python(environment, "type_adapter.py", "");
    let line = line_of("type_adapter.py", "TypeAdapter(list");
    watch("leaking").ends(LEAK).has_leaks(1).is_located_at(&line).shows("pydantic 2.5.2");
    watch("fixed").ends(CLEAN);
}

#[test]
#[ignore = "needs two releases of onnxruntime"]
fn onnxruntime_loses_strings_until_1_21() {
    let watch = |environment| Watch::new("").python(environment, "onnx_strings.py", "");
    watch("leaking")
        .ends(LEAK)
        .has_leaks(1)
        .shows("onnx_strings.py:")
        .shows("native code has lost a reference");
    watch("fixed").ends(CLEAN);
}

#[test]
#[ignore = "needs two releases of aiohttp"]
fn aiohttp_caches_missing_routes_until_3_10_11() {
    let port = format!("--port {}", free_port());
    let watch = |environment| Watch::new("").python(environment, "missing_route.py", &port);
    watch("leaking").ends(LEAK).has_leaks(1).shows("web_app.py:548");
    watch("fixed").ends(CLEAN);
}

#[test]
#[ignore = "needs llama-cpp-python 0.3.16"]
fn a_cache_that_breaks_its_cap_is_bounded_and_says_so() {
    let model = outside_file("reference/random-spm-q8_0.gguf");
    let watch = |options| {
        Watch::new(options).python("llama-cpp-python-0.3.16", "ram_cache.py", "").program(&model, "")
    };
    watch("").ends(CLEAN).finds("bounded-cache", 25..40).shows("llama.py:2149");
    watch("--cache-limit 2MiB").ends(CLEAN).shows("over the declared cap of 2.0 MiB");
}

#[test]
#[ignore = "needs numpy"]
fn numpys_cache_of_small_blocks_is_no_leak() {
    Watch::new("").python("service", "flat_numpy.py", "").ends(NOT_LEAK);
}

#[test]
#[ignore = "needs tcmalloc and jemalloc"]
fn nothing_goes_round_the_tracer() {
    Watch::new("").program("python3", "-E").program(case("small_objects.py"), "").ends(NOT_CLEAN);
    for library in ["libtcmalloc_minimal.so.4", "libjemalloc.so.2"] {
        Watch::new("").env("LD_PRELOAD", library).python("service", "small_objects.py", "new").ends(LEAK);
        let inside = Watch::new("").program("env", &format!("LD_PRELOAD={library}"));
        inside.python("service", "small_objects.py", "new").ends(LEAK).shows("small_objects.py:");
    }
}

#[test]
#[ignore = "needs uv"]
fn python_is_traced_under_uv() {
    let uv = Watch::new("").program(tool("service/bin/uv"), "run --no-project --offline --no-cache");
    uv.python("service", "small_objects.py", "")
        .ends(LEAK)
        .is_located_at(&line_of("small_objects.py", "(kept,"));
}

#[test]
#[ignore = "needs the cases"]
fn segments_left_in_dev_shm_are_a_leak() {
    Watch::new("").python("service", "segments.py", "").ends(LEAK).shows("/dev/shm").shows("segments.py:");
}

#[test]
#[ignore = "needs numpy"]
fn a_new_leak_beside_a_known_one_fails_the_comparison() {
    let folder = Folder::new();
    let [old, new] = ["known", "known,new"].map(|leaks| {
        let seen = Watch::new("").env("LEAKS", leaks).python("service", "two_leaks.py", "").ends(LEAK);
        // Both add to one list, so they are two paths of one finding.
        seen.shows(if leaks == "known" { "known_leak" } else { "new_leak" });
        folder.write(leaks, seen.has_leaks(1).report.to_string())
    });
    for options in ["", "--accept known_leak"] {
        let lines = harness(&format!("compare {options}")).args([&old, &new]).exits(1);
        assert!(
            lines.lines().any(|line| line.contains("regression") && line.contains("new_leak")),
            "{lines}"
        );
    }
}

/// Sends requests from outside, and then interrupts the harness as a user would.
fn watch_service(server: &str, arguments: &str, is_fixed: bool) -> Seen {
    let port = free_port();
    let mut watch = Watch::new("").program(tool(server), &arguments.replace("PORT", &port.to_string()));
    watch.command.current_dir(case("")).envs(is_fixed.then_some(("FIXED", "1")));
    let child: Child = watch.command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let post = || {
        let request = ureq::post(format!("http://127.0.0.1:{port}/predict")).config().proxy(None).build();
        request
            .content_type("application/json")
            .send(r#"{"text": "hello"}"#)
            .is_ok_and(|mut reply| reply.body_mut().read_to_vec().is_ok())
    };
    let start = Instant::now();
    while !post() && start.elapsed() < Duration::from_secs(120) {
        std::thread::sleep(Duration::from_millis(100));
    }
    let answered = (0..3000).filter(|_| post()).count();
    // SAFETY: the process is this test's child, and has not been waited for.
    unsafe { libc::kill(child.id() as i32, libc::SIGINT) };
    let ran = child.wait_with_output().unwrap().into();
    assert_eq!(answered, 3000);
    watch.seen(ran, if is_fixed { CLEAN } else { LEAK })
}

#[test]
#[ignore = "needs FastAPI, uvicorn and gunicorn"]
fn a_service_is_judged_under_a_load_from_outside() {
    for (server, arguments) in [
        ("service/bin/uvicorn", "service:app --port PORT"),
        ("service/bin/gunicorn", "service:app -b 127.0.0.1:PORT -w 2 -k uvicorn.workers.UvicornWorker"),
    ] {
        watch_service(server, arguments, false)
            .has_leaks(1)
            .is_located_at("service.py:12")
            .is_held_by("`audit`, a global of service.py");
        watch_service(server, arguments, true);
    }
}

#[test]
#[ignore = "needs FastAPI, uvicorn and gunicorn"]
fn a_service_is_settled_by_one_command() {
    let (folder, port) = (Folder::new(), free_port());
    let body = folder.write("body.json", r#"{"text": "{prompt}"}"#);
    let options = format!("--workload steady --url 127.0.0.1:{port}/predict --body @{}", body.display());
    let watch = || {
        let mut watch =
            Watch::new(&options).program(tool("service/bin/uvicorn"), &format!("service:app --port {port}"));
        watch.command.current_dir(case(""));
        watch
    };
    watch().ends(LEAK).has_leaks(1).is_located_at("service.py:12").is_held_by("`audit`");
    watch().env("FIXED", "1").ends(CLEAN);
}

#[test]
#[ignore = "needs the cases"]
fn a_ramp_under_a_sawtooth_is_seen_from_proc() {
    let folder = Folder::new();
    let program = compile(&folder, "growth", "-static");
    Watch::new("").program(&program, "sawtooth").ends(LEAK);
    let mut running = Command::new(&program).arg("sawtooth").spawn().unwrap();
    let ran = harness(&format!("watch --pid {}", running.id())).run();
    running.wait().unwrap();
    assert_eq!(ran.code, 1, "{}", ran.out);
}

#[test]
#[ignore = "needs the cases"]
fn an_arena_that_is_never_reset_is_not_clean() {
    let folder = Folder::new();
    let program = compile(&folder, "growth", "");
    for kind in ["arena", "shared"] {
        Watch::new("").program(&program, kind).ends(NOT_CLEAN).shows("reserve");
        Watch::new("--max-rss 100MiB").program(&program, kind).ends(&[4]).shows("over the limit");
    }
}

#[test]
#[ignore = "needs the cases"]
fn glibcs_retention_is_measured_in_full() {
    let folder = Folder::new();
    let seen = Watch::new("").program(compile(&folder, "growth", ""), "fragments").ends(CLEAN);
    seen.finds("allocator-retention", 330..400).shows("MALLOC_ARENA_MAX").shows("malloc_trim");
}

fn watch_mock(options: &str, fault: &str, codes: &[i32]) -> Seen {
    let (folder, port) = (Folder::new(), free_port());
    let watch = Watch::new(&format!("--url 127.0.0.1:{port} {options}"));
    watch.program(compile(&folder, "mock_server", ""), &format!("{port} {fault}")).ends(codes)
}

#[test]
#[ignore = "needs the cases"]
fn a_leak_is_found_beside_a_ring_that_shares_its_wrapper() {
    watch_mock("", "wrapper", LEAK).has_leaks(1).is_located_at(&line_of("mock_server.c", "void lose("));
    watch_mock("--budget 0", "wrapper", &[3]);
}

#[test]
#[ignore = "needs the cases"]
fn a_slow_servers_faint_leak_is_pursued() {
    watch_mock("", "faint", LEAK).has_leaks(1).is_located_at(&line_of("mock_server.c", "void lose("));
}
