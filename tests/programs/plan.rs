use plateau_models::gguf::{self, Metadata, TensorEntry, Value};
use plateau_models::{DType, TensorSpec};
use serde_json::json;

use crate::support::{Folder, Run, Server, TINY, harness, plateau, request, tiny};

const CODELLAMA: &str =
    "plan --model synthetic:codellama-7b --parallel 1 --prompt-len 4032 --profile epyc-9654";

#[test]
fn codellama_is_sized_as_llama_cpp_sizes_it_without_being_generated() {
    let folder = Folder::new();
    let text =
        harness(&format!("{CODELLAMA} --memory 16GiB")).env("PLATEAU_CACHE", folder.path("cache")).exits(0);
    assert!(text.contains("2,048.0") && text.contains(" 6.67\n") && text.contains("unverified"), "{text}");
    assert!(!folder.path("cache").exists());
}

#[test]
fn a_plan_that_does_not_fit_says_what_would_and_that_does() {
    let plan = |options: &str, code| {
        harness(&format!("plan --model synthetic:codellama-7b --profile xeon-8480 --json - {options}"))
            .json(code)
    };
    for memory in ["16G", "16GB"] {
        let capacity = &plan(&format!("--parallel 64 --prompt-len 2000 --reserve 1G --memory {memory}"), 1)["capacity"]
            [1];
        let parallel = capacity["max_parallel"].as_u64().unwrap();
        for (parallel, code) in [(parallel, 0), (parallel + 1, 1)] {
            plan(
                &format!(
                    "--parallel {parallel} --prompt-len 2000 --reserve 1G --memory {memory} --kv-type q8_0"
                ),
                code,
            );
        }
    }
    assert!(
        harness(&format!("{CODELLAMA} --memory"))
            .arg("8 GiB")
            .exits(1)
            .contains("tokens in each sequence would fit")
    );
    harness("plan --profile cray").is_refused("rtx-4090");
}

#[test]
fn a_model_is_sized_as_another_type_and_a_tight_fit_is_called_that() {
    let plan = |memory: &str| {
        harness(&format!(
            "plan -m synthetic:codellama-7b --profile xeon-8480 --quant q4_k_m --memory {memory}"
        ))
    };
    // The published Q4_K_M file of CodeLlama 7B has 4.08 GB.
    let roomy = plan("16GiB --json -").json(0);
    assert_eq!((roomy["memory"]["weights_bytes"].as_f64().unwrap() / 1e7).round(), 408.0);
    assert_eq!(roomy["has_headroom"], true);
    assert!(plan("4.8GiB").exits(0).starts_with("fits, with no headroom"));
    harness("plan --quant Q9").is_refused("Q4_K_M");
}

#[test]
fn the_budget_of_the_servers_requests_is_counted() {
    let plan = |options: &str, code| {
        harness(&format!("plan -m synthetic:tiny --profile xeon-8480 --memory 100MiB --json - {options}"))
            .json(code)
    };
    assert_eq!(plan("", 1)["memory"]["request_bytes"], 96 << 20);
    assert!(
        plan("--request-memory 16MiB", 0)["commands"]["serve"]
            .as_str()
            .unwrap()
            .ends_with(" --request-memory 16777216")
    );
}

#[test]
fn a_load_too_large_for_one_gpu_is_spread_over_a_power_of_two() {
    let plan = harness(
        "plan --model synthetic:codellama-7b --parallel 16 --prompt-len 8000 --profile rtx-4090 --json -",
    )
    .json(1);
    assert_eq!(plan["spread"]["devices"], 4);
    assert!(plan["spread"]["host_prefix_tokens"].as_u64() > Some(0) && plan["commands"]["serve"].is_null());
}

#[test]
fn a_plan_for_a_gpu_gives_the_command_or_says_why_the_engine_cannot_run_there() {
    let plan = |options| {
        harness(&format!("plan --model synthetic:codellama-7b --device l4 --json - {options}")).json(0)
    };
    let (runnable, refused) = (plan(""), plan("--kv-type q8_0"));
    assert!(runnable["commands"]["serve"].as_str().unwrap().contains("--device cuda"));
    assert_eq!(
        (&runnable["memory"]["kv_type"], &runnable["memory"]["kv_scales_bytes"]),
        (&json!("f16"), &json!(0))
    );
    assert!(refused["obstacle"].as_str().unwrap().contains("f16") && refused["commands"]["serve"].is_null());
}

#[test]
fn other_decoders_are_sized_from_a_config_or_a_bare_header() {
    let folder = Folder::new();
    let config = json!({
        "model_type": "olmo2", "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16,
        "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960, "tie_word_embeddings": true,
    });
    folder.write("config.json", config.to_string());
    let plan = |model| harness("plan --profile l4 --json - --model").arg(model).json(0);
    let from_config = plan(folder.path(""));
    assert_eq!(from_config["memory"]["kv_bytes_per_token"], 2 * 28 * 8 * 128 * 2);
    assert!(from_config["obstacle"].as_str().unwrap().contains("olmo2"));
    // This shape has 596 million parameters, and q8_0 takes 34 bytes for 32.
    assert_eq!(from_config["memory"]["weights_bytes"].as_u64().unwrap() / 1_000_000, 633);

    let (mut metadata, mut tensors): (_, Vec<_>) =
        (Metadata::default(), tiny().tensors.iter().map(TensorSpec::entry).collect());
    metadata.set_text("general.architecture", "olmo2");
    metadata.set("olmo2.attention.layer_norm_rms_epsilon", Value::F32(1e-6));
    for (key, count) in [
        ("block_count", 2),
        ("embedding_length", 128),
        ("feed_forward_length", 256),
        ("attention.head_count", 4),
        ("context_length", 999),
    ] {
        metadata.set_count(&format!("olmo2.{key}"), count);
    }
    tensors.push(TensorEntry {
        matrices: None,
        name: "blk.0.attn_q_norm.weight".into(),
        dtype: DType::F32,
        rows: 1,
        cols: 32,
    });
    let mut file = Vec::new();
    gguf::write(&mut file, &metadata, &tensors, |index, _| {
        vec![0; gguf::row_bytes(tensors[index].dtype, tensors[index].cols)]
    })
    .unwrap();
    assert_eq!(
        plan(folder.write("header.gguf", &file[..4096]))["memory"]["weights_bytes"],
        tiny().weight_bytes().0 + 128
    );
}

