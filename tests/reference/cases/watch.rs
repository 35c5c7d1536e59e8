//! Runs `harness watch` on a case, and checks what it says.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::{Folder, Ran, Run, assert_balanced, causes, finding, harness};
use crate::{given, outside_file};

pub const MIB: u64 = 1 << 20;

pub fn case(name: &str) -> PathBuf {
    outside_file("cases").join(name)
}

pub fn tool(path: &str) -> PathBuf {
    given("PLATEAU_TEST_TOOLS", path)
}

/// `FILE:LINE` of the first line of a case that has `code`.
pub fn line_of(name: &str, code: &str) -> String {
    crate::support::line_of(name, &fs::read_to_string(case(name)).unwrap(), code)
}

/// The path of MiniLM for ONNX Runtime.
pub fn onnx_model() -> String {
    let download = "import huggingface_hub as hub; print(hub.hf_hub_download('Xenova/all-MiniLM-L6-v2', 'onnx/model.onnx'))";
    Command::new(tool("reported/bin/python")).args(["-c", download]).exits(0).trim().into()
}

/// A run of `harness watch`, of which both the first screen and the JSON are checked.
pub struct Watch {
    pub folder: Folder,
    pub command: Command,
}

pub struct Seen {
    pub screen: String,
    pub report: Value,
}

impl Watch {
    pub fn new(options: &str) -> Self {
        Self::with(options, &[])
    }

    /// `words` are options that have spaces in them.
    pub fn with(options: &str, words: &[&str]) -> Self {
        let (folder, mut command) = (Folder::new(), harness(&format!("watch {options} --json")));
        command.arg(folder.path("report.json")).args(words).arg("--");
        Self { folder, command }
    }

    pub fn program(mut self, program: impl AsRef<Path>, arguments: &str) -> Self {
        self.command.arg(program.as_ref()).args(arguments.split_whitespace());
        self
    }

    pub fn python(self, environment: &str, script: &str, arguments: &str) -> Self {
        self.program(tool(environment).join("bin/python"), "").program(case(script), arguments)
    }

    /// Runs Python source as `script.py`.
    pub fn script(self, environment: &str, source: &str, arguments: &str) -> Self {
        let script = self.folder.write("script.py", source);
        self.program(tool(environment).join("bin/python"), "").program(script, arguments)
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    #[track_caller]
    pub fn ends(mut self, codes: &[i32]) -> Seen {
        let ran = self.command.run();
        self.seen(ran, codes)
    }

    #[track_caller]
    pub fn seen(&self, ran: Ran, codes: &[i32]) -> Seen {
        assert!(codes.contains(&ran.code), "exit {}\n{}\n{:.2000}", ran.code, ran.out, ran.errors);
        let seen =
            Seen { screen: ran.out, report: serde_json::from_str(&self.folder.read("report.json")).unwrap() };
        assert_balanced(&seen.report);
        seen
    }
}

pub const CLEAN: &[i32] = &[0];
pub const LEAK: &[i32] = &[1];
pub const NOT_CLEAN: &[i32] = &[1, 3];
pub const NOT_LEAK: &[i32] = &[0, 3];

impl Seen {
    #[track_caller]
    pub fn shows(&self, text: &str) -> &Self {
        assert!(self.screen.lines().take(24).any(|line| line.contains(text)), "no {text}:\n{}", self.screen);
        self
    }

    #[track_caller]
    pub fn has_leaks(&self, count: usize) -> &Self {
        let leaks = causes(&self.report).into_iter().filter(|cause| cause.ends_with("leak")).count();
        assert_eq!(leaks, count, "{}", self.screen);
        self
    }

    #[track_caller]
    pub fn is_located_at(&self, line: &str) -> &Self {
        let location = self.report["findings"][0]["location"].as_str().unwrap_or_default();
        assert!(location.ends_with(line), "not at {line}:\n{}", self.screen);
        self.shows(line)
    }

    #[track_caller]
    pub fn is_held_by(&self, name: &str) -> &Self {
        assert!(self.report["findings"][0]["held_by"].to_string().contains(name), "{}", self.screen);
        self.shows(name)
    }

    /// The first finding has this cause, and its size is within 15% of the truth.
    #[track_caller]
    pub fn leads_with(&self, cause: &str, true_bytes: u64) -> &Self {
        let first = &self.report["findings"][0];
        let share = first["bytes"].as_f64().unwrap_or(0.0) / true_bytes as f64;
        assert!(first["cause"] == cause && (0.85..=1.15).contains(&share), "{share}\n{}", self.screen);
        self
    }

    #[track_caller]
    pub fn finds(&self, cause: &str, mebibytes: std::ops::Range<u64>) -> &Self {
        let bytes = finding(&self.report, cause)["bytes"].as_u64().unwrap();
        assert!(mebibytes.contains(&(bytes / MIB)), "{}", self.screen);
        self
    }
}

pub fn compile(folder: &Folder, name: &str, flags: &str) -> PathBuf {
    let flags = Vec::from_iter(["-O1", "-g", "-pthread"].into_iter().chain(flags.split_whitespace()));
    folder.compile(case(&format!("{name}.c")), &flags, name)
}
