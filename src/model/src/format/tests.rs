use super::*;
use crate::{Offset, PartitionKey, StreamId, Timestamp};

fn random_record<'a>(rng: &mut fastrand::Rng, headers: Headers<'a>) -> Record<'a> {
    let mut maybe = |text: &'a str| rng.bool().then_some(text);
    let (key, message_id, record_type) = (maybe(""), maybe("id-é"), maybe("a.b"));
    let (correlation_id, reply_to, hops) = (maybe("c"), maybe("r"), maybe("hops"));
    let payloads =
        [Payload::Null, Payload::Text(b""), Payload::Json(b"1.10"), Payload::Bytes(&[255; 300])];
    let delays =
        [None, Some(Delay::ForMs(rng.u64(..))), Some(Delay::Until(Timestamp(rng.i64(..))))];
    Record {
        payload: payloads[rng.usize(..4)],
        key: key.map(str::as_bytes),
        message_id,
        record_type,
        headers: if rng.bool() { headers } else { Headers::default() },
        correlation_id,
        reply_to,
        priority: rng.bool().then(|| rng.u8(..10)),
        delay: delays[rng.usize(..3)],
        ttl_ms: rng.bool().then(|| rng.u64(..)),
        producer_time: rng.bool().then(|| Timestamp(rng.i64(..))),
        hops: hops.map(str::as_bytes),
        envelope: rng.bool().then_some(b"envelope"),
        hidden: rng.bool(),
        quarantined: false,
    }
}

fn random_body<'a>(rng: &mut fastrand::Rng, headers: Headers<'a>) -> (Vec<Record<'a>>, BatchBody) {
    let records: Vec<_> = (0..rng.usize(1..20)).map(|_| random_record(rng, headers)).collect();
    let producer = rng.bool().then(|| ProducerStamp { id: rng.u64(..), epoch: 3, sequence: 9 });
    let mut builder = BodyBuilder::new(producer, 0);
    for record in &records {
        builder.push(record);
    }
    (records, builder.finish())
}

const PAIRS: [(&str, Option<&[u8]>); 3] = [("a", Some(&[0, 255])), ("a", None), ("", Some(b""))];

#[test]
fn records_read_back_as_they_were_written() {
    let mut buffer = Vec::new();
    let headers = Headers::encode(PAIRS, &mut buffer);
    assert_eq!(headers.iter().collect::<Vec<_>>(), PAIRS);
    for seed in 0..500 {
        let (records, body) = random_body(&mut fastrand::Rng::with_seed(seed), headers);
        let decoded: Vec<_> = Records::new(&body.bytes).unwrap().map(Result::unwrap).collect();
        assert_eq!(decoded, (0..).zip(records).collect::<Vec<_>>(), "seed {seed}");
    }
}

#[test]
fn mangled_bodies_are_refused_without_a_panic() {
    let mut buffer = Vec::new();
    let headers = Headers::encode(PAIRS, &mut buffer);
    let mut refused = 0;
    for seed in 0..5000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = random_body(&mut rng, headers).1.bytes.to_vec();
        for _ in 0..rng.usize(1..8) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        bytes.truncate(rng.usize(1..=bytes.len()));
        for record in Records::new(&bytes).into_iter().flatten() {
            match record {
                Ok((_, record)) => assert!(record.headers.content_bytes() <= bytes.len()),
                Err(Malformed) => refused += 1,
            }
        }
    }
    assert!(refused > 1000);
}

#[test]
fn a_header_is_valid_only_unchanged_and_in_its_place() {
    let key = PartitionKey { stream: StreamId(7), partition: 2 };
    let header = BatchHeader {
        body_bytes: 1,
        body_crc: 2,
        base_offset: Offset(3),
        time: Timestamp(4),
        records_before: 6,
        hidden_before: 5,
        records: 6,
        span: 7,
        hidden: 8,
    };
    let bytes = header.encode(key, 100);
    assert_eq!(BatchHeader::decode(&bytes, key, 100), Ok(header));
    assert!(BatchHeader::decode(&bytes, key, 101).is_err());
    assert!(BatchHeader::decode(&bytes, PartitionKey { partition: 3, ..key }, 100).is_err());
    for bit in 0..bytes.len() * 8 {
        let mut flipped = bytes;
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(BatchHeader::decode(&flipped, key, 100).is_err(), "bit {bit}");
    }
}
