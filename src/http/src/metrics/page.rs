//! The Prometheus text format. Client libraries keep one registry for all viewers, which won't do here.

use std::{
    collections::BTreeMap,
    fmt::{Display, Write},
};

use mq_actors::Latencies;

pub type Labels<'a> = [(&'static str, &'a str)];

/// The lines of each family.
#[derive(Default)]
pub struct Page(BTreeMap<&'static str, String>);

impl Page {
    /// It is a counter if `name` ends in `_total`, and otherwise a gauge.
    pub fn add(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &Labels<'_>,
        value: impl Display,
    ) {
        let lines =
            self.family(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
        sample(lines, name, "", labels, value);
    }

    pub fn add_histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &Labels<'_>,
        latencies: &Latencies,
    ) {
        let (lines, mut count) = (self.family(name, help, "histogram"), 0);
        for (bound, at_most) in latencies.buckets() {
            sample(lines, name, "_bucket", &[labels, &[("le", &number(bound))]].concat(), at_most);
            count = at_most;
        }
        sample(lines, name, "_sum", labels, latencies.sum_seconds());
        sample(lines, name, "_count", labels, count);
    }

    fn family(&mut self, name: &'static str, help: &str, kind: &str) -> &mut String {
        self.0
            .entry(name)
            .or_insert_with(|| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"))
    }

    pub fn finish(self) -> String {
        self.0.into_values().collect()
    }
}

pub fn number(value: f64) -> String {
    if value.is_infinite() { "+Inf".to_owned() } else { value.to_string() }
}

fn sample(lines: &mut String, name: &str, suffix: &str, labels: &Labels<'_>, value: impl Display) {
    let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let labels: Vec<_> =
        labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escaped(text))).collect();
    let labels =
        if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
    let _ = writeln!(lines, "{name}{suffix}{labels} {value}");
}
