//! The `harness` program.

mod bisect;
mod command;
mod compare;
mod hunt;
mod llama_server;
mod monitor;
mod options;
mod outputs;
mod plan;
mod prompts;
mod snapshot;
mod sweep;
mod watch;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use plateau_cli::shared::exit_code;

/// Drives parallel decode loops, reads jemalloc after every call, and names the cause of any growth.
#[derive(Parser)]
#[command(name = "harness", version, args_conflicts_with_subcommands = true)]
#[command(
    after_help = "Exit status: 0 clean, 1 leak, regression or does not fit, 2 bad usage or input, 3 inconclusive, 4 the subject failed."
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    hunt: hunt::HuntArgs,
}

#[derive(Subcommand)]
enum Command {
    Watch(Box<watch::Watch>),
    #[command(hide = true)]
    Guard(watch::Guard),
    Monitor(monitor::MonitorArgs),
    Snapshot(snapshot::SnapshotArgs),
    Bisect(Box<bisect::Bisect>),
    Compare(compare::Compare),
    Sweep(sweep::Sweep),
    Plan(plan::PlanArgs),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    exit_code(match cli.command {
        None => cli.hunt.run(),
        Some(Command::Watch(command)) => command.run(),
        Some(Command::Guard(command)) => command.run(),
        Some(Command::Monitor(command)) => command.run(),
        Some(Command::Snapshot(command)) => command.run(),
        Some(Command::Bisect(command)) => command.run(),
        Some(Command::Compare(command)) => command.run(),
        Some(Command::Plan(command)) => command.run(),
        Some(Command::Sweep(command)) => command.run(),
    })
}
