//! Prometheus metrics, and the alert rules and dashboard that use them.

use mq_harness::{Api, Authority, Broker, assert_has};
use serde_json::json;

fn use_everything(api: &Api) {
    api.create("s", json!({}));
    api.fill("s", 0, 0..10);
    api.publish("s", json!({"payload": 1, "delay_ms": 600_000})).is(201);
    api.post("s/groups/g/commit", json!({"next_offset": 4})).is(200);
    let queue = api.subscribe("s", "q", json!({}));
    let held = queue.receive(5);
    queue.settle("ack", &held[0]);
    queue.settle("reject", &held[1]);
    api.subscribe("s", "idle", json!({}));
    api.create_all(&["a", "b"]);
    api.define("taps/t", json!({"stream": "a", "to_stream": "b"}));
    api.define("detours/d", json!({"stream": "a", "steps": [{"log": {}}]}));
    api.define("proxies/p", json!({"request_stream": "a", "service_stream": "b"}));
    api.post("/v1/replays", json!({"stream": "a", "to_stream": "b"})).is(201);
    api.define("probes/p", json!({"stream": "b", "deadline_ms": 25_000}));
    api.until("probes/p", "status", "ok");
    api.define("schedules/t", json!({"stream": "b", "cron": "@yearly"}));
    api.call("PUT", "/v1/routers/r", json!({"source": "s", "unmatched": "absent"})).is(201);
}

#[test]
fn the_figures_are_those_of_the_queues_and_groups() {
    let broker = Broker::start();
    use_everything(&broker);
    let (text, stream) = (broker.get("/metrics").text, r#"tenant="default",stream="s""#);
    for (name, rest, value) in [
        ("mq_stream_records_total", "", 11),
        ("mq_consumer_lag", r#",group="g""#, 7),
        ("mq_queue_depth", r#",subscription="q""#, 5),
        ("mq_queue_delayed", r#",subscription="q""#, 1),
        ("mq_in_flight", r#",subscription="q""#, 3),
        ("mq_dead_letters", r#",subscription="q""#, 1),
        ("mq_queue_without_consumer", r#",subscription="q""#, 0),
        ("mq_queue_without_consumer", r#",subscription="idle""#, 1),
    ] {
        assert_has(&text, &[&format!("\n{name}{{{stream}{rest}}} {value}\n")]);
    }
    assert_has(
        &text,
        &[r#"mq_request_duration_seconds_bucket{action="records.publish",le="+Inf"} 1"#],
    );
    assert!(
        [
            "process_open_fds",
            "process_resident_memory_bytes",
            "mq_connections",
            "mq_log_sync_seconds_count"
        ]
        .iter()
        .all(|name| broker.metric(name) > 0)
    );
}

#[test]
fn an_observer_sees_what_its_grants_cover() {
    let broker = Broker::with_keys(&[]);
    let narrow = broker.principal("default", "narrow", &["observe:one"]);
    let (local, foreign) = (
        broker.principal("default", "local", &["observe:*"]),
        broker.principal("a", "foreign", &["observe:*"]),
    );
    let scraper = broker.principal("default", "scraper", &[]);
    broker.cli(&["principal", "update", "scraper", "--grant", "observe:*/*"]).text();
    for (tenant, stream) in [("default", "one"), ("default", "two"), ("a", "three")] {
        broker.with_header("x-tenant", tenant).create(stream, json!({}));
    }
    let seen = |api: &Api| {
        ["\"one\"", "\"two\"", "\"three\"", "mq_disk_free_bytes"]
            .map(|part| u8::from(api.get("/metrics").text.contains(part)))
    };
    assert_eq!(
        [&narrow, &local, &foreign, &scraper].map(seen),
        [[1, 0, 0, 0], [1, 1, 0, 1], [0, 0, 1, 0], [1, 1, 1, 1]]
    );
    scraper.with_header("x-tenant", "a").get("three").fails(403, "forbidden");
}

#[test]
fn neither_streams_nor_strange_requests_add_series_without_bound() {
    let broker = Broker::with(&["--metrics-limit", "3"]);
    let lines_after = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            broker.create(&format!("s{number}"), json!({}));
            broker.get(&format!("absent{number}/records")).fails(404, "stream_not_found");
            broker.get(&format!("/no/route/{number}")).fails(404, "route_not_found");
            broker.get("/metrics");
        }
        broker.get("/metrics").text.lines().count()
    };
    assert_eq!(lines_after(0..5), lines_after(5..20));
    assert_eq!(broker.metric("mq_unlisted"), 17);
}

#[test]
fn the_rules_the_dashboard_and_the_manual_name_only_metrics_that_exist() {
    let (hook, mqtt) = (mq_harness::Hook::start(|_| None), mq_harness::Mqtt::start());
    let flags = [
        "--self-probe-interval",
        "1h",
        "--webhook-allow",
        "127.0.0.1",
        "--mqtt-allow",
        "127.0.0.1",
    ];
    let mut broker = Broker::guarded("api-key", &flags);
    broker.use_tls(&Authority::new("ca"));
    broker.launch();
    use_everything(&broker);
    broker.subscribe("a", "push", json!({"push": {"url": hook.url()}}));
    broker.define("bridges/b", mqtt.bridge(json!({"from_stream": "a"})));
    broker.set_quotas("tenants/default", json!({"streams": 9}));
    let site = Broker::with(&["--site", "b"]);
    broker.define(
        "replication/bindings/b",
        json!({"stream": "s", "target_site": "b", "target_url": site.url}),
    );
    broker.until("replication/bindings/b", "lag_records", 0);
    // This keeps an erasure unfinished.
    broker.steer("pause", "replication:b");
    broker.post("s/erasures", json!({"key": "k"})).is(202);
    let scraped =
        broker.get("/metrics").text + &mq_harness::Cluster::start(1, &[])[0].get("/metrics").text;
    for text in [
        include_str!("../../Support/prometheus-rules.yml"),
        include_str!("../../Support/grafana-dashboard.json"),
        include_str!("../../docs/monitoring.md"),
    ] {
        let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        let names: Vec<_> =
            words.filter(|word| word.starts_with("mq_") || word.starts_with("process_")).collect();
        assert!(names.len() > 10);
        for name in names {
            assert!(
                scraped.lines().any(|line| line.split([' ', '{']).take(3).any(|word| word == name)),
                "there is no {name}"
            );
        }
    }
}
