//! The start of a connection: the version, signing in, the limits, and the virtual host.

use std::time::Duration;

use amq_protocol::{
    protocol::{AMQPClass, connection::AMQPMethod},
    types::{AMQPValue, FieldTable},
};
use bytes::BytesMut;
use mq_api::ErrorCode;
use mq_gateway::{AuthMode, Credential, Session, Socket, amqp::AmqpClient};
use mq_model::{Name, amqp::Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    failure::{Code, Failure},
    frames::{self, HEARTBEAT, METHOD},
    output::{Frames, method},
};

const VERSION: &[u8; 8] = b"AMQP\0\0\x09\x01";
const CHANNEL_MAX: u16 = 2047;
const FRAME_MAX: u32 = 128 * 1024;
/// The least that a client may ask for.
const FRAME_MIN: u32 = 4096;
const HEARTBEAT_SECONDS: u16 = 60;
/// The largest frame from a client that has not signed in.
const STRANGER_BYTES: usize = 8192;

const CAPABILITIES: [&str; 8] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
];

/// What the two sides have agreed on.
pub struct Terms {
    pub channel_max: u16,
    pub frame_max: usize,
    pub heartbeat: Option<Duration>,
    pub takes_blocked_notices: bool,
    pub takes_cancel_notices: bool,
    /// What its messages may give as their `user-id`.
    pub user: String,
}

/// Why a connection is not opened. Without a failure, the client is told nothing.
pub struct Refused(pub Option<Failure>);

impl From<std::io::Error> for Refused {
    fn from(_: std::io::Error) -> Self {
        Self(None)
    }
}

impl From<Failure> for Refused {
    fn from(failure: Failure) -> Self {
        Self(Some(failure))
    }
}

fn server_properties() -> FieldTable {
    let (mut properties, mut capabilities) = (FieldTable::default(), FieldTable::default());
    CAPABILITIES
        .into_iter()
        .for_each(|name| _ = capabilities.insert(name.into(), AMQPValue::Boolean(true)));
    properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
    for (name, text) in
        [("product", "mq"), ("version", env!("CARGO_PKG_VERSION")), ("platform", "Rust")]
    {
        properties.insert(name.into(), AMQPValue::LongString(text.into()));
    }
    properties
}

fn has_capability(properties: &FieldTable, name: &str) -> bool {
    matches!(properties.inner().get("capabilities"), Some(AMQPValue::FieldTable(all))
        if all.inner().get(name) == Some(&AMQPValue::Boolean(true)))
}

/// The user and the password.
fn credentials(mechanism: &str, response: &[u8]) -> Option<(String, Option<Vec<u8>>)> {
    match mechanism {
        "PLAIN" => {
            let mut parts = response.splitn(3, |it| *it == 0).skip(1);
            Some((String::from_utf8_lossy(parts.next()?).into(), Some(parts.next()?.into())))
        }
        "AMQPLAIN" => {
            let table = Value::decode_table(response).ok()?;
            Some((table.get("LOGIN")?.to_string(), Some(table.get("PASSWORD")?.to_string().into())))
        }
        "EXTERNAL" => Some((String::new(), None)),
        _ => None,
    }
}

async fn ask(
    socket: &mut dyn Socket,
    input: &mut BytesMut,
    method: Option<AMQPClass>,
) -> Result<AMQPMethod, Refused> {
    if let Some(method) = method {
        socket.write_all(&Frames::of_connection(&method)).await?;
        socket.flush().await?;
    }
    loop {
        match frames::take(input, STRANGER_BYTES)? {
            Some(frame) if frame.kind == HEARTBEAT => {}
            Some(frame) => {
                let method = (frame.kind == METHOD && frame.channel == 0)
                    .then(|| frames::decode_method(&frame.payload));
                let Some(AMQPClass::Connection(method)) = method.transpose()? else {
                    return Err(out_of_turn());
                };
                return Ok(method);
            }
            None if socket.read_buf(input).await? == 0 => return Err(Refused(None)),
            None => {}
        }
    }
}

fn out_of_turn() -> Refused {
    Code::CommandInvalid.because("a connection starts with start-ok, tune-ok and open").into()
}

