//! Just enough of an MQTT 3.1.1 broker to see what a bridge acknowledges, and when. `interop` uses Mosquitto.
//!
//! A filter is one topic, and has one subscriber. Its messages are kept until they are acknowledged.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::mpsc,
};

use crate::server::{self, Server};

const CONNECT: u8 = 1;
const PUBLISH: u8 = 3;
const PUBACK: u8 = 4;
const SUBSCRIBE: u8 = 8;
const PINGREQ: u8 = 12;

type Output = mpsc::UnboundedSender<Vec<u8>>;

#[derive(Debug, Default)]
struct State {
    last_id: u16,
    /// By packet id, each with its topic.
    unacked: BTreeMap<u16, (String, String)>,
    subscribers: BTreeMap<String, Output>,
    received: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Mqtt {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _server: Server,
}

fn packet(first: u8, parts: &[&[u8]]) -> Vec<u8> {
    let (body, mut bytes) = (parts.concat(), vec![first]);
    let mut length = body.len();
    while length >= 128 {
        bytes.push(length as u8 | 128);
        length >>= 7;
    }
    [&bytes[..], &[length as u8], &body].concat()
}

fn message(id: u16, (topic, payload): &(String, String)) -> Vec<u8> {
    packet(
        PUBLISH << 4 | 2,
        &[
            &(topic.len() as u16).to_be_bytes(),
            topic.as_bytes(),
            &id.to_be_bytes(),
            payload.as_bytes(),
        ],
    )
}

fn split_string(bytes: &[u8]) -> (String, &[u8]) {
    let (text, rest) = bytes[2..].split_at(u16::from_be_bytes([bytes[0], bytes[1]]).into());
    (String::from_utf8_lossy(text).into(), rest)
}

impl State {
    fn send(&mut self, topic: &str, payload: String) {
        self.last_id += 1;
        let sent = self.unacked.entry(self.last_id).or_insert((topic.into(), payload));
        self.subscribers.get(topic).map(|it| it.send(message(self.last_id, sent)));
    }

    fn take(&mut self, kind: u8, body: &[u8], output: &Output) {
        let answer = |bytes| drop(output.send(bytes));
        match kind {
            CONNECT => answer(packet(0x20, &[&[0, 0]])),
            PINGREQ => answer(packet(0xd0, &[])),
            PUBACK => drop(self.unacked.remove(&u16::from_be_bytes([body[0], body[1]]))),
            SUBSCRIBE => {
                let (topic, _) = split_string(&body[2..]);
                answer(packet(0x90, &[&body[..2], &[1]]));
                self.unacked
                    .iter()
                    .filter(|(_, it)| it.0 == topic)
                    .for_each(|(id, it)| answer(message(*id, it)));
                self.subscribers.insert(topic, output.clone());
            }
            PUBLISH => {
                let (topic, rest) = split_string(body);
                let payload = String::from_utf8_lossy(&rest[2..]).into_owned();
                if self.subscribers.contains_key(&topic) {
                    self.send(&topic, payload.clone());
                }
                self.received.push((topic, payload));
                answer(packet(0x40, &[&rest[..2]]));
            }
            _ => {}
        }
    }
}

async fn serve(socket: TcpStream, state: Arc<Mutex<State>>) -> Option<()> {
    let ((reader, mut writer), (output, mut queue)) =
        (socket.into_split(), mpsc::unbounded_channel::<Vec<u8>>());
    tokio::spawn(async move {
        while let Some(bytes) = queue.recv().await
            && writer.write_all(&bytes).await.is_ok()
        {}
    });
    let mut reader = BufReader::new(reader);
    loop {
        let (kind, mut length) = (reader.read_u8().await.ok()? >> 4, 0);
        for shift in [0, 7, 14, 21] {
            let byte = reader.read_u8().await.ok()?;
            length |= usize::from(byte & 127) << shift;
            if byte < 128 {
                break;
            }
        }
        let mut body = vec![0; length];
        reader.read_exact(&mut body).await.ok()?;
        state.lock().unwrap().take(kind, &body, &output);
    }
}

impl Mqtt {
    pub fn start() -> Self {
        Self::at(([127, 0, 0, 1], 0).into())
    }

    pub fn at(address: SocketAddr) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        let (address, _server) =
            server::start(address, move |socket| serve(socket, Arc::clone(&shared)));
        Self { address, state, _server }
    }

    /// A bridge's settings, with those that reach this broker.
    pub fn bridge(&self, mut settings: serde_json::Value) -> serde_json::Value {
        (settings["url"], settings["version"]) =
            (format!("mqtt://{}", self.address).into(), "3.1.1".into());
        settings
    }

    /// As a device would.
    pub fn send(&self, topic: &str, payloads: impl IntoIterator<Item = impl ToString>) {
        payloads.into_iter().for_each(|it| self.state.lock().unwrap().send(topic, it.to_string()));
    }

    pub fn unacked(&self, topic: &str) -> usize {
        self.state.lock().unwrap().unacked.values().filter(|it| it.0 == topic).count()
    }

    /// The payloads that clients have published to `topic`.
    pub fn received(&self, topic: &str) -> Vec<String> {
        let state = self.state.lock().unwrap();
        state.received.iter().filter(|it| it.0 == topic).map(|it| it.1.clone()).collect()
    }
}
