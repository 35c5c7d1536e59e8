//! Device memory, against stand-ins for NVIDIA's libraries.

use serde_json::Value;

use crate::support::{Folder, Run, causes, finding, harness, line_of};

/// Its arguments are its id, the MiB that it takes in each round, and the round at which it stops taking them.
/// With the quirk `u` it leaves the device unopened.
const PROGRAM: &str = "
import ctypes, os, sys
pid, step, last = (int(word.replace('PID', str(os.getpid()))) for word in sys.argv[1:])
ctypes.CDLL('libcuda.so.1')
device = 'u' in os.environ['GPU_QUIRKS'] or open(os.environ['LD_LIBRARY_PATH'] + '/dev/nvidia0')
for number in range(16):
    with open(os.environ['GPU_STATE'], 'w') as state:
        state.write(f'{pid} {min(number, last) * step << 20}')
    ctypes.CDLL(None).plateau_round()
";

fn watch(libraries: &[&str], arguments: &str, code: i32) -> Value {
    watch_with_quirks(libraries, "", arguments, code)
}

fn watch_with_quirks(libraries: &[&str], quirks: &str, arguments: &str, code: i32) -> Value {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("dev")).unwrap();
    folder.write("dev/nvidia0", "");
    let source = folder.write("nvml.c", include_str!("stand_in_nvml.c"));
    for name in libraries {
        folder.compile(source.clone(), &["-shared", "-fPIC"], name);
    }
    // An empty file hides a real library.
    if libraries.len() == 1 {
        folder.write("libnvidia-ml.so.1", "");
    }
    let mut command = harness("watch --json - -- python3 -c");
    command.env("LD_LIBRARY_PATH", folder.path("")).env("GPU_STATE", folder.path("state"));
    command.env("GPU_QUIRKS", quirks).arg(PROGRAM).args(arguments.split(' ')).json(code)
}

const DRIVER: &[&str] = &["libcuda.so.1", "libnvidia-ml.so.1"];

#[test]
fn growth_on_the_device_has_a_cause_of_its_own_even_in_a_container() {
    for (pid, object) in [("PID", "GPU memory"), ("0", "GPU memory of all processes")] {
        let report = watch(DRIVER, &format!("{pid} 8 99"), 1);
        let leak = finding(&report, "gpu-leak");
        assert!(leak["bytes_per"] == 8 << 20 && leak["object"] == object, "{leak:#}");
    }
}

/// The quirks are in stand_in_nvml.c.
#[test]
fn growth_is_seen_whatever_nvml_leaves_out() {
    for (quirks, object) in [("t", "GPU memory"), ("ms", "GPU memory"), ("fs", "GPU memory of all processes")]
    {
        let report = watch_with_quirks(DRIVER, quirks, "PID 8 99", 1);
        let leak = finding(&report, "gpu-leak");
        assert!(
            leak["bytes_per"] == 8 << 20 && leak["object"].as_str().unwrap().starts_with(object),
            "{quirks}: {leak:#}"
        );
    }
    assert!(watch_with_quirks(DRIVER, "tf", "PID 0 0", 3)["gaps"][0].as_str().unwrap().contains("neither"));
}

#[test]
fn a_program_that_has_only_loaded_the_driver_is_not_charged_for_the_device() {
    assert_eq!(causes(&watch_with_quirks(DRIVER, "u", "0 8 99", 0)), [""; 0]);
}

#[test]
fn a_reserve_that_stops_growing_is_no_leak() {
    assert_eq!(causes(&watch(DRIVER, "PID 64 3", 0)), ["bounded-cache"]);
}

#[test]
fn a_device_that_cannot_be_read_is_not_clean() {
    assert!(watch(&DRIVER[..1], "PID 0 0", 3)["gaps"][0].as_str().unwrap().contains("GPU"));
}

const CLIENT: &str = include_str!("gpu_client.c");

fn watch_client(way: &str, fate: &str, code: i32) -> Value {
    let folder = Folder::new();
    let compile = |flags: &str, name: &str, source: &str, output: &str| {
        folder.compile(folder.write(name, source), &Vec::from_iter(flags.split(' ').chain(["-ldl"])), output)
    };
    compile("-shared -fPIC", "cuda.c", include_str!("stand_in_cuda.c"), "libcuda.so.1");
    compile("-shared -fPIC", "nvml.c", include_str!("stand_in_nvml.c"), "libnvidia-ml.so.1");
    compile("-g -fPIE -pie", "client.c", CLIENT, "client");
    let mut command = harness("watch --json - --");
    command.env("LD_LIBRARY_PATH", folder.path("")).env("GPU_STATE", folder.path("state"));
    command.arg(folder.path("client")).args([way, fate]).json(code)
}

#[test]
fn blocks_on_a_gpu_have_their_line_and_holder_however_the_driver_is_found() {
    for way in ["linked", "dlsym", "runtime"] {
        assert_eq!(causes(&watch_client(way, "free", 0)), [""; 0]);
        for (fate, holder) in [("keep", "`kept`, a global of client".into()), ("lose", Value::Null)] {
            let report = watch_client(way, fate, 1);
            let leak = finding(&report, "gpu-leak");
            assert_eq!(causes(&report), ["gpu-leak"]);
            assert!(leak["location"].as_str().unwrap().ends_with(&line_of(
                "client.c",
                CLIENT,
                "// the block"
            )));
            assert!(leak["bytes_per"] == 3 << 20 && leak["device"] == "cuda:1", "{leak:#}");
            assert!(leak["reachable"] == (fate == "keep") && leak["held_by"][0] == holder, "{leak:#}");
        }
    }
}

#[test]
fn blocks_that_an_earlier_loop_lost_on_a_gpu_are_a_leak_on_the_gpu() {
    assert_eq!(causes(&watch_client("linked", "lose-at-first", 1)), ["gpu-leak"]);
}
