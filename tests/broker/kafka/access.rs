//! Signing in, grants, tenants and quotas.

use mq_harness::{ADMIN_KEY, run};

use super::{admin::*, *};

fn guarded() -> Broker {
    Broker::guarded("api-key", &[]).with_kafka()
}

/// Gives the key's id too.
fn client(broker: &Broker, tenant: &str, name: &str, grants: &[&str]) -> (Kafka, String) {
    broker.grant(tenant, name, grants);
    let ([key, id], mut kafka) = (broker.new_key(name, json!({})), broker.kafka());
    assert_eq!(kafka.sign_in(&key).error_code, 0);
    (kafka, id)
}

#[test]
fn a_stranger_gets_only_the_versions_and_one_try_at_a_key() {
    let broker = guarded();
    let mut kafka = broker.kafka();
    assert_eq!(kafka.call(3, &ApiVersionsRequest::default()).error_code, 0);
    kafka.send(1, &metadata_request(&[]));
    assert_eq!(kafka.receive_frame(), None);

    let mut kafka = broker.kafka();
    let refused = kafka.sign_in("wrong");
    assert_has(&refused.error_message.unwrap(), &["API key is wrong"]);
    assert_eq!(
        (refused.error_code, kafka.receive_frame()),
        (Code::SaslAuthenticationFailed.code(), None)
    );
    let other =
        broker.kafka().call(1, &build!(SaslHandshakeRequest { mechanism: "GSSAPI".into() }));
    assert_eq!(
        (other.error_code, other.mechanisms),
        (
            Code::UnsupportedSaslMechanism.code(),
            ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"].map(text).into()
        )
    );
    assert_eq!(
        broker.kafka().call(2, &SaslAuthenticateRequest::default()).error_code,
        Code::IllegalSaslState.code()
    );

    let mut kafka = broker.kafka();
    kafka.call(0, &build!(SaslHandshakeRequest { mechanism: "PLAIN".into() }));
    kafka.send_frame(format!("\0a\0{ADMIN_KEY}").as_bytes());
    assert_eq!(
        (kafka.receive_frame().unwrap().len(), kafka.call(1, &metadata_request(&[])).brokers.len()),
        (0, 1)
    );
    assert_has(
        &json!(broker.audit("log=refusals")).to_string(),
        &["KAFKA Metadata", "kafka.sign_in"],
    );

    for (flags, cause) in [
        (&["--kafka-listen=0.0.0.0:9092"][..], "only on loopback"),
        (&["--kafka-advertise=a:1"], "needs --kafka-listen"),
        (
            &[
                "--kafka-listen=127.0.0.1:0",
                "--auth-mode=trusted-header",
                "--trusted-proxies=127.0.0.1",
            ],
            "no header to trust",
        ),
    ] {
        assert_has(&run(&mut Broker::stopped(flags).command(), b"").failure(1), &[cause]);
    }
}

