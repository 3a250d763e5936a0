//! Site replication: shipping, steering, refusing and failing over.

use mq_harness::{
    Api, Authority, Broker, Workload, assert_has, column, eventually, payloads_of, run,
};
use serde_json::{Value, json};

const BINDING: &str = "replication/bindings/b";

fn sites() -> (Broker, Broker) {
    (Broker::with(&["--site", "a"]), Broker::with(&["--site", "b"]))
}

fn bind(source: &Api, target: &Api, stream: &str) {
    source.define(BINDING, json!({"stream": stream, "target_site": "b", "target_url": target.url}));
}

fn poll(source: &Api) -> Value {
    source.post("/v1/replication/workers/poll", "").is(200)["workers"][0].take()
}

/// Polls until nothing is left to ship, and once more for the positions.
fn catch_up(source: &Api) {
    eventually("it has caught up", || {
        let worker = poll(source);
        worker["state"] == "running" && worker["lag_records"] == 0
    });
    poll(source);
}

#[track_caller]
fn assert_fails(source: &Api, state: &str, code: &str, remedy: &str) {
    let worker = poll(source);
    assert_eq!(
        (&worker["state"], &worker["last_error"]["code"]),
        (&json!(state), &json!(code)),
        "{worker}"
    );
    assert_eq!(worker["lag_records"].is_null(), state == "conflict");
    assert_has(worker["last_error"]["message"].as_str().unwrap(), &[remedy]);
}

#[test]
fn a_replica_has_each_record_at_its_offset_across_the_gaps_of_compaction_and_purges() {
    let (source, target) = sites();
    source.create("s", json!({"cleanup": "compact", "partitions": 2}));
    source.publish_all("s", (0..400).map(|it| json!({"key": (it * 7 % 90).to_string(), "payload": {"n": it}, "headers": {"h": "v"}, "priority": it % 10})));
    source.post("s/compact", "").is(200);
    source
        .command_with(
            "purge",
            "stream:s",
            json!({"confirm": "stream:s", "reason": "r", "before_offset": 170}),
        )
        .is(200);
    // A compacted stream with keys can't grow.
    source.call("PATCH", "s", json!({"cleanup": "delete"})).is(200);
    bind(&source, &target, "s");
    source.call("PATCH", "s", json!({"partitions": 3})).is(200);
    source
        .publish(
            "s",
            json!({"key": "new", "payload_base64": "AAEC", "message_id": "m", "partition": 2}),
        )
        .is(201);
    catch_up(&source);

    (0..3).for_each(|partition| {
        assert_eq!(target.read_all("s", partition).0, source.read_all("s", partition).0)
    });
    assert_eq!(
        (target.steps("m"), &target.get("s").is(200)["replica_of"]),
        ("published replicated".to_owned(), &json!("a"))
    );
    assert_has(
        &target.publish("s", json!({"key": "k", "payload": 1})).fails(409, "replica_read_only"),
        &["promote"],
    );
    let status = source.show("replication/status");
    assert_eq!(
        column(&status["checkpoints"], "next_offset"),
        target.show("replication/status")["targets"][0]["end_offsets"]
    );
    assert_eq!(
        (source.metric("mq_replication_lag_records"), source.metric("mq_replication_failing")),
        (0, 0)
    );

    target.call("DELETE", "s", "").is(204);
    eventually("it is copied anew", || {
        target.get("s").status == 200
            && target.get("s").is(200)["records"] == source.get("s").is(200)["records"]
    });
}

