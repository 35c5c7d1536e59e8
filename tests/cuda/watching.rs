//! `harness watch` on unmodified programs that use a real GPU. They need `nvcc`, and a `python3` with PyTorch.

use std::process::Command;

use serde_json::Value;

use crate::support::{Folder, Run, causes, finding, harness, line_of};

const TENSORS: &str = include_str!("tensors.py");
const ALLOCATIONS: &str = include_str!("allocations.cu");

fn watch_pytorch(mistake: &str, allocator_settings: &str, code: i32) -> Value {
    let (folder, mut command) = (Folder::new(), harness("watch --json - -- python3"));
    command.arg(folder.write("tensors.py", TENSORS)).arg(mistake);
    command.env("PYTORCH_CUDA_ALLOC_CONF", allocator_settings).json(code)
}

fn watch_runtime(kind: &str, fate: &str, code: i32) -> Value {
    let folder = Folder::new();
    let (source, program) = (folder.write("allocations.cu", ALLOCATIONS), folder.path("allocations"));
    Command::new("nvcc").args(["-g", "-O2"]).arg(source).arg("-o").arg(&program).exits(0);
    harness("watch --json - --").arg(program).args([kind, fate]).json(code)
}

/// The only leak on the GPU, which must be at this line.
#[track_caller]
fn leak_at(report: &Value, line: String) -> &Value {
    let leak = finding(report, "gpu-leak");
    assert!(leak["location"].as_str().is_some_and(|location| location.ends_with(&line)), "{leak:#}");
    assert_eq!(
        causes(report).iter().filter(|cause| **cause == "gpu-leak").count(),
        1,
        "{:#}",
        report["findings"]
    );
    assert_eq!(leak["device"], "cuda:0");
    leak
}

#[test]
#[ignore = "needs a real GPU"]
fn a_list_of_tensors_is_found_with_its_line_and_holder_under_each_of_pytorchs_allocators() {
    for settings in ["", "expandable_segments:True", "backend:cudaMallocAsync"] {
        let report = watch_pytorch("outputs", settings, 1);
        let leak = leak_at(&report, line_of("tensors.py", TENSORS, "# outputs"));
        assert_eq!(leak["held_by"][0], "`outputs`, a global of tensors.py", "{settings}");
    }
}

#[test]
#[ignore = "needs a real GPU"]
fn a_loss_that_keeps_its_graph_is_found_with_its_line_and_holder() {
    let report = watch_pytorch("graph", "", 1);
    let leak = leak_at(&report, line_of("tensors.py", TENSORS, "# graph"));
    assert!(leak["held_by"].to_string().contains("`.losses`: list"), "{leak:#}");
}

#[test]
#[ignore = "needs a real GPU"]
fn flat_training_is_clean_and_pytorchs_profiler_still_sees_its_tensors() {
    ["flat", "profile"].into_iter().for_each(|mistake| _ = watch_pytorch(mistake, "", 0));
}

#[test]
#[ignore = "needs a real GPU"]
fn the_caching_allocators_reserve_is_no_leak() {
    assert_eq!(finding(&watch_pytorch("reserve", "", 0), "bounded-cache")["object"], "GPU memory");
}

#[test]
#[ignore = "needs a real GPU"]
fn blocks_of_the_runtime_that_are_never_freed_are_found_with_their_stacks() {
    for (kind, fate) in [("plain", "lose"), ("pool", "lose"), ("rows", "keep")] {
        let report = watch_runtime(kind, fate, 1);
        let leak = leak_at(&report, line_of("allocations.cu", ALLOCATIONS, &format!("// {kind}")));
        assert_eq!(leak["bytes"].as_u64(), leak["blocks"].as_u64().map(|blocks| blocks * (3 << 20)));
        assert_eq!(leak["reachable"], fate == "keep", "{leak:#}");
    }
}

#[test]
#[ignore = "needs a real GPU"]
fn blocks_of_the_runtime_that_are_freed_are_clean() {
    ["plain", "pool", "rows", "pinned"].into_iter().for_each(|kind| _ = watch_runtime(kind, "free", 0));
}

#[test]
#[ignore = "needs a real GPU"]
fn pinned_memory_that_is_never_freed_is_found_with_its_stack() {
    let report = watch_runtime("pinned", "lose", 1);
    let location = finding(&report, "leak")["location"].as_str().unwrap();
    assert!(location.ends_with(&line_of("allocations.cu", ALLOCATIONS, "// pinned")), "{location}");
}
