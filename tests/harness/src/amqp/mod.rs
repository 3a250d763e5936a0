//! A small AMQP client that shows exactly what the broker sends. Messages and tables are JSON here.

mod json;
mod methods;

use std::{
    collections::VecDeque,
    io::{BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
};

use amq_protocol::protocol::{AMQPClass, basic, channel, connection, gen_class, parse_class};
pub use amq_protocol::{protocol, types};
use serde_json::{Value, json};

pub use self::json::{encode_properties, table};
use crate::{Broker, Cluster, PATIENCE, private_address};

/// A method of a class, as in `method!(Queue, queue, Purge { queue: "q".into() })`. Other fields are default.
#[macro_export]
macro_rules! method {
    ($class:ident, $module:ident, $name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        $crate::amqp::protocol::AMQPClass::$class($crate::amqp::protocol::$module::AMQPMethod::$name(
            $crate::amqp::build!($crate::amqp::protocol::$module::$name { $($field $(: $value)?),* }),
        ))
    };
}
pub use mq_api::build;

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;

/// The broker has closed a channel or the connection. The code is 0 if it only hung up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Closed {
    pub code: u16,
    pub text: String,
    pub is_connection: bool,
    pub method: (u16, u16),
}

pub type Outcome<T> = Result<T, Closed>;

#[track_caller]
pub fn code<T: std::fmt::Debug>(outcome: Outcome<T>) -> u16 {
    outcome.unwrap_err().code
}

/// How to connect.
#[derive(Clone, Copy)]
pub struct Login<'a> {
    pub password: &'a str,
    pub host: &'a str,
    pub heartbeat: u16,
    pub frame_max: u32,
}

impl Default for Login<'_> {
    fn default() -> Self {
        Self { password: "guest", host: "/", heartbeat: 0, frame_max: 131_072 }
    }
}

pub struct Amqp<S = TcpStream> {
    pub socket: BufReader<S>,
    /// The one that calls go to.
    pub channel: u16,
    last_channel: u16,
    frame_max: usize,
    /// What has come unasked, each with its `kind`: deliver, return, ack, nack, cancel, blocked or unblocked.
    pub events: VecDeque<Value>,
    /// Of the last message, as they came.
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

pub fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &channel.to_be_bytes(), &(payload.len() as u32).to_be_bytes(), payload, &[0xce]]
        .concat()
}

pub fn method_frame(channel: u16, method: &AMQPClass) -> Vec<u8> {
    frame(METHOD, channel, &gen_class(method)(Vec::new().into()).unwrap().write)
}

impl Amqp {
    /// It has one channel open, with confirms.
    pub fn connect(address: SocketAddr, login: Login<'_>) -> Outcome<Self> {
        let socket = TcpStream::connect(address).map_err(|_| Closed::default())?;
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).and(socket.set_nodelay(true)).unwrap();
        Self::over(socket, login)
    }
}

impl<S: Read + Write> Amqp<S> {
    pub fn over(socket: S, login: Login<'_>) -> Outcome<Self> {
        let (events, properties, body) = Default::default();
        let frame_max = login.frame_max as usize;
        let mut amqp = Self {
            socket: BufReader::new(socket),
            channel: 0,
            last_channel: 0,
            frame_max,
            events,
            properties,
            body,
        };
        amqp.write(b"AMQP\0\0\x09\x01");
        amqp.answer()?;
        let capabilities = json!({"authentication_failure_close": true, "connection.blocked": true, "consumer_cancel_notify": true});
        amqp.call(method!(
            Connection,
            connection,
            StartOk {
                client_properties: table(&json!({"capabilities": capabilities})),
                mechanism: "PLAIN".into(),
                response: format!("\0guest\0{}", login.password).into(),
                locale: "en_US".into(),
            }
        ))?;
        amqp.send(method!(
            Connection,
            connection,
            TuneOk { channel_max: 2047, frame_max: login.frame_max, heartbeat: login.heartbeat }
        ));
        amqp.call(method!(Connection, connection, Open { virtual_host: login.host.into() }))?;
        amqp.open_channel(true).map(|_| amqp)
    }

    /// Calls go to it from now on.
    pub fn open_channel(&mut self, confirms: bool) -> Outcome<u16> {
        self.last_channel = self.last_channel % 2000 + 1;
        self.channel = self.last_channel;
        self.call(method!(Channel, channel, Open {}))?;
        if confirms {
            self.call(method!(Confirm, confirm, Select {}))?;
        }
        Ok(self.channel)
    }

