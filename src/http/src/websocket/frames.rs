//! Messages in and out of a WebSocket.
//!
//! tungstenite reads and writes the frames' headers. Its own socket is not used, since that takes
//! memory for a length that is only announced, and keeps buffers as large as the largest message.

use std::io::{self, Cursor};

use bytes::{Buf, Bytes};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use mq_gateway::{Connection, Error, Received, Socket, Upload};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter, WriteHalf};
use tungstenite::protocol::frame::{
    FrameHeader,
    coding::{CloseCode, Control, Data, OpCode},
};

use super::End;

const BUFFER_BYTES: usize = 8 * 1024;
const HEADER_BYTES: usize = 14;
const CONTROL_BYTES: u64 = 125;

pub(super) enum Incoming {
    Message(Received),
    Ping(Vec<u8>),
}

pub(super) struct WebSocket<'a> {
    /// It keeps a message that is half read, so [`Self::next`] can be cancelled.
    incoming: BoxStream<'a, Result<Incoming, End>>,
    output: BufWriter<WriteHalf<&'a mut dyn Socket>>,
}

impl<'a> WebSocket<'a> {
    pub fn new(socket: &'a mut dyn Socket, unread: Vec<u8>, connection: &'a Connection) -> Self {
        let (input, output) = tokio::io::split(socket);
        let input =
            BufReader::with_capacity(BUFFER_BYTES, AsyncReadExt::chain(Cursor::new(unread), input));
        let incoming =
            stream::unfold(Reader { input, connection, upload: None }, |mut reader| async {
                Some((reader.next().await, reader))
            });
        Self { incoming: incoming.boxed(), output: BufWriter::with_capacity(BUFFER_BYTES, output) }
    }

    pub async fn next(&mut self) -> Result<Incoming, End> {
        self.incoming.next().await.unwrap_or(Err(End::Gone))
    }

    async fn write(&mut self, opcode: OpCode, payload: Bytes) -> io::Result<()> {
        let mut header = Cursor::new([0; HEADER_BYTES]);
        let formatted = FrameHeader { opcode, ..FrameHeader::default() }
            .format(payload.len() as u64, &mut header);
        formatted.map_err(io::Error::other)?;
        let header = &header.get_ref()[..header.position() as usize];
        self.output.write_all_buf(&mut Buf::chain(header, payload)).await
    }

    /// It may wait for [`Self::flush`].
    pub async fn send(&mut self, json: Bytes) -> io::Result<()> {
        self.write(OpCode::Data(Data::Text), json).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.output.flush().await
    }

    async fn control(&mut self, control: Control, payload: Vec<u8>) -> io::Result<()> {
        self.write(OpCode::Control(control), payload.into()).await?;
        self.flush().await
    }

    pub async fn ping(&mut self) -> io::Result<()> {
        self.control(Control::Ping, Vec::new()).await
    }

    pub async fn pong(&mut self, payload: Vec<u8>) -> io::Result<()> {
        self.control(Control::Pong, payload).await
    }

    pub async fn close(&mut self, code: CloseCode) -> io::Result<()> {
        self.control(Control::Close, u16::from(code).to_be_bytes().into()).await?;
        self.output.shutdown().await
    }
}

struct Reader<'a, R> {
    input: R,
    connection: &'a Connection,
    /// A message of which some fragments have come.
    upload: Option<Upload>,
}

fn malformed(flaw: impl std::fmt::Display) -> End {
    End::Failed(Error::invalid(format!("a WebSocket frame is malformed: {flaw}")))
}

fn unmask(payload: &mut [u8], mask: [u8; 4]) {
    let (words, rest) = payload.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

async fn read_header(input: &mut (impl AsyncRead + Unpin)) -> Result<(FrameHeader, u64), End> {
    let mut bytes = [0; HEADER_BYTES];
    input.read_exact(&mut bytes[..2]).await?;
    let length_bytes = match bytes[1] & 0x7f {
        126 => 2,
        127 => 8,
        _ => 0,
    };
    let end = 2 + length_bytes + 4 * usize::from(bytes[1] >> 7);
    input.read_exact(&mut bytes[2..end]).await?;
    FrameHeader::parse(&mut Cursor::new(&bytes[..end])).map_err(malformed)?.ok_or(End::Gone)
}

impl<R: AsyncRead + Unpin> Reader<'_, R> {
    async fn next(&mut self) -> Result<Incoming, End> {
        loop {
            let header = read_header(&mut self.input);
            let (header, length) = match &self.upload {
                Some(upload) => upload.await_client(header).await.map_err(End::Failed)??,
                None => header.await?,
            };
            let mask = header.mask.ok_or_else(|| malformed("a client must mask its frames"))?;
            if header.rsv1 || header.rsv2 || header.rsv3 {
                return Err(malformed("no extension has been agreed"));
            }
            let mut upload = match (header.opcode, self.upload.take()) {
                (OpCode::Control(control), upload) => {
                    self.upload = upload;
                    if length > CONTROL_BYTES || !header.is_final {
                        return Err(malformed("a control frame is one of 125 bytes at most"));
                    }
                    let mut payload = vec![0; length as usize];
                    self.input.read_exact(&mut payload).await?;
                    unmask(&mut payload, mask);
                    match control {
                        Control::Ping => return Ok(Incoming::Ping(payload)),
                        Control::Close => {
                            let code =
                                payload.first_chunk().map(|it| u16::from_be_bytes(*it).into());
                            return Err(End::Closed {
                                is_normal: code.is_none_or(|it: CloseCode| it == CloseCode::Normal),
                            });
                        }
                        _ => continue,
                    }
                }
                (OpCode::Data(Data::Continue), Some(upload)) => upload,
                (OpCode::Data(Data::Text | Data::Binary), None) => Upload::new(self.connection),
                _ => return Err(malformed("its fragments are out of order")),
            };
            let length = length.try_into().unwrap_or(usize::MAX);
            unmask(upload.read(&mut self.input, length).await.map_err(End::Failed)?, mask);
            if header.is_final {
                return Ok(Incoming::Message(upload.finish()));
            }
            self.upload = Some(upload);
        }
    }
}
