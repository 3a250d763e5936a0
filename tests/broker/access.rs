//! Grants and tenants: who may do what, and who can learn of what.

use mq_harness::{Api, Broker, assert_has, column, eventually};
use serde_json::{Value, json};

const OPEN_ROUTES: [&str; 3] = ["/health", "/ready", "/v1/openapi.json"];
const ACTIONS: [&str; 5] = ["publish", "consume", "manage", "observe", "purge"];

/// Each route that is not open: its method, its path with the victim's names, and what it says it needs.
fn guarded_routes(api: &Api, key_id: &str) -> Vec<(String, String, String)> {
    let (document, mut routes) = (api.get("/v1/openapi.json").is(200), Vec::new());
    for (path, methods) in document["paths"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(path, _)| !OPEN_ROUTES.contains(&path.as_str()))
    {
        let parts = path.split('/').map(|part| match part {
            "{key}" => key_id,
            _ if part.starts_with('{') => "victim",
            _ => part,
        });
        let path = parts.collect::<Vec<_>>().join("/");
        for (method, operation) in methods.as_object().unwrap() {
            let need =
                operation["description"].as_str().unwrap().rsplit_once("It needs ").unwrap().1;
            routes.push((method.to_uppercase(), path.clone(), need.to_owned()));
        }
    }
    assert!(routes.len() >= 56);
    routes
}

/// A tenant, stream, group, subscription, router and principal, all called `victim`.
fn broker_with_victim() -> (Broker, Vec<(String, String, String)>) {
    let broker = Broker::with_keys(&[]);
    let owner = broker.principal("victim", "victim", &["admin:*"]);
    owner.create("victim", json!({}));
    owner.publish("victim", json!({"payload": "victim"})).is(201);
    owner.call("PUT", "victim/groups/victim", "").is(201);
    owner.subscribe("victim", "victim", json!({}));
    owner
        .call("PUT", "/v1/routers/victim", json!({"source": "victim", "unmatched": "absent"}))
        .is(201);
    owner.define("taps/victim", json!({"stream": "victim", "to_stream": "absent"}));
    owner.define("detours/victim", json!({"stream": "victim", "steps": [{"log": {}}]}));
    let routes = guarded_routes(&broker.anonymous(), &broker.new_key("victim", json!({}))[1]);
    (broker, routes)
}

fn definitions(broker: &Broker) -> String {
    broker.cli(&["--tenant", "victim", "definitions", "export"]).text()
}

#[test]
fn every_route_refuses_a_missing_or_wrong_credential() {
    let (broker, routes) = broker_with_victim();
    let [key, _] = broker.new_key("victim", json!({}));
    let forged = format!("{}{}", &key[..key.len() - 1], if key.ends_with('0') { '1' } else { '0' });
    let asserting = broker.anonymous().with_header("x-mq-principal", "victim");
    for stranger in
        [broker.anonymous(), broker.with_key("wrong"), broker.with_key(&forged), asserting]
    {
        for (method, path, _) in &routes {
            let answer = stranger.call(method, path, "{}");
            answer.fails(401, "unauthenticated");
            assert_eq!(answer.headers["www-authenticate"], "Bearer");
        }
        OPEN_ROUTES.iter().for_each(|path| drop(stranger.get(path).is(200)));
    }
    broker.anonymous().with_header("x-api-key", &key).get("victim").is(200);
}

#[test]
fn every_route_refuses_all_grants_but_those_that_it_names() {
    let (broker, routes) = broker_with_victim();
    let (app, mut before) = (broker.principal("victim", "app", &[]), Vec::new());
    for (method, path, need) in routes.iter().filter(|(_, path, _)| path != "/v1/whoami") {
        // Every other action here, and the right ones only on another stream.
        let is_on_path = path.starts_with("/v1/streams/") || path.starts_with("/v1/signals/");
        let grant = |action| {
            if need.contains(action) {
                is_on_path.then(|| format!("{action}:victim2*"))
            } else {
                Some(format!("{action}:*"))
            }
        };
        let grants: Vec<_> = ACTIONS.into_iter().filter_map(grant).collect();
        if grants != before {
            broker.grant("victim", "app", &grants.iter().map(String::as_str).collect::<Vec<_>>());
            before = grants;
        }
        assert_has(
            &app.call(method, path, "{}").fails(403, "forbidden"),
            &["'app'", need.trim_end_matches('.')],
        );
    }
}

