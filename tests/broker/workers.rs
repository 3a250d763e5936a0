//! The SDK's worker, and the command line for queues, routers and signals.

use std::{fs, future::pending, process::Stdio, sync::Arc, time::Duration};

use mq_client::{Client, Delivery, Failure, Worker, WorkerOptions};
use mq_harness::{Broker, assert_has, column, eventually, payloads_of, signal};
use rustix::process::Signal;
use serde_json::json;
use tokio::{runtime::Runtime, sync::Barrier};

use crate::subscriptions::queue_of;

fn worker(broker: &Broker, options: WorkerOptions) -> Worker {
    Client::new(&broker.url).unwrap().subscription("s", "q").worker(options)
}

#[test]
fn a_worker_acks_only_what_its_handler_finished() {
    let (broker, queue) = queue_of(6, json!({"max_deliveries": 2, "backoff_ms": [0]}));
    let handler = async |delivery: Delivery| match (delivery.record.offset, delivery.attempt) {
        (1, 1) | (2, _) => Err(Failure::from(std::io::Error::other("out of ink"))),
        (3, _) => Err(Failure::reject("malformed")),
        (4, _) => panic!("a bug in the handler"),
        _ => Ok(()),
    };
    let run =
        worker(&broker, WorkerOptions::default().stop_at_end(true)).run(handler, pending::<()>());
    let report = Runtime::new().unwrap().block_on(run).unwrap();
    assert_eq!([report.acked, report.nacked, report.rejected], [3, 5, 1]);
    let mut letters = queue.dead_letters();
    letters.as_array_mut().unwrap().sort_by_key(|it| it["record"]["offset"].as_u64());
    assert_eq!(
        column(&letters, "reason"),
        json!(["out of ink", "malformed", "the handler panicked"])
    );
}

#[test]
fn a_handlers_own_delay_replaces_the_subscriptions_backoff() {
    let (broker, _queue) = queue_of(1, json!({"backoff_ms": [3_600_000]}));
    let handler = async |delivery: Delivery| match delivery.attempt {
        1 => Err(Failure::retry_after("busy", Duration::ZERO)),
        _ => Ok(()),
    };
    let run =
        worker(&broker, WorkerOptions::default().stop_at_end(true)).run(handler, pending::<()>());
    let report = Runtime::new().unwrap().block_on(run).unwrap();
    assert_eq!([report.nacked, report.acked], [1, 1]);
}

#[test]
fn a_worker_runs_handlers_side_by_side_and_keeps_their_leases() {
    let (broker, queue) = queue_of(4, json!({"lease_ms": 3000}));
    let all_four = Arc::new(Barrier::new(4));
    let handler = |_| {
        let all_four = Arc::clone(&all_four);
        async move {
            all_four.wait().await;
            tokio::time::sleep(Duration::from_millis(4000)).await;
            Ok(())
        }
    };
    let run = worker(&broker, WorkerOptions::default().concurrency(4).stop_at_end(true))
        .run(handler, pending::<()>());
    Runtime::new().unwrap().block_on(run).unwrap();
    assert_eq!(queue.counts(["delivered", "acked"]), [4, 4]);
}

#[test]
fn a_worker_outlasts_a_restart_and_releases_what_it_holds_at_shutdown() {
    let (mut broker, mut queue) = queue_of(1, json!({"lease_ms": 600_000}));
    let (runtime, (stop, stopped)) =
        (Runtime::new().unwrap(), tokio::sync::oneshot::channel::<()>());
    let options = WorkerOptions::default().concurrency(3).shutdown_grace(Duration::ZERO);
    let running = runtime.spawn(worker(&broker, options).run(|_| pending(), stopped));
    eventually("it holds one", || queue.counts(["in_flight"]) == [1]);
    broker.crash_and_restart();
    queue.reconnect();
    broker.fill("s", 0, [1]);
    eventually("it holds both", || queue.counts(["in_flight"]) == [2]);
    drop(stop);
    assert_eq!(runtime.block_on(running).unwrap().unwrap().released, 2);
    assert_eq!(column(&queue.receive(9), "attempt"), json!([1, 1]));
}

