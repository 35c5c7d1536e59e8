//! `harness watch`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::{ArgGroup, Args};

use super::command::{quote, redact};
use super::options::{LoadArgs, names};
use super::outputs::ReportArgs;
use super::prompts;
use crate::targets::script;
use crate::targets::server::{self, Client, VOCABULARY};
use crate::targets::watched::{Allocator, Program, guardian};
use crate::workload::Pattern;

/// Each request in flight is a thread and a socket.
const MAX_PARALLEL: usize = 1000;
const MAX_REQUESTS: usize = 1_000_000;
/// A server is assumed to take at least this many tokens in a request.
const LEAST_CONTEXT: usize = 128;

/// Hunt another program, unmodified: a script, or an OpenAI-compatible server
#[derive(Args)]
#[command(group = ArgGroup::new("program").required(true).args(["pid", "command"]))]
pub struct Watch {
    /// Drive the server that answers here, such as http://127.0.0.1:8080
    #[arg(long)]
    url: Option<String>,
    /// The server's key
    #[arg(long, value_name = "KEY", requires = "url")]
    api_key: Option<String>,
    /// The model to ask the server for [default: the first that it lists]
    #[arg(long, value_name = "NAME", requires = "url")]
    model: Option<String>,
    /// Run the command on its own allocator, or on jemalloc
    #[arg(long, value_name = "NAME", default_value = "system", value_parser = names(Allocator::ALL, Allocator::name), conflicts_with = "pid")]
    allocator: Allocator,
    /// Watch a running process from /proc alone, for --duration or a minute
    #[arg(long)]
    pid: Option<u32>,
    /// The command to start
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    reports: ReportArgs,
}

impl Watch {
    pub fn run(self) -> Result<ExitCode> {
        let outputs =
            self.reports.check(self.command.iter().map(Into::into).chain(self.load.prompts.clone()))?;
        let client = self.url.as_deref().map(|url| Client::new(url, self.api_key, self.model)).transpose()?;
        ensure!(
            self.load.parallel <= MAX_PARALLEL,
            "--parallel is {}, and a server is sent at most {MAX_PARALLEL} at once",
            self.load.parallel
        );
        ensure!(
            self.load.requests <= Some(MAX_REQUESTS),
            "a round has at most {MAX_REQUESTS} requests; use --rounds or --duration"
        );
        ensure!(self.load.workload != Some(Pattern::Reload), "a server cannot be made to reload its model");
        ensure!(
            client.is_some() || (self.load.workload, &self.load.prompts) == (None, &None),
            "--workload and --prompts need --url"
        );

        // The server's context is unknown, so no workload goes beyond what was asked for.
        let mut workload = self.load.workload(VOCABULARY, usize::MAX);
        workload.context = workload.longest().max(LEAST_CONTEXT);
        self.load.ask_about_each_document(&mut workload);
        if let Some(file) = &self.load.prompts {
            let characters =
                prompts::read(file)?.into_iter().map(|(_, text)| text.chars().map(u32::from).collect());
            workload.vocab = char::MAX.into();
            self.load.use_prompts(&mut workload, characters.collect());
        }
        let mut hunt = self.load.hunt(workload)?;
        hunt.cache_limit = hunt.cache_limit.or_else(|| llama_server_cap(&self.command, self.pid));

        let words = redact(self.command.iter().map(|word| word.to_string_lossy().into_owned()));
        let (program, subject) = match self.pid {
            Some(pid) => (Program::Pid(pid), format!("process {pid}")),
            None => (Program::Command(self.command, self.allocator), quote(words.iter().map(String::as_str))),
        };
        let mut report = match &client {
            Some(client) => server::watch(&program, client, &hunt)?,
            None => script::watch(&program, &hunt)?,
        };
        report.next_command = self.load.next_command(&report, self.pid.is_some() || hunt.duration.is_some());
        let has_crashed =
            |failure: &String| ["by SIGABRT", "by SIGSEGV"].iter().any(|how| failure.contains(how));
        if self.allocator == Allocator::Jemalloc && report.failure.as_ref().is_some_and(has_crashed) {
            let note = "If it does not crash alone, it may free with glibc what jemalloc gave it, as a library loaded with \
                        RTLD_DEEPBIND does. Leave out --allocator jemalloc.";
            report.notes.push(note.into());
        }
        let ignores_load = client.is_none() && self.load.has_sizes();
        report.notes.extend(ignores_load.then(|| {
            "Without --url the program drives itself, so the sizes given for the load were not used.".into()
        }));
        report.provenance.subject = Some(subject);
        report.provenance.seed = client.is_some().then_some(self.load.seed);
        report.provenance.allocator = self.pid.is_none().then(|| self.allocator.to_string());
        report.provenance.load =
            client.map(|_| format!("{}, {} requests", hunt.workload, hunt.workload.requests));
        outputs.write(report)
    }
}

/// The cap on llama-server's prompt cache, if that is the program: `--cache-ram`, its variable, or its default.
fn llama_server_cap(command: &[OsString], pid: Option<u32>) -> Option<u64> {
    const DEFAULT_MIB: &str = "8192";
    let running = pid.and_then(|pid| std::fs::read(format!("/proc/{pid}/cmdline")).ok()).unwrap_or_default();
    let given = command.iter().map(|word| word.to_string_lossy());
    let words: Vec<_> = given.chain(running.split(|byte| *byte == 0).map(String::from_utf8_lossy)).collect();
    words.iter().find(|word| word.rsplit('/').next() == Some("llama-server"))?;
    let option = words
        .windows(2)
        .rfind(|pair| ["--cache-ram", "-cram"].contains(&&*pair[0]))
        .map(|pair| pair[1].to_string());
    let mebibytes =
        option.or_else(|| std::env::var("LLAMA_ARG_CACHE_RAM").ok()).unwrap_or(DEFAULT_MIB.into());
    // -1 is no cap, and 0 no cache.
    mebibytes
        .parse::<u32>()
        .ok()
        .filter(|mebibytes| *mebibytes > 0)
        .map(|mebibytes| u64::from(mebibytes) << 20)
}

/// What `watch` starts a command through
#[derive(Args)]
pub struct Guard {
    harness: u32,
    preload: OsString,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Guard {
    pub fn run(self) -> Result<ExitCode> {
        guardian::run(self.harness, self.preload, &self.command)
            .map(ExitCode::from)
            .map_err(|cause| anyhow!("cannot guard the command: {cause}"))
    }
}