#[test]
fn a_pause_lasts_through_a_restart_and_status_gives_the_lag_and_the_last_error() {
    let (mut source, mut target) = sites();
    source.create("s", json!({}));
    let worker =
        json!({"stream": "s", "source_site": "a", "target_site": "b", "reason": "maintenance"});
    source.post("/v1/replication/workers/poll", "").fails(409, "replication_not_configured");
    source
        .post("/v1/replication/workers/pause", &worker)
        .fails(404, "replication_worker_not_found");
    source
        .cli(&[
            "replication",
            "bind",
            "b",
            "--stream",
            "s",
            "--target-site",
            "b",
            "--target-url",
            &target.url,
        ])
        .text();
    catch_up(&source);
    source.post("/v1/replication/workers/pause", &worker).is(200);
    source.fill("s", 0, 0..5);
    source.crash_and_restart();
    source.set_clock_minutes(1);
    let paused = poll(&source);
    assert_eq!(
        (&paused["state"], &paused["lag_records"], target.payloads("s")),
        (&json!("paused"), &json!(5), json!([]))
    );
    assert!(paused["lag_seconds"].as_f64() >= Some(60.0));
    assert_has(
        &json!(source.audit("log=changes")).to_string(),
        &["binding.put", "replication.pause", "maintenance"],
    );

    target.kill();
    source.cli(&["replication", "resume", "s"]).text();
    assert_fails(&source, "retrying", "unreachable", "cannot reach");
    assert_has(
        &source.cli(&["replication", "status"]).text(),
        &["a → b", "retrying", "5 records", "cannot reach"],
    );
    target.launch();
    source.until(BINDING, "lag_records", 0);
    source.inject("panic/replication:b", "");
    eventually("its actor has been restarted", || source.actor_restarts() == 1);
    source.crash_at("after-shipment", ("POST", "s/records", json!({"payload": 5})));
    eventually("it goes on", || {
        source.show(BINDING)["state"] == "running"
            && target.payloads("s") == json!([0, 1, 2, 3, 4, 5])
    });
}

#[test]
fn a_repeated_shipment_is_no_conflict_where_a_worker_has_moved_the_replicas_time_on() {
    let (mut source, target) = sites();
    source.create("s", json!({}));
    source.publish("s", json!({"payload": 0, "delay_ms": 60_000})).is(201);
    bind(&source, &target, "s");
    catch_up(&source);
    target.set_clock_minutes(2);
    assert_eq!(payloads_of(&target.subscribe("s", "local", json!({})).wait()), json!([0]));

    source.crash_at("after-shipment", ("POST", "s/records", json!({"payload": 1})));
    source.fill("s", 0, [2]);
    assert_eq!(poll(&source)["last_error"], Value::Null);
    catch_up(&source);
    assert_eq!(target.payloads("s"), json!([0, 1, 2]));
}

#[test]
fn a_bandwidth_limit_holds_records_back_until_it_is_lifted() {
    let (source, target) = sites();
    source.create("s", json!({}));
    source.fill("s", 0, vec!["x".repeat(1000); 50]);
    source.define(BINDING, json!({"stream": "s", "target_site": "b", "target_url": target.url, "max_bytes_per_second": 10}));
    assert_eq!([(); 3].map(|()| poll(&source)["lag_records"].take()), [49, 49, 49]);
    bind(&source, &target, "s");
    source.until(BINDING, "lag_records", 0);
}

#[test]
fn each_of_the_five_refusals_is_distinct_and_says_what_to_do() {
    let (source, target) = sites();
    [&source, &target].iter().for_each(|site| drop(site.create("s", json!({}))));
    source.fill("s", 0, ["one"]);
    bind(&source, &target, "s");
    assert_fails(&source, "conflict", "stream_mismatch", "of its own");
    target.call("DELETE", "s", "").is(204);
    catch_up(&source);

    target.call("PATCH", "s", json!({"cleanup": "compact"})).is(200);
    assert_fails(&source, "conflict", "policy_mismatch", "PATCH");
    target.call("PATCH", "s", json!({"cleanup": "delete", "max_record_bytes": 5})).is(200);
    source.fill("s", 0, ["too long"]);
    assert_fails(&source, "retrying", "payload_too_large", "raise that at the target");
    target.call("PATCH", "s", json!({"max_record_bytes": 100})).is(200);
    catch_up(&source);

    let apply = |start_offset: u64, body: &str, checksum: u32| {
        let batch = json!({"base_offset": start_offset, "span": 1, "timestamp": "2030-01-01T00:00:00Z", "body_base64": body, "checksum": checksum});
        let partitions =
            json!([{"partition": 0, "start_offset": start_offset, "batches": [batch]}]);
        target.post("/v1/replication/target/apply", json!({"stream": "own", "source_id": "01", "source_site": "c", "target_site": "b", "partitions": partitions}))
    };
    // The text "a", the text "b", and JSON that is not valid.
    let [a, b, broken] =
        [("AAABAWE=", 0xe44e_fda5), ("AAABAWI=", 0x7d47_ac1f), ("AAACAXs=", 0x1b6a_ba86)];
    assert_has(&apply(3, a.0, a.1).fails(409, "gap"), &["again from 0"]);
    (0..2).for_each(|_| assert_eq!(apply(0, a.0, a.1).is(200)["end_offsets"], json!([1])));
    assert_has(&apply(0, b.0, b.1).fails(409, "duplicate_conflict"), &["offset 0", "promote"]);
    [(broken.0, broken.1), (b.0, a.1), ("*", 0)]
        .iter()
        .for_each(|it| drop(apply(1, it.0, it.1).fails(400, "invalid_request")));
    assert_eq!(target.payloads("own"), json!(["a"]));
}

