//! HTTP. No type of the HTTP library is part of the SDK's interface.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use mq_api::{ErrorBody, ErrorCode};
use reqwest::{
    Method, RequestBuilder, Response,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use serde::{Serialize, de::DeserializeOwned};
use tungstenite::handshake::{client::generate_key, derive_accept_key};
use url::Url;

use crate::{ClientOptions, Error, nodes::Nodes, socket::Socket};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than the broker's own, so that the broker never closes a connection as it is reused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(crate) struct Transport {
    headers: HeaderMap,
    http: reqwest::Client,
    pub nodes: Arc<Nodes>,
    pub timeout: Duration,
}

impl Transport {
    pub fn new(target: &str, options: &ClientOptions) -> Result<Self, Error> {
        let nodes = Arc::new(Nodes::new(target, options)?);
        let (has_tls, is_local) = (nodes.has_tls(), nodes.are_local());
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(options.tls(has_tls)?)
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        let http = if is_local { http.no_proxy() } else { http }.build();
        let http = http.map_err(|error| Error::InvalidArgument(root_cause(&error)))?;
        let mut transport =
            Self { headers: HeaderMap::new(), http, nodes, timeout: options.timeout };
        if let Some(key) = &options.api_key {
            transport.set_header("authorization", &format!("Bearer {}", key.0.trim()))?;
        }
        if let Some((header, principal)) = &options.asserted {
            transport.set_header(header, principal)?;
        }
        Ok(transport)
    }

    /// It shares the connections, but moves between nodes by itself, from `node` on.
    pub fn starting_at(&self, node: usize) -> Self {
        Self { nodes: self.nodes.starting_at(node).into(), ..self.clone() }
    }

    pub fn set_header(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let pair =
            HeaderName::try_from(name).ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
        let (name, mut value) = pair.ok_or_else(|| {
            Error::InvalidArgument(format!(
                "the header {name:?} or its value has a character that HTTP forbids"
            ))
        })?;
        value.set_sensitive(name == reqwest::header::AUTHORIZATION);
        self.headers.insert(name, value);
        Ok(())
    }

    pub fn call(&self, method: Method, path: &[&str]) -> Call<'_> {
        // URL parsing would drop or resolve these, and the call would reach another route.
        let flaw = path
            .iter()
            .find(|part| matches!(**part, "" | "." | "..") || part.contains(['\t', '\n', '\r']));
        let flaw = flaw.map(|name| {
            Error::InvalidArgument(format!(
                "{name:?} is not a name or an id that a URL's path can hold; use another"
            ))
        });
        Call {
            transport: self,
            method,
            path: path.iter().map(|part| (*part).to_owned()).collect(),
            query: None,
            body: None,
            headers: Vec::new(),
            timeout: Some(self.timeout),
            flaw,
        }
    }

    /// Goes on with the next node, if `node` is the one in use.
    pub fn leave(&self, node: usize) {
        self.nodes.leave(node);
    }

    pub fn no_answer(&self, cause: impl Into<String>) -> Error {
        Error::NoAnswer { url: self.origin(), cause: cause.into() }
    }

    pub fn unexpected(&self, status: u16, cause: impl ToString) -> Error {
        Error::Unexpected { url: self.origin(), status, cause: cause.to_string() }
    }

    pub fn failed(&self, error: &reqwest::Error) -> Error {
        let cause = root_cause(error);
        if is_tls_refusal(error) {
            Error::Tls { url: self.origin(), cause }
        } else if error.is_connect() {
            Error::Unreachable { url: self.origin(), cause }
        } else {
            self.no_answer(cause)
        }
    }

    pub fn origin(&self) -> String {
        self.nodes.current().1.origin().ascii_serialization()
    }
}