#[test]
fn no_route_lets_one_tenants_administrator_see_or_change_another() {
    let (broker, routes) = broker_with_victim();
    let (neighbour, before) =
        (broker.principal("other", "neighbour", &["admin:*"]), definitions(&broker));
    let intruder = neighbour.with_header("x-tenant", "victim");
    let mut signals =
        broker.events(broker.request("GET", "/v1/signals/victim").header("x-tenant", "victim"));
    for path in [
        "/v1/streams",
        "/v1/routers",
        "/v1/taps",
        "/v1/detours",
        "/v1/messages",
        "/v1/control/components",
        "/v1/overview",
        "/v1/tenants",
        "/v1/principals",
        "/v1/audit/export",
        "/metrics",
        "/health",
    ] {
        let answer = neighbour.get(path);
        assert!(answer.status == 200 && !answer.text.contains("victim"), "{path}: {}", answer.text);
    }
    for (method, path, _) in &routes {
        intruder.call(method, path, "{}").fails(403, "forbidden");
        let is_its_own = path.starts_with("/v1/signals")
            || method == "PUT"
                && ["streams", "queues", "exchanges"]
                    .iter()
                    .any(|it| *path == format!("/v1/{it}/victim"))
            || path.starts_with("/v1/principals/");
        if path.contains("victim") && !is_its_own {
            let answer = neighbour.call(method, path, "{}");
            assert!((400..500).contains(&answer.status), "{method} {path}: {}", answer.text);
        }
    }
    neighbour.get("/v1/audit/events?tenant=victim").fails(403, "forbidden");
    neighbour
        .call("PUT", "/v1/principals/spy", json!({"tenant": "default"}))
        .fails(403, "forbidden");
    neighbour.call("PUT", "/v1/tenants/other", "").fails(403, "forbidden");
    assert_eq!(neighbour.create("victim", json!({}))["records"], 0);
    assert_eq!(neighbour.post("/v1/signals/victim", json!({"payload": 1})).is(200)["listeners"], 0);
    broker
        .with_header("x-tenant", "victim")
        .post("/v1/signals/victim", json!({"payload": 2}))
        .is(200);
    assert_eq!(signals.next().unwrap()["data"]["payload"], 2);
    assert_eq!(definitions(&broker), before);
}

#[test]
fn a_producer_publishes_where_it_is_granted_and_reads_nothing() {
    let mut broker = Broker::with_keys(&[]);
    ["orders.eu", "orders", "secret"].iter().for_each(|name| drop(broker.create(name, json!({}))));
    let app = broker.principal("default", "app", &["publish:orders.*", "consume:replies.*"]);
    broker.crash_and_restart();
    app.publish("orders.eu", json!({"payload": 1})).is(201);
    app.get("orders.eu/records").fails(403, "forbidden");
    for stream in ["orders", "secret", "absent", "%73ecret"] {
        app.publish(stream, json!({"payload": 1})).fails(403, "forbidden");
    }
    assert_eq!(column(&app.get("/v1/streams").is(200)["streams"], "name"), json!(["orders.eu"]));
    app.events(app.request("GET", "/v1/signals/replies.%3E"));
    ["*.a", "%3E", "replies"]
        .iter()
        .for_each(|it| drop(app.get(&format!("/v1/signals/{it}")).fails(403, "forbidden")));
}

