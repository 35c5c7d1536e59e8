//! Node.js, whose JavaScript heap is sampled.

use std::process::Command;

use super::watch::{CLEAN, LEAK, MIB, NOT_CLEAN, NOT_LEAK, Seen, Watch, case, line_of};
use crate::support::{Run, finding};

const KEEPERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/cases/keepers.js");

fn keepers(node_options: &str, arguments: &str) -> Watch {
    Watch::new("").program("node", node_options).program(KEEPERS, arguments)
}

/// The last profile may come well before the end on a busy machine.
#[track_caller]
fn assert_is_about(seen: &Seen, true_bytes: u64) {
    let share = finding(&seen.report, "leak")["bytes"].as_f64().unwrap() / true_bytes as f64;
    assert!((0.6..1.2).contains(&share), "{share}\n{}", seen.screen);
}

/// What V8 itself counts, with the script's last timer kept alive.
fn heap_growth(script: &str) -> u64 {
    let measure =
        "const used = () => (gc(), process.memoryUsage().heapUsed), start = used(), later = setTimeout;
let last; setTimeout = (next) => { last = next; later(next); };
process.on('exit', () => console.log(String(used() - start))); require(process.argv[1]);";
    Command::new("node")
        .args(["--expose-gc", "-e", measure])
        .arg(case(script))
        .exits(0)
        .trim()
        .parse()
        .unwrap()
}

#[test]
#[ignore = "needs Node.js"]
fn listeners_and_sessions_have_their_line_and_holder() {
    for (script, holder) in [("listeners.js", "`shutdown`"), ("sessions.js", "`sessions`")] {
        let watch = |arguments| Watch::new("").program("node", "").program(case(script), arguments);
        let seen = watch("").ends(LEAK);
        seen.has_leaks(1).is_located_at(&line_of(script, "function handle")).is_held_by(holder);
        assert_is_about(&seen, heap_growth(script));
        assert!(!seen.screen.contains(" -g "), "{}", seen.screen);
        let flat = watch("flat").ends(CLEAN);
        assert_eq!(flat.report["sensitivity"]["tolerance_bytes"], MIB, "{}", flat.screen);
    }
}

#[test]
#[ignore = "needs Node.js"]
fn a_loop_that_never_yields_is_read_and_its_keys_stay_out_of_the_report() {
    let seen = keepers("", "blocking").ends(LEAK);
    seen.has_leaks(1).is_held_by("`store`, a variable of keepers.js").is_held_by("`.byTenant`");
    assert!(!seen.report.to_string().contains("secret_tenant"), "{}", seen.screen);
}

#[test]
#[ignore = "needs Node.js"]
fn the_contents_of_buffers_go_with_their_objects() {
    let seen = keepers("", "buffers").ends(LEAK);
    seen.has_leaks(1).is_held_by("`.uploads`: Map").shows("keepers.js:");
    assert_is_about(&seen, 4000 * 10_300);
}

#[test]
#[ignore = "needs Node.js"]
fn a_table_that_is_loaded_first_is_kept() {
    let seen = keepers("", "table").ends(CLEAN);
    assert!(finding(&seen.report, "kept")["bytes"].as_u64() > Some(8 * MIB), "{}", seen.screen);
}

#[test]
#[ignore = "needs Node.js"]
fn a_leak_of_twice_the_stated_sensitivity_is_not_clean() {
    let stated = keepers("", "paced 0").ends(CLEAN).report["sensitivity"]["bytes_per"].as_u64().unwrap();
    keepers("", &format!("paced {}", 2 * stated)).ends(NOT_CLEAN);
}

#[test]
#[ignore = "needs Node.js"]
fn the_program_keeps_its_own_options_and_output() {
    let mut watch = keepers("", "flat").env("NODE_OPTIONS", "--no-deprecation");
    let ran = watch.command.run();
    let own = Vec::from_iter(ran.errors.lines().filter(|line| !line.starts_with("harness:")));
    assert_eq!(own, ["options: --no-deprecation"]);
    // V8 has one sampler, which this option takes.
    let folder = watch.folder.path("");
    let seen = keepers(&format!("--heap-prof --heap-prof-dir={}", folder.display()), "flat").ends(NOT_LEAK);
    assert_eq!(seen.report["sensitivity"]["tolerance_bytes"], 32 * MIB);
}
