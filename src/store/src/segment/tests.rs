use std::fs;

use mq_model::{
    Offset, PartitionKey, Segment, StreamId, Target, Timestamp,
    format::{BodyBuilder, Payload, Placed, Record},
};

use super::*;
use crate::findings::Findings;

const ID: SegmentId = SegmentId {
    key: PartitionKey { stream: StreamId(1), partition: 0 },
    base_offset: Offset(0),
    generation: 0,
};

fn write(directory: &Path, rng: &mut fastrand::Rng) -> (Segment, Vec<Batch>) {
    let (mut segment, mut batches) = (Segment::new(Offset(0), 0), Vec::new());
    for offset in 0..20 {
        let (mut body, position) = (BodyBuilder::new(None, 0), segment.bytes);
        body.push(&Record {
            payload: Payload::Text(&b"MQb1".repeat(rng.usize(..3000))),
            ..Record::default()
        });
        let placed = Placed {
            base_offset: Offset(offset),
            span: 1,
            time: Timestamp(offset as i64),
            body: body.finish(),
        };
        batches.push(Batch {
            segment: Offset(0),
            position,
            header: segment.add(&placed, &mut Vec::new()),
            body: placed.body.bytes,
        });
    }
    let log = mq_model::AuditLog::Changes;
    SegmentWriter::new(directory)
        .write_segment(ID, &log.spec(log.default_retention()), &batches)
        .unwrap();
    (segment, batches)
}

fn mangle(path: &Path, rng: &mut fastrand::Rng) {
    let mut bytes = fs::read(path).unwrap();
    let mut stretch = || {
        let start = rng.usize(..bytes.len());
        start..bytes.len().min(start + (1 << rng.u8(..15)))
    };
    let (from, to) = (stretch(), stretch());
    match rng.u8(..5) {
        0 => bytes.truncate(to.start),
        1 => bytes[to].fill(0),
        2 => rng.fill(&mut bytes[to]),
        3 => drop(bytes.splice(to, bytes[from].to_vec())),
        _ => bytes[to.start] ^= 1,
    }
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_mangled_segment_or_index_gives_each_batch_as_it_was_or_names_it_as_damaged() {
    let mut damaged = 0;
    for seed in 0..400 {
        let (mut rng, directory, findings) = (
            fastrand::Rng::with_seed(seed),
            tempfile::tempdir().unwrap(),
            Findings::new(Path::new("")),
        );
        let ((extent, batches), path) =
            (write(directory.path(), &mut rng), ID.path(directory.path()));
        [&path, &ID.index_path(directory.path())]
            .into_iter()
            .skip(rng.usize(..2))
            .take(rng.usize(1..3))
            .for_each(|it| mangle(it, &mut rng));
        assert!(read_header(&path).unwrap().is_none_or(|(id, _)| id == ID), "seed {seed}");

        let (mut scan, mut next) = (
            SegmentScan::new(
                Medium::local(&path).unwrap(),
                directory.path(),
                &findings,
                ID,
                extent,
            ),
            Offset(rng.u64(..20)),
        );
        scan.seek(&Target::offset(next)).unwrap();
        while let Some(found) = scan.next().unwrap() {
            let start = match &found {
                Found::Batch(it) => Some(it.header.base_offset)
                    .filter(|offset| batches[offset.0 as usize].body == it.body),
                Found::Damaged { offsets, .. } => Some(offsets.start).inspect(|_| damaged += 1),
            };
            assert!(start.is_some_and(|start| start <= next), "seed {seed}");
            next = next.max(found.end_offset());
        }
        assert_eq!(next, extent.end_offset, "seed {seed}");
    }
    assert!(damaged > 50);
}
