//! Downloads, against a hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use crate::support::{Folder, Ran, Run, TINY, checkpoint, free_port, harness, model_bytes, plateau, tiny};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// The first download of the weights is cut off.
    Drops,
    Corrupts,
}

struct Hub {
    url: String,
    /// The head of each GET of the weights.
    downloads: Arc<Mutex<Vec<String>>>,
    folder: Folder,
}

impl Hub {
    fn start(fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            downloads: Arc::default(),
            folder: Folder::new(),
        };
        let downloads = hub.downloads.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| answer(stream.unwrap(), fault, &downloads))
        });
        hub.folder.write("text", "ab ab");
        hub
    }

    fn tokenize(&self) -> Command {
        let mut command = self.reached_by(plateau("tokenize --model hf:owner/repo --file"));
        command.arg(self.folder.path("text"));
        command
    }

    fn reached_by(&self, mut command: Command) -> Command {
        command.env_clear().env("HOME", self.folder.path("home"));
        command.env("HF_ENDPOINT", &self.url).env("HF_TOKEN", "sesame");
        command
    }
}

fn answer(mut stream: TcpStream, fault: Fault, downloads: &Mutex<Vec<String>>) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let head = lines.collect::<Vec<_>>().join("\n");
    assert!(head.contains("Bearer sesame"));
    let mut files = checkpoint().into_iter().chain([("tiny.gguf", model_bytes(&tiny()))]);
    let Some((name, file)) = files.find(|(name, _)| head.contains(&format!("/{name} "))) else {
        return stream
            .write_all(b"HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
            .unwrap();
    };
    let start =
        head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
    let (etag, mut body) = (
        Sha256::digest(&file).iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
        file[start.unwrap_or(0)..].to_vec(),
    );
    let (status, length) = (if start.is_some() { 206 } else { 200 }, body.len());
    write!(stream, "HTTP/1.1 {status} OK\r\nconnection: close\r\netag: \"{etag}\"\r\nx-repo-commit: c0ffee\r\ncontent-length: {length}\r\n\r\n").unwrap();
    if head.starts_with("GET") {
        let mut downloads = downloads.lock().unwrap();
        match fault {
            _ if name != "model.safetensors" => {}
            Fault::Drops if downloads.is_empty() => body.truncate(5000),
            Fault::Corrupts => body[length - 1] ^= 1,
            _ => {}
        }
        downloads.extend((name == "model.safetensors").then_some(head));
        // A client that wants only the header hangs up early.
        let _ = stream.write_all(&body);
    }
}

#[test]
fn concurrent_first_runs_download_once_and_later_ones_need_no_network() {
    let hub = Hub::start(Fault::None);
    let children: Vec<_> = (0..4).map(|_| hub.tokenize().stdout(Stdio::piped()).spawn().unwrap()).collect();
    for child in children {
        assert_eq!(Ran::from(child.wait_with_output().unwrap()).out, "[4,5]\n");
    }
    assert_eq!(hub.downloads.lock().unwrap().len(), 1);
    assert_eq!(hub.tokenize().env("HF_HUB_OFFLINE", "1").exits(0), "[4,5]\n");
}

#[test]
fn a_gguf_file_of_a_repository_is_planned_from_its_header_and_runs() {
    let (hub, model) = (Hub::start(Fault::None), "--model hf:owner/repo/tiny.gguf");
    let plan = |model: &str| hub.reached_by(harness(&format!("plan --profile l4 --json - {model}"))).json(0);
    assert_eq!(plan(model)["memory"]["weights_bytes"], plan(TINY)["memory"]["weights_bytes"]);
    let answer = |model: &str| hub.reached_by(plateau(&format!("run --prompt hi -n 9 {model}"))).exits(0);
    assert_eq!(answer(model), answer(TINY));
}

#[test]
fn a_cut_download_resumes() {
    let hub = Hub::start(Fault::Drops);
    assert_eq!(hub.tokenize().exits(0), "[4,5]\n");
    assert!(hub.downloads.lock().unwrap()[1].contains("bytes=5000-"));
}

#[test]
fn a_corrupt_download_never_enters_the_cache() {
    let hub = Hub::start(Fault::Corrupts);
    hub.tokenize().is_refused("SHA-256");
    hub.tokenize().env("HF_HUB_OFFLINE", "1").is_refused("not in the cache");
}

#[test]
fn offline_the_error_suggests_a_synthetic_model() {
    let closed = format!("http://127.0.0.1:{}", free_port());
    Hub::start(Fault::None).tokenize().env("HF_ENDPOINT", closed).is_refused("synthetic:tiny");
}
