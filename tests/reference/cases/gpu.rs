//! Real clients of CUDA's driver and of PyTorch's allocator, with stand-ins in place of a GPU.

use super::watch::{CLEAN, LEAK, Watch};
use crate::support::{finding, line_of};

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
