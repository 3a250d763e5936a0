//! Bridges to a real Mosquitto, with its own clients as the devices.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, TcpStream},
    process::{Child, Command, Stdio},
};

use mq_harness::{Authority, Broker, assert_has, column, eventually, private_address, run, signal};
use rustix::process::Signal;
use serde_json::{Value, json};

/// It takes anyone at `plain`. At `tls` it wants a certificate, and the password of `bridge`.
struct Mosquitto {
    plain: SocketAddr,
    tls: SocketAddr,
    config: String,
    process: Child,
}

fn spawn(config: &str, address: SocketAddr) -> Child {
    let process =
        Command::new("mosquitto").args(["-c", config]).stderr(Stdio::null()).spawn().unwrap();
    eventually("Mosquitto listens", || TcpStream::connect(address).is_ok());
    process
}

/// Also gives a broker with the stream `s`, and the flags with which its bridges connect over TLS.
fn start() -> (Mosquitto, Broker, String) {
    let (plain, tls, authority) = (private_address(), private_address(), Authority::new("ca"));
    let broker = Broker::with(&["--mqtt-allow", &tls.to_string()]);
    broker.create("s", json!({}));
    let issue = |name, address: &str| {
        let issued = authority.issue(name, &[address]);
        [("crt", issued.certificate), ("key", issued.key)]
            .map(|(kind, pem)| broker.write(&format!("{name}.{kind}"), pem))
    };
    let ([certificate, key], [own, own_key]) =
        (issue("server", &tls.ip().to_string()), issue("bridge", "bridge"));
    let (ca, passwords) = (broker.write("ca.pem", authority.pem()), broker.write("passwords", ""));
    run(Command::new("mosquitto_passwd").args(["-b", &passwords, "bridge", "pass word"]), b"")
        .text();
    let config = format!(
        "per_listener_settings true\nuser root\nmax_queued_messages 0\npersistence true\npersistence_location {}/\n\
         listener {} {}\nallow_anonymous true\n\
         listener {} {}\ncafile {ca}\ncertfile {certificate}\nkeyfile {key}\nrequire_certificate true\npassword_file {passwords}\n",
        broker.scratch.path().display(),
        plain.port(),
        plain.ip(),
        tls.port(),
        tls.ip(),
    );
    let (config, password) =
        (broker.write("mosquitto.conf", config), broker.write("password", "pass word\r\n"));
    let flags = format!(
        "--mqtt mqtts://{tls} --mqtt-ca-cert {ca} --mqtt-client-cert {own} --mqtt-client-key {own_key} --username bridge --password-file {password}"
    );
    (Mosquitto { process: spawn(&config, tls), plain, tls, config }, broker, flags)
}

impl Mosquitto {
    fn client(&self, program: &str, args: &str) -> Command {
        let mut command = Command::new(program);
        command.args([
            "-h",
            &self.plain.ip().to_string(),
            "-p",
            &self.plain.port().to_string(),
            "-q",
            "1",
            "-V",
            "5",
        ]);
        command.args(args.split(' '));
        command
    }

    fn publish(&self, args: &str) {
        run(&mut self.client("mosquitto_pub", args), b"").text();
    }

    fn publish_numbers(&self, topic: &str, numbers: std::ops::Range<u32>) {
        let lines = String::from_iter(numbers.map(|it| format!("{it}\n")));
        run(&mut self.client("mosquitto_pub", &format!("-l -t {topic}")), lines.as_bytes()).text();
    }

    /// As a device with a lasting session: `-E` only subscribes, and `-C` takes so many messages.
    fn subscribe(&self, args: &str) -> String {
        run(
            &mut self
                .client("mosquitto_sub", &format!("-c -i device -x 3600 -t devices/+/do {args}")),
            b"",
        )
        .text()
    }

    /// Mosquitto saves its sessions as it stops.
    fn restart(&mut self) {
        signal(self.process.id(), Signal::TERM);
        self.process.wait().unwrap();
        self.process = spawn(&self.config, self.tls);
    }
}

