//! Whose code a frame is in: the user's, a library's, or plumbing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, RwLock};

use super::files;
use crate::evidence::Code;
use crate::names;

const PLUMBING_FILES: [&str; 5] =
    ["/rustc/", "/src/runtime/cgo/", "/rust/deps/", "/lib/rustlib/", "/include/c++/"];
const PLUMBING_MODULES: [&str; 10] = [
    "libc.so",
    "libc-",
    "libpthread",
    "ld-linux",
    "libstdc++",
    "libc++",
    "libpython",
    "libffi",
    "_ctypes",
    "python",
];
/// Where package managers put other people's source.
const INSTALLED: [&str; 7] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/lib64/python3",
    "/usr/include/",
    "/registry/src/",
    "/git/checkouts/",
];

/// The files and folders that the user has said are their own code.
static OWN_PATHS: RwLock<Vec<PathBuf>> = RwLock::new(Vec::new());
/// For each folder that has been looked into, the files and folders that packages' metadata lists in it.
static PACKAGED: Mutex<BTreeMap<PathBuf, BTreeSet<PathBuf>>> = Mutex::new(BTreeMap::new());

#[cfg(feature = "cli")]
pub(crate) fn declare_own(paths: Vec<PathBuf>) {
    *OWN_PATHS.write().expect("nothing panics under the lock") = paths;
}

fn is_declared_own(file: &str) -> bool {
    let own = OWN_PATHS.read().expect("nothing panics under the lock");
    !own.is_empty()
        && fs::canonicalize(files::local(file))
            .is_ok_and(|file| own.iter().any(|path| file.starts_with(path)))
}

fn is_installed(file: &str) -> bool {
    !is_declared_own(file)
        && (INSTALLED.iter().any(|folder| file.contains(folder)) || is_packaged(Path::new(file)))
}

/// Wherever pip installs a package, it puts a list of its files beside it, in `NAME-VERSION.dist-info/RECORD`.
fn is_packaged(file: &Path) -> bool {
    let listed_in = |folder: &PathBuf| {
        let entries =
            fs::read_dir(files::local(folder)).into_iter().flatten().flatten().map(|entry| entry.path());
        let metadata = entries.filter(|path| path.extension().is_some_and(|ending| ending == "dist-info"));
        let records =
            Vec::from_iter(metadata.filter_map(|path| fs::read_to_string(path.join("RECORD")).ok()));
        let names =
            records.iter().flat_map(|record| record.lines()).filter_map(|line| line.split(['/', ',']).next());
        names.map(|name| folder.join(name)).collect()
    };
    let mut known = PACKAGED.lock().expect("nothing panics under the lock");
    let mut inner_and_folder = file.ancestors().zip(file.ancestors().skip(1));
    file.is_absolute()
        && inner_and_folder
            .any(|(inner, folder)| known.entry(folder.into()).or_insert_with_key(listed_in).contains(inner))
}

/// Native code is the user's if its source is on this machine, outside any package.
pub(super) fn of_native(function: &str, file: Option<&str>, module: &str) -> Code {
    let is_plumbing = names::is_plumbing(function)
        || function.starts_with("runtime.")
        || PLUMBING_MODULES.iter().any(|prefix| module.starts_with(prefix))
        || file.is_some_and(|file| PLUMBING_FILES.iter().any(|part| file.contains(part)));
    match file {
        _ if is_plumbing => Code::Plumbing,
        Some(file) if !is_installed(file) && Path::new(file).is_absolute() && files::local(file).exists() => {
            Code::Own
        }
        _ => Code::Library,
    }
}

pub(super) fn of_python(function: &str, file: &str) -> Code {
    // What pip writes for a package's commands.
    let is_launcher =
        Path::new(file).parent().is_some_and(|folder| folder.ends_with("bin")) && !file.ends_with(".py");
    match (function, file) {
        // The interpreter puts a frame of its own wherever C calls Python.
        ("<shim>" | "<interpreter trampoline>", _) | ("__init__", "__init__") => Code::Plumbing,
        _ if file.starts_with("<frozen importlib") => Code::Plumbing,
        _ if file == "<stdin>" || file.starts_with("<ipython-input-") || is_declared_own(file) => Code::Own,
        _ if file.starts_with('<') || is_installed(file) || is_launcher => Code::Library,
        _ => Code::Own,
    }
}

/// Built-in functions have no file, and Node.js's own modules have no path.
#[cfg(feature = "cli")]
pub(super) fn of_javascript(file: &str) -> Code {
    match file {
        "" => Code::Plumbing,
        _ if file.starts_with("node:") || file.starts_with("internal/") => Code::Library,
        _ if file.contains("/node_modules/") && !is_declared_own(file) => Code::Library,
        _ => Code::Own,
    }
}

/// Whether a function is one that makes a thread.
pub(super) fn starts_a_thread(function: &str) -> bool {
    ["pthread_create", "thread::", "_dl_allocate_tls"].iter().any(|name| function.contains(name))
        && !function.contains("local")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_is_told_by_its_metadata_in_any_folder() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("six-1.0.dist-info")).unwrap();
        fs::write(folder.path().join("six-1.0.dist-info/RECORD"), "six.py,sha256=x,9\nlib/a.py,,\n").unwrap();
        let code = |file: &str| of_python("f", folder.path().join(file).to_str().unwrap());
        assert_eq!(
            ["six.py", "lib/deep/b.py", "app.py"].map(code),
            [Code::Library, Code::Library, Code::Own]
        );
    }

    #[test]
    fn the_users_code_is_told_from_packages_and_plumbing() {
        let here = concat!(env!("CARGO_MANIFEST_DIR"), "/build.rs");
        for (function, file, module, code) in [
            ("app::handle", Some(here), "app", Code::Own),
            ("app::handle", Some("/built/elsewhere/app.rs"), "app", Code::Library),
            ("llama_decode", None, "libllama.so", Code::Library),
            (
                "<T as app::Spec>::build",
                Some("/rustc/5980/library/alloc/src/slice.rs"),
                "app",
                Code::Plumbing,
            ),
            ("qsort", None, "libc.so.6", Code::Plumbing),
        ] {
            assert_eq!(of_native(function, file, module), code, "{function}");
        }
        for (function, file, code) in [
            ("_Py_like_name", "app.py", Code::Own),
            ("predict", "/usr/src/app/service.py", Code::Own),
            ("run", "/usr/lib/python3.11/asyncio/runners.py", Code::Library),
            ("forward", "/app/.venv/lib/python3.12/site-packages/torch/nn/linear.py", Code::Library),
            ("<module>", "/app/.venv/bin/uvicorn", Code::Library),
            ("__init__", "<string>", Code::Library),
            ("__init__", "__init__", Code::Plumbing),
            ("_find_and_load", "<frozen importlib._bootstrap>", Code::Plumbing),
        ] {
            assert_eq!(of_python(function, file), code, "{file}");
        }
    }
}
