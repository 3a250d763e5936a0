//! Putting a published message together from its method, its header and its body frames.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use mq_actors::memory::Reservation;
use mq_gateway::{Connection, Upload};
use mq_model::{amqp::Message, limits};

use crate::{
    failure::{Code, Failure, MethodId, Outcome},
    frames::{BODY, Frame, HEADER},
};

pub const PUBLISH: MethodId = (60, 40);

pub struct Publish {
    pub message: Message,
    pub is_mandatory: bool,
    /// For a body that came in several frames.
    pub memory: Option<Reservation>,
}

/// What a frame has come to.
pub enum Step {
    Incomplete,
    Complete(Publish),
    /// The channel has to close, and the rest of the message is skipped.
    Refused(Failure),
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Header,
    /// With how many bytes are missing.
    Body(Bytes, u64, Option<Upload>),
    Skipping(u64),
}

#[derive(Default)]
pub struct Assembler {
    /// Of the latest message. The next mostly has the same, and shares them.
    exchange: Arc<str>,
    routing_key: Arc<str>,
    is_mandatory: bool,
    stage: Stage,
}

fn malformed(what: &str) -> Failure {
    Code::FrameError
        .because(format!("{what} is malformed, or has a name that is not UTF-8"))
        .during(PUBLISH)
}

fn take_name(input: &mut &[u8], into: &mut Arc<str>) -> Option<()> {
    let length = input.try_get_u8().ok()?;
    let bytes = input.split_off(..length.into())?;
    if into.as_bytes() != bytes {
        *into = str::from_utf8(bytes).ok()?.into();
    }
    Some(())
}

impl Assembler {
    /// Another method may come only between messages.
    pub fn check_idle(&self) -> Outcome<()> {
        match self.stage {
            Stage::Idle => Ok(()),
            _ => Err(Code::UnexpectedFrame
                .because("expected the rest of a message, and got a method")
                .during(PUBLISH)),
        }
    }

    /// Takes the payload of a `basic.publish`.
    pub fn begin(&mut self, payload: &[u8]) -> Outcome<()> {
        let mut input = payload.get(6..).unwrap_or_default();
        let named = take_name(&mut input, &mut self.exchange)
            .and_then(|()| take_name(&mut input, &mut self.routing_key));
        let (Some(()), &[flags]) = (named, input) else { return Err(malformed("basic.publish")) };
        if flags & 2 != 0 {
            return Err(Code::NotImplemented.because("immediate=true").during(PUBLISH));
        }
        (self.is_mandatory, self.stage) = (flags & 1 != 0, Stage::Header);
        Ok(())
    }

    fn complete(&self, properties: Bytes, body: Bytes, memory: Option<Reservation>) -> Step {
        let (exchange, routing_key) = (Arc::clone(&self.exchange), Arc::clone(&self.routing_key));
        Step::Complete(Publish {
            message: Message { exchange, routing_key, properties, body },
            is_mandatory: self.is_mandatory,
            memory,
        })
    }

    /// Takes a header or a body frame. It waits while there is no memory for a large body.
    pub async fn add(
        &mut self,
        Frame { kind, mut payload, .. }: Frame,
        connection: &Connection,
    ) -> Outcome<Step> {
        let length = payload.len() as u64;
        match (std::mem::take(&mut self.stage), kind) {
            (Stage::Header, HEADER) => {
                let (Ok(60), Ok(_weight), Ok(size)) =
                    (payload.try_get_u16(), payload.try_get_u16(), payload.try_get_u64())
                else {
                    return Err(malformed("a content header"));
                };
                if size > limits::RECORD_BYTES {
                    self.stage = Stage::Skipping(size);
                    let text = format!(
                        "message size {size} is larger than configured max size {}",
                        limits::RECORD_BYTES
                    );
                    return Ok(Step::Refused(
                        Code::PreconditionFailed.because(text).during(PUBLISH),
                    ));
                }
                if size == 0 {
                    return Ok(self.complete(payload, Bytes::new(), None));
                }
                self.stage = Stage::Body(payload, size, None);
            }
            (Stage::Body(properties, missing, None), BODY) if length == missing => {
                return Ok(self.complete(properties, payload, None));
            }
            (Stage::Body(properties, missing, upload), BODY) if length <= missing => {
                let (mut upload, missing) =
                    (upload.unwrap_or_else(|| Upload::new(connection)), missing - length);
                // Each try waits some seconds for room.
                while upload.push(&payload, missing as usize).await.is_err() {}
                if missing == 0 {
                    let body = upload.finish();
                    return Ok(self.complete(properties, body.bytes, Some(body.memory)));
                }
                self.stage = Stage::Body(properties, missing, Some(upload));
            }
            (Stage::Skipping(missing), BODY) if length < missing => {
                self.stage = Stage::Skipping(missing - length)
            }
            (Stage::Skipping(_), BODY) => {}
            (Stage::Body(..), BODY) => {
                return Err(Code::FrameError
                    .because("a body is longer than its header says")
                    .during(PUBLISH));
            }
            _ => {
                return Err(Code::UnexpectedFrame
                    .because("a message is a basic.publish, a header, and then its body"));
            }
        }
        Ok(Step::Incomplete)
    }

    /// Whether this is the first of several frames of a body.
    pub fn starts_upload(&self, frame: &Frame) -> bool {
        matches!(self.stage, Stage::Body(_, missing, None) if (frame.payload.len() as u64) < missing)
    }

    /// Stops sharing the buffer that its header was read into, which it could otherwise keep for long.
    /// Gives what it holds then.
    pub fn detach(&mut self) -> usize {
        let Stage::Body(properties, ..) = &mut self.stage else { return 0 };
        if !properties.is_unique() {
            *properties = Bytes::copy_from_slice(properties);
        }
        properties.len()
    }
}
