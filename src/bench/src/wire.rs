//! A buffered TCP connection for line-based protocols.

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

#[derive(Debug)]
pub struct Wire {
    stream: TcpStream,
    buffer: Vec<u8>,
    taken: usize,
}

impl Wire {
    pub async fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address)
            .await
            .with_context(|| format!("cannot connect to {address}"))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, buffer: Vec::new(), taken: 0 })
    }

    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.stream.write_all(bytes).await?)
    }

    /// The next line, without its CRLF.
    pub async fn line(&mut self) -> Result<&[u8]> {
        loop {
            if let Some(length) = memchr::memchr(b'\n', &self.buffer[self.taken..]) {
                return Ok(self.take(length + 1).await?.trim_ascii_end());
            }
            self.fill().await?;
        }
    }

    pub async fn take(&mut self, length: usize) -> Result<&[u8]> {
        while self.buffer.len() - self.taken < length {
            self.fill().await?;
        }
        self.taken += length;
        Ok(&self.buffer[self.taken - length..self.taken])
    }

    async fn fill(&mut self) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        self.buffer.reserve(32 * 1024);
        ensure!(
            self.stream.read_buf(&mut self.buffer).await? > 0,
            "the broker closed the connection"
        );
        Ok(())
    }
}
