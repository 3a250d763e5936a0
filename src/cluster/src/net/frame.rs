//! The bytes between two nodes.
//!
//! ```text
//! connection := "MQn1" protocol:u32 frame*      in each direction
//! frame      := length:u32 crc:u32 call:u64 message
//! ```
//!
//! A message is MessagePack, and `crc` covers it and `call`. An answer has its request's `call`.
//! A frame with no message says that the caller has stopped waiting.
//!
//! tokio-util's `LengthDelimitedCodec` is not used, because it allocates the whole announced length
//! (up to 256 MiB) before the bytes arrive, and keeps that buffer for the life of the connection.

use std::{io, time::Duration};

use mq_model::limits::{KIB, MIB};
use serde::Serialize;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter},
    sync::mpsc,
};

use super::message::PROTOCOL;

const MAGIC: &[u8; 4] = b"MQn1";
const HEAD_BYTES: usize = 16;
pub const HELLO_BYTES: u64 = 4 * KIB;
/// Room for the largest request, with what a detour or a copy may add to it.
pub const MESSAGE_BYTES: u64 = 256 * MIB;
pub const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(2);

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// An encoded message, after space for the header that [`Frame::seal`] fills in.
pub struct Frame(Vec<u8>);

impl Frame {
    pub fn of(message: &impl Serialize) -> Self {
        let mut frame = Self::empty();
        // If it can't be encoded, the other end can't decode it, and says so.
        let _ = rmp_serde::encode::write(&mut frame.0, message);
        frame
    }

    pub fn empty() -> Self {
        let mut bytes = Vec::with_capacity(256);
        bytes.resize(HEAD_BYTES, 0);
        Self(bytes)
    }

    pub fn seal(self, call: u64) -> Vec<u8> {
        let mut bytes = self.0;
        bytes[8..HEAD_BYTES].copy_from_slice(&call.to_le_bytes());
        let (length, crc) = ((bytes.len() - HEAD_BYTES) as u32, crc32fast::hash(&bytes[8..]));
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        bytes[4..8].copy_from_slice(&crc.to_le_bytes());
        bytes
    }
}

/// Reads one frame. Beyond 4 MiB, memory is allocated as the bytes arrive and not for the announced length.
pub async fn read(
    from: &mut (impl AsyncRead + Unpin),
    max_bytes: u64,
) -> io::Result<(u64, Vec<u8>)> {
    let (length, crc, call) = (
        u64::from(from.read_u32_le().await?),
        from.read_u32_le().await?,
        from.read_u64_le().await?,
    );
    if length > max_bytes {
        return Err(io::Error::other(format!("a frame of {length} bytes is too large")));
    }
    let (mut message, mut hasher) =
        (Vec::with_capacity(length.min(4 * MIB) as usize), crc32fast::Hasher::new());
    from.take(length).read_to_end(&mut message).await?;
    hasher.update(&call.to_le_bytes());
    hasher.update(&message);
    match message.len() as u64 == length && hasher.finalize() == crc {
        true => Ok((call, message)),
        false => Err(io::Error::other("a frame is cut short or damaged")),
    }
}

/// Exchanges protocol versions, so that both ends can report a mismatch.
pub async fn greet(stream: &mut impl Duplex) -> io::Result<()> {
    stream.write_all(&[*MAGIC, PROTOCOL.to_le_bytes()].concat()).await?;
    stream.flush().await?;
    match (stream.read_u32().await?.to_be_bytes() == *MAGIC, stream.read_u32_le().await?) {
        (true, PROTOCOL) => Ok(()),
        (true, other) => Err(io::Error::other(format!(
            "it speaks protocol {other} and this node {PROTOCOL}; run releases that go together"
        ))),
        _ => Err(io::Error::other(
            "it is not the --cluster-listen port of an mq node, or only one end has TLS",
        )),
    }
}

pub async fn write(to: &mut impl Duplex, frame: Frame, peer: &str) -> io::Result<()> {
    wait_out_cut(peer).await;
    to.write_all(&frame.seal(0)).await?;
    to.flush().await
}

pub async fn write_all(
    to: impl AsyncWrite + Unpin,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
    peer: String,
) -> io::Result<()> {
    let mut to = BufWriter::new(to);
    while let Some(frame) = frames.recv().await {
        wait_out_cut(&peer).await;
        to.write_all(&frame).await?;
        if frames.is_empty() {
            to.flush().await?;
        }
    }
    Ok(())
}

/// Fault injection: holds bytes back while a test has cut the link, as a network that drops packets would.
async fn wait_out_cut(peer: &str) {
    while mq_store::faults::lasts(format_args!("cut/{peer}")) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[cfg(test)]
mod tests {
    use mq_model::ShardId;

    use super::*;
    use crate::{
        net::Request,
        raft::{Proposed, decode},
    };

    #[tokio::test]
    async fn damage_is_refused_and_no_message_makes_the_decoder_panic() {
        let proposed = Proposed {
            command: vec![7; 40].into(),
            body: vec![1; 90].into(),
            ..Proposed::default()
        };
        let whole = Frame::of(&Request::Propose(ShardId(1), vec![proposed; 3])).seal(9);
        assert_eq!(
            read(&mut &whole[..], MESSAGE_BYTES).await.unwrap(),
            (9, whole[HEAD_BYTES..].to_vec())
        );
        for seed in 0..5000 {
            let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), whole.clone());
            bytes[rng.usize(..whole.len())] ^= rng.u8(1..);
            assert!(read(&mut &bytes[..], MESSAGE_BYTES).await.is_err(), "seed {seed}");
            (0..rng.u8(..6)).for_each(|_| bytes[rng.usize(HEAD_BYTES..whole.len())] = rng.u8(..));
            let _ = decode::<Request>(&bytes[HEAD_BYTES..rng.usize(HEAD_BYTES..=whole.len())]);
        }
    }
}
