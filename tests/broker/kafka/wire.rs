//! Every version of every request, and frames that are none.

use std::{io::Write, net::Shutdown};

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::{samples::sample_of, *};

/// All that the broker advertises, but for the versions of Produce that it only claims.
fn advertised(kafka: &mut Kafka) -> Vec<(ApiKey, i16)> {
    let apis = kafka.call(3, &ApiVersionsRequest::default()).api_keys;
    let all = apis.into_iter().flat_map(|it| {
        (it.min_version..=it.max_version)
            .map(move |version| (it.api_key.try_into().unwrap(), version))
    });
    all.filter(|it| !matches!(it, (ApiKey::Produce, 0..3))).collect()
}

#[test]
fn every_advertised_version_is_served_and_in_the_manual_and_no_other_is() {
    let (broker, mut kafka) = start(json!({}));
    let (all, manual) = (advertised(&mut kafka), include_str!("../../../docs/kafka.md"));
    for versions in all.chunk_by(|first, second| first.0 == second.0) {
        let ((key, first), (_, last)) = (versions[0], versions[versions.len() - 1]);
        assert_has(manual, &[&format!("{key:?} {first}–{last}")]);
        for version in first..=last + 1 {
            let ((mut frame, is_right), mut kafka) =
                (sample_of(key, version.min(last)), broker.kafka());
            frame[3] = version as u8;
            kafka.send_frame(&frame);
            match kafka.receive_frame() {
                Some(answer) if version <= last => assert!(is_right(answer), "{key:?} {version}"),
                Some(answer) => assert_eq!(
                    (key, decode::<ApiVersionsRequest>(0, answer).1.error_code),
                    (ApiKey::ApiVersions, Code::UnsupportedVersion.code())
                ),
                None => assert!(version > last, "{key:?} {version}"),
            }
        }
    }
    let unserved = kafka.call(0, &DescribeQuorumRequest::default());
    assert_eq!(unserved.error_code, Code::UnsupportedVersion.code());
    kafka.send(1, &WriteTxnMarkersRequest::default());
    assert_eq!(kafka.receive_frame(), None);
}

/// A batch whose body is `body`, compressed with gzip.
fn zipped(body: &[u8]) -> bytes::Bytes {
    let mut encoder =
        flate2::write::GzEncoder::new(values(&["a"])[..61].to_vec(), flate2::Compression::fast());
    encoder.write_all(body).unwrap();
    let mut batch = encoder.finish().unwrap();
    batch[22] = 1;
    let (length, crc) = (batch.len() as u32 - 12, crc32c::crc32c(&batch[21..]));
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch.into()
}

#[test]
fn no_frame_crashes_the_broker_or_takes_more_than_its_memory_cap() {
    let mut broker = Broker::stopped(&["--kafka-auto-create=false"]);
    let mut command = broker.command();
    // The allocator would reserve a GiB ahead, and the cap would not see that being used.
    command
        .args(["--kafka-listen", &broker.kafka_address().to_string()])
        .env("MIMALLOC_ARENA_RESERVE", "32MiB")
        .env("TOKIO_WORKER_THREADS", "2");
    broker.launch_as(command);
    broker.create("s", json!({}));
    let cap = Some(broker.memory_bytes("VmData") + (256 << 20));
    prlimit(
        Pid::from_raw(broker.pid() as i32),
        Resource::Data,
        Rlimit { current: cap, maximum: cap },
    )
    .unwrap();

    let mut kafka = broker.kafka();
    assert_eq!(kafka.produce("s", 0, zipped(&values(&["a"])[61..])), Ok(0));
    let mut bombs = produce_request("s", 0, zipped(&vec![0; 64 << 20]));
    bombs.topic_data = vec![bombs.topic_data[0].clone(); 50];
    assert!(
        kafka
            .call(11, &bombs)
            .responses
            .iter()
            .all(|it| it.partition_responses[0].error_code == Code::MessageTooLarge.code())
    );
    assert_eq!(kafka.call(1, &metadata_request(&["s"; 50_000])).topics.len(), 1);
    let samples = Vec::from_iter(
        advertised(&mut kafka).into_iter().map(|(key, version)| sample_of(key, version).0),
    );
    kafka.send(1, &metadata_request(&["s"; 50_001]));
    assert_eq!(kafka.receive_frame(), None);
    let claims = [32 << 20, u32::MAX].repeat(20).into_iter().map(|length| {
        let mut kafka = broker.kafka();
        kafka.socket.write_all(&length.to_be_bytes()).unwrap();
        kafka
    });
    let _silent: Vec<_> = claims.collect();

    let (rounds, mut answered) =
        (std::env::var("MQ_TEST_SEEDS").map_or(40, |it| it.parse().unwrap()), 0);
    for seed in 0..rounds * samples.len() {
        let (mut rng, mut frame, mut kafka) = (
            fastrand::Rng::with_seed(seed as u64),
            samples[seed % samples.len()].clone(),
            broker.kafka(),
        );
        for _ in 0..rng.usize(1..4) {
            let (place, noise) = (rng.usize(8..frame.len()), [rng.u8(..)]);
            let huge: [&[u8]; 6] = [
                &[0x7f, 0xff, 0xff, 0xff],
                &[0xff, 0xff, 0xff, 0xff, 0x07],
                &[0xff; 4],
                &[0x80, 0, 0, 0],
                &[0],
                &noise,
            ];
            let patch = huge[rng.usize(..6)];
            frame.splice(
                place..(place + if rng.bool() { patch.len() } else { 1 }).min(frame.len()),
                patch.iter().copied(),
            );
        }
        kafka.send_frame(&frame);
        // A request may wait for as long as it now asks to. Hanging up ends that.
        kafka.socket.set_read_timeout(Some(std::time::Duration::from_millis(50))).unwrap();
        answered += usize::from(kafka.socket.peek(&mut [0]).is_ok_and(|bytes| bytes > 0));
        let _ = kafka.socket.shutdown(Shutdown::Both);
    }
    assert!((1..rounds * samples.len()).contains(&answered));
    broker.create("after", json!({}));
    assert_eq!(broker.kafka().produce("after", 0, values(&["a"])), Ok(0));
    assert!(!broker.log().contains("panicked"));
}
