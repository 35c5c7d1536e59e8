//! Downloads from a Hugging Face hub into the cache that its own clients use, in their layout:
//! `blobs/ETAG` holds the bytes, `snapshots/COMMIT/NAME` links to them, and `refs/main` names the commit.

mod choice;
mod client;
mod download;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use client::{Client, failed};

use crate::error::{Error, Result, invalid};
use crate::files::{self, OutputFile, env_path};
use crate::{checkpoint, gguf};

pub(crate) struct Repo {
    id: String,
    folder: PathBuf,
    locks: PathBuf,
    client: Client,
}

impl Repo {
    pub fn new(id: &str) -> Result<Self> {
        let cache =
            env_path("HF_HUB_CACHE").map_or_else(|| client::home().map(|home| home.join("hub")), Ok)?;
        let name = format!("models--{}", id.replace('/', "--"));
        Ok(Self {
            id: id.into(),
            folder: cache.join(&name),
            locks: cache.join(".locks").join(name),
            client: Client::new(),
        })
    }

    /// A snapshot folder with config.json in it.
    pub fn config(&self) -> Result<PathBuf> {
        self.snapshot_with(&["config.json"])
            .map_or_else(|| self.newest_config().map(|commit| self.snapshot(&commit)), Ok)
    }

    fn newest_config(&self) -> Result<String> {
        let id = &self.id;
        self.fetch("config.json", None)?.ok_or_else(|| {
            invalid!("hf:{id} has no config.json; for a GGUF file, use hf:{id}:Q4_K_M or hf:{id}/FILE.gguf")
        })
    }

    /// A snapshot folder with everything that conversion reads, from one commit. The weights come last, so a
    /// snapshot that has them needs no network to learn which optional files the repository lacks.
    pub fn checkpoint(&self) -> Result<PathBuf> {
        let has_weights = |snapshot: &PathBuf| {
            checkpoint::weight_files(snapshot)
                .is_ok_and(|names| names.iter().all(|name| snapshot.join(name).is_file()))
        };
        if let Some(cached) = self
            .snapshot_with(&["config.json", "tokenizer.json", "tokenizer_config.json"])
            .filter(has_weights)
        {
            return Ok(cached);
        }
        let commit = self.newest_config()?;
        self.required("tokenizer.json", Some(&commit))?;
        for optional in checkpoint::OPTIONAL_FILES {
            self.fetch(optional, Some(&commit))?;
        }
        self.fetch_pooling(&commit)?;
        for name in checkpoint::weight_files(&self.snapshot(&commit))? {
            self.required(&name, Some(&commit))?;
        }
        Ok(self.snapshot(&commit))
    }

    fn fetch_pooling(&self, commit: &str) -> Result<()> {
        let [modules, pooling] = checkpoint::POOLING_FILES;
        if self.fetch(modules, Some(commit))?.is_some() {
            self.fetch(pooling, Some(commit))?;
        }
        Ok(())
    }

    /// transformers does not download these files, so a snapshot that it made may lack them. Without a network the model
    /// still converts, and the server then asks for `--pooling`.
    pub fn add_pooling(&self, snapshot: &std::path::Path) {
        if !checkpoint::POOLING_FILES.iter().all(|name| snapshot.join(name).is_file()) {
            _ = self.fetch_pooling(&snapshot.file_name().unwrap_or_default().to_string_lossy());
        }
    }

    /// A GGUF file, with any further parts beside it. Nothing is downloaded unless `check` passes.
    pub fn gguf(&self, name: &str, check: impl FnOnce() -> Result<()>) -> Result<PathBuf> {
        let parts = gguf::shard_names(name).unwrap_or_else(|| vec![name.into()]);
        if let Some(cached) = self.snapshot_with(&parts) {
            return Ok(cached.join(name));
        }
        check()?;
        let commit = self.required(name, None)?;
        parts.iter().try_for_each(|part| self.required(part, Some(&commit)).map(drop))?;
        Ok(self.snapshot(&commit).join(name))
    }

    /// The name of the GGUF file of a quantisation, or of the usual one.
    pub fn gguf_name(&self, tag: Option<&str>) -> Result<String> {
        let tags = tag.as_ref().map_or(&choice::USUAL[..], std::slice::from_ref);
        let cached = Vec::from_iter(self.snapshots().iter().flat_map(|snapshot| names_in(snapshot)));
        if let Some(name) = choice::choose(&cached, tags[0]) {
            return Ok(name.clone());
        }
        let choose = |files: &[String]| {
            let any = || choice::models(files).min().filter(|_| tag.is_none());
            tags.iter().find_map(|tag| choice::choose(files, tag)).or_else(any).cloned()
        };
        let listed = match self.list() {
            Ok(listed) => listed,
            Err(unreachable) => return choose(&cached).ok_or(unreachable),
        };
        choose(&listed).ok_or_else(|| {
            let others = Vec::from_iter(choice::models(&listed).take(30).map(String::as_str));
            invalid!(
                "hf:{} has no GGUF file of {}; it has: {}",
                self.id,
                tags[0],
                if others.is_empty() { "none".into() } else { others.join(", ") }
            )
        })
    }

