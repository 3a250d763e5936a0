//! Just enough HTTP to post to an mq broker.

use anyhow::{Result, ensure};
use mq_client::Client;

use crate::Wire;

/// Where a broker is, and what every request to it starts with.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    address: String,
}

impl Endpoint {
    pub fn of(client: &Client) -> Result<Self> {
        let url = url::Url::parse(&client.url())?;
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(80));
        Ok(Self { address: format!("{host}:{port}") })
    }

    /// `path` is beneath `/v1/streams/`.
    pub fn encode(&self, path: &str, body: &str) -> String {
        format!(
            "POST /v1/streams/{path} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}\r\n\r\n{body}",
            self.address,
            body.len()
        )
    }

    pub async fn connect(&self) -> Result<Connection> {
        Wire::connect(&self.address).await.map(Connection)
    }
}

pub(crate) struct Connection(Wire);

impl Connection {
    /// Gives the body of the answer, if that is 200 or 201.
    pub async fn exchange(&mut self, request: &str) -> Result<&[u8]> {
        self.0.send(request.as_bytes()).await?;
        let status = self.0.line().await?;
        let is_success = status.starts_with(b"HTTP/1.1 201") || status.starts_with(b"HTTP/1.1 200");
        let mut body_bytes = 0;
        while let header @ [_, ..] = self.0.line().await? {
            if let Some((name, value)) = header.split_at_checked("content-length:".len())
                && name.eq_ignore_ascii_case(b"content-length:")
            {
                body_bytes = str::from_utf8(value)?.trim().parse()?;
            }
        }
        let body = self.0.take(body_bytes).await?;
        ensure!(is_success, "a request was refused: {}", String::from_utf8_lossy(body));
        Ok(body)
    }
}
