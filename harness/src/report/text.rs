//! The one-screen result.

use super::result::Report;
pub(crate) use super::tables::Table;
use crate::judge::Verdict;
use crate::printable::printable;
use crate::units::count;
use crate::verbose;

/// Findings that are shown in full.
const FINDINGS: usize = 3;
/// The lines of a place that a lesser finding gets: the location, its code and one library's.
const BRIEF_PLACE: usize = 3;
const CALLS: usize = 12;

impl Table {
    pub fn to_text(&self) -> String {
        let header: Vec<String> = self.header.iter().map(|name| name.to_string()).collect();
        let rows = || [&header].into_iter().chain(&self.rows);
        let width = |column: usize| rows().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..header.len()).map(width).collect();
        let cell = |(column, text): (usize, &String)| match (column, widths[column]) {
            (0, width) => format!("{text:width$}"),
            (_, width) => format!("  {text:>width$}"),
        };
        rows()
            .map(|row| row.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n")
            .collect()
    }
}

impl Report {
    pub fn to_text(&self) -> String {
        let mut lines = vec![format!("{}: {}", self.verdict, self.headline())];
        lines.extend(self.private.last_output.iter().map(|line| format!("  {line}")));
        let accounts = self.accounts(true);
        for (index, account) in accounts.iter().take(FINDINGS).enumerate() {
            // The headline is often the first finding's title already.
            if index > 0 || !lines[0].ends_with(account.summary) {
                lines.push(format!("\n{}: {}", account.name, account.summary));
            }
            let shown =
                if index == 0 || account.verdict != Verdict::Clean { usize::MAX } else { BRIEF_PLACE };
            lines.extend(account.place.iter().take(shown).map(|line| format!("    {line}")));
            lines.extend(account.holder.iter().map(|holder| format!("  {holder}")));
            lines.extend(account.contents.iter().map(|contents| format!("  {contents}")));
            lines.extend(account.details.iter().map(|detail| format!("  {detail}")));
            if accounts[..index].iter().all(|earlier| earlier.advice != account.advice) {
                lines.push(format!("  {}", account.advice));
            }
        }
        if let Some(rest) = accounts.get(FINDINGS..).filter(|rest| !rest.is_empty()) {
            let mut names: Vec<&str> = rest.iter().map(|account| account.name).collect();
            names.sort_unstable();
            names.dedup();
            lines.push(format!(
                "\nand {} ({}); --html or --markdown has all",
                count(rest.len() as u64, "more finding"),
                names.join(", ")
            ));
        }
        lines.extend(self.marked_calls(CALLS).map(|table| format!("\n{}", table.to_text().trim_end())));
        lines.push(String::new());
        lines.extend(self.facts(true).iter().map(|(label, text)| format!("{label:12}{text}")));
        lines.extend(self.notes.iter().map(|note| format!("{:12}{note}", "Note")));
        lines.extend(verbose::is_on().then(|| format!("\n{}", self.balance_table().to_text().trim_end())));
        printable(&lines.join("\n")) + "\n"
    }
}
