//! The server's side of SCRAM (RFC 5802), with an API key as the password.
//!
//! A principal has several keys, and a client names only the principal. So all its keys share a salt,
//! and the proof is tried against each. The SASL crates take one password for a user.

use std::num::NonZeroU32;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use mq_api::ErrorCode;
use mq_model::ScramKeys;
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

use super::{Credential, PrincipalName, freshness, keys::Presented};
use crate::{Error, Policy, Session};

/// The least that clients accept. A key is 256 random bits, so more would add nothing.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
pub(super) const ADMIN_NAME: &str = "mq.admin";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScramHash {
    Sha256,
    Sha512,
}

impl ScramHash {
    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    fn sign(self, key: &[u8], message: &[u8]) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message)
    }

    fn digest(self, bytes: &[u8]) -> digest::Digest {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes)
    }
}

/// It is the same for a name that does not exist, so it tells a stranger nothing.
fn salt_of(principal: &str) -> digest::Digest {
    ScramHash::Sha256.digest(format!("mq scram {principal}").as_bytes())
}

pub fn scram_keys(principal: &str, key: &[u8]) -> ScramKeys {
    ScramKeys([ScramHash::Sha256, ScramHash::Sha512].map(|hash| {
        let (mac, derivation) = hash.algorithms();
        let mut salted = vec![0; mac.digest_algorithm().output_len()];
        pbkdf2::derive(derivation, ITERATIONS, salt_of(principal).as_ref(), key, &mut salted);
        let stored = hash.digest(hash.sign(&salted, b"Client Key").as_ref());
        let server = hash.sign(&salted, b"Server Key");
        (Bytes::copy_from_slice(stored.as_ref()), Bytes::copy_from_slice(server.as_ref()))
    }))
}

/// An exchange whose first message has been answered.
#[derive(Clone, Debug)]
pub struct Scram {
    hash: ScramHash,
    user: Option<PrincipalName>,
    /// What the client must repeat: its first message's header in base64, and the whole nonce.
    binding: String,
    nonce: String,
    /// The messages so far, as the proofs cover them.
    transcript: String,
}

fn malformed() -> Error {
    Error::new(
        ErrorCode::Unauthenticated,
        "this is not a SCRAM message, or it asks for channel binding",
    )
}

impl Scram {
    /// Gives the answer to the client's first message too.
    pub fn start(hash: ScramHash, message: &[u8]) -> Result<(Self, String), Error> {
        let mut random = [0; 18];
        getrandom::fill(&mut random)
            .map_err(|it| Error::new(ErrorCode::Unavailable, it.to_string()))?;
        Self::parse_first(hash, message, &BASE64_STANDARD.encode(random)).ok_or_else(malformed)
    }

    fn parse_first(hash: ScramHash, message: &[u8], own_nonce: &str) -> Option<(Self, String)> {
        let message = str::from_utf8(message).ok()?;
        let (_, bare) =
            message.strip_prefix("n,").or(message.strip_prefix("y,"))?.split_once(',')?;
        let mut fields = bare.split(',');
        let (user, nonce) =
            (fields.next()?.strip_prefix("n=")?, fields.next()?.strip_prefix("r=")?);
        let (nonce, salt) = (format!("{nonce}{own_nonce}"), salt_of(user.rsplit('/').next()?));
        let answer = format!("r={nonce},s={},i={ITERATIONS}", BASE64_STANDARD.encode(salt));
        let binding = BASE64_STANDARD.encode(&message[..message.len() - bare.len()]);
        let (user, transcript) = (PrincipalName::parse(user).ok(), format!("{bare},{answer}"));
        Some((Self { hash, user, binding, nonce, transcript }, answer))
    }

    /// Gives what the proof is over, and the proof.
    fn parse_last(&self, message: &[u8]) -> Option<(String, Vec<u8>)> {
        let (signed, proof) = str::from_utf8(message).ok()?.rsplit_once(",p=")?;
        let mut fields = signed.split(',');
        let (binding, nonce) =
            (fields.next()?.strip_prefix("c=")?, fields.next()?.strip_prefix("r=")?);
        // librdkafka before 2.6.1 puts its own part of the nonce in twice.
        (binding == self.binding && nonce.ends_with(&self.nonce)).then_some(())?;
        Some((format!("{},{signed}", self.transcript), BASE64_STANDARD.decode(proof).ok()?))
    }

    /// Gives the credential that the client has proved, and the broker's own proof. A wrong proof
    /// gives a credential that is refused like any wrong key.
    pub async fn finish(
        &self,
        session: &Session,
        policy: &Policy,
        message: &[u8],
    ) -> Result<(Credential, Option<String>), Error> {
        let (signed, proof) = self.parse_last(message).ok_or_else(malformed)?;
        if session.broker().is_clustered() {
            freshness::of_definitions(session.broker(), policy).await?;
        }
        let check = |(key, keys): (Presented, ScramKeys)| {
            let (stored, server) = &keys.0[self.hash as usize];
            let signature = self.hash.sign(stored, signed.as_bytes());
            let client_key =
                Vec::from_iter(proof.iter().zip(signature.as_ref()).map(|(a, b)| a ^ b));
            let is_right = bool::from(self.hash.digest(&client_key).as_ref().ct_eq(stored));
            let own = || {
                format!("v={}", BASE64_STANDARD.encode(self.hash.sign(server, signed.as_bytes())))
            };
            is_right.then(|| (Credential::of(key), Some(own())))
        };
        let found = self.user.iter().flat_map(|it| keys_of(session, it)).find_map(check);
        Ok(found.unwrap_or_else(|| (Credential::new(Some(b"wrong"), None), None)))
    }
}

fn keys_of(session: &Session, user: &PrincipalName) -> Vec<(Presented, ScramKeys)> {
    if user.name.as_str() == ADMIN_NAME {
        let admin = session.gateway.secrets.current().admin_key.clone();
        return Vec::from_iter(admin.map(|(hash, keys)| (Presented { id: None, hash }, keys)));
    }
    session.broker().with_catalog(|catalog| {
        let named = catalog.principals_named(&user.name);
        let keys = named
            .filter(|it| user.tenant.as_ref().is_none_or(|own| *own == it.tenant))
            .flat_map(|it| &it.keys);
        keys.filter_map(|it| {
            Some((Presented { id: Some(it.id), hash: it.hash }, it.scram.clone()?))
        })
        .collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mangled_message_is_refused_or_parsed_and_never_panics() {
        let first = b"n,a=x,n=acme/billing,r=abc,extra=1";
        let (scram, _) = Scram::parse_first(ScramHash::Sha256, first, "xyz").unwrap();
        let last = format!("c={},r=abcxyz,p=AAAA", scram.binding).into_bytes();
        assert_eq!(scram.parse_last(&last).unwrap().1, [0; 3]);
        assert!(scram.parse_last(b"c=biws,r=abcxyz,p=AAAA").is_none(), "another header");
        for seed in 0..20_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            for mut message in [first.to_vec(), last.clone()] {
                let at = rng.usize(..message.len());
                message[at] = rng.choice(*b",=/np\xc3\0").unwrap();
                message.truncate(rng.usize(..2 * message.len()));
                Scram::parse_first(ScramHash::Sha512, &message, "xyz");
                scram.parse_last(&message);
            }
        }
    }
}
