//! Fetching one file, in as many pieces as it takes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use super::client::{Client, Remote, failed};
use crate::error::{Error, Result};
use crate::files;
use crate::gguf::byte_progress;

/// How many attempts in a row may fail to get further than any before.
const ATTEMPTS: usize = 4;
/// Small files download in silence.
const ANNOUNCE_FROM_BYTES: u64 = 8 << 20;

/// Fills `blob`, which appears only once its size is right, and its SHA-256 if the hub gives one, as it
/// does for large files.
pub(super) fn download(client: &Client, remote: &Remote, name: &str, blob: &Path) -> Result<()> {
    let partial = blob.with_added_extension("incomplete");
    files::create_parent(&partial)?;
    if let Some(size) = remote.size.filter(|size| *size >= ANNOUNCE_FROM_BYTES) {
        eprintln!("downloading {name} ({})", crate::Bytes(size));
    }
    let size = || partial.metadata().map_or(0, |file| file.len());
    let (mut furthest, mut failures) = (size(), 0);
    while let Err(error) = resume(client, remote, name, &partial).and_then(|()| verify(remote, &partial)) {
        failures = if size() > furthest { 0 } else { failures + 1 };
        furthest = furthest.max(size());
        if failures == ATTEMPTS || !matches!(error, Error::Download { .. }) {
            return Err(error);
        }
    }
    fs::rename(&partial, blob).map_err(Error::io("write", blob))
}

fn resume(client: &Client, remote: &Remote, name: &str, partial: &Path) -> Result<()> {
    let unwritable = Error::io("write", partial);
    let mut file = File::options().create(true).append(true).open(partial).map_err(&unwritable)?;
    let mut have = file.metadata().map_err(&unwritable)?.len();
    if remote.size.is_some_and(|size| have >= size) {
        return Ok(());
    }
    let response = client.get(&remote.url, have)?;
    if response.status() != 206 && std::mem::take(&mut have) > 0 {
        file.set_len(0).map_err(&unwritable)?;
    }
    let progress = byte_progress(name, remote.size.unwrap_or(0)).with_position(have);
    let (mut body, mut buffer) = (progress.wrap_read(response.into_body().into_reader()), vec![0; 1 << 16]);
    // `io::copy` would not say whether the network or the disk has failed.
    while let length @ 1.. = body.read(&mut buffer).map_err(|cause| failed(&remote.url, cause))? {
        file.write_all(&buffer[..length]).map_err(&unwritable)?;
    }
    progress.finish_and_clear();
    file.sync_all().map_err(&unwritable)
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