    fn list(&self) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        struct Entry {
            path: String,
        }
        let url = format!("{}/api/models/{}/tree/main?recursive=true", self.client.endpoint, self.id);
        let text =
            self.client.get(&url, 0)?.body_mut().read_to_string().map_err(|cause| failed(&url, cause))?;
        let entries: Vec<Entry> = serde_json::from_str(&text).map_err(|cause| failed(&url, cause))?;
        Ok(entries.into_iter().map(|entry| entry.path).collect())
    }

    /// The headers of a GGUF file and of any further parts, without downloading the rest.
    pub fn gguf_headers(&self, name: &str) -> Result<gguf::Gguf> {
        gguf::Gguf::headers(name.as_ref(), |part| self.gguf_header(&part.to_string_lossy()))
    }

    /// The start of a file, long enough to hold its header.
    fn gguf_header(&self, name: &str) -> Result<Vec<u8>> {
        const PIECE: u64 = 4 << 20;
        let url = self.url(None, name);
        let mut source: Box<dyn Read> =
            match self.snapshot_with(&[name]).and_then(|snapshot| File::open(snapshot.join(name)).ok()) {
                Some(cached) => Box::new(cached),
                None => {
                    let remote = self.client.describe(url.clone())?.ok_or_else(|| self.lacks(name))?;
                    Box::new(self.client.get(&remote.url, 0)?.into_body().into_reader())
                }
            };
        let mut start = Vec::new();
        while gguf::needs_more(&start)
            && source.by_ref().take(PIECE).read_to_end(&mut start).map_err(|cause| failed(&url, cause))? > 0
        {
        }
        Ok(start)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The one that `refs/main` names, and then the others from the newest on.
    fn snapshots(&self) -> Vec<PathBuf> {
        let pinned =
            fs::read_to_string(self.folder.join("refs/main")).map(|commit| self.snapshot(commit.trim())).ok();
        let mut all = Vec::from_iter(
            fs::read_dir(self.snapshot("")).into_iter().flatten().flatten().map(|entry| entry.path()),
        );
        all.sort_by_cached_key(|path| {
            std::cmp::Reverse((
                Some(path) == pinned.as_ref(),
                path.metadata().and_then(|file| file.modified()).ok(),
            ))
        });
        all
    }

    fn snapshot_with(&self, names: &[impl AsRef<Path>]) -> Option<PathBuf> {
        self.snapshots().into_iter().find(|snapshot| names.iter().all(|name| snapshot.join(name).is_file()))
    }

    fn url(&self, commit: Option<&str>, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.client.endpoint, self.id, commit.unwrap_or("main"))
    }

    fn lacks(&self, name: &str) -> Error {
        invalid!("hf:{} has no file {name}", self.id)
    }

    fn required(&self, name: &str, commit: Option<&str>) -> Result<String> {
        self.fetch(name, commit)?.ok_or_else(|| self.lacks(name))
    }

    /// Puts a file of a commit, or of the newest, into its snapshot, and gives that commit. `None` if it has no such file.
    fn fetch(&self, name: &str, commit: Option<&str>) -> Result<Option<String>> {
        if let Some(commit) = commit.filter(|commit| self.snapshot(commit).join(name).is_file()) {
            return Ok(Some(commit.into()));
        }
        let Some(remote) = self.client.describe(self.url(commit, name))? else { return Ok(None) };

        let _lock = files::lock(&self.locks.join(format!("{}.lock", remote.etag)))?;
        let blob = self.folder.join("blobs").join(&remote.etag);
        if !blob.is_file() {
            download::download(&self.client, &remote, &format!("{}/{name}", self.id), &blob)?;
        }
        let (link, reference) =
            (self.snapshot(commit.unwrap_or(&remote.commit)).join(name), self.folder.join("refs/main"));
        if !link.is_file() {
            let target = format!("{}blobs/{}", "../".repeat(name.split('/').count() + 1), remote.etag);
            files::create_parent(&link)?;
            // A link to a blob that someone deleted may be in the way.
            let _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(target, &link).map_err(Error::io("create", &link))?;
        }
        if commit.is_none() {
            files::create_parent(&reference)?;
            OutputFile::check(&reference, &[])?.write(|out| out.write_all(remote.commit.as_bytes()))?;
        }
        Ok(Some(commit.map_or(remote.commit, String::from)))
    }
}

/// The files of a snapshot, and of the folders in it.
fn names_in(snapshot: &Path) -> Vec<String> {
    let entries = |folder: &Path| {
        Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()))
    };
    let paths = entries(snapshot)
        .into_iter()
        .flat_map(|path| if path.is_dir() { entries(&path) } else { vec![path] });
    paths.filter_map(|path| Some(path.strip_prefix(snapshot).ok()?.to_str()?.into())).collect()
}
