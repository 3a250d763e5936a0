//! `mq cli` and `mq bench`.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use mq_harness::{Broker, assert_has, column, mq, private_address, run, signal};
use serde_json::json;

#[test]
fn files_published_before_kill_9_are_consumed_byte_for_byte_after_it() {
    let mut broker = Broker::start();
    let mut log =
        b"plain\n\n  spaces \r\t\n\x1b[31mcolour\x00\nlatin-1 \xe9\n{\"json\": 1}\n".to_vec();
    log.extend((0..5000).flat_map(|number| format!("line {number}\n").into_bytes()));
    let jsonl =
        b"{\"price\": 1.10,  \"id\":123456789012345678901234567890}\n[\"\\u00e9\"]\n7\n".to_vec();
    for (stream, content) in [("app.log", &log), ("events.jsonl", &jsonl)] {
        broker.cli(&["stream", "create", stream]).text();
        assert_has(
            &broker.cli(&["publish", stream, "--file", &broker.write(stream, content)]).text(),
            &["Published"],
        );
    }
    broker.crash_and_restart();
    for (stream, content) in [("app.log", &log), ("events.jsonl", &jsonl)] {
        assert_eq!(&broker.cli(&["group", "consume", stream, "g", "--raw"]).bytes(), content);
        assert_eq!(broker.cli(&["group", "consume", stream, "g", "--raw"]).bytes(), b"");
    }
    assert_eq!(broker.payloads("events.jsonl")[2], 7);
}

