//! The newest Python, and one whose frames cannot be read.

use super::watch::{CLEAN, LEAK, Watch};
use crate::support::finding;

#[test]
#[ignore = "needs Python 3.15"]
fn python_3_15_has_lines_holders_and_caps() {
    let seen = Watch::new("").python("python3.15", "constructor.py", "").ends(LEAK);
    seen.has_leaks(1).is_located_at("constructor.py:7").is_held_by("a global of constructor.py");
    let containers = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/containers.py");
    for way in ["deque", "lru", "queue"] {
        let seen = Watch::new("").python("python3.15", containers, way).ends(CLEAN);
        let cache = finding(&seen.report, "bounded-cache");
        assert_eq!([&cache["entries"], &cache["cap_entries"]], [40, 100], "{way}");
    }
}

#[test]
#[ignore = "needs a free-threaded Python"]
fn a_free_threaded_python_has_native_stacks_and_is_told_why_it_has_no_lines() {
    let source = "import sys, time, zlib
kept = []
for _ in range(300):
    kept.append(zlib.compressobj())
    kept = kept if sys.argv[1] == 'keep' else []
    time.sleep(0.01)
";
    let watch = |fate| Watch::new("").script("python3.14t", source, fate);
    let seen = watch("keep").ends(LEAK);
    seen.has_leaks(1).shows("deflateInit");
    assert!(seen.screen.contains("free-threaded") && !seen.screen.contains("with -g"), "{}", seen.screen);
    watch("drop").ends(CLEAN);
}
