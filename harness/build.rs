//! Builds the two libraries that `harness watch` preloads, for the program to embed: the shim, and jemalloc.
//! Cargo cannot yet give one package another's shared library, and `cargo install` copies only programs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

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
    let (here, tracer) = (PathBuf::from(variable("CARGO_MANIFEST_DIR")), variable("DEP_PLATEAU_TRACER_ROOT"));
    println!("cargo::rerun-if-changed=shim\ncargo::rerun-if-changed={tracer}");
    let (target, folder) = (variable("TARGET"), out.join("shim"));
    // A packaged crate can hold no other, so it has the shim's sources through a link, and gets a manifest here.
    // C++ exceptions and thread exits unwind through the hooks, so a panic cannot be made to abort.
    let manifest = format!(
        r#"[workspace]
        [package]
        name = "plateau-shim"
        edition = "2024"
        [lib]
        crate-type = ["cdylib"]
        path = {source:?}
        [dependencies]
        libc = "0.2"
        plateau-tracer = {{ path = {tracer:?} }}
        [profile.release]
        lto = true
        codegen-units = 1
        strip = true"#,
        source = here.join("shim/lib.rs"),
    );
    fs::create_dir_all(&folder)
        .and_then(|()| fs::write(folder.join("Cargo.toml"), manifest))
        .expect("OUT_DIR is writable");
    // It keeps to the versions that have been fetched already: a package's own, or the workspace's.
    let locks = ["Cargo.lock", "../Cargo.lock"].map(|lock| here.join(lock));
    locks.iter().find_map(|lock| fs::write(folder.join("Cargo.lock"), fs::read(lock).ok()?).ok());
    let mut cargo = Command::new(variable("CARGO"));
    // The cargo that runs this has checked the version, or been told not to.
    cargo
        .args(["build", "--release", "--ignore-rust-version", "--target", &target, "--manifest-path"])
        .arg(folder.join("Cargo.toml"));
    // Under `cargo clippy` the wrapper is clippy, which is not wanted here.
    run(cargo.arg("--target-dir").arg(&folder).env_remove("RUSTC_WORKSPACE_WRAPPER"));
    let built = folder.join(target).join("release/libplateau_shim.so");
    fs::copy(built, out.join("shim.so")).expect("the shim was built");
}

/// The sys crate makes only an archive, with prefixed names. The linker gives them their plain ones.
fn link_jemalloc(out: &Path) {
    let aliases =
        JEMALLOC_FUNCTIONS.map(|name| (name, name)).into_iter().chain([("memalign", "aligned_alloc")]);
    let mut linker = cc::Build::new().cargo_metadata(false).get_compiler().to_command();
    linker.args(["-shared", "-s", "-pthread", "-o"]).arg(out.join("jemalloc.so"));
    linker.args(aliases.map(|(name, own)| format!("-Wl,-u,_rjem_{own},--defsym={name}=_rjem_{own}")));
    linker.arg(PathBuf::from(variable("DEP_JEMALLOC_ROOT")).join("lib/libjemalloc_pic.a"));
    // Before glibc 2.34, `dlsym` is in a library of its own.
    run(linker.args(["-lm", "-ldl"]));
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        let out = PathBuf::from(variable("OUT_DIR"));
        build_shim(&out);
        link_jemalloc(&out);
    }
}
