//! Real clients, on their default settings.

use mq_harness::{Authority, Broker, Cluster, run};

use crate::scripts::script;

fn play(name: &str, broker: &Broker, scene: &str) {
    let mut command = script(name, broker.amqp_address());
    command.arg(scene).env("CERTIFIED_HOST", broker.address.ip().to_string());
    run(command.current_dir(broker.scratch.path()), b"").text();
}

/// Each script's `first` publishes 100 messages and acks 60. Its `second` must get just the rest.
fn publishes_works_and_resumes(name: &str) {
    let mut broker = Broker::stopped(&[]).with_amqp();
    play(name, &broker, "first");
    broker.until("queues/jobs", "ready", 40);
    broker.crash_and_restart();
    play(name, &broker, "second");
    broker.until("streams/jobs/subscriptions/amqp", "acked", 100);
    play(name, &broker, "features");
}

#[test]
fn pika() {
    publishes_works_and_resumes("with_pika.py");
}

#[test]
fn aio_pika() {
    publishes_works_and_resumes("with_aio_pika.py");
}

#[test]
fn amqplib() {
    publishes_works_and_resumes("with_amqplib.cjs");
}

#[test]
fn java() {
    publishes_works_and_resumes("WithAmqp");
}

#[test]
fn celery_has_results_countdowns_retries_and_control_and_outlives_a_worker() {
    let broker = Broker::stopped(&[]).with_amqp();
    play("with_celery.py", &broker, "classic");
    assert!(!broker.get("/metrics").text.contains("mq_amqp_errors_total{"));
}

#[test]
fn celery_works_on_quorum_queues_in_a_cluster() {
    let cluster = Cluster::with_amqp(3);
    cluster.settle();
    play("with_celery.py", &cluster[0], "quorum");
}

#[test]
fn pika_signs_in_over_tls_with_a_key_or_a_certificate() {
    let authority = Authority::new("ca");
    let issued = authority.issue("ops", &[]);
    for (mode, scene) in [("api-key", "with_key"), ("mtls", "with_certificate")] {
        let mut broker = Broker::guarded(mode, &[]);
        broker.use_tls(&authority);
        if mode == "mtls" {
            broker.give_file("tls-client-ca", authority.pem());
            broker.give_file(
                "trust-file",
                "[[certificates]]\nprincipal = 'mq.admin'\ncommon_name = 'ops'\n",
            );
        }
        broker.write("ca.pem", authority.pem());
        broker.write("ops.pem", format!("{}{}", issued.certificate, issued.key));
        play("with_pika.py", &broker.with_amqp(), scene);
    }
}