#[test]
fn work_gives_each_record_to_a_command_and_acks_on_exit_0() {
    let (broker, queue) = queue_of(0, json!({"max_deliveries": 2, "backoff_ms": [0]}));
    broker.fill("s", 0, ["good", "bad", "fatal", "$(also good)"]);
    let script = r#"p=$(cat); case $p in bad) echo "no luck" >&2; exit 1;; fatal) exit 9;; esac; echo "$MQ_OFFSET $p""#;
    assert_has(
        &broker.cli(&["work", "s", "q", "--", "/no/such/program"]).failure(1),
        &["cannot run"],
    );
    let done =
        broker.cli(&["work", "s", "q", "--drain", "--reject-on", "9", "--", "sh", "-c", script]);
    assert_has(&done.stderr, &["2 acked, 2 failed, 1 rejected"]);
    assert_eq!((done.code, &*done.stdout), (Some(1), &b"0 good\n3 $(also good)\n"[..]));
    assert_has(
        &broker.cli(&["dead-letter", "list", "s", "q"]).text(),
        &["exit status: 1: no luck", "fatal"],
    );
    assert_has(&broker.cli(&["dead-letter", "redrive", "s", "q", "0:0"]).text(), &["Redrove 1"]);
    assert_has(&broker.cli(&["dead-letter", "discard", "s", "q"]).failure(1), &["--yes"]);
    assert_eq!(
        broker.cli(&["--json", "dead-letter", "discard", "s", "q", "--yes"]).json()["discarded"],
        1
    );
    assert_eq!(queue.counts(["ready", "dead_letters"]), [1, 0]);
}

#[test]
fn work_that_is_stopped_ends_its_command_and_releases_the_record() {
    let (broker, queue) = queue_of(1, json!({"lease_ms": 600_000}));
    let pid_file = broker.scratch.path().join("pid");
    let script = format!("echo $$ > {}; exec sleep 60", pid_file.display());
    let mut work = broker
        .cli_command(&["work", "s", "q", "--grace", "0s", "--", "sh", "-c", &script])
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let pid = || fs::read_to_string(&pid_file).unwrap_or_default();
    eventually("the command runs", || pid().ends_with('\n'));
    signal(work.id(), Signal::TERM);
    assert!(work.wait().unwrap().success());
    eventually("the command is gone", || {
        fs::read(format!("/proc/{}/cmdline", pid().trim())).unwrap_or_default().is_empty()
    });
    assert_eq!(queue.receive(1)[0]["attempt"], 1);
}

#[test]
fn the_command_line_covers_subscriptions() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, 0..2);
    let cli = |line: &str| {
        broker.cli(&[&["subscription"][..], &line.split(' ').collect::<Vec<_>>()].concat())
    };
    assert_has(
        &cli("create s q --lease 10m --backoff 1s,2h --max-deliveries 7").text(),
        &["10m", "1s,2h"],
    );
    for verb in ["extend", "release", "nack --delay 0s --reason why", "reject", "ack"] {
        cli("seek s q --to start").text();
        let id = cli("receive s q --json").json()["deliveries"][0]["delivery_id"]
            .as_str()
            .unwrap()
            .to_owned();
        assert_has(&cli("deliveries s q --state in_flight").text(), &[&id, "cli"]);
        assert_has(&cli(&format!("{verb} s q {id}")).text(), &["1 of 1"]);
    }
    assert_has(&cli("ack s q junk").failure(1), &["junk"]);
    assert_eq!(payloads_of(&cli("receive s q --ack --json").json()["deliveries"]), json!([1]));
    assert_has(
        &cli("journal s q --offset 0").text(),
        &["released", "nacked", ": why", "dead_lettered", "acked"],
    );
    assert_eq!(cli("show s q --json").json()["acked"], 2);
    cli("delete s q --yes").text();
    assert_has(&cli("list s").text(), &["no subscriptions"]);
}

#[test]
fn the_command_line_covers_routers_and_signals() {
    let broker = Broker::with_stream(json!({}));
    let cli = |line: &str| broker.cli(&line.split(' ').collect::<Vec<_>>());
    assert_has(
        &cli("router create r --source s --rule type=a.>,header.h=v:eu,audit").text(),
        &["type=a.>,header.h=v", "eu,audit"],
    );
    cli("publish s x --type a.b --header h=v").text();
    eventually("it is held", || cli("router list").text().contains("held: destination 'audit'"));
    assert_has(
        &cli("router create r --source s --rule nonsense").failure(2),
        &["CONDITIONS:STREAMS"],
    );
    cli("router delete r --yes").text();
    assert_has(&cli("router show r").failure(1), &["router_not_found"]);

    assert_has(&cli("signal request ping hello").failure(1), &["nobody is listening"]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let heard = cli("signal listen * -n 1 --json").json();
            cli(&format!("signal send {} pong", heard["reply_to"].as_str().unwrap())).text();
        });
        eventually("an answer comes", || {
            cli("signal request ping hello --wait 50s").stdout.ends_with(b"pong\n")
        });
    });
}

#[test]
fn a_drain_waits_for_a_throttle_and_fails_at_a_pause() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    broker.fill("s", 0, 0..3);
    broker.steer("pause", "subscription:s/q");
    assert_has(&broker.cli_line("work s q --drain -- true").failure(3), &["paused", "3 jobs"]);
    broker.steer("resume", "subscription:s/q");
    broker.cli_line("control throttle subscription:s/q 1").text();
    broker.cli_line("work s q --drain -- true").text();
    assert_eq!(queue.counts(["acked", "ready"]), [3, 0]);
}
