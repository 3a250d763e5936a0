use fastrand::Rng;

use super::{value::put_long, *};
use crate::{
    Timestamp,
    format::{Headers, Record},
};

fn random_bytes(rng: &mut Rng, most: usize) -> Vec<u8> {
    let is_text = rng.bool();
    let length = rng.usize(..=most);
    (0..length).map(|_| if is_text { rng.alphabetic() as u8 } else { rng.u8(..) }).collect()
}

fn put_random_value(rng: &mut Rng, depth: u8, out: &mut Vec<u8>) {
    let tags = &b"VtbBsuIifDlLdTSxAF"[..if depth < 3 { 18 } else { 16 }];
    let tag = tags[rng.usize(..tags.len())];
    out.push(tag);
    let width = match tag {
        b'V' => 0,
        b't' | b'b' | b'B' => 1,
        b's' | b'u' => 2,
        b'I' | b'i' | b'f' => 4,
        b'D' => 5,
        b'S' | b'x' => return put_long(out, |out| out.extend(random_bytes(rng, 9))),
        b'F' => return put_long(out, |out| out.extend(random_table(rng, depth + 1))),
        b'A' => {
            return put_long(out, |out| {
                (0..rng.u8(..3)).for_each(|_| put_random_value(rng, depth + 1, out));
            });
        }
        _ => 8,
    };
    out.extend((0..width).map(|_| rng.u8(..)));
}

/// Its names are in no order.
fn random_table(rng: &mut Rng, depth: u8) -> Vec<u8> {
    let (mut table, mut names) = (Vec::new(), ["z", "a", "", "é", "traceparent"]);
    rng.shuffle(&mut names);
    for name in &names[..rng.usize(..=names.len())] {
        value::put_name(&mut table, name);
        put_random_value(rng, depth, &mut table);
    }
    table
}

fn random_message(rng: &mut Rng) -> Message {
    let (table, texts) = (random_table(rng, 0), [(); 9].map(|()| random_bytes(rng, 6)));
    let numbers = rng.u64(..).to_be_bytes();
    let mut texts = texts.iter().map(|it| rng.bool().then_some(&it[..])).collect::<Vec<_>>();
    let mut text = || texts.pop().unwrap();
    let properties = Properties {
        content_type: text(),
        content_encoding: text(),
        headers: rng.bool().then_some(&table),
        delivery_mode: rng.bool().then_some(&numbers[..1]),
        priority: rng.bool().then_some(&numbers[1..2]),
        correlation_id: text(),
        reply_to: text(),
        expiration: rng.bool().then_some(b"060000"),
        message_id: text(),
        timestamp: rng.bool().then_some(&numbers),
        message_type: text(),
        user_id: text(),
        app_id: text(),
        cluster_id: text(),
    };
    let mut bytes = Vec::new();
    properties.encode(&mut bytes);
    Message {
        exchange: ["", "x"][rng.usize(..2)].into(),
        routing_key: ["", "k.é"][rng.usize(..2)].into(),
        properties: bytes.into(),
        body: random_bytes(rng, 20).into(),
    }
}

fn properties_of(record: Record<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    Outgoing::new(record, "q").write_properties((Timestamp(0), || "id".into()), None, &mut bytes);
    bytes
}

#[test]
fn a_message_comes_out_of_its_record_byte_for_byte() {
    let mut buffers = Buffers::default();
    for seed in 0..5000 {
        let message = random_message(&mut Rng::with_seed(seed));
        assert_eq!(message.routing(), Ok(Routing::default()), "seed {seed}");
        let record = message.to_record(None, None, &mut buffers).unwrap();
        let out = Outgoing::new(record, "q");
        assert_eq!(
            (out.exchange(), out.routing_key(), out.body(), &properties_of(record)[..]),
            (&*message.exchange, &*message.routing_key, &message.body[..], &message.properties[..]),
            "seed {seed}"
        );
    }
}

