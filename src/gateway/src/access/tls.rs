//! TLS from PEM files.

use std::sync::Arc;

use mq_model::Timestamp;
use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use tokio_rustls::TlsAcceptor;

use crate::access::Certificate;

pub type Chain = Vec<CertificateDer<'static>>;
pub type Verifier = Arc<dyn ClientCertVerifier>;

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn parse_chain(pem: Vec<u8>) -> Result<Chain, String> {
    match CertificateDer::pem_slice_iter(&pem).collect::<Result<Chain, _>>() {
        Ok(chain)
            if !chain.is_empty() && chain.iter().all(|it| Certificate::parse(it).is_some()) =>
        {
            Ok(chain)
        }
        _ => Err("it must hold PEM certificates, each starting with -----BEGIN CERTIFICATE-----"
            .to_owned()),
    }
}

pub fn parse_key(pem: Vec<u8>) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(&pem)
        .map_err(|_| "it must hold a PEM private key without a passphrase".to_owned())
}

/// A client may come without a certificate, for `/health` or with the administrator's key.
pub fn parse_verifier(pem: Vec<u8>) -> Result<Verifier, String> {
    let mut roots = RootCertStore::empty();
    parse_chain(pem)?
        .into_iter()
        .try_for_each(|root| roots.add(root))
        .map_err(|error| error.to_string())?;
    WebPkiClientVerifier::builder_with_provider(roots.into(), provider().into())
        .allow_unauthenticated()
        .build()
        .map_err(|error| error.to_string())
}

/// Each end shows `chain`, and takes only a certificate from `authorities`.
pub fn between_nodes(
    chain: Chain,
    key: PrivateKeyDer<'static>,
    authorities: Chain,
) -> Result<mq_actors::PeerTls, String> {
    let build = || {
        let mut roots = RootCertStore::empty();
        authorities.into_iter().try_for_each(|root| roots.add(root))?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider().into())
                .build()?;
        let server = ServerConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier);
        let client = rustls::ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let (server, client) = (
            server.with_single_cert(chain.clone(), key.clone_key())?.into(),
            client.with_client_auth_cert(chain, key)?.into(),
        );
        Ok::<_, Box<dyn std::error::Error>>(mq_actors::PeerTls { server, client })
    };
    build()
        .map_err(|error| format!("it does not go with --cluster-cert and --cluster-ca ({error})"))
}

#[derive(Clone)]
pub struct Tls {
    pub acceptor: TlsAcceptor,
    pub expires_at: Timestamp,
    verifier: Verifier,
}

impl Tls {
    pub fn new(
        chain: Chain,
        key: PrivateKeyDer<'static>,
        verifier: Option<Verifier>,
    ) -> Result<Self, String> {
        let expires_at = chain
            .iter()
            .filter_map(Certificate::parse)
            .map(|it| it.expires_at)
            .min()
            .unwrap_or_default();
        let verifier = verifier.unwrap_or_else(WebPkiClientVerifier::no_client_auth);
        let config = ServerConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let config =
            config.with_client_cert_verifier(Arc::clone(&verifier)).with_single_cert(chain, key);
        let mut config = config.map_err(|error| {
            format!("it is not the key of the first certificate in --tls-cert ({error})")
        })?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self { acceptor: Arc::new(config).into(), expires_at, verifier })
    }
}

/// The certificate that a client has proved to be its own.
#[derive(Debug)]
pub struct ClientCertificate {
    chain: Chain,
    verified_by: Verifier,
    pub parsed: Certificate,
}

impl ClientCertificate {
    pub fn new(chain: &[CertificateDer<'static>], tls: &Tls) -> Option<Self> {
        Some(Self {
            parsed: Certificate::parse(chain.first()?)?,
            chain: chain.to_vec(),
            verified_by: Arc::clone(&tls.verifier),
        })
    }

    /// A connection can outlast its certificate, and the authority that signed it.
    pub fn is_still_valid(&self, tls: &Tls, now: Timestamp) -> bool {
        let verify = || {
            tls.verifier
                .verify_client_cert(&self.chain[0], &self.chain[1..], UnixTime::now())
                .is_ok()
        };
        now <= self.parsed.expires_at && (Arc::ptr_eq(&self.verified_by, &tls.verifier) || verify())
    }
}
