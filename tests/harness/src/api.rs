//! Plain HTTP calls, which share no code with the SDK.

use std::io::{BufRead, BufReader, Write};

use reqwest::{
    blocking::{Client, RequestBuilder, Response},
    header::HeaderMap,
};
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Api {
    pub url: String,
    http: Client,
    pub(crate) usual_headers: HeaderMap,
    /// PEM: the authority to trust, and perhaps a client's certificate with its key.
    pub(crate) tls: (Option<String>, Option<String>),
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Answer {
    /// The body, if the status is `status`.
    #[track_caller]
    pub fn is(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{:.500}", self.text);
        if self.text.is_empty() { Value::Null } else { serde_json::from_str(&self.text).unwrap() }
    }

    /// The message, if this is the error `code`.
    #[track_caller]
    pub fn fails(&self, status: u16, code: &str) -> String {
        let error = &self.is(status)["error"];
        assert_eq!(error["code"], code, "{}", self.text);
        assert_eq!(self.headers.contains_key("retry-after"), matches!(status, 429 | 503));
        error["message"].as_str().unwrap().to_owned()
    }
}

fn connect((authority, identity): &(Option<String>, Option<String>)) -> Client {
    #[allow(deprecated, reason = "it is the provider that the broker uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let roots = authority.iter().map(|pem| reqwest::Certificate::from_pem(pem.as_bytes()).unwrap());
    let builder = Client::builder().no_proxy().timeout(crate::PATIENCE).tls_certs_only(roots);
    identity
        .iter()
        .fold(builder, |builder, pem| {
            builder.identity(reqwest::Identity::from_pem(pem.as_bytes()).unwrap())
        })
        .build()
        .unwrap()
}

impl Api {
    pub fn new(url: String) -> Self {
        Self {
            url,
            http: connect(&(None, None)),
            usual_headers: HeaderMap::new(),
            tls: (None, None),
        }
    }

    /// The same, with connections of its own.
    pub fn afresh(&self) -> Self {
        Self { http: connect(&self.tls), ..self.clone() }
    }

    pub fn anonymous(&self) -> Self {
        Self { usual_headers: HeaderMap::new(), ..self.afresh() }
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut api = self.afresh();
        api.usual_headers.insert(name, value.parse().unwrap());
        api
    }

    pub fn with_key(&self, key: &str) -> Self {
        self.anonymous().with_header("authorization", &format!("Bearer {key}"))
    }

    /// A path that does not start with `/` is beneath `/v1/streams/`.
    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let base = if path.starts_with('/') { "" } else { "/v1/streams/" };
        self.http
            .request(method.parse().unwrap(), format!("{}{base}{path}", self.url))
            .headers(self.usual_headers.clone())
    }

    pub fn try_send(&self, request: RequestBuilder) -> reqwest::Result<Answer> {
        let response = request.send()?;
        Ok(Answer {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            text: response.text()?,
        })
    }

    #[track_caller]
    pub fn send(&self, request: RequestBuilder) -> Answer {
        self.try_send(request).unwrap()
    }

    /// `body` is a JSON value, or text that is sent as it is.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: impl ToString) -> Answer {
        self.send(self.request(method, path).body(body.to_string()))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Answer {
        self.send(self.request("GET", path))
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: impl ToString) -> Answer {
        self.call("POST", path, body)
    }

    #[track_caller]
    pub fn create(&self, stream: &str, settings: Value) -> Value {
        self.call("PUT", stream, settings).is(201)
    }

    #[track_caller]
    pub fn publish(&self, stream: &str, record: impl ToString) -> Answer {
        self.post(&format!("{stream}/records"), record)
    }

    /// Publishes one batch to one partition.
    #[track_caller]
    pub fn fill(
        &self,
        stream: &str,
        partition: u32,
        payloads: impl IntoIterator<Item = impl Into<Value>>,
    ) {
        let records: Vec<_> = payloads
            .into_iter()
            .map(|it| json!({"payload": it.into(), "partition": partition}))
            .collect();
        self.post(&format!("{stream}/records/batch"), json!({"records": records})).is(201);
    }

    /// All records of a partition, and how many the reads reported as skipped.
    #[track_caller]
    pub fn read_all(&self, stream: &str, partition: u32) -> (Value, u64) {
        let (mut records, mut skipped, mut next) = (Vec::new(), 0, json!(0));
        loop {
            let mut page = self
                .get(&format!(
                    "{stream}/records?partition={partition}&start_offset={next}&max_records=10000"
                ))
                .is(200);
            records.append(page["records"].as_array_mut().unwrap());
            skipped += page["diagnostics"]["skipped_records"].as_u64().unwrap();
            if page["end_of_stream"] == true {
                return (records.into(), skipped);
            }
            next = page["next_offset"].take();
        }
    }

    /// The payloads of partition 0, which must have no gap.
    #[track_caller]
    pub fn payloads(&self, stream: &str) -> Value {
        let (records, skipped) = self.read_all(stream, 0);
        assert_eq!(skipped, 0);
        crate::column(&records, "payload")
    }

    #[track_caller]
    pub fn health(&self) -> Value {
        self.get("/health").is(200)
    }

    /// What health says is wrong with storage.
    #[track_caller]
    pub fn problems(&self) -> String {
        self.health()["storage"]["problems"].to_string()
    }

    /// Ends once retention has had a whole round, by waiting for it to empty another stream.
    #[track_caller]
    pub fn await_retention(&self) {
        let name = format!("passing-{}", fastrand::u64(..));
        self.create(&name, json!({"partitions": 8, "retention": {"max_age_ms": 1}}));
        for _ in 0..2 {
            (0..8).for_each(|partition| self.fill(&name, partition, [0]));
            crate::eventually("it is empty", || self.get(&name).is(200)["records"] == 0);
        }
        self.call("DELETE", &name, "").is(204);
    }

    /// The sum of a metric over all its labels.
    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        let text = self.get("/metrics").text;
        let samples = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        samples
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .reduce(|a, b| a + b)
            .unwrap()
    }

    #[track_caller]
    pub fn events(&self, request: RequestBuilder) -> Events {
        let response = request.send().unwrap();
        assert_eq!(
            (response.status().as_u16(), response.headers()["content-type"].to_str().unwrap()),
            (200, "text/event-stream")
        );
        Events(BufReader::new(response))
    }
}

