//! A webhook on loopback.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use serde_json::Value;

#[derive(Debug)]
pub struct Hook {
    pub address: SocketAddr,
    calls: Arc<Mutex<Vec<Value>>>,
}

impl Hook {
    /// `answer` gives a status, perhaps with header lines after it, and a body. With `None` the caller is left waiting.
    pub fn start(
        answer: impl Fn(&Value) -> Option<(String, Value)> + Send + Sync + 'static,
    ) -> Self {
        let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
        let hook = Self { address: listener.local_addr().unwrap(), calls: Arc::default() };
        let calls = Arc::clone(&hook.calls);
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (calls, answer) = (Arc::clone(&calls), Arc::clone(&answer));
                std::thread::spawn(move || {
                    let mut reader = BufReader::new(&socket);
                    while let Some(request) = read_request(&mut reader) {
                        calls.lock().unwrap().push(request.clone());
                        if let Some((status, body)) =
                            answer(&request).map(|(status, body)| (status, body.to_string()))
                        {
                            let _ = (&socket).write_all(
                                format!(
                                    "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}",
                                    body.len()
                                )
                                .as_bytes(),
                            );
                        }
                    }
                });
            }
        });
        hook
    }

    pub fn url(&self) -> String {
        format!("http://{}/hook", self.address)
    }

    /// The bodies that it has been sent.
    pub fn calls(&self) -> Value {
        self.calls.lock().unwrap().clone().into()
    }
}

fn read_request(reader: &mut BufReader<&TcpStream>) -> Option<Value> {
    let head = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length =
        head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last()?;
    let mut body = vec![0; length];
    reader.read_exact(&mut body).ok()?;
    serde_json::from_slice(&body).ok()
}