#[test]
fn a_bad_line_is_reported_with_its_number_and_what_was_published() {
    let broker = Broker::with_stream(json!({"max_record_bytes": 100}));
    let file =
        broker.write("input.jsonl", format!("1\r\n\r\n2\n{{oops\n3\n\"{}\"\n4\n", "x".repeat(101)));
    let failure = broker.cli(&["publish", "s", "--file", &file]).failure(1);
    assert_has(
        &failure,
        &["line 4 of", "2 records before it were published", "--from-line 4", "not JSON"],
    );

    let resumed = broker.cli(&["publish", "s", "--file", &file, "--from-line", "5", "--json"]);
    assert_has(
        &String::from_utf8_lossy(&resumed.stdout),
        &[r#""published":1"#, r#""failed_line":6"#],
    );
    assert_has(&resumed.failure(1), &["line 6 of", "max_record_bytes"]);
    assert_eq!(broker.payloads("s"), json!([1, 2, 3]));
}

#[test]
fn an_argument_and_standard_input_are_published_with_their_labels() {
    let broker = Broker::with_stream(json!({}));
    let receipt = broker
        .cli(&[
            "publish",
            "s",
            "two\nlines",
            "--key",
            "k",
            "--header",
            "a=b=c",
            "--type",
            "t.u",
            "--json",
        ])
        .json();
    assert_eq!(receipt["offset"], 0);
    for expected in ["Published 2 records to s.", "2 had been stored before"] {
        assert_has(
            &run(&mut broker.cli_command(&["publish", "s", "--message-id", "run"]), b"a\nb").text(),
            &[expected],
        );
    }
    run(
        &mut broker.cli_command(&["publish", "s", "--format", "records"]),
        br#"{"payload": {"x": 1}, "key": "own"}"#,
    )
    .text();
    assert_eq!(broker.payloads("s"), json!(["two\nlines", "a", "b", {"x": 1}]));
    assert_eq!(
        broker.cli(&["read", "s", "--type", "t.*", "--header", "a=b=c", "--json"]).json()["key"],
        "k"
    );
    assert_eq!(broker.cli(&["read", "s", "--offset", "1", "-n", "2", "--raw"]).text(), "a\nb\n");
    assert_eq!(
        broker.cli(&["tail", "s", "--since", "1h", "--key", "own", "-n", "1", "--raw"]).text(),
        "{\"x\": 1}\n"
    );
}

#[test]
fn streams_and_groups_are_managed_with_sizes_and_durations_as_people_type_them() {
    let broker = Broker::start();
    broker
        .cli(&[
            "stream",
            "create",
            "s",
            "--max-bytes",
            "1.5GiB",
            "--max-age",
            "2d",
            "--when-full",
            "Reject",
        ])
        .text();
    let updated = broker.cli(&["--json", "streams", "update", "s", "--dedup-window", "90s"]).json();
    assert_eq!(
        (&updated["retention"], &updated["dedup_window_ms"]),
        (&json!({"max_age_ms": 172_800_000, "max_bytes": 3 << 29}), &json!(90_000))
    );
    assert_has(&broker.cli(&["stream", "list"]).text(), &["STREAM", "2d or 1.5 GiB"]);

    broker.fill("s", 0, 0..5);
    broker.cli(&["group", "create", "s", "g", "--lease", "1m"]).text();
    let generation = broker
        .cli(&["group", "poll", "s", "g", "--consumer-id", "c", "--json"])
        .json()["generation"]
        .to_string();
    broker
        .cli(&[
            "group",
            "commit",
            "s",
            "g",
            "--next-offset",
            "2",
            "--consumer-id",
            "c",
            "--generation",
            &generation,
        ])
        .text();
    broker.cli(&["group", "heartbeat", "s", "g", "--consumer-id", "c"]).text();
    assert_has(
        &broker.cli(&["group", "consume", "s", "g", "--consumer-id", "other"]).stderr,
        &["other members hold"],
    );
    broker.cli(&["group", "leave", "s", "g", "--consumer-id", "c"]).text();
    assert_eq!(broker.cli(&["group", "consume", "s", "g", "-n", "2", "--raw"]).text(), "2\n3\n");
    assert_eq!(
        column(&broker.cli(&["group", "list", "s", "--json"]).json()["groups"], "lag"),
        json!([1])
    );
    assert_eq!(
        broker.cli(&["group", "seek", "s", "g", "--to", "start", "--json"]).json()["lag"],
        5
    );
    broker.cli(&["group", "delete", "s", "g", "--yes"]).text();

    assert_has(&broker.cli(&["stream", "delete", "s"]).failure(1), &["5 records", "--yes"]);
    broker.cli(&["stream", "delete", "s", "--yes"]).text();
    for (command, expected) in [
        ("health", "insecure-local"),
        ("ready", "ready"),
        ("metrics", "mq_commands_total"),
        ("openapi", "\"paths\""),
    ] {
        assert_has(&broker.cli(&[command]).text(), &[expected]);
    }
}

#[test]
fn exit_codes_tell_a_refusal_from_wrong_usage_and_from_an_absent_broker() {
    let broker = Broker::start();
    assert_has(
        &broker.cli(&["read", "absent"]).failure(1),
        &["does not exist", "stream_not_found"],
    );
    assert_has(&broker.cli(&["stream", "create", "s", "--max-age", "7"]).failure(2), &["7d"]);
    let nobody = private_address().to_string();
    assert_has(
        &run(&mut mq(&["cli", "--target", &nobody, "stream", "list"]), b"").failure(3),
        &[&nobody, "mq serve"],
    );
    assert_has(&run(&mut mq(&["completions", "bash"]), b"").text(), &["--max-bytes"]);
}

#[test]
fn users_text_reaches_a_terminal_without_its_control_codes() {
    let broker = Broker::with_stream(json!({}));
    let hostile = "\u{1b}]0;title\u{7}\u{9b}2J\r\u{202e}";
    broker.publish("s", json!({"payload": hostile, "key": hostile})).is(201);
    broker.post("s/groups/g/poll", json!({"consumer_id": hostile})).is(200);
    for args in [&["read", "s"][..], &["read", "s", "--json"], &["group", "show", "s", "g"]] {
        let shown = broker.cli(args).text();
        assert!(
            shown.contains("title")
                && shown.chars().all(|it| it == '\n' || it == ' ' || it.is_ascii_graphic()),
            "{shown:?}"
        );
    }
    assert_eq!(broker.cli(&["read", "s", "--json"]).json()["payload"], hostile);
}

#[test]
fn a_closed_pipe_or_ctrl_c_ends_a_consumer_quietly_and_it_leaves_its_group() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, vec!["x".repeat(1000); 3000]);
    for (group, lines, lag) in [("piped", 1, 3000), ("interrupted", 3000, 0)] {
        let mut command = broker.cli_command(&["group", "consume", "s", group, "--follow"]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().take(lines).count(), lines);
        if lag == 0 {
            signal(child.id(), rustix::process::Signal::INT);
        }
        let finished = child.wait_with_output().unwrap();
        assert_eq!((finished.status.code(), finished.stderr), (Some(0), Vec::new()));
        let group = broker.get(&format!("s/groups/{group}")).is(200);
        assert_eq!((&group["members"], &group["lag"]), (&json!([]), &json!(lag)));
    }
}

