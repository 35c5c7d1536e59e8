//! Reading, hashing and replacing files, and the cache of converted models.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result, invalid};

/// Reads a text file. A byte-order mark selects the encoding and is not part of the text.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(Error::io("read", path))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, encoding, true) => Err(invalid!("{} is not valid {} text", path.display(), encoding.name())),
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| invalid!("{}: {cause}", path.display()))
}

pub(crate) fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).map_err(Error::io("open", path))?;
    // SAFETY: the mapping is only read. This project replaces files by renaming and never edits them
    // in place; another program that truncates a model while it loads causes SIGBUS, as in any engine.
    unsafe { Mmap::map(&file) }.map_err(Error::io("map", path))
}

/// The SHA-256 of a file, in hexadecimal.
pub fn sha256(path: &Path) -> Result<String> {
    let mut reader = BufReader::with_capacity(1 << 16, File::open(path).map_err(Error::io("open", path))?);
    let mut hasher = Sha256::new();
    loop {
        let chunk = reader.fill_buf().map_err(Error::io("read", path))?;
        if chunk.is_empty() {
            return Ok(hex(&hasher.finalize()));
        }
        hasher.update(chunk);
        let used = chunk.len();
        reader.consume(used);
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A destination that is checked at once and written later, whole or not at all. `-` is standard output.
#[derive(Debug, Clone)]
pub struct OutputFile(PathBuf);

impl OutputFile {
    /// Fails now if writing would fail later, or would replace one of the `inputs`. What is at `path` is
    /// left as it is.
    pub fn check(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        let output = Self(fs::canonicalize(path).unwrap_or_else(|_| path.into()));
        if output.is_stdout() {
            return Ok(output);
        }
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(invalid!("cannot write {}: it names a folder", path.display()));
        }
        if !output.is_stream() {
            if inputs.iter().any(|input| fs::canonicalize(input).is_ok_and(|input| input == output.0)) {
                return Err(invalid!("cannot write {}: it is an input of this command", path.display()));
            }
            output.temporary().map_err(Error::io("write", path))?;
        }
        Ok(output)
    }

    pub fn is_stdout(&self) -> bool {
        self.0 == Path::new("-")
    }

    pub fn write(&self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let fill = |sink: &mut dyn Write| {
            let mut buffered = BufWriter::new(sink);
            contents(&mut buffered)?;
            buffered.flush()
        };
        let written = if self.is_stdout() {
            fill(&mut io::stdout().lock())
        } else if self.is_stream() {
            File::options().write(true).open(&self.0).and_then(|mut stream| fill(&mut stream))
        } else {
            self.temporary().and_then(|mut file| {
                fill(&mut file)?;
                file.persist(&self.0)?.sync_all()
            })
        };
        written.map_err(Error::io("write", &self.0))
    }

    /// A pipe or a device such as /dev/null, which a rename would destroy.
    fn is_stream(&self) -> bool {
        self.0.metadata().is_ok_and(|metadata| !metadata.is_file())
    }

    fn temporary(&self) -> io::Result<tempfile::NamedTempFile> {
        let folder = self.0.parent().filter(|folder| !folder.as_os_str().is_empty());
        // `make_in` leaves the mode to the umask; tempfile's own files are private to their owner.
        tempfile::Builder::new().make_in(folder.unwrap_or(Path::new(".")), |path| File::create_new(path))
    }
}

pub(crate) fn env_path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    // A service's or a container's settings reach no shell that would expand it.
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(path))
}

pub(crate) fn user_cache() -> Result<PathBuf> {
    env_path("XDG_CACHE_HOME")
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))
        .ok_or_else(|| invalid!("there is no folder to cache models in: set HOME or XDG_CACHE_HOME"))
}

/// Where converted and synthetic models are kept. It may not exist yet.
pub fn cache_folder() -> Result<PathBuf> {
    env_path("PLATEAU_CACHE").map_or_else(|| user_cache().map(|base| base.join("plateau")), Ok)
}

/// Holds an exclusive lock on `path` until the returned file is dropped or the process ends.
pub(crate) fn lock(path: &Path) -> Result<File> {
    create_parent(path)?;
    let file = File::create(path).map_err(Error::io("create", path))?;
    file.lock().map_err(Error::io("lock", path))?;
    Ok(file)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |folder| fs::create_dir_all(folder).map_err(Error::io("create", folder)))
}

/// The cached GGUF file called `stem`, made by `build` if it is missing.
///
/// The file appears under its name only when complete. One process builds while others wait, so the
/// partial file has a fixed name, and what a killed process left is overwritten, not accumulated.
pub(crate) fn cached_model(
    stem: &str,
    build: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<PathBuf> {
    let path = cache_folder()?.join(format!("{stem}.gguf"));
    if path.is_file() {
        return Ok(path);
    }
    let _lock = lock(&path.with_extension("lock"))?;
    if path.is_file() {
        return Ok(path);
    }
    let partial = path.with_extension("partial");
    let built = File::create(&partial).map(BufWriter::new).and_then(|mut file| {
        build(&mut file)?;
        file.into_inner()?.sync_all()?;
        fs::rename(&partial, &path)
    });
    if built.is_err() {
        // The first error is the one worth reporting.
        let _ = fs::remove_file(&partial);
    }
    built.map_err(Error::io("write", &path))?;
    Ok(path)
}

/// Whether `name` is safe as one component of both a path and a URL.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let allowed = |character: char| character.is_ascii_alphanumeric() || "-_.+".contains(character);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}
