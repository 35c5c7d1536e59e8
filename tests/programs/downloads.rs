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
    /// Every download of them is, each a little further on.
    KeepsDropping,
    Corrupts,
    /// It asks for a second's patience, and then fails once.
    IsBusy,
    /// The same patience, by the hub's own header.
    LimitsTheRate,
    /// It sends everything on to another address of its own.
    Mirrors,
    RefusesTheToken,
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
        let (downloads, url, mut requests) = (hub.downloads.clone(), hub.url.clone(), 0);
        std::thread::spawn(move || {
            listener
                .incoming()
                .for_each(|stream| answer(stream.unwrap(), fault, &downloads, &url, &mut requests))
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

fn of_another_architecture() -> Vec<u8> {
    let folder = Folder::new();
    std::fs::read(folder.changed_model(&tiny(), |keys| keys.set_text("general.architecture", "mamba")))
        .unwrap()
}

fn answer(
    mut stream: TcpStream,
    fault: Fault,
    downloads: &Mutex<Vec<String>>,
    url: &str,
    requests: &mut usize,
) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let head = lines.collect::<Vec<_>>().join("\n");
    assert!(head.contains("Bearer sesame"));
    let path = head.split(' ').nth(1).unwrap();
    let mut short = |status: &str, body: &str| {
        write!(
            stream,
            "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap()
    };
    *requests += 1;
    match (fault, *requests) {
        (Fault::IsBusy, 1) => return short("429 Busy\r\nretry-after: 1", ""),
        (Fault::IsBusy, 3) => return short("503 Busy\r\nretry-after: 0", ""),
        (Fault::LimitsTheRate, 1) => return short("429 Busy\r\nratelimit: \"resolvers\";r=0;t=2", ""),
        (Fault::RefusesTheToken, _) => return short("401 Unauthorized", ""),
        (Fault::Mirrors, _) if !path.starts_with("/origin") => {
            return short(&format!("308 Moved\r\nlocation: {url}/origin{path}"), "");
        }
        _ if path.contains("/tree/main") => {
            return short("200 OK", r#"[{"path": "tiny-Q2_K.gguf"}, {"path": "tiny-Q8_0.gguf"}]"#);
        }
        _ if path.contains("/resolve/01d/") => return short("404 Not Found", ""),
        _ => {}
    }
    let mut files = checkpoint()
        .into_iter()
        .chain(["tiny.gguf", "tiny-Q8_0.gguf"].map(|name| (name, model_bytes(&tiny()))))
        .chain(head.contains("/other.gguf").then(|| ("other.gguf", of_another_architecture())));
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
            Fault::KeepsDropping if downloads.len() < 9 => body.truncate(500),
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
fn a_download_goes_on_for_as_long_as_it_gets_further() {
    assert_eq!(Hub::start(Fault::KeepsDropping).tokenize().exits(0), "[4,5]\n");
}

#[test]
fn a_gguf_file_that_cannot_run_is_refused_before_it_is_downloaded_but_can_tokenize() {
    let (hub, model) = (Hub::start(Fault::None), "--model hf:owner/repo/other.gguf");
    for command in ["run -p a", "serve --port 0"] {
        hub.reached_by(plateau(&format!("{command} {model}"))).is_refused("\"mamba\" is not supported");
    }
    hub.reached_by(plateau(&format!("tokenize {model} --file"))).arg(hub.folder.path("text")).exits(0);
    assert!(!hub.folder.path("home/.cache/huggingface/hub/models--owner--repo/blobs").exists());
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

#[test]
fn a_busy_hub_is_waited_for_a_mirror_is_followed_and_a_bad_token_is_named() {
    let ran = Hub::start(Fault::IsBusy).tokenize().run();
    assert!(ran.out == "[4,5]\n" && ran.errors.contains("trying again in 1 s"), "{}", ran.errors);
    assert!(Hub::start(Fault::LimitsTheRate).tokenize().run().errors.contains("trying again in 2 s"));
    assert_eq!(Hub::start(Fault::Mirrors).tokenize().exits(0), "[4,5]\n");
    Hub::start(Fault::RefusesTheToken).tokenize().is_refused("has expired");
}

#[test]
fn a_file_is_chosen_by_its_quantisation_even_if_the_cache_knows_only_an_older_commit() {
    let hub = Hub::start(Fault::None);
    let cache = "home/.cache/huggingface/hub/models--owner--tiny-GGUF";
    ["refs", "snapshots/01d"]
        .iter()
        .for_each(|name| std::fs::create_dir_all(hub.folder.path(cache).join(name)).unwrap());
    hub.folder.write(&format!("{cache}/refs/main"), "01d");
    let run = |name: &str| {
        hub.reached_by(plateau(&format!("run --prompt hi -n 2 --model hf:owner/tiny-GGUF{name}")))
    };
    assert_eq!(run(":q8_0").exits(0), run("").env("HF_HUB_OFFLINE", "1").exits(0));
    run(":Q5_0").is_refused("it has: tiny-Q2_K.gguf, tiny-Q8_0.gguf");
}

#[test]
fn the_hubs_variables_are_read_as_its_own_client_reads_them() {
    let hub = Hub::start(Fault::None);
    let mut tokenize = hub.tokenize();
    tokenize
        .env_remove("HF_TOKEN")
        .env("HF_TOKEN_PATH", hub.folder.write("token", "sesame\n"))
        .env("HF_HOME", "~/hf");
    tokenize.exits(0);
    assert!(hub.folder.path("home/hf/hub/models--owner--repo").is_dir());
}

#[test]
fn a_proxy_is_never_gone_round() {
    let hub = Hub::start(Fault::None);
    hub.tokenize()
        .env("ALL_PROXY", format!("socks5://127.0.0.1:{}", free_port()))
        .is_refused("cannot download");
    hub.tokenize().env("ALL_PROXY", "gopher://127.0.0.1:1").is_refused("ALL_PROXY");
}

#[test]
fn a_full_disk_is_not_blamed_on_the_network() {
    let (hub, (_, config)) = (Hub::start(Fault::None), &checkpoint()[0]);
    let blobs = hub.folder.path("home/.cache/huggingface/hub/models--owner--repo/blobs");
    let etag = String::from_iter(Sha256::digest(config).iter().map(|byte| format!("{byte:02x}")));
    std::fs::create_dir_all(&blobs)
        .and_then(|()| std::os::unix::fs::symlink("/dev/full", blobs.join(etag + ".incomplete")))
        .unwrap();
    let errors = hub.tokenize().run().errors;
    assert!(
        errors.contains("cannot write") && errors.contains("No space") && !errors.contains("network"),
        "{errors}"
    );
}
