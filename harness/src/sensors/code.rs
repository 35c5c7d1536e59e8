//! Whose code a frame is in: the user's, a library's, or plumbing.

use std::path::Path;

use crate::evidence::Code;
use crate::names;

const PLUMBING_FILES: [&str; 4] = ["/rustc/", "/rust/deps/", "/lib/rustlib/", "/include/c++/"];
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

fn is_installed(file: &str) -> bool {
    INSTALLED.iter().any(|folder| file.contains(folder))
}

/// Native code is the user's if its source is on this machine, outside any package.
pub(super) fn of_native(function: &str, file: Option<&str>, module: &str) -> Code {
    let is_plumbing = names::is_plumbing(function)
        || PLUMBING_MODULES.iter().any(|prefix| module.starts_with(prefix))
        || file.is_some_and(|file| PLUMBING_FILES.iter().any(|part| file.contains(part)));
    match file {
        _ if is_plumbing => Code::Plumbing,
        Some(file) if !is_installed(file) && Path::new(file).is_absolute() && Path::new(file).exists() => {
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
        ("<shim>" | "<interpreter trampoline>", _) => Code::Plumbing,
        _ if file.starts_with("<frozen importlib") => Code::Plumbing,
        (_, "<stdin>") => Code::Own,
        _ if file.starts_with('<') || is_installed(file) || is_launcher => Code::Library,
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
            ("_find_and_load", "<frozen importlib._bootstrap>", Code::Plumbing),
        ] {
            assert_eq!(of_python(function, file), code, "{file}");
        }
    }
}
