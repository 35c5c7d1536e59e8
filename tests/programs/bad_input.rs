use plateau_models::gguf::{self, Metadata, TensorEntry, Value};
use plateau_models::{Blueprint, DType, TensorSpec, synthetic};

use crate::support::families::families;
use crate::support::{Folder, Run, TINY, checkpoint, harness, model_bytes, plateau, tiny};

#[test]
fn impossible_options_are_refused_before_any_work() {
    for (options, cause) in [
        ("--parallel 0", "from 1"),
        ("--parallel 99999999999999999999", "from 1"),
        ("--parallel 4000000", "number of parallel sequences"),
        ("--parallel 60000 --prompt-len 16000", "is available"),
        ("--prompt-len 16384", "context of 16384"),
        ("--prompt-len 9..3", "range"),
        ("--ctx-size 100", "KV pool of 100"),
        ("--threads 100000", "number of threads"),
        ("--inject rust", "growing-cache"),
        ("--budget soon", "such as 90s"),
        ("--backend candle --prompt-len 5000", "context of 4096"),
        ("--duration 1h --json /no/such/folder/r.json", "cannot write /no/such/folder/r.json"),
        ("--duration 1h --html /tmp", "folder"),
        ("--json - --markdown -", "both"),
    ] {
        harness(&format!("{TINY} {options}")).is_refused(cause);
    }
    harness("--model synthetic:codellama-7b --parallel 2000 --prompt-len 16000")
        .is_refused("TiB of KV cache");
    harness("--model synthetic:huge").is_refused("synthetic:tiny");
    harness("--model hf:../etc").is_refused("hf:OWNER/REPO");
    harness("--model missing.gguf").is_refused("no model at missing.gguf");
    plateau(&format!("bench {TINY} --prompt-len 20000")).is_refused("context of 16384");
    plateau(&format!("run {TINY} --prompt hi --top-p 7")).is_refused("top_p is 7");
}

#[test]
fn corrupt_weights_a_broken_template_and_a_report_over_an_input_are_refused() {
    let (folder, mut bytes) = (Folder::new(), model_bytes(&tiny()));
    let (model, middle) = (folder.write("good.gguf", &bytes), bytes.len() / 2);
    bytes[middle..middle + 64].fill(0xFF);
    plateau("run --prompt hi --model").arg(folder.write("nan.gguf", bytes)).is_refused("are not numbers");
    let template = folder.write("chat.jinja", "{% for %}");
    plateau(&format!("serve {TINY} --port 0 --chat-template-file")).arg(template).is_refused("not valid");
    harness("--model").arg(&model).arg("--html").arg(&model).is_refused("is an input");
}

/// The tiny model's header after `change`, over zeroed tensors.
fn altered(change: impl FnOnce(&mut Metadata, &mut Vec<TensorEntry>)) -> Vec<u8> {
    let (mut metadata, mut tensors) =
        (synthetic::metadata(&tiny()), tiny().tensors.iter().map(TensorSpec::entry).collect());
    change(&mut metadata, &mut tensors);
    let mut bytes = Vec::new();
    gguf::write(&mut bytes, &metadata, &tensors, |index, _| {
        vec![0; gguf::row_bytes(tensors[index].dtype, tensors[index].cols)]
    })
    .unwrap();
    bytes
}

