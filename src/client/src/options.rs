//! How a client connects, and how it proves who it is.

use std::{fmt, sync::Arc, time::Duration};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::Error;

/// A secret, which `Debug` does not print.
#[derive(Clone)]
pub(crate) struct Secret<T>(pub T);

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}

#[derive(Clone, Debug)]
pub struct ClientOptions {
    pub(crate) timeout: Duration,
    pub(crate) retry_for: Duration,
    pub(crate) api_key: Option<Secret<String>>,
    pub(crate) asserted: Option<(String, String)>,
    pub(crate) allow_plain_http: bool,
    authorities: Option<Vec<u8>>,
    identity: Option<(Vec<u8>, Secret<Vec<u8>>)>,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            retry_for: Duration::from_secs(60),
            api_key: None,
            asserted: None,
            allow_plain_http: false,
            authorities: None,
            identity: None,
        }
    }
}

impl ClientOptions {
    /// How long one request may take, besides any wait that it asks for. Default 30 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long producers, consumers, workers and tails keep trying a broker that is away. Default 60 s.
    #[must_use]
    pub fn retry_for(self, retry_for: Duration) -> Self {
        Self { retry_for, ..self }
    }

    /// For auth mode `api-key`, or the administrator's key in any mode.
    #[must_use]
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(Secret(key.into())), ..self }
    }

    /// For auth mode `mtls`: a PEM certificate chain and its PEM private key.
    #[must_use]
    pub fn client_certificate(self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        Self { identity: Some((chain.into(), Secret(key.into()))), ..self }
    }

    /// For auth mode `trusted-header`, at a trusted address. `header` is usually [`crate::PRINCIPAL_HEADER`].
    #[must_use]
    pub fn trusted_header(self, header: impl Into<String>, principal: impl Into<String>) -> Self {
        Self { asserted: Some((header.into(), principal.into())), ..self }
    }

    /// Trust only these PEM certificates to sign the broker's. Default: those that the system trusts.
    #[must_use]
    pub fn ca_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { authorities: Some(pem.into()), ..self }
    }

    /// Send an API key without TLS even beyond loopback.
    #[must_use]
    pub fn allow_plain_http(self, allow_plain_http: bool) -> Self {
        Self { allow_plain_http, ..self }
    }

    /// Uses its own crypto provider, so that the program's default provider is left alone.
    pub(crate) fn tls(&self, is_used: bool) -> Result<ClientConfig, Error> {
        if !is_used && (self.identity.is_some() || self.authorities.is_some()) {
            return Err(Error::InvalidArgument(
                "certificates are given, so the broker's address must start with https://".into(),
            ));
        }
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds without cmake"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable("TLS"))?;
        let builder = match &self.authorities {
            None if is_used => builder
                .with_platform_verifier()
                .map_err(unusable("the system's CA certificates"))?,
            given => {
                let (mut roots, what) = (RootCertStore::empty(), "the CA certificates");
                for root in given.as_ref().map_or(Ok(Vec::new()), |pem| parse_chain(pem, what))? {
                    roots.add(root).map_err(unusable(what))?;
                }
                builder.with_root_certificates(roots)
            }
        };
        let Some((chain, Secret(key))) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            unusable("the client's key")("it is not a PEM private key without a passphrase")
        })?;
        builder
            .with_client_auth_cert(parse_chain(chain, "the client's certificate")?, key)
            .map_err(unusable("the client's key with its certificate"))
    }
}

fn unusable<E: fmt::Display>(what: &str) -> impl Fn(E) -> Error {
    move |error| Error::InvalidArgument(format!("cannot use {what}: {error}"))
}

fn parse_chain(pem: &[u8], what: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let chain = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    chain
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| unusable(what)("there is no PEM certificate in it"))
}
