//! One offline page. The template escapes everything that goes into it, and has no script.

use minijinja::value::Serde;
use minijinja::{Environment, context};

use super::chart::Chart;
use super::flame::Node;
use super::result::Report;
use super::run::Run;
use super::stacked_chart::StackedChart;

impl Report {
    pub fn to_html(&self) -> String {
        // Besides the load that was asked for, only the runs in which something was found are drawn.
        let found = |name: &str| {
            self.findings.iter().chain(&self.undecided).any(|f| f.workload.as_deref() == Some(name))
        };
        let is_drawn = |(index, run): &(usize, &Run)| {
            *index == 0 || run.workload.as_ref().is_some_and(|w| found(w.pattern.name()))
        };
        let plots = self.runs.iter().enumerate().filter(is_drawn);
        let plots: Vec<_> = plots
            .map(|(_, run)| {
                (run.workload.as_ref().map(ToString::to_string), run.has_calls(), Chart::all(run))
            })
            .collect();
        let page = context! {
            verdict => self.verdict.name(),
            headline => self.headline(),
            accounts => Serde(self.accounts(false)),
            facts => Serde(self.facts(false)),
            notes => Serde(&self.notes),
            balance => Serde(StackedChart::of(&self.balance_history)),
            plots => Serde(plots),
            flame => Serde(Node::of(self.findings.iter().chain(&self.undecided))),
            tables => Serde(self.tables()),
            command => self.provenance.command.as_deref(),
            origin => Serde(self.origin()),
        };
        Environment::new()
            .render_named_str("report.html", include_str!("report.html"), page)
            .expect("a valid template")
    }
}
