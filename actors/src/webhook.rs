//! Calls to the operator's webhooks. They reach only allowed hosts, and follow no redirect.

use std::{sync::OnceLock, time::Duration};

use mq_model::{Refusal, Webhook, limits};
use reqwest::{Client, StatusCode, Url, header, redirect};

#[derive(Debug, Default)]
pub(crate) struct Webhooks {
    /// Each is a host, or a host and a port.
    allowed: Vec<String>,
    /// For plain HTTP and for TLS. Only the second needs the system's authorities.
    clients: [OnceLock<Result<Client, String>>; 2],
}

impl Webhooks {
    pub fn new(allowed: Vec<String>) -> Self {
        Self { allowed, ..Self::default() }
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
        let host = url.host_str().unwrap_or_default();
        let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
        match self
            .allowed
            .iter()
            .any(|it| it.eq_ignore_ascii_case(host) || it.eq_ignore_ascii_case(&with_port))
        {
            true => Ok(url),
            false => Err(Refusal::Invalid(format!(
                "{with_port} is not on the broker's list of webhook hosts; start mq with --webhook-allow {with_port}"
            ))),
        }
    }

    /// An error leaves the address out, since its path may be a secret.
    pub async fn post(
        &self,
        webhook: &Webhook,
        json: String,
    ) -> Result<(StatusCode, Vec<u8>), String> {
        let url = self.check(&webhook.url).map_err(|refusal| refusal.to_string())?;
        let has_tls = url.scheme() == "https";
        let client = self.clients[usize::from(has_tls)].get_or_init(|| {
            let builder = Client::builder().no_proxy().redirect(redirect::Policy::none());
            if has_tls { builder } else { builder.tls_certs_only([]) }
                .build()
                .map_err(|error| error.to_string())
        });
        let failed = |error: reqwest::Error| match error.is_timeout() {
            true => format!("the webhook did not answer within {} ms", webhook.timeout_ms),
            false => format!("the webhook could not be called: {}", error.without_url()),
        };
        let request = client.clone()?.post(url).timeout(Duration::from_millis(webhook.timeout_ms));
        let mut response = request
            .header(header::CONTENT_TYPE, "application/json")
            .body(json)
            .send()
            .await
            .map_err(failed)?;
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
