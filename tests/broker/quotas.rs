//! Quotas of tenants and principals.

use mq_client::{Client, ClientOptions, NewRecord, ProducerOptions};
use mq_harness::{ADMIN_KEY, Answer, Api, Broker, assert_has, eventually};
use serde_json::{Value, json};

/// Runs `test` with the quotas on the tenant, and again with them on the principal. Both are called `a`.
fn for_each_scope(test: impl Fn(&mut Broker, &Api, &str)) {
    for holder in ["tenants/a", "principals/a"] {
        let mut broker = Broker::with_keys(&[]);
        let app = broker.principal("a", "a", &["publish:*", "consume:*", "manage:*", "purge:*"]);
        app.create("s", json!({}));
        test(&mut broker, &app, holder);
    }
}

/// Gives the limit and the use.
#[track_caller]
fn refused(answer: &Answer, holder: &str, quota: &str) -> [u64; 2] {
    let scope = holder.trim_end_matches("s/a");
    assert_has(&answer.fails(429, "quota_exceeded"), &[quota, &format!("{scope} 'a'")]);
    let detail = &answer.is(429)["error"]["quota"];
    assert_eq!([&detail["name"], &detail["scope"]], [quota, scope]);
    ["limit", "used"].map(|field| detail[field].as_u64().unwrap())
}

fn batch(records: usize, bytes: usize) -> Value {
    json!({"records": vec![json!({"payload": "x".repeat(bytes)}); records]})
}

fn first_refusal(mut call: impl FnMut() -> Answer) -> Answer {
    (0..1000).map(|_| call()).find(|answer| answer.status >= 400).unwrap()
}

#[test]
fn a_rate_refuses_what_is_over_it_and_a_refusal_consumes_nothing() {
    for_each_scope(|broker, app, holder| {
        broker.set_quotas(holder, json!({"publish_records_per_second": 10, "publish_bytes_per_second": 1000, "requests_per_second": 2}));
        for _ in 0..2 {
            assert_eq!(
                refused(
                    &app.post("s/records/batch", batch(11, 1)),
                    holder,
                    "publish_records_per_second"
                ),
                [10, 0]
            );
            assert_eq!(
                refused(
                    &app.post("s/records/batch", batch(10, 101)),
                    holder,
                    "publish_bytes_per_second"
                ),
                [1000, 0]
            );
        }
        app.post("s/records/batch", batch(10, 100)).is(201);
        assert_eq!(refused(&first_refusal(|| app.get("s")), holder, "requests_per_second")[0], 2);
        broker.set_quotas(holder, json!({"publish_records_per_second": 1}));
        refused(
            &first_refusal(|| app.post("/v1/signals/x", "")),
            holder,
            "publish_records_per_second",
        );
        eventually("there is room again", || {
            app.post("s/records/batch", batch(1, 1)).status == 201
        });
        broker.set_quotas(holder, json!({}));
        app.post("s/records/batch", batch(1000, 100)).is(201);
        assert_eq!(app.get("s").is(200)["records"], 1011);
    });
}

#[test]
fn reading_is_cut_to_its_quota_and_a_tail_is_slowed_rather_than_ended() {
    for_each_scope(|broker, app, holder| {
        app.post("s/records/batch", batch(50, 1000)).is(201);
        let queue = app.subscribe("s", "q", json!({}));
        broker.set_quotas(holder, json!({"read_bytes_per_second": 10}));
        let tail = app.events(app.request("GET", "s/tail?start_offset=0"));
        eventually("the tail has overdrawn it", || app.get("s/records").status == 429);
        for answer in [
            app.get("s/records"),
            app.post("s/groups/g/poll", json!({"consumer_id": "c"})),
            queue.post("receive", json!({"consumer_id": "c"})),
        ] {
            refused(&answer, holder, "read_bytes_per_second");
            assert_ne!(answer.headers["retry-after"], "1");
        }
        broker.set_quotas(holder, json!({}));
        assert_eq!(tail.take(50).last().unwrap()["data"]["offset"], 49);
        broker.set_quotas(holder, json!({"read_bytes_per_second": 5500}));
        assert_eq!(app.get("s/records").is(200)["next_offset"], 5);
    });
}