#[test]
fn a_router_needs_the_rights_to_read_its_source_and_write_its_destinations() {
    let broker = Broker::with_keys(&[]);
    ["in", "mine"].iter().for_each(|name| drop(broker.create(name, json!({}))));
    let (app, all) = (
        broker.principal("default", "app", &[]),
        ["manage:in", "consume:in", "publish:out", "publish:rest"],
    );
    let put = |source| {
        app.call(
            "PUT",
            "/v1/routers/r",
            json!({"source": source, "rules": [{"to": "out"}], "unmatched": "rest"}),
        )
    };
    for missing in all {
        broker.grant(
            "default",
            "app",
            &all.into_iter().filter(|grant| *grant != missing).collect::<Vec<_>>(),
        );
        assert_has(&put("in").fails(403, "forbidden"), &[missing.split(':').next().unwrap()]);
    }
    broker.grant("default", "app", &all);
    put("in").is(201);
    broker.grant("default", "app", &["manage:mine", "consume:mine", "publish:*"]);
    put("mine").fails(403, "forbidden");
    ["GET", "DELETE"]
        .iter()
        .for_each(|method| drop(app.call(method, "/v1/routers/r", "").fails(403, "forbidden")));
    assert_eq!(app.get("/v1/routers").is(200)["routers"], json!([]));
}

