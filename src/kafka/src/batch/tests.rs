use std::io::Write;

use kafka_protocol::ResponseError as Code;
use mq_model::{
    Offset, Timestamp,
    format::{Headers, Payload, Record},
};

use super::*;
use crate::failure::Outcome;

const ROOM: usize = 64 * 1024;

/// A batch, and each of its records in words.
fn random_batch(rng: &mut fastrand::Rng) -> (Vec<u8>, Vec<String>) {
    let (mut writer, mut described, mut buffer) = (BatchWriter::default(), Vec::new(), Vec::new());
    for offset in 0..rng.u64(1..20) {
        let text = "é".repeat(rng.usize(..200));
        let pairs =
            [("h", Some(&b"1"[..])), ("h", None), ("", Some(&[0xff])), ("mq-type", Some(&[]))];
        let record = Record {
            payload: [Payload::Null, Payload::Text(text.as_bytes()), Payload::Bytes(&[0xff])]
                [rng.usize(..3)],
            key: [None, Some(&b""[..]), Some(&[0xfe])][rng.usize(..3)],
            headers: Headers::encode(pairs.into_iter().filter(|_| rng.bool()), &mut buffer),
            message_id: rng.bool().then_some("m"),
            record_type: rng.bool().then_some("t"),
            producer_time: Some(Timestamp(rng.i64(0..) >> rng.u8(..63))),
            ..Record::default()
        };
        assert!(!writer.push((Offset(offset), Timestamp(0)), &record, writer.len() + 6));
        assert!(writer.push((Offset(offset), Timestamp(0)), &record, usize::MAX));
        described.push(format!("{record:?}"));
    }
    (writer.finish(), described)
}

fn reseal(batch: &mut [u8]) {
    let (length, crc) = (batch.len() as u32 - 12, crc32c::crc32c(&batch[CHECKED_FROM..]));
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
}

/// Codec 5 stands for snappy as Java frames it.
fn compressed(batch: &[u8], codec: u8) -> Vec<u8> {
    let (mut out, body) = (batch[..HEADER_BYTES].to_vec(), &batch[HEADER_BYTES..]);
    let snappy = |block| snap::raw::Encoder::new().compress_vec(block).unwrap();
    out[22] = if codec == 5 { 2 } else { codec };
    match codec {
        0 => out.extend(body),
        1 => flate2::write::GzEncoder::new(&mut out, Default::default()).write_all(body).unwrap(),
        2 => out.extend(snappy(body)),
        3 => lz4_flex::frame::FrameEncoder::new(&mut out).auto_finish().write_all(body).unwrap(),
        4 => zstd::stream::copy_encode(body, &mut out, 1).unwrap(),
        _ => {
            out.extend(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01");
            body.chunks(100).map(snappy).for_each(|block| {
                out.extend((block.len() as u32).to_be_bytes().into_iter().chain(block))
            });
        }
    }
    reseal(&mut out);
    out
}

fn read(batch: &[u8]) -> Outcome<Vec<String>> {
    let mut described = Vec::new();
    Batch::parse(batch, 7, &mut { ROOM })?.for_each(|record| {
        described.push(format!("{record:?}"));
        Ok(())
    })?;
    Ok(described)
}

#[test]
fn records_come_back_as_they_were_through_every_codec() {
    for seed in 0..300 {
        let (batch, records) = random_batch(&mut fastrand::Rng::with_seed(seed));
        assert_eq!(read(&compressed(&batch, seed as u8 % 6)).unwrap(), records, "seed {seed}");
    }
}

#[test]
fn decompression_stops_at_the_limit() {
    let mut bomb = random_batch(&mut fastrand::Rng::with_seed(0)).0;
    bomb.resize(HEADER_BYTES + ROOM + 1, 0);
    (1..6).for_each(|codec| {
        assert_eq!(read(&compressed(&bomb, codec)).unwrap_err().code, Code::MessageTooLarge)
    });
}

#[test]
fn a_mangled_batch_is_refused_or_has_the_records_that_it_claims() {
    let mut refused = 0;
    for seed in 0..6000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut batch = compressed(&random_batch(&mut rng).0, seed as u8 % 6);
        for _ in 0..rng.usize(1..4) {
            let place = rng.usize(CHECKED_FROM..batch.len());
            batch[place] = [0, 0x7f, 0xff, rng.u8(..)][rng.usize(..4)];
        }
        batch.truncate(if rng.u8(..4) == 0 {
            rng.usize(HEADER_BYTES..batch.len())
        } else {
            usize::MAX
        });
        reseal(&mut batch);
        match read(&batch) {
            Ok(records) => {
                assert_eq!((records.len() as u32).to_be_bytes(), batch[57..61], "seed {seed}")
            }
            Err(_) => refused += 1,
        }
    }
    assert!((3000..6000).contains(&refused), "{refused}");
}