#[test]
fn bench_counts_what_was_stored_and_cleans_up() {
    let broker = Broker::start();
    let report = run(
        &mut mq(&[
            "bench",
            "--target",
            &broker.url,
            "--duration",
            "200ms",
            "--streams",
            "3",
            "--json",
        ]),
        b"",
    )
    .json();
    assert_eq!(report["records"], broker.metric("mq_published_records_total"));
    assert!(report["p50_ms"].as_f64() <= report["p99_ms"].as_f64());
    let created = broker.audit("").into_iter().find(|it| it["action"] == "stream.create").unwrap();
    assert_eq!(created["detail"]["when_full"], "drop_oldest", "a long run would be refused");
    assert_eq!(broker.get("/v1/streams").is(200)["streams"], json!([]));
}

#[test]
fn consume_says_so_when_another_member_holds_what_is_unread() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, [json!("text"), json!({"a": 1})]);
    broker.post("s/groups/g/poll", json!({"consumer_id": "other"})).is(200);
    broker.cli(&["group", "consume", "s", "g"]).failure(3);
    broker.post("s/groups/g/leave", json!({"consumer_id": "other"})).is(200);
    assert_eq!(
        broker.cli(&["group", "consume", "s", "g", "--jsonl"]).text(),
        "\"text\"\n{\"a\":1}\n"
    );
}

#[test]
fn bench_drains_a_backlog_and_leaves_the_delayed_records() {
    let broker = Broker::start();
    let args = ["bench", "--target", &broker.url, "--drain", "2000", "--delayed", "150", "--json"];
    assert_eq!(run(&mut mq(&args), b"").json()["records"], 2000);
    assert_eq!(broker.get("/v1/streams").is(200)["streams"], json!([]));
}

#[test]
fn deliver_at_takes_a_time_a_date_or_a_duration_from_now() {
    let broker = Broker::with_stream(json!({}));
    for time in ["2120-01-31T01:00:00+01:00", "2120-01-31", "2h", "in 2h"] {
        broker.cli(&["publish", "s", "job", "--deliver-at", time]).text();
    }
    let due = column(&broker.read_all("s", 0).0, "deliver_at");
    assert_has(due[1].as_str().unwrap(), &["2120-01-31T00:00:00"]);
    assert_eq!(due[0], due[1]);
    assert_eq!(broker.subscribe("s", "q", json!({})).counts(["ready", "delayed"]), [0, 4]);
    let past = broker.cli(&["publish", "s", "job", "--deliver-at", "2h ago"]);
    assert_has(&past.failure(2), &["from now"]);
}

#[test]
fn a_drain_fails_for_jobs_that_never_succeeded_and_not_for_those_that_took_a_retry() {
    let broker = Broker::with_stream(json!({}));
    broker.subscribe("s", "q", json!({"max_deliveries": 2, "backoff_ms": [0]}));
    let script = r#"test "$MQ_ATTEMPT" -ge "$(cat)""#;
    let drain = || broker.cli(&["work", "s", "q", "--drain", "--", "sh", "-c", script]);
    broker.fill("s", 0, [1, 2]);
    drain().text();
    broker.fill("s", 0, [3, 1, 3]);
    assert_has(&drain().failure(1), &["error: 2 jobs failed"]);
}
