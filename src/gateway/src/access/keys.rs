//! API keys. A key is `mq_`, its id in hex, `_`, and 256 random bits in hex.

use mq_model::KeyId;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// A key as it was presented. The key itself is not kept.
#[derive(Clone, Copy)]
pub struct Presented {
    pub id: Option<KeyId>,
    pub hash: [u8; 32],
}

impl Presented {
    pub fn new(key: &[u8]) -> Self {
        let key = key.trim_ascii();
        let id = key
            .strip_prefix(b"mq_")
            .and_then(|rest| parse_key_id(str::from_utf8(rest.get(..16)?).ok()?));
        Self { id, hash: Sha256::digest(key).into() }
    }

    pub fn matches(&self, hash: &[u8; 32]) -> bool {
        self.hash.ct_eq(hash).into()
    }
}

/// Gives the id, the hash and the key.
pub fn new_key() -> Result<(KeyId, [u8; 32], String), getrandom::Error> {
    let (id, mut secret) = (KeyId(getrandom::u64()?), [0; 32]);
    getrandom::fill(&mut secret)?;
    let key = format!("mq_{}_{}", format_key_id(id), hex::encode(secret));
    Ok((id, Presented::new(key.as_bytes()).hash, key))
}

pub fn format_key_id(id: KeyId) -> String {
    format!("{:016x}", id.0)
}

pub fn parse_key_id(text: &str) -> Option<KeyId> {
    u64::from_str_radix(text, 16).ok().map(KeyId)
}