#[test]
fn each_request_needs_its_grant_and_a_tenant_sees_only_its_own() {
    let broker = guarded();
    broker.create_all(&["s", "secret"]);
    let (mut writer, mut reader) = (
        client(&broker, "default", "writer", &["publish:s"]).0,
        client(&broker, "default", "reader", &["consume:s"]).0,
    );
    assert_eq!(writer.produce("s", 0, values(&["a"])), Ok(0));
    let denied = [
        writer.fetch("s", 0).error_code,
        writer.produce("secret", 0, values(&["a"])).unwrap_err(),
        reader.produce("s", 0, values(&["a"])).unwrap_err(),
        commit(&mut reader, ("", -1), "secret", 0),
        reader.call(7, &committed_request("g", "secret")).topics[0].partitions[0].error_code,
        reader.call(12, &metadata_request(&["absent"])).topics[0].error_code,
        reader.call(6, &offsets_request("secret", -1)).topics[0].partitions[0].error_code,
        reader.call(4, &describe_request("secret")).results[0].error_code,
        reader.call(7, &topic("s", (1, 1), &[])).topics[0].error_code,
        reader.call(3, &grow_request("s", 2)).results[0].error_code,
        reader.call(1, &alter_request("s", &[])).responses[0].error_code,
        reader.call(2, &replace_request("s")).responses[0].error_code,
        reader.call(2, &purge_request("s", 1)).topics[0].partitions[0].error_code,
        reader.call(5, &build!(DeleteTopicsRequest { topic_names: vec![text("s")] })).responses[0]
            .error_code,
    ];
    assert_eq!(denied, [Code::TopicAuthorizationFailed.code(); 14]);

    let mut spy = client(&broker, "default", "spy", &["consume:secret"]).0;
    assert_eq!(spy.call(3, &join_request("g", "", "secret")).error_code, 0);
    let denied = [
        writer.call(3, &join_request("h", "", "s")).error_code,
        reader.call(3, &join_request("g", "", "s")).error_code,
        reader.call(5, &build!(DescribeGroupsRequest { groups: vec![text("g")] })).groups[0]
            .error_code,
        spy.call(2, &build!(DeleteGroupsRequest { groups_names: vec![text("g")] })).results[0]
            .error_code,
    ];
    assert_eq!(denied, [Code::GroupAuthorizationFailed.code(); 4]);
    let mut foreign = client(&broker, "other", "foreign", &["admin:*"]).0;
    let seen = |kafka: &mut Kafka| {
        (
            kafka.call(0, &metadata_request(&[])).topics.len(),
            kafka.call(4, &ListGroupsRequest::default()).groups.len(),
        )
    };
    assert_eq!([&mut reader, &mut spy, &mut foreign].map(seen), [(1, 0), (1, 1), (0, 0)]);
    assert_eq!(foreign.fetch("s", 0).error_code, Code::UnknownTopicOrPartition.code());
    assert_has(
        &json!(broker.audit("log=traffic")).to_string(),
        &["records.publish_batch", "KAFKA Produce"],
    );
}

