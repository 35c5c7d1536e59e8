//! Helpers that the test programs share.
#![allow(dead_code, reason = "each test program uses some")]

pub mod families;
pub mod monitored;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Output, Stdio};

use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;
use plateau_engine::{Engine, Options, Request};
use plateau_models::{Blueprint, Model, TokenId, gguf, synthetic};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const TINY: &str = "--model synthetic:tiny";

fn program(path: &str, arguments: &str) -> Command {
    let mut command = Command::new(path);
    command
        .args(arguments.split_whitespace())
        .env("PLATEAU_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("models"));
    command
}

pub fn harness(arguments: &str) -> Command {
    program(env!("CARGO_BIN_EXE_harness"), arguments)
}

pub fn plateau(arguments: &str) -> Command {
    program(env!("CARGO_BIN_EXE_plateau"), arguments)
}

pub struct Ran {
    pub code: i32,
    pub out: String,
    pub errors: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [out, errors] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code().unwrap_or(-1), out, errors }
    }
}

pub trait Run {
    fn run(&mut self) -> Ran;

    /// Standard output, given that the command exits with `code`.
    #[track_caller]
    fn exits(&mut self, code: i32) -> String {
        let ran = self.run();
        assert_eq!(ran.code, code, "{}\n{:.3000}", ran.errors, ran.out);
        ran.out
    }

    #[track_caller]
    fn json(&mut self, code: i32) -> Value {
        serde_json::from_str(&self.exits(code)).unwrap()
    }

    /// Asserts one clear message that mentions `cause`, and exit status 2.
    #[track_caller]
    fn is_refused(&mut self, cause: &str) {
        let Ran { code, out, errors } = self.run();
        assert!(
            code == 2 && out.is_empty() && errors.contains(cause),
            "wanted {cause:?}, got {code}: {errors}"
        );
        assert_eq!(errors.lines().filter(|line| line.starts_with("error:")).count(), 1, "{errors}");
    }
}

impl Run for Command {
    fn run(&mut self) -> Ran {
        self.output().unwrap().into()
    }
}

/// `times` seeds, or as many times that as `PLATEAU_SEEDS` says.
pub fn seeds(times: u64) -> std::ops::Range<u64> {
    0..times * std::env::var("PLATEAU_SEEDS").map_or(1, |count| count.parse().unwrap())
}

/// A port on loopback that nothing listens on.
pub fn free_port() -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    // A child that another test is starting has a copy of the socket until it execs, which would go on listening.
    let socket = std::net::TcpStream::from(std::os::fd::OwnedFd::from(listener));
    socket.shutdown(std::net::Shutdown::Both).unwrap();
    port
}

/// `FILE:LINE` of the first line of a file's `source` that has `code`.
pub fn line_of(file: &str, source: &str, code: &str) -> String {
    format!("{file}:{}", source.lines().position(|line| line.contains(code)).unwrap() + 1)
}

pub fn causes(report: &Value) -> Vec<&str> {
    report["findings"].as_array().unwrap().iter().map(|finding| finding["cause"].as_str().unwrap()).collect()
}

/// The entries of a report's balance add up to what the kernel counted, and its own audit has found no fault.
#[track_caller]
pub fn assert_balanced(report: &Value) {
    let entries = report["balance"].as_array().unwrap();
    let sum: u64 = entries.iter().map(|entry| entry["bytes"].as_u64().unwrap()).sum();
    assert_eq!(report["balance_total_bytes"], sum, "{entries:#?}");
    assert!(!report["gaps"].to_string().contains("the balance misses"), "{}", report["gaps"]);
}

/// The first finding with this cause.
#[track_caller]
pub fn finding<'a>(report: &'a Value, cause: &str) -> &'a Value {
    let found = report["findings"].as_array().unwrap().iter().find(|finding| finding["cause"] == cause);
    found.unwrap_or_else(|| panic!("no {cause} in {:#} or {:#}", report["findings"], report["undecided"]))
}

/// The status and the text of the answer to a GET, or to a POST if there is a body.
pub fn request(address: &str, path: &str, headers: &[(&str, &str)], body: Option<&str>) -> (u16, String) {
    let agent: ureq::Agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let request = ureq::http::Request::builder()
        .method(if body.is_some() { "POST" } else { "GET" })
        .uri(format!("http://{address}{path}"));
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let mut response = agent.run(request.body(body.unwrap_or_default()).unwrap()).unwrap();
    (response.status().as_u16(), response.body_mut().with_config().read_to_string().unwrap())
}

/// A `plateau serve` on a free port of loopback, which ends when this is dropped.
pub struct Server {
    pub process: Child,
    pub address: String,
    /// What it wrote before it listened.
    pub start_up: String,
    /// The rest of its standard error.
    pub log: Lines<BufReader<ChildStderr>>,
}

