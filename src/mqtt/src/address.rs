//! Checking what a user says of an MQTT broker: its address, its certificates and its topics.

use std::sync::Arc;

use mq_model::{MqttServer, Refusal};
use rumqttc::{TlsConfiguration, Transport};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;
use url::Url;

pub struct Address {
    pub host: String,
    pub port: u16,
    pub has_tls: bool,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let parse = || {
            let url = Url::parse(text)
                .ok()
                .filter(|it| it.username().is_empty() && it.password().is_none())?;
            let (has_tls, port) = match url.scheme() {
                "mqtt" | "tcp" => (false, 1883),
                "mqtts" | "ssl" => (true, 8883),
                _ => return None,
            };
            let is_bare = matches!(url.path(), "" | "/") && url.query().is_none();
            let host = url.host_str().filter(|_| is_bare)?.to_owned();
            Some(Self { host, port: url.port().unwrap_or(port), has_tls })
        };
        parse().ok_or_else(|| {
            Refusal::Invalid("url is mqtts://HOST:PORT, or mqtt:// without TLS; give a user name and a password apart from it".into())
        })
    }

    pub(crate) fn transport(&self, server: &MqttServer) -> Result<Transport, Refusal> {
        Ok(match self.has_tls {
            true => Transport::Tls(TlsConfiguration::Rustls(tls_config(server)?.into())),
            false => Transport::Tcp,
        })
    }
}

fn certificates(field: &str, pem: &str) -> Result<Vec<CertificateDer<'static>>, Refusal> {
    let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let all = all.ok().filter(|it| !it.is_empty());
    all.ok_or_else(|| Refusal::Invalid(format!("{field} holds no certificate in PEM")))
}

fn tls_config(server: &MqttServer) -> Result<ClientConfig, Refusal> {
    let unusable = |error: rustls::Error| Refusal::Invalid(format!("TLS can't be set up: {error}"));
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
    let builder =
        ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(unusable)?;
    let builder = match &server.ca_cert {
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            certificates("ca_cert", pem)?
                .into_iter()
                .try_for_each(|it| roots.add(it))
                .map_err(unusable)?;
            builder.with_root_certificates(roots)
        }
        None => builder.with_platform_verifier().map_err(unusable)?,
    };
    let Some((chain, key)) = server.client_cert.as_ref().zip(server.client_key.as_ref()) else {
        return Ok(builder.with_no_client_auth());
    };
    let key = PrivateKeyDer::from_pem_slice(key.0.as_bytes());
    let key = key.map_err(|_| {
        Refusal::Invalid("client_key holds no private key in PEM without a passphrase".into())
    })?;
    builder.with_client_auth_cert(certificates("client_cert", chain)?, key).map_err(unusable)
}

/// Refuses certificates that can't be read, or that would not be used.
pub fn check_tls(server: &MqttServer) -> Result<(), Refusal> {
    match (
        Address::parse(&server.url)?.has_tls,
        server.ca_cert.is_some() || server.client_cert.is_some(),
    ) {
        (true, true) => tls_config(server).map(drop),
        (false, true) => {
            Err(Refusal::Invalid("certificates are for TLS; start the url with mqtts://".into()))
        }
        (_, false) => Ok(()),
    }
}

fn is_sendable(text: &str) -> bool {
    !text.is_empty() && text.len() <= u16::MAX.into() && !text.contains(char::is_control)
}

pub fn check_filter(filter: &str) -> Result<(), Refusal> {
    match is_sendable(filter) && rumqttc::valid_filter(filter) {
        true => Ok(()),
        false => Err(Refusal::Invalid(format!(
            "{filter:?} is no topic filter; + stands for one whole level, and a last # for the rest"
        ))),
    }
}

/// For a topic to publish to. The refusal does not quote it, since it may be a record's key.
pub fn check_topic(topic: &str) -> Result<(), Refusal> {
    match is_sendable(topic) && rumqttc::valid_topic(topic) {
        true => Ok(()),
        false => Err(Refusal::Invalid(
            "a topic to publish to is text without +, # or control characters".into(),
        )),
    }
}
