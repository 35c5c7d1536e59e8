//! The wheel, as a Python user gets it. `.ci/run` builds it and installs it in the environment `wheel`.

use std::process::Command;

use crate::given;
use crate::support::{Folder, Run};

const TESTS: &str = r#"
import pytest

log = []

@pytest.fixture(scope="session")
def model():
    return bytes(1 << 20)

@pytest.mark.plateau
@pytest.mark.parametrize("size", [0, 400])
def test_logs(model, tmp_path, monkeypatch, size):
    print("a line")
    monkeypatch.setenv("A", "b")
    if size:
        log.append(bytes(size))

@pytest.mark.plateau(tolerance="1MiB", rounds=20)
def test_tolerated():
    log.append(bytes(4000))

def test_unmarked():
    log.append(bytes(4000))
"#;

fn installed(program: &str, arguments: &str) -> Command {
    let mut command = Command::new(given("PLATEAU_TEST_TOOLS", "wheel/bin").join(program));
    command.args(arguments.split_whitespace());
    command
}

#[test]
#[ignore = "needs the wheel"]
fn both_programs_run_and_findings_have_lines() {
    assert!(installed("plateau", "--version").exits(0).starts_with("plateau "));
    let screen = installed("harness", "--model synthetic:tiny --backend candle --workload lengths").exits(1);
    assert!(screen.contains("quantized_llama.rs:"), "{screen}");
}

#[test]
#[ignore = "needs the wheel"]
fn marks_count_under_the_harness_and_do_nothing_outside() {
    let script = "import plateau\nfor _ in range(5): plateau.call('decode', 3); plateau.round()";
    installed("python", "-c").arg(script).exits(0);
    let python = installed("python", "").get_program().to_owned();
    let work = &installed("harness", "watch --json - --").arg(python).args(["-c", script]).json(0)["runs"][0]
        ["work"];
    assert_eq!([&work["rounds"], &work["prefill_tokens"]], [5, 15]);
}

#[test]
#[ignore = "needs the wheel"]
fn the_pytest_plugin_fails_only_the_test_that_leaks() {
    let folder = Folder::new();
    folder.write("test_service.py", TESTS);
    let screen = installed("pytest", "-q test_service.py").current_dir(folder.path("")).exits(1);
    for text in
        ["1 failed, 3 passed", "test_logs[400]", "test_service.py:16", "`log`, a global of test_service.py"]
    {
        assert!(screen.contains(text), "no {text}:\n{screen}");
    }
}

/// The embedded libraries are loaded into a program that runs on that glibc, and maturin does not see them.
#[test]
#[ignore = "needs the wheel, and glibc 2.28"]
fn it_runs_on_glibc_2_28_and_so_do_the_libraries_that_it_preloads() {
    let prefix = given("PLATEAU_TEST_TOOLS", "glibc-2.28").display().to_string();
    let glibc = format!("{prefix}/x86_64-conda-linux-gnu/sysroot/lib64");
    let (loader, libraries) = (format!("{glibc}/ld-2.28.so"), format!("{glibc}:{prefix}/lib"));
    for program in ["harness", "plateau"] {
        let mut command = Command::new(&loader);
        command.args(["--library-path", &libraries]).arg(installed(program, "").get_program());
        command.arg("--version").env("LD_BIND_NOW", "1").exits(0);
    }

    let folder = Folder::new();
    let source = "#include <stdlib.h>\nvoid *volatile last;\nint main(void) { for (int i = 0; i < 20000; i++) last = malloc(1000); }";
    Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/cc-glibc-2.28"))
        .args(["-g", &format!("-Wl,--dynamic-linker={loader},--disable-new-dtags,-rpath={libraries}"), "-o"])
        .args([folder.path("old"), folder.write("old.c", source)])
        .exits(0);
    for allocator in ["system", "jemalloc"] {
        let ran =
            installed("harness", &format!("watch --allocator {allocator} --")).arg(folder.path("old")).run();
        assert!(
            ran.code == 1 && ran.out.contains("old.c:3") && ran.errors.is_empty(),
            "{}{}",
            ran.out,
            ran.errors
        );
    }
}