impl Drop for Mosquitto {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn create(broker: &Broker, name: &str, flags: &str) {
    broker.cli_line(&format!("bridge create {name} {flags}")).text();
    broker.until(&format!("bridges/{name}"), "connected", true);
}

fn distinct(broker: &Broker, stream: &str) -> usize {
    BTreeSet::from_iter(broker.payloads(stream).as_array().unwrap().iter().map(Value::to_string))
        .len()
}

fn loses_nothing_when_either_side_goes(version: &str) {
    let (mut mosquitto, mut broker, flags) = start();
    broker.create("commands", json!({}));
    mosquitto.publish("-r -t devices/a/seen -m retained");
    mosquitto.subscribe("-E");
    create(
        &broker,
        "in",
        &format!("{flags} --mqtt-version {version} --topic devices/+/seen --to s"),
    );
    create(
        &broker,
        "out",
        &format!("{flags} --mqtt-version {version} --topic devices/{{key}}/do --from commands"),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| mosquitto.publish_numbers("devices/a/seen", 0..3000));
        eventually("some have come", || distinct(&broker, "s") > 1);
        broker.kill();
    });
    mosquitto.publish_numbers("devices/b/seen", 3000..3100);
    mosquitto.restart();
    broker.launch();
    broker.publish_all(
        "commands",
        (0..200).map(|it| json!({"key": (it % 10).to_string(), "payload": it})),
    );
    eventually("they flow again", || broker.show("bridges/out")["messages"] != 0);
    mosquitto.restart();
    eventually("all have come", || distinct(&broker, "s") == 3101);
    assert!(broker.payloads("s").to_string().contains("retained"));
    broker.until("streams/commands/subscriptions/bridge.out", "acked", 200);
    mosquitto.publish("-t devices/last/do -m end");
    // Some may come twice, so it takes all that come within a moment.
    let output = mosquitto
        .client("mosquitto_sub", "-c -i device -x 3600 -t devices/+/do -W 2")
        .output()
        .unwrap();
    assert_eq!(BTreeSet::from_iter(String::from_utf8_lossy(&output.stdout).lines()).len(), 201);
}

#[test]
fn a_retained_message_is_stored_although_the_first_connection_could_not_store_it() {
    let (mosquitto, mut broker, flags) = start();
    mosquitto.publish("-r -t seen -m retained");
    broker.steer("pause", "stream:s");
    create(&broker, "in", &format!("{flags} --topic seen --to s"));
    eventually("it is held", || {
        broker.show("bridges/in")["obstacle"].to_string().contains("paused")
    });
    broker.crash_and_restart();
    broker.steer("resume", "stream:s");
    eventually("it is stored", || broker.payloads("s") == json!(["retained"]));
}

#[test]
fn version_5_loses_nothing_when_either_side_goes() {
    loses_nothing_when_either_side_goes("5");
}

#[test]
fn version_3_loses_nothing_when_either_side_goes() {
    loses_nothing_when_either_side_goes("3.1.1");
}

#[test]
fn properties_carry_over_both_ways_and_one_stream_for_both_makes_no_loop() {
    let (mosquitto, broker, flags) = start();
    mosquitto.subscribe("-E");
    create(&broker, "in", &format!("{flags} --topic devices/# --to s"));
    create(&broker, "out", &format!("{flags} --from s"));
    let command = json!({"key": "devices/a/do", "payload": {"on": true}, "message_id": "m", "type": "switch",
        "correlation_id": "c", "reply_to": "devices/a/done", "headers": {"h": "v"}, "ttl_ms": 600_000});
    broker.publish("s", command).is(201);
    let seen = mosquitto.subscribe("-C 1 -F %t|%p|%C|%D|%R|%F|%E|%P");
    assert_has(
        &seen,
        &[
            r#"devices/a/do|{"on":true}|application/json|c|devices/a/done|1|"#,
            "h:v mq-message-id:m mq-type:switch",
        ],
    );

    let properties = [
        "correlation-data c",
        "response-topic r",
        "content-type text/plain",
        "user-property h v",
        "message-expiry-interval 600",
    ];
    mosquitto.publish(&format!(
        "-t devices/a/done -m ok{}",
        String::from_iter(properties.map(|it| format!(" -D publish {it}")))
    ));
    broker.until("bridges/in", "messages", 1);
    let records = broker.read_all("s", 0).0;
    assert_eq!(column(&records, "key"), json!(["devices/a/do", "devices/a/done"]));
    let reply = &records[1];
    assert_eq!(
        json!([reply["correlation_id"], reply["reply_to"], reply["headers"]]),
        json!(["c", "r", {"h": "v", "content-type": "text/plain"}])
    );
    assert!(reply["ttl_ms"].as_u64() > Some(500_000));
    assert_has(
        &broker
            .show(&format!("streams/s/jobs/{}", reply["message_id"].as_str().unwrap()))
            .to_string(),
        &["filtered_out"],
    );
}

#[test]
fn a_new_filter_replaces_the_old_and_a_wrong_password_or_authority_is_named() {
    let (mosquitto, broker, flags) = start();
    create(&broker, "in", &format!("{flags} --topic old --to s"));
    let without_secrets = flags.split(" --password-file").next().unwrap();
    broker.cli_line(&format!("bridge update in {without_secrets} --topic new --to s")).text();
    eventually("the new one is taken", || {
        mosquitto.publish("-t new -m new");
        distinct(&broker, "s") == 1
    });
    ["-t old -m old", "-t new -m last"].into_iter().for_each(|it| mosquitto.publish(it));
    eventually("the last has come", || broker.payloads("s").to_string().contains("last"));
    assert_eq!(distinct(&broker, "s"), 2);

    for (file, content, cause) in [
        ("password", "wrong".into(), "NotAuthorized"),
        ("ca.pem", Authority::new("other").pem(), "UnknownIssuer"),
    ] {
        broker.write(file, content);
        broker.cli_line(&format!("bridge update in {flags} --topic new --to s")).text();
        eventually(cause, || broker.show("bridges/in")["obstacle"].to_string().contains(cause));
    }
}
