//! Mutual TLS between openssl's certificates, curl and the broker.

use std::{fs, process::Command};

use mq_harness::{Broker, Finished, assert_has, run};

#[test]
fn curl_signs_in_with_a_certificate_that_the_trust_file_pins() {
    let mut broker = Broker::stopped(&["--auth-mode", "mtls"]);
    let directory = broker.scratch.path().to_owned();
    let tool = |line: &str| -> Finished {
        let mut words = line.split(' ');
        run(Command::new(words.next().unwrap()).args(words).current_dir(&directory), b"")
    };
    let make = |name: &str, options: &str| {
        tool(&format!("openssl req -x509 -noenc -days 2 -subj /CN={name} -out {name}.pem -keyout {name}.key {options}")).text()
    };
    let leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    make("ca", "-newkey rsa:2048");
    make(
        "broker",
        &format!("-newkey rsa:2048 {leaf} -addext subjectAltName=IP:{}", broker.address.ip()),
    );
    make("ops", &format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 {leaf}"));
    make("unlisted", &format!("-newkey ed25519 {leaf}"));
    make("foreign", "-newkey rsa:2048 -addext basicConstraints=CA:FALSE");
    let pin = |name: &str| {
        let printed =
            tool(&format!("openssl x509 -in {name}.pem -noout -fingerprint -sha256")).text();
        format!(
            "[[certificates]]\nprincipal = 'mq.admin'\nsha256 = '{}'\n",
            printed.trim().split_once('=').unwrap().1
        )
    };
    broker.give_file("trust-file", pin("ops") + &pin("foreign"));
    for (flag, name) in
        [("tls-cert", "broker.pem"), ("tls-key", "broker.key"), ("tls-client-ca", "ca.pem")]
    {
        broker.give_file(flag, fs::read(directory.join(name)).unwrap());
    }
    broker.launch();

    let url = format!("https://{}", broker.address);
    let curl = |rest: &str| tool(&format!("curl -sS --noproxy * --cacert ca.pem {url}{rest}"));
    let with = |name: &str, rest: &str| curl(&format!("{rest} --cert {name}.pem --key {name}.key"));
    assert_eq!(with("ops", "/v1/streams/s -X PUT").json()["name"], "s");
    assert_eq!(
        with("ops", r#"/v1/streams/s/records --tls-max 1.2 -d {"payload":1}"#).json()["offset"],
        0
    );
    assert_eq!(curl("/health").json()["security"]["auth_mode"], "mtls");
    assert_has(&curl("/v1/streams").text(), &["unauthenticated", "client certificate"]);
    assert_has(&with("unlisted", "/v1/streams").text(), &["unauthenticated", "trust file"]);
    assert_ne!(with("foreign", "/v1/streams").code, Some(0));
}
