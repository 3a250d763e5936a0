//! Starting, configuring and stopping the process.

use std::{
    fs,
    io::Write,
    net::{TcpListener, TcpStream},
    process::Command,
};

use mq_harness::{
    Api, Broker, LocalCluster, Workload, assert_has, eventually, mq, private_address, run,
};
use serde_json::json;

fn refusal(mut command: Command) -> String {
    run(&mut command, b"").failure(1)
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let mut broker = Broker::stopped(&["--node-id", "from-flag"]);
    let config = broker.scratch.path().join("mq.toml");
    fs::write(
        &config,
        "\u{feff}node_id = 'from-file'\r\nsite = 'from-file'\r\nmin-free-bytes = '1 MiB'\r\n",
    )
    .unwrap();
    let mut command = broker.command();
    command
        .env("MQ_CONFIG", &config)
        .env("MQ_NODE_ID", "from-env")
        .env("MQ_SITE", "from-env")
        .env_remove("MQ_METRICS_EXPOSURE");
    broker.launch_as(command);

    let health = broker.health();
    assert_eq!(
        [&health["node_id"], &health["site"], &health["service"], &health["status"]],
        ["from-flag", "from-env", "mq", "ok"]
    );
    assert_eq!(
        [&health["storage"]["status"], &health["security"]["auth_mode"]],
        ["ok", "insecure-local"]
    );
    assert_eq!(health["storage"]["min_free_bytes"], 1 << 20);
    assert_eq!(health["release"]["version"], env!("CARGO_PKG_VERSION"));
    broker.get("/ready").is(200);
    broker.get("/metrics").fails(404, "metrics_disabled");
}

#[test]
fn a_bad_config_file_names_the_line_or_the_setting() {
    let broker = Broker::stopped(&[]);
    let config = broker.scratch.path().join("mq.toml");
    for (text, parts) in [
        ("site = 'a'\ndata_dri = 'x'", &["\"data_dri\"", "\"data_dir\""][..]),
        ("site = 'a'\nlisten = ", &["line 2"]),
        ("min_free_bytes = 'lots'", &["min_free_bytes", "10GiB"]),
        ("metrics_exposure = 'yes'", &["metrics_exposure", "none, http"]),
        ("[site]\nname = 'a'", &["site must be a string"]),
    ] {
        fs::write(&config, text).unwrap();
        assert_has(&run(broker.command().arg("--config").arg(&config), b"").failure(1), parts);
    }
    assert_has(
        &refusal(mq(&["serve", "--config", "absent.toml"])),
        &["absent.toml", "No such file"],
    );
}

#[test]
fn what_stops_a_start_is_named_with_its_remedy() {
    let running = Broker::start();
    let mut other = Broker::stopped(&[]);
    {
        let _taken = TcpListener::bind(other.address).unwrap();
        assert_has(&refusal(other.command()), &[&other.address.to_string(), "--listen"]);
    }
    other.address = private_address();
    other.data_dir = running.data_dir.clone();
    assert_has(
        &refusal(other.command()),
        &["locked", &format!("pid {}", running.pid()), "--data-dir"],
    );
    other.data_dir = running.data_dir.join("FORMAT/beneath-a-file");
    assert_has(&refusal(other.command()), &["FORMAT", "writable"]);

    other.data_dir = other.scratch.path().to_owned();
    fs::write(other.data_dir.join("FORMAT"), "99\n").unwrap();
    assert_has(&refusal(other.command()), &["version 99", "newer release"]);
    other.address.set_ip([0, 0, 0, 0].into());
    assert_has(&refusal(other.command()), &["insecure-local", "loopback"]);
}

#[test]
fn below_the_free_space_floor_only_publishes_are_refused() {
    let broker = Broker::with(&["--min-free-bytes", "1000PB"]);
    broker.create("s", json!({}));
    assert_has(
        &broker.publish("s", json!({"payload": 1})).fails(507, "write_not_allowed"),
        &["--min-free-bytes"],
    );
    broker.post("s/groups/g/commit", json!({"next_offset": 0})).is(200);
    assert_eq!(broker.health()["storage"]["problems"][0]["kind"], "disk_full");
}