/// Server-sent events, each as `{"event": …, "id": …, "data": …}`.
#[derive(Debug)]
pub struct Events(BufReader<Response>);

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let mut event = json!({});
        for line in (&mut self.0).lines().map(Result::unwrap) {
            match line.split_once(": ") {
                Some(("data", data)) => event["data"] = serde_json::from_str(data).unwrap(),
                Some((field @ ("id" | "event"), value)) => event[field] = value.into(),
                None if event.get("data").is_some() => return Some(event),
                None => event = json!({}),
                _ => {}
            }
        }
        None
    }
}

/// Sends one request `count` times without waiting for answers, and checks that each is a 200.
pub fn pipeline(address: std::net::SocketAddr, request_line: &str, body: &str, count: usize) {
    const CONNECTIONS: usize = 8;
    let send = || pipeline_on_one(address, request_line, body, count.div_ceil(CONNECTIONS));
    std::thread::scope(|scope| (0..CONNECTIONS).for_each(|_| drop(scope.spawn(send))));
}

fn pipeline_on_one(address: std::net::SocketAddr, request_line: &str, body: &str, count: usize) {
    let request = format!(
        "{request_line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let socket = std::net::TcpStream::connect(address).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (&socket).write_all(request.repeat(count).as_bytes()).unwrap());
        let lines = BufReader::new(&socket).lines().map(Result::unwrap);
        let statuses =
            lines.filter_map(|line| Some(line.rsplit_once("HTTP/1.1 ")?.1.to_owned())).take(count);
        assert_eq!(statuses.filter(|status| status == "200 OK").count(), count);
    });
}
