//! TLS, client certificates, trusted proxies, and settings that would be unsafe.

use mq_client::{Client, ClientOptions, Error};
use mq_harness::{ADMIN_KEY, Api, Authority, Broker, assert_has, eventually, mq, run};
use serde_json::json;

fn principal_of(api: &Api) -> Option<String> {
    let answer = api
        .try_send(api.request("GET", "/v1/whoami"))
        .ok()
        .filter(|answer| answer.status == 200)?;
    answer.is(200)["principal"].as_str().map(str::to_owned)
}

#[test]
fn unsafe_or_ignored_settings_stop_the_start_and_say_what_to_do() {
    let broker = Broker::stopped(&[]);
    let (authority, key, empty) =
        (Authority::new("ca"), broker.write("key", ADMIN_KEY), broker.write("empty", "\n"));
    let [one, other] = ["one", "other"].map(|name| authority.issue(name, &[]));
    let (certificate, wrong_key) =
        (broker.write("cert", one.certificate), broker.write("wrong", other.key));
    for (args, part) in [
        (&["--auth-mode", "api-key"][..], "--admin-key-file"),
        (
            &["--auth-mode", "api-key", "--admin-key-file", &key, "--listen", "0.0.0.0:0"],
            "--allow-plain-http",
        ),
        (&["--auth-mode", "api-key", "--admin-key-file", &empty], "one line"),
        (&["--auth-mode", "api-key", "--admin-key-file", "absent"], "No such file"),
        (&["--admin-key-file", &key], "--auth-mode api-key"),
        (&["--auth-mode", "trusted-header"], "--trusted-proxies"),
        (&["--auth-mode", "mtls"], "--trust-file"),
        (&["--tls-cert", &certificate], "--tls-key"),
        (&["--tls-cert", &key, "--tls-key", &wrong_key], "BEGIN CERTIFICATE"),
        (&["--tls-cert", &certificate, "--tls-key", &wrong_key], "not the key of"),
    ] {
        let mut command = mq(&[&["serve"], args].concat());
        command.env("MQ_DATA_DIR", &broker.data_dir).env("MQ_LISTEN", broker.address.to_string());
        assert_has(&run(&mut command, b"").failure(1), &[part]);
    }
}

#[test]
fn certificates_and_the_admin_key_are_reloaded_and_a_broken_file_changes_nothing() {
    let mut broker = Broker::guarded("api-key", &[]);
    broker.use_tls(&Authority::new("first"));
    broker.launch();
    let (trusts_first, mut tail) =
        (broker.afresh(), broker.events(broker.request("GET", "/v1/signals/a")));
    assert_has(
        &Api::new(format!("http://{}", broker.address))
            .get("/health")
            .fails(400, "invalid_request"),
        &["https://"],
    );
    broker.give_file("tls-cert", "half written");
    eventually("it is noticed", || broker.afresh().health()["status"] == "degraded");
    broker.use_tls(&Authority::new("second"));
    eventually("the new certificate is served", || principal_of(&broker.afresh()).is_some());
    assert_eq!(
        (principal_of(&trusts_first.afresh()), &broker.health()["status"]),
        (None, &json!("ok"))
    );
    broker.post("/v1/signals/a", json!({"payload": "still open"})).is(200);
    assert_eq!(tail.next().unwrap()["data"]["payload"], "still open");
    broker.give_file("admin-key-file", "another-key-for-the-administrator");
    assert_eq!(tail.next().unwrap()["data"]["error"]["code"], "unauthenticated");
    assert_eq!(
        principal_of(&broker.with_key("another-key-for-the-administrator")).unwrap(),
        "mq.admin"
    );
}