#[test]
fn bad_and_unsupported_models_are_refused_by_name() {
    let (folder, good) = (Folder::new(), model_bytes(&tiny()));
    let text = |key: &str, value: &str| altered(|metadata, _| metadata.set_text(key, value));
    let count = |key: &str, value: usize| altered(|metadata, _| metadata.set_count(key, value));
    let bias = TensorEntry {
        matrices: None,
        name: "blk.0.ffn_up.bias".into(),
        dtype: DType::F32,
        rows: 1,
        cols: 128,
    };
    let type_at = good.windows(17).position(|name| name == b"token_embd.weight").unwrap() + 17 + 4 + 16;
    for (bytes, cause) in [
        (Vec::new(), "empty"),
        (b"<!DOCTYPE html>".to_vec(), "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "git lfs pull"),
        (good[..100].to_vec(), "truncated"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        ([&good[..8], &[0xFF; 8], &good[16..]].concat(), "claims 18446744073709551615 tensors"),
        ([&good[..type_at], &[34], &good[type_at + 1..]].concat(), "TQ1_0"),
        (count("general.alignment", 0), "general.alignment"),
        (text("general.architecture", "mamba"), "\"mamba\" is not supported"),
        (text("llama.rope.scaling.type", "dynamic"), "\"dynamic\" rope scaling"),
        (text("tokenizer.ggml.model", "rwkv"), "\"rwkv\" is not supported"),
        (count("llama.expert_count", 8), "expert_used_count is missing"),
        (count("llama.block_count", 4_000_000_000), "number of layers is 4000000000"),
        (count("llama.attention.head_count_kv", 3), "cannot share"),
        (count("llama.feed_forward_length", 512), "hyperparameters make it 512"),
        (count("tokenizer.ggml.bos_token_id", 9999), "beyond the 512 tokens"),
        (altered(|metadata, _| metadata.set("llama.rope.freq_base", Value::F32(f32::NAN))), "rope base"),
        (altered(|_, tensors| tensors.push(tensors[1].clone())), "twice"),
        (altered(|_, tensors| drop(tensors.remove(3))), "blk.0.attn_k.weight\" is missing"),
        (altered(|_, tensors| tensors.push(bias)), "ffn_up.bias\" is not supported"),
    ] {
        harness("--model").arg(folder.write("bad.gguf", bytes)).is_refused(cause);
    }
}

#[test]
fn a_checkpoint_that_would_convert_wrongly_is_refused_and_nothing_is_lost() {
    for (file, from, to, cause) in [
        ("config.json", "\"llama\"", "\"olmo2\"", "\"olmo2\" is not supported"),
        ("config.json", "\"llama\"", "\"qwen3\"", "q_norm.weight\" is missing"),
        ("config.json", "\"hidden_size\":64", "\"hidden_size\":128", "config.json makes it"),
        ("tokenizer.json", "ByteLevel", "Whitespace", "pre-tokenizer"),
        ("tokenizer.json", "}", "", "tokenizer.json"),
    ] {
        let folder = Folder::new();
        checkpoint().into_iter().for_each(|(name, contents)| drop(folder.write(name, contents)));
        folder.write(file, folder.read(file).replace(from, to));
        plateau("convert")
            .arg(folder.path(""))
            .arg("--out")
            .arg(folder.write("out.gguf", "precious"))
            .is_refused(cause);
        assert_eq!(folder.read("out.gguf"), "precious");
    }
}

#[test]
fn bad_text_files_name_the_cause() {
    let folder = Folder::new();
    let prompts = |name: &str, contents: &[u8], cause| {
        harness(&format!("{TINY} --prompts")).arg(folder.write(name, contents)).is_refused(cause)
    };
    prompts("latin.txt", b"caf\xe9", "not valid UTF-8");
    prompts("blank.txt", b"\n \n", "no prompts");
    prompts("cut.jsonl", b"{\"prompt\": \"a\"}\n{\"prompt\": ", "line 2");
    prompts("other.jsonl", b"{\"prompt\": \"a\"}\n{\"id\": 1}", "line 2 has no text");
    prompts("long.txt", format!("a\n{}", "! ".repeat(9000)).as_bytes(), "line 2: a prompt of");
    let report = folder.write("report.json", "{\"schema_version\": 99}");
    harness("compare").args([&report, &report]).is_refused("schema_version is 99");
}

#[test]
fn without_a_gpu_device_cuda_is_a_clear_error_in_every_command() {
    let commands = [
        plateau(&format!("run {TINY} -p once")),
        plateau(&format!("bench {TINY}")),
        plateau(&format!("serve {TINY} --port 0")),
        harness(TINY),
        harness(&format!("plan {TINY}")),
        harness(&format!("sweep {TINY} --ctx-size 64")),
    ];
    for mut command in commands {
        command.args(["--device", "cuda"]).env("CUDA_VISIBLE_DEVICES", "").is_refused("cannot use CUDA: ");
    }
    plateau("bench --device Vulkan0").is_refused("expected cpu, or one GPU");
    harness(&format!("{TINY} --backend candle --device cuda")).is_refused("only on the CPU");
}

#[test]
fn a_model_that_the_gpu_would_compute_wrongly_is_refused_with_the_reason() {
    let (folder, config) = (Folder::new(), tiny().config);
    let llamas = [
        (Blueprint::uniform("f16", config.clone(), DType::F16), "only Q8_0"),
        (
            Blueprint::uniform("odd", config.with_attention(|_, layer| layer.head_dim = 48), DType::Q8_0),
            "head size is 48",
        ),
    ];
    let others = families().into_iter().skip(1).map(|family| (family, "cannot run with --device cuda"));
    for (blueprint, reason) in llamas.into_iter().chain(others) {
        plateau("bench --device cuda --model").arg(folder.model(&blueprint)).is_refused(reason);
    }
}
