//! One connection to an MQTT broker, in version 3.1.1 or 5. This is the only crate that names rumqttc.
//!
//! rumqttc would connect again by itself, and send what it still had. Here an error ends the connection,
//! since what is still owed is on disk at one end or the other.

mod address;
mod v3;
mod v5;

use std::time::Duration;

use bytes::Bytes;
use mq_model::{MqttServer, limits};

pub use self::address::{Address, check_filter, check_tls, check_topic};

const KEEP_ALIVE: Duration = Duration::from_secs(15);
const CONNECT_SECONDS: u64 = 10;
/// The largest record, with its topic and properties.
const PACKET_BYTES: u64 = limits::RECORD_BYTES + limits::MIB;
/// There are no more packet ids than this, so a request never has to wait for room.
const REQUESTS: usize = 1 << 16;
/// How many messages may be unacknowledged, in each direction.
pub const IN_FLIGHT: u16 = 1000;

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub topic: Bytes,
    pub payload: Bytes,
    /// The rest is only in version 5.
    pub is_text: bool,
    pub content_type: Option<String>,
    pub response_topic: Option<String>,
    pub correlation_data: Option<Bytes>,
    pub expiry_seconds: Option<u32>,
    pub user_properties: Vec<(String, String)>,
}

impl Message {
    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        let own = self.user_properties.iter().map(|it| size_of_val(it) + it.0.len() + it.1.len());
        let texts =
            [&self.content_type, &self.response_topic].into_iter().flatten().map(String::len);
        let correlation = self.correlation_data.iter().map(Bytes::len);
        self.topic.len() + self.payload.len() + own.chain(texts).chain(correlation).sum::<usize>()
    }
}

#[derive(Debug)]
pub struct Received {
    pub message: Message,
    /// One that was sent with QoS 0 has none.
    pub packet_id: Option<u16>,
}

#[derive(Debug)]
pub enum Event {
    Connected {
        has_session: bool,
    },
    /// With whether each filter was granted QoS 1.
    Subscribed(Vec<bool>),
    Received(Box<Received>),
    /// The next message has gone out with this packet id.
    Sent(u16),
    /// With why the broker has refused it, if it has.
    Acked(u16, Option<String>),
}

/// Its requests go out while [`Events::next`] is being awaited.
pub enum Client {
    V3(rumqttc::AsyncClient),
    V5(rumqttc::v5::AsyncClient),
}

pub enum Events {
    V3(Box<rumqttc::EventLoop>),
    V5(Box<rumqttc::v5::EventLoop>),
}

/// The first event is `Connected`. With `keeps_session`, the broker keeps messages while nobody is connected.
pub fn connect(server: &MqttServer, keeps_session: bool) -> Result<(Client, Events), String> {
    let address = Address::parse(&server.url).map_err(|it| it.to_string())?;
    if server.client_cert.is_some() && server.client_key.is_none() {
        return Err(
            "it has a client certificate without its key; give both with `mq cli bridge update`"
                .into(),
        );
    }
    let transport = address.transport(server).map_err(|it| it.to_string())?;
    let connect = if server.is_v5 { v5::connect } else { v3::connect };
    Ok(connect(server, (address, transport), keeps_session))
}

fn network() -> rumqttc::NetworkOptions {
    let mut options = rumqttc::NetworkOptions::new();
    options.set_tcp_nodelay(true);
    options.set_connection_timeout(CONNECT_SECONDS);
    options
}

fn login(server: &MqttServer) -> Option<(String, String)> {
    Some((server.username.clone()?, server.password.clone().map(|it| it.0).unwrap_or_default()))
}

/// A request fails only once the connection has ended, and the events say why that was.
impl Client {
    pub fn subscribe(&self, filters: &[String]) {
        match self {
            Self::V3(client) => v3::subscribe(client, filters),
            Self::V5(client) => v5::subscribe(client, filters),
        }
    }

    pub fn unsubscribe(&self, filter: &str) {
        match self {
            Self::V3(client) => drop(client.try_unsubscribe(filter)),
            Self::V5(client) => drop(client.try_unsubscribe(filter)),
        }
    }

    pub fn ack(&self, packet_id: u16) {
        match self {
            Self::V3(client) => v3::ack(client, packet_id),
            Self::V5(client) => v5::ack(client, packet_id),
        }
    }

    /// Sends with QoS 1. The topic must have passed [`check_topic`].
    pub fn publish(&self, message: Message) {
        match self {
            Self::V3(client) => v3::publish(client, message),
            Self::V5(client) => v5::publish(client, message),
        }
    }
}

impl Events {
    /// It must not be cancelled, or called again after an error.
    pub async fn next(&mut self) -> Result<Event, String> {
        loop {
            let event = match self {
                Self::V3(events) => v3::to_event(events.poll().await.map_err(explain)?),
                Self::V5(events) => v5::to_event(events.poll().await.map_err(explain)?),
            };
            if let Some(event) = event {
                return Ok(event);
            }
        }
    }
}

fn explain(error: impl ToString) -> String {
    let text = error.to_string();
    match ["NotAuthorized", "BadUserNamePassword"].iter().any(|code| text.contains(code)) {
        true => format!("the MQTT broker does not accept the user name or the password ({text})"),
        false => text,
    }
}
