//! Device memory, against stand-ins for NVIDIA's libraries.

use std::process::Command;

use cudarc::driver::sys as cuda;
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

/// `harness watch`, up to the command, with the stand-ins in this folder.
fn watch_with_driver(folder: &Folder) -> Command {
    let compile = |source: &str, library: &str| {
        folder.compile(folder.write("library.c", source), &["-shared", "-fPIC"], library)
    };
    compile(include_str!("stand_in_cuda.c"), "libcuda.so.1");
    compile(include_str!("stand_in_nvml.c"), "libnvidia-ml.so.1");
    std::os::unix::fs::symlink("libcuda.so.1", folder.path("libcuda.so")).unwrap();
    let mut command = harness("watch --json - --");
    command.env("LD_LIBRARY_PATH", folder.path("")).env("GPU_STATE", folder.path("state"));
    command
}

fn watch_client(way: &str, fate: &str, code: i32) -> Value {
    let folder = Folder::new();
    let client = folder.compile(folder.write("client.c", CLIENT), &["-g", "-fPIE", "-pie", "-ldl"], "client");
    watch_with_driver(&folder).arg(client).args([way, fate]).json(code)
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

const BLOCK_BYTES: usize = 2 << 20;

/// Allocates in each round through cudarc, as candle does, and frees it unless it `leaks`.
fn use_cudarc(kind: &str, leaks: bool) {
    // SAFETY: the stand-in writes only to the first argument, and the shim defines the mark.
    unsafe {
        let mark: extern "C" fn() =
            std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"plateau_round".as_ptr()));
        let (mut address, mut on_host, mut handle) = (0, std::ptr::null_mut(), 0);
        // A `CUmemAllocationProp` for the second device.
        let properties: [u32; 8] = [1, 0, 1, 1, 0, 0, 0, 0];
        for _ in 0..24 {
            match kind {
                "device" => _ = cuda::cuMemAlloc_v2(&mut address, BLOCK_BYTES),
                "pinned" => _ = cuda::cuMemHostAlloc(&mut on_host, BLOCK_BYTES, 0),
                "handle" => _ = cuda::cuMemCreate(&mut handle, BLOCK_BYTES, properties.as_ptr().cast(), 0),
                _ => {
                    // A pool of two pieces, made as llama.cpp makes its own.
                    _ = cuda::cuMemAddressReserve(&mut address, BLOCK_BYTES, 0, 0, 0);
                    for piece in [address, address + BLOCK_BYTES as u64 / 2] {
                        _ = cuda::cuMemCreate(&mut handle, BLOCK_BYTES / 2, properties.as_ptr().cast(), 0);
                        _ = cuda::cuMemMap(piece, BLOCK_BYTES / 2, 0, handle, 0);
                        _ = cuda::cuMemRelease(handle);
                    }
                }
            }
            match kind {
                _ if leaks => {}
                "device" => _ = cuda::cuMemFree_v2(address),
                "pinned" => _ = cuda::cuMemFreeHost(on_host),
                "handle" => _ = cuda::cuMemRelease(handle),
                _ => _ = cuda::cuMemUnmap(address, BLOCK_BYTES),
            }
            mark();
        }
    }
}

/// The client is this test, run again under the harness.
#[test]
fn each_kind_of_memory_that_cudarc_takes_has_its_stack() {
    if let Ok(kind) = std::env::var("CUDARC_CLIENT") {
        return use_cudarc(&kind, std::env::var("LEAKS").unwrap() == "1");
    }
    for (kind, cause) in
        [("device", "gpu-leak"), ("pinned", "leak"), ("handle", "gpu-leak"), ("pool", "gpu-leak")]
    {
        let watch = |code: i32| {
            let folder = Folder::new();
            let mut command = watch_with_driver(&folder);
            command.arg(std::env::current_exe().unwrap()).arg("each_kind_of_memory_that_cudarc_takes");
            command.env("CUDARC_CLIENT", kind).env("LEAKS", code.to_string()).json(code)
        };
        assert_eq!(causes(&watch(0)), [""; 0], "{kind}");
        let report = watch(1);
        let leak = finding(&report, cause);
        assert_eq!((causes(&report), &leak["device"] == "cuda:1"), (vec![cause], kind != "pinned"), "{kind}");
        assert!(leak["location"].as_str().unwrap().contains("use_cudarc"), "{leak:#}");
        assert_eq!(leak["bytes_per"].as_u64().unwrap() >> 10, BLOCK_BYTES as u64 >> 10, "{leak:#}");
    }
}
