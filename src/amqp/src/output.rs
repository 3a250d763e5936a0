//! Writing frames.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, gen_class};
use bytes::{BufMut, Bytes};
use tokio::{
    io::{self, AsyncWrite, AsyncWriteExt, BufWriter},
    sync::mpsc,
    time::timeout,
};

use crate::frames::{BODY, END, HEADER, HEARTBEAT, METHOD, OVERHEAD};

/// A method of a class, as in `method!(Queue, queue, BindOk {})`.
macro_rules! method {
    ($class:ident, $module:ident, $name:ident { $($fields:tt)* }) => {
        amq_protocol::protocol::AMQPClass::$class(amq_protocol::protocol::$module::AMQPMethod::$name(
            amq_protocol::protocol::$module::$name { $($fields)* },
        ))
    };
}
pub(crate) use method;

/// Frames for one channel.
pub struct Frames {
    pub bytes: Vec<u8>,
    channel: u16,
    frame_max: usize,
}

/// What the methods that carry a message have in common.
pub struct Address<'a> {
    pub exchange: &'a str,
    pub routing_key: &'a str,
}

fn put_short(out: &mut Vec<u8>, text: &str) {
    debug_assert!(text.len() <= u8::MAX.into());
    out.push(text.len() as u8);
    out.extend_from_slice(text.as_bytes());
}

impl Frames {
    pub fn new(channel: u16, frame_max: usize) -> Self {
        Self { bytes: Vec::new(), channel, frame_max }
    }

    /// One method, for the connection itself.
    pub fn of_connection(method: &AMQPClass) -> Bytes {
        let mut frames = Self::new(0, usize::MAX);
        frames.method(method);
        frames.bytes.into()
    }

    fn frame(&mut self, kind: u8, write: impl FnOnce(&mut Vec<u8>)) {
        let out = &mut self.bytes;
        out.push(kind);
        out.put_u16(self.channel);
        out.put_u32(0);
        let start = out.len();
        write(out);
        let length = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        out.push(END);
    }

    pub fn method(&mut self, method: &AMQPClass) {
        let encoded = gen_class(method)(Vec::new().into()).map(|it| it.write);
        debug_assert!(encoded.is_ok());
        self.frame(METHOD, |out| out.extend(encoded.unwrap_or_default()));
    }

    pub fn deliver(
        &mut self,
        (consumer, tag, is_redelivered): (&str, u64, bool),
        address: Address<'_>,
    ) {
        self.frame(METHOD, |out| {
            out.put_slice(&[0, 60, 0, 60]);
            put_short(out, consumer);
            out.put_u64(tag);
            out.push(is_redelivered.into());
            put_short(out, address.exchange);
            put_short(out, address.routing_key);
        });
    }

    pub fn content(&mut self, write_properties: impl FnOnce(&mut Vec<u8>), body: &[u8]) {
        self.frame(HEADER, |out| {
            out.put_slice(&[0, 60, 0, 0]);
            out.put_u64(body.len() as u64);
            write_properties(out);
        });
        for part in body.chunks(self.frame_max - OVERHEAD) {
            self.frame(BODY, |out| out.extend_from_slice(part));
        }
    }
}

/// Sends what it is given until all senders have gone, and a heartbeat whenever there is nothing for so long.
pub async fn write(
    output: impl AsyncWrite + Unpin,
    mut queue: mpsc::Receiver<Bytes>,
    quiet: Option<Duration>,
) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(4096, output);
    loop {
        let next = match quiet {
            Some(quiet) => timeout(quiet, queue.recv()).await,
            None => Ok(queue.recv().await),
        };
        match next {
            Ok(Some(bytes)) => output.write_all(&bytes).await?,
            Ok(None) => return Ok(()),
            Err(_) => output.write_all(&[HEARTBEAT, 0, 0, 0, 0, 0, 0, END]).await?,
        }
        if queue.is_empty() {
            output.flush().await?;
        }
    }
}
