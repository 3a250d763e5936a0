//! Prometheus's own checks of the metrics and the alert rules.

use std::process::Command;

use mq_harness::{Broker, run};
use serde_json::json;

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/Support/prometheus-rules.yml");

fn promtool(args: &[&str], input: &str) {
    let finished = run(Command::new("promtool").args(args), input.as_bytes());
    assert_eq!(finished.code, Some(0), "{}{}", finished.stdout.escape_ascii(), finished.stderr);
}

#[test]
fn promtool_accepts_the_metrics_and_alerts_fire_on_them() {
    let broker = Broker::with_stream(json!({"retention": {"max_bytes": 10_000}}));
    broker.fill("s", 0, ["x".repeat(6000)]);
    broker.subscribe("s", "q", json!({}));
    broker.get("s/records?consumer_group=g").is(200);
    broker
        .call(
            "PUT",
            "/v1/routers/r",
            json!({"source": "s", "rules": [{"filter": {"key": "k"}, "to": "t"}]}),
        )
        .is(201);
    broker.set_quotas("tenants/default", json!({"streams": 5}));
    let scraped = broker.get("/metrics").text;
    promtool(&["check", "metrics"], &scraped);
    promtool(&["check", "rules", RULES], "");

    let samples = scraped
        .lines()
        .filter(|line| line.starts_with("mq_queue") || line.contains("holder=\"subscription"))
        .filter_map(|line| line.rsplit_once(' '));
    let series: Vec<_> = samples
        .map(|(series, value)| json!({"series": series, "values": format!("{value}+0x20")}))
        .collect();
    let alert = json!({
        "exp_labels": {"severity": "warning", "tenant": "default", "stream": "s", "subscription": "q"},
        "exp_annotations": {"summary": "Records wait in s/q, and nobody asks for them.", "runbook_url": "docs/runbooks.md#metrics"},
    });
    let held = json!({
        "exp_labels": {"severity": "warning", "tenant": "default", "stream": "s", "holder": "subscription:s/q"},
        "exp_annotations": {"runbook_url": "docs/runbooks.md#held-records",
            "summary": "subscription:s/q holds over half of the size limit of s, at which publishers are refused."},
    });
    let expected = json!([
        {"eval_time": "15m", "alertname": "MqQueueWithoutConsumer", "exp_alerts": [alert]},
        {"eval_time": "15m", "alertname": "MqRecordsHeld", "exp_alerts": [held]},
    ]);
    let test = json!({"rule_files": [RULES], "tests": [{"interval": "1m", "input_series": series, "alert_rule_test": expected}]});
    promtool(&["test", "rules", &broker.write("test.yml", test.to_string())], "");
}