#[test]
fn a_source_that_is_made_again_or_restored_is_a_conflict_and_never_lag_0() {
    let (mut source, target) = sites();
    source.create("s", json!({}));
    bind(&source, &target, "s");
    let backup = source.scratch.path().join("backup").display().to_string();
    source.cli(&["backup", "create", &backup]).text();
    source.fill("s", 0, ["first"]);
    catch_up(&source);

    source.call("DELETE", "s", "").is(204);
    assert_fails(&source, "conflict", "source_missing", "create it");
    source.create("s", json!({}));
    assert_eq!(source.show(BINDING)["lag_records"], Value::Null);
    assert_fails(&source, "conflict", "stream_mismatch", "deleted and made again");

    source.kill();
    source.data_dir = source.scratch.path().join("restored");
    run(mq_harness::mq(&["storage", "restore", &backup, "--data-dir"]).arg(&source.data_dir), b"")
        .text();
    source.launch();
    assert_eq!(poll(&source)["state"], "paused");
    source.steer("resume", "replication:b");
    assert_fails(&source, "conflict", "duplicate_conflict", "restored");
    source.fill("s", 0, ["other", "later"]);
    assert_fails(&source, "conflict", "duplicate_conflict", "another record at offset 0");
    assert_eq!(target.payloads("s"), json!(["first"]));
}

#[test]
fn loops_are_refused_and_a_chain_is_not() {
    let ((source, target), third) = (sites(), Broker::with(&["--site", "c"]));
    source.create("s", json!({}));
    source.fill("s", 0, [1]);
    let put = |from: &Api, site: &str, to: &Api| {
        from.call(
            "PUT",
            &format!("/v1/{BINDING}"),
            json!({"stream": "s", "target_site": site, "target_url": to.url}),
        )
    };
    assert_has(&put(&source, "a", &source).fails(400, "invalid_request"), &["loop"]);
    put(&source, "b", &third).is(201);
    assert_fails(&source, "conflict", "policy_mismatch", "this is c");
    put(&source, "b", &target).is(200);
    catch_up(&source);
    put(&target, "c", &third).is(201);
    catch_up(&target);
    assert_eq!(third.payloads("s"), json!([1]));
    assert_has(&put(&third, "a", &source).fails(400, "invalid_request"), &["a → b → c → a"]);
}

#[test]
fn after_a_promotion_consumers_go_on_where_they_were_and_the_old_source_is_refused() {
    let (source, mut target) = sites();
    source.create("s", json!({}));
    source
        .publish_all("s", (0..6).map(|it| json!({"payload": it, "message_id": format!("m{it}")})));
    bind(&source, &target, "s");
    source.post("s/groups/g/commit", json!({"next_offset": 4})).is(200);
    let queue = source.subscribe("s", "q", json!({"max_deliveries": 9}));
    queue.settle("ack", &queue.receive(2));
    queue.receive(1);
    source.post("s/quarantine", json!({"offset": 5})).is(201);
    catch_up(&source);

    assert_has(&source.cli(&["replication", "promote", "s"]).failure(1), &["not a replica"]);
    assert_has(&target.cli(&["replication", "promote", "s"]).text(), &["writable"]);
    target.crash_and_restart();
    assert_eq!(target.get("s/groups/g").is(200)["partitions"][0]["next_offset"], 4);
    assert_eq!(
        payloads_of(
            &target.post("s/subscriptions/q/receive", json!({"consumer_id": "c"})).is(200)["deliveries"]
        ),
        json!([2, 3, 4])
    );
    assert_eq!(target.get("s/subscriptions/q").is(200)["max_deliveries"], 9);
    assert_eq!(
        target.publish("s", json!({"payload": 3, "message_id": "m3"})).is(201)["duplicate"],
        true
    );
    assert_eq!(target.publish("s", json!({"payload": "new"})).is(201)["offset"], 6);
    source.fill("s", 0, ["stray"]);
    assert_fails(&source, "conflict", "stream_mismatch", "promoted");
    assert_eq!(target.get("s/records?start_offset=6").is(200)["records"][0]["payload"], "new");
}

