//! Downloads from a Hugging Face hub into the cache that its own clients use, in their layout:
//! `blobs/ETAG` holds the bytes, `snapshots/COMMIT/NAME` links to them, and `refs/main` names the commit.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder, typestate::WithoutBody};

use crate::convert;
use crate::error::{Error, Result, invalid};
use crate::files::{self, OutputFile, env_path};
use crate::gguf::{self, byte_progress};
use crate::source::is_plain_name;

const ATTEMPTS: usize = 4;
const MAX_REDIRECTS: usize = 5;
/// Small files download in silence.
const ANNOUNCE_FROM_BYTES: u64 = 8 << 20;

pub(crate) struct Repo {
    id: String,
    endpoint: String,
    token: Option<String>,
    folder: PathBuf,
    locks: PathBuf,
    agent: Agent,
}

/// What the hub says about a file.
struct Remote {
    url: String,
    commit: String,
    /// The SHA-256 of a large file; a Git object id otherwise.
    etag: String,
    size: Option<u64>,
}

fn env_text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Repo {
    pub fn new(id: &str) -> Result<Self> {
        let home = || {
            env_path("HF_HOME").map_or_else(|| files::user_cache().map(|base| base.join("huggingface")), Ok)
        };
        let cache = env_path("HF_HUB_CACHE").map_or_else(|| home().map(|home| home.join("hub")), Ok)?;
        let token = env_text("HF_TOKEN").or_else(|| fs::read_to_string(home().ok()?.join("token")).ok());
        let name = format!("models--{}", id.replace('/', "--"));
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but its successor takes minutes to build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .user_agent(concat!("plateau/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(120)))
            .timeout_per_read(Some(Duration::from_secs(120)));
        Ok(Self {
            id: id.into(),
            endpoint: env_text("HF_ENDPOINT")
                .map_or("https://huggingface.co".into(), |e| e.trim_end_matches('/').into()),
            token: token.map(|token| token.trim().into()),
            folder: cache.join(&name),
            locks: cache.join(".locks").join(name),
            agent: agent.build().into(),
        })
    }

    /// The snapshot folder, with config.json in it.
    pub fn config(&self) -> Result<PathBuf> {
        let id = &self.id;
        let missing = || invalid!("hf:{id} has no config.json; for a GGUF file, use hf:{id}/FILE.gguf");
        let mut path = self.file("config.json")?.ok_or_else(missing)?;
        path.pop();
        Ok(path)
    }

    /// The snapshot folder, with everything that conversion reads. The weights come last, so a snapshot
    /// that has them needs no network to learn which optional files the repository lacks.
    pub fn checkpoint(&self) -> Result<PathBuf> {
        let snapshot = self.config()?;
        let has = |name: &str| snapshot.join(name).is_file();
        let has_weights =
            convert::weight_files(&snapshot).is_ok_and(|names| names.iter().all(|name| has(name)));
        if !(has_weights && has("tokenizer.json") && has("tokenizer_config.json")) {
            self.required("tokenizer.json")?;
            for optional in convert::OPTIONAL_FILES {
                self.file(optional)?;
            }
            for name in convert::weight_files(&snapshot)? {
                self.required(&name)?;
            }
        }
        Ok(snapshot)
    }

    /// The start of a file, long enough to hold its GGUF header, without downloading the rest.
    pub fn gguf_header(&self, name: &str) -> Result<Vec<u8>> {
        const PIECE: u64 = 4 << 20;
        let pinned = self.pinned();
        let url = self.url(pinned.as_deref(), name);
        let mut source: Box<dyn Read> = match pinned
            .map(|commit| self.snapshot(&commit).join(name))
            .and_then(|path| File::open(path).ok())
        {
            Some(cached) => Box::new(cached),
            None => {
                let remote = self
                    .describe(url.clone())?
                    .ok_or_else(|| invalid!("hf:{} has no file {name}", self.id))?;
                let response = self.send(self.agent.get(&remote.url)).map_err(|cause| failed(&url, cause))?;
                if !response.status().is_success() {
                    return Err(failed(&url, format!("HTTP {}", response.status())));
                }
                Box::new(response.into_body().into_reader())
            }
        };
        let mut start = Vec::new();
        while gguf::needs_more(&start) {
            if source.by_ref().take(PIECE).read_to_end(&mut start).map_err(|cause| failed(&url, cause))? == 0
            {
                break;
            }
        }
        Ok(start)
    }

    fn pinned(&self) -> Option<String> {
        fs::read_to_string(self.folder.join("refs/main")).ok().map(|commit| commit.trim().to_owned())
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn url(&self, commit: Option<&str>, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.endpoint, self.id, commit.unwrap_or("main"))
    }

    pub fn required(&self, name: &str) -> Result<PathBuf> {
        self.file(name)?.ok_or_else(|| invalid!("hf:{} has no file {name}", self.id))
    }

    /// A file of the cached commit, or of the newest if none is cached. `None` if the repository lacks it.
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let (reference, pinned) = (self.folder.join("refs/main"), self.pinned());
        let path = |commit: &str| self.snapshot(commit).join(name);
        if let Some(cached) = pinned.as_deref().map(path).filter(|path| path.is_file()) {
            return Ok(Some(cached));
        }
        let Some(remote) = self.describe(self.url(pinned.as_deref(), name))? else { return Ok(None) };

        let _lock = files::lock(&self.locks.join(format!("{}.lock", remote.etag)))?;
        let blob = self.folder.join("blobs").join(&remote.etag);
        if !blob.is_file() {
            self.download(&remote, name, &blob)?;
        }
        let link = path(pinned.as_deref().unwrap_or(&remote.commit));
        if !link.is_file() {
            let target = format!("{}blobs/{}", "../".repeat(name.split('/').count() + 1), remote.etag);
            files::create_parent(&link)?;
            // A link to a blob that someone deleted may be in the way.
            let _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(target, &link).map_err(Error::io("create", &link))?;
        }
        if pinned.is_none() {
            files::create_parent(&reference)?;
            OutputFile::check(&reference, &[])?.write(|out| out.write_all(remote.commit.as_bytes()))?;
        }
        Ok(Some(link))
    }

    fn describe(&self, mut url: String) -> Result<Option<Remote>> {
        let offline = env_text("HF_HUB_OFFLINE").map(|value| value.to_lowercase());
        if matches!(offline.as_deref(), Some("1" | "true" | "yes" | "on")) {
            return Err(failed(&url, "it is not in the cache, and HF_HUB_OFFLINE is set"));
        }
        for _ in 0..MAX_REDIRECTS {
            // The hub's own reply has the checksum; the storage it redirects to does not.
            let request =
                self.agent.head(&url).config().max_redirects(0).max_redirects_will_error(false).build();
            let response = self.send(request).map_err(|cause| failed(&url, cause))?;
            let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            match (response.status().as_u16(), header("location")) {
                (300..=399, Some(moved)) if moved.starts_with('/') => {
                    let origin =
                        self.endpoint.match_indices('/').nth(2).map_or(self.endpoint.len(), |(at, _)| at);
                    url = format!("{}{moved}", &self.endpoint[..origin]);
                }
                (status @ 200..=399, _) => {
                    let etag = header("x-linked-etag").or(header("etag")).unwrap_or_default();
                    let etag = etag.trim_start_matches("W/").trim_matches('"');
                    let commit = header("x-repo-commit").unwrap_or_default();
                    if !is_plain_name(etag) || !is_plain_name(commit) {
                        return Err(failed(&url, "the reply lacks a hub's ETag and X-Repo-Commit headers"));
                    }
                    let size = header("x-linked-size").or(header("content-length").filter(|_| status == 200));
                    let size = size.and_then(|size| size.parse().ok());
                    return Ok(Some(Remote { url, commit: commit.into(), etag: etag.into(), size }));
                }
                (404, _) if header("x-error-code") != Some("RepoNotFound") => return Ok(None),
                (status @ (401 | 403 | 404), _) => {
                    let advice = "check the name, and set HF_TOKEN if the model is private or gated";
                    return Err(failed(&url, format!("HTTP {status}; {advice}")));
                }
                (status, _) => return Err(failed(&url, format!("HTTP {status}"))),
            }
        }
        Err(failed(&url, "too many redirects"))
    }

    /// Fills `blob`, which appears only once its size is right, and its SHA-256 if the hub gives one, as it
    /// does for large files.
    fn download(&self, remote: &Remote, name: &str, blob: &Path) -> Result<()> {
        let partial = blob.with_added_extension("incomplete");
        files::create_parent(&partial)?;
        if let Some(size) = remote.size.filter(|size| *size >= ANNOUNCE_FROM_BYTES) {
            eprintln!("downloading {}/{name} ({})", self.id, crate::Bytes(size));
        }
        let mut outcome = Ok(());
        for _ in 0..ATTEMPTS {
            outcome = self.resume(remote, name, &partial).and_then(|()| verify(remote, &partial));
            if !matches!(outcome, Err(Error::Download { .. })) {
                break;
            }
        }
        outcome?;
        fs::rename(&partial, blob).map_err(Error::io("write", blob))
    }

    fn resume(&self, remote: &Remote, name: &str, partial: &Path) -> Result<()> {
        let unwritable = Error::io("write", partial);
        let mut file = File::options().create(true).append(true).open(partial).map_err(&unwritable)?;
        let mut have = file.metadata().map_err(&unwritable)?.len();
        if remote.size.is_some_and(|size| have >= size) {
            return Ok(());
        }
        let mut request = self.agent.get(&remote.url);
        if have > 0 {
            request = request.header("range", format!("bytes={have}-"));
        }
        let response = self.send(request).map_err(|cause| failed(&remote.url, cause))?;
        match response.status().as_u16() {
            206 => {}
            200 => have = 0,
            status => return Err(failed(&remote.url, format!("HTTP {status}"))),
        }
        file.set_len(have).map_err(&unwritable)?;
        let progress = byte_progress(name, remote.size.unwrap_or(0)).with_position(have);
        let copied = io::copy(&mut progress.wrap_read(response.into_body().into_reader()), &mut file);
        progress.finish_and_clear();
        copied.and_then(|_| file.flush()).map_err(|cause| failed(&remote.url, cause))?;
        file.sync_all().map_err(&unwritable)
    }

    /// ureq does not pass the token on when it follows a redirect.
    fn send(
        &self,
        mut request: RequestBuilder<WithoutBody>,
    ) -> std::result::Result<Response<Body>, ureq::Error> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request.header("accept-encoding", "identity").call()
    }
}

/// Checks a finished download, and deletes it if it is wrong, so that the next attempt starts afresh.
fn verify(remote: &Remote, partial: &Path) -> Result<()> {
    let size = partial.metadata().map_err(Error::io("read", partial))?.len();
    let problem = match remote.size {
        Some(expected) if size < expected => return Err(failed(&remote.url, "the connection closed early")),
        Some(expected) if size > expected => "it is longer than the hub said",
        _ if remote.etag.len() == 64 && files::sha256(partial)? != remote.etag => {
            "its SHA-256 is not the hub's"
        }
        _ => return Ok(()),
    };
    fs::remove_file(partial).map_err(Error::io("remove", partial))?;
    Err(failed(&remote.url, problem))
}

fn failed(url: &str, cause: impl ToString) -> Error {
    Error::Download { url: url.into(), cause: cause.to_string() }
}
