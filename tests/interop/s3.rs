//! Tiering to a real S3 server, SeaweedFS, on loopback.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
};

use mq_harness::{Broker, assert_has, eventually, private_address, run};
use serde_json::json;
use tempfile::TempDir;

struct S3 {
    home: TempDir,
    address: SocketAddr,
    process: Option<Child>,
}

impl S3 {
    fn start() -> Self {
        let (home, ip) = (TempDir::new().unwrap(), private_address().ip());
        let identity = json!({"name": "mq", "credentials": [{"accessKey": "the-id", "secretKey": "the-secret"}], "actions": ["Admin", "Read", "Write", "List"]});
        fs::write(home.path().join("s3.json"), json!({"identities": [identity]}).to_string())
            .unwrap();
        // Its other ports are its defaults, on an address that is its own.
        let mut s3 = Self {
            home,
            address: TcpListener::bind((ip, 8333)).unwrap().local_addr().unwrap(),
            process: None,
        };
        s3.launch();
        eventually("the bucket is made", || s3.call("PUT", "").is_some());
        s3
    }

    fn launch(&mut self) {
        let (ip, mut weed) = (
            self.address.ip(),
            Command::new(std::env::var("MQ_TEST_WEED").unwrap_or_else(|_| "weed".into())),
        );
        weed.args([
            "server",
            "-dir=.",
            "-s3",
            "-s3.config=s3.json",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=40",
            "-master.telemetry=false",
        ]);
        weed.args([format!("-ip={ip}"), format!("-ip.bind={ip}"), format!("-s3.ip.bind={ip}")]);
        self.process = Some(
            weed.current_dir(&self.home)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
    }

    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    fn call(&self, method: &str, query: &str) -> Option<String> {
        let mut curl = Command::new("curl");
        curl.args([
            "-sf",
            "-m5",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            "the-id:the-secret",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            "-X",
            method,
        ]);
        Some(run(curl.arg(format!("http://{}/archive{query}", self.address)), b""))
            .filter(|it| it.code == Some(0))
            .map(|it| it.text())
    }

    fn objects(&self) -> Option<usize> {
        Some(self.call("GET", "?list-type=2")?.matches(".seg</Key>").count())
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.kill();
    }
}

#[test]
fn segments_go_to_s3_and_come_back_through_an_outage_and_are_deleted_there() {
    let mut s3 = S3::start();
    let mut broker = Broker::stopped(&[
        "--archive",
        "s3://archive/mq",
        "--archive-endpoint",
        &format!("http://{}", s3.address),
    ]);
    broker.give_file(
        "archive-credentials-file",
        "access_key_id = 'the-id'\nsecret_access_key = 'the-secret'\n",
    );
    broker.launch();
    // The first segment takes several parts.
    broker.create("s", json!({"segment_bytes": 10_000_000, "tiering": {"max_age_ms": 0}}));
    let payload = |number: u64| format!("{number:04}{}", "x".repeat(100_000));
    let await_archived = |broker: &Broker| {
        eventually("all is archived", || {
            let info = broker.get("s").is(200);
            info["archived_bytes"] == info["stored_bytes"] && !broker.has_local_records()
        })
    };
    (0..12).for_each(|batch| broker.fill("s", 0, (10 * batch..10 * batch + 10).map(payload)));
    await_archived(&broker);
    broker.crash_and_restart();
    assert!(
        s3.objects() >= Some(2)
            && broker.payloads("s") == (0..120).map(payload).collect::<serde_json::Value>()
    );

    s3.kill();
    broker.crash_and_restart();
    broker.fill("s", 0, (120..130).map(payload));
    eventually("it is noticed", || broker.metric("mq_archive_failing") == 1);
    assert_has(&broker.get("s/records").fails(503, "unavailable"), &["archive"]);
    s3.launch();
    await_archived(&broker);
    eventually("it serves again", || broker.get("s/records?max_records=1").status == 200);
    assert!(broker.payloads("s") == (0..130).map(payload).collect::<serde_json::Value>());
    assert!(!(broker.log() + &broker.get("/v1/diagnostics").text).contains("the-secret"));

    broker.call("DELETE", "s", "").is(204);
    eventually("the bucket is empty", || s3.objects() == Some(0));
}
