use serde_json::json;

use crate::support::{Folder, Run, TINY, plateau};

#[test]
fn bench_profiles_traces_and_times_the_gaps_of_a_decoding_sequence() {
    let folder = Folder::new();
    let mut command = plateau(&format!(
        "bench {TINY} --parallel 10 --prompt-len 500 --gen-len 3 --profile --gaps --json - --trace"
    ));
    let figures = command.arg(folder.path("trace.json")).json(0);
    assert!(
        figures["gaps"]["steps"].as_u64() > Some(20) && figures["gaps"]["tokens"] == figures["gaps"]["steps"],
        "{figures}"
    );
    assert_eq!(figures["gaps"]["short_prompt_steps"], 1);
    // Three steps of ten tokens through two layers of two 256 × 128 matrices.
    let gate = figures["profile"]["decode"]["ops"]
        .as_array()
        .unwrap()
        .iter()
        .find(|op| op["op"] == "gate, up")
        .unwrap();
    assert_eq!((&gate["calls"], &gate["macs"]), (&json!(6), &json!(3 * 10 * 2 * 2 * 256 * 128)));
    let trace: Vec<serde_json::Value> = serde_json::from_str(&folder.read("trace.json")).unwrap();
    assert_eq!(trace.iter().filter(|event| event["name"] == "decode step" && event["ph"] == "X").count(), 3);
}

#[test]
fn bench_reports_both_rates() {
    let figures =
        plateau(&format!("bench {TINY} --parallel 3 --prompt-len 100 --gen-len 5 --threads 1 --json -"))
            .json(0);
    assert!(
        figures["prefill_tokens_per_s"].as_f64() > Some(0.0)
            && figures["decode_tokens_per_s"].as_f64() > Some(0.0)
    );
}
