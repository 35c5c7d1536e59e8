//! Who holds what has grown, in C, in Python and in the built-in hunt.

use serde_json::{Value, json};

use crate::support::{Folder, Run, TINY, harness};
use crate::watch::compile;

const KEEPERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/keepers.py");

fn held_by(report: &Value) -> Vec<&str> {
    let finding = &report["findings"][0];
    assert_eq!(finding["reachable"], true, "{finding:#}");
    finding["held_by"].as_array().unwrap().iter().map(|step| step.as_str().unwrap()).collect()
}

#[test]
fn a_c_global_is_named_and_a_dropped_pointer_is_lost() {
    for flags in [&[][..], &["-no-pie"]] {
        let folder = Folder::new();
        let program = compile(&folder, flags);
        for allocator in ["system", "jemalloc"] {
            let watch = |fault| {
                harness(&format!("watch --allocator {allocator} --json - --"))
                    .arg(&program)
                    .arg(fault)
                    .json(1)
            };
            assert!(held_by(&watch("list"))[0].contains("`list`, a global of subject"));
            let lost = &watch("malloc")["findings"][0];
            assert_eq!([&lost["reachable"], &lost["held_by"]], [&json!(false), &Value::Null]);
        }
    }
}

#[test]
fn python_holders_are_told_by_their_names_and_never_by_a_key() {
    for (way, steps) in [
        ("global", "`log`, a global of keepers.py / list / bytes"),
        ("attribute", "`plain`, a global of keepers.py / Plain / `.turns`: list / bytes"),
        ("slot", "`slotted`, a global of keepers.py / Slotted / `.queue`: collections.deque / bytes"),
        (
            "closure",
            "`record`, a global of keepers.py / function / `seen`, in the closure of <lambda> in keepers.py / list / bytes",
        ),
        ("cache", "`remembered`, a global of keepers.py / functools.cache or lru_cache / dict / bytes"),
        ("local", "`results`, a local of main in keepers.py / list / bytes"),
        ("data", "`settings`, a global of keepers.py / Plain / list / bytes"),
        ("text", "`text`, a global of keepers.py / str"),
        ("key", "`users`, a global of keepers.py / dict / list / bytes"),
    ] {
        let report = harness("watch --json - -- python3").args([KEEPERS, way]).json(1);
        assert_eq!(held_by(&report).join(" / "), steps);
        assert!(!report.to_string().contains("secret_name"));
    }
}

#[test]
fn a_lost_reference_and_cycles_are_told_apart_with_their_lines() {
    let line =
        include_str!("keepers.py").lines().position(|line| line.contains("bytearray(size)")).unwrap() + 1;
    let (line, watch) = (format!("keepers.py:{line}"), |way, code| {
        harness("watch -- python3").args([KEEPERS, way]).exits(code)
    });
    assert!(watch("reference", 1).contains("native code has lost a reference"));
    for (way, code) in [("cycle", 1), ("garbage", 0)] {
        let screen = watch(way, code);
        assert!(screen.contains("reference cycles") && screen.contains(&line), "{screen}");
    }
}

#[test]
fn the_built_in_hunt_names_the_line_that_made_candles_map_and_draws_the_way() {
    let folder = Folder::new();
    let mut hunt = harness(&format!("{TINY} --backend candle --workload lengths --json - --html"));
    let report = hunt.arg(folder.path("report.html")).json(1);
    let steps = held_by(&report);
    assert!(
        steps[0] == "the subject" && steps.iter().any(|step| step.contains("quantized_llama.rs:")),
        "{steps:?}"
    );
    assert!(folder.read("report.html").contains("<li>the subject</li>"));
}
