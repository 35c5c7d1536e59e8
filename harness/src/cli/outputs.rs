//! The report options, and writing the reports.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use plateau_cli::shared::{output, write_json};
use plateau_models::OutputFile;

use super::command::command_line;
use crate::report::Report;

#[derive(Args)]
#[command(next_help_heading = "Reports (- is standard output)")]
pub struct ReportArgs {
    /// Everything, for programs and for `harness compare`
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// One offline page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// A summary to paste into a bug report
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Leave the samples of each call out of the JSON, as for a baseline
    #[arg(long)]
    no_series: bool,
    /// What was judged, to replay in the judge's tests
    #[arg(long, value_name = "FILE", hide = true)]
    evidence: Option<PathBuf>,
}

pub struct Outputs {
    files: [Option<OutputFile>; 4],
    no_series: bool,
}

impl ReportArgs {
    /// Finds an unwritable path before the run.
    pub fn check(&self, inputs: impl IntoIterator<Item = PathBuf>) -> Result<Outputs> {
        let paths: Vec<_> =
            [&self.json, &self.html, &self.markdown, &self.evidence].into_iter().flatten().collect();
        let repeated = paths.iter().enumerate().find(|(index, path)| paths[..*index].contains(path));
        ensure!(
            repeated.is_none(),
            "two reports cannot both go to {}",
            repeated.map_or("".as_ref(), |found| found.1.as_path()).display()
        );
        let inputs = Vec::from_iter(inputs);
        Ok(Outputs {
            files: [
                output(&self.json, &inputs)?,
                output(&self.html, &inputs)?,
                output(&self.markdown, &inputs)?,
                output(&self.evidence, &inputs)?,
            ],
            no_series: self.no_series,
        })
    }
}

impl Outputs {
    /// Tries every report, so that one full disk does not lose the others.
    pub fn write(&self, mut report: Report) -> Result<ExitCode> {
        report.provenance.command = Some(command_line());
        let [json, html, markdown, evidence] = &self.files;
        let text = |file: &Option<OutputFile>, render: fn(&Report) -> String| {
            file.as_ref().map_or(Ok(()), |file| file.write(|out| out.write_all(render(&report).as_bytes())))
        };
        let pages = [text(html, Report::to_html), text(markdown, Report::to_markdown)];
        let shown = match self.files.iter().flatten().any(OutputFile::is_stdout) {
            true => Ok(()),
            false => io::stdout().write_all(report.to_text().as_bytes()),
        };
        if self.no_series {
            report.drop_series();
        }
        json.as_ref().map_or(Ok(()), |file| write_json(file, &report))?;
        evidence.as_ref().map_or(Ok(()), |file| write_json(file, &report.recording.as_deref()))?;
        pages.into_iter().collect::<Result<(), _>>()?;
        // The verdict is still the exit status when a reader such as `head` has gone.
        shown.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
        Ok(ExitCode::from(report.exit_code()))
    }
}
