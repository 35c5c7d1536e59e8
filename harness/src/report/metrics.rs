//! A monitor's report in Prometheus's text format. Labels have only names from the program's code.

use std::collections::BTreeMap;

use super::result::Report;
use crate::judge::{Kind, Verdict};

#[derive(Default)]
struct Page(String);

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{{{}}}", pairs.map(|(name, value)| format!("{name}=\"{}\"", escape(value))).join(","))
}

impl Page {
    /// Values with the same labels are added up, since Prometheus refuses a repeat.
    fn family(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (String, u64)>) {
        let mut sums = BTreeMap::<String, u64>::new();
        values.into_iter().for_each(|(labels, value)| *sums.entry(labels).or_default() += value);
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP harness_{name} {help}\n# TYPE harness_{name} {kind}\n");
        self.0.extend(sums.into_iter().map(|(labels, value)| format!("harness_{name}{labels} {value}\n")));
    }

    fn single(&mut self, name: &str, help: &str, value: Option<u64>) {
        self.family(name, help, value.map(|value| (String::new(), value)));
    }
}

impl Report {
    pub(crate) fn to_metrics(&self) -> String {
        let mut page = Page::default();
        let verdicts = Verdict::ALL
            .iter()
            .map(|verdict| (labels([("verdict", verdict.name())]), u64::from(*verdict == self.verdict)));
        page.family("verdict", "1 for the verdict so far.", verdicts);
        let entries = Kind::ALL
            .iter()
            .map(|kind| (*kind, 0))
            .chain(self.balance.iter().map(|entry| (entry.kind, entry.bytes)));
        page.family(
            "balance_bytes",
            "Resident memory by kind.",
            entries.map(|(kind, bytes)| (labels([("kind", kind.name())]), bytes)),
        );

        let findings = self.findings.iter().chain(&self.undecided).map(|finding| {
            let holder = finding.held_by.iter().flatten().next().map_or("", String::as_str);
            let location = finding.location.as_ref().or(finding.object.as_ref()).map_or("", String::as_str);
            let cause = finding.cause.map_or("undecided", |cause| cause.name());
            (
                labels([
                    ("verdict", finding.verdict().name()),
                    ("cause", cause),
                    ("location", location),
                    ("holder", holder),
                ]),
                finding,
            )
        });
        let rates = findings.clone().map(|(labels, finding)| (labels, finding.bytes_per.unwrap_or(0)));
        page.family("finding_bytes_per_second", "How fast each finding grows.", rates);
        let lengths = findings.filter_map(|(labels, finding)| Some((labels, finding.entries?)));
        page.family("finding_entries", "The length of each finding's holder.", lengths);

        if let Some(monitor) = &self.monitor {
            page.single("limit_bytes", "The limit on memory.", monitor.limit_bytes);
            page.single("left_bytes", "The memory that is left under the limit.", monitor.left_bytes);
            page.single(
                "time_left_seconds",
                "When the limit will be reached. It is absent unless memory rises steadily.",
                monitor.seconds_until_limit,
            );
            let kinds = monitor.cgroup.iter().flat_map(|cgroup| cgroup.kinds());
            page.family(
                "cgroup_bytes",
                "What the cgroup is charged for.",
                kinds.map(|(kind, bytes)| (labels([("kind", kind)]), bytes)),
            );
            page.single(
                "oom_kills_total",
                "Processes that the OOM killer has killed in the cgroup.",
                monitor.cgroup.map(|cgroup| cgroup.oom_kills),
            );
            page.single("looks_total", "How often the tracer has been attached.", Some(monitor.looks.into()));
        }
        let date = humantime::parse_rfc3339(&self.provenance.date)
            .ok()
            .and_then(|date| date.duration_since(std::time::UNIX_EPOCH).ok());
        page.single(
            "report_timestamp_seconds",
            "When these figures were worked out.",
            date.map(|date| date.as_secs()),
        );
        page.0
    }
}
