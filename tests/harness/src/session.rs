//! A streaming session, through a WebSocket library that the broker's side does not use for it.

use std::net::TcpStream;

use serde_json::Value;
use tungstenite::{Error, HandshakeError, Message, WebSocket, client::IntoClientRequest};

use crate::{Answer, Api, PATIENCE};

#[derive(Debug)]
pub struct Session(pub WebSocket<TcpStream>);

impl Api {
    /// A path that does not start with `/` is beneath `/v1/streams/`.
    pub fn try_session(&self, path: &str) -> Result<Session, Box<Answer>> {
        let address = self.url.trim_start_matches("http://");
        let base = if path.starts_with('/') { "" } else { "/v1/streams/" };
        let mut request = format!("ws://{address}{base}{path}").into_client_request().unwrap();
        request.headers_mut().extend(self.usual_headers.clone());
        let socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).and(socket.set_nodelay(true)).unwrap();
        match tungstenite::client(request, socket) {
            Ok((socket, _)) => Ok(Session(socket)),
            Err(HandshakeError::Failure(Error::Http(refusal))) => Err(Box::new(Answer {
                status: refusal.status().as_u16(),
                headers: refusal.headers().clone(),
                text: String::from_utf8(refusal.into_body().unwrap()).unwrap(),
            })),
            Err(error) => panic!("the handshake failed: {error}"),
        }
    }

    #[track_caller]
    pub fn session(&self, path: &str) -> Session {
        self.try_session(path).unwrap()
    }
}

impl Session {
    /// In one write, so that they arrive together.
    pub fn send_all(&mut self, messages: impl IntoIterator<Item = impl ToString>) {
        let mut messages = messages.into_iter().map(|it| Message::text(it.to_string()));
        // A session that the broker has ended shows at the next read.
        let _ = messages.try_for_each(|it| self.0.write(it)).and_then(|()| self.0.flush());
    }

    pub fn send(&mut self, message: impl ToString) {
        self.send_all([message]);
    }

    /// The next message, or the code with which the broker has closed the session.
    #[track_caller]
    pub fn try_hear(&mut self) -> Result<Value, u16> {
        loop {
            match self.0.read().unwrap() {
                Message::Text(json) => return Ok(serde_json::from_str(&json).unwrap()),
                Message::Close(frame) => return Err(frame.unwrap().code.into()),
                _ => {}
            }
        }
    }

    #[track_caller]
    pub fn hear(&mut self) -> Value {
        self.try_hear().unwrap()
    }

    #[track_caller]
    pub fn call(&mut self, message: impl ToString) -> Value {
        self.send(message);
        self.hear()
    }

    /// Says goodbye, and waits until the broker has.
    pub fn close(mut self) {
        self.0.close(None).unwrap();
        while self.try_hear().is_ok() {}
    }
}
