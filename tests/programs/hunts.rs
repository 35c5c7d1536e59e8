use std::process::Stdio;
use std::time::Duration;

use crate::support::families::all_families;
use crate::support::{Folder, Ran, Run, TINY, causes, finding, harness, seeds};

#[test]
fn the_native_engine_is_clean_with_nothing_found() {
    for seed in seeds(5) {
        let report = harness(&format!("{TINY} --seed {seed} --json -")).json(0);
        assert_eq!((&report["verdict"], causes(&report)), (&"clean".into(), vec![]));
        assert_eq!((&report["steps"]["allocations"], &report["heap_growth_bytes"]), (&0.into(), &0.into()));
        let calls = report["runs"][0]["calls"].as_array().unwrap();
        assert_eq!(calls.len(), report["runs"][0]["work"]["steps"]);
        assert!(
            calls
                .iter()
                .all(|call| call["jemalloc"]["active_bytes"].is_u64() && call["free_kv_blocks"].is_u64())
        );
        assert_eq!(report["runs"].as_array().unwrap().len(), 8);
    }
}

#[test]
fn every_family_is_clean_with_speculation_and_allocates_nothing_in_a_step() {
    let folder = Folder::new();
    for family in all_families() {
        let report = harness("--parallel 3 --prompt-len 400 --draft-max 11 --json - --model")
            .arg(folder.model(&family))
            .json(0);
        assert_eq!(
            (causes(&report), &report["steps"]["allocations"]),
            (vec![], &0.into()),
            "{}",
            family.name
        );
    }
}

#[test]
fn each_planted_cause_is_named() {
    let leaks = ["leak", "growing-cache", "mapping-leak", "resource-leak", "kv-leak"].map(|cause| (cause, 1));
    let benign = ["bounded-cache", "high-water", "first-touch", "allocator-retention", "page-cache"]
        .map(|cause| (cause, 0));
    for (seed, (cause, code)) in
        seeds(1).flat_map(|seed| leaks.into_iter().chain(benign).map(move |case| (seed, case)))
    {
        let report = harness(&format!("{TINY} --inject {cause} --seed {seed} --json -")).json(code);
        assert_eq!(causes(&report), [cause], "seed {seed}");
        let has_stack =
            ["leak", "growing-cache", "mapping-leak", "bounded-cache", "high-water"].contains(&cause);
        let (frame, object) = (&report["findings"][0]["stack"][0], &report["findings"][0]["object"]);
        assert!(
            if has_stack { frame.as_str().unwrap().contains("plant.rs:") } else { object.is_string() },
            "{frame}"
        );
    }
}

#[test]
fn several_causes_are_named_at_once() {
    let report =
        harness(&format!("{TINY} --inject leak,high-water,growing-cache --inject kv-leak --json -")).json(1);
    let mut found = causes(&report);
    found.sort_unstable();
    assert_eq!(found, ["growing-cache", "high-water", "kv-leak", "leak"]);
    assert_eq!(
        (&finding(&report, "leak")["per"], &finding(&report, "leak")["bytes_per"]),
        (&"step".into(), &64.into())
    );
}

#[test]
fn candles_mask_cache_is_found_but_not_at_one_fixed_length() {
    let report = harness(&format!("{TINY} --backend candle --threads 1 --budget 60s --json -")).json(1);
    assert!(
        finding(&report, "growing-cache")["stack"]
            .to_string()
            .contains("candle-transformers-0.11.1/src/models/quantized_llama.rs:")
    );
    assert!(!causes(&report).contains(&"leak"));
    harness(&format!("{TINY} --backend candle --threads 1 --workload steady")).exits(0);
}

#[test]
fn every_workload_runs_at_the_size_asked_for() {
    for workload in
        ["lengths", "ascending", "tiny", "cancels", "full-pool", "shared-prefix", "reload", "documents"]
    {
        let report = harness(&format!(
            "{TINY} --workload {workload} --parallel 5 --requests 12 --prompt-len 150..300 --json -"
        ))
        .json(0);
        assert_eq!(
            (report["runs"].as_array().unwrap().len(), &report["runs"][0]["work"]["ended"]),
            (1, &36.into())
        );
    }
}

#[test]
fn too_little_time_is_inconclusive() {
    let report = harness(&format!("{TINY} --inject leak --budget 0 --json -")).json(3);
    assert!(causes(&report).is_empty() && report["undecided"][0]["bytes"].as_u64() > Some(0));
    // Nothing grew, but the other workloads were not run.
    assert!(
        harness(&format!("{TINY} --budget 0")).exits(3).contains(&format!("harness {TINY} --budget 600s"))
    );
}

#[test]
fn a_cache_does_not_look_bounded_when_the_prompts_run_out() {
    let folder = Folder::new();
    let prompts =
        folder.write("prompts.txt", String::from_iter((1..=24).map(|words| "word ".repeat(words) + "\n")));
    for options in ["--inject growing-cache", "--backend candle --threads 1 --budget 30s"] {
        let report = harness(&format!("{TINY} --workload steady --gen-len 4 {options} --json - --prompts"))
            .arg(&prompts)
            .json(1);
        assert!(causes(&report).contains(&"growing-cache"), "{options}");
    }
}

#[test]
fn a_subject_is_stopped_at_max_rss() {
    assert!(harness(&format!("{TINY} --max-rss 1MiB")).exits(4).contains("over the limit of 1.0 MiB"));
}

#[test]
fn an_interrupted_soak_still_writes_its_report() {
    let folder = Folder::new();
    let mut command = harness(&format!("{TINY} --duration 10m --threads 1 --json"));
    let child = command.arg(folder.path("report.json")).stdout(Stdio::piped()).spawn().unwrap();
    let catches_interrupts = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (libc::SIGHUP - 1) & 1 == 1
    };
    while !catches_interrupts() {
        std::thread::sleep(Duration::from_millis(10));
    }
    // SAFETY: the process is this test's child, and has not been waited for.
    unsafe { libc::kill(child.id() as i32, libc::SIGINT) };
    let ran = Ran::from(child.wait_with_output().unwrap());
    assert!(ran.code == 3 && ran.out.starts_with("inconclusive: the run was interrupted"), "{}", ran.out);
    let report: serde_json::Value = serde_json::from_str(&folder.read("report.json")).unwrap();
    assert!(report["interrupted"] == true && report["runs"][0]["calls"][0]["call"] == 1);
}

#[test]
fn prompts_read_the_same_however_they_were_saved_and_stay_out_of_reports() {
    let folder = Folder::new();
    let utf16: Vec<u8> = "\u{FEFF}secret one\r\ncafé two".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, &[u8]); 5] = [
        ("plain.txt", "secret one\ncafé two\n".as_bytes()),
        ("windows.txt", "\u{FEFF}secret one \r\n\r\ncafé two".as_bytes()),
        ("notepad.txt", &utf16),
        ("lines.jsonl", "{\"prompt\": \"secret one\"}\n\n\"caf\\u00e9 two\"\n".as_bytes()),
        (
            "chat",
            "{\"messages\": [{\"role\": \"user\", \"content\": \"secret one\"}]}\r\n{\"text\": \"café two\"}"
                .as_bytes(),
        ),
    ];
    let tokens = files.map(|(name, contents)| {
        let report = harness(&format!("{TINY} --workload steady --json - --prompts"))
            .arg(folder.write(name, contents))
            .json(0);
        assert!(!report.to_string().contains("secret"));
        report["runs"][0]["work"]["prefill_tokens"].as_u64().unwrap()
    });
    assert_eq!(tokens, [tokens[0]; 5]);
}
