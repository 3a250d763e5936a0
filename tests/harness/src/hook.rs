//! A webhook on loopback.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Instant,
};

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::server::{self, Server};

#[derive(Clone, Debug)]
pub struct Call {
    pub at: Instant,
    pub headers: BTreeMap<String, String>,
    pub text: String,
    pub body: Value,
}

#[derive(Debug)]
pub struct Hook {
    pub address: SocketAddr,
    calls: Arc<Mutex<Vec<Call>>>,
    _server: Server,
}

impl Hook {
    /// `answer` gives a status, perhaps with header lines after it, and a body. With `None` the caller is left waiting.
    pub fn start(
        answer: impl Fn(&Value) -> Option<(String, Value)> + Send + Sync + 'static,
    ) -> Self {
        Self::at(([127, 0, 0, 1], 0).into(), answer)
    }

    pub fn at(
        address: SocketAddr,
        answer: impl Fn(&Value) -> Option<(String, Value)> + Send + Sync + 'static,
    ) -> Self {
        let (calls, answer) = (Arc::<Mutex<Vec<_>>>::default(), Arc::new(answer));
        let noted = Arc::clone(&calls);
        let (address, _server) = server::start(address, move |socket| {
            let (calls, answer, mut socket) =
                (Arc::clone(&noted), Arc::clone(&answer), BufReader::new(socket));
            async move {
                loop {
                    let (call, answer) = (read_call(&mut socket).await?, Arc::clone(&answer));
                    calls.lock().unwrap().push(call.clone());
                    if let Some((status, body)) =
                        tokio::task::spawn_blocking(move || answer(&call.body)).await.ok()?
                    {
                        let text = format!(
                            "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}",
                            body.to_string().len()
                        );
                        socket.write_all(text.as_bytes()).await.ok()?;
                    }
                }
            }
        });
        Self { address, calls, _server }
    }

    pub fn url(&self) -> String {
        format!("http://{}/hook", self.address)
    }

    /// The bodies that it has been sent.
    pub fn calls(&self) -> Value {
        self.requests().into_iter().map(|it| it.body).collect()
    }

    pub fn requests(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }
}

async fn read_call(socket: &mut BufReader<TcpStream>) -> Option<Call> {
    let (mut headers, mut lines) = (BTreeMap::new(), (&mut *socket).lines());
    while let Some(line) = lines.next_line().await.ok()?.filter(|it| !it.is_empty()) {
        headers.extend(line.split_once(": ").map(|(name, it)| (name.to_owned(), it.to_owned())));
    }
    let mut bytes = vec![0; headers.get("content-length")?.parse().ok()?];
    socket.read_exact(&mut bytes).await.ok()?;
    let (body, text) = (serde_json::from_slice(&bytes).ok()?, String::from_utf8(bytes).ok()?);
    Some(Call { at: Instant::now(), headers, text, body })
}
