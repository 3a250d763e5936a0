//! Cutting a connection's bytes into frames.

use amq_protocol::{
    protocol::{AMQPClass, parse_class},
    types::{FieldTable, generation::gen_field_table},
};
use bytes::{Buf, Bytes, BytesMut};
use mq_model::amqp::{Table, Value};

use crate::failure::{Code, MethodId, Outcome};

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;
pub const END: u8 = 0xce;
/// Its type, channel and length before the payload, and one byte after.
pub const OVERHEAD: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: u8,
    pub channel: u16,
    pub payload: Bytes,
}

/// Takes the first frame out of `input`, if it is all there. One that would be too large is refused at once.
pub fn take(input: &mut BytesMut, frame_max: usize) -> Outcome<Option<Frame>> {
    let Some(mut head) = input.get(..OVERHEAD - 1) else { return Ok(None) };
    let (kind, channel, length) = (head.get_u8(), head.get_u16(), head.get_u32() as usize);
    if ![METHOD, HEADER, BODY, HEARTBEAT].contains(&kind) {
        return Err(Code::FrameError.because(format!("{kind} is no type of frame")));
    }
    // As RabbitMQ does, for clients that leave the overhead out of their sums.
    if length > frame_max {
        return Err(Code::FrameError
            .because(format!("a frame of {length} bytes is over frame_max, {frame_max}")));
    }
    match input.get(OVERHEAD - 1 + length) {
        None => Ok(None),
        Some(&END) => {
            let mut payload = input.split_to(OVERHEAD + length).freeze();
            payload.advance(OVERHEAD - 1);
            payload.truncate(length);
            Ok(Some(Frame { kind, channel, payload }))
        }
        Some(_) => Err(Code::FrameError.because("a frame does not end where its length says")),
    }
}

pub fn method_id(mut payload: &[u8]) -> MethodId {
    (payload.try_get_u16().unwrap_or(0), payload.try_get_u16().unwrap_or(0))
}

pub fn decode_method(payload: &[u8]) -> Outcome<AMQPClass> {
    match parse_class(payload) {
        Ok(([], method)) => Ok(method),
        _ => Err(Code::FrameError
            .because("a method is unknown or malformed, or has a name that is not UTF-8")
            .during(method_id(payload))),
    }
}

pub fn to_table(table: &FieldTable) -> Outcome<Table> {
    let bytes = gen_field_table(table)(Vec::new().into()).map(|it| it.write).unwrap_or_default();
    let decoded = bytes.get(4..).and_then(|fields| Value::decode_table(fields).ok());
    decoded.ok_or_else(|| Code::PreconditionFailed.because("the arguments are nested too deeply"))
}
