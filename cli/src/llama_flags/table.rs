//! llama-server's flags and variables, and what each means here.

pub(super) enum Meaning {
    /// It is this flag of ours, with the same value.
    Same(&'static str),
    /// As `Same`, where -1 asks for the default.
    Count(&'static str),
    /// It takes no value, and stands for these arguments.
    Switch(&'static [&'static str]),
    /// Only these values can be honoured. Each stands for the arguments beside it.
    OneOf(&'static [(&'static str, &'static [&'static str])]),
    /// It tunes what this server does not have, and changes no answer.
    IdleSwitch,
    IdleValue,
    /// The same, for a flag that took no value in earlier releases.
    IdleEither,
    /// It is taken together with others.
    Repository,
    RepositoryFile,
    KvType,
    /// It sets this variable of the hub's.
    HubValue(&'static str),
    HubSwitch(&'static str),
    Refused(&'static str),
}

use Meaning::*;

const NO_SAMPLER: Meaning = Refused("sampling has temperature, top-k, top-p, min-p and penalties only");

/// Each row has the flag's spellings, and then its variables. A variable that starts with `_` has `LLAMA_ARG` before it.
#[rustfmt::skip]
pub(super) const FLAGS: &[(&str, &str, Meaning)] = &[
    ("-m --model", "_MODEL", Same("--model")),
    ("-hf -hfr --hf-repo", "_HF_REPO", Repository),
    ("-hff --hf-file", "_HF_FILE", RepositoryFile),
    ("-hft --hf-token", "", HubValue("HF_TOKEN")),
    ("--offline", "LLAMA_OFFLINE _OFFLINE", HubSwitch("HF_HUB_OFFLINE")),
    ("-a --alias", "_ALIAS", Same("--alias")),
    ("--host", "_HOST", Same("--host")),
    ("--port", "_PORT", Same("--port")),
    ("--api-key", "PLATEAU_API_KEY LLAMA_API_KEY", Same("--api-key")),
    ("--api-key-file", "PLATEAU_API_KEY_FILE _API_KEY_FILE", Same("--api-key-file")),
    ("--cors-origins", "_CORS_ORIGINS", Same("--cors-origin")),
    ("-c --ctx-size", "_CTX_SIZE", Same("--ctx-size")),
    ("-np --parallel", "_N_PARALLEL", Count("--parallel")),
    ("-dev --device", "_DEVICE", Same("--device")),
    ("-t --threads", "_THREADS", Count("--threads")),
    ("-b --batch-size", "_BATCH", Same("--batch-size")),
    ("-ctk --cache-type-k", "_CACHE_TYPE_K", KvType),
    ("-ctv --cache-type-v", "_CACHE_TYPE_V", KvType),
    ("-md --model-draft --spec-draft-model", "_MODEL_DRAFT _SPEC_DRAFT_MODEL", Same("--draft-model")),
    ("--draft-max --draft --draft-n --spec-draft-n-max", "_DRAFT_MAX _SPEC_DRAFT_N_MAX", Same("--draft-max")),
    ("-n --predict --n-predict", "_N_PREDICT", Same("--n-predict")),
    ("-s --seed", "", Same("--seed")),
    ("--temp --temperature", "_TEMPERATURE", Same("--temperature")),
    ("--top-k", "_TOP_K", Same("--top-k")),
    ("--top-p", "_TOP_P", Same("--top-p")),
    ("--min-p", "_MIN_P", Same("--min-p")),
    ("--repeat-penalty", "_REPEAT_PENALTY", Same("--repeat-penalty")),
    ("--repeat-last-n", "_REPEAT_LAST_N", Same("--repeat-last-n")),
    ("--presence-penalty", "_PRESENCE_PENALTY", Same("--presence-penalty")),
    ("--frequency-penalty", "_FREQUENCY_PENALTY", Same("--frequency-penalty")),
    ("--embedding --embeddings", "_EMBEDDINGS", Switch(&["--embeddings"])),
    ("--pooling", "_POOLING", Same("--pooling")),
    ("--chat-template", "_CHAT_TEMPLATE", Same("--chat-template")),
    ("--chat-template-file", "_CHAT_TEMPLATE_FILE", Same("--chat-template-file")),
    ("--chat-template-kwargs", "LLAMA_CHAT_TEMPLATE_KWARGS _CHAT_TEMPLATE_KWARGS", Same("--chat-template-kwargs")),
    ("-rea --reasoning", "_REASONING", Same("--reasoning")),
    ("--reasoning-budget", "_THINK_BUDGET", Same("--reasoning-budget")),
    ("--reasoning-format", "_THINK", OneOf(&[("auto", &[]), ("deepseek", &[]), ("none", &["--raw-reasoning"])])),
    ("--cache-prompt", "_CACHE_PROMPT", Switch(&[])),
    ("--no-cache-prompt", "_NO_CACHE_PROMPT", Switch(&["--no-cache-prompt"])),
    ("--prefill-assistant", "_PREFILL_ASSISTANT", Switch(&[])),
    ("--no-prefill-assistant", "_NO_PREFILL_ASSISTANT", Switch(&["--no-prefill-assistant"])),
    ("--embd-normalize", "", OneOf(&[("2", &[])])),

    // What is always so here.
    ("--jinja", "_JINJA", Switch(&[])),
    ("--metrics", "_ENDPOINT_METRICS", Switch(&[])),
    ("-cb --cont-batching", "_CONT_BATCHING", Switch(&[])),
    ("-kvu --kv-unified", "_KV_UNIFIED", Switch(&[])),
    ("--no-context-shift", "_NO_CONTEXT_SHIFT", Switch(&[])),
    ("--no-webui --no-ui", "_NO_WEBUI _NO_UI", Switch(&[])),
    ("--no-slots", "_NO_ENDPOINT_SLOTS", Switch(&[])),
    ("--no-mmproj --no-mmproj-auto", "_NO_MMPROJ", Switch(&[])),

    ("-ngl --gpu-layers --n-gpu-layers", "_N_GPU_LAYERS", IdleValue),
    ("-sm --split-mode -ts --tensor-split -mg --main-gpu", "_SPLIT_MODE _TENSOR_SPLIT _MAIN_GPU", IdleValue),
    ("-ot --override-tensor -ncmoe --n-cpu-moe", "_OVERRIDE_TENSOR _N_CPU_MOE", IdleValue),
    ("-fit --fit -fitt --fit-target -fitc --fit-ctx", "_FIT _FIT_TARGET _FIT_CTX", IdleValue),
    ("-fa --flash-attn", "_FLASH_ATTN", IdleEither),
    ("-ub --ubatch-size -tb --threads-batch --threads-http", "_UBATCH _THREADS_HTTP", IdleValue),
    ("--numa --prio --poll --prio-batch --poll-batch", "_NUMA", IdleValue),
    ("-cram --cache-ram --cache-reuse -dt --defrag-thold", "_CACHE_RAM _CACHE_REUSE _DEFRAG_THOLD", IdleValue),
    ("-ctxcp --ctx-checkpoints --swa-checkpoints -sps --slot-prompt-similarity --keep", "_CTX_CHECKPOINTS", IdleValue),
    ("--rerank --reranking", "_RERANKING", IdleSwitch),
    ("-to --timeout --tags", "_TIMEOUT _TAGS", IdleValue),
    ("-lv --verbosity --log-verbosity", "LLAMA_LOG_VERBOSITY _LOG_VERBOSITY", IdleValue),
    ("--log-colors", "LLAMA_LOG_COLORS _LOG_COLORS", IdleEither),
    ("-v --verbose --log-verbose --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --perf --no-perf", "_LOG_PREFIX _LOG_TIMESTAMPS _PERF", IdleSwitch),
    ("--mlock --mmap --no-mmap -dio --direct-io --no-direct-io", "_MLOCK _MMAP _NO_MMAP _DIO", IdleSwitch),
    ("--warmup --no-warmup --repack -nr --no-repack --check-tensors", "_REPACK", IdleSwitch),
    ("-nkvo --no-kv-offload -kvo --kv-offload --op-offload --no-op-offload --no-host -cmoe --cpu-moe", "_NO_KV_OFFLOAD _KV_OFFLOAD _NO_HOST _CPU_MOE", IdleSwitch),
    ("--swa-full -no-kvu --no-kv-unified -nocb --no-cont-batching", "_SWA_FULL _NO_CONT_BATCHING", IdleSwitch),
    ("--cache-idle-slots --no-cache-idle-slots -bs --backend-sampling", "_CACHE_IDLE_SLOTS _BACKEND_SAMPLING", IdleSwitch),
    ("--no-jinja --webui --ui --slots --props", "_NO_JINJA _WEBUI _UI _ENDPOINT_SLOTS _ENDPOINT_PROPS", IdleSwitch),

    ("--context-shift", "_CONTEXT_SHIFT", Refused("an answer ends when the context is full")),
    ("--ssl-key-file --ssl-cert-file --api-prefix --path", "", Refused("put a proxy such as nginx in front")),
    ("--log-file", "LLAMA_LOG_FILE", Refused("the log goes to standard error")),
    ("-mu --model-url -dr --docker-repo", "", Refused("download the file, or give --model hf:OWNER/REPO/FILE.gguf")),
    ("--grammar --grammar-file -j --json-schema -jf --json-schema-file -r --reverse-prompt -l --logit-bias --ignore-eos", "",
        Refused("give it in each request")),
    ("--samplers --sampling-seq --mirostat --typical --xtc-probability --dry-multiplier --top-nsigma --dynatemp-range", "", NO_SAMPLER),
];

/// The starts of llama-server's other long flags, by which they are told from typing mistakes.
#[rustfmt::skip]
pub(super) const LACKING: &[&str] = &[
    "--adaptive-", "--agent", "--allow-unauthenticated-tools", "--cache-list", "--cache-type-", "--checkpoint-",
    "--completion-bash", "--connect", "--control-vector", "--cors-credentials", "--cors-headers", "--cors-methods", "--cpu-",
    "--device-draft", "--draft-min", "--draft-n-min", "--draft-p-", "--dry-", "--dynatemp-", "--embd-", "--escape", "--fim-",
    "--gpt-oss-", "--gpu-layers-draft", "--hf-repo-draft", "--image-", "--kv-unified-", "--lazy-mode", "--list-devices",
    "--load-mode", "--log-jsonl", "--log-prompts-dir", "--lookup-cache-", "--lora", "--mcp-", "--media-", "--mirostat-",
    "--mmproj", "--models-", "--moe-", "--mtmd-", "--n-cpu-", "--n-gpu-layers-draft", "--override-", "--ple", "--poll-", "--prio-",
    "--reasoning-budget-message", "--reasoning-effort", "--reasoning-preserve", "--reuse-port", "--rope-", "--rpc",
    "--sampler-seq", "--shard", "--skip-chat-parsing", "--sleep-idle-seconds", "--slot-save-path", "--spec", "--spm-infill",
    "--sse-ping-interval", "--threads-batch-draft", "--threads-draft", "--tools", "--top-n-sigma", "--tts-", "--typical-p", "--ui-",
    "--video-", "--vision-", "--webui-", "--xtc-", "--yarn-",
];