#[test]
fn revoking_a_key_ends_a_waiting_fetch_and_then_the_connection() {
    let broker = guarded();
    broker.create("s", json!({}));
    let (mut kafka, id) = client(&broker, "default", "reader", &["consume:s"]);
    kafka.send(12, &fetch_request("s", &[0]).with_max_wait_ms(300_000));
    kafka.send(3, &ApiVersionsRequest::default());
    eventually("it waits", || broker.get("/metrics").text.contains(r#"{api="ApiVersions"}"#));
    broker.call("DELETE", &format!("/v1/principals/reader/keys/{id}"), "").is(204);
    broker.publish("s", json!({"payload": "late"})).is(201);
    kafka.send(12, &fetch_request("s", &[0]));
    let frames: Vec<_> = std::iter::from_fn(|| kafka.receive_frame()).collect();
    assert!(frames.len() == 2 && !frames[0].windows(4).any(|it| it == b"late"));
}

#[test]
fn a_rate_throttles_and_loses_nothing_and_stored_bytes_refuse() {
    let broker = guarded();
    broker.create("s", json!({}));
    let mut kafka = client(&broker, "default", "p", &["publish:s", "consume:s"]).0;
    broker.set_quotas(
        "principals/p",
        json!({"publish_records_per_second": 1, "read_bytes_per_second": 10}),
    );
    let request = produce_request("s", 0, values(&[&*"x".repeat(10_000); 1000]));
    let (first, second) = (kafka.call(11, &request), kafka.call(11, &request.with_timeout_ms(1)));
    assert!((900_000..=999_000).contains(&first.throttle_time_ms) && second.throttle_time_ms > 0);
    assert_eq!(
        [first, second].map(|it| it.responses[0].partition_responses[0].error_code),
        [0, Code::NotEnoughReplicas.code()]
    );
    let fetched = [0, 1].map(|offset| kafka.call(12, &fetch_request("s", &[offset])));
    assert_eq!(
        fetched.map(|it| (
            records_in(&it.responses[0].partitions[0]).len(),
            it.throttle_time_ms > 900_000
        )),
        [(1, true), (0, true)]
    );
    assert_has(
        &json!(broker.audit("log=refusals")).to_string(),
        &["publish_records_per_second", "read_bytes_per_second"],
    );

    broker.set_quotas("principals/p", json!({}));
    assert_eq!(kafka.produce("s", 0, values(&["a"])), Ok(1000));
    broker.set_quotas("tenants/default", json!({"stored_bytes": 1000}));
    assert_eq!(kafka.produce("s", 0, values(&["a"])), Err(Code::PolicyViolation.code()));
}

/// Allows an operation on the topic `s`.
pub fn acl(user: &str, operation: i8) -> create_acls_request::AclCreation {
    build!(create_acls_request::AclCreation {
        resource_type: 2,
        resource_name: text("s"),
        resource_pattern_type: 3,
        principal: text(&format!("User:{user}")),
        host: text("*"),
        operation,
        permission_type: 3
    })
}

#[test]
fn acls_are_a_view_of_the_grants_which_only_an_administrator_has() {
    const WRITE: i8 = 4;
    let broker = guarded();
    broker.create_all(&["s"]);
    let ((mut app, _), mut admin) =
        (client(&broker, "default", "app", &["consume:s*"]), broker.kafka());
    admin.sign_in(ADMIN_KEY);
    let create = |kafka: &mut Kafka, acl| {
        kafka.call(3, &build!(CreateAclsRequest { creations: vec![acl] })).results[0].error_code
    };
    assert_eq!(create(&mut app, acl("app", WRITE)), Code::ClusterAuthorizationFailed.code());
    assert_eq!(
        create(&mut admin, acl("app", WRITE).with_permission_type(2)),
        Code::InvalidRequest.code()
    );
    assert_eq!(create(&mut admin, acl("app", WRITE)), 0);
    assert_eq!(app.produce("s", 0, values(&["a"])), Ok(0));
    let events =
        broker.audit("action=principal.put").into_iter().filter(|it| it["principal"] == "mq.admin");
    assert_eq!(events.filter(|it| it["route"] == "KAFKA CreateAcls").count(), 1);

    let any = build!(DescribeAclsRequest {
        resource_type_filter: 1,
        resource_name_filter: None,
        pattern_type_filter: 1,
        principal_filter: Some(text("User:app")),
        host_filter: None,
        operation: 1,
        permission_type: 1
    });
    let found = admin.call(3, &any).resources;
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| (it.pattern_type, it.acls[0].operation))),
        [(3, WRITE), (4, 3)]
    );
    assert_eq!(app.call(3, &any).error_code, Code::ClusterAuthorizationFailed.code());
    let filters = vec![build!(delete_acls_request::DeleteAclsFilter {
        resource_type_filter: 2,
        resource_name_filter: Some(text("s")),
        pattern_type_filter: 3,
        principal_filter: None,
        host_filter: None,
        operation: WRITE,
        permission_type: 1
    })];
    assert_eq!(
        admin.call(3, &build!(DeleteAclsRequest { filters })).filter_results[0].matching_acls.len(),
        1
    );
    assert_eq!(app.produce("s", 0, values(&["b"])), Err(Code::TopicAuthorizationFailed.code()));
}

#[test]
fn a_connection_signs_in_again_with_a_new_key_but_only_as_the_same_principal() {
    let broker = guarded();
    broker.create_all(&["s"]);
    let (mut kafka, old) = client(&broker, "default", "app", &["publish:s"]);
    assert_eq!(kafka.sign_in(&broker.new_key("app", json!({}))[0]).error_code, 0);
    assert!(broker.call("DELETE", &format!("/v1/principals/app/keys/{old}"), "").status < 300);
    assert_eq!(kafka.produce("s", 0, values(&["a"])), Ok(0));
    assert_eq!(kafka.sign_in(ADMIN_KEY).error_code, Code::SaslAuthenticationFailed.code());
}