fn damage(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(..=bytes.len());
        match (rng.u8(..4), bytes.get_mut(at)) {
            (0, Some(byte)) => *byte = rng.u8(..),
            (1, Some(byte)) => *byte ^= 1 << rng.u8(..8),
            (2, _) => bytes.truncate(at),
            _ => bytes.insert(at, b"AFS\0\xff"[rng.usize(..5)]),
        }
    }
    bytes
}

#[test]
fn damaged_properties_are_refused_or_can_be_stored_and_delivered() {
    let (mut buffers, mut taken) = (Buffers::default(), 0);
    for seed in 0..50_000 {
        let rng = &mut Rng::with_seed(seed);
        let message = random_message(rng);
        let message = Message { properties: damage(rng, &message.properties).into(), ..message };
        if message.routing().is_ok() {
            let record = message.to_record(None, None, &mut buffers).unwrap();
            assert!(Properties::decode(&properties_of(record)).is_ok(), "seed {seed}");
            taken += 1;
        }
    }
    assert!((1000..40_000).contains(&taken), "{taken}");
}

#[test]
fn a_record_with_a_damaged_envelope_can_be_delivered_and_dead_lettered() {
    let arguments = Table::from([("x-dead-letter-exchange".into(), "dead".into())]);
    let (queue, mut buffers) = (QueueDef::new("q", arguments).unwrap(), Buffers::default());
    for seed in 0..20_000 {
        let (rng, mut buffer) = (&mut Rng::with_seed(seed), Vec::new());
        let message = random_message(rng);
        let record = message.to_record(None, None, &mut buffers).unwrap();
        let envelope = damage(rng, record.envelope.unwrap());
        let record = Record { envelope: Some(&envelope), ..record };
        let letter = DeadLetter::new(record, &queue, Reason::Expired, Timestamp(0)).unwrap();
        for record in [record, letter.to_record(None, &mut buffer)] {
            assert!(Properties::decode(&properties_of(record)).is_ok(), "seed {seed}");
        }
    }
}

#[test]
fn a_table_that_is_nested_without_end_is_refused() {
    let mut table = Vec::new();
    for left in (0..100_000_u32).rev() {
        table.extend([0, b'F'].into_iter().chain((6 * left).to_be_bytes()));
    }
    assert!(Value::decode_table(&table).is_err());
    assert!(Value::decode_table(&table[table.len() - 6 * 30..]).is_ok());
}

#[test]
fn a_header_that_is_rewritten_loses_its_type_and_its_old_value() {
    let (mut table, mut bytes, mut buffers) = (Vec::new(), Vec::new(), Buffers::default());
    Value::Integer(4242).encode_field("pin", &mut table);
    Value::Integer(7).encode_field("tries", &mut table);
    Properties { headers: Some(&table), ..Properties::default() }.encode(&mut bytes);
    let message = Message { properties: bytes.into(), ..random_message(&mut Rng::with_seed(0)) };
    let (record, mut encoded) = (message.to_record(None, None, &mut buffers).unwrap(), Vec::new());
    let pairs = [("pin", Some(&b"***"[..])), ("tries", Some(b"7"))];
    let headers = Headers::encode(pairs, &mut encoded);
    let envelope = after_rewrite(&record, headers).unwrap();
    assert!(!envelope.windows(2).any(|it| it == 4242_u16.to_be_bytes()));
    let properties = properties_of(Record { headers, envelope: Some(&envelope), ..record });
    assert_eq!(
        Message { properties: properties.into(), ..message.clone() }.headers(),
        Table::from([("pin".into(), "***".into()), ("tries".into(), Value::Integer(7))])
    );
}

#[test]
fn any_name_has_a_stream_of_its_own() {
    let long = "é".repeat(127);
    let names = ["jobs", "a b", "a_b", "a/b", ".", "..", "mq.audit", "celery@host.pidbox", &long];
    let streams = names.map(stream_name);
    assert_eq!(streams[0].as_str(), "jobs");
    assert_eq!(std::collections::BTreeSet::from_iter(&streams).len(), names.len());
    streams.iter().for_each(|it| drop(Name::new("stream", it.as_str()).unwrap()));
}
