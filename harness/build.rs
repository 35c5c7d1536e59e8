//! Compiles the shim that `harness watch` preloads, once for each allocator, for the program to embed.
//! Cargo cannot yet give one package another's shared library, and `cargo install` copies only programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CLI").is_none() {
        return;
    }
    for input in ["shim", "src/trace", "src/watch/protocol.rs"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let archive = PathBuf::from(variable("DEP_JEMALLOC_ROOT")).join("lib");
    for allocator in ["jemalloc", "system"] {
        // Under `cargo clippy` the wrapper is clippy, which then checks the shim too.
        let wrapper = env::var("RUSTC_WORKSPACE_WRAPPER").ok().filter(|wrapper| !wrapper.is_empty());
        let mut rustc = Command::new(wrapper.clone().unwrap_or_else(|| variable("RUSTC")));
        rustc.args(wrapper.map(|_| variable("RUSTC")));
        rustc.args(["shim/lib.rs", "--crate-name=plateau_shim", "--crate-type=cdylib", "--edition=2024"]);
        rustc.args([
            "-Copt-level=3",
            "-Cpanic=abort",
            "-Clto",
            "-Cstrip=symbols",
            "--target",
            &variable("TARGET"),
        ]);
        rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
        if allocator == "jemalloc" {
            rustc.args(["--cfg=jemalloc", "-lstatic=jemalloc_pic", "-L"]).arg(&archive);
            // jemalloc's own mappings go to the shim's `__wrap_mmap`, and so are not taken for the program's.
            rustc.arg("-Clink-arg=-Wl,--wrap=mmap,--wrap=munmap");
        }
        rustc.arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join(format!("{allocator}.so")));
        assert!(rustc.status().expect("rustc starts").success(), "the shim for {allocator} did not compile");
    }
}
