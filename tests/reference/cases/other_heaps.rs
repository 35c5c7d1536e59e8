//! Collected runtimes, and allocators inside libraries.

use std::process::Command;

use super::watch::{CLEAN, LEAK, MIB, Watch, case, line_of, onnx_model, tool};
use crate::support::Run;

#[test]
#[ignore = "needs polars"]
fn growth_in_a_librarys_own_allocator_is_one_finding_of_its_whole_size() {
    let seen = Watch::new("").python("frames", "polars_head.py", "").ends(LEAK);
    seen.leads_with("leak", 450 * MIB)
        .is_located_at(&line_of("polars_head.py", "frame = "))
        .shows("the allocator inside polars");
    assert!(
        seen.report["findings"][0]["held_by"].is_null() && !seen.screen.contains("Unmap"),
        "{}",
        seen.screen
    );
}

#[test]
#[ignore = "needs Go"]
fn the_c_heap_of_a_go_program_is_traced() {
    let source = std::fs::read_to_string(case("cgo.go")).unwrap();
    let watch = |call: &str| {
        let (watch, mut go) = (Watch::new(""), Command::new(tool("observability/bin/go")));
        let source = source.replace("C.CString(prompt)", call).replace("\"time\"", "\"time\"\n\"unsafe\"")
            + "var kept []unsafe.Pointer\n";
        go.args(["build", "-o", "program"])
            .arg(watch.folder.write("main.go", source))
            .current_dir(watch.folder.path(""));
        go.env("CGO_ENABLED", "1").env("CC", "cc").env("GOCACHE", tool("observability/cache")).exits(0);
        let program = watch.folder.path("program");
        watch.program(program, "")
    };
    let lost = watch("C.CString(prompt)").ends(LEAK);
    lost.has_leaks(1).leads_with("leak", 5_005_000).shows("lost: nothing points to these").shows("Cmalloc");
    assert!(!lost.screen.contains("pprof"), "{}", lost.screen);
    watch("kept = append(kept, unsafe.Pointer(C.CString(prompt)))")
        .ends(LEAK)
        .has_leaks(1)
        .shows("still reachable");
    watch("C.free(unsafe.Pointer(C.CString(prompt)))").ends(CLEAN);
}

#[test]
#[ignore = "needs a JDK"]
fn a_jvm_is_judged_by_what_its_collections_leave() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/Garbage.java");
    let watch =
        |bytes| Watch::new("").program(tool("java/bin/java"), "-Xms512m -Xmx512m").program(source, bytes);
    watch("10000").ends(LEAK).shows("GC.class_histogram");
    watch("0").ends(CLEAN);
}

#[test]
#[ignore = "needs pyarrow"]
fn arrows_buffers_are_sent_to_malloc_and_have_their_holder() {
    let source = "import time, pyarrow
kept = []
for shard in range(200):
    table = pyarrow.table({'text': [f'{shard:4} {row:4}' * 20 for row in range(2000)]})
    kept.append(table.slice(0, 1))
    time.sleep(0.015)
";
    let seen = Watch::new("").script("cuda-bindings", source, "").ends(LEAK);
    seen.has_leaks(1).leads_with("leak", 200 * 2000 * 184).is_located_at("script.py:4").is_held_by("`kept`");
    seen.shows("ARROW_DEFAULT_MEMORY_POOL=system");
}

#[test]
#[ignore = "needs onnxruntime and a model"]
fn outputs_that_are_kept_in_onnx_runtimes_arena_are_one_finding_of_their_whole_size() {
    let source = "import sys, numpy, onnxruntime
options, kept = onnxruntime.SessionOptions(), []
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
ids = numpy.ones((2, 128), dtype='int64')
for _ in range(300):
    hidden = session.run(None, {'input_ids': ids, 'attention_mask': ids, 'token_type_ids': 0 * ids})[0]
    kept.append(hidden[:, 0])
";
    let seen = Watch::new("").script("reported", source, &onnx_model()).ends(LEAK);
    // The outputs are 112 MiB, of which the first fill pages that loading the model has left in the arena.
    seen.has_leaks(1).finds("leak", 60..150).is_located_at("script.py:7");
    assert_eq!(seen.shows("ONNX Runtime's arena").report["undecided"], serde_json::json!([]));
}
