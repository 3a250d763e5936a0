//! The dashboard's queries, in a real Prometheus that scrapes a cluster.

use std::process::{Child, Command, Stdio};

use mq_harness::{Api, Cluster, eventually, private_address};
use serde_json::{Value, json};

const DASHBOARD: &str = include_str!("../../Support/grafana-dashboard.json");
const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/Support/prometheus-rules.yml");

struct Prometheus(Child, Api);

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Prometheus {
    fn scraping(cluster: &Cluster) -> Self {
        let targets = [0, 1, 2].map(|it| cluster[it].address.to_string());
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
            "rule_files": [RULES],
            "scrape_configs": [{"job_name": "mq", "static_configs": [{"targets": targets}]}],
        });
        let (address, mut command) = (private_address(), Command::new("prometheus"));
        command.arg(format!(
            "--config.file={}",
            cluster[0].write("prometheus.yml", config.to_string())
        ));
        command.arg("--storage.tsdb.path").arg(cluster[0].scratch.path().join("prometheus"));
        command.arg(format!("--web.listen-address={address}")).stderr(Stdio::null());
        let prometheus = Self(command.spawn().unwrap(), Api::new(format!("http://{address}")));
        let is_ready = || {
            prometheus.1.request("GET", "/-/ready").send().is_ok_and(|it| it.status().is_success())
        };
        eventually("Prometheus is ready", is_ready);
        prometheus
    }

    fn query(&self, query: &str) -> Vec<Value> {
        let query = query
            .replace("$__rate_interval", "1m")
            .replace("$instance", ".*")
            .replace("$tenant", ".*");
        let path = String::from_iter(query.bytes().map(|it| format!("%{it:02X}")));
        let mut answer = self.1.get(&format!("/api/v1/query?query={path}")).is(200);
        serde_json::from_value(answer["data"]["result"].take()).unwrap()
    }
}

#[test]
fn every_panel_shows_something_and_counts_a_queue_once_for_all_nodes() {
    let cluster = Cluster::start(3, &[]);
    let (node, prometheus) = (&cluster[0], Prometheus::scraping(&cluster));
    node.create("s", json!({}));
    node.subscribe("s", "q", json!({}));
    node.get("s/records?consumer_group=g").is(200);
    node.define(
        "routers/r",
        json!({"source": "s", "rules": [{"filter": {"key": "k"}, "to": "t"}]}),
    );
    node.set_quotas("tenants/default", json!({"streams": 1}));

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        let (title, query) =
            (panel["title"].as_str().unwrap(), panel["targets"][0]["expr"].as_str().unwrap());
        // Whether the disk is filling is up to the rest of the machine.
        let query = query.trim_end_matches(" < Inf");
        eventually(title, || {
            node.fill("s", 0, [1]);
            node.get("s/records").is(200);
            node.call("PUT", "other", json!({})).fails(429, "quota_exceeded");
            !prometheus.query(query).is_empty()
        });
        if title == "Queue depth" {
            assert_eq!(prometheus.query(query).len(), 1);
        }
        if title == "Queues without a consumer" {
            eventually("it is counted", || prometheus.query(query)[0]["value"][1] != "0");
            assert_eq!(prometheus.query(query)[0]["value"][1], "1");
        }
    }
    for variable in &dashboard["templating"]["list"].as_array().unwrap()[1..] {
        let asked = variable["query"]
            .as_str()
            .unwrap()
            .trim_start_matches("label_values(")
            .trim_end_matches(')');
        let (metric, label) = asked.split_once(", ").unwrap();
        assert!(prometheus.query(metric)[0]["metric"][label].is_string());
    }
    eventually("every rule has been worked out", || {
        let rules = prometheus.1.get("/api/v1/rules").is(200)["data"]["groups"][0]["rules"].take();
        rules.as_array().unwrap().iter().all(|it| it["health"] == "ok")
    });
}
