//! The Python and TypeScript packages as they are installed.

use std::{fs, path::Path, process::Command};

use mq_harness::{ADMIN_KEY, Broker, run};
use serde_json::json;

use crate::driver::{Driver, script};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/sdk");

#[test]
fn the_examples_in_the_readmes_run() {
    for (sdk, language, extension) in [("python", "python", "py"), ("typescript", "js", "mjs")] {
        let readme = fs::read_to_string(format!("{SOURCES}/{sdk}/README.md")).unwrap();
        let examples =
            Vec::from_iter(readme.split("```").filter_map(|it| it.strip_prefix(language)));
        assert!(!examples.is_empty());
        for example in examples {
            let broker = Broker::start();
            let text = example.replace("127.0.0.1:9101", &broker.address.to_string());
            let program = Driver::start(script(extension, &text));
            assert_eq!(program.line(), "sending to ops@example.com");
            program.stop();
            assert_eq!(broker.show("streams/mail/subscriptions/send")["acked"], 1);
        }
    }
}

#[test]
fn the_generated_calls_are_those_of_the_brokers_document() {
    let (broker, fresh) = (Broker::start(), tempfile::tempdir().unwrap());
    let generator = fresh.path().join("generate.py");
    fs::copy(format!("{SOURCES}/generate.py"), &generator).unwrap();
    let files = [
        "python/src/mq_client/api.py",
        "python/src/mq_client/types.py",
        "typescript/src/api.ts",
        "typescript/src/types.ts",
    ];
    files
        .iter()
        .for_each(|it| fs::create_dir_all(fresh.path().join(it).parent().unwrap()).unwrap());
    run(Command::new("python3").arg(generator), broker.get("/v1/openapi.json").text.as_bytes())
        .text();
    for file in files {
        let [old, new] =
            [Path::new(SOURCES), fresh.path()].map(|it| fs::read(it.join(file)).unwrap());
        assert!(old == new, "{file} is out of date; see src/sdk/generate.py");
    }
}

#[test]
fn a_page_of_another_origin_publishes_and_tails_with_a_key_and_resumes_after_a_crash() {
    // Any server will do for the page's own origin.
    let site = Broker::start();
    let mut broker = Broker::with_keys(&["--cors-allow", &site.url]);
    broker.create("s", json!({}));
    let mut command = script("mjs", include_str!("drivers/browser.mjs"));
    command.args([&site.url, &broker.url]).env("KEY", ADMIN_KEY);
    let page = Driver::start(command);
    assert_eq!([page.next(), page.next()], [json!({"from": "a page é"}), json!([0, 255])]);
    broker.crash_and_restart();
    broker.fill("s", 0, ["last"]);
    assert_eq!(page.finish(), json!(["last"]));
}

#[test]
fn python_flushes_when_the_program_ends_and_takes_bytes_delays_and_ttls() {
    // A name has to be looked up, when Python starts no more threads.
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut broker = Broker::stopped(&[]);
    broker.set_flag("admin-listen", format!("127.0.0.1:{port}"));
    broker.launch();
    broker.create("s", json!({}));
    let program = "import sys, datetime, mq_client
producer = mq_client.Client(sys.argv[1]).producer('s')
producer.send(b'\\xff', delay=1.5, ttl=datetime.timedelta(hours=1))";
    run(script("py", program).arg(format!("localhost:{port}")), b"").text();
    let record = broker.read_all("s", 0).0[0].take();
    assert_eq!(
        json!([record["payload_base64"], record["delay_ms"], record["ttl_ms"]]),
        json!(["/w==", 1500, 3_600_000])
    );
}

#[test]
fn odd_handlers_are_nacked_and_odd_endings_neither_hang_nor_lose() {
    for (extension, text) in
        [("py", include_str!("drivers/corners.py")), ("mjs", include_str!("drivers/corners.mjs"))]
    {
        let broker = Broker::with_stream(json!({}));
        let queue = broker.subscribe("s", "q", json!({"max_deliveries": 1}));
        broker.fill("s", 0, 0..3);
        let mut command = script(extension, text);
        command.args([broker.url.clone(), mq_harness::private_address().to_string()]);
        assert_eq!(Driver::start(command).finish(), json!([]));
        assert_eq!(queue.counts(["acked", "in_flight"]), [1, 0]);
    }
}
