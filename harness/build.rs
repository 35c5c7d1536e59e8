//! Builds the two libraries that `harness watch` preloads, for the program to embed: the shim, and jemalloc.
//! Cargo cannot yet give one package another's shared library, and `cargo install` copies only programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// What jemalloc's archive defines under its prefix.
const JEMALLOC_FUNCTIONS: [&str; 8] = [
    "malloc",
    "calloc",
    "realloc",
    "free",
    "posix_memalign",
    "aligned_alloc",
    "malloc_usable_size",
    "mallctl",
];

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn run(command: &mut Command) {
    assert!(command.status().is_ok_and(|status| status.success()), "{command:?} failed");
}

fn build_shim(out: &Path) {
    for input in ["../shim", "../tracer", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (target, folder) = (variable("TARGET"), out.join("shim"));
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--manifest-path=../shim/Cargo.toml", "--profile=shim", "--target", &target]);
    // Under `cargo clippy` the wrapper is clippy, which is not wanted here.
    run(cargo.arg("--target-dir").arg(&folder).env_remove("RUSTC_WORKSPACE_WRAPPER"));
    let built = folder.join(target).join("shim/libplateau_shim.so");
    std::fs::copy(built, out.join("shim.so")).expect("the shim was built");
}

/// The sys crate makes only an archive, with prefixed names. The linker gives them their plain ones.
fn link_jemalloc(out: &Path) {
    let aliases =
        JEMALLOC_FUNCTIONS.map(|name| (name, name)).into_iter().chain([("memalign", "aligned_alloc")]);
    let mut linker = cc::Build::new().cargo_metadata(false).get_compiler().to_command();
    linker.args(["-shared", "-s", "-pthread", "-o"]).arg(out.join("jemalloc.so"));
    linker.args(aliases.map(|(name, own)| format!("-Wl,-u,_rjem_{own},--defsym={name}=_rjem_{own}")));
    linker.arg(PathBuf::from(variable("DEP_JEMALLOC_ROOT")).join("lib/libjemalloc_pic.a"));
    run(linker.arg("-lm"));
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        let out = PathBuf::from(variable("OUT_DIR"));
        build_shim(&out);
        link_jemalloc(&out);
    }
}
