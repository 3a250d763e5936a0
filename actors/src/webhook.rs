//! Calls to the operator's webhooks. They reach only allowed hosts, and follow no redirect.

use std::{error::Error, sync::OnceLock, time::Duration};

use mq_model::{Refusal, Webhook, limits};
use reqwest::{Client, RequestBuilder, StatusCode, Url, header, redirect};

/// The hosts that the operator lets the broker call. Each is a host, or a host and a port.
#[derive(Debug, Default)]
pub(crate) struct AllowList(pub Vec<String>);

impl AllowList {
    /// `what` is the word in the flag.
    pub fn check(&self, what: &str, host: &str, port: u16) -> Result<(), Refusal> {
        let with_port = format!("{host}:{port}");
        match self
            .0
            .iter()
            .any(|it| it.eq_ignore_ascii_case(host) || it.eq_ignore_ascii_case(&with_port))
        {
            true => Ok(()),
            false => Err(Refusal::Invalid(format!(
                "{with_port} is not on the broker's list of {what} hosts; start mq with --{what}-allow {with_port}"
            ))),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Webhooks {
    allowed: AllowList,
    /// For plain HTTP and for TLS. Only the second needs the system's authorities.
    clients: [OnceLock<Result<Client, String>>; 2],
}

/// It leaves the address out, since its path may be a secret.
pub(crate) fn describe_failure(webhook: &Webhook, error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("the webhook did not answer within {} ms", webhook.timeout_ms);
    }
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |it| (*it).source());
    format!("the webhook could not be called: {}", causes.last().unwrap_or(&error))
}

impl Webhooks {
    pub fn new(allowed: Vec<String>) -> Self {
        Self { allowed: AllowList(allowed), ..Self::default() }
    }

    pub fn check(&self, url: &str) -> Result<Url, Refusal> {
        let parsed = Url::parse(url).ok().filter(|it| {
            matches!(it.scheme(), "http" | "https")
                && it.username().is_empty()
                && it.password().is_none()
        });
        let url = parsed.ok_or_else(|| {
            Refusal::Invalid(
                "a webhook's url starts with http:// or https://, and has no user or password"
                    .into(),
            )
        })?;
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        self.allowed.check("webhook", host, port).map(|()| url.clone())
    }

    /// A POST of JSON, without its body.
    pub fn request(&self, webhook: &Webhook) -> Result<RequestBuilder, String> {
        let url = self.check(&webhook.url).map_err(|refusal| refusal.to_string())?;
        let has_tls = url.scheme() == "https";
        let client = self.clients[usize::from(has_tls)].get_or_init(|| {
            let builder = Client::builder().no_proxy().redirect(redirect::Policy::none());
            // Without it, a host that never answers would look like a slow endpoint.
            let builder = builder.connect_timeout(Duration::from_secs(5));
            if has_tls { builder } else { builder.tls_certs_only([]) }
                .build()
                .map_err(|error| error.to_string())
        });
        let request = client.clone()?.post(url).timeout(Duration::from_millis(webhook.timeout_ms));
        Ok(request.header(header::CONTENT_TYPE, "application/json"))
    }

    pub async fn post(
        &self,
        webhook: &Webhook,
        json: String,
    ) -> Result<(StatusCode, Vec<u8>), String> {
        let failed = |error| describe_failure(webhook, error);
        let mut response = self.request(webhook)?.body(json).send().await.map_err(failed)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            body.extend_from_slice(&chunk);
            if body.len() as u64 > limits::REQUEST_BYTES {
                return Err("the webhook's answer is over 32 MiB".into());
            }
        }
        Ok((response.status(), body))
    }
}
