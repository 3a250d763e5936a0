//! Errors, with RabbitMQ's reply codes. The code says whether one closes its channel or its connection.

use amq_protocol::{
    protocol::{AMQPClass, channel, connection},
    types::ShortString,
};
use mq_api::ErrorCode;
use mq_gateway::{Error, RequestCount, Session};
use mq_model::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    ConnectionForced = 320,
    AccessRefused = 403,
    NotFound = 404,
    ResourceLocked = 405,
    PreconditionFailed = 406,
    FrameError = 501,
    CommandInvalid = 503,
    ChannelError = 504,
    UnexpectedFrame = 505,
    ResourceError = 506,
    NotAllowed = 530,
    NotImplemented = 540,
    InternalError = 541,
}

impl Code {
    fn as_str(self) -> &'static str {
        match self {
            Self::ConnectionForced => "CONNECTION_FORCED",
            Self::AccessRefused => "ACCESS_REFUSED",
            Self::NotFound => "NOT_FOUND",
            Self::ResourceLocked => "RESOURCE_LOCKED",
            Self::PreconditionFailed => "PRECONDITION_FAILED",
            Self::FrameError => "FRAME_ERROR",
            Self::CommandInvalid => "COMMAND_INVALID",
            Self::ChannelError => "CHANNEL_ERROR",
            Self::UnexpectedFrame => "UNEXPECTED_FRAME",
            Self::ResourceError => "RESOURCE_ERROR",
            Self::NotAllowed => "NOT_ALLOWED",
            Self::NotImplemented => "NOT_IMPLEMENTED",
            Self::InternalError => "INTERNAL_ERROR",
        }
    }

    pub fn because(self, text: impl Into<String>) -> Failure {
        Failure { code: self, text: text.into(), method: (0, 0) }
    }
}

/// A class and a method in it.
pub type MethodId = (u16, u16);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub code: Code,
    pub text: String,
    /// The one that has failed, if any has.
    pub method: MethodId,
}

pub type Outcome<T> = Result<T, Failure>;

impl Failure {
    pub fn during(self, method: MethodId) -> Self {
        Self { method, ..self }
    }

    pub fn closes_connection(&self) -> bool {
        !(400..500).contains(&(self.code as u16))
    }

    fn parts(&self) -> (u16, ShortString) {
        (
            self.code as u16,
            ShortString::truncated(format!("{} - {}", self.code.as_str(), self.text)),
        )
    }

    pub fn to_channel_close(&self) -> AMQPClass {
        let ((reply_code, reply_text), (class_id, method_id)) = (self.parts(), self.method);
        AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close {
            reply_code,
            reply_text,
            class_id,
            method_id,
        }))
    }

    pub fn to_connection_close(&self) -> AMQPClass {
        let ((reply_code, reply_text), (class_id, method_id)) = (self.parts(), self.method);
        let close = connection::Close { reply_code, reply_text, class_id, method_id };
        AMQPClass::Connection(connection::AMQPMethod::Close(close))
    }

    /// For the metrics and the log. `closed` is `channel` or `connection`.
    pub fn note(&self, session: &Session, closed: &'static str) {
        let count = RequestCount {
            metric: "mq_amqp_errors_total",
            api: closed,
            error: Some(self.code as i16),
        };
        *session.gateway.counters.requests.lock().entry(count).or_default() += 1;
        tracing::debug!(peer = %session.connection.address, cause = self.text, "closing an AMQP {closed}");
    }
}

impl From<Error> for Failure {
    fn from(Error(error): Error) -> Self {
        let code = match (error.code, error.code.status()) {
            (ErrorCode::Unauthenticated, _) => Code::ConnectionForced,
            (ErrorCode::QueueLocked, _) => Code::ResourceLocked,
            (ErrorCode::Overloaded, _) => Code::ResourceError,
            (_, 403) => Code::AccessRefused,
            (_, 404) => Code::NotFound,
            (ErrorCode::QueueFull, _) | (_, 400..500) => Code::PreconditionFailed,
            // Clients connect again after this, perhaps to another node.
            _ => Code::InternalError,
        };
        code.because(error.message)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Error::from(refusal).into()
    }
}
