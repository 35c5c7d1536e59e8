//! Checks against things this project did not write. They need the network, outside files or other
//! programs, so they run only with `--ignored`; `.ci/run` sets them up. See docs/development.md.

mod accuracy;
mod cases;
mod clients;
mod family;
mod growth;
#[path = "../support/mod.rs"]
mod support;
mod tokenizers;

use std::path::{Path, PathBuf};

use support::{Run, plateau};

/// A path that the environment must give.
#[track_caller]
fn given(variable: &str, name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"))).join(name)
}

fn outside_file(name: &str) -> PathBuf {
    given("PLATEAU_TEST_FILES", name)
}

#[track_caller]
fn assert_tokenizes_as_llama_cpp(model: &Path, text: &Path) {
    let ours = plateau("tokenize --model").arg(model).arg("--file").arg(text).json(0);
    assert_eq!(
        llama_cpp("llama-tokenize")
            .args(["--ids", "--no-escape", "-m"])
            .arg(model)
            .arg("-f")
            .arg(text)
            .json(0),
        ours
    );
}

fn llama_cpp(program: &str) -> std::process::Command {
    std::process::Command::new(given("PLATEAU_TEST_TOOLS", "llama.cpp/bin").join(program))
}