#[test]
fn sigterm_finishes_accepted_writes_ends_waits_and_exits_0() {
    let mut broker = Broker::with_stream(json!({}));
    let api = Api::clone(&broker);
    let workload = Workload::new(&api, &["quorum", "local-append"]);
    let mut tail = api.events(api.request("GET", "s/tail"));
    let mut stuck = TcpStream::connect(broker.address).unwrap();
    write!(
        stuck,
        "POST /v1/streams/s/records HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{"
    )
    .unwrap();
    std::thread::scope(|scope| {
        let poll = scope
            .spawn(|| api.post("s/groups/g/poll", json!({"consumer_id": "a", "wait_ms": 300_000})));
        eventually("the poll is waiting", || api.get("s/groups/g").text.contains("consumer_id"));
        workload.run_until(&api, 500, || broker.stop());
        assert_eq!(poll.join().unwrap().is(200)["records"], json!([]));
    });
    assert_eq!(tail.next(), None);
    broker.launch();
    workload.check(&broker);
    assert!(!broker.log().contains("replayed"), "a clean stop leaves nothing to replay");
}

#[test]
fn the_local_cluster_script_runs_until_sigterm() {
    let mut cluster = LocalCluster::start(&["--with-site-b"]);
    let (health, metrics) = (cluster.at(0).health(), cluster.at(0).get("/metrics"));
    assert_eq!(
        (&health["site"], &health["node_id"], metrics.status),
        (&json!("site-a"), &json!("node-1"), 200)
    );
    assert_eq!(cluster.at(100).health()["site"], "site-b");
    assert!(
        ["node-1.pid", "node-1/FORMAT"].iter().all(|name| cluster
            .directory
            .path()
            .join(name)
            .exists())
    );

    let pid = std::fs::read_to_string(cluster.directory.path().join("node-1.pid")).unwrap();
    mq_harness::signal(pid.trim().parse().unwrap(), rustix::process::Signal::KILL);
    eventually("the other two go on", || cluster.at(1).call("PUT", "s", "").status < 300);
    assert_eq!(cluster.at(2).get("s").is(200)["replicas"], 3);

    assert_eq!(cluster.stop().code(), Some(0));
    assert!(
        [0, 1, 2, 100]
            .iter()
            .all(|more| TcpStream::connect(("127.0.0.1", cluster.port + more)).is_err())
    );
}

#[test]
fn sighup_does_not_end_a_broker_that_has_nothing_to_reload() {
    let mut broker = Broker::with_stream(json!({}));
    mq_harness::signal(broker.pid(), rustix::process::Signal::HUP);
    broker.fill("s", 0, [1]);
    broker.stop();
}

#[test]
fn sighup_ends_a_demo_and_its_data_goes() {
    let (home, address) = (tempfile::tempdir().unwrap(), private_address());
    let mut command = mq(&["demo", "--listen", &address.to_string()]);
    let quiet = std::process::Stdio::null;
    let mut demo =
        command.env("TMPDIR", home.path()).stdout(quiet()).stderr(quiet()).spawn().unwrap();
    eventually("it listens", || TcpStream::connect(address).is_ok());
    mq_harness::signal(demo.id(), rustix::process::Signal::HUP);
    assert!(demo.wait().unwrap().success());
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}

#[test]
fn a_bindings_bandwidth_in_the_config_file_may_have_a_unit() {
    let mut broker = Broker::stopped(&[]);
    let target = format!("target_site = 'b'\ntarget_url = '{}'", broker.url);
    let binding = format!("[bindings.b]\nstream = 's'\n{target}\nmax_bytes_per_second = '2MiB'");
    broker.give_file("config", binding);
    broker.launch();
    broker.create("s", json!({}));
    eventually("the binding is there", || broker.get("/v1/replication/bindings/b").status == 200);
    assert_eq!(broker.show("replication/bindings/b")["max_bytes_per_second"], 2 << 20);
}

#[test]
fn cargo_install_from_git_finds_only_one_program() {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let output = cargo.args(["metadata", "--no-deps", "--format-version", "1"]).output().unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    let targets = packages.iter().flat_map(|it| it["targets"].as_array().unwrap());
    let programs = targets.filter(|it| it["kind"][0] == "bin").map(|it| &it["name"]);
    assert_eq!(Vec::from_iter(programs), ["mq"]);
}
