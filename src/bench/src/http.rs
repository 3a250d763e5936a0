//! Just enough HTTP to post to an mq broker.

use anyhow::{Result, ensure};

use crate::{MqTarget, Wire};

/// Where a broker is, and what every request to it starts with.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    address: String,
    headers: String,
}

impl Endpoint {
    pub fn of(target: &MqTarget) -> Result<Self> {
        let url = url::Url::parse(&target.client.url())?;
        ensure!(
            url.scheme() == "http",
            "the load generator speaks only plain HTTP; measure a broker without TLS"
        );
        let headers =
            target.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(80));
        Ok(Self { address: format!("{host}:{port}"), headers })
    }

    /// `path` is beneath `/v1/streams/`.
    pub fn encode(&self, path: &str, body: &str) -> String {
        self.encode_as("POST", path, body)
    }

    pub fn encode_as(&self, method: &str, path: &str, body: &str) -> String {
        format!(
            "{method} /v1/streams/{path} HTTP/1.1\r\nHost: {}\r\n{}Content-Length: {}\r\n\r\n{body}",
            self.address,
            self.headers,
            body.len()
        )
    }

    /// Gives the connection after a WebSocket's handshake.
    pub async fn upgrade(&self, path: &str) -> Result<Wire> {
        let key = tungstenite::handshake::client::generate_key();
        let headers = format!(
            "{}Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n",
            self.headers
        );
        let request = Self { headers, ..self.clone() }.encode_as("GET", path, "");
        let mut connection = self.connect().await?;
        let (status, body) = connection.attempt(&request).await?;
        ensure!(status == 101, "a session was refused: {}", String::from_utf8_lossy(body));
        Ok(connection.0)
    }

    pub async fn connect(&self) -> Result<Connection> {
        Wire::connect(&self.address).await.map(Connection)
    }
}

pub(crate) struct Connection(Wire);

impl Connection {
    /// Gives the body of the answer, if that is 200 or 201.
    pub async fn exchange(&mut self, request: &str) -> Result<&[u8]> {
        let (status, body) = self.attempt(request).await?;
        ensure!(
            matches!(status, 200 | 201),
            "a request was refused: {}",
            String::from_utf8_lossy(body)
        );
        Ok(body)
    }

    /// The next chunk of an answer that has no length.
    pub async fn chunk(&mut self) -> Result<&[u8]> {
        let length = usize::from_str_radix(str::from_utf8(self.0.line().await?)?, 16)?;
        ensure!(length > 0, "the broker ended its answer");
        Ok(&self.0.take(length + "\r\n".len()).await?[..length])
    }

    /// Gives the status and the body of the answer.
    pub async fn attempt(&mut self, request: &str) -> Result<(u16, &[u8])> {
        self.0.send(request.as_bytes()).await?;
        let status =
            str::from_utf8(self.0.line().await?)?.split(' ').nth(1).unwrap_or_default().parse()?;
        let mut body_bytes = 0;
        while let header @ [_, ..] = self.0.line().await? {
            if let Some((name, value)) = header.split_at_checked("content-length:".len())
                && name.eq_ignore_ascii_case(b"content-length:")
            {
                body_bytes = str::from_utf8(value)?.trim().parse()?;
            }
        }
        Ok((status, self.0.take(body_bytes).await?))
    }
}