impl Server {
    pub fn start(mut command: Command) -> Self {
        let mut process = command.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
        let mut start_up = String::new();
        let mut lines = log.by_ref().map(Result::unwrap).inspect(|line| start_up.extend([line, "\n"]));
        let address = lines.find_map(|line| Some(line.strip_prefix("listening on http://")?.to_owned()));
        Self {
            address: address.unwrap_or_else(|| panic!("the server did not start: {start_up}")),
            start_up,
            process,
            log,
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// A temporary folder.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Builds a C program or library, and gives its path.
    #[track_caller]
    pub fn compile(&self, source: PathBuf, flags: &[&str], output: &str) -> PathBuf {
        Command::new("cc").arg(source).args(flags).arg("-o").arg(self.path(output)).exits(0);
        self.path(output)
    }

    pub fn model(&self, blueprint: &Blueprint) -> PathBuf {
        self.write("model.gguf", model_bytes(blueprint))
    }

    /// The same weights, under changed metadata.
    pub fn changed_model(&self, blueprint: &Blueprint, change: impl FnOnce(&mut gguf::Metadata)) -> PathBuf {
        let (mut metadata, mut rng, mut bytes) =
            (synthetic::metadata(blueprint), fastrand::Rng::with_seed(0), Vec::new());
        change(&mut metadata);
        let entries = Vec::from_iter(blueprint.tensors.iter().map(|spec| spec.entry()));
        let row = |tensor: usize, _| synthetic::random_row(&blueprint.tensors[tensor], &mut rng);
        gguf::write(&mut bytes, &metadata, &entries, row).unwrap();
        self.write("changed.gguf", bytes)
    }
}

pub fn tiny() -> Blueprint {
    synthetic::blueprint("tiny").unwrap()
}

pub fn model_bytes(blueprint: &Blueprint) -> Vec<u8> {
    let mut bytes = Vec::new();
    synthetic::write(blueprint, &mut bytes).unwrap();
    bytes
}

pub fn random_tokens(rng: &mut fastrand::Rng, count: usize, vocab: usize) -> Vec<TokenId> {
    (0..count).map(|_| TokenId(rng.u32(3..vocab as u32))).collect()
}

/// The engine's logits after each of `tokens`.
pub fn logits(model: &Path, options: &Options, tokens: &[TokenId]) -> Vec<Vec<f32>> {
    let mut engine = Engine::new(&Model::open(model).unwrap(), options).unwrap();
    engine.submit(Request { score_prompt: true, ..Request::new(tokens.to_vec(), 1) }).unwrap();
    let mut rows = Vec::new();
    while !engine.is_idle() {
        rows.extend(engine.step().events().map(|event| event.logits.to_vec()));
    }
    rows
}

/// The root mean square of the difference, relative to the spread of `expected`.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let mean = expected.iter().sum::<f32>() / expected.len() as f32;
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
    (squares(&mut found.iter().zip(expected).map(|(a, b)| a - b))
        / squares(&mut expected.iter().map(|b| b - mean)))
    .sqrt()
}

/// The largest relative error against candle-transformers' `quantized_llama`, over a prompt and some decoding.
pub fn error_against_candle(model: &Path, options: &Options, tokens: &[TokenId]) -> f32 {
    let mut file = File::open(model).unwrap();
    let mut oracle =
        ModelWeights::from_gguf(Content::read(&mut file).unwrap(), &mut file, &Device::Cpu).unwrap();
    let (ours, prompt) = (logits(model, options, tokens), tokens.len() - 4);
    let error = |(start, end): (usize, usize)| {
        let input = Tensor::from_iter(tokens[start..end].iter().map(|token| token.0), &Device::Cpu).unwrap();
        let theirs = oracle.forward(&input.unsqueeze(0).unwrap(), start).unwrap().squeeze(0).unwrap();
        relative_error(&ours[end - 1], &theirs.to_vec1().unwrap())
    };
    [(0, prompt)]
        .into_iter()
        .chain((prompt..tokens.len()).map(|at| (at, at + 1)))
        .map(error)
        .fold(0.0, f32::max)
}

/// The files of a one-layer transformers checkpoint with a byte-level vocabulary of "a" to "c".
pub fn checkpoint() -> Vec<(&'static str, Vec<u8>)> {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2,
        "vocab_size": 8, "max_position_embeddings": 512, "tie_word_embeddings": true,
    });
    let tokenizer = json!({
        "model": {"vocab": {"a": 0, "b": 1, "c": 2, "Ġ": 3, "ab": 4, "Ġab": 5}, "merges": [["a", "b"], ["Ġ", "ab"]]},
        "added_tokens": [{"id": 6, "content": "<|end|>", "special": true}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    });
    let layer = [
        ("input_layernorm", vec![64]),
        ("post_attention_layernorm", vec![64]),
        ("self_attn.q_proj", vec![64, 64]),
        ("self_attn.k_proj", vec![64, 64]),
        ("self_attn.v_proj", vec![64, 64]),
        ("self_attn.o_proj", vec![64, 64]),
        ("mlp.gate_proj", vec![96, 64]),
        ("mlp.up_proj", vec![96, 64]),
        ("mlp.down_proj", vec![64, 96]),
    ];
    let outer = [("embed_tokens".to_owned(), vec![8, 64]), ("norm".to_owned(), vec![64])];
    let (mut index, mut data, mut rng) = (json!({}), Vec::new(), fastrand::Rng::with_seed(1));
    for (name, shape) in
        layer.into_iter().map(|(name, shape)| (format!("layers.0.{name}"), shape)).chain(outer)
    {
        let start = data.len();
        data.extend((0..shape.iter().product()).flat_map(|_| (rng.f32() - 0.5).to_le_bytes()));
        index[format!("model.{name}.weight")] =
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let index = index.to_string().into_bytes();
    let weights = [&(index.len() as u64).to_le_bytes()[..], &index, &data].concat();
    let [config, tokenizer, settings] =
        [config, tokenizer, json!({"eos_token": "<|end|>"})].map(|value| value.to_string().into_bytes());
    vec![
        ("config.json", config),
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", settings),
        ("model.safetensors", weights),
    ]
}
