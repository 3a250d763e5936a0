//! The runbooks' own commands, against the local cluster script.

use mq_harness::{LocalCluster, follow_manual};

const RUNBOOKS: &str = include_str!("../../docs/runbooks.md");

#[test]
fn the_runbooks_give_their_signals_twice_over() {
    let cluster = LocalCluster::start(&["--with-site-b"]);
    for _ in 0..2 {
        follow_manual(
            RUNBOOKS,
            &[("MQ_TARGET", &cluster.at(0).url), ("SITE_B", &cluster.at(100).url)],
        );
    }
}

#[test]
fn every_alert_links_to_a_runbook_that_exists() {
    let anchors: Vec<_> = RUNBOOKS
        .lines()
        .filter_map(|line| line.strip_prefix("## "))
        .map(|title| title.to_lowercase().replace(' ', "-"))
        .collect();
    for rule in include_str!("../../Support/prometheus-rules.yml").split("- alert: ").skip(1) {
        let anchor = rule
            .split_once("runbook_url: \"docs/runbooks.md#")
            .and_then(|(_, rest)| rest.split('"').next());
        assert!(anchors.iter().any(|it| Some(it.as_str()) == anchor), "{rule}");
    }
}
