//! `harness monitor`.

use std::ffi::OsString;
use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args};

use super::command::{CommandLine, command_line};
use super::options::{FindingArgs, interrupt_flag, time};
use crate::monitor::{Monitor, Settings};
use crate::process::supervisor;
use crate::report::Provenance;
use crate::verbose;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);

/// Leave it on in production: watch a service for weeks, and look closer when it grows
#[derive(Args)]
#[command(group = ArgGroup::new("program").required(true).args(["pid", "command"]))]
pub struct MonitorArgs {
    /// The folder for report.json, report.html and heap.pb.gz
    #[arg(long)]
    dir: PathBuf,
    /// How often the reports are replaced; under a minute, all the monitor's times shrink with it
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = interval)]
    interval: Duration,
    /// Serve /metrics and /debug/pprof/heap here; a port alone is on loopback
    #[arg(long, value_name = "[HOST:]PORT", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Join a running process
    #[arg(long)]
    pid: Option<u32>,
    /// Never load the tracer into the service; findings then have no line and no holder
    #[arg(long)]
    no_attach: bool,
    #[command(flatten)]
    findings: FindingArgs,
    /// Say when it looks closer, and what each look gave
    #[arg(short, long)]
    verbose: bool,
    /// The command to start, whose signals, input, output and exit status pass through
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(time(text)?)
        .filter(|time| *time >= SHORTEST_INTERVAL)
        .ok_or_else(|| "expected at least half a second".into())
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let port =
        text.strip_prefix(':').unwrap_or(text).parse::<u16>().map(|port| ([127, 0, 0, 1], port).into());
    let named = || text.to_socket_addrs().ok()?.next();
    port.ok()
        .or_else(named)
        .ok_or_else(|| "expected a port or an address, such as 9464 or 0.0.0.0:9464".into())
}

impl MonitorArgs {
    pub fn run(self) -> Result<ExitCode> {
        verbose::set(self.verbose);
        self.findings.declare_own_code()?;
        let words = self.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let subject =
            self.pid.map_or_else(|| CommandLine::of(words).redacted, |pid| format!("process {pid}"));
        let settings = Settings {
            folder: self.dir,
            interval: self.interval,
            listen: self.listen,
            may_attach: !self.no_attach,
            accepted: self.findings.accept,
            provenance: Provenance {
                command: Some(command_line()),
                subject: Some(subject),
                ..Provenance::here()
            },
            interrupt: Arc::default(),
        };
        // Whatever keeps the monitor from its work must not keep the service from its own.
        let Some(pid) = self.pid else {
            supervisor::run(&self.command, |pid| _ = Monitor::new(pid, settings).map(Monitor::run))
        };
        let mut monitor = Monitor::new(pid, Settings { interrupt: interrupt_flag()?, ..settings })?;
        monitor.check_outputs()?;
        let report = monitor.run();
        // The folder has the report, if a reader has gone.
        _ = std::io::stdout().write_all(report.to_text().as_bytes());
        Ok(ExitCode::from(report.exit_code()))
    }
}