#[test]
fn a_draft_model_is_counted_as_the_server_holds_it() {
    let plan =
        harness(&format!("plan {TINY} --draft-model synthetic:tiny --profile xeon-8480 --json -")).json(0);
    assert_eq!(plan["memory"]["weights_bytes"], 2 * tiny().weight_bytes().0);
    let arguments = plan["commands"]["serve"].as_str().unwrap().split_once(' ').unwrap().1.replace('\'', "");
    let server = Server::start(plateau(&arguments));
    let memory: serde_json::Value =
        serde_json::from_str(&request(&server.address, "/memory", &[], None).1).unwrap();
    assert_eq!(
        ["weights_bytes", "scratch_bytes"].map(|key| &memory[key]),
        ["weights_bytes", "scratch_bytes"].map(|key| &plan["memory"][key])
    );
}

#[test]
fn windows_and_experts_are_sized_and_unknown_recurrent_layers_are_refused() {
    let folder = Folder::new();
    let plan = |config: serde_json::Value| {
        folder.write("config.json", config.to_string());
        let mut command = harness(
            "plan --profile epyc-9654 --memory 64GiB --parallel 1 --prompt-len 32000 --json - --model",
        );
        command.arg(folder.path(""));
        command
    };
    // Gemma 3 4B. Five of its 34 layers hold all 32,064 tokens, and the others 1,024 and some blocks.
    let text = json!({"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024});
    let gemma = plan(json!({"model_type": "gemma3", "text_config": text})).json(0);
    let mebibytes = gemma["memory"]["kv_bytes"].as_u64().unwrap() >> 20;
    assert!((742..800).contains(&mebibytes) && gemma["obstacle"].is_null(), "{gemma}");

    // Qwen3-30B-A3B, whose published Q8_0 file has 32.5 GB.
    let mut qwen = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
    });
    assert_eq!(
        (plan(qwen.clone()).json(0)["memory"]["weights_bytes"].as_f64().unwrap() / 1e8).round(),
        325.0
    );

    (qwen["model_type"], qwen["full_attention_interval"]) = ("qwen3_next".into(), 4.into());
    plan(qwen).is_refused("recurrent layers");
}

#[test]
fn the_commands_that_a_calibrated_plan_prints_run() {
    let plan = harness(&format!("plan {TINY} --parallel 3 --prompt-len 700 --gen-len 8 --json -")).json(0);
    let (limit, predicted) =
        (&plan["analytic"]["prefill_tokens_per_s"], &plan["predicted"]["prefill_tokens_per_s"]);
    assert!(
        predicted.as_f64() > Some(0.0)
            && limit.as_f64() > Some(0.0)
            && plan["predicted"]["peak_rss_bytes"].is_u64()
    );
    let arguments =
        |name: &str| plan["commands"][name].as_str().unwrap().split_once(' ').unwrap().1.replace('\'', "");

    let server = Server::start(plateau(&arguments("serve")));
    let memory = ureq::get(format!("http://{}/memory", server.address))
        .call()
        .unwrap()
        .body_mut()
        .read_to_string()
        .unwrap();
    let memory: serde_json::Value = serde_json::from_str(&memory).unwrap();
    assert_eq!(
        (&memory["weights_bytes"], &memory["scratch_bytes"]),
        (&plan["memory"]["weights_bytes"], &plan["memory"]["scratch_bytes"])
    );

    let report = harness(&format!("{} --json -", arguments("harness"))).json(0);
    let hit_rate =
        |round: usize| report["runs"][0]["rounds"][round]["throughput"]["prefix_hit_rate"].as_f64().unwrap();
    assert!(
        hit_rate(2) > 0.6 && hit_rate(1) < hit_rate(2) - 0.2,
        "{} when they fit, {} when not",
        hit_rate(2),
        hit_rate(1)
    );

    let folder = Folder::new();
    plateau(&arguments("convert")).current_dir(folder.path("")).exits(0);
    assert!(folder.path("model.gguf").is_file());
}

#[test]
fn an_encoder_is_planned_without_a_decode() {
    let text = harness("plan --model synthetic:tiny-bert --prompt-len 100 --profile epyc-9654").exits(0);
    assert!(text.contains("4 × 100 tokens") && !text.to_lowercase().contains("decode"), "{text}");
}

/// Of its four layers the last two share the keys and values of the first two.
#[test]
fn layers_that_cache_nothing_cost_a_prompt_only_its_last_token() {
    let down_macs = |tokens: u32| {
        let options = "--model synthetic:tiny-gemma4 --parallel 1 --profile epyc-9654 --json -";
        let plan = harness(&format!("plan {options} --prompt-len {tokens}")).json(0);
        let operations = plan["prefill_operations"].as_array().unwrap();
        operations.iter().find(|row| row["op"] == "down").unwrap()["macs"].as_f64().unwrap()
    };
    assert_eq!(4.0 * (down_macs(101) - down_macs(1)), 100.0 * down_macs(1));
}
