//! `--device cuda` in both programs.

use serde_json::Value;

use crate::support::{Run, Server, TINY, harness, plateau, request};

#[test]
#[ignore = "needs a GPU"]
fn a_hunt_is_clean_and_has_the_gpus_stages_and_ledger() {
    let load = "--workload steady --parallel 2 --prompt-len 20 --gen-len 4";
    let report = harness(&format!("{TINY} --device cuda {load} --json -")).json(0);
    assert_eq!(report["steps"]["allocations"], 0);
    let stages = report["stages"].as_array().unwrap();
    let on_gpu = |name: &str| {
        stages.iter().find(|stage| stage["name"] == name).unwrap()["gpu_bytes"].as_u64().unwrap()
    };
    assert!(on_gpu("start") < on_gpu("graph capture") && on_gpu("graph replay") == on_gpu("steady state"));
    let cache = report["ledger"]["gpu"].as_array().unwrap().iter().find(|entry| entry["owner"] == "KV cache");
    assert_eq!(cache.unwrap()["bytes"], report["kv_cache"]["formula_bytes"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_sweep_measures_what_a_plan_predicts() {
    let sweep = harness(&format!("sweep {TINY} --device cuda --ctx-size 16384,262144 --json -")).json(0);
    let plan = harness(&format!("plan {TINY} --device cuda --json -")).json(0);
    let figure = |value: &Value| value.as_f64().unwrap();
    let ratio =
        figure(&sweep["bytes_per_1000_tokens"]) / (1000.0 * figure(&plan["memory"]["kv_bytes_per_token"]));
    assert!((0.98..1.02).contains(&ratio), "{ratio}");
    assert!(plan["device"]["measured"] == true && plan["device"]["kind"] == "gpu");
}

#[test]
#[ignore = "needs a GPU"]
fn the_server_answers_from_the_gpu_that_llama_servers_flag_names() {
    let server = Server::start(plateau(&format!("serve {TINY} -dev CUDA0 -c 256")));
    let body = r#"{"prompt": "once", "max_tokens": 5, "ignore_eos": true}"#;
    let (status, answer) = request(&server.address, "/v1/completions", &[], Some(body));
    assert_eq!(status, 200, "{answer}");
    assert_eq!(serde_json::from_str::<Value>(&answer).unwrap()["usage"]["completion_tokens"], 5);
}

#[test]
#[ignore = "needs a GPU"]
fn what_the_gpu_has_no_room_for_is_refused_before_anything_is_loaded() {
    plateau("serve --model synthetic:codellama-7b --device cuda -c 4000000 --port 0").is_refused("on cuda:0");
    plateau(&format!("bench {TINY} --device cuda:200")).is_refused("there is no cuda:200");
}