#[test]
fn revoking_a_key_or_a_grant_ends_tails_listeners_and_long_polls() {
    let broker = Broker::with_keys(&[]);
    broker.create("s", json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    for (way, status, code) in [
        ("key", 401, "unauthenticated"),
        ("grant", 403, "forbidden"),
        ("principal", 401, "unauthenticated"),
        ("expiry", 401, "unauthenticated"),
    ] {
        broker.grant("default", way, &["consume:*"]);
        let [key, id] = broker.new_key(way, json!({"expires_in_ms": 600_000}));
        let (app, wait) = (broker.with_key(&key), json!({"consumer_id": way, "wait_ms": 50_000}));
        let streams = ["s/tail", "/v1/signals/a"].map(|path| app.events(app.request("GET", path)));
        std::thread::scope(|scope| {
            let polls = [
                scope.spawn(|| app.get(&format!("s/records?wait_ms=50000&consumer_group={way}"))),
                scope.spawn(|| app.post("s/groups/g/poll", &wait)),
                scope.spawn(|| app.post("s/subscriptions/q/receive", &wait)),
            ];
            let has_come = |path| broker.get(path).text.contains(&format!("\"{way}\""));
            eventually("all are waiting", || {
                ["s/groups", "s/groups/g", "s/subscriptions/q"].into_iter().all(has_come)
            });
            match way {
                "key" => drop(
                    broker.call("DELETE", &format!("/v1/principals/key/keys/{id}"), "").is(204),
                ),
                "grant" => broker.grant("default", way, &["publish:*"]),
                "principal" => drop(broker.call("DELETE", "/v1/principals/principal", "").is(204)),
                _ => broker.set_clock_minutes(11),
            }
            polls.into_iter().for_each(|poll| drop(poll.join().unwrap().fails(status, code)));
        });
        for events in streams {
            assert_eq!(
                events.map(|it| it["data"]["error"]["code"].clone()).collect::<Value>(),
                json!([code])
            );
        }
    }
    broker.fill("s", 0, [1]);
    assert_eq!(queue.receive(1)[0]["attempt"], 1);
}

#[test]
fn keys_rotate_and_are_stored_only_as_hashes() {
    let mut broker = Broker::with_keys(&[]);
    broker.grant("default", "app", &[]);
    let [[old, old_id], [new, _]] = [(); 2].map(|()| broker.new_key("app", json!({})));
    let mut tail = broker.events(broker.request("GET", "/v1/signals/a"));
    broker.with_key(&old).get("/v1/whoami").is(200);
    broker.call("DELETE", &format!("/v1/principals/app/keys/{old_id}"), "").is(204);
    broker.post("/v1/signals/a", json!({"payload": "others go on"})).is(200);
    assert_eq!(tail.next().unwrap()["data"]["payload"], "others go on");
    broker
        .call("DELETE", &format!("/v1/principals/app/keys/{new}"), "")
        .fails(404, "key_not_found");
    broker
        .post("/v1/principals/app/keys", json!({"expires_at": "2001-01-01T00:00:00Z"}))
        .fails(400, "invalid_request");
    let listed = broker.get("/v1/principals").text + &broker.get("/v1/audit/export").text;
    broker.crash_and_restart();
    broker.with_key(&old).get("/v1/whoami").fails(401, "unauthenticated");
    assert_eq!(broker.with_key(&new).get("/v1/whoami").is(200)["principal"], "app");
    let files = mq_harness::files_in(&broker.data_dir, "shards")
        .into_iter()
        .filter_map(|path| std::fs::read(path).ok());
    let all =
        files.fold(listed + &broker.log(), |all, bytes| all + &String::from_utf8_lossy(&bytes));
    assert!(
        ![&old[20..], &new[20..], mq_harness::ADMIN_KEY].iter().any(|secret| all.contains(secret))
    );
}

#[test]
fn tenants_and_principals_refuse_what_would_mislead() {
    let broker = Broker::with_keys(&[]);
    broker.grant("a", "app", &[]);
    let grant = |grant| json!({"grants": [grant]});
    for (path, body, status, part) in [
        ("p", grant(json!({"action": "read", "streams": "*"})), 400, "publish, consume"),
        ("p", grant(json!({"action": "publish"})), 400, "give streams"),
        ("p", grant(json!({"action": "publish", "streams": "a*b"})), 400, "prefix"),
        ("p", grant(json!({"action": "admin", "streams": "a*"})), 400, "whole tenant"),
        ("app", grant(json!({"action": "observe", "all_tenants": true})), 400, "default"),
        ("p", json!({"quotas": {"stream": 1}}), 400, "\"streams\""),
        ("p", json!({"tenant": "absent"}), 404, "'absent'"),
        ("mq.admin", json!({}), 400, "broker's own"),
    ] {
        let answer = broker.call("PUT", &format!("/v1/principals/{path}"), body);
        assert_has(answer.is(status)["error"]["message"].as_str().unwrap(), &[part]);
    }
    broker.call("DELETE", "/v1/tenants/default", "").fails(400, "invalid_request");
    assert_has(
        &broker.call("DELETE", "/v1/tenants/a", "").fails(409, "tenant_not_empty"),
        &["principals"],
    );
    broker.call("DELETE", "/v1/principals/app", "").is(204);
    broker.call("DELETE", "/v1/tenants/a", "").is(204);
    let successor = broker.principal("a", "successor", &["admin:*"]);
    assert!(!successor.get("/v1/audit/export").text.contains("principal:app"));
}

#[test]
fn the_cli_administers_tenants_principals_and_keys() {
    let broker = Broker::with_keys(&[]);
    broker
        .cli(&["tenant", "create", "shop", "--quota", "stored_bytes=1MiB", "--quota", "streams=2"])
        .text();
    let tenant = broker
        .cli(&[
            "tenant",
            "update",
            "shop",
            "--quota",
            "streams=none",
            "--quota",
            "connections=9",
            "--json",
        ])
        .json();
    assert_eq!(tenant["quotas"], json!({"stored_bytes": 1 << 20, "connections": 9}));
    assert_has(
        &broker.cli(&["tenant", "update", "shop", "--quota", "stream=1"]).failure(2),
        &["\"streams\""],
    );
    broker
        .cli(&[
            "principal",
            "create",
            "till",
            "--tenant",
            "shop",
            "--grant",
            "manage,publish:orders*",
        ])
        .text();
    let key_file =
        broker.write("key", broker.cli(&["key", "create", "till", "--expires-in", "1h"]).text());
    let as_till = |args: &[&str]| broker.cli(&[&["--api-key-file", &key_file], args].concat());
    assert_has(&as_till(&["whoami"]).text(), &["till", "shop", "manage:orders* publish:orders*"]);
    as_till(&["stream", "create", "orders"]).text();
    as_till(&["publish", "orders", "x"]).text();
    assert_has(&as_till(&["read", "orders"]).failure(1), &["consume", "forbidden"]);
    assert_has(&broker.cli(&["tenant", "list"]).text(), &["shop", "of 1.0 MiB"]);
    assert_has(&broker.cli(&["principal", "list"]).text(), &["till", "shop"]);
    let id = broker.cli(&["key", "list", "till", "--json"]).json()["keys"][0]["key_id"].take();
    broker.cli(&["key", "revoke", "till", id.as_str().unwrap()]).text();
    assert_has(&as_till(&["whoami"]).failure(1), &["revoked"]);
    broker.cli(&["principal", "delete", "till", "--yes"]).text();
    assert_has(
        &broker.cli(&["tenant", "delete", "shop", "--yes"]).failure(1),
        &["still has streams"],
    );
}
