//! The `plateau` program.

mod bench;
mod llama_flags;
mod run;
mod sampling;
mod score;
mod serve;
pub mod shared;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use plateau_models::{OutputFile, Source, Specials, read_text};
use shared::{ModelArg, exit_code, write_json};

/// A continuous-batching Llama engine whose memory is fixed once it has started.
#[derive(Parser)]
#[command(name = "plateau", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Run>),
    Serve(Box<serve::Serve>),
    Bench(bench::Bench),
    Score(score::Score),
    Tokenize(Tokenize),
    Convert(Convert),
}

/// Print a text's token ids as a JSON array
#[derive(Args)]
struct Tokenize {
    #[command(flatten)]
    model: ModelArg,
    /// The text
    #[arg(long, short)]
    file: PathBuf,
    /// Do not start with the BOS token, even if the model wants one
    #[arg(long)]
    no_bos: bool,
    /// Treat the spellings of control tokens as plain text
    #[arg(long)]
    no_parse_special: bool,
}

impl Tokenize {
    fn run(self) -> Result<()> {
        let text = read_text(&self.file)?;
        let specials = if self.no_parse_special { Specials::AsText } else { Specials::Parse };
        let tokens = self.model.model.tokenizer()?.encode(&text, !self.no_bos, specials);
        write_json(&OutputFile::check("-".as_ref(), &[])?, &tokens)
    }
}

/// Write a safetensors or synthetic model as a GGUF file: q8_0, or f16 for an encoder
#[derive(Args)]
struct Convert {
    /// A folder of safetensors, hf:OWNER/REPO or synthetic:NAME
    source: Source,
    /// The file to write
    #[arg(long, short)]
    out: PathBuf,
}

pub fn main(heap: plateau_server::Heap) -> ExitCode {
    exit_code(execute(heap).map(|()| ExitCode::SUCCESS))
}

fn execute(heap: plateau_server::Heap) -> Result<()> {
    match Cli::parse_from(llama_flags::translate(std::env::args_os().collect(), std::env::vars_os())?).command
    {
        Command::Run(command) => command.run(),
        Command::Serve(command) => command.run(heap),
        Command::Bench(command) => command.run(),
        Command::Score(command) => command.run(),
        Command::Tokenize(command) => command.run(),
        Command::Convert(Convert { source, out }) => {
            OutputFile::check(&out, &source.files()).and_then(|out| source.convert(&out)).map_err(Into::into)
        }
    }
}
