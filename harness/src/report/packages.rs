//! The versions of the Python packages that are in a report's stacks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

/// `folders` are where packages are installed. Each has a list of its files there, in `NAME-VERSION.dist-info`.
pub(super) fn in_frames<'a>(
    frames: impl Iterator<Item = &'a String>,
    folders: impl Iterator<Item = &'a String>,
) -> BTreeMap<String, String> {
    let (mut folders, mut files) = (BTreeSet::from_iter(folders.cloned()), BTreeSet::new());
    for frame in frames {
        match frame
            .split_once(" at ")
            .and_then(|(_, place)| place.rsplit_once(':')?.0.rsplit_once("-packages/"))
        {
            Some((folder, file)) => _ = (folders.insert(format!("{folder}-packages")), files.insert(file)),
            // A library is known only by its name.
            None => files.extend(
                frame
                    .rsplit_once(" in ")
                    .map(|(_, library)| library)
                    .filter(|library| library.contains(".so")),
            ),
        }
    }
    let is_used = |line: &str| {
        let file = line.split(',').next().unwrap_or_default();
        files.contains(file)
            || file.contains(".so") && file.rsplit('/').next().is_some_and(|name| files.contains(name))
    };
    let package = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (name, version) = name.strip_suffix(".dist-info")?.split_once('-')?;
        fs::read_to_string(entry.path().join("RECORD"))
            .ok()?
            .lines()
            .any(is_used)
            .then(|| (name.into(), version.into()))
    };
    folders
        .iter()
        .filter(|_| !files.is_empty())
        .flat_map(|folder| fs::read_dir(crate::sensors::files::local(folder)))
        .flatten()
        .flatten()
        .filter_map(package)
        .collect()
}