    /// A failure shows at the next read.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.socket.get_mut().write_all(bytes);
    }

    pub fn send(&mut self, method: AMQPClass) {
        self.write(&method_frame(self.channel, &method));
    }

    pub fn call(&mut self, method: AMQPClass) -> Outcome<(AMQPClass, Value)> {
        self.send(method);
        self.answer()
    }

    pub fn read_frame(&mut self) -> Outcome<(u8, u16, Vec<u8>)> {
        let mut fill = |bytes: &mut [u8]| {
            self.socket.read_exact(bytes).map_err(|error| {
                assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "the broker sent nothing");
                Closed { is_connection: true, ..Closed::default() }
            })
        };
        let mut head = [0; 7];
        fill(&mut head)?;
        let mut payload = vec![0; u32::from_be_bytes(head[3..].try_into().unwrap()) as usize + 1];
        fill(&mut payload)?;
        assert_eq!(payload.pop(), Some(0xce));
        Ok((head[0], u16::from_be_bytes([head[1], head[2]]), payload))
    }

    fn read_content(&mut self, mut message: Value) -> Outcome<Value> {
        let (kind, _, header) = self.read_frame()?;
        assert_eq!(kind, HEADER);
        let size = u64::from_be_bytes(header[4..12].try_into().unwrap()) as usize;
        (self.properties, self.body) = (header[12..].to_vec(), Vec::new());
        while self.body.len() < size {
            let (kind, _, part) = self.read_frame()?;
            assert!(kind == BODY && part.len() + 8 <= self.frame_max);
            self.body.extend(part);
        }
        message["body"] = String::from_utf8_lossy(&self.body).into();
        message["properties"] = json::decode_properties(&self.properties);
        Ok(message)
    }

    /// Reads one method. It gives `None` if that was an event, and otherwise also its message, if it has one.
    fn read(&mut self) -> Outcome<Option<(AMQPClass, Value)>> {
        use basic::AMQPMethod as Basic;
        let (kind, number, payload) = self.read_frame()?;
        if kind == HEARTBEAT {
            return Ok(None);
        }
        let (_, method) = parse_class(&payload[..]).unwrap();
        let closed = |code, text: &types::ShortString, method| {
            Err(Closed { code, text: text.to_string(), is_connection: number == 0, method })
        };
        let mut event = match &method {
            AMQPClass::Channel(channel::AMQPMethod::Close(it)) => {
                self.write(&method_frame(number, &method!(Channel, channel, CloseOk {})));
                return closed(it.reply_code, &it.reply_text, (it.class_id, it.method_id));
            }
            AMQPClass::Connection(connection::AMQPMethod::Close(it)) => {
                self.write(&method_frame(0, &method!(Connection, connection, CloseOk {})));
                return closed(it.reply_code, &it.reply_text, (it.class_id, it.method_id));
            }
            AMQPClass::Basic(Basic::GetOk(it)) => {
                let message = json!({"tag": it.delivery_tag, "redelivered": it.redelivered, "exchange": it.exchange, "key": it.routing_key, "left": it.message_count});
                return self.read_content(message).map(|message| Some((method, message)));
            }
            AMQPClass::Basic(Basic::Deliver(it)) => self.read_content(json!({
                "kind": "deliver", "consumer": it.consumer_tag, "tag": it.delivery_tag, "redelivered": it.redelivered, "exchange": it.exchange, "key": it.routing_key,
            }))?,
            AMQPClass::Basic(Basic::Return(it)) => {
                self.read_content(json!({"kind": "return", "code": it.reply_code, "text": it.reply_text, "exchange": it.exchange, "key": it.routing_key}))?
            }
            AMQPClass::Basic(Basic::Ack(it)) => json!({"kind": "ack", "tag": it.delivery_tag}),
            AMQPClass::Basic(Basic::Nack(it)) => json!({"kind": "nack", "tag": it.delivery_tag}),
            AMQPClass::Basic(Basic::Cancel(it)) => json!({"kind": "cancel", "consumer": it.consumer_tag}),
            AMQPClass::Connection(connection::AMQPMethod::Blocked(it)) => json!({"kind": "blocked", "reason": it.reason}),
            AMQPClass::Connection(connection::AMQPMethod::Unblocked(_)) => json!({"kind": "unblocked"}),
            _ => return Ok(Some((method, Value::Null))),
        };
        event["channel"] = number.into();
        self.events.push_back(event);
        Ok(None)
    }

    pub fn answer(&mut self) -> Outcome<(AMQPClass, Value)> {
        loop {
            if let Some(answer) = self.read()? {
                return Ok(answer);
            }
        }
    }

    /// Takes the first event of one of these kinds, and waits if there is none.
    pub fn event(&mut self, kinds: &[&str]) -> Outcome<Value> {
        loop {
            if let Some(index) =
                self.events.iter().position(|it| kinds.iter().any(|kind| it["kind"] == *kind))
            {
                return Ok(self.events.remove(index).unwrap());
            }
            assert_eq!(self.read()?, None);
        }
    }

    /// The frames of a publish.
    pub fn message(
        &self,
        (exchange, key): (&str, &str),
        body: &[u8],
        properties: &[u8],
        mandatory: bool,
    ) -> Vec<u8> {
        let publish = method!(
            Basic,
            basic,
            Publish { exchange: exchange.into(), routing_key: key.into(), mandatory }
        );
        let header = [&[0, 60, 0, 0][..], &(body.len() as u64).to_be_bytes(), properties].concat();
        let mut bytes =
            [method_frame(self.channel, &publish), frame(HEADER, self.channel, &header)].concat();
        body.chunks(self.frame_max - 8)
            .for_each(|part| bytes.extend(frame(BODY, self.channel, part)));
        bytes
    }
}

impl Broker {
    /// Gives a broker that has not been launched an AMQP port.
    pub fn speak_amqp(&mut self) {
        self.set_flag("amqp-listen", private_address());
    }

    pub fn with_amqp(mut self) -> Self {
        self.speak_amqp();
        self.launch();
        self
    }

    pub fn amqp_address(&self) -> SocketAddr {
        self.args.iter().find_map(|it| it.strip_prefix("--amqp-listen=")).unwrap().parse().unwrap()
    }

    pub fn amqp(&self) -> Amqp {
        self.amqp_as("guest").unwrap()
    }

    pub fn amqp_as(&self, password: &str) -> Outcome<Amqp> {
        Amqp::connect(self.amqp_address(), Login { password, ..Login::default() })
    }
}

impl Cluster {
    pub fn with_amqp(count: usize) -> Self {
        let mut cluster = Self::stopped(count, &[]);
        cluster.iter_mut().for_each(Broker::speak_amqp);
        cluster.launch();
        cluster
    }
}
