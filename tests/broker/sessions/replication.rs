use super::*;

#[test]
fn records_reach_another_site_in_a_session_and_through_a_proxy_that_passes_none() {
    for passes_upgrades in [true, false] {
        let (source, target) = (Broker::with_stream(json!({"partitions": 2})), Broker::start());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let url = runtime.block_on(sdk::proxied(&target, passes_upgrades)).0.url();
        (0..2).for_each(|partition| source.fill("s", partition, 0..250));
        source.define(
            "replication/bindings/b",
            json!({"stream": "s", "target_site": "b", "target_url": url}),
        );
        eventually("all has arrived", || {
            let replica = target.get("s");
            replica.status == 200 && replica.is(200)["records"] == 500
        });
        (0..2).for_each(|it| assert_eq!(source.read_all("s", it), target.read_all("s", it)));
        let used_requests = target.get("/metrics").text.contains(r#"action="replication.apply""#);
        assert_eq!(used_requests, !passes_upgrades);
    }
}

#[test]
fn a_shipment_whose_lengths_are_wrong_is_refused() {
    let broker = Broker::start();
    let batch = json!({"base_offset": 0, "span": 1, "timestamp": "2030-01-01T00:00:00Z", "body_base64": "", "body_bytes": 9, "checksum": 0});
    let partitions = json!([{"partition": 0, "start_offset": 0, "batches": [batch]}]);
    let json = json!({"stream": "s", "source_id": "01", "source_site": "a", "target_site": "b", "partitions": partitions}).to_string();
    let lacks_body = [&(json.len() as u32).to_be_bytes(), json.as_bytes()].concat();
    let mut session = broker.session("/v1/replication/target/session");
    for (message, cause) in
        [(vec![0], "4 bytes"), (vec![0, 0, 0, 9, b'{'], "4 bytes"), (lacks_body, "malformed")]
    {
        session.0.send(tungstenite::Message::binary(message)).unwrap();
        assert_has(session.hear()["error"]["message"].as_str().unwrap(), &[cause]);
    }
}