/// A client that asks for 0 has no limit of its own.
fn agree<T: Copy + Default + Ord + std::fmt::Display>(
    name: &str,
    asked: T,
    least: T,
    most: T,
) -> Result<T, Refused> {
    match asked {
        _ if asked == T::default() => Ok(most),
        _ if (least..=most).contains(&asked) => Ok(asked),
        _ => Err(Code::NotAllowed
            .because(format!("negotiated {name} = {asked}; use {least} to {most}"))
            .during((10, 31))
            .into()),
    }
}

/// `input` is left with what came after it.
pub async fn open(
    socket: &mut dyn Socket,
    input: &mut BytesMut,
    mut session: Session,
) -> Result<(AmqpClient, Terms), Refused> {
    let mut version = [0; VERSION.len()];
    socket.read_exact(&mut version).await?;
    if version != *VERSION {
        socket.write_all(VERSION).await?;
        return Err(socket.flush().await.map_or_else(Into::into, |()| Refused(None)));
    }
    let mode = session.gateway.settings.auth_mode;
    let mechanisms =
        if mode == AuthMode::ApiKey { "PLAIN AMQPLAIN" } else { "PLAIN AMQPLAIN EXTERNAL" };
    let start = method!(
        Connection,
        connection,
        Start {
            version_major: 0,
            version_minor: 9,
            server_properties: server_properties(),
            mechanisms: mechanisms.into(),
            locales: "en_US".into(),
        }
    );
    let AMQPMethod::StartOk(hello) = ask(socket, input, Some(start)).await? else {
        return Err(out_of_turn());
    };
    let refuse = |text: String| Code::AccessRefused.because(text).during((10, 11));
    let (user, password) = credentials(hello.mechanism.as_str(), hello.response.as_bytes())
        .ok_or_else(|| refuse(format!("Login was refused: use one of {mechanisms}")))?;
    session.credential = Credential::new(password.as_deref(), None);
    AmqpClient::sign_in(&session).await.map_err(|error| match error.0.code {
        ErrorCode::Unauthenticated => refuse(format!("Login was refused: {}", error.0.message)),
        _ => error.into(),
    })?;

    let tune = method!(
        Connection,
        connection,
        Tune { channel_max: CHANNEL_MAX, frame_max: FRAME_MAX, heartbeat: HEARTBEAT_SECONDS }
    );
    let AMQPMethod::TuneOk(tuned) = ask(socket, input, Some(tune)).await? else {
        return Err(out_of_turn());
    };
    let channel_max = agree("channel_max", tuned.channel_max, 1, CHANNEL_MAX)?;
    let frame_max = agree("frame_max", tuned.frame_max, FRAME_MIN, FRAME_MAX)? as usize;
    let AMQPMethod::Open(open) = ask(socket, input, None).await? else { return Err(out_of_turn()) };
    let host = open.virtual_host.as_str();
    let refuse = |cause: String| {
        Code::NotAllowed.because(format!("vhost '{host}': {cause}")).during((10, 40))
    };
    let tenant = match host {
        "/" => Name::default_tenant(),
        _ => Name::new("tenant", host.strip_prefix('/').unwrap_or(host))
            .map_err(|it| refuse(it.to_string()))?,
    };
    let client =
        AmqpClient::open(session, tenant).await.map_err(|error| match error.0.code.status() {
            500.. => error.into(),
            _ => refuse(error.0.message),
        })?;
    socket.write_all(&Frames::of_connection(&method!(Connection, connection, OpenOk {}))).await?;
    socket.flush().await?;
    let terms = Terms {
        channel_max,
        frame_max,
        heartbeat: (tuned.heartbeat > 0).then(|| Duration::from_secs(tuned.heartbeat.into())),
        takes_blocked_notices: has_capability(&hello.client_properties, "connection.blocked"),
        takes_cancel_notices: has_capability(&hello.client_properties, "consumer_cancel_notify"),
        user: if mode == AuthMode::InsecureLocal {
            user
        } else {
            client.principal_name().to_string()
        },
    };
    Ok((client, terms))
}
