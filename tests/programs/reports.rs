use plateau_models::Blueprint;

use crate::support::{Folder, Run, TINY, harness, tiny};

#[test]
fn a_hostile_model_name_stays_text_in_every_report() {
    let folder = Folder::new();
    let model = folder.model(&Blueprint { name: "<script>alert(1)</script>\x1b[2J|`x`".into(), ..tiny() });
    let mut command = harness("--inject leak --workload steady --model");
    command.arg(model).arg("--html").arg(folder.path("r.html")).arg("--markdown").arg(folder.path("r.md"));
    let (text, html, markdown) = (command.exits(1), folder.read("r.html"), folder.read("r.md"));
    assert!(
        text.starts_with("leak: 64 B per step") && !text.contains('\x1b') && text.lines().count() <= 24,
        "{text}"
    );
    assert!(html.contains("&lt;script&gt;alert(1)") && !html.contains("<script") && !html.contains("://"));
    assert!(
        ["What survived", "<polyline", "Ledger", "Stages", "--inject leak"]
            .iter()
            .all(|part| html.contains(part))
    );
    assert!(
        markdown.contains(r"\<script\>alert(1)\</script\>") && markdown.contains(r"\|\`x\`"),
        "{markdown}"
    );
}

#[test]
fn the_ledger_counts_tied_weights_once_and_the_stages_follow_start_up() {
    let (folder, config) = (Folder::new(), plateau_models::Config { tied: true, ..tiny().config });
    let blueprint = Blueprint::uniform("tied", config, plateau_models::DType::Q8_0);
    let report = harness("--workload steady --json - --model").arg(folder.model(&blueprint)).json(0);
    let entries = report["ledger"]["entries"].as_array().unwrap();
    let weights = entries.iter().filter(|entry| entry["owner"].as_str().unwrap().starts_with("weights"));
    assert_eq!(
        weights.map(|entry| entry["resident_bytes"].as_u64().unwrap()).sum::<u64>(),
        blueprint.weight_bytes().0
    );
    assert!(report["ledger"]["shared"][0].as_str().unwrap().contains("tied"));
    let stages: Vec<_> = report["stages"].as_array().unwrap().iter().map(|stage| &stage["name"]).collect();
    assert_eq!(stages, ["start", "load", "KV allocation", "scratch", "warm-up", "steady state", "teardown"]);
    assert_eq!(report["kv_cache"]["formula_bytes"], 4 * 320 * 2 * 2 * 2 * 32 * 2);
}

#[test]
fn compare_fails_on_a_new_leak_unless_it_is_accepted() {
    let folder = Folder::new();
    let run = |name: &str, options: &str, code| {
        harness(&format!("{TINY} --workload steady --no-series {options} --json"))
            .arg(folder.path(name))
            .exits(code);
        folder.path(name)
    };
    let (old, leaking, larger) =
        (run("old", "", 0), run("leaking", "--inject growing-cache", 1), run("larger", "--parallel 9", 0));
    let compare =
        |options: &str, new, code| harness(&format!("compare {options}")).arg(&old).arg(new).exits(code);
    assert!(compare("", &old, 0).starts_with("no regression"));
    assert!(compare("", &leaking, 1).contains("new growing-cache"));
    assert!(compare("--accept Planted*plant.rs", &leaking, 0).contains("accepted growing-cache"));
    assert!(compare("", &larger, 3).contains("not comparable"));
}

/// The baseline was written by the first release, so this also shows that stored reports still open.
#[test]
fn the_committed_baseline_opens() {
    let baseline = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/baseline.json");
    assert!(
        harness("compare")
            .args([baseline, baseline])
            .exits(0)
            .contains("allocations in a step: 0.000 to 0.000")
    );
}

/// Both were written by 4df8a3e, of handlers.py with `audit` and of subject.c with `malloc`.
#[test]
fn the_first_reports_still_gate() {
    let (folder, here) =
        (Folder::new(), std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs"));
    std::fs::copy(here.join("handlers.py"), folder.path("handlers.py")).unwrap();
    crate::watch::compile(&folder, &[]);
    let compare = |stored: &str, command: &str, code| {
        harness(&format!("watch --json new.json -- {command}")).current_dir(folder.path("")).exits(1);
        harness("compare").arg(here.join("stored").join(stored)).arg(folder.path("new.json")).exits(code)
    };
    let leaks = |lines: String| {
        Vec::from_iter(
            lines
                .lines()
                .filter_map(|line| Some(line.split_once(" leak: ")?.0.rsplit(' ').next()?.to_owned())),
        )
    };
    assert!(compare("c.json", "./subject malloc", 0).contains("known leak"));
    assert_eq!(leaks(compare("c.json", "./subject large", 1)), ["new", "gone"]);
    assert!(compare("python.json", "python3 handlers.py audit", 0).contains("known leak"));
    assert_eq!(leaks(compare("python.json", "python3 handlers.py audit,trace", 1)), ["known", "new"]);

    // Both leaks go through one function, and accepting one does not accept the other.
    let mut accepting = harness("compare --accept audit");
    accepting.arg(here.join("stored/c.json")).arg(folder.path("new.json"));
    assert_eq!(leaks(accepting.exits(1)), ["accepted", "new", "gone"]);
}

#[test]
fn sweep_finds_the_cost_of_a_thousand_tokens() {
    let figures = harness(&format!("sweep {TINY} --ctx-size 65536,1024 --json -")).json(0);
    // 512 bytes of keys and values for each token, and 32 of scales.
    assert!(figures["bytes_per_1000_tokens"].as_u64().unwrap().abs_diff(544_000) < 30_000, "{figures}");
    assert_eq!(figures["rows"][1]["kv_cache"]["resident_bytes"], 65_536 * 544);
}

#[test]
fn a_leak_is_matched_across_folders_and_builds_of_a_stripped_program() {
    let watch = |optimisation: &str, name: &str| {
        let folder = Folder::new();
        std::fs::rename(crate::watch::compile(&folder, &["-s", optimisation]), folder.path(name)).unwrap();
        harness("watch --json")
            .arg(folder.path("report.json"))
            .arg("--")
            .arg(folder.path(name))
            .arg("malloc")
            .exits(1);
        folder
    };
    let [old, rebuilt, other] =
        [("-O2", "app"), ("-O0", "app"), ("-O2", "other")].map(|(flag, name)| watch(flag, name));
    let compare = |new: &Folder, code| {
        harness("compare").args([old.path("report.json"), new.path("report.json")]).exits(code)
    };
    assert!(compare(&rebuilt, 0).contains("known leak"));
    assert!(compare(&other, 1).contains("new leak"));
}
