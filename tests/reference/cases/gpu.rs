//! Real clients of CUDA's driver and of PyTorch's allocator, with stand-ins in place of a GPU.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::watch::{self, CLEAN, LEAK, MIB, Watch, tool};
use crate::support::{Folder, Run, finding, harness, line_of};

#[test]
#[ignore = "needs cuda-bindings"]
fn what_cuda_bindings_allocates_has_its_python_line() {
    let source = "import ctypes, sys
from cuda.bindings import driver
for _ in range(24):
    _, on_gpu = driver.cuMemAlloc(3 << 20)
    _, pinned = driver.cuMemAllocHost(2 << 20)
    if sys.argv[1] == 'free':
        driver.cuMemFree(on_gpu), driver.cuMemFreeHost(pinned)
    ctypes.CDLL(None).plateau_round()
";
    let watch = |fate| {
        let mut watch = Watch::new("");
        for (source, library) in [
            (include_str!("../../programs/stand_in_cuda.c"), "libcuda.so.1"),
            (include_str!("../../programs/stand_in_nvml.c"), "libnvidia-ml.so.1"),
        ] {
            watch.folder.compile(watch.folder.write("library.c", source), &["-shared", "-fPIC"], library);
        }
        watch
            .command
            .env("LD_LIBRARY_PATH", watch.folder.path(""))
            .env("GPU_STATE", watch.folder.path("state"));
        watch.script("cuda-bindings", source, fate)
    };
    watch("free").ends(CLEAN);
    let seen = watch("lose").ends(LEAK);
    for (cause, code, mebibytes) in [("gpu-leak", "cuMemAlloc(", 3), ("leak", "cuMemAllocHost(", 2)] {
        let leak = finding(&seen.has_leaks(2).report, cause);
        assert!(
            leak["location"].as_str().unwrap().ends_with(&line_of("script.py", source, code)),
            "{}",
            seen.screen
        );
        assert_eq!(leak["bytes_per"].as_u64().unwrap() >> 20, mebibytes);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorchs_profiler_still_sees_tensors_and_those_of_a_gpu_are_found() {
    let (watch, source) = (Watch::new(""), include_str!("../reported_tensors.py"));
    let script = watch.folder.write("tensors.py", source);
    let seen = watch.program(tool("torch/bin/python"), "").program(script, "").ends(LEAK);
    let line = line_of("tensors.py", source, "# kept");
    seen.has_leaks(1).is_located_at(&line).shows("GPU memory on cuda:2").is_held_by("`outputs`");
}

fn stand_in_allocator(folder: &Folder) -> PathBuf {
    let source = folder.write("allocator.c", include_str!("stand_in_allocator.c"));
    folder.compile(source, &["-shared", "-fPIC", "-O1", "-Wl,-z,lazy"], "libc10_cuda.so")
}

fn generate(mistake: &str) -> Watch {
    let mut watch = Watch::new("");
    watch.command.env("LD_PRELOAD", stand_in_allocator(&watch.folder));
    watch.python("torch", "generate.py", mistake)
}

#[test]
#[ignore = "needs PyTorch and transformers"]
fn tensors_that_are_kept_inside_a_level_reserve_have_their_line_and_holder() {
    for (mistake, code, holder) in super::KEPT_TENSORS {
        let seen = generate(mistake).ends(LEAK);
        seen.is_located_at(&watch::line_of("generate.py", code))
            .is_held_by(holder)
            .shows("GPU memory on cuda:0");
        let bytes = |name: &str| seen.report["gpu_balance"][name].as_u64().unwrap();
        assert_eq!(bytes("tensor_bytes") + bytes("reserve_bytes"), 256 * MIB);
        seen.leads_with("gpu-leak", bytes("tensor_bytes"));
    }
}

#[test]
#[ignore = "needs PyTorch and transformers"]
fn a_flat_loop_inside_a_reserve_is_clean() {
    generate("flat").ends(CLEAN).shows("PyTorch's reserve");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_leak_of_tensors_of_twice_the_stated_sensitivity_is_not_clean() {
    let source = "import ctypes, sys, torch
kept = []
for _ in range(12):
    kept.append(torch.empty(int(sys.argv[1]), dtype=torch.uint8))
    ctypes.CDLL(None).plateau_round()
";
    let watch = |bytes: u64| {
        let mut watch = Watch::new("");
        watch.command.env("LD_PRELOAD", stand_in_allocator(&watch.folder));
        watch.script("torch", source, &bytes.to_string())
    };
    let stated = watch(0).ends(CLEAN).report["sensitivity"]["bytes_per"].as_u64().unwrap();
    finding(&watch(2 * stated).ends(LEAK).report, "gpu-leak");
}

/// The monitor's looks attach in the same way.
#[test]
#[ignore = "needs PyTorch"]
#[cfg(target_arch = "x86_64")]
fn tensors_on_a_gpu_are_found_under_attach() {
    let source = "import time, torch
losses = [torch.ones(1)]
print(flush=True)
for _ in range(10_000):
    losses.append(torch.ones(4096))
    time.sleep(0.01)
";
    let (folder, mut python) = (Folder::new(), Command::new(tool("torch/bin/python")));
    // The stand-in calls the real libc10, which must be in every library's scope for that.
    let script = format!("import os, sys; sys.setdlopenflags(os.RTLD_GLOBAL | os.RTLD_LAZY); {source}");
    python.arg(folder.write("train.py", script)).env("LD_PRELOAD", stand_in_allocator(&folder));
    let mut program = python.stdout(Stdio::piped()).spawn().unwrap();
    program.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let ran = harness(&format!("watch --attach --duration 10s --pid {}", program.id())).run();
    program.kill().and_then(|()| program.wait()).unwrap();
    for text in ["leak: gpu-leak", &line_of("train.py", source, "4096"), "held by `losses`"] {
        assert!(ran.out.contains(text), "{}", ran.out);
    }
}
