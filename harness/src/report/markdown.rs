//! A summary to paste into a bug report.

use super::provenance::Provenance;
use super::result::Report;
use super::tables::Table;
use crate::printable::printable;

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        escaped.extend("\\`*_[]<>|&#~$@".contains(character).then_some('\\'));
        escaped.push(if character == '\n' { ' ' } else { character });
    }
    escaped
}

/// In a fence longer than any run of backticks inside.
fn fenced(text: &str) -> String {
    let fence =
        "`".repeat(text.split(|character| character != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}\n{text}\n{fence}")
}

fn table(table: &Table) -> String {
    let row = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let rule = (0..table.header.len()).map(|column| if column == 0 { "---" } else { "--:" }.into()).collect();
    let head = [row(table.header.iter().map(|name| escape(name)).collect()), row(rule)];
    let body = table.rows.iter().map(|cells| row(cells.iter().map(|cell| escape(cell)).collect()));
    format!("### {}\n\n{}", table.title, head.into_iter().chain(body).collect::<Vec<_>>().join("\n"))
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.map(|item| format!("- {item}")).collect::<Vec<_>>().join("\n")
}

impl Report {
    pub fn to_markdown(&self) -> String {
        let mut blocks = vec![format!("## {}: {}", self.verdict, escape(&self.headline()))];
        for account in self.accounts(false) {
            blocks.push(format!("**{}**: {}", account.name, escape(account.summary)));
            blocks.extend(
                Some(&account.place).filter(|place| !place.is_empty()).map(|place| fenced(&place.join("\n"))),
            );
            blocks.push(list(
                account
                    .holder
                    .iter()
                    .chain(&account.contents)
                    .chain(&account.details)
                    .map(|detail| escape(detail))
                    .chain([escape(account.advice)]),
            ));
            if !account.stack.is_empty() {
                let stack = fenced(&account.stack.join("\n"));
                blocks.push(format!("<details><summary>The whole stack</summary>\n\n{stack}\n\n</details>"));
            }
        }
        let facts = self
            .facts(false)
            .into_iter()
            .chain(self.notes.iter().map(|note| ("Note", note.clone())))
            .chain(self.origin());
        blocks.push("### Run".into());
        blocks.push(list(facts.map(|(label, text)| format!("**{label}:** {}", escape(&text)))));
        blocks.extend(self.provenance.command.as_deref().map(fenced));
        blocks.push("<details><summary>Where the memory is</summary>".into());
        blocks.extend(self.tables().iter().map(table));
        blocks.push("</details>".into());
        printable(&blocks.join("\n\n")) + "\n"
    }

    /// The provenance, for people.
    pub(super) fn origin(&self) -> Vec<(&'static str, String)> {
        let Provenance { version, date, cpu, cores, kernel, model_sha256, .. } = &self.provenance;
        let fixed = [
            ("Machine", format!("{cpu}; {cores} cores; Linux {kernel}")),
            ("Harness", format!("{version}, {date}")),
        ];
        fixed.into_iter().chain(model_sha256.clone().map(|hash| ("Model SHA-256", hash))).collect()
    }
}
