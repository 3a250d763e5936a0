//! The files that security rests on. They are read again whenever one of them changes.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use mq_model::ScramKeys;
use parking_lot::{Mutex, RwLock};
use sha2::{Digest, Sha256};

use super::{
    keys::Presented,
    scram::{ADMIN_NAME, scram_keys},
    tls::{self, Tls},
    trust::Trust,
};
use crate::text;

const GOOD_KEY_CHARS: usize = 20;

#[derive(Clone, Debug)]
pub struct SecretFiles {
    pub admin_key: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub tls_client_ca: Option<PathBuf>,
    pub trust: Option<PathBuf>,
    pub cluster_cert: Option<PathBuf>,
    pub cluster_key: Option<PathBuf>,
    pub cluster_ca: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {flag} {path:?}: {problem}")]
pub struct FileError {
    pub flag: &'static str,
    pub path: PathBuf,
    pub problem: String,
}

pub struct Loaded {
    pub admin_key: Option<([u8; 32], ScramKeys)>,
    pub trust: Trust,
    pub tls: Option<Tls>,
    pub peer_tls: Option<mq_actors::PeerTls>,
}

pub struct Secrets {
    files: SecretFiles,
    loaded: RwLock<Arc<Loaded>>,
    /// Of the files' contents at the last try.
    digest: Mutex<[u8; 32]>,
    reload_failed: AtomicBool,
}

impl Secrets {
    pub fn load(files: &SecretFiles) -> Result<Self, FileError> {
        let digest = digest(files).into();
        Ok(Self {
            loaded: Arc::new(load(files)?).into(),
            files: files.clone(),
            digest,
            reload_failed: false.into(),
        })
    }

    pub fn current(&self) -> Arc<Loaded> {
        Arc::clone(&self.loaded.read())
    }

    pub fn has_reload_failed(&self) -> bool {
        self.reload_failed.load(Relaxed)
    }

    /// Says whether anything has changed. If one file can't be used, all stay as they were.
    pub fn reload(&self) -> bool {
        let digest = digest(&self.files);
        if std::mem::replace(&mut *self.digest.lock(), digest) == digest {
            return false;
        }
        let outcome = load(&self.files).map(|loaded| *self.loaded.write() = Arc::new(loaded));
        self.reload_failed.store(outcome.is_err(), Relaxed);
        match &outcome {
            Ok(()) => tracing::info!("reloaded the certificate, trust and key files"),
            Err(error) => {
                tracing::error!(%error, "keeping the certificate, trust and key files that were loaded before")
            }
        }
        outcome.is_ok()
    }
}

fn digest(files: &SecretFiles) -> [u8; 32] {
    let paths = [
        &files.admin_key,
        &files.trust,
        &files.tls_cert,
        &files.tls_key,
        &files.tls_client_ca,
        &files.cluster_cert,
        &files.cluster_key,
        &files.cluster_ca,
    ];
    let contents = paths.into_iter().flatten().map(|path| std::fs::read(path).unwrap_or_default());
    contents
        .fold(Sha256::new(), |digest, content| digest.chain_update(Sha256::digest(content)))
        .finalize()
        .into()
}

fn read<T>(
    flag: &'static str,
    path: &Option<PathBuf>,
    parse: impl FnOnce(Vec<u8>) -> Result<T, String>,
) -> Result<Option<T>, FileError> {
    let Some(path) = path else { return Ok(None) };
    let parsed = text::read_file(path).map_err(|error| error.to_string()).and_then(parse);
    parsed.map(Some).map_err(|problem| FileError { flag, path: path.clone(), problem })
}

fn load(files: &SecretFiles) -> Result<Loaded, FileError> {
    let chain = read("--tls-cert", &files.tls_cert, tls::parse_chain)?.unwrap_or_default();
    let verifier = read("--tls-client-ca", &files.tls_client_ca, tls::parse_verifier)?;
    let clients =
        read("--tls-client-ca", &files.tls_client_ca, tls::parse_chain)?.unwrap_or_default();
    let nodes = read("--cluster-ca", &files.cluster_ca, |pem| {
        let shared = || {
            "it is also in --tls-client-ca, so any client could pass for a node; give the nodes an authority of their own".to_owned()
        };
        tls::parse_chain(pem).and_then(|nodes| {
            if nodes.iter().any(|it| clients.contains(it)) { Err(shared()) } else { Ok(nodes) }
        })
    })?;
    let own = read("--cluster-cert", &files.cluster_cert, tls::parse_chain)?.unwrap_or_default();
    Ok(Loaded {
        peer_tls: read("--cluster-key", &files.cluster_key, |pem| {
            tls::between_nodes(own, tls::parse_key(pem)?, nodes.unwrap_or_default())
        })?,
        admin_key: read("--admin-key-file", &files.admin_key, parse_admin_key)?,
        trust: read("--trust-file", &files.trust, Trust::parse)?.unwrap_or_default(),
        tls: read("--tls-key", &files.tls_key, |pem| {
            Tls::new(chain, tls::parse_key(pem)?, verifier)
        })?,
    })
}

fn parse_admin_key(bytes: Vec<u8>) -> Result<([u8; 32], ScramKeys), String> {
    let key = bytes.trim_ascii();
    if key.is_empty() || !key.iter().all(u8::is_ascii_graphic) {
        return Err("it must hold one line of printable ASCII without spaces, such as `openssl rand -hex 32` prints".to_owned());
    }
    if key.len() < GOOD_KEY_CHARS {
        tracing::warn!(
            "the administrator's key is short enough to guess; make one with `openssl rand -hex 32`"
        );
    }
    Ok((Presented::new(key).hash, scram_keys(ADMIN_NAME, key)))
}
