//! Where the watched program's files are. From a sidecar or a debug container, its paths are those of another mount namespace.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::RwLock;

/// Its root folder, if that is not ours. It is held open, so that it outlasts the process.
static ROOT: RwLock<Option<File>> = RwLock::new(None);

/// From now on, paths are read as this process would read them.
#[cfg(feature = "cli")]
pub(crate) fn see_as(process: &super::process::Process) {
    let namespace = |link: &Path| std::fs::read_link(link).ok();
    let is_elsewhere = namespace(&process.path("ns/mnt")) != namespace("/proc/self/ns/mnt".as_ref());
    *ROOT.write().expect("nothing panics under the lock") =
        is_elsewhere.then(|| File::open(process.path("root")).ok()).flatten();
}

/// The name by which this process can open a path of the watched program's.
pub(crate) fn local(path: impl AsRef<Path>) -> PathBuf {
    let (path, root) = (path.as_ref(), ROOT.read().expect("nothing panics under the lock"));
    match (root.as_ref(), path.strip_prefix("/")) {
        (Some(root), Ok(rest)) => Path::new("/proc/self/fd").join(root.as_raw_fd().to_string()).join(rest),
        _ => path.into(),
    }
}
