//! `harness watch`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ArgGroup, Args};
use plateau_models::read_text;

use super::command::CommandLine;
use super::llama_server::PromptCache;
use super::options::{FindingArgs, LoadArgs, names};
use super::outputs::ReportArgs;
use super::prompts;
use crate::process::{Allocator, Program, guardian};
use crate::report::Report;
use crate::targets::address::Address;
use crate::targets::server::{self, Body, Client, VOCABULARY};
use crate::targets::{Hunt, loaded, script};
use crate::verbose;
use crate::workload::Pattern;

/// Each request in flight is a thread and a socket.
const MAX_PARALLEL: usize = 1000;
const MAX_REQUESTS: usize = 1_000_000;
/// A server is assumed to take at least this many tokens in a request.
const LEAST_CONTEXT: usize = 128;

/// Hunt another program, unmodified: a script or a service
#[derive(Args)]
pub struct Watch {
    #[command(flatten)]
    watched: Watched,
    #[command(flatten)]
    reports: ReportArgs,
}

#[derive(Args, Clone)]
#[command(group = ArgGroup::new("program").required(true).args(["pid", "command"]))]
pub(super) struct Watched {
    /// Drive the server that answers here, such as http://127.0.0.1:8080
    #[arg(long)]
    url: Option<String>,
    /// POST this to exactly that URL, and not OpenAI's requests; {prompt} in it becomes each prompt
    #[arg(long, value_name = "TEXT|@FILE", requires = "url", conflicts_with = "model")]
    body: Option<String>,
    /// Your own command that loads the program; each run of it is a round, of --requests requests if that is given
    #[arg(long = "load", value_name = "COMMAND", conflicts_with_all = ["body", "api_key", "header", "model"])]
    own_load: Option<OsString>,
    /// A header for each request; may be repeated
    #[arg(short = 'H', long, value_name = "NAME: VALUE", requires = "url")]
    header: Vec<String>,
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
    /// Load the tracer into that process, for stacks and holders; for --duration or 40 s
    #[arg(long, requires = "pid", conflicts_with = "command")]
    attach: bool,
    #[command(flatten)]
    findings: FindingArgs,
    /// Say what is hooked, attached to and skipped, and which rule placed each part of the balance
    #[arg(short, long)]
    verbose: bool,
    /// The command to start
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    load: LoadArgs,
}

impl Watch {
    pub fn run(self) -> Result<ExitCode> {
        let outputs = self.reports.check(self.watched.inputs())?;
        outputs.write(self.watched.watch(&self.watched.hunt()?)?)
    }
}

impl Watched {
    /// What may be files that no report must replace.
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.command
            .iter()
            .map(Into::into)
            .chain(self.load.prompts.clone())
            .chain(self.body_file().map(Into::into))
            .collect()
    }

    pub fn has_in_command(&self, text: &str) -> bool {
        self.command.iter().any(|word| word.to_string_lossy().contains(text))
    }

    pub fn with_in_command(&self, text: &str, instead: &str) -> Self {
        let replace =
            |word: &OsString| word.to_str().map_or(word.clone(), |word| word.replace(text, instead).into());
        Self { command: self.command.iter().map(replace).collect(), ..self.clone() }
    }

    fn prompt_cache(&self) -> Option<PromptCache> {
        PromptCache::of(&self.command, self.pid).filter(|_| self.load.cache_limit.is_none())
    }

    /// Checks the options.
    pub fn hunt(&self) -> Result<Hunt> {
        let client = self.client()?;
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
            "--workload and --prompts need --url, and no --load"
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
        let hunt = self.load.hunt(workload)?;
        Ok(Hunt {
            cache_limit: hunt.cache_limit.or(self.prompt_cache().map(|cache| cache.cap_bytes())),
            ..hunt
        })
    }

    pub fn watch(&self, hunt: &Hunt) -> Result<Report> {
        let (address, client) = (self.address()?, self.client()?);
        let words = Vec::from_iter(self.command.iter().map(|word| word.to_string_lossy().into_owned()));
        verbose::set(self.verbose);
        self.findings.declare_own_code()?;
        let (program, subject) = match self.pid {
            Some(pid) => (
                if self.attach { Program::Attach(pid) } else { Program::Pid(pid) },
                CommandLine::public(format!("process {pid}")),
            ),
            None => (Program::Command(self.command.clone(), self.allocator), CommandLine::of(words)),
        };
        let mut report = match (&client, &self.own_load) {
            (Some(client), _) => server::watch(&program, client, hunt)?,
            (_, Some(load)) => {
                loaded::watch(&program, address.as_ref(), load, self.load.requests.unwrap_or(0) as u64, hunt)?
            }
            _ => script::watch(&program, hunt)?,
        };
        report.accept(&self.findings.accept);
        let is_timed = self.pid.is_some() || hunt.duration.is_some() || self.own_load.is_some();
        self.load.suggest_next_command(&mut report, is_timed);
        self.prompt_cache().inspect(|cache| cache.explain(&mut report));
        let has_crashed =
            |failure: &String| ["by SIGABRT", "by SIGSEGV"].iter().any(|how| failure.contains(how));
        if self.allocator == Allocator::Jemalloc && report.failure.as_ref().is_some_and(has_crashed) {
            let note = "If it does not crash alone, it may free with glibc what jemalloc gave it, as a library loaded with \
                        RTLD_DEEPBIND does. Leave out --allocator jemalloc.";
            report.notes.push(note.into());
        }
        let ignores_load = client.is_none() && self.load.has_sizes(self.own_load.is_some());
        report.notes.extend(ignores_load.then(|| {
            "The harness sent no requests of its own, so the sizes given for them were not used.".into()
        }));
        (report.provenance.subject, report.private.subject) =
            (Some(subject.redacted), Some(subject.verbatim));
        report.provenance.seed = client.is_some().then_some(self.load.seed);
        report.provenance.allocator = self.pid.is_none().then(|| self.allocator.to_string());
        report.provenance.load =
            client.map(|_| format!("{}, {} requests", hunt.workload, hunt.workload.requests));
        Ok(report)
    }

    fn body_file(&self) -> Option<&Path> {
        self.body.as_deref()?.strip_prefix('@').map(Path::new)
    }

    fn address(&self) -> Result<Option<Address>> {
        self.url.as_deref().map(Address::parse).transpose()
    }

    /// `None` if the harness sends no requests.
    fn client(&self) -> Result<Option<Client>> {
        let Some(address) = self.address()?.filter(|_| self.own_load.is_none()) else { return Ok(None) };
        let text = self.body_file().map(read_text).transpose()?.or(self.body.clone());
        let header = |line: &String| {
            let parsed = line
                .split_once(':')
                .and_then(|(name, value)| name.trim().parse().ok().zip(value.trim().parse().ok()));
            parsed.context("a header is NAME: VALUE, on one line; so is a key")
        };
        let key = self.api_key.as_ref().map(|key| format!("authorization: Bearer {key}"));
        let headers = self.header.iter().chain(&key).map(header).collect::<Result<_>>()?;
        Client::new(address, text.as_deref().map(Body::new).transpose()?, headers, self.model.clone())
            .map(Some)
    }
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
