//! The Helm chart, the compose file and the systemd unit. No test has Kubernetes, Docker or systemd to run them.

mod pods;

use std::process::Command;

use mq_harness::{
    ADMIN_KEY, Broker, assert_has, built, column, eventually, mq, private_address, run,
};
use serde_json::{Value, json};

use self::pods::Pods;
use crate::scripts::script;

const SUPPORT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/Support");

fn tool(variable: &str) -> Command {
    Command::new(std::env::var(variable).expect("run .ci/interop"))
}

/// `helm ARGS`, on the chart with these values beside those that it requires.
fn helm(args: &[&str], mut values: Value) -> mq_harness::Finished {
    (values["image"], values["adminKeySecret"]) =
        (json!({"repository": "example.com/mq"}), "admin".into());
    run(
        tool("MQ_TEST_HELM").args(args).args([&format!("{SUPPORT}/helm"), "--values", "-"]),
        values.to_string().as_bytes(),
    )
}

fn render(values: &Value) -> Vec<Value> {
    helm(&["lint", "--strict"], values.clone()).text();
    let yaml = helm(
        &["template", "mq", "--namespace", "shop", "--kube-version", "1.35.0"],
        values.clone(),
    )
    .bytes();
    serde_json::from_value(run(&mut script("yaml_to_json.py", "/dev/stdin"), &yaml).json()).unwrap()
}

fn find<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|it| it["kind"] == kind).unwrap()
}

#[test]
fn the_charts_pods_form_a_cluster_by_zones_and_serve_every_protocol_over_tls() {
    let objects = render(&json!({
        "replicas": 4, "tls": {"secret": "tls"}, "cluster": {"tlsSecret": "nodes"},
        "kafka": {"enabled": true}, "amqp": {"enabled": true}, "podServices": {"enabled": true},
        "monitoring": {"enabled": true, "keySecret": "admin"},
        "settings": {"data_shards": 2, "webhook_allow": ["a.example", "b.example"]},
    }));
    let mut pods = Pods::start(&objects);
    let status = || pods.cli(&["cluster", "status", "--json"]).json();
    eventually("all have joined", || status()["nodes"].as_array().unwrap().len() == 4);
    let mut racks = Vec::from_iter(
        status()["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!("{} {}", it["node_id"], it["rack"])),
    );
    racks.sort();
    assert_eq!(racks.join(" ").replace('"', ""), "mq-0 zone-0 mq-1 zone-1 mq-2 zone-2 mq-3 zone-0");

    pods.cli(&["stream", "create", "s"]).text();
    let kcat = |pods: &Pods, args: &[&str], input: &[u8]| {
        let settings = [
            "security.protocol=SASL_SSL",
            "sasl.mechanism=PLAIN",
            "sasl.username=any",
            &format!("sasl.password={ADMIN_KEY}"),
            &format!("ssl.ca.location={}", pods.ca),
        ];
        let mut command = pods.inside("kcat");
        command
            .args(["-b", &format!("{}:9092", pods.host(1))])
            .args(settings.iter().flat_map(|it| ["-X", it]));
        run(command.args(args), input).text()
    };
    assert_has(&kcat(&pods, &["-L"], b""), &["mq-3.mq-nodes.shop.svc.cluster.local:9092"]);
    kcat(&pods, &["-P", "-t", "s"], b"through Kafka\n");
    pods.restart(0);
    assert_eq!(pods.cli(&["read", "s", "--raw"]).text(), "through Kafka\n");
    let mut amqp = pods.inside("openssl");
    amqp.args([
        "s_client",
        "-verify_return_error",
        "-CAfile",
        &pods.ca,
        "-verify_hostname",
        &pods.host(2),
    ]);
    run(amqp.args(["-connect", &format!("{}:5671", pods.host(2))]), b"").text();

    let rules = run(
        Command::new("promtool").args(["check", "rules", "/dev/stdin"]),
        find(&objects, "PrometheusRule")["spec"].to_string().as_bytes(),
    );
    assert_has(&rules.text(), &["SUCCESS"]);
    let template = &find(&objects, "StatefulSet")["spec"]["template"];
    for service in objects.iter().filter(|it| it["kind"] == "Service") {
        let ports = column(&template["spec"]["containers"][0]["ports"], "name");
        assert_eq!(
            column(&service["spec"]["ports"], "targetPort").as_array().unwrap()[..],
            ports.as_array().unwrap()[..3]
        );
    }
    for kind in ["PodDisruptionBudget", "PodMonitor"] {
        let selector = find(&objects, kind)["spec"]["selector"]["matchLabels"].as_object().unwrap();
        assert!(selector.iter().all(|(name, it)| template["metadata"]["labels"][name] == *it));
    }
}

#[test]
fn the_chart_runs_one_node_and_refuses_unsafe_values() {
    let pods = Pods::start(&render(&json!({"tls": {"allowPlain": true}})));
    assert_has(&pods.cli(&["whoami"]).text(), &["admin"]);
    let tls = json!({"secret": "tls"});
    for (values, cause) in [
        (json!({}), "unencrypted"),
        (json!({"tls": tls, "replicas": 2}), "at least 3"),
        (json!({"tls": tls, "replicas": 3}), "cluster.tlsSecret"),
        (json!({"tls": tls, "replicas": 5}), "can't learn its zone"),
    ] {
        assert_has(&helm(&["template", "--kube-version", "1.34.0"], values).failure(1), &[cause]);
    }
}

#[test]
fn the_compose_file_is_valid_and_its_command_serves() {
    let (mut broker, host) = (Broker::stopped(&[]), private_address().ip().to_string());
    let mut compose = tool("MQ_TEST_COMPOSE");
    compose.args(["--file", &format!("{SUPPORT}/compose.yaml"), "config", "--format", "json"]);
    let service = run(compose.env("MQ_API_KEY", ADMIN_KEY), b"").json()["services"]["mq"].take();
    assert_eq!(
        column(&service["ports"], "host_ip"),
        json!(["127.0.0.1", "127.0.0.1", "127.0.0.1"])
    );
    let (key, data) = (broker.write("key", ADMIN_KEY), broker.data_dir.display().to_string());
    let here = |it: &Value| {
        it.as_str()
            .unwrap()
            .replace("0.0.0.0", &host)
            .replace("/run/secrets/admin-key", &key)
            .replace("/var/lib/mq", &data)
    };
    let mut serve = mq(&[]);
    serve.args(service["command"].as_array().unwrap().iter().map(here));
    broker.spawn(serve);
    let mut check = mq(&[]);
    check.args(service["healthcheck"]["test"].as_array().unwrap()[2..].iter().map(here));
    eventually("it is healthy", || {
        run(check.env("MQ_TARGET", format!("http://{host}:9101")), b"").code == Some(0)
    });
}

#[test]
fn systemd_accepts_the_unit() {
    let unit = include_str!("../../../Support/mq.service")
        .replace("/usr/local/bin/mq", built("mq").to_str().unwrap());
    let scratch = tempfile::tempdir().unwrap();
    std::fs::write(scratch.path().join("mq.service"), unit).unwrap();
    let verified = run(
        Command::new("systemd-analyze").arg("verify").arg(scratch.path().join("mq.service")),
        b"",
    );
    assert_eq!((verified.code, verified.stderr.as_str()), (Some(0), ""));
}