#[test]
fn a_trust_file_maps_certificates_to_principals_until_it_changes() {
    let (mut broker, authority) = (Broker::guarded("mtls", &[]), Authority::new("ca"));
    let entry = |principal: &str, mark: &str| {
        format!("[[certificates]]\nprincipal = '{principal}'\n{mark}\n")
    };
    broker.use_tls(&authority);
    broker.give_file("tls-client-ca", authority.pem());
    broker.give_file(
        "trust-file",
        entry("app", "common_name = 'till'") + &entry("mq.admin", "san = 'ops.example.com'"),
    );
    broker.launch();
    let (till, ops) = (
        authority.issue("till", &[]),
        broker.with_certificate(&authority.issue("x", &["ops.example.com"])),
    );
    let app = broker.with_certificate(&till);
    assert_has(&app.get("/v1/whoami").fails(401, "unauthenticated"), &["'app' does not exist"]);
    ops.grant("default", "app", &["consume:*"]);
    assert_eq!(principal_of(&app).unwrap(), "app");
    broker.anonymous().health();
    let (unlisted, foreign) =
        (authority.issue("stranger", &[]), Authority::new("ca").issue("till", &[]));
    let with_key = broker.with_key(&ops.new_key("app", json!({}))[0]);
    for stranger in [
        broker.anonymous(),
        with_key,
        broker.with_certificate(&unlisted),
        broker.with_certificate(&foreign),
    ] {
        assert_eq!(principal_of(&stranger), None);
    }
    app.with_header("origin", "https://example.com").get("/v1/whoami").fails(403, "forbidden");

    let (ca, both) =
        (broker.write("ca", authority.pem()), broker.write("both", till.certificate + &till.key));
    let cli = |args: &[&str]| {
        run(&mut mq(&[&["cli", "--target", &broker.url, "whoami"], args].concat()), b"")
    };
    assert_has(&cli(&["--ca-cert", &ca, "--client-cert", &both]).text(), &["app", "consume:*"]);
    assert_has(
        &cli(&["--ca-cert", &broker.write("other", Authority::new("other").pem())]).failure(1),
        &["TLS", "certificate"],
    );

    let [mut of_app, mut of_ops] =
        [&app, &ops].map(|api| api.events(api.request("GET", "/v1/signals/a")));
    broker.give_file("trust-file", entry("mq.admin", "san = 'ops.example.com'"));
    assert_eq!(of_app.next().unwrap()["data"]["error"]["code"], "unauthenticated");
    broker.give_file("tls-client-ca", Authority::new("next").pem());
    assert_eq!(of_ops.next().unwrap()["data"]["error"]["code"], "unauthenticated");
}

#[test]
fn a_header_is_believed_only_from_a_trusted_address() {
    for (proxies, is_believed) in [("192.0.2.1,127.0.0.0/8", true), ("192.0.2.0/24", false)] {
        let mut broker = Broker::guarded("trusted-header", &["--trusted-proxies", proxies]);
        broker.launch();
        broker.grant("default", "app", &[]);
        let asserting = |name| {
            broker
                .anonymous()
                .with_header("x-mq-principal", name)
                .with_header("x-forwarded-for", "192.0.2.1")
        };
        assert_eq!(principal_of(&asserting("app")).is_some(), is_believed);
        assert_eq!(
            ["absent", "mq.admin", "mq.local"].map(|name| principal_of(&asserting(name))),
            [None, None, None]
        );
        let twice = broker
            .anonymous()
            .request("GET", "/v1/whoami")
            .header("x-mq-principal", "app")
            .header("x-mq-principal", "app");
        broker.send(twice).fails(401, "unauthenticated");
        let cli =
            run(&mut mq(&["cli", "--target", &broker.url, "--as-principal", "app", "whoami"]), b"");
        assert_eq!(cli.code == Some(0), is_believed, "{}", cli.stderr);
    }
}

#[test]
fn the_sdk_keeps_a_key_off_plain_http_and_out_of_its_debug_output() {
    // Making a client connects to nothing.
    let options = ClientOptions::default().api_key("a-secret");
    assert!(matches!(
        Client::with_options("http://192.0.2.1:9101", options.clone()),
        Err(Error::InvalidArgument(_))
    ));
    let client =
        Client::with_options("http://192.0.2.1:9101", options.clone().allow_plain_http(true))
            .unwrap();
    assert!(!format!("{client:?} {options:?}").contains("a-secret"));
}

#[test]
fn only_the_pages_of_an_allowed_origin_may_call_and_read() {
    let broker = Broker::with(&["--cors-allow", "https://App.example.com/"]);
    let ask = |origin, method| {
        let request = broker.request(method, "/v1/streams/s").header("origin", origin);
        let answer = request.header("access-control-request-method", "PUT").send().unwrap();
        (answer.status().as_u16(), answer.headers().get("access-control-allow-origin").is_some())
    };
    for stranger in ["https://app.example.com.example.org", "http://app.example.com", "null"] {
        assert_eq!([ask(stranger, "OPTIONS"), ask(stranger, "PUT")], [(403, false); 2]);
    }
    let allowed = ["OPTIONS", "GET", "PUT"].map(|method| ask("https://app.example.com", method));
    assert_eq!(allowed, [(204, true), (404, true), (201, true)]);
    assert_has(&run(&mut mq(&["serve", "--cors-allow", "*"]), b"").failure(2), &["give origins"]);
}
