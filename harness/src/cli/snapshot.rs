//! `harness snapshot`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use plateau_cli::shared::{output, report};

use crate::snapshot::Snapshot;

/// List what holds the memory that a running process already has, without touching it
#[derive(Args)]
pub struct SnapshotArgs {
    /// The process
    #[arg(long)]
    pid: u32,
    /// Write it as JSON, for programs and for `harness compare`; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

impl SnapshotArgs {
    pub fn run(self) -> Result<ExitCode> {
        let json = output(&self.json, &[])?;
        let snapshot = Snapshot::take(self.pid)?;
        report(json.as_ref(), &snapshot, &snapshot.to_text())?;
        Ok(ExitCode::SUCCESS)
    }
}