/// Whether TLS itself failed, as with a bad certificate, and not the connection beneath it.
fn is_tls_refusal(error: &(dyn std::error::Error + 'static)) -> bool {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};
    let inner = error
        .downcast_ref::<std::io::Error>()
        .and_then(|it| it.get_ref())
        .map(|it| it as &(dyn std::error::Error + 'static));
    matches!(
        error.downcast_ref(),
        Some(AlertReceived(_) | InvalidCertificate(_) | InvalidMessage(_))
    ) || inner.or_else(|| error.source()).is_some_and(is_tls_refusal)
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<Vec<u8>, Error> {
    serde_json::to_vec(value).map_err(|error| Error::InvalidArgument(error.to_string()))
}

/// A request that is being put together.
pub(crate) struct Call<'a> {
    transport: &'a Transport,
    method: Method,
    path: Vec<String>,
    query: Option<String>,
    body: Option<Bytes>,
    headers: Vec<(&'static str, String)>,
    timeout: Option<Duration>,
    flaw: Option<Error>,
}

impl Call<'_> {
    pub fn query(mut self, query: &impl Serialize) -> Self {
        match serde_urlencoded::to_string(query) {
            Ok(query) => self.query = Some(query).filter(|query| !query.is_empty()),
            Err(error) => self.flaw = Some(Error::InvalidArgument(error.to_string())),
        }
        self
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        match to_json(body) {
            Ok(json) => self.encoded(json.into()),
            Err(error) => Self { flaw: Some(error), ..self },
        }
    }

    pub fn encoded(self, json: Bytes) -> Self {
        Self { body: Some(json), ..self }
    }

    /// Allows for the time that a long poll was asked to wait.
    pub fn waiting(self, wait_ms: Option<u64>) -> Self {
        let wait = Duration::from_millis(wait_ms.unwrap_or(0));
        Self { timeout: self.timeout.map(|timeout| timeout.saturating_add(wait)), ..self }
    }

    /// Removes the timeout.
    pub fn endless(self) -> Self {
        Self { timeout: None, ..self }
    }

    /// For an event stream, whose body never ends.
    pub fn events_after(self, last_event_id: Option<String>) -> Self {
        let headers = Vec::from_iter(last_event_id.map(|id| ("last-event-id", id)));
        Self { timeout: None, headers, ..self }
    }

    fn request_to(&self, mut url: Url) -> RequestBuilder {
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(&self.path);
        }
        url.set_query(self.query.as_deref());
        let mut request = self
            .transport
            .http
            .request(self.method.clone(), url)
            .headers(self.transport.headers.clone());
        if let Some(timeout) = self.timeout {
            request = request.timeout(timeout);
        }
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        match self.body.clone() {
            Some(body) => {
                request.header(reqwest::header::CONTENT_TYPE, "application/json").body(body)
            }
            None => request,
        }
    }

    /// Sends the request, and returns the response if it is a success. After a node fails the
    /// client moves to the next, and repeats the request there if that is safe.
    pub async fn send(self) -> Result<Response, Error> {
        self.flaw.clone().map_or(Ok(()), Err)?;
        let (nodes, mut untried) = (&self.transport.nodes, self.transport.nodes.count());
        loop {
            let (number, url) = nodes.current();
            let error = match self.send_to(number, url.clone()).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let is_untouched = matches!(error, Error::Unreachable { .. })
                || error.code() == Some(ErrorCode::Unavailable);
            let has_node_failed = is_untouched
                || error.is_outcome_unknown() && error.code() != Some(ErrorCode::ProxyTimeout);
            if !has_node_failed {
                return Err(error);
            }
            nodes.leave(number);
            untried -= 1;
            if untried == 0 || !is_untouched && self.method != Method::GET {
                return Err(error);
            }
        }
    }

    /// Asks that node and no other.
    pub async fn answer_of<T: DeserializeOwned>(self, node: usize) -> Option<T> {
        let url = self.transport.nodes.starting_at(node).current().1.clone();
        serde_json::from_slice(&self.send_to(node, url).await.ok()?.bytes().await.ok()?).ok()
    }

    async fn send_to(&self, number: usize, url: Url) -> Result<Response, Error> {
        let transport = self.transport;
        let response =
            self.request_to(url).send().await.map_err(|error| transport.failed(&error))?;
        if response.headers().contains_key(mq_api::STOPPING_HEADER) {
            transport.nodes.leave(number);
        }
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(|error| transport.failed(&error))?;
        Err(match serde_json::from_slice::<ErrorBody>(&body) {
            Ok(body) => body.error.into(),
            Err(_) => transport.unexpected(status.as_u16(), "the body is not an mq error"),
        })
    }

    /// Makes the request a WebSocket's handshake.
    pub async fn upgrade(self) -> Result<Socket, Error> {
        let (transport, key) = (self.transport, generate_key());
        let accept = derive_accept_key(key.as_bytes());
        let fixed =
            [("connection", "Upgrade"), ("upgrade", "websocket"), ("sec-websocket-version", "13")];
        let fixed = fixed.map(|(name, value)| (name, value.to_owned()));
        let headers = fixed.into_iter().chain([("sec-websocket-key", key)]).collect();
        let response = Self { headers, ..self }.send().await?;
        if response.headers().get("sec-websocket-accept").is_none_or(|it| *it != accept) {
            return Err(transport.unexpected(response.status().as_u16(), "it is not a WebSocket"));
        }
        let connection = response.upgrade().await.map_err(|error| transport.failed(&error))?;
        Ok(Socket::new(connection, transport.clone(), transport.nodes.current().0).await)
    }

    pub async fn text(self) -> Result<String, Error> {
        let transport = self.transport;
        self.send().await?.text().await.map_err(|error| transport.failed(&error))
    }

    pub async fn answer<T: DeserializeOwned>(self) -> Result<T, Error> {
        let transport = self.transport;
        let response = self.send().await?;
        let status = response.status().as_u16();
        let body = response.bytes().await.map_err(|error| transport.failed(&error))?;
        serde_json::from_slice(&body).map_err(|error| transport.unexpected(status, error))
    }
}
