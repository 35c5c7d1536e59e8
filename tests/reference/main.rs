//! Checks against things this project did not write. They need the network, outside files or other
//! programs, so they run only with `--ignored`; `.ci/run` sets them up. See docs/development.md.

mod accuracy;
mod agents;
mod cases;
mod checkpoints;
mod clients;
mod encoders;
mod family;
mod growth;
mod production;
mod replicas;
#[path = "../support/mod.rs"]
mod support;
mod templates;
mod tensor_types;
mod tokenizers;
mod wheel;

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use support::{Run, plateau, request};

/// A path that the environment must give.
#[track_caller]
fn given(variable: &str, name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"))).join(name)
}

fn outside_file(name: &str) -> PathBuf {
    given("PLATEAU_TEST_FILES", name)
}

fn llama_cpp_source(name: &str) -> PathBuf {
    given("PLATEAU_TEST_TOOLS", "llama.cpp-source").join(name)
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

fn llama_cpp(program: &str) -> Command {
    Command::new(given("PLATEAU_TEST_TOOLS", "llama.cpp/bin").join(program))
}

/// Somebody else's server on loopback, which ends when this is dropped.
struct Background {
    process: Child,
    address: String,
}

impl Background {
    /// Returns once it says that it is healthy.
    fn start(command: &mut Command, port: u16) -> Self {
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let mut server = Self { process, address: format!("127.0.0.1:{port}") };
        while TcpStream::connect(&server.address).is_err()
            || request(&server.address, "/health", &[], None).0 != 200
        {
            assert_eq!(server.process.try_wait().unwrap(), None, "{command:?} has ended");
            std::thread::sleep(Duration::from_millis(50));
        }
        server
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