#[test]
fn stored_bytes_hold_under_concurrency_and_a_restart_and_are_freed_by_a_delete() {
    for_each_scope(|broker, app, holder| {
        broker.set_quotas(holder, json!({"stored_bytes": 100_000}));
        let publish = || app.post("s/records/batch", batch(1, 10_000));
        std::thread::scope(|scope| {
            (0..8).for_each(|_| drop(scope.spawn(|| first_refusal(publish))))
        });
        let stored = app.get("s").is(200)["stored_bytes"].as_u64().unwrap();
        assert!((80_000..=100_000).contains(&stored), "{stored}");
        broker.crash_and_restart();
        assert_eq!(broker.get(&format!("/v1/{holder}")).is(200)["usage"]["stored_bytes"], stored);
        assert_eq!(
            refused(&app.post("s/records/batch", batch(1, 25_000)), holder, "stored_bytes"),
            [100_000, stored]
        );
        app.call("DELETE", "s", "").is(204);
        app.create("s", json!({}));
        app.post("s/records/batch", batch(1, 90_000)).is(201);
    });
}

#[test]
fn a_router_is_held_at_its_tenants_stored_bytes() {
    let broker = Broker::with_stream(json!({}));
    broker.create("copy", json!({}));
    broker.set_quotas("tenants/default", json!({"stored_bytes": 15_000}));
    broker.post("s/records/batch", batch(1, 10_000)).is(201);
    broker.call("PUT", "/v1/routers/r", json!({"source": "s", "unmatched": "copy"})).is(201);
    eventually("it is held", || broker.get("/v1/routers/r").text.contains("stored_bytes"));
    broker.set_quotas("tenants/default", json!({}));
    eventually("it goes on", || broker.get("copy").is(200)["records"] == 1);
}

#[test]
fn streams_groups_and_subscriptions_are_counted_as_they_are_created() {
    for_each_scope(|broker, app, holder| {
        broker.set_quotas(holder, json!({"streams": 2, "consumer_groups": 2}));
        app.create("t", json!({}));
        app.get("s/records?consumer_group=g").is(200);
        app.subscribe("t", "q", json!({}));
        broker.crash_and_restart();
        assert_eq!(refused(&app.call("PUT", "u", ""), holder, "streams"), [2, 2]);
        for answer in
            [app.get("s/records?consumer_group=h"), app.call("PUT", "s/subscriptions/r", "")]
        {
            assert_eq!(refused(&answer, holder, "consumer_groups"), [2, 2]);
        }
        ["t", "s/groups/g", "t/subscriptions/q"]
            .iter()
            .for_each(|path| drop(app.call("PUT", path, "").is(200)));
        broker.create("of-another-tenant", json!({}));
        app.call("DELETE", "t", "").is(204);
        app.create("u", json!({}));
        app.subscribe("u", "q", json!({}));
    });
}

#[test]
fn a_connection_counts_until_it_closes() {
    for_each_scope(|broker, app, holder| {
        broker.set_quotas(holder, json!({"connections": 2}));
        let second = app.afresh();
        let tail = second.events(second.request("GET", "s/tail"));
        assert_eq!(refused(&app.afresh().get("s"), holder, "connections"), [2, 2]);
        app.get("s").is(200);
        drop((tail, second));
        eventually("its seat is free", || app.afresh().get("s").status == 200);
    });
}

#[test]
fn no_quota_locks_out_the_administrator_or_another_tenant() {
    let broker = Broker::with_keys(&[]);
    let other = broker.principal("other", "other", &["manage:*"]);
    broker.set_quotas("tenants/default", json!({"requests_per_second": 0}));
    broker.call("PUT", "s", "").fails(429, "quota_exceeded");
    other.create("s", json!({}));
    broker.set_quotas("tenants/default", json!({}));
    broker.create("s", json!({}));
    assert_eq!(broker.metric("mq_quota_rejections_total"), 1);
}

#[test]
fn the_sdks_producer_fits_its_batches_to_a_quota_and_keeps_their_order() {
    let broker = Broker::with_keys(&[]);
    broker.create("s", json!({}));
    broker.set_quotas("tenants/default", json!({"publish_records_per_second": 200}));
    let publish = async {
        let client =
            Client::with_options(&broker.url, ClientOptions::default().api_key(ADMIN_KEY))?;
        let producer = client.producer("s", ProducerOptions::default());
        for number in 0..500 {
            drop(producer.send(NewRecord::json(&number).unwrap()).await);
        }
        producer.flush().await
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(publish)
        .unwrap();
    assert_eq!(broker.payloads("s"), (0..500).collect::<Value>());
}