#[test]
fn positions_that_need_several_shipments_all_arrive() {
    let (source, target) = sites();
    source.create("s", json!({"partitions": 256}));
    source.publish_all("s", [0, 0, 255, 255].map(|it| json!({"partition": it, "payload": it})));
    for number in 0..50 {
        source.subscribe("s", &format!("q{number}"), json!({}));
    }
    for partition in [0, 255] {
        let commit = json!({"partition": partition, "next_offset": 1});
        source.post("s/groups/g/commit", commit).is(200);
    }
    source.post("s/quarantine", json!({"partition": 255, "offset": 1})).is(201);
    bind(&source, &target, "s");
    catch_up(&source);
    let group = target.get("s/groups/g").is(200);
    assert_eq!([0, 255].map(|it| &group["partitions"][it]["next_offset"]), [1, 1]);
    assert_eq!(column(&target.read_all("s", 255).0, "payload"), json!([255]));
}

#[test]
fn a_binding_of_the_config_file_uses_tls_and_a_key_that_is_never_shown() {
    let (authority, mut target, mut source) =
        (Authority::new("site-b"), Broker::guarded("api-key", &[]), Broker::stopped(&[]));
    target.use_tls(&authority);
    target.launch();
    target.grant("default", "site-a", &["manage:s", "publish:s"]);
    let [key, _] = target.new_key("site-a", json!({}));
    let (key_file, ca) = (source.write("the-key", "wrong"), source.write("ca", authority.pem()));
    source.give_file("config", format!("site = 'a'\n[bindings.b]\nstream = 's'\ntarget_site = 'b'\ntarget_url = '{}'\napi_key_file = '{key_file}'\nca_cert_file = '{ca}'\n", target.url));
    source.launch();
    source.create("s", json!({}));
    source.fill("s", 0, [1]);
    assert_fails(&source, "retrying", "unauthenticated", "wrong");
    source.write("the-key", format!("{key}\n"));
    catch_up(&source);
    assert_eq!(target.payloads("s"), json!([1]));
    let shown = ["replication/status", "diagnostics", "audit/events"]
        .map(|path| source.show(path).to_string())
        .concat()
        + &source.log();
    assert!(!shown.contains(&key) && !shown.contains("the-key"));

    source.stop();
    source.give_file("config", "[[bindings]]\nname = 'b'\nstream = 's'\ntarget_site = 'b'\ntarget_url = 'http://b.example.com'");
    assert_has(&run(&mut source.command(), b"").failure(1), &["binding b", "unencrypted"]);
    source.give_file("config", "");
    source.launch();
    assert_eq!(source.show("replication/status")["scheduler"]["state"], "not_configured");
}

#[test]
fn under_load_and_random_kills_the_target_is_always_an_exact_prefix_of_the_source() {
    let (mut source, mut target) = sites();
    let (workload, mut rng) =
        (Workload::new(&source, &["quorum", "local-append"]), fastrand::Rng::with_seed(6));
    bind(&source, &target, "load");
    catch_up(&source);
    let records = |site: &Api| {
        [0, 1, 2].map(|partition| site.read_all("load", partition).0.as_array().unwrap().clone())
    };
    for round in 0..10 {
        let victims = rng.usize(1..4);
        workload.run_until(&source.afresh(), rng.u64(100..600), || {
            [&mut source, &mut target]
                .into_iter()
                .enumerate()
                .filter(|(index, _)| victims >> index & 1 == 1)
                .for_each(|(_, site)| site.kill());
        });
        [&mut source, &mut target]
            .into_iter()
            .enumerate()
            .filter(|(index, _)| victims >> index & 1 == 1)
            .for_each(|(_, site)| site.launch());
        let (copies, originals) = (records(&target), records(&source));
        assert!(
            originals.iter().zip(&copies).all(|(original, copy)| original.starts_with(copy)),
            "round {round}"
        );
        poll(&source);
    }
    catch_up(&source);
    source.kill();
    target.cli(&["replication", "promote", "load"]).text();
    workload.check(&target);
    workload.run_until(&target, 100, || ());
    workload.check(&target);
}
