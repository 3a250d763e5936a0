use amq_protocol::types::{AMQPValue, FieldTable};
use bytes::BytesMut;
use fastrand::Rng;

use crate::{
    content::{Assembler, PUBLISH},
    frames::{self, Frame, METHOD},
    output::{Frames, method},
};

const FRAME_MAX: usize = 4096;

fn conversation(rng: &mut Rng) -> Vec<u8> {
    let (mut frames, mut arguments) =
        (Frames::new(rng.u16(1..4), FRAME_MAX), FieldTable::default());
    let list = vec![AMQPValue::LongString("a".into()), AMQPValue::Double(0.5), AMQPValue::Void];
    arguments.insert("list".into(), AMQPValue::FieldArray(list.into()));
    arguments.insert("table".into(), AMQPValue::FieldTable(arguments.clone()));
    let (queue, exchange, routing_key) = ("q".into(), "x".into(), "é".into());
    frames.method(&method!(Queue, queue, Declare { queue, arguments, ..Default::default() }));
    frames.method(&method!(Basic, basic, Publish { exchange, routing_key, ..Default::default() }));
    frames.content(|out| out.extend([0, 0]), &vec![7; [0, 9, 5000][rng.usize(..3)]]);
    frames.method(&method!(Basic, basic, Ack { delivery_tag: rng.u64(..), multiple: true }));
    frames.bytes
}

/// The frames before the first error, and whether there is one.
fn read_in_pieces(rng: &mut Rng, bytes: &[u8]) -> (Vec<Frame>, bool) {
    let (mut buffer, mut all) = (BytesMut::new(), Vec::new());
    for piece in bytes.chunks(rng.usize(1..300)) {
        buffer.extend_from_slice(piece);
        loop {
            match frames::take(&mut buffer, FRAME_MAX) {
                Ok(Some(frame)) => all.push(frame),
                Ok(None) => break,
                Err(_) => return (all, true),
            }
        }
        assert!(buffer.len() < FRAME_MAX + frames::OVERHEAD);
    }
    (all, false)
}

fn is_understood(frame: &Frame) -> bool {
    use amq_protocol::protocol::{AMQPClass::Queue, queue::AMQPMethod::Declare};
    match frames::method_id(&frame.payload) {
        _ if frame.kind != METHOD => true,
        PUBLISH => Assembler::default().begin(&frame.payload).is_ok(),
        _ => match frames::decode_method(&frame.payload) {
            Ok(Queue(Declare(it))) => frames::to_table(&it.arguments).is_ok(),
            other => other.is_ok(),
        },
    }
}

#[test]
fn frames_are_the_same_however_they_are_cut_and_damaged_ones_are_refused_without_a_panic() {
    let mut refused = [0; 2];
    for seed in 0..20_000 {
        let rng = &mut Rng::with_seed(seed);
        let mut bytes = conversation(rng);
        let (whole, has_failed) = read_in_pieces(rng, &bytes);
        assert!(whole.len() >= 4 && whole.iter().all(is_understood) && !has_failed, "seed {seed}");
        for _ in 0..rng.u8(1..4) {
            let at = rng.usize(..bytes.len().min(160));
            bytes[at] = [rng.u8(..), 0, 0xff, b'F', bytes[at] ^ 1][rng.usize(..5)];
        }
        let (frames, has_failed) = read_in_pieces(rng, &bytes);
        assert_eq!(read_in_pieces(rng, &bytes), (frames.clone(), has_failed), "seed {seed}");
        refused[0] += usize::from(has_failed);
        refused[1] += frames.iter().filter(|it| !is_understood(it)).count();
    }
    assert!(refused.iter().all(|count| *count > 1000), "{refused:?}");
}

#[test]
fn arguments_that_are_nested_as_deeply_as_a_frame_allows_are_refused() {
    for (open, width) in [(&[0, b'F'][..], 6), (b"A", 5)] {
        let depth = 20_000_u32;
        let mut payload =
            [&[0, 50, 0, 10, 0, 0, 0, 0][..], &(width * depth + 6 - width).to_be_bytes()].concat();
        payload.extend((width == 5).then_some(0));
        for left in (0..depth).rev() {
            payload.extend([open, &(width * left).to_be_bytes()].concat());
        }
        assert!(!is_understood(&Frame { kind: METHOD, channel: 1, payload: payload.into() }));
    }
}
